//! Mirrors: temporary copies of the parts that a pod loads from peers or storage, so that all its workers share one
//! fetch.
//!
//! A mirror takes memory only for the blocks that are asked for, and is freed when the load is over.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
    sync::{Arc, Mutex},
};

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::{
    lock,
    memory::{Claim, Memory},
    pages::Pages,
};
use crate::{Error, Stamp, storage::BLOCK};

/// The most that one request fetches. It is a multiple of a huge page.
pub const FETCH_BYTES: u64 = 4 * BLOCK;

#[derive(Debug, Default)]
pub struct Mirrors(Mutex<HashMap<Key, Arc<Mirror>>>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub path: String,
    /// `None` for a prefetch, since the snapshot that will be loaded has not been taken yet.
    pub stamp: Option<Stamp>,
    pub rank: u32,
}

#[derive(Debug)]
pub struct Mirror {
    pub id: u64,
    pub pages: Pages,
    /// The state of each block of [`FETCH_BYTES`]. Whoever holds the lock of a block that is not filled may write to
    /// its bytes.
    blocks: Vec<tokio::sync::Mutex<Block>>,
    /// The blocks that count against the budget. This field comes after `pages`, so that the memory is freed before the
    /// claim is dropped.
    claimed: Mutex<(BTreeSet<u64>, Claim)>,
}

#[derive(Clone, Debug, Default)]
enum Block {
    #[default]
    Empty,
    /// It was prefetched, and holds the bytes of an earlier snapshot.
    Stale(Fingerprint),
    Filled,
}

/// Tells whether a block has changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// A checksum of the first bytes. It shows most changes, so that SHA-256 need not be computed for those blocks.
    head: u32,
    sha256: String,
}

impl Mirrors {
    /// The mirror of a part of `size` bytes. It reuses what has been prefetched for the same rank.
    pub fn open(&self, memory: &Arc<Memory>, key: Key, size: u64) -> Option<Arc<Mirror>> {
        let mut mirrors = lock(&self.0);
        let fits = |mirror: &Arc<Mirror>| size <= mirror.pages.len() as u64;
        let known = mirrors.get(&key).cloned().or_else(|| mirrors.remove(&Key { stamp: None, ..key.clone() }));
        let mirror = known.filter(fits).or_else(|| Mirror::new(memory, size).map(Arc::new))?;
        mirrors.insert(key, mirror.clone());
        Some(mirror)
    }

    /// Whether `open` would reuse an existing mirror.
    pub fn has(&self, key: &Key) -> bool {
        let mirrors = lock(&self.0);
        mirrors.contains_key(key) || mirrors.contains_key(&Key { stamp: None, ..key.clone() })
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// Frees the mirrors that no worker is reading and no task is filling. It blocks while the kernel frees the pages.
    pub fn release(&self) {
        let unused = Vec::from_iter(lock(&self.0).extract_if(|_, mirror| Arc::strong_count(mirror) == 1));
        drop(unused);
    }
}

impl Mirror {
    fn new(memory: &Arc<Memory>, size: u64) -> Option<Self> {
        let capacity = Memory::capacity_for(size);
        let pages = Pages::new(capacity as usize).ok()?;
        let blocks = (0..capacity.div_ceil(FETCH_BYTES)).map(|_| Default::default()).collect();
        Some(Self { id: memory.new_id(), pages, blocks, claimed: Mutex::new((BTreeSet::new(), memory.claim())) })
    }

    /// Counts `blocks` against the budget, unless that would leave less than `to_spare` of it.
    pub fn claim(&self, blocks: &BTreeSet<u64>, to_spare: u64) -> bool {
        let (claimed, claim) = &mut *lock(&self.claimed);
        let bytes = blocks.difference(claimed).map(|&index| self.extent(index).len() as u64).sum();
        let has_room = bytes == 0 || claim.grow(bytes, to_spare);
        if has_room {
            claimed.extend(blocks);
        }
        has_room
    }

    /// Calls `fetch` to fill `span`, unless it is filled already. `span` is a claimed block, or the beginning of one.
    ///
    /// If the block was prefetched, `fetch` also gets the fingerprint of its present bytes.
    pub async fn fill(
        &self,
        span: Range<u64>,
        fetch: impl AsyncFnOnce(&mut [u8], Option<Fingerprint>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let index = span.start / FETCH_BYTES;
        let mut block = self.blocks[index as usize].lock().await;
        let known = match &*block {
            Block::Filled => return Ok(()),
            Block::Stale(fingerprint) => Some(fingerprint.clone()),
            Block::Empty => self.pages.populate(self.extent(index)).map(|()| None).map_err(Error::keeper)?,
        };
        *block = Block::Empty; // A failed fetch may leave both old and new bytes.
        // SAFETY: the lock is held, and workers read only blocks that are filled.
        fetch(unsafe { self.pages.bytes_mut(span.start as usize..span.end as usize) }, known).await?;
        *block = Block::Filled;
        Ok(())
    }

    /// Calls `fetch` to prefetch an earlier snapshot's bytes into `span`, if that block is empty.
    pub async fn fill_ahead(
        &self,
        span: Range<u64>,
        fetch: impl AsyncFnOnce(&mut [u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let index = span.start / FETCH_BYTES;
        let mut block = self.blocks[index as usize].lock().await;
        if let Block::Empty = *block {
            self.pages.populate(self.extent(index)).map_err(Error::keeper)?;
            // SAFETY: the lock is held, and workers read only blocks that are filled.
            let bytes = unsafe { self.pages.bytes_mut(span.start as usize..span.end as usize) };
            fetch(bytes).await?;
            *block = Block::Stale(Fingerprint::of(bytes));
        }
        Ok(())
    }

    fn extent(&self, index: u64) -> Range<usize> {
        let Range { start, end } = span(index, self.pages.len() as u64);
        start as usize..end as usize
    }
}

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        Self { head: head(bytes), sha256: hex::encode(digest(&SHA256, bytes)) }
    }

    pub fn matches(&self, bytes: &[u8]) -> bool {
        self.head == head(bytes) && *self == Self::of(bytes)
    }
}

/// The bytes of one block of a part of `size` bytes.
pub fn span(index: u64, size: u64) -> Range<u64> {
    index * FETCH_BYTES..size.min((index + 1) * FETCH_BYTES)
}

/// All the blocks of a part of `size` bytes.
pub fn spans(size: u64) -> impl Iterator<Item = Range<u64>> {
    (0..size.div_ceil(FETCH_BYTES)).map(move |index| span(index, size))
}

fn head(bytes: &[u8]) -> u32 {
    crc32fast::hash(&bytes[..bytes.len().min(64 << 10)])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(stamp: Option<u64>) -> Key {
        Key { path: "path".into(), stamp: stamp.map(Stamp), rank: 0 }
    }

    #[test]
    fn a_fingerprint_shows_a_change_in_any_byte() {
        let mut bytes = vec![7; 1 << 17];
        let fingerprint = Fingerprint::of(&bytes);
        assert!(fingerprint.matches(&bytes) && !fingerprint.matches(&bytes[1..]));
        bytes[(1 << 17) - 1] = 8;
        assert!(!fingerprint.matches(&bytes));
    }

    #[test]
    fn mirrors_stay_within_the_budget_and_give_it_back() {
        let memory = Arc::<Memory>::default();
        let mirrors = Mirrors::default();
        memory.begin_round(Some(3 * FETCH_BYTES));
        let first = mirrors.open(&memory, key(Some(1)), 9 * FETCH_BYTES).unwrap();
        let second = mirrors.open(&memory, key(Some(2)), 9 * FETCH_BYTES).unwrap();
        assert!(first.claim(&[0, 5].into(), FETCH_BYTES) && first.claim(&[5].into(), 9 * FETCH_BYTES));

        mirrors.release();
        assert!(!second.claim(&[0, 1].into(), 0), "one that is in use stays");
        drop(first);
        mirrors.release();
        assert!(second.claim(&[0, 1].into(), 0));
    }

    #[tokio::test]
    async fn a_block_that_a_failed_fetch_has_written_to_is_not_taken_for_the_one_fetched_ahead() {
        let memory = Arc::<Memory>::default();
        let mirrors = Mirrors::default();
        let ahead = mirrors.open(&memory, key(None), 8).unwrap();
        ahead.fill_ahead(0..8, async |_| Ok(())).await.unwrap();

        let mirror = mirrors.open(&memory, key(Some(1)), 8).unwrap();
        let mut offers = Vec::new();
        for result in [Err(Error::keeper("cut")), Ok(()), Ok(())] {
            let fetch = async |_: &mut [u8], known| {
                offers.push(known);
                result
            };
            _ = mirror.fill(0..8, fetch).await;
        }
        assert_eq!(offers, [Some(Fingerprint::of(&[0; 8])), None]);
    }
}
