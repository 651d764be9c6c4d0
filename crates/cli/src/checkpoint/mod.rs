//! `flexor checkpoint`: lists, verifies, pins, imports and exports stored checkpoints.

mod arguments;
mod locate;

use std::{
    io,
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
};

use anyhow::{Result, anyhow, bail};
use flexor_checkpoint::{Entry, Error, Journal, Storage, Stored};

use self::arguments::CheckpointPath;
pub use self::{arguments::Command, locate::locate};
use crate::{output::show, progress};

pub async fn execute(command: Command) -> Result<()> {
    match command {
        Command::List { path, json } => list(&path, json).await,
        Command::Verify { path, step } => verify(&path, step).await,
        Command::Export { path, out, step, key, shard_mib } => export(&path, &out, step, &key, shard_mib).await,
        Command::Pin { path, step } => set_pinned(&path, step, true).await,
        Command::Unpin { path, step } => set_pinned(&path, Some(step), false).await,
        Command::Import { path, folder } => import(&path, &folder).await,
        Command::Keep { socket, peer } => {
            let owner = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
            owner.set_nonblocking(true)?;
            flexor_agent::run_standalone_keeper(owner.try_into()?, &socket, &peer).await?;
            Ok(())
        }
    }
}

async fn list(path: &CheckpointPath, as_json: bool) -> Result<()> {
    let (_, journal) = open(path).await?;
    if as_json {
        show(&format!("{:#}\n", serde_json::json!(journal.checkpoints)));
        return Ok(());
    }
    show(&format!("{:>10}  {:>5}  {:>10}  {:<20}  FOLDER\n", "STEP", "RANKS", "MiB", "WRITTEN"));
    for Entry { folder, snapshot, bytes, time, pinned, .. } in &journal.checkpoints {
        let size = *bytes as f64 / f64::from(1 << 20);
        let time = time.strftime("%Y-%m-%dT%H:%M:%SZ");
        let note = if *pinned { "  pinned" } else { "" };
        show(&format!("{:>10}  {:>5}  {size:>10.1}  {time}  {folder}{note}\n", snapshot.step, snapshot.parts));
    }
    Ok(())
}

async fn verify(path: &CheckpointPath, step: Option<u64>) -> Result<()> {
    let (ref storage, journal) = open(path).await?;
    let chosen = choose(storage, &journal, step)?;
    let mut is_damaged = journal.damage.is_some();
    for entry in journal.checkpoints.iter().filter(|entry| step.is_none() || *entry == chosen) {
        let bar = progress::of_bytes(format!("step {}", entry.snapshot.step), entry.bytes);
        // The block owns the bar, so that the bar is gone before the verdict is printed.
        let verdict = async move { Stored::open(storage, &entry.folder).await?.verify(|read| bar.inc(read)).await };
        match verdict.await {
            Ok(()) => println!("step {}: sound", entry.snapshot.step),
            Err(damage @ Error::Damaged { .. }) => {
                println!("step {}: {damage}", entry.snapshot.step);
                is_damaged = true;
            }
            Err(error) => return Err(error.into()),
        }
    }
    if is_damaged {
        bail!("{storage} is damaged. A job falls back to the latest checkpoint that is sound");
    }
    Ok(())
}

async fn export(path: &CheckpointPath, out: &Path, step: Option<u64>, key: &str, shard_mib: u32) -> Result<()> {
    let (storage, journal) = open(path).await?;
    let entry = choose(&storage, &journal, step)?;
    let step = entry.snapshot.step;
    let stored = Stored::open(&storage, &entry.folder).await?;
    let bar = progress::of_bytes(format!("step {step}"), entry.bytes);
    let report = move |written, total| {
        bar.set_length(total);
        bar.inc(written);
    };
    let exported = flexor_checkpoint::export(&stored, key, out, u64::from(shard_mib) << 20, report).await?;
    println!("wrote {} tensors of step {step} to {}: {}", exported.tensors, out.display(), exported.files.join(", "));
    Ok(())
}

async fn set_pinned(path: &CheckpointPath, step: Option<u64>, pinned: bool) -> Result<()> {
    let (storage, journal) = open(path).await?;
    let entry = choose(&storage, &journal, step)?;
    storage.pin(&entry.folder, pinned).await?;
    let effect = if pinned { "is pinned" } else { "will be deleted when it is no longer among the last" };
    println!("step {} in {storage} {effect}", entry.snapshot.step);
    Ok(())
}

async fn import(CheckpointPath { path }: &CheckpointPath, folder: &str) -> Result<()> {
    let storage = Storage::from_environment(&locate(path).await?)?;
    let source = Stored::at(folder).await?;
    let Entry { snapshot, bytes, .. } = source.entry();
    let step = snapshot.step;
    let bar = progress::of_bytes(format!("step {step}"), bytes);
    storage.import(&source, move |copied| bar.inc(copied)).await?;
    println!("step {step} is in {storage}, pinned. To go on from it, set checkpoint.resumeFrom to {step}");
    Ok(())
}

async fn open(CheckpointPath { path }: &CheckpointPath) -> Result<(Storage, Journal)> {
    if !path.contains("://") && !Path::new(path).is_dir() {
        bail!("{path} is not a folder: give the job's checkpoint path");
    }
    let storage = Storage::from_environment(&locate(path).await?)?;
    let journal = Journal::read_with_imports(&storage).await?;
    if let Some(damage) = &journal.damage {
        tracing::warn!("{damage}, so this goes by the checkpoints' folders");
    }
    Ok((storage, journal))
}

fn choose<'a>(storage: &Storage, journal: &'a Journal, step: Option<u64>) -> Result<&'a Entry> {
    let steps = Vec::from_iter(journal.checkpoints.iter().map(|entry| entry.snapshot.step.to_string()));
    journal.find(step).ok_or_else(|| match step {
        Some(step) if !steps.is_empty() => anyhow!("{storage} has no step {step}: choose among {}", steps.join(", ")),
        _ => anyhow!("{storage} has no checkpoints: check the path, and that the job has persisted one"),
    })
}
