//! The strategy that this pod knows of: from its file, a checkpoint, its workers or its last round.

use std::{
    env,
    path::PathBuf,
    time::{Duration, Instant},
};

use flexor_api::{
    Problem, Strategy,
    env::{CHECKPOINT_PATH, STRATEGY_FROM},
    manifest,
};
use flexor_checkpoint::{Journal, Storage};
use flexor_rendezvous::{RoundLayout, SourcedStrategy, StrategySource};
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    config::{Config, Rendezvous},
    error::Error,
};

/// How often a pod that has had no round reads its file, which may be a ConfigMap that someone is correcting.
const READ_INTERVAL: Duration = Duration::from_secs(1);
/// How long a pod's start waits for storage. The job's other pods, or its workers, may know the strategy too.
const STORAGE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct KnownStrategy {
    known: Option<Result<SourcedStrategy, String>>,
    /// The file to read again, and when.
    watched: Option<(PathBuf, Instant)>,
}

/// The strategy that the latest checkpoint at `path` was written under, if there is one.
pub async fn stored_strategy(path: &str) -> Result<Option<Strategy>, Error> {
    let unreadable = |why: String| Error::Strategy(format!("the strategy of the latest checkpoint in {path}: {why}"));
    let storage = Storage::from_environment(path).map_err(|error| unreadable(error.to_string()))?;
    let journal = Journal::read(&storage).await.map_err(|error| unreadable(error.to_string()))?;
    let stored = journal.find(None).and_then(|entry| entry.snapshot.strategy.as_deref().cloned());
    stored.map(Strategy::from_value).transpose().map_err(|problems| unreadable(Problem::list(&problems)))
}

impl KnownStrategy {
    pub async fn load(config: &Config) -> Result<Self, Error> {
        let mut strategy = Self::default();
        let is_in_spec = env::var_os(STRATEGY_FROM).is_some();
        if let Some(file) = &config.strategy {
            strategy.watched = Some((file.clone(), Instant::now()));
            strategy.advance(Instant::now());
            if let Rendezvous::Peers(_) = config.rendezvous {
                strategy.watched = None;
                strategy.known.clone().transpose().map_err(Error::Strategy)?;
            }
        } else if let Some(path) = env::var(CHECKPOINT_PATH).ok().filter(|path| !path.is_empty() && !is_in_spec) {
            match timeout(STORAGE_TIMEOUT, stored_strategy(&path)).await {
                Ok(Ok(stored)) => strategy.known = stored.map(|it| Ok(sourced(StrategySource::Checkpoint, it))),
                Ok(Err(error)) => tracing::warn!("{error}"),
                Err(_) => tracing::warn!("{path} has not answered, so this pod starts with no strategy from there"),
            }
        }
        Ok(strategy)
    }

    pub fn report(&self) -> Option<Result<SourcedStrategy, String>> {
        self.known.clone()
    }

    /// Whether its file cannot be used. Such a pod takes no part in a round.
    pub fn is_invalid(&self) -> bool {
        matches!(self.known, Some(Err(_)))
    }

    /// Reads the file if that is due, and returns when it next is.
    pub fn advance(&mut self, now: Instant) -> Option<Instant> {
        let (file, due) = self.watched.as_mut()?;
        if *due <= now {
            let read = manifest::read_strategy(file).map(|document| sourced(StrategySource::Job, document));
            self.known = Some(read.map_err(|error| format!("the strategy {}: {error}", file.display())));
            *due = now + READ_INTERVAL;
        }
        Some(*due)
    }

    /// From its first round on, a pod reports the round's strategy, and no longer reads its file.
    pub fn handle_round(&mut self, layout: &RoundLayout) {
        self.known = layout.strategy.clone().map(Ok);
        self.watched = None;
    }

    /// Takes the strategy that the script names, unless the job has its own.
    pub fn handle_script(&mut self, document: Value) {
        match Strategy::from_value(document) {
            _ if matches!(self.known, Some(Ok(SourcedStrategy { source: StrategySource::Job, .. }))) => {}
            Ok(document) => self.known = Some(Ok(sourced(StrategySource::Script, document))),
            Err(problems) => tracing::warn!("rounds will not fit the script's strategy: {}", Problem::list(&problems)),
        }
    }
}

fn sourced(source: StrategySource, document: Strategy) -> SourcedStrategy {
    SourcedStrategy { source, document: document.into() }
}
