//! Reads the rendezvous flags of `flexor run`, which apply outside Kubernetes.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flexor_agent::PeerRendezvous;
use flexor_api::Span;
use flexor_rendezvous::{Flags, Settings};

use super::{
    arguments::{Arguments, Nodes},
    ignored_flags::no_effect,
};

const STATIC_PORT: u16 = 29500;
const ELASTIC_PORT: u16 = 29400;

impl Arguments {
    /// Where the agents meet, by torchrun's rules.
    pub(super) fn meeting(&self, flags: &mut Flags, notes: &mut Vec<String>) -> Result<PeerRendezvous> {
        let Nodes { min, max } = self.nnodes.unwrap_or(Nodes { min: 1, max: 1 });
        let unit = self.node_unit.unwrap_or(1);
        ensure!(
            min.next_multiple_of(unit) <= max,
            "no size in --nnodes={min}:{max} is a multiple of --node-unit={unit}"
        );
        let endpoint = self.rdzv_endpoint.as_deref().filter(|endpoint| !endpoint.is_empty());
        let mut meeting = PeerRendezvous {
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
            _ if self.standalone => ensure!(min == 1, "--standalone is for one node: drop it, or drop --nnodes"),
            "static" if max == 1 => meeting.first_store_port = self.master_port,
            "static" => {
                let seat = self.node_rank.unwrap_or(0);
                ensure!(seat < max, "--node-rank={seat} does not fit --nnodes={max}: ranks count from 0");
                if min < max {
                    notes.push(format!(
                        "a static rendezvous always has {max} nodes: for a range, use --rdzv-backend=c10d"
                    ));
                }
                flags.min_pods = Some(max);
                flags.fixed_seat = Some(seat);
                meeting.may_host = seat == 0;
                if let Some(endpoint) = endpoint {
                    (meeting.host, meeting.port) = split_endpoint(endpoint, STATIC_PORT)?;
                } else {
                    meeting.host = self.master_addr.clone().unwrap_or(meeting.host);
                    meeting.port = self.master_port.unwrap_or(STATIC_PORT);
                }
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
            meeting.port != 0 || min == 1,
            "port 0 is for one node: give --rdzv-endpoint a port that the others can know"
        );

        self.apply_rdzv_conf(&mut meeting, notes)?;
        let settings = &mut meeting.settings;
        let or = |span: Option<Span>, default| span.map_or(default, Duration::from);
        settings.heartbeat_timeout = or(self.heartbeat_timeout, settings.heartbeat_timeout);
        settings.resize_deadline = or(self.resize_deadline, settings.resize_deadline);
        settings.hang_timeout = or(self.hang_timeout, settings.hang_timeout);
        settings.fault_grace = or(self.fault_grace, settings.fault_grace);
        ensure!(settings.heartbeat_timeout >= Duration::from_secs(1), "the heartbeat timeout must be 1s or more");
        Ok(meeting)
    }

    fn apply_rdzv_conf(&self, meeting: &mut PeerRendezvous, notes: &mut Vec<String>) -> Result<()> {
        let mut interval = None;
        let mut attempts = None;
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
