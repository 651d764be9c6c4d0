//! What `/proc` says about processes: their state, their parents, and how much work they have done.

use std::{collections::HashMap, fs, time::Duration};

use nix::unistd::Pid;
use procfs::{
    FromRead,
    process::{Stat, StatFlags},
};

/// The work that some processes have done since they started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    /// Their CPU time, with that of the children that they have reaped.
    pub cpu_time: Duration,
    /// The bytes that they have read and written.
    pub io_bytes: u64,
}

/// Whether a signal has stopped the process. One that a debugger holds does not count.
pub fn is_stopped(pid: Pid) -> bool {
    stat(pid).is_some_and(|stat| stat.state == 'T')
}

/// Whether the process has exited or begun to. Its peers may see its sockets close well before its parent is told.
pub fn is_exiting(pid: Pid) -> bool {
    // The kernel sets this flag before it closes the process's files.
    stat(pid).is_none_or(|stat| stat.flags & StatFlags::PF_EXITING.bits() != 0)
}

/// The name that `ps` shows for the process.
pub fn name_of(pid: Pid) -> String {
    stat(pid).map(|stat| stat.comm).unwrap_or_default()
}

/// The activity of these processes together.
pub fn activity_of(pids: &[Pid]) -> Activity {
    let mut activity = Activity::default();
    for stat in pids.iter().filter_map(|&pid| stat(pid)) {
        activity.add(&stat);
    }
    activity
}

/// The activity of each of the sessions that `leaders` began. A session with no process left is missing.
pub fn activity_by_session(leaders: &[Pid]) -> HashMap<Pid, Activity> {
    let mut sessions: HashMap<Pid, Activity> = HashMap::new();
    for stat in all() {
        let leader = Pid::from_raw(stat.session);
        if leaders.contains(&leader) {
            sessions.entry(leader).or_default().add(&stat);
        }
    }
    sessions
}

/// Every process. `procfs::process::all_processes` would also open each one's folder, and the sweep waits for this.
pub(super) fn all() -> impl Iterator<Item = Stat> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| stat(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)))
}

impl Activity {
    fn add(&mut self, stat: &Stat) {
        let ticks = (stat.utime + stat.stime).saturating_add_signed(stat.cutime + stat.cstime);
        self.cpu_time += Duration::from_millis(1000 * ticks / procfs::ticks_per_second());
        // Not `procfs::process::Io`, which refuses gVisor's file because that has `char` for `rchar`.
        let io = fs::read_to_string(format!("/proc/{}/io", stat.pid)).unwrap_or_default();
        let counts = io.lines().filter_map(|line| line.split_once("char: ")?.1.parse::<u64>().ok());
        self.io_bytes = counts.fold(self.io_bytes, u64::saturating_add);
    }
}

fn stat(pid: Pid) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

#[cfg(test)]
mod tests {
    use std::{os::unix::fs::symlink, process::Command};

    use nix::sys::wait::{Id, WaitPidFlag, waitid};

    use super::*;

    #[test]
    fn a_process_is_exiting_before_it_has_been_reaped() {
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        let pid = Pid::from_raw(child.id() as i32);
        assert!(!is_exiting(pid));
        child.kill().unwrap();
        waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        assert!(stat(pid).is_some() && is_exiting(pid));
        child.wait().unwrap();
    }

    #[test]
    fn no_name_hides_a_process_from_the_sweep() {
        use std::{ffi::OsStr, os::unix::ffi::OsStrExt, process::Stdio};

        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join(OsStr::from_bytes(b"a) Z 1 (\n\xff"));
        symlink("/bin/sh", &program).unwrap();
        let mut child = Command::new(program).stdin(Stdio::piped()).spawn().unwrap();
        let is_found = crate::process::descendants(&[]).contains(&Pid::from_raw(child.id() as i32));
        child.wait().unwrap();
        assert!(is_found);
    }
}
