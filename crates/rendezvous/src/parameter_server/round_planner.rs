//! When a round starts, when it ends to make way for one of other sizes, and in which order its tasks stop.

use std::{
    cmp::Ordering,
    time::{Duration, Instant},
};

use flexor_api::Role;

use super::{job_state::JobState, seating};
use crate::{Activity, Cause, Notice, PodName, PodPhase, Remedy, Shortfall, Stage, TaskCounts, TaskId, clock::Clock};

/// The roles that a round cannot do without.
const REQUIRED_ROLES: [Role; 3] = [Role::Ps, Role::Worker, Role::Chief];
/// The roles whose numbers are a round's [`TaskCounts`].
const SIZED_ROLES: [Role; 2] = [Role::Ps, Role::Worker];

#[derive(Debug, Default)]
pub struct RoundPlanner {
    /// While more pods are awaited: since when a round could have started, or changed its sizes.
    gathering_since: Option<Instant>,
}

impl RoundPlanner {
    /// Frees the seats of pods that go, and those that the round no longer has.
    pub fn release_seats(&mut self, job: &mut JobState) {
        if job.roster.halted {
            self.end_round(job, Cause::Halted);
        }
        // Workers come last, because they wait for the chief if another seat has made that stop.
        let mut seats = Vec::from_iter(job.tasks.seats.clone());
        seats.sort_by_key(|(id, _)| id.role == Role::Worker);
        for (id, pod) in seats {
            if !job.stays(&pod) || id.index >= job.size(id.role) || job.roster.halted {
                self.release_seat(job, id, &pod);
            }
        }
    }

    /// While the chief runs: fills the seats that fall vacant, and ends the round once its sizes are wrong.
    pub fn maintain_round(&mut self, job: &mut JobState, clock: &mut Clock) -> Activity {
        seating::fill_seats(job, job.rounds.latest(), clock);
        let has_shrunk = SIZED_ROLES.into_iter().any(|role| job.wanted(role) < job.size(role));
        let delay = SIZED_ROLES.into_iter().filter_map(|role| resize_delay(job, role)).max();
        self.gathering_since = delay.map(|_| self.gathering_since.unwrap_or(clock.now));
        if has_shrunk || self.gathering_since.zip(delay).is_some_and(|(since, delay)| clock.reached(since + delay)) {
            self.resize(job);
            return Activity::Stopping { planned: true };
        }
        let pods = job.tasks.seats.len() as u32;
        match job.tasks.seats.keys().filter(|id| id.role == Role::Worker).count() as u32 {
            0 => Activity::Waiting(Shortfall { ready: pods, needed: pods + 1 }),
            world_size => Activity::Training { pods, world_size, resize_to: None },
        }
    }

    /// Starts the servers and workers that do not run yet, and then the chief.
    pub fn try_to_start_round(&mut self, job: &mut JobState, clock: &mut Clock) -> Activity {
        let ready = REQUIRED_ROLES.into_iter().map(|role| job.available(role).min(job.minimum(role))).sum();
        let needed = REQUIRED_ROLES.into_iter().map(|role| job.minimum(role)).sum();
        if ready < needed || job.roster.halted {
            self.gathering_since = None;
            return Activity::Waiting(Shortfall { ready, needed });
        }
        // A pod that comes a moment after the chief has started costs another start.
        let since = *self.gathering_since.get_or_insert(clock.now);
        let are_more_coming = REQUIRED_ROLES.into_iter().any(|role| job.are_more_coming(role));
        if are_more_coming && !clock.reached(since + job.settings.start_wait) {
            return Activity::Gathering;
        }

        let round = job.rounds.next();
        let sizes = TaskCounts { servers: job.available(Role::Ps), workers: job.available(Role::Worker) };
        if job.sizes != sizes {
            job.sizes = sizes;
            self.release_seats(job);
        }
        job.tasks.agents.values_mut().for_each(|agent| agent.has_succeeded = false);
        seating::fill_seats(job, round, clock);
        // The chief must not find a process that is about to end.
        let is_up =
            |id| job.tasks.agent(id).is_some_and(|agent| agent.task_report().is_some() && agent.is_told_to_run());
        let are_all_up = job.task_ids().filter(|id| SIZED_ROLES.contains(&id.role)).all(is_up);
        if !(are_all_up && job.rounds.is_next_reserved() && seating::start_task(job, TaskId::CHIEF, round, clock)) {
            return Activity::Gathering;
        }
        job.rounds.record_start(round);
        self.gathering_since = None;
        job.notices.push_back(Notice::Started { round, pods: job.tasks.seats.len() as u32, world_size: sizes.workers });
        self.maintain_round(job, clock)
    }

    /// Takes one step toward freeing a seat. If the chief needs the task, the chief stops first, so that it can save.
    fn release_seat(&mut self, job: &mut JobState, id: TaskId, pod: &PodName) {
        let is_retiring = job.roster.is_retiring(pod);
        let is_deleted = job.roster.phase(pod) == PodPhase::Leaving;
        let Some(agent) = job.tasks.agents.get_mut(pod) else { return };
        let is_idle = agent.given.is_none();
        // The owner may drop a dead pod from the roster before its connection closes. That pod is lost, and has not
        // left. One that is alive shows it by stopping its task.
        let is_leaving = agent.is_leaving || (is_deleted && (is_idle || job.roster.pods.contains_key(pod)));
        if (is_leaving || is_retiring) && !agent.is_departure_reported {
            agent.is_departure_reported = true;
            if !is_retiring && !job.roster.halted {
                job.notify(Cause::PodLeft(pod.clone()), Remedy::Resume);
            }
        }

        let chief_stops_first = match id.role {
            Role::Ps | Role::Chief => id.index < job.size(id.role),
            Role::Worker if job.tasks.chief_stage() == Some(Stage::Stop { planned: true }) => true,
            Role::Worker => is_retiring && job.wanted(Role::Worker) < job.sizes.workers,
            Role::Evaluator => false,
        };
        if chief_stops_first && is_retiring {
            self.resize(job);
        } else if chief_stops_first {
            job.tasks.stop(|other| other == TaskId::CHIEF, true);
        }
        if is_idle {
            job.tasks.seats.remove(&id);
        } else if !chief_stops_first || job.tasks.chief_stage().is_none() {
            job.tasks.stop(|other| other == id, true);
        }
    }

    fn resize(&mut self, job: &mut JobState) {
        let from = REQUIRED_ROLES.into_iter().map(|role| job.size(role)).sum();
        let to = REQUIRED_ROLES.into_iter().map(|role| job.available(role)).sum();
        self.end_round(job, Cause::Resize { from, to });
    }

    fn end_round(&mut self, job: &mut JobState, cause: Cause) {
        if job.tasks.is_chief_running() {
            job.tasks.stop(|id| id == TaskId::CHIEF, true);
            self.gathering_since = None;
            job.notify(cause, Remedy::Resume);
        }
    }
}

/// How long the round waits before it ends for the number of `role`. `None` if it need not, or cannot, change.
fn resize_delay(job: &JobState, role: Role) -> Option<Duration> {
    let available = job.available(role);
    match available.cmp(&job.size(role)) {
        Ordering::Equal => None,
        _ if available == job.wanted(role) => Some(Duration::ZERO),
        Ordering::Greater => Some(job.settings.start_wait),
        // TensorFlow takes a worker back only once none is absent.
        Ordering::Less => (available >= job.minimum(role)).then_some(job.settings.resize_deadline),
    }
}
