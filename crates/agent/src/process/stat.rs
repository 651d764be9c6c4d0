//! What `/proc` says of processes.

use std::{collections::HashMap, fs, time::Duration};

use nix::unistd::Pid;

/// `USER_HZ` is 100 on every architecture that PyTorch runs on.
const TICK_MILLISECONDS: u64 = 10;
/// The kernel sets this flag before it closes a process's files.
const PF_EXITING: u32 = 0x4;

#[derive(Debug)]
pub struct Stat {
    pub parent: Pid,
    session: Pid,
    state: char,
    flags: u32,
    /// Its own time, and that of the children that it has collected.
    ticks: u64,
}

/// What some processes have done so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Effort {
    /// Tsuccessor time on a processor.
    pub processor: Duration,
    /// What they have read and written.
    pub bytes: u64,
}

/// Whether a signal has stopped it. One that a debugger holds has not been.
pub fn is_stopped(pid: Pid) -> bool {
    Stat::of(pid).is_some_and(|stat| stat.state == 'T')
}

/// Whether it is gone or on its way. Its peers may see its sockets close well before its parent hears of it.
pub fn is_exiting(pid: Pid) -> bool {
    Stat::of(pid).is_none_or(|stat| stat.flags & PF_EXITING != 0)
}

/// The name that `ps` shows for it.
pub fn name_of(pid: Pid) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/comm")).unwrap_or_default()).trim_end().into()
}

/// The effort of each session, by its leader.
pub fn efforts_by_session() -> HashMap<Pid, Effort> {
    let mut efforts: HashMap<Pid, Effort> = HashMap::new();
    for (pid, stat) in all() {
        efforts.entry(stat.session).or_default().add(pid, &stat);
    }
    efforts
}

/// The effort of these processes together.
pub fn effort_of(pids: &[Pid]) -> Effort {
    let mut effort = Effort::default();
    pids.iter().filter_map(|&pid| Some((pid, Stat::of(pid)?))).for_each(|(pid, stat)| effort.add(pid, &stat));
    effort
}

pub fn all() -> impl Iterator<Item = (Pid, Stat)> {
    let names = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.file_name());
    names
        .filter_map(|name| name.to_str()?.parse().ok())
        .map(Pid::from_raw)
        .filter_map(|pid| Some((pid, Stat::of(pid)?)))
}

impl Effort {
    fn add(&mut self, pid: Pid, stat: &Stat) {
        let io = fs::read_to_string(format!("/proc/{pid}/io")).unwrap_or_default();
        let counts = io.lines().filter_map(|line| line.get(1..)?.strip_prefix("char: ")?.parse::<u64>().ok());
        self.processor += Duration::from_millis(TICK_MILLISECONDS * stat.ticks);
        self.bytes = counts.fold(self.bytes, u64::saturating_add);
    }
}

impl Stat {
    fn of(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name comes before, in parentheses, and may hold any byte.
        let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let fields = Vec::from_iter(after_name.split_whitespace().take(15));
        let pid_at = |index: usize| fields.get(index)?.parse().ok().map(Pid::from_raw);
        let ticks = fields.iter().skip(11).filter_map(|field| field.parse::<u64>().ok()).sum();
        let flags = fields.get(6)?.parse().ok()?;
        Some(Self { flags, parent: pid_at(1)?, session: pid_at(3)?, state: fields[0].chars().next()?, ticks })
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use nix::sys::wait::{Id, WaitPidFlag, waitid};

    use super::*;

    #[test]
    fn a_process_is_exiting_before_it_has_been_collected() {
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        let pid = Pid::from_raw(child.id() as i32);
        assert!(!is_exiting(pid));
        child.kill().unwrap();
        waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        assert!(Stat::of(pid).is_some() && is_exiting(pid));
        child.wait().unwrap();
    }
}
