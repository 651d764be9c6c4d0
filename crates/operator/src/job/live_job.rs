//! One job's state in memory, and the order in which a pass over it applies the policies.

use std::time::Duration;

use flexor_api::{ElasticJob, ElasticJobStatus, Phase, ScalePlan};
use flexor_brain::Measurement;
use flexor_rendezvous::{Activity, Host, PodName, Route, TaskId, View};

use super::{
    actions::Actions,
    allocation::Allocation,
    autoscaler::RequestInputs,
    checkpoints, cleanup,
    completion::{self, Completion, Outcome},
    coordinator::JobCoordinator,
    incidents,
    node_avoidance::NodeAvoidance,
    pass::{Now, Pass},
    pod_failures::PodFailures,
    pod_set::{Constraints, PodSet},
    pod_tracker::{self, PodTracker},
    progress, readiness,
    remediation::Remediation,
    retry, safe_stop, scale_plan,
    scaling::Scaling,
    spec_checks::SpecChecks,
    status::StatusRecorder,
    suspension, timeline,
    topology::Topology,
};
use crate::{
    pod::{NewPod, PodProblem, PodView, ProblemKind},
    sized_job::sized,
};

/// How often a job that has not ended gets a pass, to update its step count.
pub const REFRESH: Duration = Duration::from_secs(5);

/// A job, as its owner keeps it in memory. The owner is the operator or `flexor local`.
///
/// A new owner needs only the job's status to carry on.
#[derive(Debug)]
pub struct LiveJob {
    recorder: StatusRecorder,
    coordinator: JobCoordinator,
    spec_checks: SpecChecks,
    tracker: PodTracker,
    failures: PodFailures,
    remediation: Remediation,
    scaling: Scaling,
    completion: Completion,
}

impl LiveJob {
    /// Takes a job over, and starts its coordinator on the current Tokio runtime.
    pub fn new(job: &ElasticJob, pods: &[PodView], now: Now) -> Self {
        let status = job.status.clone().unwrap_or_default();
        Self {
            coordinator: JobCoordinator::start(job, &status, pods, now),
            recorder: StatusRecorder::new(status, now),
            spec_checks: SpecChecks::default(),
            tracker: PodTracker::default(),
            failures: PodFailures::default(),
            remediation: Remediation::default(),
            scaling: Scaling::default(),
            completion: Completion::default(),
        }
    }

    /// Makes one pass over `job`, whose pods are `pods`, and returns what the owner must do.
    pub fn decide(&mut self, job: &ElasticJob, pods: &[PodView], now: Now) -> Actions {
        let mut actions = Actions::default();
        self.recorder.begin_pass(job, now);
        self.retry_if_requested(job, pods, now);
        self.scaling.update_sizes(&mut self.recorder, job, pods, &self.coordinator);

        let sized = sized(job, self.status());
        let pass = &Pass::new(job, &sized, pods, now);
        self.tracker.observe(pass);
        self.failures.forget_deleted(pods);
        pod_tracker::record_counts(&mut self.recorder.status, pass);

        if !self.status().phase.is_finished() {
            self.run(pass, &mut actions);
        }
        if self.status().phase.is_finished() {
            actions = Actions { ban: actions.ban, measurements: actions.measurements, ..Actions::default() };
            cleanup::clean_up(&mut self.recorder, pass, &self.coordinator, &mut actions);
        }
        Actions { events: self.recorder.take_events(), ..actions }
    }

    /// The job's coordinator.
    pub fn host(&self) -> &Host {
        self.coordinator.host()
    }

    /// The job's status, as of the last pass.
    pub fn status(&self) -> &ElasticJobStatus {
        &self.recorder.status
    }

    /// Takes the brain's answer to the job's request, or the reason why the brain is unavailable.
    pub fn handle_allocation(&mut self, allocation: Result<Allocation, String>) {
        self.scaling.autoscaler.handle_allocation(allocation);
    }

    /// Takes a new ScalePlan. The next pass applies or refuses it.
    pub fn handle_plan(&mut self, plan: ScalePlan) {
        self.scaling.handle_plan(plan);
    }

    /// Takes a sentence for each setting that the owner knows to have no effect.
    pub fn set_ignored_settings(&mut self, notes: Vec<String>) {
        self.spec_checks.ignored_by_owner = notes;
    }

    /// Takes the reason why checkpoints would be lost with the pods. A job that has had no round fails for it.
    pub fn set_path_problem(&mut self, problem: Option<String>) {
        self.spec_checks.path_problem = problem;
    }

    /// Takes the cluster's current list of bad nodes.
    pub fn set_node_avoidance(&mut self, avoidance: NodeAvoidance) {
        self.remediation.nodes = avoidance;
    }

    /// Takes the nodes' values for the label that `topologyKey` names.
    pub fn set_topology(&mut self, topology: Topology) {
        self.coordinator.topology = topology;
    }

    /// Takes the last known state of pods that no longer exist.
    pub fn handle_departed(&mut self, pods: Vec<PodView>) {
        self.tracker.handle_departed(pods);
    }

    /// Notes that a pod was created.
    pub fn handle_created(&mut self, pod: NewPod, now: Now) {
        self.handle_name_taken(&pod);
        self.tracker.handle_created(pod, now.instant);
        self.failures.handle_created();
    }

    /// Notes that a pod with this name exists, so that the name is not tried again.
    pub fn handle_name_taken(&mut self, pod: &NewPod) {
        let status = &mut self.recorder.status;
        status.next_pod_id = status.next_pod_id.max(pod.id + 1);
    }

    /// Notes that `task` has its address. Make another pass soon, because the task waits for that.
    pub fn handle_routed(&mut self, task: TaskId, route: Route) {
        self.coordinator.set_route(task, route);
        self.failures.clear_problem_of(ProblemKind::ServiceRefused);
    }

    /// Notes that a pod or an address could not be created, and returns when to try again.
    pub fn handle_refusal(&mut self, problem: PodProblem, now: Now) -> Duration {
        if problem.kind != ProblemKind::ServiceRefused {
            self.scaling.autoscaler.handle_pod_refused(&mut self.recorder.status);
        }
        self.failures.handle_refusal(problem, now.instant)
    }

    /// Notes that [`Self::status`] is stored, so the coordinator may use the rounds that it reserves.
    pub fn handle_stored(&self) {
        self.coordinator.confirm_reserved_rounds(self.status());
    }

    /// The pass over a job that has not ended. It may end the job.
    fn run(&mut self, pass: &Pass<'_>, actions: &mut Actions) {
        // Look at the pods.
        let before = self.coordinator.view();
        let has_started = self.coordinator.has_started(&before, self.status(), pass.pods);
        self.scaling.autoscaler.stop_yielding_if(has_started);
        self.spec_checks.check_strategy(&pass.original.spec);
        let avoided = self.remediation.nodes.avoided(self.status(), pass);
        let pod_set = self.classify_pods(pass, &before, &avoided);
        self.completion.observe(pass, &before);

        // Tell the coordinator, and record what it makes of that.
        self.instruct_coordinator(pass, &pod_set);
        let view = self.record_reports(pass, &pod_set, actions);

        // End the job, or say what it is doing.
        let outcome = self.completion.outcome(pass, &view, self.status(), &self.spec_checks, actions);
        match outcome {
            Some(outcome) => self.finish(outcome, actions),
            None => self.record_conditions(pass, &pod_set, &view),
        }
        scale_plan::review(&mut self.recorder, pass, &pod_set, &view);

        // Size it, and choose the pods to delete and to create.
        if !pass.is_suspended {
            self.manage_parameter_servers(pass, &view, actions);
            self.request_allocation(pass, &pod_set, &avoided, has_started, actions);
            actions.wake_in(REFRESH);
        }
        actions.delete = self.pods_to_delete(pass, &pod_set, &view);
        actions.create = self.pods_to_create(pass, &pod_set, &view, actions);

        progress::record_total_steps(&mut self.recorder.status, pass.job, self.scaling.step_timer.total_steps());
        timeline::extend(&mut self.recorder.status, pass.now.wall);
    }

    fn retry_if_requested(&mut self, job: &ElasticJob, pods: &[PodView], now: Now) {
        if retry::accept_request(&mut self.recorder, job, pods) {
            self.coordinator.restart(job, &self.recorder.status, pods, now);
            self.completion = Completion::default();
            self.failures.reset_backoff();
        }
    }

    fn classify_pods<'a>(&self, pass: &Pass<'a>, view: &View, avoided: &[String]) -> PodSet<'a> {
        let constraints = Constraints {
            avoided,
            is_at_quota: self.failures.problem_kind() == Some(ProblemKind::QuotaExceeded),
            is_strategy_refused: self.spec_checks.strategy_refusal().is_some(),
        };
        PodSet::classify(pass.job, self.status(), pass.pods, view, constraints)
    }

    fn instruct_coordinator(&mut self, pass: &Pass<'_>, pod_set: &PodSet<'_>) {
        let halted = self.must_have_no_pods(pass) || pass.has_succeeded;
        let is_excused = halted || self.completion.is_past_training();
        self.failures.record_pod_failures(pass, &self.recorder.status, self.coordinator.host(), is_excused);
        self.coordinator.instruct(pass, pod_set, &mut self.recorder.status, halted);
    }

    /// Records the coordinator's notices and progress in status, applies the remedies, and returns its view.
    fn record_reports(&mut self, pass: &Pass<'_>, pod_set: &PodSet<'_>, actions: &mut Actions) -> View {
        let round_metrics = self.host().update(|coordinator| coordinator.round_metrics());
        let (view, job_progress, notices) = self.host().observe();
        let recorder = &mut self.recorder;
        let step_timer = &mut self.scaling.step_timer;
        let known_pods = self.tracker.with_departed(pass.pods);

        for notice in notices {
            actions.measurements.extend(step_timer.handle_notice(&notice, &recorder.status));
            actions.ban.extend(self.remediation.handle_notice(recorder, notice, pass.job, &known_pods));
        }
        incidents::record_ended_pods(recorder, &known_pods);
        self.remediation.review(recorder, pass.job, pod_set, self.failures.problem());
        progress::record_steps(recorder, &view, &job_progress);
        checkpoints::record_state(recorder, &view.checkpoints, self.spec_checks.path_problem.as_deref());
        checkpoints::record_persist_result(recorder, &view.checkpoints);
        safe_stop::record(recorder, pass, &view);
        suspension::record(recorder, pass, &view);
        self.spec_checks.record_strategy_refusal(recorder, &view);

        let nodes = pass.count_training_nodes(&view);
        actions.measurements.extend(step_timer.observe(&mut recorder.status, round_metrics, nodes, pass.now.instant));
        view
    }

    fn finish(&mut self, outcome: Outcome, actions: &mut Actions) {
        if outcome == Outcome::Succeeded {
            actions.measurements.push(Measurement::Success { steps: self.status().step });
        }
        completion::record(&mut self.recorder, outcome);
    }

    /// Sets the phase, and says which pods are missing and which settings have no effect.
    fn record_conditions(&mut self, pass: &Pass<'_>, pod_set: &PodSet<'_>, view: &View) {
        if pass.is_suspended {
            return;
        }
        progress::record_activity(&mut self.recorder, view, pod_set.lacks_successor);
        let is_reconnecting = view.activity == Activity::Reconnecting && self.status().phase == Phase::Running;
        if pass.has_succeeded || is_reconnecting {
            return;
        }
        let autoscaler = &self.scaling.autoscaler;
        let problem = readiness::problem(pass, pod_set, view, self.failures.problem(), autoscaler.yield_reason());
        if problem.is_none() {
            self.failures.clear_problem();
        }
        readiness::record(&mut self.recorder, problem);
        let topology = &self.coordinator.topology;
        self.spec_checks.record_ignored(&mut self.recorder, pass.job, view, topology, autoscaler.why_no_brain());
    }

    fn manage_parameter_servers(&mut self, pass: &Pass<'_>, view: &View, actions: &mut Actions) {
        if pass.job.spec.is_parameter_server_job() {
            actions.route = self.coordinator.outdated_routes(view);
            let load = self.host().update(|coordinator| coordinator.server_load());
            self.scaling.servers.observe(&mut self.recorder, pass.original, pass.pods, load);
        }
    }

    fn request_allocation(
        &mut self,
        pass: &Pass<'_>,
        pod_set: &PodSet<'_>,
        avoided: &[String],
        has_started: bool,
        actions: &mut Actions,
    ) {
        let status = &self.recorder.status;
        actions.request = self.scaling.autoscaler.request(RequestInputs {
            pass,
            status,
            pod_set,
            step_timer: &self.scaling.step_timer,
            avoided,
            size_constraints: &self.coordinator.host().update(|coordinator| coordinator.size_constraints()),
            has_started: has_started || status.phase == Phase::Running,
            problem: self.failures.problem_kind(),
        });
    }

    fn pods_to_delete(&self, pass: &Pass<'_>, pod_set: &PodSet<'_>, view: &View) -> Vec<PodName> {
        let deletes_all = self.must_have_no_pods(pass);
        let may_stop = safe_stop::may_stop(pass, view);
        let is_unwanted = |pod: &PodView| (deletes_all && may_stop(pod)) || self.failures.has_recorded(&pod.name);
        let unwanted = pass.pods.iter().filter(|pod| !pod.deleting && is_unwanted(pod));
        let mut names = Vec::from_iter(unwanted.map(|pod| pod.name.clone()));
        if !deletes_all {
            names.extend(pod_set.deletable(view, pass.now.instant));
        }
        names
    }

    fn pods_to_create(
        &mut self,
        pass: &Pass<'_>,
        pod_set: &PodSet<'_>,
        view: &View,
        actions: &mut Actions,
    ) -> Vec<NewPod> {
        if self.must_have_no_pods(pass) {
            self.failures.clear_problem_of(ProblemKind::QuotaExceeded);
            return Vec::new();
        }
        let status = &self.recorder.status;
        let backoff = self.failures.backoff_left(pass.now.instant);
        actions.wake_in(backoff);
        let must_wait = !backoff.is_zero()
            || completion::has_trained(pass, view)
            || self.spec_checks.strategy_refusal().is_some()
            || (pass.pods.is_empty() && self.scaling.autoscaler.awaits_first_size(pass.job, status));
        if must_wait {
            return Vec::new();
        }
        // This pass may have blamed another node since the pods were classified.
        let avoided = self.remediation.nodes.avoided(status, pass);
        let preferred = &mut self.scaling.autoscaler.preferred_nodes;
        pod_set.missing(pass.job, status, &self.tracker.expected(), &avoided, preferred)
    }

    fn must_have_no_pods(&self, pass: &Pass<'_>) -> bool {
        pass.is_suspended || self.scaling.autoscaler.yield_reason().is_some()
    }
}
