//! The agent's side of the queue of shards. Every agent serves one, and workers use that of rank 0 or of the chief.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use flexor_rendezvous::{Assignment, Failure, FailureKind, Round};
use flexor_shards::Server;
use tokio::{io::AsyncReadExt, net::unix::pipe};

use crate::{
    error::{Context, Error},
    network,
};

#[derive(Debug)]
pub struct ShardQueue {
    pub server: Server,
    pub key: String,
    /// The latest round whose failure it has reported.
    reported_round: Option<Round>,
}

impl ShardQueue {
    /// `secret` is the same in all of a job's pods.
    pub async fn start(address: IpAddr, port: u16, secret: &str) -> Result<Self, Error> {
        let address = SocketAddr::new(network::listening_for(address), port);
        let key = flexor_shards::key_for(secret);
        let server = Server::start(address, key.clone()).await.context(format!("listen on {address}"))?;
        Ok(Self { server, key, reported_round: None })
    }

    /// Tells the round's queue of a worker's failure, once, if its data may be the cause.
    pub fn report_failure(&mut self, assignment: &Assignment, failure: &Failure) {
        let is_own = matches!(failure.kind, FailureKind::Script | FailureKind::HostMemory | FailureKind::DeviceMemory);
        if is_own && !failure.is_poison && self.reported_round.replace(assignment.round) != Some(assignment.round) {
            let last_line = failure.last_lines.lines().last().map(|line| format!(" ({line})")).unwrap_or_default();
            let why = format!("rank {} {}{last_line}", failure.rank, failure.ending);
            let worker = (assignment.round.0, failure.rank.0);
            tokio::spawn(flexor_shards::report_worker_failure(
                queue_address(assignment),
                self.key.clone(),
                worker,
                why,
            ));
        }
    }
}

/// Where a round's queue is.
pub fn queue_address(assignment: &Assignment) -> SocketAddr {
    SocketAddr::new(assignment.store.address.ip(), assignment.store.shards_port)
}

/// Serves one process that no agent supervises, until `owner` closes. `announce` is given the port.
pub async fn serve_shards(mut owner: pipe::Receiver, key: String, announce: impl FnOnce(u16)) -> Result<(), Error> {
    let server = Server::start((Ipv4Addr::LOCALHOST, 0).into(), key).await.context("listen on loopback")?;
    announce(server.port());
    _ = owner.read_u8().await;
    Ok(())
}
