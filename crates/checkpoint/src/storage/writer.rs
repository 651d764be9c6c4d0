//! What a round does to its path: it claims it, commits checkpoints, and deletes those that it no longer keeps.

use super::{Entry, Journal, Storage};
use crate::{Error, Snapshot, Stamp};

/// How many of a path's owners the journal remembers.
const MAX_RUNS: usize = 256;
/// How many folders the journal remembers that earlier rounds began and never committed.
const MAX_ABANDONED: usize = 32;

/// Writes to a path on behalf of one round of one run.
#[derive(Clone, Copy, Debug)]
pub struct Writer<'a> {
    pub storage: &'a Storage,
    pub run: &'a str,
    pub epoch: Stamp,
}

impl Writer<'_> {
    /// Shuts out every earlier round, and every run that has had the path.
    pub async fn claim(self) -> Result<(), Error> {
        self.amend(|_| false).await.map(drop)
    }

    /// Adds the folder of `snapshot` to the journal's `begun`. This must come before any write to that folder.
    pub async fn begin(self, snapshot: &Snapshot) -> Result<(), Error> {
        let folder = snapshot.folder(self.epoch);
        let list = |journal: &mut Journal| {
            let is_new = !journal.knows(&folder);
            journal.begun.extend(is_new.then(|| folder.clone()));
            is_new
        };
        self.amend(list).await.map(drop)
    }

    /// Runs `write`, which writes the files of `snapshot`, and commits them. Then it deletes all checkpoints but the
    /// last `keep`.
    pub async fn commit(
        self,
        snapshot: &Snapshot,
        keep: usize,
        write: impl Future<Output = Result<Entry, Error>>,
    ) -> Result<(), Error> {
        // Clean up first, since the leftovers of failed writes may be what fills the disk. A deletion that fails is
        // tried again below.
        _ = self.sweep(snapshot.stamp).await;
        self.begin(snapshot).await?;
        self.add(&write.await?, keep).await?;
        match self.sweep(snapshot.stamp.next()).await {
            Ok(()) | Err(Error::TakenOver(_) | Error::Superseded) => {}
            Err(error) => tracing::warn!("old checkpoints are left over: {error}"),
        }
        Ok(())
    }

    /// An error if `journal` has shut this writer out.
    pub fn check(self, journal: &Journal) -> Result<(), Error> {
        match journal.is_owned_by(self.run) {
            true if journal.epoch > self.epoch => Err(Error::Superseded),
            false if journal.epoch > self.epoch || journal.has_replaced(self.run) => {
                Err(Error::TakenOver(self.storage.to_string()))
            }
            _ => Ok(()),
        }
    }

    /// Adds a checkpoint whose files are all written, unless there is a later one. Drops all but the last `keep`.
    async fn add(self, entry: &Entry, keep: usize) -> Result<(), Error> {
        let add = |journal: &mut Journal| {
            if journal.latest() >= entry.snapshot.stamp {
                return false;
            }
            journal.insert(entry.clone());
            let excess = journal.checkpoints.iter().filter(|it| !it.pinned).count().saturating_sub(keep.max(1));
            let dropped = journal.checkpoints.extract_if(.., |it| !it.pinned).take(excess);
            journal.dropped.extend(dropped.map(|it| it.folder));
            true
        };
        self.amend(add).await.map(drop)
    }

    /// Deletes the dropped checkpoints, and the folders that were begun before `stamp` and never committed.
    pub(super) async fn sweep(self, stamp: Stamp) -> Result<(), Error> {
        // No later round writes to a folder in these lists. So deleting them is safe, however long this writer is
        // paused first.
        let journal = self.amend(|_| false).await?;
        let is_over = |name: &&String| Snapshot::of_folder(name).is_some_and(|snapshot| snapshot.stamp < stamp);
        let over = Vec::from_iter(journal.dropped.iter().chain(journal.begun.iter().filter(is_over)));
        if over.is_empty() {
            return journal.remove_history(self.storage).await;
        }
        for (name, _) in self.storage.folders().await?.iter().filter(|(name, _)| over.contains(&name)) {
            self.storage.remove_checkpoint(name).await?;
        }

        // Forget the deleted folders, so that a new one of the same name counts as a user's copy. But remember those
        // that earlier rounds began, since such a round may wake up and write more.
        let is_own = |name: &str| Snapshot::of_folder(name).is_some_and(|snapshot| snapshot.folder(self.epoch) == name);
        let forget = |journal: &mut Journal| {
            let before = journal.dropped.len() + journal.begun.len();
            journal.dropped.retain(|name| !over.contains(&name));
            journal.begun.retain(|name| !(over.contains(&name) && is_own(name)));
            journal.begun.drain(..journal.begun.len().saturating_sub(MAX_ABANDONED));
            journal.dropped.len() + journal.begun.len() < before
        };
        let journal = self.amend(forget).await?;
        journal.remove_history(self.storage).await
    }

    /// Changes the journal as this run and epoch, and takes the path over first if need be. Nothing is written if the
    /// journal already has this run and epoch, and `change` returns false.
    async fn amend(self, change: impl Fn(&mut Journal) -> bool) -> Result<Journal, Error> {
        let as_owner = |journal: &mut Journal| {
            self.check(journal)?;
            if !journal.is_owned_by(self.run) {
                return Ok(false);
            }
            let is_claim = std::mem::replace(&mut journal.epoch, self.epoch) != self.epoch;
            Ok(change(journal) || is_claim)
        };
        loop {
            let journal = Journal::amend(self.storage, false, as_owner).await?;
            if journal.is_owned_by(self.run) {
                return Ok(journal);
            }
            Journal::amend(self.storage, true, |journal| self.take_over(journal)).await?;
        }
    }

    /// Makes this run the owner. It inherits the checkpoints that are there.
    fn take_over(self, journal: &mut Journal) -> Result<bool, Error> {
        self.check(journal)?;
        if journal.is_owned_by(self.run) {
            return Ok(false);
        }
        journal.epoch = self.epoch;
        journal.runs.push(self.run.into());
        journal.runs.drain(..journal.runs.len().saturating_sub(MAX_RUNS));
        // Another run's checkpoint that is later than this epoch arrived after this run looked for one. It is marked as
        // imported, or it would be mistaken for this run's latest.
        for entry in &mut journal.checkpoints {
            entry.imported = entry.snapshot.stamp > self.epoch && entry.snapshot.run.as_deref() != Some(self.run);
        }
        Ok(true)
    }
}
