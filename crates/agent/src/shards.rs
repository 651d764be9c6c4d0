//! The agent's side of the queue of shards. Every agent listens, and workers call that of rank 0 or of the chief.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use flexor_rendezvous::{Assignment, Failure, FailureKind, Round};
use flexor_shards::Server;
use tokio::{io::AsyncReadExt, net::unix::pipe};

use crate::{Error, error::Context, network};

#[derive(Debug)]
pub struct Shards {
    pub server: Server,
    pub key: String,
    /// The latest round whose failure it has told of.
    blamed: Option<Round>,
}

impl Shards {
    /// `secret` is the same in all of a job's pods.
    pub async fn start(address: IpAddr, port: u16, secret: &str) -> Result<Self, Error> {
        let (address, key) = (SocketAddr::new(network::listening_for(address), port), flexor_shards::key_for(secret));
        let server = Server::start(address, key.clone()).await.context(format!("listen on {address}"))?;
        Ok(Self { server, key, blamed: None })
    }

    /// Tells the round's queue of a worker's failure, once, if its data may be the cause.
    pub fn blame(&mut self, given: &Assignment, failure: &Failure) {
        let is_own = matches!(failure.kind, FailureKind::Script | FailureKind::HostMemory | FailureKind::DeviceMemory);
        let Some(address) = address_in(given).filter(|_| is_own && !failure.is_poison) else { return };
        if self.blamed.replace(given.round) != Some(given.round) {
            let last_line = failure.last_lines.lines().last().map(|line| format!(" ({line})")).unwrap_or_default();
            let why = format!("rank {} {}{last_line}", failure.rank, failure.ending);
            tokio::spawn(flexor_shards::blame(address, self.key.clone(), (given.round.0, failure.rank.0), why));
        }
    }
}

/// Where a round's queue is. A coordinator of an earlier release does not say.
pub fn address_in(given: &Assignment) -> Option<SocketAddr> {
    Some(SocketAddr::new(given.store.address.ip(), given.store.shards_port?))
}

/// Serves one process that no agent supervises, until `owner` closes. `announce` is given the port.
pub async fn serve_shards(mut owner: pipe::Receiver, key: String, announce: impl FnOnce(u16)) -> Result<(), Error> {
    let server = Server::start((Ipv4Addr::LOCALHOST, 0).into(), key).await.context("listen on loopback")?;
    announce(server.port());
    _ = owner.read_u8().await;
    Ok(())
}
