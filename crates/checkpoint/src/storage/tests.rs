use std::{fs, sync::atomic::Ordering};

use futures::stream;
use tempfile::TempDir;

use super::*;
use crate::Stamp;

const KEEP: usize = 2;

fn open(folder: &TempDir) -> Storage {
    Storage::open(folder.path().to_str().unwrap(), []).unwrap()
}

/// Random bytes of a random length, seeded by the stamp and the rank.
fn content(stamp: Stamp, rank: u32) -> Bytes {
    let mut random = fastrand::Rng::with_seed(stamp.0 * 8 + u64::from(rank));
    let mut bytes = vec![0; random.usize(1..5 * BLOCK as usize / 2)];
    random.fill(&mut bytes);
    bytes.into()
}

fn snapshot(stamp: Stamp) -> Snapshot {
    Snapshot { stamp, step: stamp.0, parts: 2, ..Snapshot::default() }
}

fn writer(storage: &Storage, epoch: u64) -> Writer<'_> {
    Writer { storage, run: "run", epoch: Stamp(epoch) }
}

async fn write(storage: &Storage, epoch: Stamp, stamp: Stamp) -> Result<Entry, Error> {
    let snapshot = snapshot(stamp);
    let folder = snapshot.folder(epoch);
    let mut files = Vec::new();
    for rank in 0..snapshot.parts {
        let bytes = content(stamp, rank);
        let blocks = stream::iter(bytes.chunks(BLOCK as usize).map(|block| Ok(bytes.slice_ref(block))));
        files.push(storage.write_part(&folder, rank, bytes.len() as u64, blocks).await?);
    }
    storage.write_manifest(&folder, snapshot, files).await
}

async fn persist(storage: &Storage, epoch: u64, stamp: u64) -> Result<(), Error> {
    writer(storage, epoch).commit(&snapshot(Stamp(stamp)), KEEP, write(storage, Stamp(epoch), Stamp(stamp))).await
}

/// The stamps of the committed checkpoints, each of which must hold what was written.
async fn sound_checkpoints(storage: &Storage) -> Vec<u64> {
    let mut stamps = Vec::new();
    for Entry { folder, snapshot, .. } in Journal::read(storage).await.unwrap().checkpoints {
        let stored = Stored::open(storage, &folder).await.unwrap();
        for rank in 0..snapshot.parts {
            assert!(stored.read(rank, 0..stored.size(rank)).await.unwrap() == content(snapshot.stamp, rank));
        }
        stamps.push(snapshot.stamp.0);
    }
    stamps
}

#[tokio::test]
async fn a_writer_that_dies_at_any_stage_leaves_the_old_checkpoints_or_the_new_and_the_next_clears_up() {
    for seed in [1000, 2000] {
        let mut outcomes = Vec::new();
        for changes in 0.. {
            let folder = TempDir::new().unwrap();
            for stamp in [1, 2] {
                persist(&open(&folder), seed, seed + stamp).await.unwrap();
            }
            let dying = open(&folder);
            dying.changes_left.store(changes, Ordering::SeqCst);
            _ = persist(&dying, seed + 10, seed + 11).await;

            let successor = open(&folder);
            outcomes.push(sound_checkpoints(&successor).await);
            persist(&successor, seed + 20, seed + 21).await.unwrap();
            assert_eq!(sound_checkpoints(&successor).await, [outcomes[changes as usize][1], seed + 21]);
            assert_eq!(fs::read_dir(&folder).unwrap().count(), KEEP + 1, "after {changes} changes");
            if dying.changes_left.load(Ordering::SeqCst) >= 0 {
                break;
            }
        }
        assert!(outcomes.len() > 10, "the claim, each block, the manifest, the commit and each deletion is a stage");
        outcomes.dedup();
        assert_eq!(outcomes, [[seed + 1, seed + 2], [seed + 2, seed + 11]]);
    }
}

#[tokio::test]
async fn a_writer_that_is_overtaken_while_it_writes_neither_commits_nor_deletes() {
    // After many commits, the journal file that it would create has been deleted, so its number is free again.
    for commits in [0, 9] {
        let folder = TempDir::new().unwrap();
        let storage = open(&folder);
        persist(&storage, 100, 101).await.unwrap();
        let slow_write = async {
            writer(&storage, 200).claim().await.unwrap();
            for stamp in 201..201 + commits {
                persist(&storage, 200, stamp).await.unwrap();
            }
            write(&storage, Stamp(100), Stamp(999)).await
        };
        let result = writer(&storage, 100).commit(&snapshot(Stamp(999)), 1, slow_write).await;

        assert_eq!(result, Err(Error::Superseded));
        assert_eq!(writer(&storage, 100).sweep(Stamp(9999)).await, Err(Error::Superseded));
        assert_eq!(sound_checkpoints(&storage).await, if commits == 0 { vec![101] } else { vec![208, 209] });
    }
}

#[tokio::test]
async fn a_journal_that_is_lost_or_damaged_is_rebuilt_and_the_users_own_files_are_left_alone() {
    let folder = TempDir::new().unwrap();
    let storage = open(&folder);
    fs::create_dir(folder.path().join("step-5")).unwrap();
    for stamp in [101, 102] {
        persist(&storage, 100, stamp).await.unwrap();
    }

    let last = fs::read_dir(folder.path().join("journal")).unwrap().map(|entry| entry.unwrap().path()).max();
    fs::write(last.unwrap(), "{").unwrap();
    assert!(Journal::read(&storage).await.unwrap().damage.is_some());
    assert_eq!(sound_checkpoints(&storage).await, [101, 102]);

    fs::remove_dir_all(folder.path().join("journal")).unwrap();
    persist(&storage, 200, 201).await.unwrap();
    assert_eq!(sound_checkpoints(&storage).await, [101, 102, 201], "nothing says that we wrote the first two");
    assert!(folder.path().join("step-5").exists());
}

#[tokio::test]
async fn a_file_that_the_user_has_put_into_a_checkpoint_outlives_it() {
    let folder = TempDir::new().unwrap();
    let storage = open(&folder);
    persist(&storage, 100, 101).await.unwrap();
    let first = folder.path().join(snapshot(Stamp(101)).folder(Stamp(100)));
    fs::write(first.join("scores.json"), "{}").unwrap();
    fs::write(first.join("manifest.json#1"), "{").unwrap();
    for stamp in 102..105 {
        persist(&storage, 100, stamp).await.unwrap();
    }
    let left = Vec::from_iter(fs::read_dir(first).unwrap().map(|file| file.unwrap().file_name()));
    assert_eq!(left, ["scores.json"]);
    assert_eq!(sound_checkpoints(&storage).await, [103, 104]);
}

#[tokio::test]
async fn a_checkpoint_under_another_name_is_refused_with_its_own() {
    let storage = Storage::open("memory://path", []).unwrap();
    let foreign = serde_json::json!({"version": 1, "of": "another program"});
    storage.put_json("logs/manifest.json", &foreign, PutMode::Overwrite).await.unwrap();
    storage.refuse_misnamed().await.unwrap();

    let snapshot = Snapshot { stamp: Stamp(1 << 50), step: 8, ..Snapshot::default() };
    storage.write_manifest("step-8", snapshot.clone(), Vec::new()).await.unwrap();
    let refusal = storage.refuse_misnamed().await.unwrap_err().to_string();
    assert!(refusal.contains("path/step-8 holds") && refusal.contains(&snapshot.folder(Stamp(0))), "{refusal}");
}
