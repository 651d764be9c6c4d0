//! The labels and annotations on a job and its pods. The labels under `elasticjob.dlrover/` are DLRover's.

/// The name of the pod's job.
pub const JOB: &str = "elasticjob.dlrover/name";
/// The name of the pod's pool.
pub const POOL: &str = "elasticjob.dlrover/replica-type";
/// The pool of DLRover's master pod.
pub const DLROVER_MASTER: &str = "dlrover-master";
/// The pod's id within its job. A replacement takes a new one.
pub const ID: &str = "elasticjob.dlrover/replica-index";
/// The pod's index within its pool. A replacement takes the index of the pod that it replaces.
pub const INDEX: &str = "elasticjob.dlrover/rank-index";
/// On the Service of a task of a parameter-server job: the UID of that job.
pub const JOB_UID: &str = "elastic.iml.github.io/job-uid";
/// Set to [`MANAGER`] on everything that the operator creates.
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
/// The value of [`MANAGED_BY`].
pub const MANAGER: &str = "flexor";
/// An annotation: the nodes that the pod avoids, separated by commas.
pub const AVOIDS: &str = "elastic.iml.github.io/avoids";
/// An annotation on what the operator stores for itself: the version of its format.
pub const FORMAT: &str = "elastic.iml.github.io/format";
/// An annotation: a digest of the parts of the spec that the pod was built from.
pub const REVISION: &str = "elastic.iml.github.io/revision";
/// An annotation on a job: each new value asks for the latest snapshot to be stored.
pub const PERSIST: &str = "elastic.iml.github.io/persist";
/// An annotation on a job: each new value asks for it to be run again, if it has failed.
pub const RETRY: &str = "elastic.iml.github.io/retry";
