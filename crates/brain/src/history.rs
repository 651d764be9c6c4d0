//! What is remembered of a workload from one run to the next, and its stored form.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::profile::{Profile, Size};

/// What a resize is taken to cost until one has been timed.
const DEFAULT_RESIZE_COST: Duration = Duration::from_secs(2);

/// The history of one workload on one type of device. Within a version of the stored form, new fields must have a
/// default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct History {
    /// The step times, scaled to a global batch of `batch` samples.
    pub profile: Profile,
    /// The global batch of the first size that was timed, if it could be seen.
    batch: Option<u64>,
    /// The most memory that a pod has had.
    pub peak_memory_bytes: u64,
    /// The most CPU that a pod has used.
    pub peak_millicores: u32,
    /// The steps of the last run that succeeded.
    pub steps: Option<u64>,
    resize_milliseconds: Option<u32>,
}

/// Something that a job has measured.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Measurement {
    /// The mean time of some steps, and their global batch if it could be seen.
    Steps { size: Size, seconds: f64, batch: Option<u64> },
    /// The most that a pod uses.
    Usage { memory_bytes: u64, millicores: u32 },
    /// The training time that a resize has cost.
    Resize(Duration),
    /// Training has succeeded.
    Success { steps: u64 },
}

impl History {
    /// Adds a measurement.
    pub fn record(&mut self, measurement: Measurement) {
        match measurement {
            Measurement::Steps { size, seconds, batch } => {
                self.batch = self.batch.or(batch).filter(|&batch| batch > 0);
                self.profile.record(size, seconds / self.work_of_a_step(batch));
            }
            Measurement::Usage { memory_bytes, millicores } => {
                self.peak_memory_bytes = self.peak_memory_bytes.max(memory_bytes);
                self.peak_millicores = self.peak_millicores.max(millicores);
            }
            Measurement::Resize(cost) => {
                let cost = self.resize_milliseconds.map_or(cost, |_| (cost + self.resize_cost()) / 2);
                self.resize_milliseconds = Some(cost.as_millis().try_into().unwrap_or(u32::MAX));
            }
            Measurement::Success { steps } => self.steps = Some(steps).filter(|&steps| steps > 0),
        }
    }

    /// The work in a step with a global batch of `batch`, as a multiple of the profile's step. If each rank's batch is
    /// fixed, more pods do not shorten a step, but it does more work.
    pub fn work_of_a_step(&self, batch: Option<u64>) -> f64 {
        batch
            .zip(self.batch)
            .filter(|&(now, first)| now.min(first) > 0)
            .map_or(1.0, |(now, first)| now as f64 / first as f64)
    }

    /// How long a resize stops it for.
    pub fn resize_cost(&self) -> Duration {
        self.resize_milliseconds.map_or(DEFAULT_RESIZE_COST, |count| Duration::from_millis(count.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(history: &History, pods: u32) -> f64 {
        (history.profile.estimate(Size { pods, nodes: 1 }).unwrap().seconds * 100.0).round() / 100.0
    }

    #[test]
    fn steps_that_stay_as_long_are_a_gain_only_if_their_batch_grows() {
        for (batches, expected) in [([Some(32), Some(128)], 0.25), ([Some(32); 2], 1.0), ([None; 2], 1.0)] {
            let mut history = History::default();
            for (pods, batch) in [1, 4].into_iter().zip(batches) {
                history.record(Measurement::Steps { size: Size { pods, nodes: 1 }, seconds: 1.0, batch });
            }
            assert_eq!(seconds(&history, 4), expected);
        }
    }

    #[test]
    fn version_one_is_read_whole_and_written_alike() {
        let stored = r#"{"profile":[[1,1,8.0],[4,1,0.5]],"batch":32,"peakMemoryBytes":9,"peakMillicores":7,"steps":5,"resizeMilliseconds":1500}"#;
        let history: History = serde_json::from_str(stored).unwrap();
        assert_eq!((seconds(&history, 4), history.resize_cost()), (0.5, Duration::from_millis(1500)));
        assert_eq!(serde_json::to_string(&history).unwrap(), stored);
    }

    #[test]
    fn impossible_sizes_and_times_in_a_stored_profile_are_dropped() {
        let history: History = serde_json::from_str(r#"{"profile":[[0,0,1],[2,3,1],[2,1,-1],[2,1,0]]}"#).unwrap();
        assert_eq!(history.profile.largest_measured(), None);
    }
}
