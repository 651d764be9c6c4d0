//! One pass over a job that has not ended: instruct its coordinator, take the news, judge, and staff.

use std::{collections::BTreeSet, time::Duration};

use flexor_api::{ConditionType, ElasticJob, Phase};
use flexor_brain::Lesson;
use flexor_rendezvous::{Activity, AgentState, ContainerFailure, PodName, Roster, Round, Settings, View};

use super::{
    Actions, LiveJob, Now, REFRESH, advice, aftermath,
    claim::Facts,
    fleet::{Fleet, Limits},
    is_suspended, placement, requests,
    status::Recorder,
    storing::{is_needed, storing},
};
use crate::pod::{PodState, PodView, Trouble};

/// Rounds are reserved this many ahead, once fewer than half as many are left.
const RESERVE: u64 = 100;

/// What holds throughout one pass over a job that has not ended.
struct Pass<'a> {
    job: &'a ElasticJob,
    pods: &'a [PodView],
    now: Now,
    is_suspended: bool,
    has_succeeded: bool,
    /// Why the spec's strategy cannot be used.
    refusal: Option<String>,
}

impl LiveJob {
    /// `own` is as the user wrote it, and `job` has the sizes that are in force.
    pub(super) fn steer(
        &mut self,
        own: &ElasticJob,
        job: &ElasticJob,
        pods: &[PodView],
        now: Now,
        actions: &mut Actions,
    ) {
        let before = self.host.update(|coordinator| coordinator.view());
        // Its pods may have found room, and begun to train, since it was told to give way.
        let has_started = before.round.0 > self.status.round || self.may_hold_work(pods);
        self.claimant.gives_way.take_if(|_| has_started);
        let pass = Pass {
            job,
            pods,
            now,
            is_suspended: is_suspended(job),
            has_succeeded: pods.iter().any(|pod| pod.state == PodState::Succeeded),
            refusal: self.verdict.refusal(&own.spec),
        };
        let is_at_quota = self.trouble.as_ref().is_some_and(|trouble| trouble.reason == "QuotaExceeded");
        let limits = Limits { avoided: &self.avoided(&pass), is_at_quota, is_refused: pass.refusal.is_some() };
        let fleet = Fleet::sort(job, &self.status, pods, &before, limits);
        let late_failure = self.late_failure(job, pods, &before).filter(|_| !pass.is_suspended);

        self.instruct(&pass, &fleet, late_failure.is_some());
        let view = self.take_news(&pass, &fleet, actions);
        self.judge(&pass, &fleet, &view, late_failure, actions);
        if job.spec.has_servers() && !pass.is_suspended {
            self.tend_the_servers(own, &pass, &view, actions);
        }
        if !pass.is_suspended {
            actions.claim = self.claimant.claim(Facts {
                job: own,
                sized: job,
                status: &self.status,
                fleet: &fleet,
                gauge: &self.gauge,
                avoided: limits.avoided,
                size_constraints: &self.host.update(|coordinator| coordinator.size_constraints()),
                has_started: has_started || self.status.phase == Phase::Running,
                setback: self.trouble.as_ref().map(|trouble| trouble.reason),
                now,
            });
        }
        self.staff(&pass, &fleet, &view, actions);
    }

    /// Tells the coordinator of the spec, the pods and their failures.
    fn instruct(&mut self, pass: &Pass<'_>, fleet: &Fleet<'_>, has_failed_late: bool) {
        let halted = pass.is_suspended || pass.has_succeeded || self.claimant.gives_way.is_some();
        if pass.is_suspended {
            self.finishing.clear();
        }
        self.mourn(pass.job, pass.pods, halted || has_failed_late || !self.finishing.is_empty(), pass.now);
        let next_round = self.host.update(|coordinator| {
            let persist = requests::open_persist(pass.job, &self.status);
            coordinator.set_settings(Settings { persist, ..Settings::from(&pass.job.spec) });
            let roster = fleet.roster(pass.job, &self.status, &self.topology, halted);
            coordinator.set_roster(Roster { routes: self.routes.clone(), ..roster });
            coordinator.next_round()
        });
        if next_round.0 + RESERVE / 2 > self.status.reserved_rounds {
            self.status.reserved_rounds = next_round.0 - 1 + RESERVE;
        }
    }

    /// Records what the coordinator has to say, and returns its view.
    fn take_news(&mut self, pass: &Pass<'_>, fleet: &Fleet<'_>, actions: &mut Actions) -> View {
        let (&Pass { job, pods, now, .. }, round_metrics) =
            (pass, self.host.update(|coordinator| coordinator.round_metrics()));
        let (view, job_progress, notices) = self.host.observe();
        let mut recorder = Recorder { status: &mut self.status, events: Vec::new(), now };
        let known = Vec::from_iter(pods.iter().chain(&self.departed));
        for notice in notices {
            actions.lessons.extend(self.gauge.handle_notice(&notice, recorder.status));
            actions.ban.extend(aftermath::follow_up(&mut recorder, notice, job, &known, &self.surroundings));
        }
        aftermath::record_ends(&mut recorder, &known);
        self.squeeze.watch(&mut recorder, job, fleet, self.trouble.as_ref());
        recorder.record_progress(&view, &job_progress);
        recorder.record_checkpoints(&view.checkpoints, self.path_problem.as_deref());
        if let Some(answer) = view.checkpoints.persisted.clone() {
            recorder.record_persist(answer);
        }
        let storing = storing(job, pods, &view);
        recorder.record_storing(job, &storing, &view);
        if pass.is_suspended && !storing.is_empty() && recorder.status.phase != Phase::Suspended {
            // The clock of `activeDeadlineSeconds` stops at once.
            recorder.status.start_time = None;
            recorder.set(ConditionType::Running, Some(false), "Suspending", "the latest snapshot is being stored");
        } else {
            recorder.record_suspension(pass.is_suspended);
        }
        recorder.record_strategy_refusal(pass.refusal.as_deref().or(view.strategy_refusal.as_deref()));

        let seated = pods.iter().filter(|pod| view.pods.get(&pod.name) == Some(&AgentState::Seated));
        let nodes = BTreeSet::from_iter(seated.map(|pod| &pod.details.node)).len() as u32;
        actions.lessons.extend(self.gauge.watch(recorder.status, round_metrics, nodes, now.instant));
        actions.events.append(&mut recorder.events);
        view
    }

    /// Ends the job, or says what it is doing and what it lacks.
    fn judge(
        &mut self,
        pass: &Pass<'_>,
        fleet: &Fleet<'_>,
        view: &View,
        late_failure: Option<String>,
        actions: &mut Actions,
    ) {
        let &Pass { job, pods, now, is_suspended, has_succeeded, .. } = pass;
        let mut recorder = Recorder { status: &mut self.status, events: Vec::new(), now };
        let deadline = job.spec.active_deadline_seconds.map(|seconds| Duration::from_secs(seconds.into()));
        let overdue = deadline.filter(|&deadline| actions.is_due(recorder.status.start_time.as_ref(), deadline, now));
        if let Activity::Failed(reason, why) = &view.activity {
            recorder.finish(Err((reason, why.clone())));
        } else if let Some(why) = pass.refusal.clone().filter(|_| view.round == Round(0) && !is_suspended) {
            recorder.finish(Err(("StrategyRefused", why)));
        } else if let Some(why) = self.path_problem.clone().filter(|_| view.round == Round(0) && !is_suspended) {
            recorder.finish(Err(("CheckpointPathRefused", why)));
        } else if let Some(why) = late_failure {
            recorder.finish(Err(("CommandFailed", why)));
        } else if has_lost_its_end(pods, view) {
            let why = "training succeeded, but its pods were stopped before the last snapshot was in storage";
            recorder.finish(Err(("SnapshotLost", why.into())));
        } else if has_succeeded && !is_finishing(pods, view) {
            recorder.finish(Ok(()));
            actions.lessons.push(Lesson::Success { steps: recorder.status.step });
        } else if let Some(deadline) = overdue {
            let why = format!("the job ran for longer than its activeDeadlineSeconds of {}", deadline.as_secs());
            recorder.finish(Err(("DeadlineExceeded", why)));
        } else if !is_suspended {
            recorder.record_activity(view, fleet.lacks_an_successor);
            if !has_succeeded && (view.activity != Activity::Reconnecting || recorder.status.phase != Phase::Running) {
                let queued = self.claimant.gives_way.as_ref().map(|why| Trouble {
                    reason: "Queued",
                    message: format!("the job leaves the room to one that can start. It {why}"),
                });
                let lack = queued.or_else(|| advice::missing_pods(job, fleet, view, self.trouble.as_ref(), now.wall));
                let lack = lack.or_else(|| self.trouble.clone().filter(|it| it.reason == "ServiceRefused"));
                self.trouble.take_if(|_| lack.is_none());
                recorder.record_lack(lack);
                let notes = advice::ignored_settings(job, view, &self.topology, self.claimant.absence.as_deref());
                recorder.record_ignored(&[&self.idle_settings[..], &notes].concat());
            }
        }
        match recorder.status.phase.is_finished() {
            true => recorder.drop_the_plan(),
            false if is_suspended || view.activity != Activity::Reconnecting => recorder.review_moves(job, fleet, pods),
            false => {}
        }
        actions.events.append(&mut recorder.events);
    }

    /// Does what only a parameter-server job needs. `own` is as the user wrote it.
    fn tend_the_servers(&mut self, own: &ElasticJob, pass: &Pass<'_>, view: &View, actions: &mut Actions) {
        let is_wrong = |(place, pod): &(_, _)| self.routes.get(place).is_none_or(|route| route.pod != *pod);
        actions.route = view.places.clone().into_iter().filter(is_wrong).collect();

        let mut recorder = Recorder { status: &mut self.status, events: Vec::new(), now: pass.now };
        self.sizer.watch(&mut recorder, own, pass.pods, self.host.update(|coordinator| coordinator.server_load()));
        actions.events.append(&mut recorder.events);
    }

    /// Chooses the pods to end and to make.
    fn staff(&mut self, pass: &Pass<'_>, fleet: &Fleet<'_>, view: &View, actions: &mut Actions) {
        let &Pass { job, pods, now, .. } = pass;
        let holds_back = pass.is_suspended || self.claimant.gives_way.is_some();
        let is_storing = !storing(job, pods, view).is_empty();
        let is_held_back = |pod: &PodView| holds_back && !(is_storing && is_needed(pod, view));
        let to_clear = |pod: &&PodView| !pod.deleting && (is_held_back(pod) || self.mourned.contains(&pod.name));
        actions.delete = pods.iter().filter(to_clear).map(|pod| pod.name.clone()).collect();
        if !pass.is_suspended {
            actions.wake_in(REFRESH);
        }
        if holds_back {
            self.trouble.take_if(|trouble| trouble.reason == "QuotaExceeded");
            return;
        }
        actions.delete.extend(fleet.unwanted(view, now.instant));
        let backoff = self.backoff.left(now.instant);
        actions.wake_in(backoff);
        let has_trained = pass.has_succeeded || (view.activity == Activity::Trained && is_finishing(pods, view));
        let awaits_a_size = pods.is_empty() && self.claimant.awaits_a_size(job, &self.status);
        if backoff.is_zero() && !has_trained && pass.refusal.is_none() && !awaits_a_size {
            let (unseen, avoided) = (Vec::from_iter(self.unseen.iter().map(|(pod, _)| pod)), self.avoided(pass));
            actions.create = fleet.missing(job, &self.status, &unseen, &avoided, &mut self.claimant.nodes);
        }
    }

    /// Whether a pod is left that has trained. A new coordinator knows of none, so one that ran by then counts too.
    fn may_hold_work(&self, pods: &[PodView]) -> bool {
        let stopped = self.status.condition(ConditionType::Running).map(|it| it.last_transition_time.0);
        let ran_by_then = |pod: &PodView| matches!(pod.state, PodState::Running(since) if Some(since) <= stopped);
        let mut living = pods.iter().filter(|pod| !pod.deleting && !pod.state.has_ended());
        match self.status.phase {
            Phase::Recovering => {
                self.host.update(|it| living.any(|pod| ran_by_then(pod) || it.has_had_a_seat(&pod.name)))
            }
            phase => phase == Phase::Running,
        }
    }

    /// The nodes that new pods keep off.
    fn avoided(&self, pass: &Pass<'_>) -> Vec<String> {
        let mut nodes = self.surroundings.avoided(&self.status, pass.now.wall);
        nodes.extend(BTreeSet::from_iter(placement::shunned(&self.status, pass.pods)));
        nodes
    }

    /// How the command of a pod failed or was cut short, after the training that it took part in had succeeded.
    fn late_failure(&mut self, job: &ElasticJob, pods: &[PodView], view: &View) -> Option<String> {
        let has_trained = |pod: &PodName| view.pods.get(pod) == Some(&AgentState::Finished { trained: true });
        self.finishing.retain(has_trained);
        pods.iter().filter(|pod| has_trained(&pod.name)).find_map(|pod| {
            let how = match &pod.state {
                PodState::Succeeded => return None,
                PodState::Failed(death) if !pod.deleting => &death.how,
                PodState::Running(_) if !pod.deleting => {
                    let pool = job.spec.replica_specs.get(&pod.pool);
                    self.finishing.extend(pool.filter(|pool| !pool.command_is_worker()).map(|_| pod.name.clone()));
                    return None;
                }
                _ if self.finishing.contains(&pod.name) => "was stopped before its command had ended",
                _ => return None,
            };
            Some(format!("after training had succeeded, pod {} {how}", pod.name))
        })
    }

    /// Charges the pods that have ended badly, unless they are `excused`, and delays their replacements.
    fn mourn(&mut self, job: &ElasticJob, pods: &[PodView], excused: bool, now: Now) {
        for pod in pods.iter().filter(|pod| !pod.deleting) {
            let (PodState::Failed(ContainerFailure { how, .. }) | PodState::Disrupted(how)) = &pod.state else {
                continue;
            };
            if !self.mourned.insert(pod.name.clone()) || excused {
                continue;
            }
            if let PodState::Failed(death) = &pod.state {
                let may_grow = placement::more_memory(job, &self.status, pod).is_some();
                self.host.update(|it| it.handle_pod_failure(&pod.name, death.clone(), may_grow, pod.id >= self.wave));
            }
            if pod.id >= self.wave {
                self.wave = self.status.next_pod_id;
                let (had_a_seat, step) =
                    self.host.update(|it| (it.has_had_a_seat(&pod.name), it.job_progress().steps.0));
                self.backoff.record(step, had_a_seat && matches!(pod.state, PodState::Disrupted(_)), now.instant);
                self.trouble = Some(Trouble { reason: "PodsFailing", message: format!("pod {} {how}", pod.name) });
            }
        }
    }
}

/// Whether all the pods that finished training have gone without storing its result.
fn has_lost_its_end(pods: &[PodView], view: &View) -> bool {
    let has_stored = |pod: &PodView| {
        pod.state == PodState::Succeeded && view.pods.get(&pod.name) == Some(&AgentState::Finished { trained: true })
    };
    view.is_end_unstored && !is_finishing(pods, view) && !pods.iter().any(has_stored)
}

/// Whether some pod that took part in training is still storing its result, or running the rest of its command.
fn is_finishing(pods: &[PodView], view: &View) -> bool {
    if view.is_end_unstored && pods.iter().any(|pod| !pod.state.has_ended() && view.storing.contains(&pod.name)) {
        return true;
    }
    // A coordinator that is newer than the end of training cannot tell which pods those are.
    let is_finished = |presence: &AgentState| matches!(presence, AgentState::Finished { .. });
    let knows = view.pods.values().any(is_finished);
    let mut living = pods.iter().filter(|pod| !pod.deleting && !pod.state.has_ended());
    living.any(|pod| view.pods.get(&pod.name).map_or(!knows && matches!(pod.state, PodState::Running(_)), is_finished))
}
