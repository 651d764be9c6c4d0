//! One data set's queue. It has no sockets and no clock.

use std::collections::HashMap;

use crate::{
    Error,
    position::{Plan, Position, Shard},
    strikes::{Strike, Strikes},
};

/// The most shards that may be held at once, by one holder and by all.
const MOST_HELD: (usize, usize) = (1024, 65_536);
/// The most ranges that may be skipped.
const MOST_POISONED: usize = 1000;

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
    held: HashMap<Holder, Vec<Held>>,
    held_count: usize,
    /// The last position that it went back to, and which of its caller's loads that was.
    restored: Option<(Position, u32)>,
    pub strikes: Strikes,
}

#[derive(Clone, Copy, Debug)]
struct Held {
    shard: Shard,
    /// Whether all its records have been used, and only the optimizer's step is awaited.
    is_used: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Deal {
    Shard(Shard),
    /// There is none, unless another holder gives one up.
    NoneFree,
    /// There is none until the data set grows, or the holder is done with those that it has.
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

    /// A holder that `reads_ahead` gets a shard that has failed before on its own, so that the next failure tells.
    pub fn take(&mut self, holder: Holder, reads_ahead: bool) -> Result<Deal, Error> {
        let own = self.held.get(&holder).map_or(&[][..], Vec::as_slice);
        Error::unless(own.len() < MOST_HELD.0 && self.held_count < MOST_HELD.1, || {
            format!("a worker holds at most {} shards, and a job {}: finish some first", MOST_HELD.0, MOST_HELD.1)
        })?;
        if reads_ahead && own.iter().any(|held| self.strikes.of(held.shard).is_some()) {
            return Ok(Deal::NoneYet);
        }
        while let Some(shard) = self.next_shard() {
            match self.strikes.of(shard) {
                Some(strike) if strike.count >= self.plan.attempts => self.skip(shard)?,
                Some(_) if reads_ahead && self.is_held_by(holder) => {
                    self.position.unfinished.push(shard);
                    return Ok(Deal::NoneYet);
                }
                _ => {
                    self.held.entry(holder).or_default().push(Held { shard, is_used: false });
                    self.held_count += 1;
                    return Ok(Deal::Shard(shard));
                }
            }
        }
        Ok(match self.held.values().flatten().any(|held| !held.is_used) {
            _ if self.plan.growing => Deal::NoneYet,
            true => Deal::NoneFree,
            false => Deal::End,
        })
    }

    /// A shard that `holder` no longer has was given out anew by a restore, and counts for nothing.
    pub fn finish(&mut self, holder: Holder, shard: Shard) {
        if self.take_back(holder, shard) {
            self.strikes.clear(shard);
            self.position.finished = self.position.finished.saturating_add(1);
        }
    }

    /// Notes that no failure can come of `shard` any more.
    pub fn mark_used(&mut self, holder: Holder, shard: Shard) {
        for held in self.held.get_mut(&holder).into_iter().flatten().filter(|it| it.shard == shard && !it.is_used) {
            held.is_used = true;
            self.strikes.clear(shard);
        }
    }

    /// Puts a shard back, and holds a `failure` against it.
    pub fn put_back(&mut self, holder: Holder, shard: Shard, failure: Option<&str>) {
        if self.take_back(holder, shard) {
            self.position.unfinished.push(shard);
            failure.into_iter().for_each(|why| self.strikes.record(&[shard], why, self.plan.attempts));
        }
    }

    /// Puts back all that `holder` has, and holds a `failure` against those that it was reading.
    pub fn dismiss(&mut self, holder: Holder, failure: Option<&str>) {
        let own = self.held.remove(&holder).unwrap_or_default();
        self.held_count -= own.len();
        self.position.unfinished.extend(own.iter().rev().map(|held| held.shard));
        let suspects = Vec::from_iter(own.iter().filter(|held| !held.is_used).map(|held| held.shard));
        failure.into_iter().for_each(|why| self.strikes.record(&suspects, why, self.plan.attempts));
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
        position.unfinished.extend(self.held.values().flatten().map(|held| held.shard));
        position.unfinished.sort_by(|one, other| other.cmp(one));
        position
    }

    /// Goes back to `position`. Every rank of a job may make the same `load`, and only the first is followed.
    pub fn restore(&mut self, position: Position, load: u32) -> Result<(), Error> {
        Error::unless(self.opened.growing || position.size <= self.plan.size, || {
            let (was, is) = (position.size, self.plan.size);
            format!("the position is in {was} records, and the data set has {is}: use the same data, or start anew")
        })?;
        Error::unless(position.unfinished.len() <= MOST_HELD.1, || "the position has too many shards".into())?;
        if self.restored.as_ref().is_none_or(|(last, latest)| *last != position || load > *latest) {
            self.restored = Some((position.clone(), load));
            self.plan.size = self.plan.size.max(position.size);
            (self.position, self.held, self.held_count) = (position, HashMap::new(), 0);
        }
        Ok(())
    }

    /// Those that have come back go first, unless they are deferred and there is another.
    fn next_shard(&mut self) -> Option<Shard> {
        let Position { unfinished, pass, .. } = &mut self.position;
        if let Some(place) = unfinished.iter().rposition(|&shard| !self.strikes.defers(shard, self.plan.attempts)) {
            return Some(unfinished.remove(place));
        }
        // One epoch is enough to find another in.
        while let Some(shard) = pass.deal(&self.plan) {
            if !self.strikes.defers(shard, self.plan.attempts) {
                return Some(shard);
            }
            unfinished.insert(0, shard);
            if unfinished.last().is_some_and(|first| shard.epoch > first.epoch) {
                break;
            }
        }
        unfinished.pop()
    }

    fn skip(&mut self, shard: Shard) -> Result<(), Error> {
        let (start, last) = (shard.start, shard.stop.saturating_sub(1));
        let story = |Strike { count, why, .. }: &Strike| {
            format!("records {start} to {last} have failed {count} times, most recently because {why}")
        };
        let story = self.strikes.of(shard).map(story).unwrap_or_default();
        let poisoned = || self.strikes.poisoned(self.plan.attempts);
        let cure = match self.plan.skip_poisoned {
            false => "Mend them, or give Shards `skip_poisoned=True` to train without them".into(),
            true if poisoned().fold(0, u64::saturating_add) >= self.plan.size && !self.plan.growing => {
                "Every other shard is skipped already: mend the data".into()
            }
            true if poisoned().count() > MOST_POISONED => {
                format!("{MOST_POISONED} other shards are skipped already: mend the data")
            }
            true => {
                tracing::warn!("skipping a shard: {story}");
                self.position.skipped = self.position.skipped.saturating_add(1);
                return Ok(());
            }
        };
        self.position.unfinished.push(shard);
        Err(Error::Poisoned(format!("{story}. {cure}")))
    }

    fn take_back(&mut self, holder: Holder, shard: Shard) -> bool {
        let Some(own) = self.held.get_mut(&holder) else { return false };
        let had_it = own.iter().position(|held| held.shard == shard).map(|place| own.remove(place)).is_some();
        if own.is_empty() {
            self.held.remove(&holder);
        }
        self.held_count -= usize::from(had_it);
        had_it
    }
}
