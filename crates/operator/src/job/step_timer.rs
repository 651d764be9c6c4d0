//! Times a job's steps and resizes, for its status and for the brain.

use std::time::{Duration, Instant};

use flexor_api::{ElasticJobStatus, FixedBatch, Usage};
use flexor_brain::{Measurement, Size};
use flexor_rendezvous::{Cause, Notice, RoundMetrics, Step};

/// Steps are timed in windows of at least this long. It is a little shorter than the time between two passes.
const MIN_WINDOW_TIME: Duration = Duration::from_secs(3);
const MIN_WINDOW_STEPS: u64 = 2;
/// A step time counts only if two windows in a row agree within this factor. That filters out evaluations and stalls.
const AGREEMENT: f64 = 1.25;
/// Rounding a fixed global batch up to whole samples on each rank changes it by less than this.
const ROUNDING: f64 = 0.1;

#[derive(Debug, Default)]
pub struct StepTimer {
    /// The metrics at the start of the current window.
    window_start: Option<RoundMetrics>,
    /// The time of a step in the last window of this round.
    last_step_seconds: Option<f64>,
    /// Since when this round has been seen to take steps.
    stepping_since: Option<Instant>,
    /// The world size and the global batch in the last window.
    batch: Option<(u32, u64)>,
    /// Set from a resize until training has resumed.
    steps_lost_to_resize: Option<Step>,
}

impl StepTimer {
    /// Returns what a resize has cost, once that is known.
    pub fn handle_notice(&mut self, notice: &Notice, status: &ElasticJobStatus) -> Option<Measurement> {
        match notice {
            Notice::Interrupted { cause, lost_steps, .. } => {
                self.steps_lost_to_resize = matches!(cause, Cause::Resize { .. }).then_some(*lost_steps);
                None
            }
            Notice::Resumed { downtime, .. } => {
                // The downtime includes the first step after it, which is not lost.
                let steps = self.steps_lost_to_resize.take()?.0 as f64 - 1.0;
                let seconds = downtime.as_secs_f64() + steps * status.usage.as_ref()?.step_seconds;
                Duration::try_from_secs_f64(seconds.max(0.0)).ok().map(Measurement::Resize)
            }
            _ => None,
        }
    }

    /// Updates `status.usage` from the running round, which is on so many `nodes`, and returns new measurements.
    pub fn observe(
        &mut self,
        status: &mut ElasticJobStatus,
        round_metrics: Option<RoundMetrics>,
        nodes: u32,
        now: Instant,
    ) -> Vec<Measurement> {
        // Skip the first step: it includes warm-up, and its length is only a guess until the second has ended.
        let round_metrics = round_metrics.filter(|round_metrics| round_metrics.steps > Step(1));
        let Some((start, end)) = self.window_start.zip(round_metrics).filter(|(start, end)| start.round == end.round)
        else {
            self.window_start = round_metrics;
            self.last_step_seconds = None;
            self.stepping_since = round_metrics.map(|_| now);
            return Vec::new();
        };
        let time = end.trained.saturating_sub(start.trained);
        let steps = end.steps.0.saturating_sub(start.steps.0);
        let Some(used) = end.usage.filter(|_| time >= MIN_WINDOW_TIME && steps >= MIN_WINDOW_STEPS) else {
            return Vec::new();
        };
        self.window_start = Some(end);

        let seconds = time.as_secs_f64() / steps as f64;
        let batch = used.samples.map(|samples| u64::from(samples) * u64::from(end.world_size));
        let before = status.usage.take().unwrap_or_default();
        status.usage = Some(Usage {
            step_seconds: (seconds * 1e4).round() / 1e4,
            global_batch: batch,
            fixed_batch: (used.total_steps.map(|_| FixedBatch::Global))
                .or(batch.and_then(|batch| self.infer_fixed_batch(end.world_size, batch)))
                .or(before.fixed_batch),
            millicores: used.millicores,
            mebibytes: used.memory_bytes >> 20,
            gpu_percent: used.accelerator_percent,
            pod_seconds: before.pod_seconds.saturating_add((time.as_secs_f64() * f64::from(end.pods)).round() as u64),
        });

        let size = Size { pods: end.pods, nodes };
        let agreeing =
            self.last_step_seconds.replace(seconds).filter(|last| (seconds / last).ln().abs() < AGREEMENT.ln());
        let steps = agreeing.map(|last| Measurement::Steps { size, seconds: last.midpoint(seconds), batch });
        steps
            .into_iter()
            .chain([Measurement::Usage { memory_bytes: used.memory_bytes, millicores: used.millicores }])
            .collect()
    }

    /// How long the job has trained undisturbed with so many `pods`.
    pub fn time_at_size(&self, pods: u32, now: Instant) -> Duration {
        let stepping_since = self.stepping_since.filter(|_| self.window_start.is_some_and(|start| start.pods == pods));
        stepping_since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }

    /// The step at which the job's Loop will end.
    pub fn total_steps(&self) -> Option<u64> {
        self.window_start?.usage?.total_steps
    }

    /// After a change of size, tells whether the script fixes the global batch or the batch of each rank.
    fn infer_fixed_batch(&mut self, world_size: u32, batch: u64) -> Option<FixedBatch> {
        let (old_size, old_batch) = self.batch.replace((world_size, batch)).filter(|(old, _)| *old != world_size)?;
        if u128::from(old_batch) * u128::from(world_size) == u128::from(batch) * u128::from(old_size) {
            return Some(FixedBatch::PerRank);
        }
        ((batch as f64 / old_batch as f64 - 1.0).abs() < ROUNDING).then_some(FixedBatch::Global)
    }
}

#[cfg(test)]
mod tests {
    use flexor_rendezvous::Round;

    use super::*;

    /// The readings from one round on `pods`, which takes so many steps in each five seconds.
    fn readings(
        timer: &mut StepTimer,
        status: &mut ElasticJobStatus,
        pods: u32,
        samples: u32,
        steps: &[u64],
    ) -> Vec<f64> {
        let usage = Some(flexor_rendezvous::Usage { samples: Some(samples), ..Default::default() });
        let round = Round(pods.into());
        let mut round_metrics =
            RoundMetrics { round, pods, world_size: pods, steps: Step(0), trained: Duration::ZERO, usage };
        let measurements = steps.iter().flat_map(|&steps| {
            round_metrics.steps = Step(round_metrics.steps.0 + steps);
            round_metrics.trained += Duration::from_secs(5);
            timer.observe(status, Some(round_metrics), 1, Instant::now())
        });
        measurements
            .filter_map(|it| if let Measurement::Steps { seconds, .. } = it { Some(seconds) } else { None })
            .collect()
    }

    #[test]
    fn neither_the_first_steps_nor_a_pause_make_a_reading() {
        let timer = &mut StepTimer::default();
        let status = &mut ElasticJobStatus::default();
        assert_eq!(readings(timer, status, 1, 8, &[2, 50, 3, 50, 0, 50, 50, 50]), [0.1]);
    }

    #[test]
    fn a_second_size_shows_which_batch_is_fixed() {
        for (samples, expected) in [(64, FixedBatch::PerRank), (22, FixedBatch::Global)] {
            let timer = &mut StepTimer::default();
            let status = &mut ElasticJobStatus::default();
            readings(timer, status, 1, 64, &[50; 3]);
            assert_eq!(status.usage.as_ref().unwrap().fixed_batch, None);
            readings(timer, status, 3, samples, &[50; 3]);
            assert_eq!(status.usage.as_ref().unwrap().fixed_batch, Some(expected));
        }
    }
}
