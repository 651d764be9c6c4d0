//! `spec.resourceLimits`.

use kube::KubeSchema;
use serde::{Deserialize, Serialize};

/// The most that Flexor may raise a job's size and resources to.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceLimits {
    /// The memory limits of all main containers together, such as "512Gi". A pod that runs out of memory
    /// is replaced by one with twice as much, up to this, and the brain grows the job no further.
    /// Default: four times what the templates give.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 24))]
    #[x_kube(validation = Rule::new("self.matches('^[0-9]+([.][0-9]+)?([KMGTP]i|[kMGTP])?$')")
        .message("write an amount of memory, such as 512Gi"))]
    pub memory: Option<String>,

    /// The CPUs that all pods together request, such as "64". The brain grows the job no further.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 24))]
    #[x_kube(validation = Rule::new("self.matches('^[0-9]+([.][0-9]+)?m?$')")
        .message("write a number of processors, such as 64 or 500m"))]
    pub cpu: Option<String>,

    /// The accelerators of all pods together, such as "16". The brain grows the job no further.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 24))]
    #[x_kube(validation = Rule::new("self.matches('^[0-9]+$')").message("write a whole number of accelerators"))]
    pub gpu: Option<String>,
}
