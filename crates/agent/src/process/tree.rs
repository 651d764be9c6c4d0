//! Finds and kills the processes below this one.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, getpid},
};

use super::stat;
use crate::error::Error;

/// How long a process may take to die of SIGKILL before the pod is given up.
const KILL_TIMEOUT: Duration = Duration::from_secs(60);

/// Every process below this one, zombies too, except those that are `spared` and all below them.
pub fn descendants(spared: &[Pid]) -> Vec<Pid> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for stat in stat::all() {
        let pid = Pid::from_raw(stat.pid);
        if !spared.contains(&pid) {
            children.entry(Pid::from_raw(stat.ppid)).or_default().push(pid);
        }
    }

    let mut found = children.remove(&getpid()).unwrap_or_default();
    let mut visited = 0;
    while let Some(pid) = found.get(visited) {
        found.extend(children.remove(pid).unwrap_or_default());
        visited += 1;
    }
    found
}

/// Kills the [`descendants`], and returns them.
///
/// One that forks meanwhile leaves an orphan, which a subreaper adopts. So call this again after each exit,
/// until it returns none.
pub fn kill_descendants(spared: &[Pid]) -> Vec<Pid> {
    let found = descendants(spared);
    for &pid in &found {
        _ = kill(pid, Signal::SIGKILL);
    }
    found
}

/// One pass of a sweep that began at `since`: kills the [`descendants`], and returns a deadline while any is left.
///
/// Call it again after each exit, and at that deadline, when it fails.
pub fn sweep(spared: &[Pid], since: Instant, now: Instant) -> Result<Option<Instant>, Error> {
    let deadline = since + KILL_TIMEOUT;
    match kill_descendants(spared) {
        left if left.is_empty() => Ok(None),
        _ if now < deadline => Ok(Some(deadline)),
        left => Err(Error::Unkillable(left.into_iter().map(Pid::as_raw).collect())),
    }
}
