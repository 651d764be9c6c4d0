//! Gives the desk its sockets.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use nix::sys::socket::{setsockopt, sockopt};
use ring::hmac;
use serde::de::DeserializeOwned;
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::Notify,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    Error,
    desk::Desk,
    queue::Holder,
    wire::{Hello, Reply, Request, Seat, VERSION},
};

/// The longest hello, and the longest request, which is a position.
const MOST_BYTES: (u64, u64) = (1024, 8 << 20);
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// A caller whose node has answered nothing for this many seconds is lost.
const SILENCE_SECONDS: u32 = 10;

/// Serves a job's queues until it is dropped.
#[derive(Debug)]
pub struct Server {
    shared: Arc<Shared>,
    port: u16,
    _task: JoinSet<()>,
}

#[derive(Debug)]
struct Shared {
    key: String,
    desk: Mutex<Desk>,
    /// Wakes the requests that wait.
    change: Notify,
}

struct Line(BufReader<TcpStream>);

/// The key that callers must show, from a secret of the job. The line is not encrypted, so it is not that secret.
pub fn key_for(secret: &str) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.trim().as_bytes()), b"shards"))
}

/// Tells the server at `address` that a worker has failed, so that the shard which it was on counts as tried.
pub async fn blame(address: SocketAddr, key: String, (round, rank): (u64, u32), why: String) {
    let hello = json!(Hello { version: VERSION, key, seat: Some(Seat { round, rank }) });
    let lines = format!("{hello}\n{}\n", json!({"request": "blame", "why": why}));
    let tell = async {
        let mut stream = TcpStream::connect(address).await?;
        stream.write_all(lines.as_bytes()).await?;
        stream.shutdown().await?;
        stream.take(MOST_BYTES.0).read_to_end(&mut Vec::new()).await
    };
    _ = timeout(GREETING_TIMEOUT, tell).await;
}

impl Server {
    /// Starts on the current Tokio runtime.
    pub async fn start(address: SocketAddr, key: String) -> io::Result<Self> {
        let (listener, mut task) = (TcpListener::bind(address).await?, JoinSet::new());
        let port = listener.local_addr()?.port();
        let shared = Arc::new(Shared { key, desk: Mutex::default(), change: Notify::new() });
        task.spawn(accept(listener, shared.clone()));
        Ok(Self { shared, port, _task: task })
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Begins a round whose callers do not name it. The queues start anew, and callers must call again.
    pub fn begin(&self, round: u64) {
        self.shared.desk().begin(round);
        self.shared.change.notify_waiters();
    }

    /// The shards that have been finished, once a queue is open.
    pub fn finished(&self) -> Option<u64> {
        self.shared.desk().finished()
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let mut callers = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => _ = callers.spawn(shared.clone().serve(stream)),
            Err(_) => sleep(Duration::from_millis(100)).await, // Out of descriptors.
        }
        while callers.try_join_next().is_some() {}
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, stream: TcpStream) -> Option<()> {
        let mut line = Line::over(stream).ok()?;
        let hello = timeout(GREETING_TIMEOUT, line.receive(MOST_BYTES.0)).await.ok()??;
        let holder = match hello.and_then(|hello| self.greet(hello)) {
            Ok(holder) => holder,
            Err(error) => return line.send(error.into()).await,
        };
        let mut reply = Some(Reply::Done);
        while let Some(it) = reply {
            self.change.notify_waiters();
            reply = async {
                line.send(it).await?;
                match line.receive(MOST_BYTES.1).await? {
                    Ok(request) => self.answer(holder, &request, &mut line).await,
                    Err(error) => Some(error.into()),
                }
            }
            .await;
        }
        self.desk().handle_close(holder);
        self.change.notify_waiters();
        None
    }

    fn greet(&self, Hello { version, key, seat }: Hello) -> Result<Holder, Error> {
        Error::unless(key.as_bytes().ct_eq(self.key.as_bytes()).into(), || "the key is not this job's".into())?;
        Error::unless(version == VERSION, || {
            format!("the queue speaks protocol {VERSION}: use the same release of Flexor everywhere")
        })?;
        self.desk().greet(seat)
    }

    /// `None` if the caller has gone, or its round has.
    async fn answer(&self, holder: Holder, request: &Request, line: &mut Line) -> Option<Reply> {
        loop {
            let change = self.change.notified();
            let answer = Some(self.desk()).filter(|desk| desk.knows(holder))?.answer(holder, request);
            if let Some(reply) = answer.unwrap_or_else(|error| Some(error.into())) {
                return Some(reply);
            }
            tokio::select! {
                () = change => {}
                _ = line.0.fill_buf() => return None,
            }
        }
    }

    fn desk(&self) -> MutexGuard<'_, Desk> {
        self.desk.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Line {
    fn over(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        setsockopt(&stream, sockopt::TcpKeepIdle, &(SILENCE_SECONDS / 2))?;
        setsockopt(&stream, sockopt::TcpKeepInterval, &1)?;
        setsockopt(&stream, sockopt::TcpUserTimeout, &(SILENCE_SECONDS * 1000))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// `None` at the end, and for a line of more than `most` bytes.
    async fn receive<T: DeserializeOwned>(&mut self, most: u64) -> Option<Result<T, Error>> {
        let mut line = Vec::new();
        (&mut self.0).take(most).read_until(b'\n', &mut line).await.ok()?;
        let message = serde_json::from_slice(line.strip_suffix(b"\n")?);
        Some(message.map_err(|error| Error::Refused(format!("the queue cannot read the request: {error}"))))
    }

    async fn send(&mut self, reply: Reply) -> Option<()> {
        let mut line = serde_json::to_vec(&reply).ok()?;
        line.push(b'\n');
        self.0.write_all(&line).await.ok()
    }
}
