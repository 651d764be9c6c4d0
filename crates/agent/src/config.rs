//! The agent's settings, as the command line gives them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    str::FromStr,
    time::Duration,
};

use flexor_rendezvous::{Flags, Settings};
use nix::sys::signal::Signal;

/// An agent's settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// The worker's command line. `${local_rank}` in it is replaced.
    pub command: Vec<String>,
    /// How many workers to run.
    pub processes: u32,
    /// Where the coordinator is.
    pub rendezvous: Rendezvous,
    /// What to ask of the coordinator.
    pub flags: Flags,
    /// A sentence for each flag that has no effect.
    pub notes: Vec<String>,
    /// `TORCHELASTIC_RUN_ID`.
    pub run_id: String,
    /// `ROLE_NAME`.
    pub role: String,
    /// The variable that lists the visible accelerators, if each worker is to see only one and have `LOCAL_RANK` 0.
    pub virtual_local_rank: Option<&'static str>,
    /// The file with the job's strategy.
    pub strategy: Option<PathBuf>,
    /// Whether workers are forked from a warm standby.
    pub standby: bool,
    /// The time between SIGTERM and SIGKILL in a planned stop.
    pub grace: Duration,
    /// The signals that make the agent pass them on to its workers, and leave.
    pub signals: Vec<Signal>,
    /// Where the workers' output goes.
    pub logs: Logs,
}

/// Where an agent finds its coordinator.
#[derive(Clone, Debug)]
pub enum Rendezvous {
    /// As its pod's environment says.
    Pod,
    /// Among its peers, off Kubernetes.
    Peers(Box<PeerRendezvous>),
}

/// A rendezvous off Kubernetes. An agent on the machine that `host` names hosts the coordinator.
#[derive(Clone, Debug)]
pub struct PeerRendezvous {
    /// The coordinator's host name or address.
    pub host: String,
    /// Its port. With 0 the agent hosts one for itself alone.
    pub port: u16,
    /// Whether this agent may host it.
    pub may_host: bool,
    /// The coordinator's settings, if this agent hosts it.
    pub settings: Settings,
    /// The host name or address at which peers reach this agent. Default: the one that faces the coordinator.
    pub local_address: Option<String>,
    /// The port to use for the first round's store, if it is free.
    pub first_store_port: Option<u16>,
    /// How long to wait for a round before giving up.
    pub join_timeout: Duration,
}

/// Where the workers' output goes, as torchrun's flags have it.
#[derive(Clone, Debug, Default)]
pub struct Logs {
    /// `--log-dir`.
    pub dir: Option<PathBuf>,
    /// `--redirects`: to a file only.
    pub redirects: Streams,
    /// `--tee`: to a file, and to the console with a prefix.
    pub tee: Streams,
    /// `--log-line-prefix-template`.
    pub prefix: Option<String>,
    /// `--local-ranks-filter`: only these reach the console. Empty is all.
    pub console_ranks: BTreeSet<u32>,
    /// `--duplicate-stdout-filters` and `--duplicate-stderr-filters`.
    pub filters: [Vec<String>; 2],
}

/// Which streams of which workers: `0` none, `1` stdout, `2` stderr, `3` both, or by local rank as in `0:1,1:3`.
#[derive(Clone, Debug, Default)]
pub struct Streams {
    all: u8,
    by_rank: BTreeMap<u32, u8>,
}

impl Streams {
    /// Whether `stream` (0 is stdout, 1 stderr) of this worker is selected.
    pub(crate) fn has(&self, local_rank: u32, stream: usize) -> bool {
        self.by_rank.get(&local_rank).unwrap_or(&self.all) >> stream & 1 == 1
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.all == 0 && self.by_rank.values().all(|&streams| streams == 0)
    }
}

impl FromStr for Streams {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let streams = |text: &str| text.parse().ok().filter(|&streams: &u8| streams <= 3);
        let entry =
            |entry: &str| entry.split_once(':').and_then(|(rank, std)| Some((rank.parse().ok()?, streams(std)?)));
        let parsed = match streams(text) {
            Some(all) => Some(Self { all, by_rank: BTreeMap::new() }),
            None => text.split(',').map(entry).collect::<Option<_>>().map(|by_rank| Self { all: 0, by_rank }),
        };
        parsed.ok_or("use 0 (none), 1 (stdout), 2 (stderr) or 3 (both), or a list by local rank such as 0:1,1:3")
    }
}
