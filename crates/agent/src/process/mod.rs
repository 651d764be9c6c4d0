//! Children, signals and process trees. Every exit status is collected in one place, the [`Reaper`].

mod stat;
mod tree;

use std::{
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitStatus},
    task::Poll,
};

use nix::{libc, sys::prctl, unistd};
pub use nix::{sys::signal::Signal, unistd::Pid};
pub use stat::{Activity, activity_by_session, activity_of, is_exiting, is_stopped, name_of};
use tokio::signal::unix::{self, SignalKind};
pub use tree::{descendants, kill_descendants, sweep};

use crate::error::Error;

/// The exit code of a pod that was told to stop. It is no failure of the script's.
pub const STOPPED: u8 = 128 + Signal::SIGTERM as u8;
/// The exit code of a process that was killed, and of a pod whose agent was.
pub const KILLED: u8 = 128 + Signal::SIGKILL as u8;

/// Adopts every orphan below this process, and collects the exit of each child.
#[derive(Debug)]
pub struct Reaper(unix::Signal);

/// Several signals, as one stream.
#[derive(Debug)]
pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Reaper {
    /// Nothing else in the process may wait for a child from now on.
    pub fn new() -> io::Result<Self> {
        prctl::set_child_subreaper(true)?;
        unix::signal(SignalKind::child()).map(Self)
    }

    /// The next child to end. It is safe to cancel.
    pub async fn next(&mut self) -> (Pid, ExitStatus) {
        loop {
            let mut status = 0;
            // SAFETY: `status` outlives the call.
            match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
                pid @ 1.. => return (Pid::from_raw(pid), ExitStatus::from_raw(status)),
                _ => _ = self.0.recv().await,
            }
        }
    }
}

impl Signals {
    /// From now on these signals do nothing but arrive here. Under `nohup`, SIGHUP stays ignored.
    pub fn new(signals: &[Signal]) -> io::Result<Self> {
        let listen = |&signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?));
        let is_wanted = |&&signal: &&Signal| signal != Signal::SIGHUP || !is_ignored(signal);
        signals.iter().filter(is_wanted).map(listen).collect::<io::Result<_>>().map(Self)
    }

    /// The next signal. It is safe to cancel.
    pub async fn next(&mut self) -> Signal {
        std::future::poll_fn(|context| {
            let mut streams = self.0.iter_mut();
            let arrived = streams.find_map(|(signal, stream)| stream.poll_recv(context).is_ready().then_some(*signal));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Starts `command` in a session of its own, to be killed when the calling thread ends.
pub fn spawn(command: &mut Command) -> Result<Pid, Error> {
    let parent = unistd::getpid();
    let detach = move || {
        unistd::setsid()?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if unistd::getppid() == parent { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: between fork and exec the closure makes only system calls, and allocates nothing.
    let child = unsafe { command.pre_exec(detach) }.spawn();
    let program = || command.get_program().to_string_lossy().into_owned();
    child.map(|child| Pid::from_raw(child.id() as i32)).map_err(|cause| Error::Spawn { program: program(), cause })
}

/// Sends `signal` to the group that `leader` began, and wakes it if it is stopped. Returns whether it exists.
pub fn signal_group(leader: Pid, signal: Signal) -> bool {
    let exists = nix::sys::signal::killpg(leader, signal).is_ok();
    _ = nix::sys::signal::killpg(leader, Signal::SIGCONT);
    exists
}

/// Stops the groups that `leaders` began, and then this process. It returns once all have been continued.
pub fn suspend_with(leaders: &[Pid]) {
    let signal_all = |signal| leaders.iter().for_each(|&leader| _ = nix::sys::signal::killpg(leader, signal));
    signal_all(Signal::SIGSTOP);
    _ = nix::sys::signal::raise(Signal::SIGSTOP);
    signal_all(Signal::SIGCONT);
}

/// The exit code that a shell would report.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// How a process ended, as the end of a sentence.
pub fn describe(status: ExitStatus) -> String {
    match status.signal().map(Signal::try_from) {
        Some(Ok(Signal::SIGKILL)) => "was killed by SIGKILL, which often means that memory ran out".into(),
        Some(Ok(signal)) => format!("was killed by {signal}"),
        _ => format!("exited with code {}", exit_code(status)),
    }
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
