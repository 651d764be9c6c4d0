//! Slots: shared memory that the keeper owns and leases to workers and transfers. Slots are reused, because allocating
//! a page takes several times as long as copying into it.

use std::{
    collections::BTreeSet,
    io,
    ops::Deref,
    sync::{Arc, Mutex},
};

use super::{
    lock,
    memory_limits::{self, Usage},
    pages::Pages,
};
use crate::thread_pool;

/// What one thread populates at a time.
const STRIPE: usize = 32 << 20;

/// Who fills a slot. A worker gets the same slot again where possible, since it has already mapped that one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SlotUser {
    Worker(u64),
    Peers,
}

#[derive(Debug, Default)]
pub struct Memory {
    pool: Mutex<Pool>,
    /// Held while a slot is allocated, so that two allocations do not count on the same free memory.
    growing: Mutex<()>,
}

/// The use of a slot's first `len` bytes. Dropping the lease returns the slot to the spares.
#[derive(Debug)]
pub struct Lease {
    slot: Option<Slot>,
    len: usize,
    memory: Arc<Memory>,
}

/// Bytes that count against the budget, though they are in no slot.
#[derive(Debug)]
pub struct Claim {
    bytes: u64,
    memory: Arc<Memory>,
}

#[derive(Debug, Default)]
struct Pool {
    spares: Vec<Slot>,
    /// The slots that exist, spare or not.
    alive: BTreeSet<u64>,
    /// The bytes of all slots and claims.
    held: u64,
    /// The last id that was given out.
    made: u64,
    workers: BTreeSet<SlotUser>,
    cap: Option<u64>,
    /// The peak usage of everything else in the cgroup. It must be remembered, because a step's peak is over by the
    /// time of a save.
    peak: u64,
    /// The cgroup's count of OOM kills when the round began.
    kills: u64,
}

#[derive(Debug)]
struct Slot {
    id: u64,
    user: SlotUser,
    pages: Pages,
}

impl Memory {
    /// Sets the new round's `cap`, and forgets the peak usage, since the new workers may need less or more. The peak is
    /// kept if the last round had an OOM kill.
    pub fn begin_round(&self, cap: Option<u64>) {
        let kills = memory_limits::memory_kills();
        let mut pool = lock(&self.pool);
        pool.cap = cap;
        if std::mem::replace(&mut pool.kills, kills) == kills {
            pool.peak = 0;
        }
    }

    /// The peak usage of everything else in the cgroup, in this round.
    pub fn training_bytes(&self) -> u64 {
        lock(&self.pool).peak
    }

    /// Assumes until the next round that everything else in the cgroup needs at least `bytes`.
    pub fn leave_room_for(&self, bytes: u64) {
        let mut pool = lock(&self.pool);
        pool.peak = pool.peak.max(bytes);
    }

    pub fn add_worker(&self, worker: SlotUser) {
        lock(&self.pool).workers.insert(worker);
    }

    pub fn remove_worker(&self, worker: SlotUser) {
        lock(&self.pool).workers.remove(&worker);
    }

    /// A slot for `bytes`, unless that would leave less than `to_spare` of the budget.
    pub async fn lease(self: &Arc<Self>, user: SlotUser, bytes: u64, to_spare: u64) -> Option<Lease> {
        let memory = self.clone();
        let lease = move |slot| Lease { slot: Some(slot), len: bytes as usize, memory };
        if let Some(slot) = lock(&self.pool).take_spare(user, bytes) {
            return Some(lease(slot));
        }
        let memory = self.clone();
        tokio::task::spawn_blocking(move || memory.grow(user, bytes, to_spare).map(lease)).await.ok()?
    }

    /// A claim of zero bytes, which can grow.
    pub fn claim(self: &Arc<Self>) -> Claim {
        Claim { bytes: 0, memory: self.clone() }
    }

    /// An unused id, for a slot or a mirror.
    pub fn new_id(&self) -> u64 {
        let mut pool = lock(&self.pool);
        pool.made += 1;
        pool.made
    }

    /// A little more than `bytes`, so that a part still fits if its non-tensor values grow.
    pub fn capacity_for(bytes: u64) -> u64 {
        (bytes + (64 << 10)).next_multiple_of(4096)
    }

    pub fn is_used(&self) -> bool {
        lock(&self.pool).held > 0
    }

    /// Whether the slots have outgrown their budget.
    pub fn is_short(&self) -> bool {
        let mut pool = lock(&self.pool);
        pool.held > 0 && pool.room() < 0
    }

    /// Frees the spare slots, and returns whether there were any.
    pub fn release_spares(&self) -> bool {
        lock(&self.pool).release(|_| true)
    }

    pub fn alive(&self) -> Vec<u64> {
        lock(&self.pool).alive.iter().copied().collect()
    }

    /// Allocates a slot. It blocks while the kernel zeroes the pages.
    fn grow(&self, user: SlotUser, bytes: u64, to_spare: u64) -> Option<Slot> {
        let _guard = lock(&self.growing);
        let capacity = Self::capacity_for(bytes);
        let needed = i128::from(capacity + to_spare);
        {
            let mut pool = lock(&self.pool);
            let workers = pool.workers.clone();
            pool.release(|slot| slot.is_free_for(user, &workers));
            if pool.room() < needed && !(to_spare == 0 && pool.release(|_| true) && pool.room() >= needed) {
                return None;
            }
            // Count the slot now. Otherwise the pages that are already populated would be counted as training's.
            pool.held += capacity;
        }
        let id = self.new_id();
        let slot = Slot::new(id, user, capacity);
        let mut pool = lock(&self.pool);
        match &slot {
            Ok(_) => _ = pool.alive.insert(id),
            Err(error) => {
                tracing::warn!("cannot allocate {capacity} bytes: {error}");
                pool.held -= capacity;
            }
        }
        slot.ok()
    }
}

impl Pool {
    fn take_spare(&mut self, user: SlotUser, bytes: u64) -> Option<Slot> {
        let fits = |slot: &Slot| (bytes..=4 * bytes + (1 << 20)).contains(&(slot.pages.len() as u64));
        let usable = self.spares.iter().enumerate().filter(|(_, it)| fits(it) && it.is_free_for(user, &self.workers));
        let (index, _) = usable.min_by_key(|(_, slot)| (slot.user != user, slot.pages.len()))?;
        let mut slot = self.spares.swap_remove(index);
        slot.user = user;
        Some(slot)
    }

    fn release(&mut self, is_unwanted: impl Fn(&Slot) -> bool) -> bool {
        let before = self.held;
        for slot in self.spares.extract_if(.., |slot| is_unwanted(slot)) {
            self.alive.remove(&slot.id);
            self.held -= slot.pages.len() as u64;
        }
        self.held < before
    }

    /// How many more bytes the slots may take. A tenth of a cgroup's limit, and a twentieth of the machine, stay free.
    fn room(&mut self) -> i128 {
        let less = |limit: u64, used: u64| i128::from(limit) - i128::from(used);
        let in_cgroup = memory_limits::cgroup().map(|Usage { limit, used }| {
            self.peak = self.peak.max(used.saturating_sub(self.held));
            less(limit - limit / 10, self.peak + self.held)
        });
        let on_machine = memory_limits::machine().map(|Usage { limit, used }| less(limit - limit / 20, used));
        [in_cgroup, on_machine, self.cap.map(|cap| less(cap, self.held))]
            .into_iter()
            .flatten()
            .min()
            .unwrap_or(i128::MAX)
    }
}

impl Slot {
    fn new(id: u64, user: SlotUser, capacity: u64) -> io::Result<Self> {
        let pages = Pages::new(capacity as usize)?;
        let stripes = Vec::from_iter((0..pages.len()).step_by(STRIPE).map(|at| at..pages.len().min(at + STRIPE)));
        match thread_pool::find_map(&stripes, stripes.len(), |stripe| pages.populate(stripe.clone()).err()) {
            Some(error) => Err(error),
            None => Ok(Self { id, user, pages }),
        }
    }

    fn is_free_for(&self, user: SlotUser, workers: &BTreeSet<SlotUser>) -> bool {
        self.user == user || (self.user != SlotUser::Peers && !workers.contains(&self.user))
    }
}

impl Claim {
    /// Adds `bytes`, unless that would leave less than `to_spare` of the budget.
    pub fn grow(&mut self, bytes: u64, to_spare: u64) -> bool {
        let mut pool = lock(&self.memory.pool);
        let has_room = pool.room() >= i128::from(bytes) + i128::from(to_spare);
        if has_room {
            pool.held += bytes;
            self.bytes += bytes;
        }
        has_room
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.memory.pool).held -= self.bytes;
    }
}

impl Lease {
    pub fn id(&self) -> u64 {
        self.slot().id
    }

    pub fn pages(&self) -> &Pages {
        &self.slot().pages
    }

    fn slot(&self) -> &Slot {
        self.slot.as_ref().expect("it is taken only on drop")
    }
}

impl Deref for Lease {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: a worker or a transfer writes to a slot only before the keeper first reads from the lease.
        unsafe { self.pages().bytes(0..self.len) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.memory.pool).spares.extend(self.slot.take());
    }
}
