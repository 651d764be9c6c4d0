//! Pins and imports checkpoints. A user may do both while a job runs on the path.

use futures::{StreamExt, stream};

use super::{BLOCK, Entry, Journal, Storage, Stored};
use crate::Error;

impl Storage {
    /// Keeps the checkpoint in `folder` from being deleted. With `pinned` false, `keep` applies to it again.
    pub async fn pin(&self, folder: &str, pinned: bool) -> Result<(), Error> {
        let pin = |journal: &mut Journal| {
            let entry = journal.checkpoints.iter_mut().find(|entry| entry.folder == folder);
            let gone = || Error::Refused(format!("{self}/{folder} has just been deleted: choose a later checkpoint"));
            entry.ok_or_else(gone)?.pinned = pinned;
            Ok(true)
        };
        Journal::amend(self, true, pin).await.map(drop)
    }

    /// Copies `source` here, checking every byte, and lists it as pinned. `report` is called with the size of each
    /// block.
    pub async fn import(&self, source: &Stored, report: impl Fn(u64)) -> Result<Entry, Error> {
        let Entry { folder, snapshot, .. } = source.entry();
        // A copy that is damaged, or was cut short, is written anew.
        if Journal::read_with_imports(self).await?.lists(&folder)
            && async { Stored::open(self, &folder).await?.verify(|_| {}).await }.await.is_ok()
        {
            return Err(Error::Refused(format!("{self} has {folder} already. To keep it there, pin it")));
        }
        let free = |journal: &mut Journal| {
            let was_to_be_deleted = journal.knows(&folder) && !journal.lists(&folder);
            journal.begun.retain(|it| *it != folder);
            journal.dropped.retain(|it| *it != folder);
            Ok(was_to_be_deleted)
        };
        Journal::amend(self, true, free).await?;

        let mut records = Vec::new();
        for rank in 0..source.parts() {
            let size = source.size(rank);
            let read = |at| source.read(rank, at..size.min(at + BLOCK));
            let blocks =
                stream::iter((0..size).step_by(BLOCK as usize)).map(read).buffered(crate::thread_pool::STREAMS);
            let blocks = blocks.inspect(|block| report(block.as_ref().map_or(0, |block| block.len() as u64)));
            records.push(self.write_part(&folder, rank, size, blocks).await?);
        }
        let entry = self.write_manifest(&folder, snapshot, records).await?;
        let list = |journal: &mut Journal| {
            let imported = journal.checkpoints.iter().find(|it| it.folder == folder).is_none_or(|it| it.imported);
            journal.insert(Entry { pinned: true, imported, ..entry.clone() });
            Ok(true)
        };
        Journal::amend(self, true, list).await?;
        Ok(entry)
    }
}
