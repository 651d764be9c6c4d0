//! Pods that fail or cannot be created: counts each failure once, and delays the replacements.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use flexor_api::ElasticJobStatus;
use flexor_rendezvous::{ContainerFailure, Host, PodName};

use super::{backoff::Backoff, out_of_memory, pass::Pass};
use crate::pod::{PodProblem, PodState, PodView, ProblemKind};

const REFUSAL_RETRY: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct PodFailures {
    /// The failed pods that have been recorded, and may be deleted.
    recorded: BTreeSet<PodName>,
    /// The first pod id after the last counted failure. If an older pod fails too, that is the same failure.
    first_fresh_id: u64,
    backoff: Backoff,
    /// The latest failure to create or keep a pod.
    problem: Option<PodProblem>,
}

impl PodFailures {
    /// Reports newly failed pods to the coordinator and extends the backoff, unless their failure `is_excused`.
    pub fn record_pod_failures(&mut self, pass: &Pass<'_>, status: &ElasticJobStatus, host: &Host, is_excused: bool) {
        for pod in pass.pods.iter().filter(|pod| !pod.deleting) {
            let (PodState::Failed(ContainerFailure { how, .. }) | PodState::Disrupted(how)) = &pod.state else {
                continue;
            };
            if !self.recorded.insert(pod.name.clone()) || is_excused {
                continue;
            }
            let is_new_failure = pod.id >= self.first_fresh_id;
            if let PodState::Failed(failure) = &pod.state {
                let may_grow = out_of_memory::next_limit(pass.job, status, pod).is_some();
                host.update(|it| it.handle_pod_failure(&pod.name, failure.clone(), may_grow, is_new_failure));
            }
            if is_new_failure {
                self.first_fresh_id = status.next_pod_id;
                let (had_a_seat, step) = host.update(|it| (it.has_had_a_seat(&pod.name), it.job_progress().steps.0));
                let was_disrupted = had_a_seat && matches!(pod.state, PodState::Disrupted(_));
                self.backoff.record(step, was_disrupted, pass.now.instant);
                self.problem = Some(PodProblem::new(ProblemKind::PodsFailing, format!("pod {} {how}", pod.name)));
            }
        }
    }

    pub fn has_recorded(&self, pod: &PodName) -> bool {
        self.recorded.contains(pod)
    }

    /// Forgets the failed pods that are no longer among `pods`.
    pub fn forget_deleted(&mut self, pods: &[PodView]) {
        let present = BTreeSet::from_iter(pods.iter().map(|pod| &pod.name));
        self.recorded.retain(|pod| present.contains(pod));
    }

    /// Notes that the API server refused a pod or a Service, and returns when to try again.
    pub fn handle_refusal(&mut self, problem: PodProblem, now: Instant) -> Duration {
        self.problem = Some(problem);
        self.backoff.wait(REFUSAL_RETRY, now);
        REFUSAL_RETRY
    }

    /// A new pod shows that a refusal is over. It does not show that pods have stopped failing.
    pub fn handle_created(&mut self) {
        self.problem.take_if(|problem| problem.kind != ProblemKind::PodsFailing);
    }

    pub fn problem(&self) -> Option<&PodProblem> {
        self.problem.as_ref()
    }

    pub fn problem_kind(&self) -> Option<ProblemKind> {
        self.problem().map(|problem| problem.kind)
    }

    pub fn clear_problem(&mut self) {
        self.problem = None;
    }

    pub fn clear_problem_of(&mut self, kind: ProblemKind) {
        self.problem.take_if(|problem| problem.kind == kind);
    }

    /// How long until pods may be created again.
    pub fn backoff_left(&self, now: Instant) -> Duration {
        self.backoff.left(now)
    }

    /// Lets pods be created at once, as if none had failed.
    pub fn reset_backoff(&mut self) {
        self.backoff = Backoff::default();
        self.problem = None;
    }
}
