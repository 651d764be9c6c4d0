//! The channel between the agent and its workers. The other end is `flexor/runtime/worker_channel.py`.
//!
//! It is a Unix socket of type `SOCK_SEQPACKET`, with one JSON message in each packet. The kernel keeps packets whole,
//! so a worker's threads and signal handlers can share a connection with no lock.
//!
//! A worker opens one connection for each reader that it has: the script's hooks, the watchdog's thread, and a running
//! Loop. Its child processes open their own. A message means the same on every connection.

use std::{
    fmt, io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use axum::serve::Listener;
use flexor_rendezvous::{InPlaceSupport, PendingCollective, Step};
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::mpsc::{self, UnboundedReceiver, UnboundedSender},
};

use crate::{
    standby::import::{Import, ImportMismatch},
    worker_env::Variables,
    xid::Xid,
};

/// A longer message is dropped.
const MAX_MESSAGE_BYTES: usize = 128 << 10;

/// What a worker sends. Those that wait are answered with [`AgentMessage::Proceed`].
#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum WorkerMessage {
    /// The first step after a save is about to change the weights. The worker waits.
    StepBegin,
    /// This process has now taken `steps` steps.
    StepEnd {
        steps: Step,
    },
    /// The worker waits.
    SaveBegin {
        collective: bool,
    },
    SaveEnd {
        collective: bool,
        ok: bool,
    },
    /// A Loop runs until this connection closes, and obeys [`AgentMessage::Pause`]. It says so again in each round.
    LoopBegin {
        first_step: Step,
        total_steps: Option<u64>,
        /// Present if the script has asked to recover in place.
        in_place: Option<InPlaceSupport>,
    },
    /// The Loop has a snapshot that holds this many steps since it began.
    LoopSnapshot {
        steps: Step,
    },
    /// The Loop has paused between two steps, with the last one saved. The worker waits.
    LoopPaused,
    /// The Loop has left its process group, and waits for [`AgentMessage::Join`].
    Parked {
        /// The finished steps, if it stands between two.
        between_steps: Option<Step>,
        /// What a collective raised, unless the Loop was told to abort before that.
        error: Option<String>,
    },
    /// A joiner has come to its Loop, and waits for [`AgentMessage::Join`].
    JoinerReady,
    /// Training cannot go on in place. The worker waits to be stopped.
    NeedsRestart {
        why: String,
    },
    /// A thread of the interpreter `pid` now answers [`AgentMessage::SampleStack`].
    WatchdogReady {
        pid: i32,
    },
    StackSample(StackSample),
    Xid(Xid),
    /// The share of the last window that the worker spent on its own work, and not waiting in a collective.
    BusyTime {
        percent: u8,
    },
    /// How many samples the worker takes from DataLoaders in a step.
    BatchSize {
        samples: u32,
    },
    /// The recent utilization of the pod's GPUs.
    GpuUtilization {
        percent: u8,
    },
    /// The worker had to make this import itself.
    Import(Import),
    /// The script would have made an import differently from the standby. The worker waits, and then exits.
    ImportMismatch(ImportMismatch),
    /// The script has named a strategy, which later rounds must fit.
    Strategy {
        document: serde_json::Value,
    },
    /// The script has raised an exception that nothing caught.
    Raised {
        traceback: String,
    },
    /// The script has failed. The interpreter is about to wait for its threads and run its exit handlers.
    Exiting {
        code: u8,
    },
}

/// What the agent sends.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum AgentMessage {
    /// Ends one wait of the worker's.
    Proceed,
    /// Take a snapshot after the current step, and answer with [`WorkerMessage::LoopPaused`].
    Pause,
    /// Leave the process group, and answer with [`WorkerMessage::Parked`].
    Abort,
    /// Take these variables, and join the process group that they describe.
    Join { env: Variables },
    /// Answer with [`WorkerMessage::StackSample`].
    SampleStack,
}

/// What a worker's training thread was doing at one moment.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct StackSample {
    pub stack: String,
    /// A number that changes whenever a collective begins.
    pub collectives: u64,
    /// Its unfinished collectives, sends and receives.
    pub waits: Vec<PendingCollective>,
}

/// Names one worker process for its whole life, whichever rounds it takes part in. An agent never reuses one.
///
/// The pid cannot serve: it is not known until the worker has its environment, and child processes have others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct WorkerId(pub u64);

/// Tells the connections of a worker and of its child processes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnectionId(pub u64);

/// Something that a worker, or one of its child processes, has done.
#[derive(Debug)]
pub enum WorkerEvent {
    Connected,
    Message(WorkerMessage, Responder),
    Disconnected(ConnectionId),
    /// Its standard error has closed, and ended with this text.
    StderrClosed(String),
}

/// Sends messages on one connection, for as long as that is open.
#[derive(Clone, Debug)]
pub struct Responder {
    pub connection: ConnectionId,
    socket: Weak<UnixStream>,
}

/// The agent's end of the channel.
#[derive(Debug)]
pub struct WorkerChannel {
    path: PathBuf,
    sender: EventSender,
    events: UnboundedReceiver<(WorkerId, WorkerEvent)>,
}

impl WorkerChannel {
    /// Listens at `path` for as long as the runtime lives.
    pub fn listen(path: &Path) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
        socket::bind(fd.as_raw_fd(), &UnixAddr::new(path)?)?;
        socket::listen(&fd, Backlog::MAXCONN)?;
        let (sender, events) = mpsc::unbounded_channel();
        tokio::spawn(accept(UnixListener::from_std(fd.into())?, sender.clone()));
        Ok(Self { path: path.into(), sender, events })
    }

    /// The value of `FLEXOR_WORKER_CHANNEL` for a worker.
    pub fn address_for(&self, worker: WorkerId) -> String {
        format!("{worker}:{}", self.path.display())
    }

    /// A function that any thread can call to queue [`WorkerEvent::StderrClosed`].
    pub fn on_stderr_closed(&self, worker: WorkerId) -> impl FnOnce(String) + Send + use<> {
        let sender = self.sender.clone();
        move |tail| _ = sender.send((worker, WorkerEvent::StderrClosed(tail)))
    }

    /// The next event. It is safe to cancel.
    pub async fn next(&mut self) -> (WorkerId, WorkerEvent) {
        self.events.recv().await.expect("the channel holds a sender")
    }
}

impl WorkerEvent {
    /// Drops the event, and releases its sender if that waits for an answer.
    pub fn ignore(self) {
        use WorkerMessage::{ImportMismatch, LoopPaused, SaveBegin, StepBegin};

        if let Self::Message(StepBegin | SaveBegin { .. } | LoopPaused | ImportMismatch(_), responder) = self {
            responder.send(AgentMessage::Proceed);
        }
    }
}

impl Responder {
    /// Never blocks. The message is dropped if the worker has gone, or has hundreds of others unread.
    pub fn send(&self, message: AgentMessage) {
        if let Some(stream) = self.socket.upgrade() {
            // Not through Tokio, whose `try_write` fails until the reactor has seen the socket writable.
            _ = socket::send(stream.as_raw_fd(), json!(message).to_string().as_bytes(), MsgFlags::MSG_NOSIGNAL);
        }
    }

    #[cfg(test)]
    pub fn closed(connection: ConnectionId) -> Self {
        Self { connection, socket: Weak::new() }
    }
}

impl fmt::Display for WorkerId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

type EventSender = UnboundedSender<(WorkerId, WorkerEvent)>;

/// The first message on every connection.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Handshake {
    Hello { worker: WorkerId },
}

async fn accept(mut listener: UnixListener, events: EventSender) {
    for connection in (0..).map(ConnectionId) {
        let (stream, _) = Listener::accept(&mut listener).await;
        tokio::spawn(relay(stream.into(), connection, events.clone()));
    }
}

/// Turns one connection's messages into events, until it closes.
async fn relay(stream: Arc<UnixStream>, connection: ConnectionId, events: EventSender) {
    let mut packet = Vec::with_capacity(MAX_MESSAGE_BYTES);
    receive(&stream, &mut packet).await;
    let Ok(Handshake::Hello { worker }) = serde_json::from_slice(&packet) else { return };

    let emit = |event| _ = events.send((worker, event));
    emit(WorkerEvent::Connected);
    while receive(&stream, &mut packet).await {
        if let Ok(message) = serde_json::from_slice(&packet) {
            emit(WorkerEvent::Message(message, Responder { connection, socket: Arc::downgrade(&stream) }));
        }
    }
    emit(WorkerEvent::Disconnected(connection));
}

/// Replaces `packet` with the next one. Returns false once the connection has closed and all of them have been read.
///
/// Tokio's `read` would take a short packet to mean that no other is queued.
async fn receive(stream: &UnixStream, packet: &mut Vec<u8>) -> bool {
    packet.clear();
    let mut ends = 0;
    while stream.readable().await.is_ok() {
        match stream.try_read_buf(packet) {
            Ok(1..) => return true,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // A worker's last packets can follow two false ends. If it exits with messages unread, ECONNRESET comes
            // first. And the kernel looks for a packet and then for the end, so it can miss one sent in between.
            Ok(0) | Err(_) if ends < 2 => ends += 1,
            Ok(0) | Err(_) => break,
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;

    struct Client(OwnedFd);

    impl Client {
        fn connect(channel: &WorkerChannel) -> Self {
            let fd = socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None).unwrap();
            socket::connect(fd.as_raw_fd(), &UnixAddr::new(&channel.path).unwrap()).unwrap();
            let client = Self(fd);
            client.send(r#"{"type": "hello", "worker": 7}"#);
            client
        }

        fn send(&self, text: &str) {
            socket::send(self.0.as_raw_fd(), text.as_bytes(), MsgFlags::empty()).unwrap();
        }
    }

    #[tokio::test]
    async fn a_workers_last_messages_arrive_though_it_exits_with_an_answer_unread() {
        let folder = tempfile::tempdir().unwrap();
        let mut channel = WorkerChannel::listen(&folder.path().join("socket")).unwrap();
        let client = Client::connect(&channel);
        client.send(r#"{"type": "step_begin"}"#);
        assert!(matches!(channel.next().await, (WorkerId(7), WorkerEvent::Connected)));
        channel.next().await.1.ignore();

        client.send(r#"{"type": "raised", "traceback": "ValueError"}"#);
        client.send(r#"{"type": "exiting", "code": 1}"#);
        drop(client);
        assert!(matches!(channel.next().await.1, WorkerEvent::Message(WorkerMessage::Raised { .. }, _)));
        assert!(matches!(channel.next().await.1, WorkerEvent::Message(WorkerMessage::Exiting { code: 1 }, _)));
        assert!(matches!(channel.next().await.1, WorkerEvent::Disconnected(_)));
    }

    #[tokio::test]
    async fn a_message_that_is_unreadable_or_too_long_costs_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let mut channel = WorkerChannel::listen(&folder.path().join("socket")).unwrap();
        let client = Client::connect(&channel);
        client.send("{");
        client.send(&json!({"type": "raised", "traceback": "x".repeat(MAX_MESSAGE_BYTES)}).to_string());
        client.send(r#"{"type": "loop_paused"}"#);
        channel.next().await;
        assert!(matches!(channel.next().await.1, WorkerEvent::Message(WorkerMessage::LoopPaused, _)));
    }
}
