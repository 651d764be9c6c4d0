//! The agent's side of the keeper: when snapshots are handed over and persisted, and what is reported of them.

use std::{env, fs, net::IpAddr, path::Path, time::Duration};

use flexor_api::env::NODE_NAME;
use flexor_checkpoint::{Config, Keeper, News};
use flexor_rendezvous::{Checkpoints, Round};
use tokio::{sync::watch, task::JoinSet, time::timeout};

use crate::{Error, error::Context, network};

/// How long storage that fails is tried at the end.
const LAST_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Snapshots {
    keeper: Keeper,
    news: watch::Receiver<News>,
    hand_over: JoinSet<()>,
    /// The round after which the last hand-over began.
    handed_over: Option<Round>,
}

impl Snapshots {
    pub fn start(socket: &Path, address: IpAddr, secret: Option<String>) -> Result<Self, Error> {
        let node = env::var(NODE_NAME).unwrap_or_else(|_| network::host_name());
        let config = Config { socket: socket.into(), address, node, secret, replicates: true };
        let keeper = Keeper::start(config).context("listen for snapshots")?;
        Ok(Self { news: keeper.news(), keeper, hand_over: JoinSet::new(), handed_over: None })
    }

    /// Begins to give the snapshots of `round` to the pods that stay, unless that has begun.
    pub fn hand_over(&mut self, round: Round, limit: Duration) {
        if self.keeper.is_used() && self.handed_over.replace(round) != Some(round) {
            let work = self.keeper.hand_over();
            self.hand_over.spawn(async move { _ = timeout(limit, work).await });
        }
    }

    pub fn is_handing_over(&self) -> bool {
        !self.hand_over.is_empty()
    }

    /// Waits for news, or for the end of a hand-over. It is safe to cancel.
    pub async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.news.changed() => {}
            Some(_) = self.hand_over.join_next() => {}
            else => std::future::pending().await,
        }
    }

    pub fn report(&self) -> Option<Checkpoints> {
        let News { stored_step, troubles } = self.news.borrow().clone();
        let troubles = troubles.into_iter().map(|(kind, message)| (kind.into(), message)).collect();
        self.keeper.is_used().then_some(Checkpoints { stored_step, troubles })
    }

    pub async fn persist_the_last(&self) -> Result<(), Error> {
        self.keeper.finish(LAST_PATIENCE).await.map_err(Error::LastSnapshot)
    }
}

/// Keeps snapshots for one process that no agent supervises, until `owner` closes. It is told when it may call.
pub async fn keep_for(mut owner: tokio::net::UnixStream, socket: &Path, peer: &str) -> Result<(), Error> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let address = network::own_address(peer).await?;
    let config = Config { socket: socket.into(), address, node: network::host_name(), secret: None, replicates: false };
    let keeper = Keeper::start(config).context(format!("listen on {}", socket.display()))?;
    if owner.write_all(b"!").await.is_ok() {
        _ = owner.read_u8().await;
    }
    _ = fs::remove_file(socket).and_then(|()| fs::remove_dir(socket.parent().unwrap_or(socket)));
    keeper.finish(LAST_PATIENCE).await.map_err(Error::LastSnapshot)
}
