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

use crate::process::{self, Activity, Pid};

const INTERVAL: Duration = Duration::from_secs(1);
/// A task that computes or transfers less than these in an interval is idle. An idle server's threads take a little.
const MIN_CPU_TIME: Duration = Duration::from_millis(50);
const MIN_IO_BYTES: u64 = 64 << 10;
/// The start of an HTTP/2 connection, with an empty SETTINGS frame. A gRPC server answers with its own.
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

#[derive(Debug)]
pub struct Liveness {
    checked_at: Instant,
    activity: Activity,
    active_at: Instant,
    /// The last check at which it computed, or showed no sign of a freeze.
    responsive_at: Instant,
    /// Whether it has answered on its port before, and now takes connections and does not answer.
    is_unresponsive: watch::Receiver<bool>,
    _prober: JoinSet<()>,
}

impl Liveness {
    pub fn new(address: SocketAddr, now: Instant) -> Self {
        let (sender, is_unresponsive) = watch::channel(false);
        let mut prober = JoinSet::new();
        prober.spawn(probe(address, sender));
        Self {
            checked_at: now,
            activity: Activity::default(),
            active_at: now,
            responsive_at: now,
            is_unresponsive,
            _prober: prober,
        }
    }

    /// Checks the processes below this one if that is due, and returns when it next is.
    pub fn advance(&mut self, has_progressed: bool, now: Instant) -> Instant {
        if has_progressed {
            self.active_at = now;
        }
        if now >= self.checked_at + INTERVAL {
            // Time in which this agent was stopped too is no evidence of a freeze.
            let was_paused = now > self.checked_at + 3 * INTERVAL;
            self.check(&process::descendants(&[]), was_paused, now);
        }
        self.checked_at + INTERVAL
    }

    pub fn cpu_time(&self) -> Duration {
        self.activity.cpu_time
    }

    pub fn idle_for(&self, now: Instant) -> Duration {
        now - self.active_at
    }

    pub fn frozen_for(&self, now: Instant) -> Option<Duration> {
        (self.responsive_at < self.checked_at).then(|| now - self.responsive_at)
    }

    fn check(&mut self, processes: &[Pid], was_paused: bool, now: Instant) {
        let before = std::mem::replace(&mut self.activity, process::activity_of(processes));
        let cpu_time = self.activity.cpu_time.abs_diff(before.cpu_time);
        let io_bytes = self.activity.io_bytes.abs_diff(before.io_bytes);
        if cpu_time >= MIN_CPU_TIME || io_bytes >= MIN_IO_BYTES {
            self.active_at = now;
        }
        // The kernel takes connections for a process that is stopped, swapped out or deadlocked.
        let seems_frozen = *self.is_unresponsive.borrow() || processes.iter().any(|&pid| process::is_stopped(pid));
        if was_paused || self.active_at == now || !seems_frozen {
            self.responsive_at = now;
        }
        self.checked_at = now;
    }
}

async fn probe(address: SocketAddr, is_unresponsive: watch::Sender<bool>) {
    let mut has_answered = false;
    loop {
        let handshake = async {
            let mut stream = TcpStream::connect(address).await?;
            stream.write_all(HTTP2_PREFACE).await?;
            stream.read_u8().await
        };
        let answer = timeout(INTERVAL, handshake).await;
        has_answered |= matches!(answer, Ok(Ok(_)));
        is_unresponsive.send_replace(has_answered && answer.is_err());
        sleep(INTERVAL).await;
    }
}
