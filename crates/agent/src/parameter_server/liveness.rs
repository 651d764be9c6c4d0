//! Tells a task that is frozen from one that is idle or busy, with no help from the task.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::process::{self, Effort, Pid};

const INTERVAL: Duration = Duration::from_secs(1);
/// A task that computes or transfers less than this in an interval is quiet. An idle server's threads take a little.
const LEAST_EFFORT: (Duration, u64) = (Duration::from_millis(50), 64 << 10);
/// The start of an HTTP/2 connection, with an empty SETTINGS frame. A gRPC server answers with its own.
const GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

#[derive(Debug)]
pub struct Liveness {
    looked: Instant,
    effort: Effort,
    moved: Instant,
    /// The last look at which it computed, or showed no sign of a freeze.
    thawed: Instant,
    /// Whether it has answered on its port before, and now takes connections and says nothing.
    is_mute: watch::Receiver<bool>,
    _prober: JoinSet<()>,
}

impl Liveness {
    pub fn new(address: SocketAddr, now: Instant) -> Self {
        let ((sender, is_mute), mut prober) = (watch::channel(false), JoinSet::new());
        prober.spawn(probe(address, sender));
        Self { looked: now, effort: Effort::default(), moved: now, thawed: now, is_mute, _prober: prober }
    }

    /// Looks at the processes below this one if that is due, and returns when it next is.
    pub fn advance(&mut self, has_moved: bool, now: Instant) -> Instant {
        if has_moved {
            self.moved = now;
        }
        if now >= self.looked + INTERVAL {
            // Time in which this agent stood still too is no evidence.
            let was_paused = now > self.looked + 3 * INTERVAL;
            self.look(&process::descendants(&[]), was_paused, now);
        }
        self.looked + INTERVAL
    }

    /// Its time on a processor, and for how long it has been quiet.
    pub fn effort(&self, now: Instant) -> (Duration, Duration) {
        (self.effort.processor, now - self.moved)
    }

    pub fn frozen_for(&self, now: Instant) -> Option<Duration> {
        (self.thawed < self.looked).then(|| now - self.thawed)
    }

    fn look(&mut self, processes: &[Pid], was_paused: bool, now: Instant) {
        let before = std::mem::replace(&mut self.effort, process::effort_of(processes));
        let (computed, bytes) =
            (self.effort.processor.abs_diff(before.processor), self.effort.bytes.abs_diff(before.bytes));
        if computed >= LEAST_EFFORT.0 || bytes >= LEAST_EFFORT.1 {
            self.moved = now;
        }
        // The kernel takes connections for a process that is stopped, swapped out or deadlocked.
        let seems_frozen = *self.is_mute.borrow() || processes.iter().any(|&pid| process::is_stopped(pid));
        if was_paused || self.moved == now || !seems_frozen {
            self.thawed = now;
        }
        self.looked = now;
    }
}

async fn probe(address: SocketAddr, is_mute: watch::Sender<bool>) {
    let mut has_answered = false;
    loop {
        let greet = async {
            let mut stream = TcpStream::connect(address).await?;
            stream.write_all(GREETING).await?;
            stream.read_u8().await
        };
        let answer = timeout(INTERVAL, greet).await;
        has_answered |= matches!(answer, Ok(Ok(_)));
        is_mute.send_replace(has_answered && answer.is_err());
        sleep(INTERVAL).await;
    }
}
