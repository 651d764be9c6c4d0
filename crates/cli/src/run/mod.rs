//! `flexor run`: makes torchrun's and dlrover-run's flags into an agent's configuration.

mod arguments;

use std::{env, time::Duration};

use anyhow::{Context, Result, bail, ensure};
pub use arguments::Arguments;
use flexor_agent::{Config, Logs, Meeting, Rendezvous};
use flexor_api::{Span, env as variables};
use flexor_rendezvous::{Flags, MAX_PROCESSES, Settings};

const STATIC_PORT: u16 = 29500;
const ELASTIC_PORT: u16 = 29400;
const PREFIX_TEMPLATE: &str = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE";

impl Arguments {
    pub fn into_config(self) -> Result<Config> {
        if let Some(shell) = &self.print_completion {
            bail!("completions are for all of flexor: run `flexor completions {shell}`");
        }
        let in_pod = env::var_os(variables::INIT_DIR).is_some();
        let mut notes = self.idle_flags();
        let mut flags = Flags {
            min_pods: self.nnodes.map(|nodes| nodes.least),
            max_pods: self.nnodes.map(|nodes| nodes.most),
            size_unit: self.node_unit,
            max_restarts: self.max_restarts,
            fixed_seat: None,
            network_check: self.network_check || self.comm_perf_test || self.precheck > Some(0),
            exclude_straggler: self.exclude_straggler,
        };
        let rendezvous = if in_pod {
            notes.extend(self.flags_idle_in_a_pod());
            Rendezvous::Pod
        } else {
            flags.max_restarts.get_or_insert(0);
            Rendezvous::Peers(self.meeting(&mut flags, &mut notes)?.into())
        };

        let of_pod = |name| env::var(name).ok().filter(|_| in_pod);
        let processes =
            of_pod(variables::PROCESSES).or(self.nproc_per_node.clone()).or(of_pod(variables::ACCELERATORS));
        let processes = count_processes(processes.as_deref().unwrap_or(if self.auto_config { "auto" } else { "1" }))?;
        let visible_devices =
            of_pod(variables::VISIBLE_DEVICES_VARIABLE).map_or("CUDA_VISIBLE_DEVICES", |it| it.leak());
        if let (true, Ok(devices)) = (self.virtual_local_rank, env::var(visible_devices)) {
            ensure!(
                devices.split(',').count() >= processes as usize,
                "--virtual-local-rank needs {processes} devices, and {visible_devices} lists only `{devices}`"
            );
        }
        let pod_grace = of_pod(variables::GRACE_SECONDS).and_then(|seconds| seconds.parse().ok());
        let strategy_from = of_pod(variables::STRATEGY_FROM);
        notes.extend(no_effect(
            &[("--strategy", self.strategy.is_some() && strategy_from.is_some())],
            "the job's spec gives one",
        ));
        Ok(Config {
            command: self.worker_command()?,
            processes,
            rendezvous,
            flags,
            notes,
            run_id: self.rdzv_id.or(of_pod(variables::JOB_NAME)).unwrap_or("none".into()),
            role: self.role,
            virtual_local_rank: self.virtual_local_rank.then_some(visible_devices),
            strategy: strategy_from.map_or(self.strategy, |file| (!file.is_empty()).then(|| file.into())),
            standby: !self.no_standby && env::var_os(variables::STANDBY).is_none_or(|value| value != "0"),
            grace: Duration::from_secs(pod_grace.or(self.shutdown_timeout).unwrap_or(30).into()),
            signals: self.signals_to_handle,
            logs: Logs {
                dir: self.log_dir,
                redirects: self.redirects,
                tee: self.tee,
                prefix: self.log_line_prefix_template.filter(|it| !it.is_empty()).or(env::var(PREFIX_TEMPLATE).ok()),
                console_ranks: self.local_ranks_filter.0,
                filters: [self.duplicate_stdout_filters.0, self.duplicate_stderr_filters.0],
            },
        })
    }

    fn worker_command(&self) -> Result<Vec<String>> {
        ensure!(!(self.no_python && self.module), "--no-python and --module exclude each other: drop one");
        let (script, arguments) = self.script.split_first().context("name the script to run")?;
        let mut command = Vec::new();
        if self.run_path || !self.no_python {
            command.extend([flexor_agent::interpreter(), "-u".into()]);
            command.extend((self.module && !self.run_path).then(|| "-m".into()));
        }
        command.push(script.clone());
        command.extend((self.pass_local_rank && !self.use_env).then(|| "--local-rank=${local_rank}".into()));
        command.extend_from_slice(arguments);
        Ok(command)
    }

    /// Where agents meet off Kubernetes, by torchrun's rules.
    fn meeting(&self, flags: &mut Flags, notes: &mut Vec<String>) -> Result<Meeting> {
        let (least, most) = self.nnodes.map_or((1, 1), |nodes| (nodes.least, nodes.most));
        let unit = self.node_unit.unwrap_or(1);
        ensure!(
            least.next_multiple_of(unit) <= most,
            "no size in --nnodes={least}:{most} is a multiple of --node-unit={unit}"
        );
        let endpoint = self.rdzv_endpoint.as_deref().filter(|endpoint| !endpoint.is_empty());
        let mut meeting = Meeting {
            host: "127.0.0.1".into(),
            port: 0,
            may_host: true,
            settings: Settings {
                last_call: Duration::from_secs(2),
                reconnect_wait: Duration::from_millis(500),
                max_repeats: None,
                ..Settings::default()
            },
            local_address: self.local_addr.clone(),
            first_store_port: None,
            join_timeout: Duration::from_secs(600),
        };

        match self.rdzv_backend.as_deref().unwrap_or("static") {
            _ if self.standalone => ensure!(least == 1, "--standalone is for one node: drop it, or drop --nnodes"),
            "static" if most == 1 => meeting.first_store_port = self.master_port,
            "static" => {
                let seat = self.node_rank.unwrap_or(0);
                ensure!(seat < most, "--node-rank={seat} does not fit --nnodes={most}: ranks count from 0");
                if least < most {
                    notes.push(format!(
                        "a static rendezvous always has {most} nodes: for a range, use --rdzv-backend=c10d"
                    ));
                }
                (flags.min_pods, flags.fixed_seat, meeting.may_host) = (Some(most), Some(seat), seat == 0);
                (meeting.host, meeting.port) = match endpoint {
                    Some(endpoint) => split_endpoint(endpoint, STATIC_PORT)?,
                    None => (self.master_addr.clone().unwrap_or(meeting.host), self.master_port.unwrap_or(STATIC_PORT)),
                };
            }
            "c10d" => {
                (meeting.host, meeting.port) = split_endpoint(endpoint.unwrap_or("localhost"), ELASTIC_PORT)?;
                let given = [
                    ("--node-rank", self.node_rank.is_some()),
                    ("--master-addr", self.master_addr.is_some()),
                    ("--master-port", self.master_port.is_some()),
                ];
                notes.extend(no_effect(&given, "an elastic rendezvous chooses ranks and the store"));
            }
            other => bail!(
                "Flexor has its own rendezvous, and cannot use `{other}`: pass --rdzv-backend=c10d, with one of the nodes as --rdzv-endpoint"
            ),
        }
        ensure!(
            meeting.port != 0 || least == 1,
            "port 0 is for one node: give --rdzv-endpoint a port that the others can know"
        );

        self.apply_rdzv_conf(&mut meeting, notes)?;
        let (settings, or) =
            (&mut meeting.settings, |span: Option<Span>, default| span.map_or(default, Duration::from));
        settings.heartbeat_timeout = or(self.heartbeat_timeout, settings.heartbeat_timeout);
        settings.resize_deadline = or(self.resize_deadline, settings.resize_deadline);
        settings.hang_timeout = or(self.hang_timeout, settings.hang_timeout);
        settings.fault_grace = or(self.fault_grace, settings.fault_grace);
        ensure!(settings.heartbeat_timeout >= Duration::from_secs(1), "the heartbeat timeout must be 1s or more");
        Ok(meeting)
    }

    fn apply_rdzv_conf(&self, meeting: &mut Meeting, notes: &mut Vec<String>) -> Result<()> {
        let (mut interval, mut attempts) = (None, None);
        for entry in
            self.rdzv_conf.iter().flat_map(|conf| conf.split(',')).map(str::trim).filter(|entry| !entry.is_empty())
        {
            let (key, value) =
                entry.split_once('=').with_context(|| format!("write --rdzv-conf as KEY=VALUE,..., not `{entry}`"))?;
            let number = || {
                let number = value.trim().parse().ok().filter(|number| (0.0..1e7).contains(number));
                number
                    .with_context(|| format!("--rdzv-conf {key} must be a number from 0 to 10,000,000, not `{value}`"))
            };
            match key.trim() {
                "join_timeout" | "timeout" => meeting.join_timeout = Duration::from_secs_f64(number()?),
                "last_call_timeout" | "lastcall_timeout" => {
                    meeting.settings.last_call = Duration::from_secs_f64(number()?)
                }
                "keep_alive_interval" => interval = Some(number()?),
                "keep_alive_max_attempt" => attempts = Some(number()?),
                "is_host" => {
                    meeting.may_host = matches!(value.trim().to_lowercase().as_str(), "1" | "true" | "t" | "yes" | "y")
                }
                key => notes.push(format!("--rdzv-conf {key} has no effect: Flexor has its own rendezvous")),
            }
        }
        if interval.or(attempts).is_some() {
            // With torchrun's default for whichever is not given.
            meeting.settings.heartbeat_timeout =
                Duration::from_secs_f64(interval.unwrap_or(5.0) * attempts.unwrap_or(3.0));
        }
        Ok(())
    }

    fn idle_flags(&self) -> Vec<String> {
        let groups: [(&[_], _); 6] = [
            (&[("--monitor-interval", self.monitor_interval.is_some())], "a worker's exit is seen at once"),
            (
                &[("--exit-barrier-timeout", self.exit_barrier_timeout.is_some())],
                "a job ends when all of its workers have",
            ),
            (
                &[("--start-method", self.start_method.is_some())],
                "each worker is a process of its own, as under torchrun",
            ),
            (
                &[
                    ("--event-log-handler", self.event_log_handler.is_some()),
                    ("--logs-specs", self.logs_specs.is_some()),
                ],
                "Flexor loads no plug-ins",
            ),
            (
                &[
                    ("--numa-binding", self.numa_binding.is_some()),
                    ("--numa-affinity", self.numa_affinity),
                    ("--membind-policy", self.membind_policy.is_some()),
                ],
                "workers are not bound to cores or memory",
            ),
            (
                &[
                    ("--auto-tunning", self.auto_tunning),
                    ("--save-at-breakpoint", self.save_at_breakpoint),
                    ("--accelerator", self.accelerator.is_some()),
                    ("--training-port", self.training_port.is_some()),
                    ("--ucp_device_type", self.ucp_device_type.is_some()),
                ],
                "it configures a part of DLRover",
            ),
        ];
        groups.into_iter().flat_map(|(flags, why)| no_effect(flags, why)).collect()
    }

    fn flags_idle_in_a_pod(&self) -> Vec<String> {
        let meeting = [
            ("--standalone", self.standalone),
            ("--rdzv-backend", self.rdzv_backend.is_some()),
            ("--rdzv-endpoint", self.rdzv_endpoint.is_some()),
            ("--rdzv-conf", self.rdzv_conf.is_some()),
            ("--node-rank", self.node_rank.is_some()),
            ("--master-addr", self.master_addr.is_some()),
            ("--master-port", self.master_port.is_some()),
            ("--local-addr", self.local_addr.is_some()),
        ];
        let policies = [
            ("--heartbeat-timeout", self.heartbeat_timeout.is_some()),
            ("--hang-timeout", self.hang_timeout.is_some()),
            ("--resize-deadline", self.resize_deadline.is_some()),
            ("--fault-grace", self.fault_grace.is_some()),
            ("--shutdown-timeout", self.shutdown_timeout.is_some()),
        ];
        [
            no_effect(&meeting, "the job's pods meet through its coordinator"),
            no_effect(&policies, "the job's spec sets this"),
        ]
        .concat()
    }
}

fn count_processes(given: &str) -> Result<u32> {
    let count = match given.parse::<i64>() {
        Ok(count) => count,
        Err(_) => flexor_agent::count_devices(given)?.into(),
    };
    ensure!((1..=MAX_PROCESSES.into()).contains(&count), "--nproc-per-node must be 1 to {MAX_PROCESSES}, not {count}");
    Ok(count as u32)
}

fn no_effect(flags: &[(&str, bool)], why: &str) -> Vec<String> {
    flags.iter().filter(|(_, given)| *given).map(|(flag, _)| format!("{flag} has no effect: {why}")).collect()
}

fn split_endpoint(endpoint: &str, default_port: u16) -> Result<(String, u16)> {
    match endpoint.trim().rsplit_once(':').filter(|_| !endpoint.ends_with(']')) {
        Some((host, port)) => {
            let port =
                port.parse().ok().with_context(|| format!("write --rdzv-endpoint as HOST:PORT, not `{endpoint}`"))?;
            Ok((host.into(), port))
        }
        None => Ok((endpoint.trim().into(), default_port)),
    }
}
