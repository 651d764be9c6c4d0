//! Keeps `status.timeline`: a job's steps and size over its whole life, in a bounded number of samples.

use flexor_api::{ElasticJobStatus, TimelineSample};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

const MAX_MOMENTS: usize = 64;
/// The least time between two moments that differ only in their step.
const MIN_INTERVAL: SignedDuration = SignedDuration::from_secs(15);

/// Adds a moment if the size or the step has changed. An idle job gets none, so its status is not rewritten.
pub fn extend(status: &mut ElasticJobStatus, now: Timestamp) {
    let new = TimelineSample {
        time: Time(now),
        step: status.step,
        workers: status.workers(),
        stored_step: status.stored_step,
    };
    let moments = &mut status.timeline;
    let has_changed = moments.last().map_or(new.workers > 0, |last| {
        last.workers != new.workers || (last.step != new.step && now.duration_since(last.time.0) >= MIN_INTERVAL)
    });
    moments.extend(has_changed.then_some(new));
    if moments.len() > MAX_MOMENTS {
        // Remove the moment that leaves the smallest gap. The gap of one where the size changed counts eight times.
        let gap_if_removed = |&index: &usize| {
            let [before, own, after] = [&moments[index - 1], &moments[index], &moments[index + 1]];
            after.time.0.duration_since(before.time.0).saturating_mul(if before.workers == own.workers { 1 } else { 8 })
        };
        let removed = (1..moments.len() - 1).min_by_key(gap_if_removed).unwrap_or(0);
        moments.remove(removed);
    }
}

#[cfg(test)]
mod tests {
    use flexor_api::Phase;

    use super::*;

    #[test]
    fn a_long_run_keeps_its_start_its_resize_and_moments_from_all_of_it() {
        let mut status = ElasticJobStatus { phase: Phase::Running, ..Default::default() };
        for second in (0..86_400).step_by(5) {
            status.step = second.min(80_000) as u64;
            status.world_size = if second < 30_005 { 2 } else { 4 };
            extend(&mut status, Timestamp::from_second(second).unwrap());
        }
        let times = Vec::from_iter(status.timeline.iter().map(|moment| moment.time.0.as_second()));
        assert!(times.len() == MAX_MOMENTS && times[0] == 0 && times.contains(&30_005) && times[63] < 80_020);
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] < 3 * 80_000 / 64), "{times:?}");
    }
}
