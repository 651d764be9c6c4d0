//! The journal, which says what is committed, who may write, and what may be deleted.
//!
//! It is a sequence of numbered files, of which only the last counts. Each is written with create-if-absent, so a claim
//! and a commit that race for one number cannot both succeed. That is what fences off earlier writers.

use jiff::Timestamp;
use object_store::PutMode;
use serde::{Deserialize, Serialize};

use super::{Storage, Stored, VERSION, stored::MANIFEST};
use crate::{Error, Snapshot, Stamp};

pub(super) const FOLDER: &str = "journal";
/// How many files before the last are kept, for readers that have just listed them.
const HISTORY: u64 = 4;

/// What a storage holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Journal {
    version: u32,
    /// No writer with an earlier epoch may commit or delete.
    pub epoch: Stamp,
    /// In the order of their stamps.
    pub checkpoints: Vec<Entry>,
    /// The runs that have owned the path, in that order. Only the last may write.
    #[serde(default)]
    pub(super) runs: Vec<String>,
    /// The folders that writers have begun and not committed, in that order.
    #[serde(default)]
    pub(super) begun: Vec<String>,
    /// The folders of checkpoints that are no longer kept. Only these and the `begun` ones may be deleted.
    #[serde(default)]
    pub(super) dropped: Vec<String>,
    /// What was wrong with the journal, if it had to be rebuilt from the checkpoints' folders.
    #[serde(skip)]
    pub damage: Option<Error>,
    #[serde(skip)]
    number: u64,
}

/// One checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Where its files are.
    pub folder: String,
    /// The snapshot that it holds.
    #[serde(flatten)]
    pub snapshot: Snapshot,
    /// The size of its parts.
    pub bytes: u64,
    /// When it was written.
    pub time: Timestamp,
    /// Whether it is never deleted, and does not count against `keep`.
    #[serde(default)]
    pub pinned: bool,
    /// Whether it was copied here after the current owner had taken the path. That run resumes from it only if it is
    /// asked to.
    #[serde(default)]
    pub imported: bool,
}

impl Entry {
    /// False for a folder that was found with no valid manifest. It is listed so that a load reports the damage.
    pub(crate) fn is_readable(&self) -> bool {
        self.snapshot.parts > 0
    }
}

impl Journal {
    /// Reads the journal. One that is missing or damaged is rebuilt, so that its loss makes no job start from zero.
    pub async fn read(storage: &Storage) -> Result<Self, Error> {
        let mut vanished = None;
        loop {
            let Some(number) = last_number(storage).await? else { return Self::rebuild(storage, 0, None).await };
            let found = storage.get_json::<Self>(&file(number)).await;
            match found.and_then(|found| found.map(|journal| journal.checked(number)).transpose()) {
                Ok(Some(journal)) => return Ok(journal),
                Ok(None) if vanished.replace(number) != Some(number) => {}
                Ok(None) => return Self::rebuild(storage, number, None).await,
                Err(damage @ Error::Damaged { .. }) => return Self::rebuild(storage, number, Some(damage)).await,
                Err(error) => return Err(error),
            }
        }
    }

    /// [`Self::read`], with the checkpoints whose folders somebody has copied in.
    pub async fn read_with_imports(storage: &Storage) -> Result<Self, Error> {
        // List the folders first. A writer adds a folder to the journal before it creates it, so in this order a
        // writer's folder is never mistaken for a copy.
        let folders = storage.folders().await?;
        let mut journal = Self::read(storage).await?;
        journal.add_imports(storage, folders).await?;
        Ok(journal)
    }

    /// The latest checkpoint, or the latest of `step`.
    pub fn find(&self, step: Option<u64>) -> Option<&Entry> {
        self.checkpoints.iter().rfind(|entry| step.is_none_or(|step| entry.snapshot.step == step))
    }

    /// The stamp of the latest checkpoint that the path's owner has committed or inherited.
    pub(crate) fn latest(&self) -> Stamp {
        self.checkpoints
            .iter()
            .rfind(|entry| entry.is_readable() && !entry.imported)
            .map(|entry| entry.snapshot.stamp)
            .unwrap_or_default()
    }

    /// The latest stamp that it has.
    pub(crate) fn clock(&self) -> Stamp {
        self.find(None).map_or(self.epoch, |entry| entry.snapshot.stamp.max(self.epoch))
    }

    pub(crate) fn is_owned_by(&self, run: &str) -> bool {
        self.runs.last().is_some_and(|owner| owner == run)
    }

    /// Whether `run` has owned the path, and lost it to another.
    pub(crate) fn has_replaced(&self, run: &str) -> bool {
        !self.is_owned_by(run) && self.runs.iter().any(|it| it == run)
    }

    /// Whether `run` may resume from `entry` without being asked to. A run that is new to the path inherits all
    /// checkpoints.
    pub(crate) fn is_resumable(&self, entry: &Entry, run: &str) -> bool {
        let is_own = entry.snapshot.run.as_deref() == Some(run);
        let came_later = self.has_replaced(run) || (entry.imported && self.is_owned_by(run));
        is_own || !came_later
    }

    /// Applies `change` to the journal and writes the next file, unless `change` returns false. If another writer wins
    /// the race, this reads the journal and calls `change` again.
    pub(super) async fn amend(
        storage: &Storage,
        with_imports: bool,
        change: impl Fn(&mut Self) -> Result<bool, Error>,
    ) -> Result<Self, Error> {
        let mut raced = None;
        loop {
            let mut next = match with_imports {
                true => Self::read_with_imports(storage).await?,
                false => Self::read(storage).await?,
            };
            if !change(&mut next)? {
                return Ok(next);
            }
            next.version = VERSION;
            next.number += 1;
            if raced.replace(next.number) == Some(next.number) {
                return Err(Error::storage(format!("write {storage}/{}", file(next.number)), "it is not listed"));
            }
            // Old files are deleted, so creating one can succeed although later ones exist. It counts only if this file
            // is the last.
            if storage.put_json(&file(next.number), &next, PutMode::Create).await?
                && last_number(storage).await? == Some(next.number)
            {
                return Ok(next);
            }
        }
    }

    /// Deletes the journal's files that are more than [`HISTORY`] before this one.
    pub(super) async fn remove_history(&self, storage: &Storage) -> Result<(), Error> {
        for number in numbers(storage).await?.filter(|number| number + HISTORY < self.number) {
            storage.remove(&file(number)).await?;
        }
        Ok(())
    }

    pub(super) fn lists(&self, folder: &str) -> bool {
        self.checkpoints.iter().any(|entry| entry.folder == folder)
    }

    /// Whether `folder` is in any list: of checkpoints, of begun folders, or of dropped ones.
    pub(super) fn knows(&self, folder: &str) -> bool {
        self.lists(folder) || self.begun.iter().chain(&self.dropped).any(|it| it == folder)
    }

    pub(super) fn insert(&mut self, entry: Entry) {
        self.begun.retain(|folder| *folder != entry.folder);
        self.checkpoints.retain(|it| it.folder != entry.folder);
        let index = self.checkpoints.partition_point(|it| it.snapshot.stamp <= entry.snapshot.stamp);
        self.checkpoints.insert(index, entry);
    }

    fn checked(self, number: u64) -> Result<Self, Error> {
        match self.checkpoints.iter().find(|entry| !entry.snapshot.is_named_by(&entry.folder)) {
            Some(entry) => Err(Error::damaged(file(number), format!("contradicts the name of {}", entry.folder))),
            None => Ok(Self { number, ..self }),
        }
    }

    async fn add_imports(&mut self, storage: &Storage, folders: Vec<(String, Snapshot)>) -> Result<(), Error> {
        for (folder, snapshot) in folders {
            // A folder with no manifest is being copied, has just been deleted, or is left from a write that failed.
            if !self.knows(&folder) && storage.files(&folder).await?.contains_key(MANIFEST) {
                self.insert(Entry { imported: true, ..found_in(storage, folder, snapshot).await? });
            }
        }
        Ok(())
    }

    async fn rebuild(storage: &Storage, number: u64, damage: Option<Error>) -> Result<Self, Error> {
        let mut checkpoints = Vec::new();
        for (folder, snapshot) in storage.folders().await? {
            checkpoints.push(found_in(storage, folder, snapshot).await?);
        }
        Ok(Self { checkpoints, damage, number, ..Self::default() })
    }
}

/// The entry for a folder that no journal lists. It may be the user's own copy, so it is pinned.
async fn found_in(storage: &Storage, folder: String, snapshot: Snapshot) -> Result<Entry, Error> {
    let entry = match Stored::open(storage, &folder).await {
        Ok(stored) => stored.entry(),
        Err(Error::Damaged { .. }) => Entry { folder, snapshot, ..Entry::default() },
        Err(error) => return Err(error),
    };
    Ok(Entry { pinned: true, ..entry })
}

fn file(number: u64) -> String {
    format!("{FOLDER}/{number:012}.json")
}

async fn numbers(storage: &Storage) -> Result<impl Iterator<Item = u64> + use<>, Error> {
    let number = |name: String| name.strip_suffix(".json").filter(|digits| digits.len() == 12)?.parse().ok();
    Ok(storage.files(FOLDER).await?.into_keys().filter_map(number))
}

async fn last_number(storage: &Storage) -> Result<Option<u64>, Error> {
    Ok(numbers(storage).await?.max())
}
