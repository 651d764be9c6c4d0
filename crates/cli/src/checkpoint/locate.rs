//! Finds the checkpoints that a user means by a path. `python/flexor` chooses the names of the folders here.

use std::{fs, path::Path};

use anyhow::Result;
use flexor_checkpoint::{Journal, Storage};

/// Where a Trainer with no checkpoint path saves, below its `output_dir`.
const TRAINER_FOLDER: &str = "_flexor";
/// A script's second run saves in `run-2` below the first one's path, and so on.
const LATER_RUN_PREFIX: &str = "run-";

/// `path` itself, or the Trainer's folder in it if `path` is an `output_dir` with no checkpoints of its own.
pub async fn locate(path: &str) -> Result<String> {
    let trainers = format!("{}/{TRAINER_FOLDER}", path.trim_end_matches('/'));
    let is_output_dir = match path.contains("://") {
        true => !has_checkpoints(path).await? && has_checkpoints(&trainers).await?,
        false => Path::new(&trainers).is_dir() && !has_checkpoints(path).await?,
    };
    if is_output_dir {
        tracing::info!("using the Trainer's checkpoints in {trainers}");
    }
    let path = if is_output_dir { trainers } else { path.into() };
    let later_runs = later_runs(&path);
    if !later_runs.is_empty() {
        tracing::info!("this is the script's first run. For a later one, give its path: {}", later_runs.join(", "));
    }
    Ok(path)
}

async fn has_checkpoints(path: &str) -> Result<bool> {
    let journal = Journal::read_with_imports(&Storage::from_environment(path)?).await?;
    Ok(!journal.checkpoints.is_empty())
}

/// Their paths, in the order of the runs. Only a local folder is searched.
fn later_runs(path: &str) -> Vec<String> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(LATER_RUN_PREFIX)?.parse::<u32>().ok();
    let mut numbers = Vec::from_iter(entries.filter_map(number).filter(|&number| number > 1));
    numbers.sort_unstable();
    numbers.iter().map(|number| format!("{}/{LATER_RUN_PREFIX}{number}", path.trim_end_matches('/'))).collect()
}
