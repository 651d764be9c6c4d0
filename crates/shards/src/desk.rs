//! A job's queues and their callers, and what each request does to them.

use std::collections::{HashMap, HashSet};

use crate::{
    Error,
    position::{Plan, Position},
    queue::{Deal, Holder, Queue},
    strikes::Strikes,
    wire::{Part, Reply, Request, Seat},
};

const MOST_QUEUES: usize = 64;
const MOST_NAME_BYTES: usize = 200;

#[derive(Debug, Default)]
pub struct Desk {
    round: u64,
    queues: HashMap<String, Queue>,
    /// Those of the queues of earlier rounds that this one has not opened yet.
    strikes: HashMap<String, Strikes>,
    /// The queues that some other than a follower has opened.
    led: HashSet<String>,
    callers: HashMap<Holder, Caller>,
    greeted: Holder,
}

#[derive(Debug)]
struct Caller {
    seat: Option<Seat>,
    queue: Option<String>,
    part: Part,
}

impl Desk {
    /// Forgets all but the strikes, if `round` is a new one.
    pub fn begin(&mut self, round: u64) {
        if round > self.round {
            self.strikes.extend(self.queues.drain().map(|(name, queue)| (name, queue.strikes)));
            (self.round, self.callers, self.led) = (round, HashMap::new(), HashSet::new());
        }
    }

    pub fn greet(&mut self, seat: Option<Seat>) -> Result<Holder, Error> {
        let round = seat.map_or(self.round, |seat| seat.round);
        self.begin(round);
        Error::unless(round == self.round, || format!("round {round} is over"))?;
        self.greeted += 1;
        self.callers.insert(self.greeted, Caller { seat, queue: None, part: Part::default() });
        Ok(self.greeted)
    }

    /// Whether `holder` called in this round.
    pub fn knows(&self, holder: Holder) -> bool {
        self.callers.contains_key(&holder)
    }

    /// `None` if the request must wait. It may be made again.
    pub fn answer(&mut self, holder: Holder, request: &Request) -> Result<Option<Reply>, Error> {
        match request {
            Request::Open { name, plan, part } => self.open(holder, name, *plan, *part)?,
            Request::Take { finished, used, wait } => {
                let queue = self.queue(holder)?;
                finished.iter().for_each(|&shard| queue.finish(holder, shard));
                used.iter().for_each(|&shard| queue.mark_used(holder, shard));
                return self.deal(holder, *wait);
            }
            Request::Finish { finished } => {
                let queue = self.queue(holder)?;
                finished.iter().for_each(|&shard| queue.finish(holder, shard));
            }
            Request::PutBack { shard, failure } => self.queue(holder)?.put_back(holder, *shard, failure.as_deref()),
            Request::Close => self.queue(holder)?.dismiss(holder, None),
            Request::Grow { size, is_final } => self.queue(holder)?.grow(*size, *is_final)?,
            Request::Position => {
                let queue = self.queue(holder)?;
                return Ok(Some(Reply::Position { position: queue.position(), is_over: queue.is_over() }));
            }
            Request::Restore { position, load } => {
                let queue = self.queue(holder)?;
                queue.restore(Position::read(position.clone())?, *load)?;
                queue.dismiss(holder, None);
            }
            Request::Blame { why } => {
                let seat = self.callers.get(&holder).and_then(|caller| caller.seat);
                let blamed = self.callers.iter().filter(|(_, caller)| caller.seat.is_some() && caller.seat == seat);
                Vec::from_iter(blamed.map(|(&holder, _)| holder)).into_iter().for_each(|it| self.dismiss(it, why));
            }
        }
        Ok(Some(Reply::Done))
    }

    /// When a round ends, all its workers go, so that alone says nothing: their shards stay theirs, for a blame.
    pub fn handle_close(&mut self, holder: Holder) {
        let holds = |caller: &Caller| caller.queue.as_ref().is_some_and(|name| self.queues[name].is_held_by(holder));
        if !self.callers.get(&holder).is_some_and(|caller| caller.seat.is_some() && holds(caller)) {
            self.dismiss(holder, "the worker that held them was lost");
        }
    }

    /// The shards that have been finished in all queues, once one is open.
    pub fn finished(&self) -> Option<u64> {
        self.queues.values().map(Queue::finished).reduce(u64::saturating_add)
    }

    fn open(&mut self, holder: Holder, name: &str, plan: Plan, part: Part) -> Result<(), Error> {
        let is_known = self.queues.contains_key(name) || self.strikes.contains_key(name);
        let has_room = is_known || self.queues.len() + self.strikes.len() < MOST_QUEUES;
        Error::unless(has_room && name.len() <= MOST_NAME_BYTES, || {
            format!("a job has at most {MOST_QUEUES} queues, with names of at most {MOST_NAME_BYTES} bytes")
        })?;
        plan.check()?;
        let caller = self.callers.get_mut(&holder).filter(|caller| caller.queue.is_none());
        let caller = caller.ok_or_else(|| Error::Refused("a connection opens one queue".into()))?;
        let new = || Queue::new(plan, self.strikes.remove(name).unwrap_or_default());
        self.queues.entry(name.into()).or_insert_with(new).admit(plan)?;
        (caller.queue, caller.part) = (Some(name.into()), part);
        self.led.extend((part != Part::Follower).then(|| name.into()));
        Ok(())
    }

    fn deal(&mut self, holder: Holder, wait: bool) -> Result<Option<Reply>, Error> {
        let Caller { seat, part, ref queue } = self.callers[&holder];
        let deal = match queue.as_ref().is_some_and(|name| self.led.contains(name)) {
            true => self.queue(holder)?.take(holder, !wait && part != Part::Dispatcher)?,
            false => Deal::NoneYet,
        };
        Ok(match deal {
            Deal::Shard(shard) => Some(Reply::Shard(shard)),
            Deal::End => Some(Reply::End),
            // The others may be waiting for this rank in a collective, and none is lost without the round.
            Deal::NoneFree if seat.is_some() => Some(Reply::End),
            Deal::NoneFree | Deal::NoneYet => (!wait).then_some(Reply::NoneNow),
        })
    }

    fn queue(&mut self, holder: Holder) -> Result<&mut Queue, Error> {
        let name = self.callers.get(&holder).and_then(|caller| caller.queue.as_ref());
        name.and_then(|name| self.queues.get_mut(name)).ok_or_else(|| Error::Refused("open a queue first".into()))
    }

    fn dismiss(&mut self, holder: Holder, why: &str) {
        let is_to_blame = self.callers.get(&holder).is_some_and(|caller| caller.part != Part::Dispatcher);
        if let Ok(queue) = self.queue(holder) {
            queue.dismiss(holder, is_to_blame.then_some(why));
        }
        self.callers.remove(&holder);
    }
}
