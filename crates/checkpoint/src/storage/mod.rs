//! Checkpoints in a folder or an S3 bucket. `docs/checkpoint-format.md` defines the layout.
//!
//! This file has the few operations that the format needs. Only one of them must be atomic: create-if-absent.

mod backends;
mod backups;
#[cfg(test)]
pub(crate) mod faulty;
mod heartbeat;
mod journal;
mod pin_and_import;
#[cfg(test)]
mod simulation;
mod stored;
#[cfg(test)]
mod tests;
mod writer;

use std::{collections::BTreeMap, ffi::OsString, fmt, io, ops::Range, path::PathBuf, sync::Arc};

use bytes::Bytes;
pub(crate) use heartbeat::{Heartbeat, Phase};
pub use journal::{Entry, Journal};
use object_store::{ListResult, ObjectStore, ObjectStoreExt, PutMode, path::Path};
use serde::{Deserialize, de::DeserializeOwned};
pub use stored::Stored;
pub(crate) use stored::{BLOCK, PartRecord};
pub(crate) use writer::Writer;

use self::backends::{Backend, NO_STORAGE};
use crate::{Error, Snapshot};

/// The version of the journal's entries, of manifests and of heartbeats.
const VERSION: u32 = 1;

/// One job's checkpoint path.
#[derive(Clone, Debug)]
pub struct Storage {
    name: Arc<str>,
    store: Arc<dyn ObjectStore>,
    /// Where it is, if it is a folder.
    folder: Option<PathBuf>,
    /// How many more writes and deletions succeed, for tests in which the writer dies.
    #[cfg(test)]
    changes_left: Arc<std::sync::atomic::AtomicI64>,
}

impl Storage {
    /// [`Self::open`], with this process's variables.
    pub fn from_environment(path: &str) -> Result<Self, Error> {
        let text = |(name, value): (OsString, OsString)| name.into_string().ok().zip(value.into_string().ok());
        Self::open(path, std::env::vars_os().filter_map(text))
    }

    /// A folder, or `s3://bucket/prefix` as the `AWS_*` ones among `variables` describe it. Nothing is touched yet.
    pub fn open(path: &str, variables: impl IntoIterator<Item = (String, String)>) -> Result<Self, Error> {
        #[cfg(test)]
        if path == faulty::PATH {
            return Ok(faulty::current());
        }
        let refused = |why: &dyn fmt::Display| Error::Refused(format!("cannot keep checkpoints in {path}: {why}"));
        if let Some(Snapshot { step, .. }) = path.trim_end_matches('/').rsplit('/').next().and_then(Snapshot::of_folder)
        {
            return Err(refused(&format!("that is one checkpoint. Give the folder above it, and the step {step}")));
        }
        let Backend { store, folder } = backends::open(path, variables).map_err(|why| refused(&why))?;
        Ok(Self {
            name: path.into(),
            store,
            folder,
            #[cfg(test)]
            changes_left: Arc::new(i64::MAX.into()),
        })
    }

    /// False for the `memory://` path of a job with no storage.
    pub(crate) fn is_durable(&self) -> bool {
        self.name.split_once("://").is_none_or(|(scheme, _)| scheme != NO_STORAGE)
    }

    /// The file's bytes, or those in `range`. `None` if there is no such file.
    async fn get(&self, file: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>, Error> {
        let result = match range {
            Some(range) => self.store().await.get_range(&file.into(), range).await,
            None => async { self.store().await.get(&file.into()).await?.bytes().await }.await,
        };
        match result {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            result => result.map(Some).map_err(self.failed("read", file)),
        }
    }

    /// A JSON file with a `version`.
    async fn get_json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Some(text) = self.get(file, None).await? else { return Ok(None) };
        let unreadable = |cause| Error::damaged(file, format!("cannot be parsed: {cause}"));
        match serde_json::from_slice::<Versioned>(&text).map_err(unreadable)?.version {
            ..=VERSION => serde_json::from_slice(&text).map_err(unreadable),
            version => Err(Error::TooNew(format!("{self}/{file}"), version)),
        }
    }

    /// Writes a small file at once. With [`PutMode::Create`], it returns false if the file exists.
    async fn put_json(&self, file: &str, content: &impl serde::Serialize, mode: PutMode) -> Result<bool, Error> {
        self.before_a_change()?;
        let text = serde_json::to_vec(content).map_err(self.failed("write", file))?;
        match self.store().await.put_opts(&file.into(), text.into(), mode.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            result => result.map(|_| true).map_err(self.failed("write", file)),
        }
    }

    /// The files in `folder`, with their sizes.
    async fn files(&self, folder: &str) -> Result<BTreeMap<String, u64>, Error> {
        let files = self.list(folder).await?.objects.into_iter();
        Ok(files.filter_map(|file| Some((file.location.filename()?.to_owned(), file.size))).collect())
    }

    /// The folders of snapshots, committed or not, the oldest first.
    async fn folders(&self) -> Result<Vec<(String, Snapshot)>, Error> {
        let listed = self.list("").await?.common_prefixes;
        let names = listed.iter().filter_map(Path::filename);
        let mut folders: Vec<_> = names.filter_map(|name| Some((name.into(), Snapshot::of_folder(name)?))).collect();
        folders.sort_by_key(|(_, snapshot)| snapshot.stamp);
        Ok(folders)
    }

    async fn list(&self, folder: &str) -> Result<ListResult, Error> {
        self.store().await.list_with_delimiter(Some(&folder.into())).await.map_err(self.failed("list", folder))
    }

    pub(crate) async fn remove(&self, file: &str) -> Result<(), Error> {
        self.before_a_change()?;
        match self.store().await.delete(&file.into()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            result => result.map_err(self.failed("delete", file)),
        }
    }

    /// Deletes our own files in the folder `name`, and the folder if it has no others.
    async fn remove_checkpoint(&self, name: &str) -> Result<(), Error> {
        for file in self.files(name).await?.keys().filter(|file| stored::is_ours(file)) {
            self.remove(&format!("{name}/{file}")).await?;
        }
        let Some(folder) = self.folder.as_ref().map(|folder| folder.join(name)) else { return Ok(()) };
        self.before_a_change()?;
        match tokio::task::spawn_blocking(move || remove_with_staged_files(&folder)).await {
            Ok(Err(cause)) if !matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::DirectoryNotEmpty) => {
                Err(self.failed("delete", name)(cause))
            }
            _ => Ok(()),
        }
    }

    /// In tests this yields, so that the simulation can run other writers before each operation.
    async fn store(&self) -> &Arc<dyn ObjectStore> {
        #[cfg(test)]
        tokio::task::yield_now().await;
        &self.store
    }

    fn failed<E: fmt::Display>(&self, verb: &str, file: &str) -> impl Fn(E) -> Error {
        move |cause| Error::storage(format!("{verb} {self}/{file}"), cause)
    }

    fn before_a_change(&self) -> Result<(), Error> {
        #[cfg(test)]
        if self.changes_left.fetch_sub(1, std::sync::atomic::Ordering::SeqCst) <= 0 {
            return Err(Error::storage("go on", "the writer is dead"));
        }
        Ok(())
    }
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// Also deletes the temporary files of a writer that died, such as `manifest.json#1`, which the store does not list.
fn remove_with_staged_files(folder: &std::path::Path) -> io::Result<()> {
    for file in std::fs::read_dir(folder)? {
        let file = file?;
        if file.file_name().to_string_lossy().split_once('#').is_some_and(|(name, _)| stored::is_ours(name)) {
            std::fs::remove_file(file.path())?;
        }
    }
    std::fs::remove_dir(folder)
}
