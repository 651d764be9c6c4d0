//! How keepers call each other: one request at a time on a connection, and connections kept for the next.
//!
//! Parts are always pulled, a block to a request, so that one part can use several connections and cores.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    net::SocketAddr,
    ops::Range,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    runtime::Handle,
    sync::OnceCell,
    time::{sleep, timeout},
};

use super::{
    Shared,
    inheritance::{self, Estate},
    lock,
    mirror::Fingerprint,
    persist, prefetch, replicate,
    shelf::{Gap, Label, Member, Session, Shelf, State},
    tls::{self, Tls},
    wire,
};
use crate::{
    Error, Snapshot, Stamp, cores,
    storage::{BLOCK, PartRecord},
};

/// A keeper that says nothing for this long is taken for gone. One that is at work says so every second.
const SILENCE: Duration = Duration::from_secs(10);
const BEAT: Duration = Duration::from_secs(1);
/// How long a keeper that is not in the round is waited for. Its pod may have gone.
const OUTSIDER_PATIENCE: Duration = Duration::from_secs(2);
/// How many keepers are called at once.
pub const FAN_OUT: usize = 64;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// What do you hold, once your workers of a world of this size are through with this snapshot?
    Holdings(Stamp, u32),
    /// What do you hold? You are not in the round of `epoch`. If it `insists`, it asks until its persist has ended.
    Leftovers { epoch: Stamp, insists: bool, has_storage_failed: bool },
    /// Fetch this part from the caller, and keep it.
    Keep { label: Label, is_replica: bool, from: SocketAddr },
    /// Become a successor to the caller's shelf.
    Inherit(Box<Estate>),
    /// As its successor, fetch this part from the caller, which has it under `old_path`.
    Bequeath { label: Label, from: SocketAddr, old_path: String },
    /// Send these bytes, unless they are the ones that the caller has.
    Fetch { stamp: Stamp, rank: u32, range: Range<u64>, unless: Option<Fingerprint> },
    /// What could a pod that is about to join fetch ahead?
    Latest,
    /// Send these bytes of whichever snapshot is the latest.
    FetchLatest { rank: u32, range: Range<u64> },
    /// Write this part to storage.
    Write { stamp: Stamp, rank: u32, folder: String },
    /// Drive a persist.
    Persist(persist::Wanted),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Working,
    Holdings(Holdings),
    Latest {
        held: Option<Held>,
        max_memory: Option<u64>,
    },
    /// The successor's path for the shelf.
    Inherited(String),
    /// The successor's path has a later step of the job's own.
    Outdated,
    Unchanged,
    /// This many bytes follow.
    Data(u64),
    Written(PartRecord),
    /// What storage has after a persist.
    Stored(Option<persist::Stored>),
    Done,
    Failed(Error),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Holdings {
    /// Each part, and whether it is in memory.
    parts: Vec<(Label, bool)>,
    stored: Stamp,
    missed: [Stamp; 2],
    gap: Option<Gap>,
    is_leaving: bool,
    has_storage_failed: bool,
}

/// What the keepers of a round hold.
#[derive(Debug, Default)]
pub struct Survey {
    pub snapshots: BTreeMap<Stamp, Held>,
    /// The latest checkpoint that any of them knows to be in storage.
    pub stored: Stamp,
    /// The epochs of rounds that some of them sat out.
    pub missed: BTreeSet<Stamp>,
    /// Why snapshots lack a part: the latest case at each keeper.
    pub gaps: BTreeMap<Stamp, String>,
    /// The keepers that answered, and are not leaving.
    pub stayers: Vec<SocketAddr>,
    /// Whether the last attempt at storage has failed for any of them.
    pub has_storage_failed: bool,
    /// Why the first that did not answer did not.
    pub silence: Option<Error>,
}

/// One snapshot, and for each of its parts the size and the keepers that hold it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Held {
    pub snapshot: Snapshot,
    pub parts: Vec<(u64, Vec<SocketAddr>)>,
    pub is_in_memory: bool,
    /// Whether every rank loads most of every part.
    pub is_common: bool,
}

#[derive(Debug)]
pub struct Peers {
    /// The secret, and what has been derived from it once that was needed.
    secret: Mutex<(String, Option<Tls>)>,
    idle: Mutex<HashMap<SocketAddr, Vec<Line>>>,
    address: OnceCell<SocketAddr>,
}

/// A connection on which no step may take longer than [`SILENCE`].
#[derive(Debug)]
struct Line(tls::Stream);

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

    /// Forgets the connections of the last round, and takes the secret of this one if it has its own.
    pub fn start_over(&self, secret: Option<String>) {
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

    /// Makes a request that no bytes answer.
    pub async fn call(&self, to: SocketAddr, path: &str, request: Request) -> Result<Reply, Error> {
        self.exchange(to, path, request, &mut []).await
    }

    /// Makes a request for the bytes of `target`, and returns whether they had to be sent.
    pub async fn fetch(&self, to: SocketAddr, path: &str, request: Request, target: &mut [u8]) -> Result<bool, Error> {
        match self.exchange(to, path, request, target).await? {
            Reply::Data(_) => Ok(true),
            Reply::Unchanged => Ok(false),
            _ => Err(Error::Peer(to, "it has sent no bytes".into())),
        }
    }

    /// Asks `members` what they hold, once their workers of a world of `parts` are through with the snapshot `after`.
    pub async fn survey(&self, path: &str, members: &[Member], after: Stamp, parts: u32) -> Survey {
        let addresses: Vec<_> = members.iter().map(|member| member.address).collect();
        let ask = |to| async move { (to, self.call(to, path, Request::Holdings(after, parts)).await) };
        let (mut answers, mut survey) = (stream::iter(addresses).map(ask).buffered(FAN_OUT), Survey::default());
        while let Some((address, answer)) = answers.next().await {
            match answer {
                Ok(Reply::Holdings(holdings)) => survey.add(address, holdings),
                answer => survey.silence = survey.silence.take().or(answer.err()),
            }
        }
        survey
    }

    async fn exchange(&self, to: SocketAddr, path: &str, request: Request, target: &mut [u8]) -> Result<Reply, Error> {
        let exchange = async {
            let idle = lock(&self.idle).get_mut(&to).and_then(Vec::pop);
            let mut line = match idle {
                Some(line) => line,
                None => Line(within(async { self.tls()?.connect(TcpStream::connect(to).await?).await }).await?),
            };
            line.send(&(path, request)).await?;
            let reply = loop {
                match within(wire::receive(&mut line.0)).await? {
                    Reply::Working => {}
                    reply => break reply,
                }
            };
            match reply {
                Reply::Data(bytes) if bytes == target.len() as u64 => line.read(target).await?,
                Reply::Data(bytes) => return Err(io::Error::other(format!("it has sent {bytes} bytes unasked"))),
                _ => {}
            }
            lock(&self.idle).entry(to).or_default().push(line);
            Ok(reply)
        };
        match exchange.await.map_err(|cause| Error::Peer(to, cause.to_string()))? {
            Reply::Failed(error) => Err(error),
            reply => Ok(reply),
        }
    }

    fn tls(&self) -> io::Result<Tls> {
        let (secret, tls) = &mut *lock(&self.secret);
        match tls {
            Some(tls) => Ok(tls.clone()),
            None => Ok(tls.insert(Tls::derive(secret).map_err(io::Error::other)?).clone()),
        }
    }
}

impl Survey {
    fn add(&mut self, address: SocketAddr, holdings: Holdings) {
        self.stored = self.stored.max(holdings.stored);
        self.missed.extend(holdings.missed);
        self.has_storage_failed |= holdings.has_storage_failed;
        self.gaps.extend(holdings.gap.map(|gap| (gap.stamp, gap.why)));
        self.stayers.extend((!holdings.is_leaving).then_some(address));
        for (Label { snapshot, rank, bytes, is_common }, is_in_memory) in holdings.parts {
            let new = || {
                let parts = vec![Default::default(); snapshot.parts as usize];
                Held { snapshot: snapshot.clone(), parts, is_in_memory, is_common }
            };
            let held = self.snapshots.entry(snapshot.stamp).or_insert_with(new);
            held.is_in_memory &= is_in_memory;
            held.is_common &= is_common;
            if let Some((size, holders)) = held.parts.get_mut(rank as usize) {
                *size = bytes;
                holders.push(address);
            }
            if rank == 0 {
                held.snapshot = snapshot; // Its settings are the job's.
            }
        }
    }
}

impl Held {
    pub fn is_whole(&self) -> bool {
        self.parts.iter().all(|(_, holders)| !holders.is_empty())
    }
}

impl Line {
    async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        within(wire::send(&mut self.0, message)).await
    }

    async fn read(&mut self, target: &mut [u8]) -> io::Result<()> {
        for block in target.chunks_mut(BLOCK as usize) {
            within(self.0.read_exact(block)).await?;
        }
        Ok(())
    }

    /// Does `work`, and tells the caller meanwhile that it is being done.
    async fn busy_with<T>(&mut self, work: impl Future<Output = T>) -> io::Result<T> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                result = &mut work => return Ok(result),
                () = sleep(BEAT) => self.send(&Reply::Working).await?,
            }
        }
    }

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        for block in bytes.chunks(BLOCK as usize) {
            within(self.0.write_all(block)).await?;
        }
        within(self.0.flush()).await
    }
}

/// [`Peers::survey`] of a round's keepers, and with them of those that are not in it.
pub async fn survey_all(
    keeper: &Shared,
    shelf: &Shelf,
    session: &Session,
    after: Stamp,
    parts: u32,
    insists: bool,
) -> Survey {
    let path = &shelf.path;
    let members = &session.members;
    let mut outsiders = lock(&keeper.outsiders).clone();
    outsiders.retain(|outsider| members.iter().all(|member| member.address != *outsider));
    let mut survey = keeper.peers.survey(path, members, after, parts).await;
    let has_storage_failed = shelf.read(|state| state.storage_error.is_some());
    let ask = |to| async move {
        let request = Request::Leftovers { epoch: session.epoch, insists, has_storage_failed };
        (to, timeout(OUTSIDER_PATIENCE, keeper.peers.call(to, path, request)).await)
    };
    let mut answers = stream::iter(outsiders).map(ask).buffer_unordered(FAN_OUT);
    while let Some((address, answer)) = answers.next().await {
        if let Ok(Ok(Reply::Holdings(holdings))) = answer {
            survey.add(address, holdings);
        }
    }
    survey
}

/// The address at which `keeper` serves its peers. The first call starts that, and must be on the keeper's thread.
pub async fn listen(keeper: &Arc<Shared>) -> io::Result<SocketAddr> {
    let start = || async {
        let listener = TcpListener::bind((keeper.config.address, 0)).await?;
        let address = listener.local_addr()?;
        let transfers = cores::runtime()?;
        let keeper = keeper.clone();
        tokio::spawn(async move {
            loop {
                match listener.accept().await.and_then(|(stream, _)| stream.into_std()) {
                    Ok(stream) => _ = transfers.spawn(converse(keeper.clone(), Handle::current(), stream)),
                    Err(_) => sleep(BEAT).await, // Out of file descriptors.
                }
            }
        });
        Ok(address)
    };
    keeper.peers.address.get_or_try_init(start).await.copied()
}

/// Sends bytes from any thread, and passes all other requests to the keeper's own, which is `home`.
async fn converse(keeper: Arc<Shared>, home: Handle, stream: std::net::TcpStream) -> io::Result<()> {
    let mut line = Line(within(keeper.peers.tls()?.accept(TcpStream::from_std(stream)?)).await?);
    loop {
        let (path, request): (String, Request) = wire::receive(&mut line.0).await?;
        let answer = match request {
            Request::Fetch { .. } | Request::FetchLatest { .. } => answer(keeper.clone(), path, request).await,
            _ => line.busy_with(cores::run_on(&home, answer(keeper.clone(), path, request))).await?,
        };
        let (reply, data) = answer.unwrap_or_else(|error| (Reply::Failed(error), Bytes::new()));
        line.send(&reply).await?;
        line.write(&data).await?;
    }
}

async fn answer(keeper: Arc<Shared>, path: String, request: Request) -> Result<(Reply, Bytes), Error> {
    let shelf = match &request {
        Request::Inherit(estate) => match inheritance::inherit(&keeper, &path, estate).await? {
            Some(shelf) => shelf,
            None => return Ok((Reply::Outdated, Bytes::new())),
        },
        _ => keeper.shelf(&path)?,
    };
    let is_needed = matches!(request, Request::Leftovers { insists: true, .. } | Request::Write { .. });
    let _open = is_needed.then(|| shelf.demand.note());
    let gone = |rank| Error::Incomplete(format!("part {rank} is no longer in memory"));
    let reply = match request {
        Request::Holdings(after, parts) => {
            shelf.until(|state| state.is_through_with(after, parts)).await;
            Reply::Holdings(holdings(&keeper, &shelf))
        }
        Request::Leftovers { epoch, has_storage_failed, .. } => {
            shelf.demand.note_round(epoch);
            shelf.demand.note_storage(has_storage_failed);
            shelf.until(|state| state.is_through_with(Stamp::default(), 0)).await;
            Reply::Holdings(holdings(&keeper, &shelf))
        }
        Request::Keep { label, is_replica, from } => {
            replicate::accept(&keeper, &shelf, label, is_replica, from, &path).await?;
            Reply::Done
        }
        Request::Inherit(_) => Reply::Inherited(shelf.path.clone()),
        Request::Bequeath { label, from, old_path } => {
            inheritance::receive(&keeper, &shelf, label, from, &old_path).await?;
            Reply::Done
        }
        Request::Fetch { stamp, rank, range, unless } => {
            let data = shelf.part(stamp, rank).and_then(|part| part.bytes(range)).ok_or_else(|| gone(rank))?;
            if !unless.is_some_and(|known| known.matches(&data)) {
                return Ok((Reply::Data(data.len() as u64), data));
            }
            Reply::Unchanged
        }
        Request::Latest => prefetch::latest(&keeper, &shelf).await,
        Request::FetchLatest { rank, range } => {
            let data = shelf.latest_part(rank).and_then(|part| part.bytes(range)).ok_or_else(|| gone(rank))?;
            // A copy, so that a slow joiner keeps no slot from the next save.
            return Ok((Reply::Data(data.len() as u64), Bytes::copy_from_slice(&data)));
        }
        Request::Write { stamp, rank, folder } => {
            let part = shelf.part(stamp, rank).ok_or_else(|| gone(rank))?;
            Reply::Written(persist::write(&shelf.session(), &part, &folder).await?)
        }
        Request::Persist(wanted) => {
            super::joined(persist::start(&keeper, &shelf, wanted).await)?;
            let stored = |state: &State| Some(persist::Stored { stamp: state.stored.0, step: state.stored_step? });
            Reply::Stored(shelf.read(stored))
        }
    };
    Ok((reply, Bytes::new()))
}

fn holdings(keeper: &Shared, shelf: &Shelf) -> Holdings {
    shelf.read(|state| Holdings {
        parts: state.parts.values().map(|part| (part.label.clone(), part.lease().is_some())).collect(),
        stored: state.stored.0,
        missed: shelf.demand.missed_rounds(),
        gap: state.gap.clone(),
        is_leaving: keeper.is_leaving(),
        has_storage_failed: state.storage_error.is_some(),
    })
}

async fn within<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(SILENCE, step).await.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "it is silent"))?
}
