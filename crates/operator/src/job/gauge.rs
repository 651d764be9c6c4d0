//! Times a job's steps and resizes, for its status and for the brain.

use std::time::{Duration, Instant};

use flexor_api::{ElasticJobStatus, FixedBatch, Usage};
use flexor_brain::{Lesson, Size};
use flexor_rendezvous::{Cause, Notice, RoundMetrics, Step};

/// A window closes once it has both. A job is looked at a little less often than this.
const WINDOW: (Duration, u64) = (Duration::from_secs(3), 2);
/// Two windows in a row make a reading if they are this close, so that an evaluation or a stall makes none.
const AGREEMENT: f64 = 1.25;
/// Rounding a fixed global batch up to whole samples on each rank changes it by less than this.
const ROUNDING: f64 = 0.1;

#[derive(Debug, Default)]
pub struct Gauge {
    /// The start of the window.
    start: Option<RoundMetrics>,
    /// The time of a step in the last window of this round.
    last: Option<f64>,
    /// Since when this round has been seen to take steps.
    since: Option<Instant>,
    /// The workers of the last window, and their global batch.
    batch: Option<(u32, u64)>,
    /// The steps that a resize has lost, until training has resumed.
    lost_to_a_resize: Option<Step>,
}

impl Gauge {
    /// Returns what a resize has cost, once that is known.
    pub fn handle_notice(&mut self, notice: &Notice, status: &ElasticJobStatus) -> Option<Lesson> {
        match notice {
            Notice::Interrupted { cause, lost_steps, .. } => {
                self.lost_to_a_resize = matches!(cause, Cause::Resize { .. }).then_some(*lost_steps);
                None
            }
            Notice::Resumed { downtime, .. } => {
                // The time without a step ends with one, which is no loss.
                let steps = self.lost_to_a_resize.take()?.0 as f64 - 1.0;
                let seconds = downtime.as_secs_f64() + steps * status.usage.as_ref()?.step_seconds;
                Duration::try_from_secs_f64(seconds.max(0.0)).ok().map(Lesson::Resize)
            }
            _ => None,
        }
    }

    /// Looks at the running round, which is on so many `nodes`.
    pub fn watch(
        &mut self,
        status: &mut ElasticJobStatus,
        round_metrics: Option<RoundMetrics>,
        nodes: u32,
        now: Instant,
    ) -> Vec<Lesson> {
        // The first step warms up, and its length is only a guess until the second has ended.
        let round_metrics = round_metrics.filter(|round_metrics| round_metrics.steps > Step(1));
        let Some((start, end)) = self.start.zip(round_metrics).filter(|(start, end)| start.round == end.round) else {
            (self.start, self.last, self.since) = (round_metrics, None, round_metrics.map(|_| now));
            return Vec::new();
        };
        let (time, steps) = (end.trained.saturating_sub(start.trained), end.steps.0.saturating_sub(start.steps.0));
        let Some(used) = end.usage.filter(|_| time >= WINDOW.0 && steps >= WINDOW.1) else { return Vec::new() };
        self.start = Some(end);

        let seconds = time.as_secs_f64() / steps as f64;
        let batch = used.samples.map(|samples| u64::from(samples) * u64::from(end.world_size));
        let before = status.usage.take().unwrap_or_default();
        status.usage = Some(Usage {
            step_seconds: (seconds * 1e4).round() / 1e4,
            global_batch: batch,
            fixed_batch: (used.total_steps.map(|_| FixedBatch::Global))
                .or(batch.and_then(|batch| self.compare(end.world_size, batch)))
                .or(before.fixed_batch),
            millicores: used.millicores,
            mebibytes: used.memory_bytes >> 20,
            gpu_percent: used.accelerator_percent,
            pod_seconds: before.pod_seconds.saturating_add((time.as_secs_f64() * f64::from(end.pods)).round() as u64),
        });

        let size = Size { pods: end.pods, nodes };
        let agreeing = self.last.replace(seconds).filter(|last| (seconds / last).ln().abs() < AGREEMENT.ln());
        let steps = agreeing.map(|last| Lesson::Steps { size, seconds: last.midpoint(seconds), batch });
        steps
            .into_iter()
            .chain([Lesson::Usage { memory_bytes: used.memory_bytes, millicores: used.millicores }])
            .collect()
    }

    /// How long the job has trained undisturbed with so many `pods`.
    pub fn settled(&self, pods: u32, now: Instant) -> Duration {
        let since = self.since.filter(|_| self.start.is_some_and(|start| start.pods == pods));
        since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }

    /// The step at which the job's Loop will end.
    pub fn total_steps(&self) -> Option<u64> {
        self.start?.usage?.total_steps
    }

    fn compare(&mut self, world_size: u32, batch: u64) -> Option<FixedBatch> {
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
    fn readings(gauge: &mut Gauge, status: &mut ElasticJobStatus, pods: u32, samples: u32, steps: &[u64]) -> Vec<f64> {
        let usage = Some(flexor_rendezvous::Usage { samples: Some(samples), ..Default::default() });
        let round = Round(pods.into());
        let mut round_metrics =
            RoundMetrics { round, pods, world_size: pods, steps: Step(0), trained: Duration::ZERO, usage };
        let lessons = steps.iter().flat_map(|&steps| {
            (round_metrics.steps, round_metrics.trained) =
                (Step(round_metrics.steps.0 + steps), round_metrics.trained + Duration::from_secs(5));
            gauge.watch(status, Some(round_metrics), 1, Instant::now())
        });
        lessons.filter_map(|it| if let Lesson::Steps { seconds, .. } = it { Some(seconds) } else { None }).collect()
    }

    #[test]
    fn neither_the_first_steps_nor_a_pause_make_a_reading() {
        let (gauge, status) = (&mut Gauge::default(), &mut ElasticJobStatus::default());
        assert_eq!(readings(gauge, status, 1, 8, &[2, 50, 3, 50, 0, 50, 50, 50]), [0.1]);
    }

    #[test]
    fn a_second_size_shows_which_batch_is_fixed() {
        for (samples, expected) in [(64, FixedBatch::PerRank), (22, FixedBatch::Global)] {
            let (gauge, status) = (&mut Gauge::default(), &mut ElasticJobStatus::default());
            readings(gauge, status, 1, 64, &[50; 3]);
            assert_eq!(status.usage.as_ref().unwrap().fixed_batch, None);
            readings(gauge, status, 3, samples, &[50; 3]);
            assert_eq!(status.usage.as_ref().unwrap().fixed_batch, Some(expected));
        }
    }
}
