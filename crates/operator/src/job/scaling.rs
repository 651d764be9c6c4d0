//! Combines all that can change a job's size: the spec, ScalePlans and the brain, in that order of precedence.

use flexor_api::{ElasticJob, ScalePlan};

use super::{
    autoscaler::Autoscaler,
    coordinator::JobCoordinator,
    parameter_server::{self, ServerAutoscaler},
    pass::is_suspended,
    scale_plan, sizing,
    status::StatusRecorder,
    step_timer::StepTimer,
};
use crate::pod::PodView;

#[derive(Debug, Default)]
pub struct Scaling {
    pub autoscaler: Autoscaler,
    pub servers: ServerAutoscaler,
    pub step_timer: StepTimer,
    pending_plan: Option<ScalePlan>,
}

impl Scaling {
    pub fn handle_plan(&mut self, plan: ScalePlan) {
        self.pending_plan = Some(plan);
    }

    /// Updates `status.sizing` from the latest spec, plan and allocation. `job` is as the user wrote it.
    pub fn update_sizes(
        &mut self,
        recorder: &mut StatusRecorder,
        job: &ElasticJob,
        pods: &[PodView],
        coordinator: &JobCoordinator,
    ) {
        let is_live = !recorder.status.phase.is_finished();
        if is_live {
            sizing::follow_spec(recorder, job, self.autoscaler.why_no_brain().is_none());
        }
        if is_live && job.spec.is_parameter_server_job() {
            parameter_server::choose_initial_sizes(recorder, job);
        }
        // A plan for a job that has ended still needs its refusal.
        if let Some(plan) = self.pending_plan.take() {
            scale_plan::start(recorder, &plan, job, pods, &coordinator.size_constraints(job));
        }
        if is_live && is_suspended(job) && !job.spec.is_parameter_server_job() {
            self.autoscaler.suspend(&mut recorder.status);
        } else if is_live {
            self.autoscaler.apply_allocation(recorder, job);
        }
    }
}
