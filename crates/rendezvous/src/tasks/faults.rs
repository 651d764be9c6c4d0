//! What becomes of tasks that end, and of pods that are lost.

use std::time::{Duration, Instant};

use flexor_api::{Role, defaults};

use super::{Charge, ParameterServerCoordinator};
use crate::{
    Activity, Cause, Failure, LossReason, Notice, Outcome, PodName, PodPhase, Remedy, Stage, Step, TaskId,
    clock::Clock,
    remedy::{Circumstances, History},
};

/// After this much training the charged failures are forgiven, and a failure is no repetition of the last.
const MEMORY: Duration = Duration::from_secs(600);
/// How long a task that keeps failing waits for its next start, and an evaluator, which may do so for ever.
const REST: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
/// Tasks that were running when one was charged, and fail within this time, fail of the same cause.
const WAVE: Duration = Duration::from_secs(30);
/// A job that has been quiet for this long is not training.
const LULL: Duration = Duration::from_secs(60);
/// An agent that is gone is remembered for this long, in case its container turns out to have failed.
const AFTERLIFE: Duration = Duration::from_secs(60);

impl ParameterServerCoordinator {
    /// Waits for the pods of a round that may be running, and takes those that never call for silent.
    pub(super) fn take_over(&mut self, clock: &mut Clock) -> Option<Activity> {
        let (pods, since) = self.inherited.as_ref()?;
        let has_unheard = pods.iter().any(|pod| self.roster.pods.contains_key(pod) && !self.agents.contains_key(pod));
        if has_unheard && self.agents.is_empty() {
            let is_late = clock.reached(*since + self.settings.reconnect_wait);
            return Some(if is_late { Activity::Unheard } else { Activity::Reconnecting });
        }
        let first_call = *self.listening_since.get_or_insert(clock.now);
        if has_unheard && !clock.reached(first_call + self.settings.reconnect_wait) {
            return Some(Activity::Reconnecting);
        }
        self.inherited = None;
        let sign = if has_unheard { LossReason::Silent(self.settings.reconnect_wait) } else { LossReason::Closed };
        for place in Vec::from_iter(self.places().filter(|place| !self.seats.contains_key(place))) {
            self.restart_after(place.role, sign);
        }
        None
    }

    pub(super) fn find_losses(&mut self, clock: &mut Clock) {
        let (now, patience) = (clock.now, self.settings.heartbeat_timeout);
        for agent in self.agents.values_mut().filter(|agent| agent.connected) {
            agent.is_overdue = clock.reached(agent.heard + patience);
        }
        // Pods that all fall silent do not do so at the same moment, so only one with a recent word is a witness.
        let is_recent = |pod| self.agents.get(pod).is_some_and(|it| it.connected && now < it.heard + patience / 2);
        let hears_some = self.seats.values().any(is_recent) || self.seats.is_empty();
        self.listening_since = self.listening_since.or(Some(now)).filter(|_| hears_some);

        let unheard = self.agents.iter().filter(|(_, agent)| !agent.is_heard() && agent.lost_since.is_none());
        let lost = unheard.filter(|(pod, agent)| {
            // No shard is finished without the servers.
            let is_a_server = self.place_of(pod).is_some_and(|place| place.role == Role::Ps);
            let alive = self.progressed.filter(|_| is_a_server).map_or(agent.heard, |time| time.max(agent.heard));
            self.roster.standing(pod) == PodPhase::Leaving
                || self.listening_since.is_some_and(|since| clock.reached(since.max(alive) + patience))
        });
        for pod in Vec::from_iter(lost.map(|(pod, _)| pod.clone())) {
            self.lose(&pod, now);
        }
        self.agents.retain(|pod, agent| {
            self.roster.pods.contains_key(pod) || agent.lost_since.is_none_or(|since| !clock.reached(since + AFTERLIFE))
        });
    }

    /// The servers come first, since the chief's failure may be only the echo of one of theirs.
    pub(super) fn take_outcomes(&mut self, now: Instant) {
        for (place, pod) in self.seats.clone() {
            let Some(agent) = self.agents.get(&pod).filter(|_| !self.has_ended()) else { continue };
            let was_running = agent.duty.as_ref().is_some_and(|duty| duty.stage == Stage::Run);
            let Some(outcome) = agent.outcome().cloned() else { continue };
            match &outcome {
                Outcome::Succeeded if place == TaskId::CHIEF => self.activity = Activity::Trained,
                Outcome::Failed(_) if was_running && place == TaskId::CHIEF && self.awaits_a_server(agent.ended) => {
                    continue;
                }
                Outcome::Failed(failure) if was_running => self.handle_failure(place, &pod, failure.clone(), now),
                _ => {}
            }
            if place.role == Role::Ps && outcome != Outcome::Succeeded {
                self.restart_after(Role::Ps, LossReason::Closed);
            }
            self.agents.entry(pod).and_modify(|it| (it.duty, it.is_done) = (None, outcome == Outcome::Succeeded));
        }
        let chief = self.seats.get(&TaskId::CHIEF);
        for (_, agent) in self.agents.iter_mut().filter(|(pod, agent)| Some(*pod) != chief && agent.outcome().is_some())
        {
            agent.duty = None;
        }
    }

    pub(super) fn watch_for_a_hang(&mut self, now: Instant) {
        let is_running = self.stage_of_the_chief() == Some(Stage::Run);
        let training = self.seats.keys().filter(|place| place.role != Role::Evaluator);
        let running = training.filter_map(|&place| self.agent_in(place).filter(|agent| agent.duty.is_some()));
        let quiet = running.map(|agent| agent.begun().map_or(Duration::ZERO, |report| report.quiet)).min();
        self.calm_since = self.calm_since.or(Some(now)).filter(|_| is_running && quiet < Some(LULL));
        let is_further = self.shards.is_none() || self.charge.is_none_or(|charge| self.shards > charge.shards);
        if is_further && self.calm_since.is_some_and(|since| now >= since + MEMORY) {
            self.restarts = 0;
        }
        let (limit, has_workers) = (self.settings.hang_timeout, self.seats.keys().any(|it| it.role == Role::Worker));
        if is_running && has_workers && !limit.is_zero() && quiet >= Some(limit) {
            let cause = Cause::WorkerHung(None, format!("no task has done anything for {limit:.0?} (see hangTimeout)"));
            self.charge = Some(Charge { time: now, shards: self.shards });
            self.apply(cause.clone(), self.prescribe(&cause, false, false));
            self.stop(|place| place.role != Role::Evaluator, false);
        }
    }

    /// What `is_spared` is never charged, though a rule may still end the job for it.
    pub(super) fn prescribe(&self, cause: &Cause, may_grow: bool, is_spared: bool) -> Remedy {
        let given = Circumstances {
            rules: &self.settings.rules,
            step: Step(0),
            has_stepped: false,
            may_grow,
            has_restarts_left: self.restarts < self.max_restarts(),
            max_restarts: self.max_restarts(),
            max_repeats: None,
        };
        match History::default().prescribe(cause, given) {
            Remedy::Restart | Remedy::FailExhausted if is_spared => Remedy::Resume,
            remedy => remedy,
        }
    }

    /// Carries out the coordinator's part of `remedy`, and tells the owner.
    pub(super) fn apply(&mut self, cause: Cause, remedy: Remedy) {
        if remedy == Remedy::Restart {
            (self.restarts, self.calm_since) = (self.restarts + 1, None);
        }
        if let Some(failed) = remedy.ending(&cause, self.max_restarts()) {
            self.activity = failed;
        }
        if let Some(agent) = cause.pod().filter(|_| remedy.replaces_the_pod()).and_then(|pod| self.agents.get_mut(pod))
        {
            (agent.dismissal, agent.is_mourned) = (Some(cause.to_string()), true);
        }
        self.notices.push_back(Notice::Happened { round: self.latest, cause, remedy });
    }

    /// A worker's failure is charged only if its place has failed lately, with no shard done since.
    fn handle_failure(&mut self, place: TaskId, pod: &PodName, failure: Failure, now: Instant) {
        let last = self.failures.insert(place, (now, self.shards));
        let is_repeated = last.is_some_and(|(time, shards)| {
            now < time + MEMORY && (self.shards == shards || place.role == Role::Evaluator)
        });
        let cause = match failure.is_hang {
            true => Cause::WorkerHung(Some(pod.clone()), format!("in pod {pod}, {failure}")),
            false => Cause::WorkerFailed(pod.clone(), failure),
        };
        let began = self.duty_in(place).map(|duty| duty.since);
        let is_in_a_wave = self.charge.is_some_and(|charge| began < Some(charge.time) && now < charge.time + WAVE);
        let is_spared = is_in_a_wave || place.role == Role::Evaluator || (place.role == Role::Worker && !is_repeated);
        let remedy = self.prescribe(&cause, self.roster.pods.get(pod).is_some_and(|it| it.may_grow), is_spared);
        if remedy.is_charged() {
            self.charge = Some(Charge { time: now, shards: self.shards });
        }
        let rest = if place.role == Role::Evaluator { REST.1 } else { REST.0 };
        self.agents.entry(pod.clone()).and_modify(|agent| agent.rests_until = is_repeated.then(|| now + rest));
        self.apply(cause, remedy);
    }

    fn lose(&mut self, pod: &PodName, now: Instant) {
        let place = self.place_of(pod);
        self.stop(|it| Some(it) == place, false); // In case it comes back.
        let Some(agent) = self.agents.get_mut(pod) else { return };
        agent.lost_since = Some(now);
        let Some(place) = place else { return };
        // A chief that has only lost its line to here would train on.
        let may_live = place == TaskId::CHIEF && self.roster.standing(pod) != PodPhase::Leaving;
        let sign =
            if agent.is_overdue || may_live { LossReason::Silent(now - agent.heard) } else { LossReason::Closed };
        if !agent.is_mourned && !self.roster.halted {
            self.apply(Cause::PodLost(Some(pod.clone()), sign), Remedy::Resume);
        }
        self.seats.remove(&place);
        self.restart_after(place.role, sign);
    }

    /// gRPC waits for ever on a peer that has gone without closing its connections. And a chief that is only cut off
    /// must lose its variables, or it would go on saving them.
    fn restart_after(&mut self, role: Role, sign: LossReason) {
        let roles: &[Role] = match (role, sign) {
            (Role::Ps, LossReason::Closed) | (Role::Worker, LossReason::Silent(_)) => &[Role::Chief],
            (Role::Ps, LossReason::Silent(_)) => &[Role::Chief, Role::Worker],
            (Role::Chief, LossReason::Silent(_)) => &[Role::Ps],
            _ => &[],
        };
        self.stop(|place| roles.contains(&place.role), false);
    }

    /// Whether some server has not shown that it was alive at that time.
    fn awaits_a_server(&self, time: Option<Instant>) -> bool {
        let mut servers = self.seats.keys().filter(|place| place.role == Role::Ps);
        servers.any(|&place| self.agent_in(place).is_some_and(|server| Some(server.heard) <= time))
    }

    fn max_restarts(&self) -> u32 {
        self.settings.max_restarts.unwrap_or(defaults::MAX_RESTARTS)
    }
}
