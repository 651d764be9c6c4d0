//! Finds a backup that was copied one folder too deep. A run would not see it, and would start from zero.

use std::time::Duration;

use futures::future::join_all;
use object_store::path::Path;
use tokio::time::timeout;

use super::{
    Storage, journal,
    stored::{MANIFEST, MAX_FOREIGN_FOLDERS},
};
use crate::{Error, Snapshot};

/// A folder that takes longer to list holds something else, such as a data set.
const TIMEOUT: Duration = Duration::from_secs(2);

/// A subfolder with checkpoints in it.
struct NestedBackup<'a> {
    name: &'a str,
    /// The folder of its latest checkpoint.
    latest: String,
    has_journal: bool,
}

impl Storage {
    /// An error if the one subfolder that has checkpoints is clearly a copy that was meant for the path itself.
    ///
    /// Users also keep other runs in subfolders. But a run has a journal, and is not named like the folder above it. So
    /// a subfolder counts as a copy only if it has no journal or has that name.
    pub(crate) async fn refuse_nested_backup(&self) -> Result<(), Error> {
        let listed = self.list("").await?.common_prefixes;
        let names = listed.iter().filter_map(Path::filename).filter(|name| !is_a_later_run(name));
        let looks = names.take(MAX_FOREIGN_FOLDERS).map(|name| timeout(TIMEOUT, self.find_nested_backup(name)));
        let nested_backups = Vec::from_iter(join_all(looks).await.into_iter().flatten().flatten());
        let [NestedBackup { name, latest, has_journal }] = &nested_backups[..] else { return Ok(()) };
        let path = self.name.trim_end_matches('/');
        if *has_journal && path.rsplit('/').next() != Some(name) {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "{path} has no checkpoint, but {path}/{name} looks like a backup that is one folder too deep. To resume \
             from it, run `flexor checkpoint import '{path}' '{path}/{name}/{latest}'`. To start from zero, move it \
             away or use another path"
        )))
    }

    /// `None` if the folder has no checkpoint, or cannot be read, like `lost+found`.
    async fn find_nested_backup<'a>(&self, name: &'a str) -> Option<NestedBackup<'a>> {
        let listed = self.list(name).await.ok()?.common_prefixes;
        let folders = || listed.iter().filter_map(Path::filename);
        let mut checkpoints = Vec::from_iter(folders().filter_map(|it| Some((Snapshot::of_folder(it)?.stamp, it))));
        checkpoints.sort();
        for (_, folder) in checkpoints.into_iter().rev() {
            if self.files(&format!("{name}/{folder}")).await.ok()?.contains_key(MANIFEST) {
                let has_journal = folders().any(|it| it == journal::FOLDER);
                return Some(NestedBackup { name, latest: folder.into(), has_journal });
            }
        }
        None
    }
}

/// A script's second Loop saves to `run-2`, and so on.
fn is_a_later_run(name: &str) -> bool {
    name.strip_prefix("run-").is_some_and(|number| number.parse::<u32>().is_ok())
}
