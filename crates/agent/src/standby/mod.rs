//! The agent's handle on one standby process. The other end is `flexor_shim/standby.py`.

pub mod cold_imports;
pub mod preloader;

use std::{
    collections::BTreeMap,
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

use crate::{
    Error,
    error::Context,
    process::{self, Pid, Signal},
    worker_env::Variables,
};

/// A standby forks in milliseconds. One that takes this long is taken for broken.
const FORK_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Standby {
    pub pid: Pid,
    socket: UnixDatagram,
}

/// An import for a standby to make.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Import {
    /// A module, or `module:a,b` for `from module import a, b`.
    pub target: String,
    /// The script's changes to the environment by then, if they are known.
    pub env: Option<BTreeMap<String, Option<String>>>,
    /// Whether code with effects may run before it. Only the script's prologue is known to have none.
    #[serde(default = "yes")]
    pub follows_code: bool,
    /// What else the script has changed by then, in the words of `flexor_shim/settings.py`.
    #[serde(default)]
    pub changed_settings: Vec<String>,
}

/// What a standby has imported.
#[derive(Clone, Debug, Deserialize)]
pub struct Warmth {
    /// The imports that do not depend on what a worker puts in the environment, which is not for other pods to see.
    pub imports: Vec<String>,
    /// Whether it can serve a TCPStore.
    pub store: bool,
    /// Whether the script's source speaks of saving.
    pub may_save: bool,
}

/// Why workers must make an import themselves.
#[derive(Debug, Deserialize)]
pub struct Rejection {
    /// The rest of a sentence that begins with the module's name.
    pub why: String,
    /// How long the import took.
    pub seconds: f64,
    /// The modules that it imports, which may still be fit.
    #[serde(default)]
    pub dependencies: Vec<String>,
    /// Whether its only fault is that it imports a cold module.
    #[serde(default)]
    pub is_consequence: bool,
}

/// What a standby answers with a new process.
#[derive(Debug, Serialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Fork<'a> {
    /// It comes with its standard output and error.
    Worker { env: &'a Variables, local_rank: u32 },
    /// A worker of the health check, with the same streams.
    Check { env: &'a Variables },
    /// It comes with the socket to serve on.
    Store,
    /// The next standby, which comes with a socket of its own. It must not import the `cold` modules.
    /// While its imports are quick it goes on to `more`, in the same circumstances, since each fork takes time.
    Import {
        #[serde(flatten)]
        import: &'a Import,
        more: Vec<&'a str>,
        cold: Vec<&'a str>,
    },
}

/// The first thing that a new standby says.
#[derive(Debug, Deserialize)]
pub struct Greeting {
    /// How many of the imports that it was given have succeeded.
    pub done: usize,
    #[serde(flatten)]
    pub state: State,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum State {
    Ready {
        #[serde(flatten)]
        warmth: Warmth,
        /// From the first standby: what to import before the first round.
        script: Option<Vec<Import>>,
    },
    /// The next import has made it unfit.
    Rejected(Rejection),
}

#[derive(Debug, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Answer {
    Forked { pid: i32 },
    NotNeeded,
}

impl Import {
    /// An import of which only the name is known.
    pub fn named(target: String) -> Self {
        Self { target, env: None, follows_code: true, changed_settings: Vec::new() }
    }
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
    pub async fn greeting(&self) -> Greeting {
        match self.receive().await {
            Ok(greeting) => greeting,
            Err(_) => std::future::pending().await, // Its exit or its deadline tells the rest.
        }
    }

    /// Forks a process, which becomes a child of this one. None is an import that there is no need for.
    pub async fn fork(&self, fork: &Fork<'_>, fds: &[RawFd]) -> io::Result<Option<Pid>> {
        let message = serde_json::to_vec(fork)?;
        let rights = [ControlMessage::ScmRights(fds)];
        sendmsg::<()>(self.socket.as_raw_fd(), &[IoSlice::new(&message)], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
        match timeout(FORK_TIMEOUT, self.receive()).await?? {
            Answer::Forked { pid } => Ok(Some(Pid::from_raw(pid))),
            Answer::NotNeeded => Ok(None),
        }
    }

    /// Forks the standby that tries `import`, and perhaps `more`.
    pub async fn fork_successor(&self, import: &Import, more: Vec<&str>, cold: Vec<&str>) -> io::Result<Option<Self>> {
        let (socket, theirs) = socket_pair()?;
        let pid = self.fork(&Fork::Import { import, more, cold }, &[theirs.as_raw_fd()]).await?;
        Ok(pid.map(|pid| Self { pid, socket }))
    }

    /// Kills a standby whose exit has not been collected, with any process that an import has left.
    pub fn end(self) {
        _ = kill(self.pid, Signal::SIGKILL); // A new fork may not lead its group yet.
        process::signal_group(self.pid, Signal::SIGKILL);
    }

    async fn receive<T: serde::de::DeserializeOwned>(&self) -> io::Result<T> {
        let mut message = Vec::with_capacity(256 << 10);
        self.socket.recv_buf(&mut message).await?;
        Ok(serde_json::from_slice(&message)?)
    }
}

fn socket_pair() -> io::Result<(UnixDatagram, net::UnixDatagram)> {
    let (ours, theirs) = net::UnixDatagram::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixDatagram::from_std(ours)?, theirs))
}

fn yes() -> bool {
    true
}
