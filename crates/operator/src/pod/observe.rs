//! Reads a Kubernetes pod into a [`PodView`].

use flexor_api::{labels, quantity};
use flexor_rendezvous::ContainerFailure;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition, PodStatus};
use kube::ResourceExt;

use super::{
    problem::{PodProblem, ProblemKind},
    view::{Disruption, PodDetails, PodState, PodView},
};

/// Returns `None` for a pod that lacks the operator's labels.
pub fn observe(pod: &Pod) -> Option<PodView> {
    let spec = pod.spec.as_ref()?;
    let no_status = PodStatus::default();
    let status = pod.status.as_ref().unwrap_or(&no_status);
    let main = spec.containers.iter().find(|container| container.name == "main").or(spec.containers.first())?;
    let containers = status.container_statuses.as_deref().unwrap_or_default();

    let all_ended = containers.len() == spec.containers.len() && containers.iter().all(has_terminated);
    let is_ending = has_finished(status) || all_ended || spec.active_deadline_seconds == Some(1);
    let main_status = containers.iter().find(|container| container.name == main.name);
    let ended = main_status.and_then(|main| main.state.as_ref()?.terminated.as_ref());
    let memory = main.resources.as_ref().and_then(|resources| resources.limits.as_ref()?.get("memory"));
    let cpu = main.resources.as_ref().and_then(|resources| resources.requests.as_ref()?.get("cpu"));
    let details = PodDetails {
        millicores: cpu.and_then(|cpu| quantity::thousandths(&cpu.0.as_str().into())).filter(|&it| it > 0),
        uid: pod.uid(),
        node: spec.node_name.clone(),
        avoided_nodes: pod
            .annotations()
            .get(labels::AVOIDS)
            .iter()
            .flat_map(|it| it.split(','))
            .map(String::from)
            .collect(),
        memory: memory.and_then(|memory| quantity::bytes(&memory.0.as_str().into())),
        disruption: disruption(status),
        last_output: ended.and_then(|ended| Some((ended.finished_at.as_ref()?.0, ended.message.clone()?))),
    };
    Some(PodView {
        name: pod.name_any().as_str().into(),
        pool: pod.labels().get(labels::POOL)?.clone(),
        id: pod.labels().get(labels::ID)?.parse().ok()?,
        index: pod.labels().get(labels::INDEX)?.parse().ok()?,
        revision: pod.annotations().get(labels::REVISION).cloned().unwrap_or_default(),
        deleting: pod.metadata.deletion_timestamp.is_some(),
        holds_resources: !is_ending,
        state: state(status, main_status),
        details,
    })
}

fn state(status: &PodStatus, main: Option<&ContainerStatus>) -> PodState {
    let main = main.and_then(|main| main.state.as_ref());
    let ended = main.and_then(|main| main.terminated.as_ref());
    let disruption = disruption(status);
    let text = |text: &Option<String>| text.clone().unwrap_or_default();

    if let Some(ended) = ended {
        return match disruption {
            Some(disruption) if ended.exit_code != 0 => PodState::Disrupted(disruption.to_string()),
            // After a restart, the runtime found the container dead and made up an exit code.
            _ if matches!(ended.reason.as_deref(), Some("Unknown" | "ContainerStatusUnknown")) => {
                PodState::Disrupted("did not survive a restart of its node".into())
            }
            // Under cgroup v1 a container can outlive an OOM kill of one process, and still keeps this reason.
            _ if !matches!(ended.exit_code, 0 | 143) && ended.reason.as_deref() == Some("OOMKilled") => {
                let how = "ran out of memory: raise resources.limits.memory".into();
                PodState::Failed(ContainerFailure {
                    how,
                    exit_code: ended.exit_code.try_into().ok(),
                    is_out_of_memory: true,
                })
            }
            _ => PodState::exited(ended.exit_code, &text(&ended.message)),
        };
    }
    let init = status.init_container_statuses.as_deref().unwrap_or_default();
    if has_finished(status) {
        let failed_init = init.iter().find_map(|container| {
            let ended = container.state.as_ref()?.terminated.as_ref().filter(|ended| ended.exit_code != 0)?;
            Some(format!(
                "has an init container {} that exited with code {}. {}",
                container.name,
                ended.exit_code,
                text(&ended.message)
            ))
        });
        return match failed_init {
            Some(how) if disruption.is_none() => PodState::unstarted(how.trim_end().into()),
            _ => PodState::Disrupted(format!("was ended by its node: {}", text(&status.message))),
        };
    }
    if let Some(since) = main.and_then(|main| main.running.as_ref()?.started_at.as_ref()) {
        return PodState::Running(since.0);
    }

    let unschedulable = condition(status, "PodScheduled").filter(|condition| condition.status == "False");
    let unschedulable = unschedulable.map(|condition| PodProblem::unschedulable(&text(&condition.message)));
    let containers = init.iter().chain(status.container_statuses.iter().flatten());
    unschedulable.or_else(|| containers.filter_map(why_waiting).next()).map_or(PodState::Starting, PodState::Stuck)
}

fn why_waiting(container: &ContainerStatus) -> Option<PodProblem> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    match waiting.reason.as_deref()? {
        "ContainerCreating" | "PodInitializing" => None,
        // The kubelet's message alternates between the error and its back-off, which would keep rewriting status.
        reason if reason.contains("Image") || reason == "RegistryUnavailable" => {
            let image = &container.image;
            let message = format!("cannot get the image {image}: check its name, imagePullPolicy and imagePullSecrets");
            Some(PodProblem::new(ProblemKind::ImageUnavailable, message))
        }
        reason => {
            let why = waiting.message.as_deref().unwrap_or(reason);
            let message = format!("cannot start its container {}: {why}", container.name);
            Some(PodProblem::new(ProblemKind::CannotStart, message))
        }
    }
}

fn disruption(status: &PodStatus) -> Option<Disruption> {
    let condition = condition(status, "DisruptionTarget").filter(|condition| condition.status == "True")?;
    let message = condition.message.clone().unwrap_or_default();
    Some(match condition.reason.as_deref() {
        Some("PreemptionByScheduler") => Disruption::Preempted(message),
        _ => Disruption::Evicted(message),
    })
}

fn condition<'a>(status: &'a PodStatus, kind: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
}

fn has_finished(status: &PodStatus) -> bool {
    matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))
}

fn has_terminated(container: &ContainerStatus) -> bool {
    container.state.as_ref().is_some_and(|state| state.terminated.is_some())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn state_of(mut status: Value, main: Value) -> PodState {
        status["containerStatuses"] =
            json!([{"name": "main", "image": "app", "imageID": "", "ready": false, "restartCount": 0, "state": main}]);
        let status: PodStatus = serde_json::from_value(status).unwrap();
        state(&status, status.container_statuses.as_ref().unwrap().first())
    }

    #[test]
    fn only_the_commands_own_failures_count_as_failures() {
        let exited = |code, reason| json!({"terminated": {"exitCode": code, "reason": reason}});
        let preempted = json!({"conditions": [{"type": "DisruptionTarget", "status": "True"}]});

        assert_eq!(state_of(json!({}), exited(0, "Completed")), PodState::Succeeded);
        assert_eq!(
            state_of(json!({}), exited(0, "OOMKilled")),
            PodState::Succeeded,
            "cgroup v1 kills one process only"
        );
        assert!(matches!(state_of(json!({}), exited(2, "Error")), PodState::Failed(_)));
        assert!(matches!(state_of(json!({}), exited(137, "OOMKilled")), PodState::Failed(_)));
        assert!(matches!(state_of(json!({}), exited(137, "Error")), PodState::Disrupted(_)));
        assert!(matches!(state_of(json!({}), exited(255, "Unknown")), PodState::Disrupted(_)));
        assert!(matches!(state_of(preempted, exited(1, "Error")), PodState::Disrupted(_)));
        assert!(matches!(
            state_of(json!({"phase": "Failed", "reason": "OutOfcpu"}), json!({})),
            PodState::Disrupted(_)
        ));
    }
}
