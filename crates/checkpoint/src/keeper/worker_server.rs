//! Serves one Checkpointer of one worker.

use std::{
    io::{self, IoSlice},
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
    time::Duration,
};

use axum::serve::Listener;
use futures::{StreamExt, stream};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use tokio::{
    io::{AsyncWriteExt, Interest},
    net::{UnixListener, UnixStream},
    task::JoinHandle,
    time::{Instant, timeout, timeout_at},
};

use super::{
    Problem, Shared, joined,
    memory::{Lease, SlotUser},
    mirror::Mirror,
    ownership,
    pages::Pages,
    peer_protocol::PersistTarget,
    peer_server, persist,
    restore::{self, FetchRange, OPTIONAL_STORAGE_TIMEOUT, Origin, SnapshotReader},
    save::{PendingPart, Reservation},
    snapshot_store::{Member, Session, SnapshotStore, Writer},
    wire,
    worker_protocol::{Hello, PROTOCOL, Reply, Request},
};
use crate::{
    Error, Journal, Stamp, Storage,
    thread_pool::{self, STREAMS},
};

/// How long a script that has done no work yet waits for storage that fails, before it is refused.
const START_TIMEOUT: Duration = Duration::from_secs(10);

struct Worker {
    keeper: Arc<Shared>,
    store: Arc<SnapshotStore>,
    storage: Storage,
    /// The session that it has joined. Until it saves, the store's active session may be that of other workers.
    session: Arc<Session>,
    socket: UnixStream,
    user: SlotUser,
    rank: u32,
    has_asked_for_path: bool,
    has_saved: bool,
    /// The snapshot that it loaded last. Reading more of the same one does not count as a second resume.
    resumed: Option<Stamp>,
    reader: Option<Arc<SnapshotReader>>,
    /// The mirror that it is reading, and of which part.
    mirror: Option<(u32, Arc<Mirror>)>,
    pending_part: Option<PendingPart>,
    /// Checks and replicates the last part, and says whether it is kept.
    keeping: Option<JoinHandle<bool>>,
    is_kept: bool,
    /// The persists that were asked for since the last `Wait`.
    persists: Vec<JoinHandle<Result<(), Error>>>,
    failure: Option<Error>,
}

/// The inner error is sent to the worker. The outer one ends the connection.
type Answer = io::Result<Result<(), Error>>;

pub async fn serve(keeper: Arc<Shared>, listener: std::os::unix::net::UnixListener) -> io::Result<()> {
    let mut listener = UnixListener::from_std(listener)?;
    for number in 0.. {
        // Unlike Tokio's own `accept`, this one waits out a shortage of file descriptors.
        let (socket, _) = Listener::accept(&mut listener).await;
        tokio::spawn(serve_connection(keeper.clone(), socket, SlotUser::Worker(number)));
    }
    Ok(())
}

async fn serve_connection(keeper: Arc<Shared>, mut socket: UnixStream, user: SlotUser) -> io::Result<()> {
    let hello: Hello = wire::receive(&mut socket).await?;
    let rank = hello.rank;
    let (store, storage, welcome) = match welcome(&keeper, hello).await {
        Ok(welcomed) => welcomed,
        Err(error) => return wire::send(&mut socket, &failure(&error)).await,
    };
    wire::send(&mut socket, &welcome).await?;

    let connection = UnixStream::from_std(socket.as_fd().try_clone_to_owned()?.into())?;
    let mut worker = Worker {
        keeper,
        session: store.session(),
        store,
        storage,
        socket,
        user,
        rank,
        has_asked_for_path: false,
        has_saved: false,
        resumed: None,
        reader: None,
        mirror: None,
        pending_part: None,
        keeping: None,
        is_kept: false,
        persists: Vec::new(),
        failure: None,
    };
    loop {
        let request = wire::receive(&mut worker.socket).await?;
        let answer = tokio::select! {
            biased;
            answer = worker.answer(request) => answer?,
            closed = hung_up(&connection) => return closed,
        };
        if let Err(error) = answer {
            if let Error::Damaged { .. } = error {
                let message = format!("a checkpoint in {} cannot be loaded: {error}", worker.storage);
                worker.keeper.status.set_problem(Problem::Damage, Some(message));
            }
            worker.reply(failure(&error)).await?.ok();
        }
    }
}

/// Returns when the worker closes its connection. That cancels a request that is waiting for storage or a peer.
async fn hung_up(connection: &UnixStream) -> io::Result<()> {
    while !connection.ready(Interest::READABLE).await?.is_read_closed() {
        // Clear the readiness without reading. The data is for the other handle on this socket.
        _ = connection.try_io(Interest::READABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
    }
    Ok(())
}

async fn welcome(keeper: &Arc<Shared>, hello: Hello) -> Result<(Arc<SnapshotStore>, Storage, Reply), Error> {
    if hello.version != PROTOCOL {
        return Err(Error::Refused(format!(
            "the Python package speaks version {} to the flexor executable, which speaks {PROTOCOL}: use one release",
            hello.version
        )));
    }
    let address = peer_server::listen(keeper).await;
    let address =
        address.map_err(|why| Error::Refused(format!("cannot listen on {}: {why}", keeper.config.address)))?;
    let storage = Storage::open(&hello.path, hello.options)?;
    let store = keeper.open_store(&hello.path, &storage);

    // The storage may have been written by a machine whose clock is ahead of this one.
    let mut clock = store.read(|state| state.clock());
    if hello.rank == 0
        && let Ok(Ok(journal)) = timeout(OPTIONAL_STORAGE_TIMEOUT, Journal::read_with_imports(&storage)).await
    {
        clock = clock.max(journal.clock());
    }
    let run = store.read(|state| state.ownership.run.clone());
    let member = Member { address, node: keeper.config.node.clone(), run };
    let secret = keeper.config.secret.is_none().then(|| keeper.peers.secret());
    Ok((store, storage, Reply::Welcome { member, secret, clock: clock.next().max(Stamp::now()) }))
}

impl Worker {
    async fn answer(&mut self, request: Request) -> Answer {
        let keeper = self.keeper.clone();
        let store = self.store.clone();
        let reply = match (request, self.pending_part.take()) {
            (Request::Join { members, secret, epoch, parts, settings, will_save }, _) => {
                let runs = || members.iter().map(|member| &member.run);
                // If the members belong to different runs, the latest has taken the path. Ids begin with a time, so
                // that is the greatest.
                let run = runs()
                    .filter(|run| run.has_begun)
                    .max_by_key(|run| &run.id)
                    .or(runs().next())
                    .ok_or_else(out_of_turn)?
                    .clone();
                let session = Session { storage: self.storage.clone(), run, epoch, members, parts, settings };
                self.join(session, secret, will_save);
                Ok(Reply::Done)
            }
            (Request::Own { is_at_start }, _) => self.own(is_at_start).await,
            (Request::Find { step }, _) => self.find(step).await.map(|origins| Reply::Found { origins }),
            (Request::Select { origin }, _) => SnapshotReader::open(&keeper, &store, origin)
                .await
                .map(|reader| Reply::Selected { parts: self.reader.insert(reader.into()).origin.snapshot.parts }),
            (Request::Map { rank, ranges, wants_mirror }, _) => return self.map(rank, ranges, wants_mirror).await,
            (Request::Read { rank, ranges }, _) => return self.read(rank, ranges).await,
            (Request::Resumed, _) => {
                self.resume();
                Ok(Reply::Done)
            }
            (Request::Prepare { .. }, _) if !self.is_session_active() => Ok(Reply::Done),
            // Training has not yet shown how much memory it needs, so leave as much free as the slot takes.
            (Request::Prepare { bytes }, _) => {
                keeper.release_mirrors().await;
                return self.share_slot(keeper.memory.lease(self.user, bytes, bytes).await.as_ref()).await;
            }
            (Request::Settle { max_wait_ms }, _) => Ok(self.settle(Duration::from_millis(max_wait_ms)).await),
            (Request::Reserve(reservation), _) => return self.reserve(reservation).await,
            (Request::Seal, Some(pending_part)) => {
                self.keeping = Some(tokio::spawn(pending_part.seal()));
                Ok(Reply::Done)
            }
            (Request::Stream { may_retry }, Some(pending_part)) => {
                Ok(match pending_part.stream(&mut self.socket).await? {
                    Ok(record) => {
                        self.keeping = Some(tokio::spawn(pending_part.commit(record)));
                        Reply::Done
                    }
                    Err(Error::Storage { .. }) if may_retry => {
                        self.pending_part = Some(pending_part);
                        self.pending()
                    }
                    Err(error) => {
                        pending_part.note_gap(error.to_string(), false);
                        Reply::Skip
                    }
                })
            }
            (Request::NonFinite { key }, Some(pending_part)) => {
                pending_part.reject(&key);
                Ok(Reply::Done)
            }
            (Request::Seal | Request::Stream { .. } | Request::NonFinite { .. }, None) => return Err(out_of_turn()),
            (Request::Wait { max_wait_ms }, _) => self.wait(Duration::from_millis(max_wait_ms)).await,
            (Request::AcknowledgeFailure, _) => {
                store.update(|state| state.failure_reported_for = Some(state.latest));
                Ok(Reply::Done)
            }
        };
        match reply {
            Ok(reply) => self.reply(reply).await,
            Err(error) => Ok(Err(error)),
        }
    }

    fn join(&mut self, session: Session, secret: Option<String>, will_save: bool) {
        let keeper = &self.keeper;
        let parts = session.parts;
        keeper.memory.add_worker(self.user);
        keeper.peers.begin_round(secret.filter(|_| keeper.config.secret.is_none()));
        self.session = session.into();

        // A script that only loads, to evaluate a job that is running, must neither disturb it nor shut it out.
        let (is_alone, is_restart) = self.store.read(|state| (state.writers.is_empty(), !state.parts.is_empty()));
        if will_save || is_alone {
            self.activate_session();
        }
        if self.rank == 0 && self.is_session_active() && is_restart && self.session.run.has_begun {
            drop(ownership::secure_in_background(&self.keeper, &self.store, false));
        }
        let writer = Writer { rank: self.rank, parts, begun: Stamp::default() };
        self.store.update(|state| {
            state.writers.insert(self.user, writer);
            state.is_retired = false;
        });
    }

    /// Makes this worker's session the store's active one, unless that is as late or later.
    fn activate_session(&self) {
        if self.store.session().epoch < self.session.epoch {
            self.keeper.stay();
            self.keeper.memory.begin_round(self.session.settings.max_memory);
            self.keeper.status.begin_round();
            self.store.update(|state| {
                state.session = self.session.clone();
                state.ownership.run = self.session.run.clone();
                state.is_short_of_memory = false;
                state.failure_reported_for = None;
            });
        }
    }

    fn is_session_active(&self) -> bool {
        self.store.session().epoch == self.session.epoch
    }

    /// Activates this worker's session, if it is later than the store's. It is an error if another group of workers is
    /// using the store.
    fn activate_session_to_save(&self) -> Result<(), Error> {
        let current = self.store.session();
        let addresses = |session: &Session| Vec::from_iter(session.members.iter().map(|member| member.address));
        if current.epoch < self.session.epoch {
            // This session was not active when it loaded, so what it resumed from is not recorded. Keep every earlier
            // snapshot until one of its own is whole.
            self.store.update(|state| state.whole = Stamp::default());
            self.activate_session();
        } else if current.parts != self.session.parts
            || (!self.is_session_active() && addresses(&current) != addresses(&self.session))
        {
            return Err(Error::TakenOver(self.storage.to_string()));
        }
        Ok(())
    }

    async fn own(&mut self, is_at_start: bool) -> Result<Reply, Error> {
        self.activate_session_to_save()?;
        if !std::mem::replace(&mut self.has_asked_for_path, true) {
            let max_wait = if is_at_start { START_TIMEOUT } else { OPTIONAL_STORAGE_TIMEOUT };
            // Only a script that is just starting fails here. Once it has trained, its snapshots stay in memory until
            // storage is back.
            if let Some(error) = ownership::acquire(&self.keeper, &self.store, max_wait).await.filter(|_| is_at_start) {
                return Err(error);
            }
        }
        Ok(if ownership::is_secured(&self.store)? { Reply::Done } else { self.pending() })
    }

    fn pending(&self) -> Reply {
        Reply::Pending { why: self.store.read(|state| state.why_unstored()).to_string() }
    }

    async fn find(&self, step: Option<u64>) -> Result<Vec<Origin>, Error> {
        let origins = restore::find(&self.keeper, &self.store, &self.session, step).await?;
        if origins.is_empty() && self.is_session_active() && self.store.read(|state| state.latest < state.session.epoch)
        {
            self.keeper.status.note_resume(None, false);
        }
        Ok(origins)
    }

    async fn map(&mut self, rank: u32, ranges: Vec<(u64, u64)>, wants_mirror: bool) -> Answer {
        let reader = self.reader.clone().ok_or_else(out_of_turn)?;
        let part = self.store.part(reader.origin.snapshot.stamp, rank);
        if let Some(lease) = part.as_ref().and_then(|part| part.lease()) {
            return self.share_slot(Some(lease)).await;
        }
        let ranges = Vec::from_iter(ranges.into_iter().map(|(start, end)| start..end));
        self.mirror.take_if(|(held, _)| *held != rank);
        match reader.mirror(rank, &ranges, wants_mirror).await {
            Ok(Some(mirror)) => {
                self.mirror = Some((rank, mirror.clone()));
                self.share(mirror.id, &mirror.pages).await
            }
            Ok(None) => self.reply(Reply::Done).await,
            Err(error) => Ok(Err(error)),
        }
    }

    async fn read(&mut self, rank: u32, ranges: Vec<(u64, u64)>) -> Answer {
        let reader = self.reader.as_ref().ok_or_else(out_of_turn)?;
        let planned = match reader.plan_fetches(rank, ranges.into_iter().map(|(start, end)| start..end).collect()).await
        {
            Ok(planned) => planned,
            Err(error) => return Ok(Err(error)),
        };
        wire::send(&mut self.socket, &Reply::Done).await?;

        let fetch = |range: FetchRange| {
            let bytes = thread_pool::run(reader.clone().fetch(rank, range.span.clone()));
            async move { Ok((range, bytes.await?)) }
        };
        let mut fetches = stream::iter(planned).map(fetch).buffered(STREAMS);
        while let Some(fetched) = fetches.next().await {
            let (FetchRange { span, wanted }, data) = match fetched {
                Ok(fetched) => fetched,
                Err(error) => return Ok(Err(error)),
            };
            wire::send(&mut self.socket, &Reply::Data { bytes: wanted.iter().map(|it| it.end - it.start).sum() })
                .await?;
            for range in wanted {
                let within = (range.start - span.start) as usize..(range.end - span.start) as usize;
                self.socket.write_all(data.get(within).ok_or_else(out_of_turn)?).await?;
            }
        }
        Ok(Ok(()))
    }

    fn resume(&mut self) {
        let Some(reader) = self.stop_reading().filter(|_| self.is_session_active()) else { return };
        let Origin { snapshot, folder, held } = &reader.origin;
        let stamp = snapshot.stamp;
        // Only a load before the round's first save drops other snapshots. A later one, as of the best step, drops
        // nothing.
        if self.store.read(|state| state.latest < state.session.epoch) {
            self.store.update(|state| {
                state.latest = stamp;
                state.whole = stamp;
                state.parts.retain(|(it, _), _| *it == stamp || state.pins.contains(it));
                if folder.is_some() {
                    state.note_stored(snapshot);
                }
            });
            if self.rank == 0 && self.resumed.replace(stamp) != Some(stamp) {
                self.keeper.status.note_resume(Some(snapshot.step), held.is_none());
            }
        }
        match folder {
            Some(_) => self.keeper.status.update(|status| {
                status.stored_step = Some(snapshot.step);
                status.unstored_since = None;
            }),
            // It is only in memory. The fault may have destroyed one of its two copies and interrupted its persist, so
            // persist it now.
            None if self.rank == 0 && stamp < self.store.session().epoch => {
                drop(persist::start(&self.keeper, &self.store, PersistTarget::Exactly(stamp)))
            }
            None => {}
        }
    }

    /// Closes the selected snapshot. The last worker to do so frees the pod's mirrors.
    fn stop_reading(&mut self) -> Option<Arc<SnapshotReader>> {
        self.mirror = None;
        let keeper = self.keeper.clone();
        self.reader.take().inspect(|_| _ = tokio::spawn(async move { keeper.release_mirrors().await }))
    }

    async fn settle(&mut self, max_wait: Duration) -> Reply {
        if let Some(keeping) = &mut self.keeping
            && let Ok(is_kept) = timeout(max_wait, keeping).await
        {
            self.keeping = None;
            self.is_kept = is_kept.unwrap_or(false);
        }
        let (clock, pins) = self.store.read(|state| (state.clock(), state.pins.iter().copied().collect()));
        let stamp = clock.max(self.session.epoch).next();
        let alive = self.keeper.memory.alive();
        let gap = self.store.read(|state| state.gap.clone());
        let poison = gap.filter(|gap| gap.is_not_finite).map(|gap| (gap.stamp, gap.why));
        Reply::Settled { settled: self.keeping.is_none(), ok: self.is_kept, poison, stamp, pins, alive }
    }

    async fn reserve(&mut self, reservation: Reservation) -> Answer {
        if let Err(error) = self.activate_session_to_save() {
            return Ok(Err(error));
        }
        let is_first_save = !std::mem::replace(&mut self.has_saved, true);
        if is_first_save && self.storage.is_durable() && ownership::writes_heartbeats(&self.keeper, &self.session) {
            drop(ownership::secure_in_background(&self.keeper, &self.store, self.rank == 0));
        }
        persist::retire_unused(&self.keeper);
        self.is_kept = false;
        let asked = reservation.persist.then_some(reservation.stamp).filter(|_| self.rank == 0);
        let pending_part = PendingPart::begin(&self.keeper, &self.store, self.user, self.rank, reservation).await;
        if let Some(stamp) = asked {
            self.collect_persists().await;
            self.persists.push(persist::start(&self.keeper, &self.store, PersistTarget::Exactly(stamp)));
        }
        let answer = match pending_part.as_ref().map(PendingPart::lease) {
            Some(Some(lease)) => self.share_slot(Some(lease)).await,
            Some(None) => self.reply(Reply::Direct).await,
            None => self.reply(Reply::Skip).await,
        };
        self.pending_part = pending_part;
        answer
    }

    async fn wait(&mut self, max_wait: Duration) -> Result<Reply, Error> {
        let deadline = Instant::now() + max_wait;
        while let Some(persist) = self.persists.first_mut() {
            let Ok(result) = timeout_at(deadline, persist).await else {
                return Ok(self.pending());
            };
            drop(self.persists.remove(0));
            self.failure = self.failure.take().or(joined(result).err());
        }
        self.failure.take().map_or(Ok(Reply::Done), Err)
    }

    /// Forgets the persists that have ended, and keeps the first failure among them.
    async fn collect_persists(&mut self) {
        for persist in Vec::from_iter(self.persists.extract_if(.., |persist| persist.is_finished())) {
            self.failure = self.failure.take().or(joined(persist.await).err());
        }
    }

    async fn share_slot(&mut self, lease: Option<&Lease>) -> Answer {
        match lease {
            Some(lease) => self.share(lease.id(), lease.pages()).await,
            None => self.reply(Reply::Done).await,
        }
    }

    async fn share(&mut self, id: u64, pages: &Pages) -> Answer {
        let reply = Reply::Memory { id, capacity: pages.len() as u64, alive: self.keeper.memory.alive() };
        wire::send(&mut self.socket, &reply).await?;
        let send = || {
            let rights = [ControlMessage::ScmRights(&[pages.fd().as_raw_fd()])];
            Ok(sendmsg::<()>(self.socket.as_raw_fd(), &[IoSlice::new(b"!")], &rights, MsgFlags::MSG_NOSIGNAL, None)?)
        };
        self.socket.async_io(Interest::WRITABLE, send).await.map(|_| Ok(()))
    }

    async fn reply(&mut self, reply: Reply) -> Answer {
        wire::send(&mut self.socket, &reply).await.map(Ok)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop_reading();
        self.keeper.memory.remove_worker(self.user);
        self.store.update(|state| _ = state.writers.remove(&self.user));
    }
}

fn failure(error: &Error) -> Reply {
    Reply::Failed { message: error.to_string(), damaged: matches!(error, Error::Damaged { .. }) }
}

fn out_of_turn() -> io::Error {
    io::Error::other("a request came out of turn")
}
