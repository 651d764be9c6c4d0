//! Tells from other runs' heartbeats whether those runs are alive. It watches whether a heartbeat changes, so the
//! clocks of two machines need not agree.

use std::{collections::HashMap, time::Duration};

use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use crate::storage::{Heartbeat, Phase};

/// A run whose heartbeat does not change for this long counts as dead.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(15);
/// The same for a run that is writing its last checkpoint. That write may delay its heartbeats.
const ENDING_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(30);
/// A heartbeat that is older than this is stale at once, since no clock is that far off.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);
/// A run that has just been deleted gets this long to notice it, before its heartbeats count as those of a run that
/// trains.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub struct OtherRuns {
    began: Instant,
    /// For each heartbeat file: the time in it, and when that time was first seen here.
    seen: HashMap<String, (Timestamp, Instant)>,
}

/// Other runs' heartbeats, sorted by what they show.
#[derive(Debug, Default)]
pub struct HeartbeatReview {
    /// The heartbeats of runs that may be alive.
    pub live: Vec<Heartbeat>,
    /// A heartbeat that proves that its run is still training.
    pub training: Option<Heartbeat>,
    /// The files that dead runs have left.
    pub stale: Vec<String>,
}

impl OtherRuns {
    pub fn new(now: Instant) -> Self {
        Self { began: now, seen: HashMap::new() }
    }

    pub fn review(
        &mut self,
        heartbeats: impl IntoIterator<Item = (String, Heartbeat)>,
        now: Instant,
    ) -> HeartbeatReview {
        let mut review = HeartbeatReview::default();
        for (file, heartbeat) in heartbeats {
            let (time, since) = self.seen.entry(file.clone()).or_insert((heartbeat.time, now));
            if std::mem::replace(time, heartbeat.time) != heartbeat.time {
                *since = now;
                if heartbeat.phase == Phase::Running && now >= self.began + GRACE {
                    review.training = Some(heartbeat.clone());
                }
            }
            let timeout = if heartbeat.phase == Phase::Ending { ENDING_HEARTBEAT_TIMEOUT } else { HEARTBEAT_TIMEOUT };
            let is_too_old = Timestamp::now().duration_since(heartbeat.time) > MAX_CLOCK_SKEW;
            if now >= *since + timeout || is_too_old || heartbeat.is_of_a_dead_process() {
                review.stale.push(file);
            } else {
                review.live.push(heartbeat);
            }
        }
        review
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many seconds a new run knows whether it gets the path, and whether it is refused.
    fn watch(heartbeat_at: impl Fn(u64) -> (Phase, i64)) -> (u64, bool) {
        let began = Instant::now();
        let first_time = Timestamp::now();
        let mut other_runs = OtherRuns::new(began);
        let answer = |second| {
            let (phase, offset) = heartbeat_at(second);
            let mut heartbeat = Heartbeat::new("other", phase, "node");
            heartbeat.time = first_time + SignedDuration::from_secs(offset);
            let review = other_runs.review([("file".into(), heartbeat)], began + Duration::from_secs(second));
            (review.live.is_empty() || review.training.is_some()).then_some((second, review.training.is_some()))
        };
        (0..1000).find_map(answer).unwrap()
    }

    #[test]
    fn a_run_that_trains_is_not_waited_for_and_one_that_ends_or_has_died_is() {
        assert_eq!(watch(|second| (Phase::Running, second as i64 / 3 * 3)), (3, true));
        assert_eq!(watch(|second| (Phase::Running, second as i64 + 3600)), (3, true), "its clock is ahead");
        assert_eq!(watch(|_| (Phase::Running, 0)), (15, false));
        assert_eq!(watch(|_| (Phase::Running, -3600)), (0, false));

        let deleted = |second: u64| (if second < 2 { Phase::Running } else { Phase::Ending }, second.min(200) as i64);
        assert_eq!(watch(deleted), (230, false));
    }
}
