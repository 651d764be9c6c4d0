//! One data set's queue. It has no sockets and no clock.

use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::{
    Error,
    position::{Plan, Position, Shard},
};

/// The most shards that may be held at once, by one holder and by all.
const MOST_HELD: (usize, usize) = (1024, 65_536);
/// The most shards that may have failed and not been finished since.
const MOST_STRUCK: usize = 1024;

/// One connection.
pub type Holder = u64;

#[derive(Debug)]
pub struct Queue {
    plan: Plan,
    /// The plan as it was first given, which every later holder must give too.
    opened: Plan,
    /// Its `unfinished` are those that have come back. Those that are held are in `held`.
    position: Position,
    /// The oldest first, and no entry is empty.
    held: HashMap<Holder, VecDeque<Shard>>,
    held_count: usize,
    restored: Option<Position>,
    pub strikes: Strikes,
}

/// How often each range has failed in a row, and why it last did. It holds across epochs and restarts.
pub type Strikes = BTreeMap<(u64, u64), (u32, String)>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Deal {
    Shard(Shard),
    /// There is none, unless another holder gives one up.
    NoneFree,
    /// There is none until the data set grows.
    NoneYet,
    End,
}

impl Queue {
    pub fn new(plan: Plan, strikes: Strikes) -> Self {
        let position = Position::at_the_start(&plan);
        Self { plan, opened: plan, position, held: HashMap::new(), held_count: 0, restored: None, strikes }
    }

    /// Takes the plan of one more holder.
    pub fn admit(&mut self, plan: Plan) -> Result<(), Error> {
        let size = if plan.growing { self.opened.size } else { plan.size };
        Error::unless(Plan { size, ..plan } == self.opened, || {
            format!("workers disagree: give all the same arguments, or each queue a name. {plan:?}, {:?}", self.opened)
        })?;
        self.plan.size = self.plan.size.max(plan.size);
        Ok(())
    }

    pub fn take(&mut self, holder: Holder) -> Result<Deal, Error> {
        let own = self.held.get(&holder).map_or(0, VecDeque::len);
        Error::unless(own < MOST_HELD.0 && self.held_count < MOST_HELD.1, || {
            format!("a worker holds at most {} shards, and a job {}: finish some first", MOST_HELD.0, MOST_HELD.1)
        })?;
        while let Some(shard) = self.position.unfinished.pop().or_else(|| self.position.pass.deal(&self.plan)) {
            let Some((attempts, why)) = self.strikes.get(&range(shard)).filter(|it| it.0 >= self.plan.attempts) else {
                self.held.entry(holder).or_default().push_back(shard);
                self.held_count += 1;
                return Ok(Deal::Shard(shard));
            };
            let (start, last) = (shard.start, shard.stop.saturating_sub(1));
            if !self.plan.skip_poisoned {
                self.position.unfinished.push(shard);
                return Err(Error::Poisoned { start, last, attempts: *attempts, why: why.clone() });
            }
            tracing::warn!("skipping records {start} to {last}, which have failed {attempts} times: {why}");
            self.position.skipped = self.position.skipped.saturating_add(1);
        }
        Ok(match self.held_count {
            _ if self.plan.growing => Deal::NoneYet,
            0 => Deal::End,
            _ => Deal::NoneFree,
        })
    }

    /// A shard that `holder` no longer has was given out anew by a restore, and counts for nothing.
    pub fn finish(&mut self, holder: Holder, shard: Shard) {
        if self.take_back(holder, shard) {
            self.strikes.remove(&range(shard));
            self.position.finished = self.position.finished.saturating_add(1);
        }
    }

    /// Puts a shard back, and holds a `failure` against it.
    pub fn put_back(&mut self, holder: Holder, shard: Shard, failure: Option<&str>) {
        if !self.take_back(holder, shard) {
            return;
        }
        self.position.unfinished.push(shard);
        let has_room = self.strikes.len() < MOST_STRUCK || self.strikes.contains_key(&range(shard));
        if let Some(why) = failure.filter(|_| has_room) {
            let strike = self.strikes.entry(range(shard)).or_default();
            *strike = (strike.0.saturating_add(1), format!("{why:.1000}"));
        }
    }

    /// Puts back all that `holder` has. Only the oldest can have caused a `failure`: the others were read ahead.
    pub fn dismiss(&mut self, holder: Holder, failure: Option<&str>) {
        for (age, shard) in self.held.get(&holder).cloned().unwrap_or_default().into_iter().enumerate().rev() {
            self.put_back(holder, shard, failure.filter(|_| age == 0));
        }
    }

    /// A size below the present one is old news. With `is_final`, no more records will come.
    pub fn grow(&mut self, size: u64, is_final: bool) -> Result<(), Error> {
        Error::unless(self.plan.growing || size <= self.plan.size, || {
            "the data set cannot grow: give Shards `growing=True`, and say `final=True` only at the end".into()
        })?;
        let plan = Plan { size: size.max(self.plan.size), growing: self.plan.growing && !is_final, ..self.plan };
        plan.check().map(|()| self.plan = plan)
    }

    pub fn is_held_by(&self, holder: Holder) -> bool {
        self.held.contains_key(&holder)
    }

    /// Whether every shard has been finished or skipped, and no more will come.
    pub fn is_over(&self) -> bool {
        let Position { mut pass, ref unfinished, .. } = self.position;
        !self.plan.growing && self.held_count == 0 && unfinished.is_empty() && pass.deal(&self.plan).is_none()
    }

    pub fn finished(&self) -> u64 {
        self.position.finished
    }

    pub fn position(&self) -> Position {
        let mut position = self.position.clone();
        position.size = self.plan.size;
        position.unfinished.extend(self.held.values().flatten());
        position.unfinished.sort_by(|one, other| other.cmp(one));
        position
    }

    /// Goes back to `position`. Every rank of a job may load the same one, and only the first to do so is followed.
    pub fn restore(&mut self, position: Position) -> Result<(), Error> {
        Error::unless(self.opened.growing || position.size <= self.plan.size, || {
            let (was, is) = (position.size, self.plan.size);
            format!("the position is in {was} records, and the data set has {is}: use the same data, or start anew")
        })?;
        Error::unless(position.unfinished.len() <= MOST_HELD.1, || "the position has too many shards".into())?;
        if self.restored.replace(position.clone()).as_ref() != Some(&position) {
            self.plan.size = self.plan.size.max(position.size);
            (self.position, self.held, self.held_count) = (position, HashMap::new(), 0);
        }
        Ok(())
    }

    fn take_back(&mut self, holder: Holder, shard: Shard) -> bool {
        let Some(own) = self.held.get_mut(&holder) else { return false };
        let had_it = own.iter().position(|&it| it == shard).and_then(|place| own.remove(place)).is_some();
        if own.is_empty() {
            self.held.remove(&holder);
        }
        self.held_count -= usize::from(had_it);
        had_it
    }
}

fn range(shard: Shard) -> (u64, u64) {
    (shard.start, shard.stop)
}
