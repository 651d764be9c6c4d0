//! A job's queues and their clients, and what each request does to them. It has no sockets and no clock.

use std::collections::{HashMap, HashSet};

use crate::{
    Error,
    failures::FailureCounts,
    position::{Position, QueueConfig},
    queue::{ClientId, Queue, Taken},
    wire::{ClientRole, Reply, Request, Seat},
};

const MAX_QUEUES: usize = 64;
const MAX_NAME_BYTES: usize = 200;

#[derive(Debug, Default)]
pub struct Broker {
    round: u64,
    queues: HashMap<String, Queue>,
    /// The failures of earlier rounds' queues, until this round opens those queues again.
    failures: HashMap<String, FailureCounts>,
    /// The queues that a client other than a follower has opened. Only these hand out shards.
    started: HashSet<String>,
    clients: HashMap<ClientId, Client>,
    last_client: ClientId,
}

#[derive(Debug)]
struct Client {
    seat: Option<Seat>,
    queue: Option<String>,
    role: ClientRole,
}

impl Broker {
    /// If `round` is a new one, forgets everything but the failure counts.
    pub fn begin(&mut self, round: u64) {
        if round > self.round {
            self.failures.extend(self.queues.drain().map(|(name, queue)| (name, queue.failures)));
            self.round = round;
            self.clients.clear();
            self.started.clear();
        }
    }

    /// Registers a new connection, unless its round is over.
    pub fn connect(&mut self, seat: Option<Seat>) -> Result<ClientId, Error> {
        let round = seat.map_or(self.round, |seat| seat.round);
        self.begin(round);
        Error::unless(round == self.round, || format!("round {round} is over"))?;
        self.last_client += 1;
        self.clients.insert(self.last_client, Client { seat, queue: None, role: ClientRole::default() });
        Ok(self.last_client)
    }

    /// Whether `id` has connected in this round.
    pub fn knows(&self, id: ClientId) -> bool {
        self.clients.contains_key(&id)
    }

    /// Returns `None` if the request must wait. It is then safe to repeat it.
    pub fn answer(&mut self, id: ClientId, request: &Request) -> Result<Option<Reply>, Error> {
        match request {
            Request::Open { name, config, role } => self.open(id, name, *config, *role)?,
            Request::Take { finished, used, wait } => {
                let queue = self.queue(id)?;
                finished.iter().for_each(|&shard| queue.finish(id, shard));
                used.iter().for_each(|&shard| queue.mark_used(id, shard));
                return self.take(id, *wait);
            }
            Request::Finish { finished } => {
                let queue = self.queue(id)?;
                finished.iter().for_each(|&shard| queue.finish(id, shard));
            }
            Request::PutBack { shard, failure } => self.queue(id)?.put_back(id, *shard, failure.as_deref()),
            Request::Close => self.queue(id)?.release(id, None),
            Request::Grow { size, is_final } => self.queue(id)?.grow(*size, *is_final)?,
            Request::Position => {
                let queue = self.queue(id)?;
                return Ok(Some(Reply::Position { position: queue.position(), is_over: queue.is_over() }));
            }
            Request::Restore { position, load } => {
                let queue = self.queue(id)?;
                queue.restore(Position::read(position.clone())?, *load)?;
                queue.release(id, None);
            }
            Request::Blame { why } => {
                let seat = self.clients.get(&id).and_then(|client| client.seat);
                let in_same_seat =
                    self.clients.iter().filter(|(_, client)| client.seat.is_some() && client.seat == seat);
                Vec::from_iter(in_same_seat.map(|(&id, _)| id)).into_iter().for_each(|it| self.release(it, why));
            }
        }
        Ok(Some(Reply::Done))
    }

    /// Handles the end of a connection.
    ///
    /// All workers of an all-reduce job disconnect when a round ends, so that does not count against their shards.
    /// They keep them, in case an agent then reports that one of these workers failed.
    pub fn handle_close(&mut self, id: ClientId) {
        let holds = |client: &Client| client.queue.as_ref().is_some_and(|name| self.queues[name].is_held_by(id));
        if !self.clients.get(&id).is_some_and(|client| client.seat.is_some() && holds(client)) {
            self.release(id, "the worker that held them was lost");
        }
    }

    /// The number of finished shards in all queues, or `None` if no queue is open.
    pub fn finished(&self) -> Option<u64> {
        self.queues.values().map(Queue::finished).reduce(u64::saturating_add)
    }

    fn open(&mut self, id: ClientId, name: &str, config: QueueConfig, role: ClientRole) -> Result<(), Error> {
        let is_known = self.queues.contains_key(name) || self.failures.contains_key(name);
        let has_room = is_known || self.queues.len() + self.failures.len() < MAX_QUEUES;
        Error::unless(has_room && name.len() <= MAX_NAME_BYTES, || {
            format!("a job has at most {MAX_QUEUES} queues, with names of at most {MAX_NAME_BYTES} bytes")
        })?;
        config.check()?;
        let client = self.clients.get_mut(&id).filter(|client| client.queue.is_none());
        let client = client.ok_or_else(|| Error::Refused("a connection opens one queue".into()))?;
        let new = || Queue::new(config, self.failures.remove(name).unwrap_or_default());
        self.queues.entry(name.into()).or_insert_with(new).admit(config)?;
        client.queue = Some(name.into());
        client.role = role;
        self.started.extend((role != ClientRole::Follower).then(|| name.into()));
        Ok(())
    }

    fn take(&mut self, id: ClientId, wait: bool) -> Result<Option<Reply>, Error> {
        let Client { seat, role, ref queue } = self.clients[&id];
        let taken = match queue.as_ref().is_some_and(|name| self.started.contains(name)) {
            true => self.queue(id)?.take(id, !wait && role != ClientRole::Dispatcher)?,
            false => Taken::NoneYet,
        };
        Ok(match taken {
            Taken::Shard(shard) => Some(Reply::Shard(shard)),
            Taken::End => Some(Reply::End),
            // An all-reduce rank must not wait here: the others may be waiting for it in a collective. Nor can a
            // shard come back, since losing a rank ends the round.
            Taken::NoneFree if seat.is_some() => Some(Reply::End),
            Taken::NoneFree | Taken::NoneYet => (!wait).then_some(Reply::NoneNow),
        })
    }

    fn queue(&mut self, id: ClientId) -> Result<&mut Queue, Error> {
        let name = self.clients.get(&id).and_then(|client| client.queue.as_ref());
        name.and_then(|name| self.queues.get_mut(name)).ok_or_else(|| Error::Refused("open a queue first".into()))
    }

    fn release(&mut self, id: ClientId, why: &str) {
        let counts_as_failure = self.clients.get(&id).is_some_and(|client| client.role != ClientRole::Dispatcher);
        if let Ok(queue) = self.queue(id) {
            queue.release(id, counts_as_failure.then_some(why));
        }
        self.clients.remove(&id);
    }
}
