//! `flexor run`: turns the flags of torchrun and dlrover-run into an agent's configuration.

mod arguments;
mod ignored_flags;
mod rendezvous;

use std::{env, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use flexor_agent::{Config, Logs, Rendezvous};
use flexor_api::env as variables;
use flexor_rendezvous::{Flags, MAX_PROCESSES};

pub use self::arguments::Arguments;
use self::ignored_flags::no_effect;

const PREFIX_TEMPLATE: &str = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE";

impl Arguments {
    pub fn into_config(self) -> Result<Config> {
        if let Some(shell) = &self.print_completion {
            bail!("completions are for all of flexor: run `flexor completions {shell}`");
        }
        let in_pod = env::var_os(variables::INIT_DIR).is_some();
        let mut notes = self.ignored_flags();
        let mut flags = Flags {
            min_pods: self.nnodes.map(|nodes| nodes.min),
            max_pods: self.nnodes.map(|nodes| nodes.max),
            size_unit: self.node_unit,
            max_restarts: self.max_restarts,
            fixed_seat: None,
            network_check: self.network_check || self.comm_perf_test || self.precheck > Some(0),
            exclude_straggler: self.exclude_straggler,
        };
        let rendezvous = if in_pod {
            notes.extend(self.flags_ignored_in_a_pod());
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
}

fn count_processes(given: &str) -> Result<u32> {
    let count = match given.parse::<i64>() {
        Ok(count) => count,
        Err(_) => flexor_agent::count_devices(given)?.into(),
    };
    ensure!((1..=MAX_PROCESSES.into()).contains(&count), "--nproc-per-node must be 1 to {MAX_PROCESSES}, not {count}");
    Ok(count as u32)
}
