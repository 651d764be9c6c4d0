//! Serves a job's queues over TCP.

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
    broker::Broker,
    queue::ClientId,
    wire::{Hello, Reply, Request, Seat, VERSION},
};

const MAX_HELLO_BYTES: u64 = 1024;
/// The longest request is one that restores a position.
const MAX_REQUEST_BYTES: u64 = 8 << 20;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// A client whose node has answered nothing for this many seconds is lost.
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
    broker: Mutex<Broker>,
    /// Wakes the requests that wait.
    change: Notify,
}

/// One client's socket, which carries lines of JSON.
struct ClientSocket(BufReader<TcpStream>);

/// The key that clients must send. It is derived from a secret of the job, which must not cross these unencrypted
/// connections itself.
pub fn key_for(secret: &str) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.trim().as_bytes()), b"shards"))
}

/// Tells the server at `address` that a worker has failed, so that the failure counts against its shards.
pub async fn report_worker_failure(address: SocketAddr, key: String, (round, rank): (u64, u32), why: String) {
    let hello = json!(Hello { version: VERSION, key, seat: Some(Seat { round, rank }) });
    let lines = format!("{hello}\n{}\n", json!({"request": "blame", "why": why}));
    let tell = async {
        let mut stream = TcpStream::connect(address).await?;
        stream.write_all(lines.as_bytes()).await?;
        stream.shutdown().await?;
        stream.take(MAX_HELLO_BYTES).read_to_end(&mut Vec::new()).await
    };
    _ = timeout(HELLO_TIMEOUT, tell).await;
}

impl Server {
    /// Starts on the current Tokio runtime.
    pub async fn start(address: SocketAddr, key: String) -> io::Result<Self> {
        let listener = TcpListener::bind(address).await?;
        let mut task = JoinSet::new();
        let port = listener.local_addr()?.port();
        let shared = Arc::new(Shared { key, broker: Mutex::default(), change: Notify::new() });
        task.spawn(accept(listener, shared.clone()));
        Ok(Self { shared, port, _task: task })
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Begins a round of a job whose clients do not send its number. The queues start anew, and clients must reconnect.
    pub fn begin(&self, round: u64) {
        self.shared.broker().begin(round);
        self.shared.change.notify_waiters();
    }

    /// The number of finished shards, or `None` if no queue is open.
    pub fn finished(&self) -> Option<u64> {
        self.shared.broker().finished()
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let mut clients = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => _ = clients.spawn(shared.clone().serve(stream)),
            Err(_) => sleep(Duration::from_millis(100)).await, // Out of descriptors.
        }
        while clients.try_join_next().is_some() {}
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, stream: TcpStream) -> Option<()> {
        let mut socket = ClientSocket::new(stream).ok()?;
        let hello = timeout(HELLO_TIMEOUT, socket.receive(MAX_HELLO_BYTES)).await.ok()??;
        let client = match hello.and_then(|hello| self.accept_hello(hello)) {
            Ok(client) => client,
            Err(error) => return socket.send(error.into()).await,
        };
        let mut reply = Some(Reply::Done);
        while let Some(it) = reply {
            self.change.notify_waiters();
            reply = async {
                socket.send(it).await?;
                match socket.receive(MAX_REQUEST_BYTES).await? {
                    Ok(request) => self.answer(client, &request, &mut socket).await,
                    Err(error) => Some(error.into()),
                }
            }
            .await;
        }
        self.broker().handle_close(client);
        self.change.notify_waiters();
        None
    }

    fn accept_hello(&self, Hello { version, key, seat }: Hello) -> Result<ClientId, Error> {
        Error::unless(key.as_bytes().ct_eq(self.key.as_bytes()).into(), || "the key is not this job's".into())?;
        Error::unless(version == VERSION, || {
            format!("the queue speaks protocol {VERSION}: use the same release of Flexor everywhere")
        })?;
        self.broker().connect(seat)
    }

    /// Waits for the reply. Returns `None` if the client disconnects or its round ends.
    async fn answer(&self, client: ClientId, request: &Request, socket: &mut ClientSocket) -> Option<Reply> {
        loop {
            let change = self.change.notified();
            let answer = Some(self.broker()).filter(|broker| broker.knows(client))?.answer(client, request);
            if let Some(reply) = answer.unwrap_or_else(|error| Some(error.into())) {
                return Some(reply);
            }
            tokio::select! {
                () = change => {}
                _ = socket.0.fill_buf() => return None,
            }
        }
    }

    fn broker(&self) -> MutexGuard<'_, Broker> {
        self.broker.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientSocket {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        setsockopt(&stream, sockopt::TcpKeepIdle, &(SILENCE_SECONDS / 2))?;
        setsockopt(&stream, sockopt::TcpKeepInterval, &1)?;
        setsockopt(&stream, sockopt::TcpUserTimeout, &(SILENCE_SECONDS * 1000))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// Returns `None` at the end of the stream, and for a line of more than `max_bytes` bytes.
    async fn receive<T: DeserializeOwned>(&mut self, max_bytes: u64) -> Option<Result<T, Error>> {
        let mut line = Vec::new();
        (&mut self.0).take(max_bytes).read_until(b'\n', &mut line).await.ok()?;
        let message = serde_json::from_slice(line.strip_suffix(b"\n")?);
        Some(message.map_err(|error| Error::Refused(format!("the queue cannot read the request: {error}"))))
    }

    async fn send(&mut self, reply: Reply) -> Option<()> {
        let mut line = serde_json::to_vec(&reply).ok()?;
        line.push(b'\n');
        self.0.write_all(&line).await.ok()
    }
}
