//! Shows the stacks of a pod's workers to a user who asks from inside that pod. Training goes on meanwhile.

use std::{
    env, fs,
    io::{self, Read},
    os::unix::net,
    path::{Path, PathBuf},
    time::Duration,
};

use axum::serve::Listener;
use flexor_api::env::SCRATCH_DIR;
use flexor_rendezvous::StackGroup;
use tokio::{
    io::AsyncWriteExt,
    net::UnixListener,
    sync::{mpsc, oneshot},
    time::sleep,
};

use crate::error::{Context, Error};

const SOCKET: &str = "stacks.sock";
/// How long workers have to answer. One that holds the GIL cannot.
const ANSWER_TIME: Duration = Duration::from_secs(1);

/// The two steps of serving a user, [`ANSWER_TIME`] apart.
#[derive(Debug)]
pub enum StackRequest {
    /// Ask every worker for a stack sample.
    Sample,
    /// Send back the samples that have come since.
    Collect(oneshot::Sender<Vec<StackGroup>>),
}

/// Listens in `scratch` for as long as the runtime lives.
pub fn listen(scratch: &Path) -> io::Result<mpsc::Receiver<StackRequest>> {
    let mut listener = UnixListener::bind(scratch.join(SOCKET))?;
    let (requests, received) = mpsc::channel(1);
    tokio::spawn(async move {
        loop {
            let (mut caller, _) = Listener::accept(&mut listener).await;
            let (sender, stack_groups) = oneshot::channel();
            _ = requests.send(StackRequest::Sample).await;
            sleep(ANSWER_TIME).await;
            _ = requests.send(StackRequest::Collect(sender)).await;
            let answer = serde_json::to_vec(&stack_groups.await.unwrap_or_default()).unwrap_or_default();
            _ = caller.write_all(&answer).await;
        }
    });
    Ok(received)
}

/// The [`StackGroup`]s of this pod's workers, as JSON. The list is empty while no workers run.
pub fn local_stacks() -> Result<String, Error> {
    let base = env::var_os(SCRATCH_DIR).map_or_else(env::temp_dir, PathBuf::from);
    let folders = fs::read_dir(&base).context(format!("read {}", base.display()))?.flatten();
    let Some(mut agent) = folders.filter_map(|it| net::UnixStream::connect(it.path().join(SOCKET)).ok()).next() else {
        return Ok("[]".into());
    };
    let mut answer = String::new();
    let read = agent.set_read_timeout(Some(10 * ANSWER_TIME)).and_then(|()| agent.read_to_string(&mut answer));
    read.context("read the agent's answer").map(|_| answer)
}
