//! Calls other keepers. A connection carries one request at a time, and is kept for the next.

use std::{collections::HashMap, io, net::SocketAddr, pin::pin, sync::Mutex, time::Duration};

use serde::Serialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::OnceCell,
    time::{sleep, timeout},
};

use super::{
    lock,
    peer_protocol::{Reply, Request},
    snapshot_store::Member,
    tls::{self, Tls},
    wire,
};
use crate::{Error, storage::BLOCK};

/// A keeper that sends nothing for this long counts as gone. One that is busy with a request sends a keepalive every
/// second.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);
pub const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// How many keepers are called at once.
pub const FAN_OUT: usize = 64;

#[derive(Debug)]
pub struct Peers {
    /// The secret, and the TLS configuration that is derived from it on first use.
    secret: Mutex<(String, Option<Tls>)>,
    idle: Mutex<HashMap<SocketAddr, Vec<Connection>>>,
    pub address: OnceCell<SocketAddr>,
}

/// A connection on which no read or write may take longer than [`PEER_TIMEOUT`].
#[derive(Debug)]
pub struct Connection(pub tls::Stream);

impl Peers {
    pub fn new(secret: Option<String>) -> io::Result<Self> {
        let random = || ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new()).ok();
        let secret = secret.or_else(|| Some(hex::encode(random()?.expose())));
        let secret = secret.ok_or_else(|| io::Error::other("no source of random numbers"))?;
        Ok(Self { secret: Mutex::new((secret, None)), idle: Mutex::default(), address: OnceCell::new() })
    }

    pub fn secret(&self) -> String {
        lock(&self.secret).0.clone()
    }

    /// Drops the last round's connections, and switches to the new round's `secret` if it has one.
    pub fn begin_round(&self, secret: Option<String>) {
        lock(&self.idle).clear();
        if let Some(secret) = secret.filter(|secret| *secret != self.secret()) {
            *lock(&self.secret) = (secret, None);
        }
    }

    /// Where this keeper listens, once it does.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address.get().copied()
    }

    pub fn is_own(&self, member: &Member) -> bool {
        self.address() == Some(member.address)
    }

    /// Makes a request whose reply is not followed by data.
    pub async fn call(&self, to: SocketAddr, path: &str, request: Request) -> Result<Reply, Error> {
        self.exchange(to, path, request, &mut []).await
    }

    /// Makes a request for data, and reads that into `target`. Returns false if the peer says that `target` has it
    /// already.
    pub async fn fetch(&self, to: SocketAddr, path: &str, request: Request, target: &mut [u8]) -> Result<bool, Error> {
        match self.exchange(to, path, request, target).await? {
            Reply::Data(_) => Ok(true),
            Reply::Unchanged => Ok(false),
            _ => Err(Error::Peer(to, "it has sent no bytes".into())),
        }
    }

    async fn exchange(&self, to: SocketAddr, path: &str, request: Request, target: &mut [u8]) -> Result<Reply, Error> {
        let exchange = async {
            let idle = lock(&self.idle).get_mut(&to).and_then(Vec::pop);
            let mut connection = match idle {
                Some(connection) => connection,
                None => {
                    Connection(with_timeout(async { self.tls()?.connect(TcpStream::connect(to).await?).await }).await?)
                }
            };
            connection.send(&(path, request)).await?;
            let reply = loop {
                match with_timeout(wire::receive(&mut connection.0)).await? {
                    Reply::Working => {}
                    reply => break reply,
                }
            };
            match reply {
                Reply::Data(bytes) if bytes == target.len() as u64 => connection.read(target).await?,
                Reply::Data(bytes) => return Err(io::Error::other(format!("it has sent {bytes} bytes unasked"))),
                _ => {}
            }
            lock(&self.idle).entry(to).or_default().push(connection);
            Ok(reply)
        };
        match exchange.await.map_err(|cause| Error::Peer(to, cause.to_string()))? {
            Reply::Failed(error) => Err(error),
            reply => Ok(reply),
        }
    }

    pub fn tls(&self) -> io::Result<Tls> {
        let (secret, tls) = &mut *lock(&self.secret);
        match tls {
            Some(tls) => Ok(tls.clone()),
            None => Ok(tls.insert(Tls::derive(secret).map_err(io::Error::other)?).clone()),
        }
    }
}

impl Connection {
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        with_timeout(wire::send(&mut self.0, message)).await
    }

    async fn read(&mut self, target: &mut [u8]) -> io::Result<()> {
        for block in target.chunks_mut(BLOCK as usize) {
            with_timeout(self.0.read_exact(block)).await?;
        }
        Ok(())
    }

    /// Runs `work`, and meanwhile sends keepalives to the caller.
    pub async fn keep_alive_during<T>(&mut self, work: impl Future<Output = T>) -> io::Result<T> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                result = &mut work => return Ok(result),
                () = sleep(KEEPALIVE_INTERVAL) => self.send(&Reply::Working).await?,
            }
        }
    }

    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        for block in bytes.chunks(BLOCK as usize) {
            with_timeout(self.0.write_all(block)).await?;
        }
        with_timeout(self.0.flush()).await
    }
}

pub async fn with_timeout<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(PEER_TIMEOUT, step).await.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "it is silent"))?
}
