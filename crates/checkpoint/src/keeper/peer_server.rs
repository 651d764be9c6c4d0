//! Answers the requests of other keepers.

use crate::{Error, Stamp, thread_pool};
use axum::serve::Listener;
use bytes::Bytes;
use std::{io, net::SocketAddr, sync::Arc};
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::Handle,
};

use super::{
    Shared,
    peer_client::{Connection, with_timeout},
    peer_protocol::{Holdings, Reply, Request, Stored},
    persist, prefetch, replicate,
    snapshot_store::{SnapshotStore, State},
    successor, wire,
};

/// The address at which `keeper` serves its peers. The first call starts that, and must be on the keeper's thread.
pub async fn listen(keeper: &Arc<Shared>) -> io::Result<SocketAddr> {
    let start = || async {
        let mut listener = TcpListener::bind((keeper.config.address, 0)).await?;
        let address = listener.local_addr()?;
        let transfers = thread_pool::runtime()?;
        let keeper = keeper.clone();
        tokio::spawn(async move {
            loop {
                if let Ok(stream) = Listener::accept(&mut listener).await.0.into_std() {
                    transfers.spawn(serve_connection(keeper.clone(), Handle::current(), stream));
                }
            }
        });
        Ok(address)
    };
    keeper.peers.address.get_or_try_init(start).await.copied()
}

/// Answers requests for data in the thread pool. All other requests go to the keeper's own thread, through
/// `keeper_runtime`.
async fn serve_connection(keeper: Arc<Shared>, keeper_runtime: Handle, stream: std::net::TcpStream) -> io::Result<()> {
    let mut connection = Connection(with_timeout(keeper.peers.tls()?.accept(TcpStream::from_std(stream)?)).await?);
    loop {
        let (path, request): (String, Request) = wire::receive(&mut connection.0).await?;
        let answer = match request {
            Request::Fetch { .. } | Request::FetchLatest { .. } => answer(keeper.clone(), path, request).await,
            _ => {
                connection
                    .keep_alive_during(thread_pool::run_on(&keeper_runtime, answer(keeper.clone(), path, request)))
                    .await?
            }
        };
        let (reply, data) = answer.unwrap_or_else(|error| (Reply::Failed(error), Bytes::new()));
        connection.send(&reply).await?;
        connection.write(&data).await?;
    }
}

async fn answer(keeper: Arc<Shared>, path: String, request: Request) -> Result<(Reply, Bytes), Error> {
    let store = match &request {
        Request::Introduce(summary) => match successor::open_store(&keeper, &path, summary).await? {
            Some(store) => store,
            None => return Ok((Reply::Outdated, Bytes::new())),
        },
        _ => keeper.store(&path)?,
    };
    let is_needed = matches!(request, Request::OutsiderHoldings { will_retry: true, .. } | Request::Write { .. });
    let _open = is_needed.then(|| store.later_rounds.note_request());
    let gone = |rank| Error::Incomplete(format!("part {rank} is no longer in memory"));
    let reply = match request {
        Request::Holdings(after, parts) => {
            store.until(|state| state.has_finished(after, parts)).await;
            Reply::Holdings(holdings(&keeper, &store))
        }
        Request::OutsiderHoldings { epoch, has_storage_failed, .. } => {
            store.later_rounds.note_round(epoch);
            store.later_rounds.note_storage(has_storage_failed);
            store.until(|state| state.has_finished(Stamp::default(), 0)).await;
            Reply::Holdings(holdings(&keeper, &store))
        }
        Request::Keep { label, is_replica, from } => {
            replicate::accept(&keeper, &store, label, is_replica, from, &path).await?;
            Reply::Done
        }
        Request::Introduce(_) => Reply::Introduced(store.path.clone()),
        Request::TakeOver { label, from, old_path } => {
            successor::receive(&keeper, &store, label, from, &old_path).await?;
            Reply::Done
        }
        Request::Fetch { stamp, rank, range, unless } => {
            let data = store.part(stamp, rank).and_then(|part| part.bytes(range)).ok_or_else(|| gone(rank))?;
            if !unless.is_some_and(|known| known.matches(&data)) {
                return Ok((Reply::Data(data.len() as u64), data));
            }
            Reply::Unchanged
        }
        Request::Latest => prefetch::latest(&keeper, &store).await,
        Request::FetchLatest { rank, range } => {
            let data = store.latest_part(rank).and_then(|part| part.bytes(range)).ok_or_else(|| gone(rank))?;
            // Send a copy. Otherwise a slow joining pod would hold on to a slot that the next save needs.
            return Ok((Reply::Data(data.len() as u64), Bytes::copy_from_slice(&data)));
        }
        Request::Write { stamp, rank, folder } => {
            let part = store.part(stamp, rank).ok_or_else(|| gone(rank))?;
            Reply::Written(persist::write(&store.session(), &part, &folder).await?)
        }
        Request::Persist(wanted) => {
            super::joined(persist::start(&keeper, &store, wanted).await)?;
            let stored = |state: &State| Some(Stored { stamp: state.stored.0, step: state.stored_step? });
            Reply::Stored(store.read(stored))
        }
    };
    Ok((reply, Bytes::new()))
}

fn holdings(keeper: &Shared, store: &SnapshotStore) -> Holdings {
    store.read(|state| Holdings {
        parts: state.parts.values().map(|part| (part.label.clone(), part.lease().is_some())).collect(),
        stored: state.stored.0,
        missed: store.later_rounds.missed_rounds(),
        gap: state.gap.clone(),
        is_leaving: keeper.is_leaving(),
        has_storage_failed: state.storage_error.is_some(),
    })
}
