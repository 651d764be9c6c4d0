//! Keeps a job's past in its status, in a bounded number of moments.

use flexor_api::{ElasticJobStatus, Moment};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

const MOST_MOMENTS: usize = 64;
/// Steps alone make a new moment no more often than this.
const PAUSE: SignedDuration = SignedDuration::from_secs(15);

/// Adds the present, if it is news. A job that does nothing gains no moments, so its status is not written.
pub fn extend(status: &mut ElasticJobStatus, now: Timestamp) {
    let new = Moment { time: Time(now), step: status.step, workers: status.workers(), stored_step: status.stored_step };
    let moments = &mut status.timeline;
    let is_news = moments.last().map_or(new.workers > 0, |last| {
        last.workers != new.workers || (last.step != new.step && now.duration_since(last.time.0) >= PAUSE)
    });
    moments.extend(is_news.then_some(new));
    if moments.len() > MOST_MOMENTS {
        // The one that leaves the smallest gap goes, and a change of size is worth a longer one.
        let worth = |&place: &usize| {
            let [before, own, after] = [&moments[place - 1], &moments[place], &moments[place + 1]];
            after.time.0.duration_since(before.time.0).saturating_mul(if before.workers == own.workers { 1 } else { 8 })
        };
        let least = (1..moments.len() - 1).min_by_key(worth).unwrap_or(0);
        moments.remove(least);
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
            (status.step, status.world_size) = (second.min(80_000) as u64, if second < 30_005 { 2 } else { 4 });
            extend(&mut status, Timestamp::from_second(second).unwrap());
        }
        let times = Vec::from_iter(status.timeline.iter().map(|moment| moment.time.0.as_second()));
        assert!(times.len() == MOST_MOMENTS && times[0] == 0 && times.contains(&30_005) && times[63] < 80_020);
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] < 3 * 80_000 / 64), "{times:?}");
    }
}
