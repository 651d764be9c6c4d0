//! PID 1 of a pod: runs its command, reaps orphans, passes signals on, and exits with a code that can be trusted.
//!
//! A launcher's own exit code cannot be: `torchrun ...; echo done` hides a failure, and a shell dies of SIGTERM
//! while the workers below it still need their grace period. So each agent that the command starts connects to
//! this process, and reports how it ends.

use std::{
    collections::BTreeSet,
    env, fs,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::{
        fs::{PermissionsExt, symlink},
        net,
    },
    path::Path,
    process::{Command, ExitStatus},
    sync::atomic::{AtomicBool, Ordering},
};

use axum::serve::Listener;
use flexor_api::env::{INIT_DIR, SCRATCH_DIR};
use nix::{sys::signal::kill, unistd};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
};

use crate::{
    error::{Context, Error},
    process::{self, KILLED, Pid, Reaper, STOPPED, Signal, Signals},
    scratch::{self, Scratch, prepended},
};

/// The commands that run this executable when a launcher calls them.
pub const LAUNCHER_COMMANDS: [&str; 3] = ["flexor", "torchrun", "dlrover-run"];

const SOCKET: &str = "init.sock";
const STOP_SIGNALS: [Signal; 4] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT];
const FORWARDED_SIGNALS: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];
const NEVER_JOINED: &str = "the command ended without calling torchrun, dlrover-run or flexor run. If it is the \
    worker itself, set `launch: worker`. If it replaces PYTHONPATH, add to it instead";

/// Set once the agent has reported its exit, after which PID 1 closes the connection.
static HAS_REPORTED_EXIT: AtomicBool = AtomicBool::new(false);

/// Copies this executable into `folder`, for a container that has none, and the kernels if they lie beside it.
pub fn install(folder: &Path) -> Result<(), Error> {
    // A restarted sandbox runs the init container again, and a running executable cannot be overwritten.
    let staged = folder.join(".flexor");
    let target = folder.join("flexor");
    fs::copy("/proc/self/exe", &staged)
        .and_then(|_| fs::rename(&staged, &target))
        .context(format!("copy the agent to {}", target.display()))?;

    let Some(kernels) = scratch::kernels() else { return Ok(()) };
    let target = folder.join(scratch::KERNELS);
    let copy = |file: io::Result<fs::DirEntry>| file.and_then(|it| fs::copy(it.path(), target.join(it.file_name())));
    let copied =
        fs::create_dir_all(&target).and_then(|()| fs::read_dir(kernels)?.try_for_each(|it| copy(it).map(drop)));
    copied.context(format!("copy the kernels to {}", target.display()))
}

/// Runs a pod's `command`, and returns the pod's exit code: 0 only if it, and the training in it, succeeded.
pub async fn run(command: &[String], is_worker: bool) -> Result<u8, Error> {
    let scratch = Scratch::new()?;
    let mut listener = prepare_folder(scratch.path()).context(format!("write to {}", scratch.path().display()))?;
    let mut signals = Signals::new(&[&STOP_SIGNALS[..], &FORWARDED_SIGNALS].concat()).context("handle signals")?;
    let mut reaper = Reaper::new().context("adopt orphans")?;
    let child = process::spawn(&mut launcher(command, is_worker, &scratch))?;

    let mut agent: Option<(Pid, UnixStream)> = None;
    let mut agent_exit = None;
    let mut finished_launches = 0;
    let mut status = None;
    let mut stopped = false;
    while status.is_none() || agent.is_some() {
        tokio::select! {
            biased;
            signal = signals.next() => {
                let stopping = STOP_SIGNALS.contains(&signal);
                stopped |= stopping;
                if stopping && agent.is_none() {
                    process::signal_group(child, signal);
                    continue;
                }
                // The rest of the launcher's group, a `tee` for one, is left to serve the workers while they stop.
                let targets = [agent.as_ref().map(|(pid, _)| *pid), status.is_none().then_some(child)];
                for pid in BTreeSet::from_iter(targets.into_iter().flatten()) {
                    _ = kill(pid, signal);
                }
            }
            exit = await_agent_exit(&mut agent) => {
                finished_launches += u32::from(exit == AgentExit::Finished);
                agent = None;
                agent_exit = Some(exit);
            }
            (mut stream, _) = Listener::accept(&mut listener), if agent.is_none() => {
                let pid = stream.peer_cred().ok().and_then(|peer| peer.pid()).map_or(child, Pid::from_raw);
                // An agent that gets no answer exits, as it should in a pod that is stopping.
                if !stopped && stream.write_all(format!("{finished_launches}\n").as_bytes()).await.is_ok() {
                    agent = Some((pid, stream));
                }
            }
            (pid, exit) = reaper.next() => if pid == child {
                status = Some(exit);
            },
        }
    }
    process::kill_descendants(&[]);
    Ok(status.map_or(1, |status| pod_exit_code(status, agent_exit, stopped)))
}

/// What an agent tells PID 1 as it exits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AgentExit {
    Finished,
    Failed,
    Left,
    /// It ended without a report.
    Killed,
}

/// An agent's connection to PID 1.
#[derive(Debug)]
pub(crate) struct InitConnection {
    stream: net::UnixStream,
    /// How many earlier agents in this pod have finished their training.
    pub launch: u32,
}

impl InitConnection {
    pub fn open() -> Result<Self, Error> {
        let connect = || {
            let stream = net::UnixStream::connect(Path::new(&env::var_os(INIT_DIR).unwrap_or_default()).join(SOCKET))?;
            let mut line = String::new();
            BufReader::new(&stream).read_line(&mut line)?;
            let launch = line.trim().parse().map_err(|_| io::Error::other("the pod is stopping"))?;

            // In a container the death of PID 1 kills everything. `flexor local` has no containers.
            let mut watched = stream.try_clone()?;
            std::thread::spawn(move || {
                _ = watched.read_to_end(&mut Vec::new());
                if !HAS_REPORTED_EXIT.load(Ordering::SeqCst) {
                    std::process::exit(KILLED.into());
                }
            });
            io::Result::Ok(Self { stream, launch })
        };
        connect().context("connect to the pod's first process")
    }

    pub fn report_exit(mut self, exit: AgentExit) {
        HAS_REPORTED_EXIT.store(true, Ordering::SeqCst);
        _ = self.stream.write_all(&[exit as u8]);
    }
}

/// The variable through which bash exports a function.
pub(crate) fn bash_function(name: &str) -> String {
    format!("BASH_FUNC_{name}%%")
}

/// Waits until the agent reports its exit, or dies. It is safe to cancel.
async fn await_agent_exit(agent: &mut Option<(Pid, UnixStream)>) -> AgentExit {
    let Some((_, stream)) = agent else { return std::future::pending().await };
    let byte = stream.read_u8().await.ok();
    let exits = [AgentExit::Finished, AgentExit::Failed, AgentExit::Left];
    exits.into_iter().find(|&exit| Some(exit as u8) == byte).unwrap_or(AgentExit::Killed)
}

fn pod_exit_code(status: ExitStatus, agent_exit: Option<AgentExit>, stopped: bool) -> u8 {
    match (process::exit_code(status), agent_exit) {
        (0, Some(AgentExit::Finished)) => 0,
        _ if stopped => STOPPED,
        (_, Some(AgentExit::Left)) => STOPPED,
        (_, Some(AgentExit::Killed)) => KILLED,
        (0, None) => {
            tracing::error!("{NEVER_JOINED}");
            1
        }
        (code, _) => code.max(1),
    }
}

/// Fills `folder` with the links to this executable and the socket. A launcher may use them as another user.
fn prepare_folder(folder: &Path) -> io::Result<UnixListener> {
    fs::create_dir(folder.join("bin"))?;
    for name in LAUNCHER_COMMANDS {
        symlink(env::current_exe()?, folder.join("bin").join(name))?;
    }
    let listener = UnixListener::bind(folder.join(SOCKET))?;
    if env::var_os(SCRATCH_DIR).is_some() {
        fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
        fs::set_permissions(folder.join(SOCKET), fs::Permissions::from_mode(0o777))?;
    }
    Ok(listener)
}

fn launcher(argv: &[String], is_worker: bool, scratch: &Scratch) -> Command {
    let bin = scratch.path().join("bin");
    let mut command;
    if is_worker {
        command = Command::new(bin.join("flexor"));
        command.args(["run", "--no-python", "--"]).args(argv);
    } else {
        command = Command::new(argv.first().map_or("", String::as_str));
        command.args(argv.iter().skip(1)).env("PYTHONPATH", scratch.python_path());
        command.env("PATH", prepended("PATH", &bin));
        // In bash a function wins over PATH, so these outlast a profile or an `activate` that resets it.
        for name in LAUNCHER_COMMANDS {
            command.env(bash_function(name), format!("() {{ \"${INIT_DIR}/bin/{name}\" \"$@\"\n}}"));
        }
    }
    command.env(INIT_DIR, scratch.path());

    // With a read-only root, or a user that the image does not know, PyTorch's defaults for these are unusable.
    if let Some(writable) = env::var_os(SCRATCH_DIR).as_ref().map(Path::new) {
        let mut defaults = vec![("TORCHINDUCTOR_CACHE_DIR", "inductor"), ("TRITON_CACHE_DIR", "triton")];
        if unistd::access("/tmp", unistd::AccessFlags::W_OK).is_err() {
            defaults.push(("TMPDIR", "tmp"));
        }
        for (variable, folder) in defaults.into_iter().filter(|(variable, _)| env::var_os(variable).is_none()) {
            if fs::create_dir_all(writable.join(folder)).is_ok() {
                command.env(variable, writable.join(folder));
            }
        }
    }
    command
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::{AgentExit::*, *};

    #[test]
    fn a_pod_exits_with_zero_only_when_its_training_succeeded() {
        let cases = [
            (0, Some(Finished), false, 0),
            (0, Some(Finished), true, 0),
            (3, Some(Finished), false, 3),
            (0, Some(Failed), false, 1),
            (0, Some(Left), false, STOPPED),
            (0, Some(Killed), false, KILLED),
            (0, None, false, 1),
            (0, None, true, STOPPED),
            (127, None, false, 127),
        ];
        for case @ (code, exit, stopped, expected) in cases {
            assert_eq!(pod_exit_code(ExitStatus::from_raw(code << 8), exit, stopped), expected, "{case:?}");
        }
    }
}
