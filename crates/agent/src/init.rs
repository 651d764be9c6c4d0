//! PID 1 of a pod: runs its command, reaps orphans, passes signals on, and exits with a code that can be trusted.
//!
//! A launcher's own exit code cannot be: `torchrun ...; echo done` hides a failure, and a shell dies of SIGTERM
//! while the workers below it still need their grace period. So each agent that the command starts checks in here.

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

use flexor_api::env::{INIT_DIR, SCRATCH_DIR};
use nix::{sys::signal::kill, unistd};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
};

use crate::{
    Error,
    error::Context,
    process::{self, Pid, Reaper, Signal, Signals},
    scratch::{self, Scratch, prepended},
};

/// The exit code of a pod that was told to stop. It is no failure of the script's.
pub const STOPPED: u8 = 128 + Signal::SIGTERM as u8;
/// The exit code of a pod whose agent was killed.
pub const KILLED: u8 = 128 + Signal::SIGKILL as u8;
/// The names by which a launcher reaches this executable.
pub const STAND_INS: [&str; 3] = ["flexor", "torchrun", "dlrover-run"];

const SOCKET: &str = "init.sock";
const STOPPING: [Signal; 4] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT];
const PASSED_ON: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];
const NEVER_JOINED: &str = "the command ended without calling torchrun, dlrover-run or flexor run. If it is the \
    worker itself, set `launch: worker`. If it replaces PYTHONPATH, add to it instead";

/// Set once the agent has said its last word, after which PID 1 hangs up.
static HAS_SPOKEN: AtomicBool = AtomicBool::new(false);

/// Copies this executable into `folder`, for a container that has none, and the kernels if they lie beside it.
pub fn install(folder: &Path) -> Result<(), Error> {
    // A restarted sandbox runs the init container again, and a running executable cannot be overwritten.
    let (staged, target) = (folder.join(".flexor"), folder.join("flexor"));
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
    let listener = furnish(scratch.path()).context(format!("write to {}", scratch.path().display()))?;
    let mut signals = Signals::new(&[&STOPPING[..], &PASSED_ON].concat()).context("handle signals")?;
    let mut reaper = Reaper::new().context("adopt orphans")?;
    let child = process::spawn(&mut launcher(command, is_worker, &scratch))?;

    let (mut agent, mut last_word, mut finished) = (None::<(Pid, UnixStream)>, None, 0);
    let (mut status, mut stopped) = (None, false);
    while status.is_none() || agent.is_some() {
        tokio::select! {
            biased;
            signal = signals.next() => {
                let stopping = STOPPING.contains(&signal);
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
            word = hear_out(&mut agent) => {
                finished += u32::from(word == LastWord::Finished);
                (agent, last_word) = (None, Some(word));
            }
            Ok((mut stream, _)) = listener.accept(), if agent.is_none() => {
                let pid = stream.peer_cred().ok().and_then(|peer| peer.pid()).map_or(child, Pid::from_raw);
                // An agent that is told nothing exits, as it should in a pod that is stopping.
                if !stopped && stream.write_all(format!("{finished}\n").as_bytes()).await.is_ok() {
                    agent = Some((pid, stream));
                }
            }
            (pid, exit) = reaper.next() => if pid == child {
                status = Some(exit);
            },
        }
    }
    process::kill_descendants(&[]);
    Ok(status.map_or(1, |status| verdict(status, last_word, stopped)))
}

/// What an agent tells PID 1 as it exits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LastWord {
    Finished,
    Failed,
    Left,
    /// It said nothing.
    Killed,
}

/// An agent's line to PID 1.
#[derive(Debug)]
pub(crate) struct CheckIn {
    stream: net::UnixStream,
    /// How many earlier agents in this pod have finished their training.
    pub launch: u32,
}

impl CheckIn {
    pub fn new() -> Result<Self, Error> {
        let check_in = || {
            let stream = net::UnixStream::connect(Path::new(&env::var_os(INIT_DIR).unwrap_or_default()).join(SOCKET))?;
            let mut line = String::new();
            BufReader::new(&stream).read_line(&mut line)?;
            let launch = line.trim().parse().map_err(|_| io::Error::other("the pod is stopping"))?;

            // In a container the death of PID 1 kills everything. `flexor local` has no containers.
            let mut lifeline = stream.try_clone()?;
            std::thread::spawn(move || {
                _ = lifeline.read_to_end(&mut Vec::new());
                if !HAS_SPOKEN.load(Ordering::SeqCst) {
                    std::process::exit(KILLED.into());
                }
            });
            io::Result::Ok(Self { stream, launch })
        };
        check_in().context("check in with the pod's first process")
    }

    pub fn say(mut self, word: LastWord) {
        HAS_SPOKEN.store(true, Ordering::SeqCst);
        _ = self.stream.write_all(&[word as u8]);
    }
}

/// Waits for the agent's last word, or its death. It is safe to cancel.
async fn hear_out(agent: &mut Option<(Pid, UnixStream)>) -> LastWord {
    let Some((_, stream)) = agent else { return std::future::pending().await };
    let said = stream.read_u8().await.ok();
    let words = [LastWord::Finished, LastWord::Failed, LastWord::Left];
    words.into_iter().find(|&word| Some(word as u8) == said).unwrap_or(LastWord::Killed)
}

fn verdict(status: ExitStatus, last_word: Option<LastWord>, stopped: bool) -> u8 {
    match (process::exit_code(status), last_word) {
        (0, Some(LastWord::Finished)) => 0,
        _ if stopped => STOPPED,
        (_, Some(LastWord::Left)) => STOPPED,
        (_, Some(LastWord::Killed)) => KILLED,
        (0, None) => {
            tracing::error!("{NEVER_JOINED}");
            1
        }
        (code, _) => code.max(1),
    }
}

/// Fills `folder` with the stand-ins and the socket, for a launcher that may change its user.
fn furnish(folder: &Path) -> io::Result<UnixListener> {
    fs::create_dir(folder.join("bin"))?;
    for name in STAND_INS {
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
        for name in STAND_INS {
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

/// The variable through which bash exports a function.
pub(crate) fn bash_function(name: &str) -> String {
    format!("BASH_FUNC_{name}%%")
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::{LastWord::*, *};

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
        for case @ (code, word, stopped, expected) in cases {
            assert_eq!(verdict(ExitStatus::from_raw(code << 8), word, stopped), expected, "{case:?}");
        }
    }
}
