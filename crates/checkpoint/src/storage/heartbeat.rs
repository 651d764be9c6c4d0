//! Heartbeats: the files by which a run shows others that it is using a path.
//!
//! They only keep a second run from starting. What stops two runs from writing at once is the journal.

use std::fs;

use futures::future::join_all;
use jiff::Timestamp;
use nix::{errno::Errno, sys::signal::kill, unistd::Pid};
use object_store::PutMode;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::{Storage, VERSION, journal::FOLDER};
use crate::Error;

const PREFIX: &str = "run-";

/// The contents of one keeper's heartbeat file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Heartbeat {
    version: u32,
    pub run: String,
    pub phase: Phase,
    /// By its writer's clock.
    pub time: Timestamp,
    pub node: String,
    process: Option<Process>,
}

/// The stage of a run's use of a path.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// It wants the path, and is checking whether another run has asked at the same moment.
    Asking,
    Running,
    /// Its training is over, and its last snapshot is being written.
    Ending,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Process {
    /// The kernel's boot id and the PID namespace. `pid` is valid only within those.
    scope: String,
    pid: i32,
}

impl Heartbeat {
    /// A heartbeat of this process, with the present time.
    pub fn new(run: &str, phase: Phase, node: &str) -> Self {
        let process = pid_scope().map(|scope| Process { scope, pid: Pid::this().as_raw() });
        Self { version: VERSION, run: run.into(), phase, time: Timestamp::now(), node: node.into(), process }
    }

    /// Whether its writer ran in this process's PID namespace and has ended, so that there is no need to wait for a
    /// timeout.
    pub fn is_of_a_dead_process(&self) -> bool {
        self.process.as_ref().is_some_and(|process| {
            pid_scope().as_ref() == Some(&process.scope) && kill(Pid::from_raw(process.pid), None) == Err(Errno::ESRCH)
        })
    }
}

impl Storage {
    /// Writes the heartbeat of the keeper at `index` in its round.
    pub(crate) async fn write_heartbeat(&self, index: usize, heartbeat: &Heartbeat) -> Result<(), Error> {
        self.put_json(&heartbeat_file(&heartbeat.run, index), heartbeat, PutMode::Overwrite).await.map(drop)
    }

    /// Every run's heartbeats, each with its file.
    pub(crate) async fn heartbeats(&self) -> Result<Vec<(String, Heartbeat)>, Error> {
        let names = self.files(FOLDER).await?.into_keys().filter(|name| name.starts_with(PREFIX));
        let read = |name| async move {
            let file = format!("{FOLDER}/{name}");
            match self.get_json(&file).await {
                Err(Error::Damaged { .. }) => Ok(None),
                result => result.map(|heartbeat| Some((file, heartbeat?))),
            }
        };
        join_all(names.map(read)).await.into_iter().filter_map(Result::transpose).collect()
    }

    pub(crate) async fn remove_heartbeat(&self, run: &str, index: usize) -> Result<(), Error> {
        self.remove(&heartbeat_file(run, index)).await
    }
}

fn heartbeat_file(run: &str, index: usize) -> String {
    let name = hex::encode(&digest(&SHA256, run.as_bytes()).as_ref()[..8]);
    format!("{FOLDER}/{PREFIX}{name}-{index}.json")
}

fn pid_scope() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!("{} {}", boot.trim(), namespace.display()))
}
