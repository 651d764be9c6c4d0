//! One checkpoint's files: its parts, and the manifest with their checksums.

use std::{collections::BTreeMap, ops::Range, pin::pin};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use jiff::Timestamp;
use object_store::{PutMode, buffered::BufWriter};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use super::{Entry, Storage, VERSION};
use crate::{
    Error, Snapshot, Stamp,
    part::{self, Header, PREFIX},
    thread_pool::STREAMS,
};

/// Each block of a part has a checksum of its own, so that a rank can check what it reads without reading the rest.
pub const BLOCK: u64 = 1 << 20;
pub(super) const MANIFEST: &str = "manifest.json";
/// S3 takes an object in at most 10,000 uploads.
const MAX_UPLOADS: u64 = 9_000;
/// How many folders with other names are searched for misplaced checkpoints, before a run starts from zero.
pub(super) const MAX_FOREIGN_FOLDERS: usize = 32;

/// A checkpoint that is open for reading.
#[derive(Debug)]
pub struct Stored {
    storage: Storage,
    folder: String,
    manifest: Manifest,
}

/// What a manifest says of one part.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartRecord {
    bytes: u64,
    crc32: Vec<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Manifest {
    version: u32,
    #[serde(flatten)]
    snapshot: Snapshot,
    time: Timestamp,
    files: Vec<PartRecord>,
}

impl Stored {
    /// Reads the manifest in `folder`, and checks that every part is there at its full size.
    pub async fn open(storage: &Storage, folder: &str) -> Result<Self, Error> {
        let file = format!("{folder}/{MANIFEST}");
        let manifest: Manifest = storage.get_json(&file).await?.ok_or_else(|| Error::damaged(&file, "is missing"))?;
        let is_sound = manifest.snapshot.is_named_by(folder)
            && manifest.files.len() == manifest.snapshot.parts as usize
            && manifest.files.iter().all(|part| part.crc32.len() as u64 == part.bytes.div_ceil(BLOCK));
        if !is_sound {
            return Err(Error::damaged(file, "contradicts itself or its folder's name"));
        }
        check_sizes(folder, &manifest.files, &storage.files(folder).await?)?;
        Ok(Self { storage: storage.clone(), folder: folder.into(), manifest })
    }

    /// [`Self::open`], for the path of one checkpoint's folder.
    pub async fn at(path: &str) -> Result<Self, Error> {
        let trimmed = path.trim_end_matches('/');
        let (above, folder) = trimmed.rsplit_once('/').unwrap_or((".", trimmed));
        if Snapshot::of_folder(folder).is_none() {
            return Err(Error::Refused(format!(
                "{path} is not the folder of one checkpoint: give one with its original name, such as \
                 step-00000042-66370f5e4db6b"
            )));
        }
        Self::open(&Storage::from_environment(if above.is_empty() { "/" } else { above })?, folder).await
    }

    /// Reads every byte and checks it, and checks that every tensor is whole.
    pub async fn verify(&self, report: impl Fn(u64)) -> Result<(), Error> {
        for rank in 0..self.parts() {
            let size = self.size(rank);
            for start in (0..size).step_by(16 * BLOCK as usize) {
                report(self.read(rank, start..size.min(start + 16 * BLOCK)).await?.len() as u64);
            }
        }
        match part::first_incomplete(&self.headers().await?) {
            Some(key) => Err(Error::damaged(&self.folder, format!("lacks some of {key}"))),
            None => Ok(()),
        }
    }

    pub(crate) async fn headers(&self) -> Result<Vec<Header>, Error> {
        let mut headers = Vec::new();
        for rank in 0..self.parts() {
            let range = Header::range(&self.read(rank, 0..PREFIX).await?);
            headers.push(Header::parse(&self.file(rank), &self.read(rank, range).await?)?);
        }
        Ok(headers)
    }

    /// Its entry for a journal.
    pub fn entry(&self) -> Entry {
        self.manifest.entry(&self.folder)
    }

    pub(crate) fn parts(&self) -> u32 {
        self.manifest.snapshot.parts
    }

    pub(crate) fn size(&self, rank: u32) -> u64 {
        self.manifest.files.get(rank as usize).map_or(0, |part| part.bytes)
    }

    pub(crate) fn file(&self, rank: u32) -> String {
        format!("{}/{}", self.folder, part_name(rank))
    }

    /// Reads a range of a part, and verifies its checksums.
    pub(crate) async fn read(&self, rank: u32, range: Range<u64>) -> Result<Bytes, Error> {
        let file = self.file(rank);
        let size = self.size(rank);
        if range.is_empty() || range.end > size {
            return Err(Error::damaged(file, format!("has no bytes {range:?}")));
        }
        let blocks = range.start / BLOCK * BLOCK..size.min(range.end.next_multiple_of(BLOCK));
        let bytes = self.storage.get(&file, Some(blocks.clone())).await?;
        let bytes = bytes.filter(|bytes| bytes.len() as u64 == blocks.end - blocks.start);
        let bytes = bytes.ok_or_else(|| Error::damaged(&file, "has gone, or been cut short"))?;

        let checksums = &self.manifest.files[rank as usize].crc32;
        for (index, block) in (blocks.start / BLOCK..).zip(bytes.chunks(BLOCK as usize)) {
            if crc32fast::hash(block) != checksums[index as usize] {
                return Err(Error::damaged(file, format!("fails its checksum in MiB {index}")));
            }
        }
        Ok(bytes.slice((range.start - blocks.start) as usize..(range.end - blocks.start) as usize))
    }
}

impl Storage {
    /// An error if the path, or a folder in it, is a checkpoint under a name that no load looks for.
    pub(crate) async fn refuse_misnamed(&self) -> Result<(), Error> {
        let listed = self.list("").await?.common_prefixes;
        let others = listed.iter().filter_map(|it| it.filename()).filter(|it| Snapshot::of_folder(it).is_none());
        for folder in [""].into_iter().chain(others.take(MAX_FOREIGN_FOLDERS)) {
            let Ok(Some(Manifest { snapshot, .. })) = self.get_json(&format!("{folder}/{MANIFEST}")).await else {
                continue;
            };
            return Err(Error::Refused(format!(
                "{self}/{folder} holds the checkpoint of step {}, which is not found under that name. To resume from \
                 it, put its files in {self}/{}. To start from zero, use another path",
                snapshot.step,
                snapshot.folder(Stamp::default())
            )));
        }
        Ok(())
    }

    /// Writes a part of `bytes` bytes. Each of `blocks` but the last must be a whole [`BLOCK`].
    pub(crate) async fn write_part(
        &self,
        folder: &str,
        rank: u32,
        bytes: u64,
        blocks: impl Stream<Item = Result<Bytes, Error>>,
    ) -> Result<PartRecord, Error> {
        let file = format!("{folder}/{}", part_name(rank));
        let upload_size = (bytes / MAX_UPLOADS).next_multiple_of(BLOCK).max(8 * BLOCK);
        let writer = BufWriter::with_capacity(self.store().await.clone(), file.as_str().into(), upload_size as usize);
        let mut writer = writer.with_max_concurrency(STREAMS);
        let mut blocks = pin!(blocks);
        let mut crc32 = Vec::new();

        let fill = async {
            while let Some(block) = blocks.try_next().await? {
                self.before_a_change()?;
                crc32.push(crc32fast::hash(&block));
                writer.put(block).await.map_err(self.failed("write", &file))?;
            }
            self.before_a_change()
        };
        if let Err(error) = fill.await {
            _ = writer.abort().await;
            return Err(error);
        }
        writer.shutdown().await.map_err(self.failed("write", &file))?;
        Ok(PartRecord { bytes, crc32 })
    }

    /// Writes the manifest for the parts in `folder`. That does not commit the checkpoint: only the journal does.
    pub(crate) async fn write_manifest(
        &self,
        folder: &str,
        snapshot: Snapshot,
        files: Vec<PartRecord>,
    ) -> Result<Entry, Error> {
        check_sizes(folder, &files, &self.files(folder).await?).map_err(|flaw| {
            Error::Refused(format!("{flaw} after it was written: make {self} one folder that all pods share"))
        })?;
        let manifest = Manifest { version: VERSION, snapshot, time: Timestamp::now(), files };
        self.put_json(&format!("{folder}/{MANIFEST}"), &manifest, PutMode::Overwrite).await?;
        Ok(manifest.entry(folder))
    }
}

impl Manifest {
    fn entry(&self, folder: &str) -> Entry {
        let bytes = self.files.iter().map(|part| part.bytes).sum();
        Entry { folder: folder.into(), snapshot: self.snapshot.clone(), bytes, time: self.time, ..Entry::default() }
    }
}

/// Whether a file in a checkpoint's folder is one that we write.
pub(super) fn is_ours(name: &str) -> bool {
    let rank = name.strip_prefix("part-").and_then(|rest| rest.strip_suffix(".safetensors")?.parse().ok());
    name == MANIFEST || rank.is_some_and(|rank| name == part_name(rank))
}

fn part_name(rank: u32) -> String {
    format!("part-{rank:05}.safetensors")
}

fn check_sizes(folder: &str, parts: &[PartRecord], sizes: &BTreeMap<String, u64>) -> Result<(), Error> {
    for (name, part) in (0..).map(part_name).zip(parts) {
        let flaw = match sizes.get(&name) {
            Some(&size) if size == part.bytes => continue,
            Some(size) => format!("has {size} bytes and not {}", part.bytes),
            None => "is missing".into(),
        };
        return Err(Error::damaged(format!("{folder}/{name}"), flaw));
    }
    Ok(())
}
