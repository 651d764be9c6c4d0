//! Storage in memory that a test can slow down, freeze or make read-only.

use std::{
    cell::RefCell,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use object_store::{
    memory::InMemory,
    throttle::{ThrottleConfig, ThrottledStore},
};

use super::Storage;

/// Opens the [`Faulty`] that this thread made last.
pub const PATH: &str = "faulty://path";

thread_local! {
    static CURRENT: RefCell<Option<Storage>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Sound,
    /// Each operation takes this long.
    Slow(Duration),
    /// Each operation that begins now waits this long.
    Frozen(Duration),
    ReadOnly,
}

pub struct Faulty {
    throttle: Arc<ThrottledStore<InMemory>>,
    storage: Storage,
    /// The same files, with no faults.
    pub direct: Storage,
    files: InMemory,
    abandoned: Vec<Self>,
}

impl Faulty {
    pub fn new() -> Self {
        Self::over(InMemory::new())
    }

    /// Sets `health` for those who have already opened the storage. Whoever opens it from now on gets the same files,
    /// with no fault.
    pub fn abandon(&mut self, health: Health) {
        self.set(health);
        let old = std::mem::replace(self, Self::over(self.files.clone()));
        self.abandoned.push(old);
    }

    pub fn repair_abandoned(&mut self) {
        for mut old in self.abandoned.drain(..) {
            old.set(Health::Sound);
            old.repair_abandoned();
        }
    }

    fn over(files: InMemory) -> Self {
        let throttle = Arc::new(ThrottledStore::new(files.clone(), ThrottleConfig::default()));
        let over = |store| Storage { name: PATH.into(), store, folder: None, changes_left: Arc::new(i64::MAX.into()) };
        let storage = over(throttle.clone());
        CURRENT.set(Some(storage.clone()));
        Self { throttle, storage, direct: over(Arc::new(files.clone())), files, abandoned: Vec::new() }
    }

    pub fn set(&self, health: Health) {
        let wait = match health {
            Health::Slow(wait) | Health::Frozen(wait) => wait,
            Health::Sound | Health::ReadOnly => Duration::ZERO,
        };
        self.throttle.config_mut(|config| {
            config.wait_get_per_call = wait;
            config.wait_put_per_call = wait;
            config.wait_delete_per_call = wait;
            config.wait_list_with_delimiter_per_call = wait;
        });
        self.storage.changes_left.store(if health == Health::ReadOnly { 0 } else { i64::MAX }, Ordering::SeqCst);
    }
}

pub(super) fn current() -> Storage {
    CURRENT.with_borrow(|storage| storage.clone().expect("this thread has made one"))
}
