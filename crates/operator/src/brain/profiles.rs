//! Keeps each workload's [`History`] in ConfigMaps, so that it outlasts the operator.
//!
//! Workloads are hashed into 16 buckets. Each is a ConfigMap that the chart's roles name, with a key for each workload.
//! If a user removes a key, that workload is forgotten at the next start.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use flexor_api::labels;
use flexor_brain::{History, Measurement};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, api::Patch};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::Error;

const VERSION: u32 = 1;
const BUCKETS: u32 = 16;
/// Beyond this, the least recently updated profile is dropped.
const MAX_PER_BUCKET: usize = 32;
/// A new size or the end of a run is stored at once, and anything else after this delay.
const ROUTINE_DELAY: Duration = Duration::from_secs(300);

#[derive(Debug, Default)]
pub struct Profiles {
    by_workload: HashMap<String, Entry>,
    /// Workloads whose profile a later release has written. They are neither read nor overwritten.
    newer_format: BTreeSet<String>,
    /// When each changed profile must be stored.
    due: HashMap<String, Instant>,
    /// The keys of each bucket, and when each was written.
    buckets: HashMap<u32, HashMap<String, Timestamp>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Entry {
    version: u32,
    /// The last job that added to it. Only for people who read the ConfigMap.
    job: String,
    updated: Timestamp,
    #[serde(flatten)]
    history: History,
}

impl Profiles {
    pub async fn load(api: &Api<ConfigMap>) -> Result<Self, Error> {
        let reads = (0..BUCKETS).map(async |bucket| api.get_opt(&name(bucket)).await);
        let buckets = futures::future::try_join_all(reads).await.map_err(Error::api("read the profiles"))?;
        let mut profiles = Self::default();
        for (workload, text) in buckets.into_iter().flatten().flat_map(|bucket| bucket.data.unwrap_or_default()) {
            profiles.read(workload, &text);
        }
        Ok(profiles)
    }

    pub fn get(&self, workload: &str) -> Option<&History> {
        self.by_workload.get(workload).map(|entry| &entry.history)
    }

    pub fn record(&mut self, workload: String, job: String, measurement: Measurement, now: Instant) {
        let entry = self.by_workload.entry(workload.clone()).or_default();
        let is_urgent = match measurement {
            Measurement::Steps { size, .. } => !entry.history.profile.has_measured(size.pods),
            Measurement::Success { .. } => true,
            Measurement::Usage { .. } | Measurement::Resize(_) => false,
        };
        entry.history.record(measurement);
        entry.version = VERSION;
        entry.job = job;
        entry.updated = Timestamp::now();
        let due = self.due.entry(workload).or_insert(now + ROUTINE_DELAY);
        if is_urgent {
            *due = now;
        }
    }

    /// Writes what is due, and forgets what is neither stored nor `in_use`.
    pub async fn store(&mut self, api: &Api<ConfigMap>, in_use: &BTreeSet<String>, now: Instant) -> Result<(), Error> {
        for bucket in 0..BUCKETS {
            let changes = self.changes(bucket, now);
            if changes.is_empty() {
                continue;
            }
            write(api, bucket, &changes).await.map_err(Error::api("write the profiles"))?;
            let keys = self.buckets.entry(bucket).or_default();
            for (workload, text) in changes {
                self.due.remove(&workload);
                match self.by_workload.get(&workload).filter(|_| !text.is_null()) {
                    Some(entry) => keys.insert(workload, entry.updated),
                    None => keys.remove(&workload),
                };
            }
        }
        self.due.retain(|workload, _| !self.newer_format.contains(workload));
        let is_stored =
            |workload: &String| self.buckets.get(&bucket_of(workload)).is_some_and(|it| it.contains_key(workload));
        self.by_workload.retain(|it, _| in_use.contains(it) || self.due.contains_key(it) || is_stored(it));
        Ok(())
    }

    fn read(&mut self, workload: String, text: &str) {
        let value: Value = serde_json::from_str(text).unwrap_or_default();
        if value["version"].as_u64() > Some(VERSION.into()) {
            self.newer_format.insert(workload);
            return;
        }
        let entry = Entry::deserialize(value).unwrap_or_else(|error| {
            tracing::warn!("the profile {workload} is damaged, and will be measured anew: {error}");
            Entry::default()
        });
        self.buckets.entry(bucket_of(&workload)).or_default().insert(workload.clone(), entry.updated);
        self.by_workload.insert(workload, entry);
    }

    /// A merge patch of one bucket's data.
    fn changes(&self, bucket: u32, now: Instant) -> Map<String, Value> {
        let due = self
            .due
            .iter()
            .filter(|&(it, due)| *due <= now && bucket_of(it) == bucket && !self.newer_format.contains(it));
        let due = Vec::from_iter(due.filter_map(|(workload, _)| self.by_workload.get_key_value(workload)));
        let mut changes =
            Map::from_iter(due.iter().map(|&(key, entry)| (key.clone(), json!(entry).to_string().into())));

        let mut keys = self.buckets.get(&bucket).cloned().unwrap_or_default();
        keys.extend(due.iter().map(|&(key, entry)| (key.clone(), entry.updated)));
        let mut keys = Vec::from_iter(keys);
        keys.sort_by_key(|&(_, updated)| std::cmp::Reverse(updated));
        changes.extend(keys.into_iter().skip(MAX_PER_BUCKET).map(|(key, _)| (key, Value::Null)));
        changes
    }
}

async fn write(api: &Api<ConfigMap>, bucket: u32, changes: &Map<String, Value>) -> kube::Result<()> {
    let metadata = json!({"name": name(bucket), "labels": {labels::MANAGED_BY: labels::MANAGER}});
    let name = name(bucket);
    let patch = Patch::Merge(json!({"data": changes}));
    match api.patch(&name, &Default::default(), &patch).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => {
            let empty = serde_json::from_value(json!({"metadata": metadata})).map_err(kube::Error::SerdeError)?;
            api.create(&Default::default(), &empty).await?;
            api.patch(&name, &Default::default(), &patch).await
        }
        result => result,
    }
    .map(drop)
}

fn name(bucket: u32) -> String {
    format!("flexor-profiles-{bucket}")
}

fn bucket_of(workload: &str) -> u32 {
    workload.chars().next().and_then(|digit| digit.to_digit(BUCKETS)).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str =
        r#"{"version":1,"job":"team/gpt","updated":"2026-01-01T00:00:00Z","profile":[[2,1,0.5]],"steps":7}"#;

    #[test]
    fn a_full_bucket_drops_its_oldest_and_leaves_a_later_releases_entry_alone() {
        let mut profiles = Profiles::default();
        let now = Instant::now();
        profiles.read("a-oldest".into(), &STORED.replace("2026", "2025"));
        (1..MAX_PER_BUCKET).for_each(|number| profiles.read(format!("a-{number}"), STORED));
        profiles.read("a-later".into(), r#"{"version":2}"#);
        profiles.read("b-damaged".into(), "{");
        assert_eq!(profiles.get("a-1").map(|it| (it.steps, it.profile.largest_measured())), Some((Some(7), Some(2))));

        for workload in ["a-new", "a-later"] {
            profiles.record(workload.into(), "job".into(), Measurement::Success { steps: 1 }, now);
        }
        let changes = profiles.changes(10, now);
        assert!(
            changes.iter().map(|(key, text)| (key.as_str(), text.is_null())).eq([("a-new", false), ("a-oldest", true)])
        );
    }
}
