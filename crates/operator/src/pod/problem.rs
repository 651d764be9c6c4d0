//! Why a job lacks a pod.
//!
//! The scheduler and the API server give some causes only as text. It is classified here, once, so that decisions can
//! match on types.

/// Why a job lacks a pod.
#[derive(Clone, Debug, PartialEq)]
pub struct PodProblem {
    /// Its kind.
    pub kind: ProblemKind,
    /// What was too scarce for the pod, if that is the cause.
    pub shortage: Option<Shortage>,
    /// What happened and what to do about it, for the user.
    pub message: String,
}

/// The reasons of the condition PodsReady while it is false.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProblemKind {
    /// Nothing is wrong: the pods need more time.
    Starting,
    /// The job leaves its resources to one that can start.
    Queued,
    /// The scheduler finds no node.
    Unschedulable,
    /// An image cannot be pulled.
    ImageUnavailable,
    /// The kubelet cannot start a container, for another reason.
    CannotStart,
    /// A pod runs, but its agent has not connected.
    NotJoined,
    /// Pods start and then fail.
    PodsFailing,
    /// A ResourceQuota refuses a pod.
    QuotaExceeded,
    /// The API server refuses a pod for another reason, or cannot be reached.
    PodRefused,
    /// The Service of a task cannot be created.
    ServiceRefused,
}

/// What was too scarce for a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// Memory: on the nodes, under a quota or under a LimitRange.
    Memory,
    /// Something else that other pods take on the nodes.
    Other,
}

impl PodProblem {
    /// A problem that is no shortage.
    pub fn new(kind: ProblemKind, message: impl Into<String>) -> Self {
        Self { kind, shortage: None, message: message.into() }
    }

    /// Classifies the message of a pod's condition PodScheduled.
    pub(crate) fn unschedulable(why: &str) -> Self {
        let shortages = [
            ("Insufficient memory", Shortage::Memory),
            ("Insufficient", Shortage::Other),
            ("Too many pods", Shortage::Other),
            ("anti-affinity", Shortage::Other),
            ("free ports", Shortage::Other),
        ];
        let shortage = shortages.into_iter().find(|(words, _)| why.contains(words)).map(|(_, shortage)| shortage);
        Self { kind: ProblemKind::Unschedulable, shortage, message: format!("cannot be scheduled: {why}") }
    }

    /// Classifies the failure of a request to create a pod, or an object that pods need.
    pub(crate) fn refused(error: kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            return Self::new(ProblemKind::PodRefused, format!("the API server cannot be reached: {error}"));
        };
        let why = &status.message;
        let (kind, message) = match why.contains("quota") {
            true => (ProblemKind::QuotaExceeded, format!("the namespace's ResourceQuota refuses another: {why}")),
            false => (ProblemKind::PodRefused, format!("Kubernetes refuses another: {why}")),
        };
        Self { kind, shortage: why.contains("memory").then_some(Shortage::Memory), message }
    }
}

impl ProblemKind {
    /// Its name in conditions and events.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Starting => "Starting",
            Self::Queued => "Queued",
            Self::Unschedulable => "Unschedulable",
            Self::ImageUnavailable => "ImageUnavailable",
            Self::CannotStart => "CannotStart",
            Self::NotJoined => "NotJoined",
            Self::PodsFailing => "PodsFailing",
            Self::QuotaExceeded => "QuotaExceeded",
            Self::PodRefused => "PodRefused",
            Self::ServiceRefused => "ServiceRefused",
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{ProblemKind::*, Shortage::*, *};

    #[test]
    fn the_schedulers_message_tells_what_is_scarce() {
        for (why, expected) in [
            ("0/3 nodes are available: 1 Insufficient cpu, 2 Insufficient memory.", Some(Memory)),
            ("0/3 nodes are available: 3 Insufficient nvidia.com/gpu.", Some(Other)),
            ("0/3 nodes are available: 3 node(s) didn't match pod anti-affinity rules.", Some(Other)),
            ("0/3 nodes are available: persistentvolumeclaim data not found.", None),
        ] {
            assert_eq!(PodProblem::unschedulable(why).shortage, expected, "{why}");
        }
    }

    #[test]
    fn the_api_servers_message_tells_a_quota_and_a_limit_on_memory() {
        for (why, expected) in [
            ("exceeded quota: team, requested: pods=1", (QuotaExceeded, None)),
            ("exceeded quota: team, requested: limits.memory=2Gi", (QuotaExceeded, Some(Memory))),
            ("maximum memory usage per Container is 1Gi, but limit is 2Gi", (PodRefused, Some(Memory))),
            ("violates PodSecurity", (PodRefused, None)),
        ] {
            let status = serde_json::from_value(json!({"code": 403, "reason": "Forbidden", "message": why})).unwrap();
            let problem = PodProblem::refused(kube::Error::Api(status));
            assert_eq!((problem.kind, problem.shortage), expected, "{why}");
        }
    }
}
