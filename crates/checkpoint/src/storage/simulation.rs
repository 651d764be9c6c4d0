//! Simulates the rounds of several runs, and a user, on one path. A seed decides whose operation on storage comes next,
//! and who hangs, fails or dies. `FLEXOR_TEST_SEEDS=0..10000` chooses the seeds.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    pin::{Pin, pin},
    sync::atomic::Ordering,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use fastrand::Rng;
use futures::stream;

use super::{Entry, Journal, Storage, Stored, Writer};
use crate::{Error, Snapshot, Stamp, seeds};

const KEEP: usize = 2;
const TURNS: u64 = 1500;
/// The stamps of a round lie between its epoch and the next multiple of this.
const STAMPS: u64 = 100;

/// What the actors have been told has succeeded, and so must stay true.
#[derive(Default)]
struct Promises {
    /// The latest snapshot whose commit has succeeded.
    stored: Stamp,
    /// The folders that were pinned or copied in.
    kept: BTreeSet<String>,
    /// Each run, with the folders that there were when it first took the path.
    inherited_folders: BTreeMap<String, BTreeSet<String>>,
}

struct Actor<'a> {
    work: Pin<Box<dyn Future<Output = ()> + 'a>>,
    storage: Storage,
    hangs_until: u64,
}

#[test]
fn no_run_inherits_from_a_later_one_and_nothing_that_was_stored_or_pinned_is_lost() {
    let mut commits = 0;
    for seed in seeds::chosen_or(0..40) {
        commits += usize::from(simulate(seed) > Stamp::default());
    }
    assert!(commits > 0);
}

fn simulate(seed: u64) -> Stamp {
    let mut random = Rng::with_seed(seed);
    let shared = Storage::open("memory://path", []).unwrap();
    let promises = RefCell::new(Promises::default());
    let mut actors: Vec<Actor> = Vec::new();
    let mut epoch = 0;
    let mut runs = 1;
    for turn in 0..TURNS {
        if actors.is_empty() || random.u8(..60) == 0 {
            let storage = Storage { changes_left: std::sync::Arc::new(i64::MAX.into()), ..shared.clone() };
            let own = storage.clone();
            epoch += STAMPS;
            runs += u64::from(random.u8(..8) == 0);
            let run = format!("run {}", if random.u8(..6) == 0 { random.u64(1..=runs) } else { runs });
            let work: Pin<Box<dyn Future<Output = ()>>> = match random.u8(..6) {
                0 => Box::pin(pin_one(own, random.usize(..), &promises)),
                1 => Box::pin(copy_in(own, Stamp(random.u64(..=2 * epoch / STAMPS) * STAMPS + STAMPS - 1), &promises)),
                _ => Box::pin(round(own, run, Stamp(epoch), &promises)),
            };
            actors.push(Actor { work, storage, hangs_until: 0 });
        }
        let chosen = random.usize(..actors.len());
        let actor = &mut actors[chosen];
        let mut is_over = false;
        match random.u16(..300) {
            0 => is_over = true,
            1..4 => actor.hangs_until = turn + random.u64(..400),
            4..7 => actor.storage.changes_left.store(0, Ordering::SeqCst),
            7..30 => actor.storage.changes_left.store(i64::MAX, Ordering::SeqCst),
            _ if turn < actor.hangs_until => {}
            _ => is_over = actor.work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready(),
        }
        if is_over {
            actors.swap_remove(chosen);
        }
        if is_over || turn % 50 == 0 {
            at_once(check(&shared, &promises, seed));
        }
    }
    drop(actors);
    promises.into_inner().stored
}

async fn round(storage: Storage, run: String, epoch: Stamp, promises: &RefCell<Promises>) {
    let writer = Writer { storage: &storage, run: &run, epoch };
    if writer.claim().await.is_ok() {
        let folders = at_once(storage.folders()).unwrap().into_iter().map(|(name, _)| name);
        promises.borrow_mut().inherited_folders.entry(run.clone()).or_insert_with(|| folders.collect());
    }
    for stamp in (epoch.0 + 1..epoch.0 + 6).map(Stamp) {
        let snapshot = Snapshot { stamp, step: stamp.0, parts: 2, run: Some(run.clone()), ..Snapshot::default() };
        match writer.commit(&snapshot, KEEP, write(&storage, &snapshot, epoch)).await {
            Ok(()) => {
                let mut promises = promises.borrow_mut();
                promises.stored = promises.stored.max(stamp);
            }
            Err(Error::TakenOver(_) | Error::Superseded) => return,
            Err(_) => {}
        }
    }
}

async fn pin_one(storage: Storage, choice: usize, promises: &RefCell<Promises>) {
    let Ok(Journal { checkpoints, .. }) = Journal::read_with_imports(&storage).await else { return };
    let Some(entry) = choice.checked_rem(checkpoints.len()).map(|index| &checkpoints[index]) else { return };
    // Where the journal has yet to be written, a folder that is half copied is listed too.
    if entry.bytes > 0 && storage.pin(&entry.folder, true).await.is_ok() {
        promises.borrow_mut().kept.insert(entry.folder.clone());
    }
}

/// As `cp -r` from a backup, of a run that is older or newer than those here.
async fn copy_in(storage: Storage, stamp: Stamp, promises: &RefCell<Promises>) {
    let snapshot = Snapshot { stamp, step: stamp.0, parts: 2, run: Some("elsewhere".into()), ..Snapshot::default() };
    if let Ok(entry) = write(&storage, &snapshot, Stamp::default()).await {
        promises.borrow_mut().kept.insert(entry.folder);
    }
}

async fn write(storage: &Storage, snapshot: &Snapshot, epoch: Stamp) -> Result<Entry, Error> {
    let folder = snapshot.folder(epoch);
    let mut records = Vec::new();
    for rank in 0..snapshot.parts {
        let bytes = content(snapshot, rank);
        records.push(storage.write_part(&folder, rank, bytes.len() as u64, stream::iter([Ok(bytes)])).await?);
    }
    storage.write_manifest(&folder, snapshot.clone(), records).await
}

fn content(snapshot: &Snapshot, rank: u32) -> Bytes {
    format!("{:?} {} {rank}", snapshot.run, snapshot.step).into()
}

async fn check(storage: &Storage, promises: &RefCell<Promises>, seed: u64) {
    let journal = Journal::read(storage).await.unwrap();
    let with_imports = Journal::read_with_imports(storage).await.unwrap();
    let listed = journal.checkpoints.iter().filter(|entry| entry.bytes > 0).map(|entry| entry.folder.clone());
    let folders = BTreeSet::from_iter(listed.chain(promises.borrow().kept.iter().cloned()));
    for folder in folders {
        let stored = Stored::open(storage, &folder).await.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_eq!(stored.read(1, 0..stored.size(1)).await.unwrap(), content(&stored.entry().snapshot, 1));
    }

    let Promises { stored, inherited_folders, .. } = &*promises.borrow();
    let is_a_runs = |entry: &&Entry| entry.snapshot.run.as_deref().is_some_and(|run| run.starts_with("run"));
    let latest = journal.checkpoints.iter().rfind(is_a_runs).map(|entry| entry.snapshot.stamp);
    assert!(latest.unwrap_or_default() >= *stored, "seed {seed}: {stored:?} was reported as stored");
    assert!(journal.checkpoints.iter().filter(|entry| !entry.pinned).count() <= KEEP, "seed {seed}");
    for (run, folders) in inherited_folders {
        for entry in with_imports.checkpoints.iter().filter(|entry| with_imports.is_resumable(entry, run)) {
            let is_own = entry.snapshot.run.as_ref() == Some(run);
            assert!(is_own || folders.contains(&entry.folder), "seed {seed}: {run} could load {entry:?}");
        }
    }
}

/// Runs `work` to its end, without letting another actor run.
fn at_once<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    loop {
        if let Poll::Ready(result) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return result;
        }
    }
}
