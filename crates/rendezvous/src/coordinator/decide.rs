//! The coordinator's pass over its state: when a round stops, and what follows from that.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{
    Coordinator,
    hang::{self, Verdict},
    health::Health,
    membership::choose,
    resize::little_at_stake,
    round::{Current, Seat},
};
use crate::{
    Activity, Cause, Notice, PodName, PodPhase, Progress, Remedy, Round, Stage, Step, clock::Clock,
    remedy::Circumstances,
};

/// Before a failure ends the job, this long is left for a loss that would explain it to show.
const BENEFIT_OF_DOUBT: Duration = Duration::from_millis(500);
/// An agent that is gone is remembered for this long, in case its container turns out to have failed.
const MEMORY: Duration = Duration::from_secs(60);

impl Coordinator {
    pub(super) fn decide(&mut self, now: Instant) {
        let mut clock = Clock::at(now);
        if !self.has_failed() {
            self.review_strategy();
            self.continue_exam(now);
            self.note_restart(now);
            self.supervise(&mut clock);
        }
        self.review_agents(&mut clock);
        if !self.has_failed() {
            let waiting = if self.current.is_none() { self.try_to_start(&mut clock).err() } else { None };
            self.begin_exam(now);
            self.activity = match waiting {
                Some(Activity::Waiting(_) | Activity::Gathering) if self.exam.is_some() => Activity::Checking,
                waiting => waiting.unwrap_or_else(|| self.describe_round(&mut clock)),
            };
        }
        self.review_snapshots(&mut clock);
        self.timeout = clock.next;
    }

    /// Deals with a pod that was found at fault while no round ended.
    pub(super) fn announce(&mut self, cause: Cause) {
        let remedy = self.prescribe(&cause, &Progress::default(), false);
        self.apply(self.latest, cause, remedy, &Progress::default());
    }

    pub(super) fn prescribe(&self, cause: &Cause, progress: &Progress, may_grow: bool) -> Remedy {
        let given = Circumstances {
            rules: &self.settings.rules,
            step: self.account.step(progress),
            has_stepped: self.account.has_stepped(),
            may_grow,
            has_restarts_left: self.account.restarts < self.max_restarts(),
            max_restarts: self.max_restarts(),
            max_repeats: self.settings.max_repeats,
        };
        self.history.prescribe(cause, given)
    }

    /// Carries out the coordinator's part of `remedy`, and tells the owner, who has the pods and nodes.
    pub(super) fn apply(&mut self, round: Round, cause: Cause, remedy: Remedy, progress: &Progress) {
        if remedy == Remedy::Restart {
            self.account.charge();
            self.charged_round = self.charged_round.max(Some(round));
        }
        if let Some(failed) = remedy.ending(&cause, self.max_restarts()) {
            self.activity = failed;
        }
        if let Some(agent) = cause.pod().filter(|_| remedy.replaces_the_pod()).and_then(|pod| self.agents.get_mut(pod))
        {
            agent.health = Health::Dismissed(cause.to_string());
        }
        self.notices.push_back(Notice::Interrupted { round, cause, remedy, lost_steps: progress.unsaved_steps() });
    }

    fn may_grow(&self, cause: &Cause) -> bool {
        let listing = self.roster.as_ref().zip(cause.pod()).and_then(|(roster, pod)| roster.pods.get(pod));
        listing.is_some_and(|listing| listing.may_grow)
    }

    /// Stops the current round when it must or should stop, and closes it once it has.
    fn supervise(&mut self, clock: &mut Clock) {
        let Some(mut round) = self.current.take() else { return };
        round.find_losses(self, clock);
        if round.has_succeeded() {
            return self.account.finish(round.number, &round.progress);
        }
        if !round.is_stopping() {
            self.steer(&mut round, clock);
            if round.plan.is_some() {
                self.mark_retirements(&mut round, clock.now);
            }
        }
        if round.is_stopping() {
            // A closed connection counts as a loss only now that there is a second sign.
            round.find_losses(self, clock);
            self.call_off_retirements(&mut round);
        }
        for seat in round.taken().filter(|seat| seat.lost.is_some()) {
            if let Some(agent) =
                self.agents.get_mut(&seat.pod).filter(|agent| !agent.is_heard(&self.settings, clock.now))
            {
                agent.lost_since.get_or_insert(clock.now);
            }
        }

        if round.is_stopping() && round.has_ended() {
            let cause = if self.is_halted() { Cause::Halted } else { round.diagnose() };
            if self.account.is_progress(&round.progress) {
                self.history.forget_free_restarts();
            }
            let remedy = self.prescribe(&cause, &round.progress, self.may_grow(&cause));
            let is_fatal = remedy.is_charged() && remedy != Remedy::Restart;
            if !is_fatal || clock.reached(round.since + BENEFIT_OF_DOUBT) {
                self.history.record(
                    &cause,
                    self.account.step(&round.progress),
                    round.progress.saved_steps > Some(Step(0)),
                    clock.now,
                );
                if self.history.count_free_restart(&cause, remedy, &self.settings.rules) {
                    self.free_round = Some(round.number);
                    self.history.delay_free_restart(clock.now);
                }
                if round.has_unreported_start() {
                    self.account.interrupt_unreported(round.number, &round.progress);
                } else {
                    self.account.interrupt(round.number, &round.progress);
                }
                if round.progress.steps > Step(0) || round.progress.snapshot_step.is_some() {
                    self.account.was_stop_planned = !cause.is_incident();
                    self.custody.trainers = round.taken().map(|seat| seat.pod.clone()).collect();
                }
                self.suspect(&round, &cause);
                self.count_outgrown(&round);
                return self.apply(round.number, cause, remedy, &round.progress);
            }
        }
        self.current = Some(round);
    }

    /// Sets the stage of a round that is not yet stopping.
    fn steer(&mut self, round: &mut Current, clock: &mut Clock) {
        let leaver = round.taken().find(|seat| seat.is_leaving()).map(|seat| Cause::PodLeft(seat.pod.clone()));
        round.halted_since = round.halted_since.or(Some(clock.now)).filter(|_| self.is_halted());
        let leaver = leaver.or(round.halted_since.map(|_| Cause::Halted));
        if round.is_broken() {
            let by_a_fault = round.taken().any(|seat| seat.lost.is_some() && !seat.leaving);
            return round.stop(leaver.filter(|_| !by_a_fault), clock.now);
        }

        match hang::judge(round, self.settings.hang_timeout) {
            Some(Verdict::Hung(cause)) => {
                round.hang = Some(cause);
                return round.stop(None, clock.now);
            }
            Some(Verdict::Stalled(story)) => {
                if round.stall.replace(story.clone()).is_none() {
                    self.notices.push_back(Notice::Warning("Stalled", story));
                }
            }
            None => round.stall = None,
        }

        // Workers that are stuck will never reach the moment that a halt waits for.
        if let Some(since) = round.halted_since
            && (round.stall.is_some() || clock.reached(since + self.settings.resize_deadline))
        {
            return round.stop(Some(Cause::Halted), clock.now);
        }

        self.watch_for_stragglers(round);

        let is_outgrown = self.is_outgrown(round);
        let size = if leaver.is_none() { self.better_size(round, is_outgrown, clock) } else { None };
        round.resize = size.map(|size| (size, round.resize.map_or(clock.now, |(_, since)| since)));
        let (cause, urgent) = match (leaver, round.resize) {
            (Some(cause), _) => (cause, true),
            (None, Some((to, since))) => {
                let is_urgent = is_outgrown || clock.reached(since + self.settings.resize_deadline);
                (Cause::Resize { from: round.size(), to }, is_urgent)
            }
            (None, None) => return round.stage = Stage::Run,
        };

        let is_paused = round.stage != Stage::Run && round.taken().any(|seat| seat.work.progress.paused);
        round.progress.paused = is_paused;
        let has_saved = self.account.has_saved() || round.progress.saved_steps.is_some();
        if !urgent && !little_at_stake(&round.progress, clock.now - round.since, has_saved) {
            return round.stage = Stage::AwaitSave;
        }
        // Two phases, so that no save begins on one pod while another is being stopped.
        let is_still = |seat: &Seat| {
            let unheard = !self.agents[&seat.pod].is_heard(&self.settings, clock.now);
            seat.work.held || seat.work.outcome.is_some() || (urgent && unheard)
        };
        if matches!(round.stage, Stage::Hold { .. }) && round.taken().all(is_still) {
            round.stop(Some(cause), clock.now);
        } else {
            round.stage = Stage::Hold { urgent };
        }
    }

    fn mark_retirements(&self, round: &mut Current, now: Instant) {
        let candidates = self.candidates(Some(round), now);
        let stayers = choose(candidates.clone(), &self.bounds()).unwrap_or(candidates);
        let stayers = BTreeSet::from_iter(stayers.into_iter().map(|candidate| candidate.pod));
        for seat in round.seats.iter_mut().flatten() {
            seat.retires = !stayers.contains(&seat.pod);
            seat.is_unwanted = self.is_unwanted(&seat.pod);
        }
    }

    /// A round stays open while its pods hand over, which may be until the edit that they wait for is undone.
    fn call_off_retirements(&self, round: &mut Current) {
        let Some(roster) = &self.roster else { return };
        for seat in round.seats.iter_mut().flatten().filter(|seat| seat.is_unwanted) {
            seat.retires = roster.standing(&seat.pod) != PodPhase::Started;
        }
    }

    /// The size of the round that should replace a healthy one, if there is one to be had.
    fn better_size(&mut self, round: &Current, is_outgrown: bool, clock: &mut Clock) -> Option<u32> {
        let bounds = self.bounds();
        let chosen = choose(self.candidates(Some(round), clock.now), &bounds).ok().filter(|chosen| {
            let same = chosen.len() == round.seats.len() && chosen.iter().all(|it| self.is_seated_in(round, &it.pod));
            (!same || self.is_outdated(round))
                && !self.rulings.bar_rounds()
                && !round.has_vacancies()
                && !round.is_finishing()
        });
        let is_superseded = |seat: &Seat| self.is_superseded(&seat.pod);
        let gives_way =
            (is_outgrown || round.taken().any(is_superseded)) && !round.has_vacancies() && !round.is_finishing();
        let Some(size) = chosen.as_ref().map(|chosen| chosen.len() as u32).or(gives_way.then(|| round.size())) else {
            self.gathering_since = None;
            return None;
        };
        let awaits_others =
            size > round.size() && chosen.is_some_and(|it| self.awaits_others(&it, &bounds, Some(round), clock));
        (round.resize.is_some() || !awaits_others).then_some(size)
    }

    /// Finds the idle agents that are out of reach, and forgets those that are long gone.
    fn review_agents(&mut self, clock: &mut Clock) {
        let (round, roster) = (self.current.as_ref(), self.roster.as_ref());
        self.agents.retain(|pod, agent| {
            if round.is_some_and(|round| agent.seat.is_some_and(|(number, _)| number == round.number)) {
                return true;
            }
            if clock.reached(agent.heard + self.settings.heartbeat_timeout) {
                agent.lost_since.get_or_insert(clock.now);
            }
            let needed = roster.is_some_and(|roster| roster.pods.contains_key(pod))
                || round.is_some_and(|round| round.taken().any(|seat| seat.pod == *pod));
            agent.connected || needed || !clock.reached(agent.heard + MEMORY)
        });
    }

    fn describe_round(&self, clock: &mut Clock) -> Activity {
        let Some(round) = &self.current else { return Activity::Gathering };
        let last_heard = round.taken().map(|seat| self.agents[&seat.pod].heard).max().unwrap_or(clock.now);
        match round.stage {
            _ if clock.reached(last_heard + self.settings.heartbeat_timeout) => Activity::Unheard,
            Stage::Stop { .. } => {
                Activity::Stopping { planned: round.plan.as_ref().is_some_and(|plan| !plan.is_incident()) }
            }
            _ if round.has_vacancies() => Activity::Reconnecting,
            _ => Activity::Training {
                pods: round.size(),
                world_size: round.world_size,
                resize_to: round.resize.map(|(size, _)| size),
            },
        }
    }

    pub(super) fn is_seated_in(&self, round: &Current, pod: &PodName) -> bool {
        self.agents[pod].seat.is_some_and(|(number, _)| number == round.number)
    }
}
