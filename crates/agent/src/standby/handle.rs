//! The agent's handle on one standby process. The other end is `flexor_shim/standby.py`.

use std::{
    io::{self, IoSlice},
    os::{
        fd::{AsRawFd, RawFd},
        unix::{net, process::CommandExt},
    },
    process::Command,
    time::Duration,
};

use nix::{
    libc,
    sys::{
        signal::kill,
        socket::{ControlMessage, MsgFlags, sendmsg},
    },
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::{net::UnixDatagram, time::timeout};

use super::import::{Import, Rejection};
use crate::{
    error::{Context, Error},
    process::{self, Pid, Signal},
    worker_env::Variables,
};

/// A standby forks in milliseconds. One that takes this long counts as broken.
const FORK_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Standby {
    pub pid: Pid,
    socket: UnixDatagram,
}

/// What a standby has imported.
#[derive(Clone, Debug, Deserialize)]
pub struct Preloaded {
    /// The imports to share with other pods. Those that depend on a worker's changes to its environment stay private.
    pub imports: Vec<String>,
    /// Whether it can serve a TCPStore.
    pub can_serve_store: bool,
    /// Whether the script's source mentions saving.
    pub may_save: bool,
}

/// A request for a new process. File descriptors come with it.
#[derive(Debug, Serialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Fork<'a> {
    /// It comes with its standard output and error.
    Worker { env: &'a Variables, local_rank: u32 },
    /// A worker of the health check, with the same streams.
    HealthCheck { env: &'a Variables },
    /// It comes with the socket to serve on.
    Store,
    /// The next standby, which comes with a socket of its own. It must not import the `cold` modules.
    /// Each fork takes time, so while its imports are quick it goes on to `more`, with the same environment.
    Import {
        #[serde(flatten)]
        import: &'a Import,
        more: Vec<&'a str>,
        cold: Vec<&'a str>,
    },
}

/// A new standby's first message.
#[derive(Debug, Deserialize)]
pub struct StartupReport {
    /// How many of the imports that it was given have succeeded.
    pub done: usize,
    #[serde(flatten)]
    pub state: Startup,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Startup {
    Ready {
        #[serde(flatten)]
        preloaded: Preloaded,
        /// From the first standby: what to import before the first round.
        script: Option<Vec<Import>>,
    },
    /// The next import has made it unsafe to fork workers from.
    Rejected(Rejection),
}

impl Standby {
    /// Starts the worker's own `command` as a standby. `varying` names the variables that each worker gets later.
    pub fn start(mut command: Command, varying: &[&str]) -> Result<Self, Error> {
        let (socket, theirs) = socket_pair().context("make a socket")?;
        let fd = theirs.as_raw_fd();
        command.env(flexor_api::env::STANDBY_PLAN, json!({"socket": fd, "varying": varying}).to_string());
        // SAFETY: `fcntl` is safe between fork and exec, and `theirs` stays open until after the spawn.
        unsafe { command.pre_exec(move || Ok(nix::Error::result(libc::fcntl(fd, libc::F_SETFD, 0)).map(drop)?)) };
        Ok(Self { pid: process::spawn(&mut command)?, socket })
    }

    /// Waits until a new standby has made its import, or has failed to. It is safe to cancel.
    pub async fn startup_report(&self) -> StartupReport {
        match self.receive().await {
            Ok(startup_report) => startup_report,
            Err(_) => std::future::pending().await, // The preloader acts on its exit, or on its deadline.
        }
    }

    /// Forks a process, which becomes a child of this one. `None` means that the import is not needed.
    pub async fn fork(&self, fork: &Fork<'_>, fds: &[RawFd]) -> io::Result<Option<Pid>> {
        let message = serde_json::to_vec(fork)?;
        let rights = [ControlMessage::ScmRights(fds)];
        sendmsg::<()>(self.socket.as_raw_fd(), &[IoSlice::new(&message)], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
        match timeout(FORK_TIMEOUT, self.receive()).await?? {
            ForkReply::Forked { pid } => Ok(Some(Pid::from_raw(pid))),
            ForkReply::NotNeeded => Ok(None),
        }
    }

    /// Forks the standby that tries `import`, and perhaps `more`.
    pub async fn fork_standby(&self, import: &Import, more: Vec<&str>, cold: Vec<&str>) -> io::Result<Option<Self>> {
        let (socket, theirs) = socket_pair()?;
        let pid = self.fork(&Fork::Import { import, more, cold }, &[theirs.as_raw_fd()]).await?;
        Ok(pid.map(|pid| Self { pid, socket }))
    }

    /// Kills a standby that has not been reaped, with any process that an import has left.
    pub fn kill(self) {
        _ = kill(self.pid, Signal::SIGKILL); // A new fork may not lead its group yet.
        process::signal_group(self.pid, Signal::SIGKILL);
    }

    async fn receive<T: serde::de::DeserializeOwned>(&self) -> io::Result<T> {
        let mut message = Vec::with_capacity(256 << 10);
        self.socket.recv_buf(&mut message).await?;
        Ok(serde_json::from_slice(&message)?)
    }
}

#[derive(Debug, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum ForkReply {
    Forked { pid: i32 },
    NotNeeded,
}

fn socket_pair() -> io::Result<(UnixDatagram, net::UnixDatagram)> {
    let (ours, theirs) = net::UnixDatagram::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixDatagram::from_std(ours)?, theirs))
}
