//! Shows where a pod's workers are, to someone who asks from inside that pod. Training goes on meanwhile.

use std::{
    env, fs,
    io::{self, Read},
    os::unix::net,
    path::{Path, PathBuf},
    time::Duration,
};

use flexor_api::env::SCRATCH_DIR;
use flexor_rendezvous::StackGroup;
use tokio::{
    io::AsyncWriteExt,
    net::UnixListener,
    sync::{mpsc, oneshot},
    time::sleep,
};

use crate::{Error, error::Context};

const SOCKET: &str = "stacks.sock";
/// How long workers have to answer. One that holds the GIL cannot.
const ANSWER_TIME: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Inquiry {
    Ask,
    Collect(oneshot::Sender<Vec<StackGroup>>),
}

/// Listens in `scratch` for as long as the runtime lives.
pub fn listen(scratch: &Path) -> io::Result<mpsc::Receiver<Inquiry>> {
    let (listener, (inquiries, received)) = (UnixListener::bind(scratch.join(SOCKET))?, mpsc::channel(1));
    tokio::spawn(async move {
        while let Ok((mut caller, _)) = listener.accept().await {
            let (sender, stack_groups) = oneshot::channel();
            _ = inquiries.send(Inquiry::Ask).await;
            sleep(ANSWER_TIME).await;
            _ = inquiries.send(Inquiry::Collect(sender)).await;
            _ = caller
                .write_all(&serde_json::to_vec(&stack_groups.await.unwrap_or_default()).unwrap_or_default())
                .await;
        }
    });
    Ok(received)
}

/// The [`StackGroup`]s of this pod's workers, as JSON. There are none while no agent has any.
pub fn stacks_here() -> Result<String, Error> {
    let base = env::var_os(SCRATCH_DIR).map_or_else(env::temp_dir, PathBuf::from);
    let folders = fs::read_dir(&base).context(format!("read {}", base.display()))?.flatten();
    let Some(mut agent) = folders.filter_map(|it| net::UnixStream::connect(it.path().join(SOCKET)).ok()).next() else {
        return Ok("[]".into());
    };
    let mut answer = String::new();
    let heard = agent.set_read_timeout(Some(10 * ANSWER_TIME)).and_then(|()| agent.read_to_string(&mut answer));
    heard.context("hear from the agent").map(|_| answer)
}
