//! Which pod takes which seat, and when it is given its task.

use std::{collections::BTreeSet, sync::Arc};

use flexor_api::Role;

use super::{agent::GivenTask, job_state::JobState};
use crate::{Addresses, PodName, Round, Stage, Task, TaskId, clock::Clock};

/// Seats idle pods in the vacant seats, and starts all tasks but the chief's.
pub fn fill_seats(job: &mut JobState, round: Round, clock: &mut Clock) {
    let vacant = job.vacant_seats();
    for role in Role::ALL {
        let seated = BTreeSet::from_iter(job.tasks.seats.values());
        let is_idle = |pod: &&PodName| !seated.contains(pod) && job.tasks.agents[*pod].given.is_none();
        let mut idle = Vec::from_iter(job.staying_pods(role).filter(is_idle).cloned());
        idle.sort_by_key(|pod| job.roster.pods[pod].index);
        for (&id, pod) in vacant.iter().filter(|id| id.role == role).zip(idle) {
            if let Some(agent) = job.tasks.agents.get_mut(&pod) {
                agent.is_departure_reported = false;
                agent.has_succeeded = false;
            }
            job.tasks.seats.insert(id, pod);
        }
    }
    for id in Vec::from_iter(job.task_ids().filter(|id| id.role != Role::Chief)) {
        start_task(job, id, round, clock);
    }
}

/// Returns whether the pod in that seat was idle, and could be given its task.
pub fn start_task(job: &mut JobState, id: TaskId, round: Round, clock: &mut Clock) -> bool {
    let Some(pod) = job.tasks.seats.get(&id).filter(|pod| job.stays(pod)) else { return false };
    let is_routed = job.roster.routes.get(&id).is_some_and(|route| route.pod.as_ref() == Some(pod));
    let agent = &job.tasks.agents[pod];
    let is_idle =
        agent.given.is_none() && !agent.has_succeeded && agent.backs_off_until.is_none_or(|at| clock.reached(at));
    let Some(addresses) = (is_routed && is_idle).then(|| addresses(job, id.role)).flatten() else {
        return false;
    };
    let attempt = agent.report.as_ref().map_or(0, |report| report.task.attempt.wrapping_add(1));
    let task = Task { id, attempt, round, sizes: job.sizes };
    let given = GivenTask { task, since: clock.now, stage: Stage::Run, addresses: Some(Arc::new(addresses)) };
    job.tasks.agents.entry(pod.clone()).and_modify(|agent| agent.given = Some(given));
    true
}

/// TensorFlow's strategy refuses a cluster that lists evaluators, so only evaluators are told of them.
fn addresses(job: &JobState, reader: Role) -> Option<Addresses> {
    let chief = job.roster.routes.get(&TaskId::CHIEF)?;
    let shards = (chief.address.ip(), chief.shards_port).into();
    let mut addresses = Addresses { tasks: Default::default(), shards };
    for id in job.task_ids().filter(|id| id.role != Role::Evaluator || reader == Role::Evaluator) {
        addresses.tasks.entry(id.role).or_default().push(job.roster.routes.get(&id)?.address);
    }
    Some(addresses)
}
