//! The socket on which workers report what the script does.
//!
//! The other ends are `flexor_shim/channel.py`, its `witness.py`, and `flexor/_agent.py`.

use std::{io, os::fd::AsRawFd, path::Path, sync::Arc};

use flexor_rendezvous::{Round, Step};
use nix::sys::socket::{MsgFlags, send};
use serde::Deserialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::{UnixListener, UnixStream, unix::OwnedWriteHalf},
    sync::mpsc::UnboundedSender,
};

use crate::{
    standby::{Import, Rejection},
    watchdog::Glimpse,
    xid::Xid,
};

const MAX_LINE_BYTES: u64 = 128 << 10;

/// Something that a worker's process did.
#[derive(Debug)]
pub struct WorkerEvent {
    pub round: Round,
    pub local_rank: u32,
    /// Tells the processes of one worker apart.
    pub process: u64,
    pub event: Event,
    pub responder: Responder,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// The first line on a connection.
    Hello {
        round: Round,
        local_rank: u32,
    },
    /// The first step after a save is about to change the weights. It waits for an answer.
    StepBegin,
    StepEnd {
        steps: Step,
    },
    /// It waits for an answer.
    SaveBegin {
        collective: bool,
    },
    SaveEnd {
        collective: bool,
        ok: bool,
    },
    /// On a connection of its own, which closes when the Loop ends. It may be asked to pause.
    LoopBegin {
        first_step: Step,
        total_steps: Option<u64>,
    },
    /// A Loop has saved this many steps since it began.
    LoopSnapshot {
        steps: Step,
    },
    /// A Loop stands between two steps, with the last one saved. It waits for an answer.
    LoopPause,
    /// On a connection of its own: a thread of this process answers each prompt with a glimpse.
    Witness {
        pid: i32,
    },
    Glimpse(Glimpse),
    Xid(Xid),
    /// How much of the last window it spent on its own work.
    Load {
        percent: u8,
    },
    /// How many samples it takes from DataLoaders for a step.
    Batch {
        samples: u32,
    },
    /// How much of the time the pod's GPUs have lately worked.
    Accelerators {
        percent: u8,
    },
    Import(Import),
    /// The script would have made an import differently from the standby. It waits for an answer.
    Differs(Difference),
    /// The script has named a strategy, which later rounds are to fit.
    Strategy {
        document: serde_json::Value,
    },
    Raised {
        traceback: String,
    },
    /// The script has failed, and the interpreter is about to wait for its threads and run its exit handlers.
    Exiting {
        code: u8,
    },
    /// The process has gone. Not sent, but seen.
    #[serde(skip)]
    Gone,
    /// A worker's standard error has closed, after these last lines. Not sent, but seen.
    #[serde(skip)]
    Drained(String),
}

/// An import that the standby has made, and that a worker cannot use.
#[derive(Debug, Deserialize)]
pub struct Difference {
    pub target: String,
    /// Whether the cause is an install or an edit since the standby began, which a new standby would not mind.
    pub is_outdated: bool,
    /// Whether the cause is the script's doing, and so the same in other pods.
    pub is_by_script: bool,
    #[serde(flatten)]
    pub rejection: Rejection,
}

/// Whoever may be waiting for an answer to an event.
#[derive(Clone, Debug, Default)]
pub struct Responder(Option<Arc<OwnedWriteHalf>>);

impl Responder {
    pub fn answer(&self) {
        self.say(b"!");
    }

    /// Asks a Loop to pause, or a witness for a glimpse.
    pub fn prompt(&self) {
        self.say(b"?");
    }

    fn say(&self, word: &[u8]) {
        if let Some(socket) = &self.0 {
            // Not through Tokio, whose `try_write` fails until the reactor has seen the socket writable.
            _ = send(socket.as_ref().as_ref().as_raw_fd(), word, MsgFlags::MSG_NOSIGNAL);
        }
    }
}

/// Listens at `path` for as long as the runtime lives.
pub fn listen(path: &Path, sightings: UnboundedSender<WorkerEvent>) -> io::Result<()> {
    let listener = UnixListener::bind(path)?;
    tokio::spawn(async move {
        for process in 0.. {
            match listener.accept().await {
                Ok((stream, _)) => _ = tokio::spawn(relay(stream, process, sightings.clone())),
                Err(error) => return tracing::warn!("steps and saves will no longer be seen: {error}"),
            }
        }
    });
    Ok(())
}

async fn relay(stream: UnixStream, process: u64, sightings: UnboundedSender<WorkerEvent>) {
    let (reader, writer) = stream.into_split();
    let (mut reader, responder) = (BufReader::new(reader), Responder(Some(writer.into())));
    let (mut line, mut worker) = (Vec::new(), None);
    loop {
        line.clear();
        let event = match (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
            Ok(0) | Err(_) => Event::Gone,
            Ok(_) => match serde_json::from_slice(&line) {
                Ok(event) => event,
                Err(_) => continue,
            },
        };
        if let Event::Hello { round, local_rank } = event {
            worker = Some((round, local_rank));
        }
        let is_last = matches!(event, Event::Gone);
        let Some((round, local_rank)) = worker else { return };
        if sightings.send(WorkerEvent { round, local_rank, process, event, responder: responder.clone() }).is_err()
            || is_last
        {
            return;
        }
    }
}
