//! `spec.failureRules`: the user's own rules for failures.

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What to do about some failures of a worker or of a pod's command. If it has both conditions, both must match.
#[derive(KubeSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("has(self.exitCodes) || has(self.logPattern)")
    .message("say which failures the rule is for: set exitCodes, logPattern or both"))]
pub struct FailureRule {
    /// Matches these exit codes. For a process that a signal killed, the code is 128 plus the signal's number.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255), inner(range(min = 1, max = 255)))]
    pub exit_codes: Option<Vec<u8>>,

    /// Matches if this regular expression is found in the traceback, or in the last 4 KiB of standard error.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    #[x_kube(validation = Rule::new("''.matches(self) == ''.matches(self)")
        .message("write a regular expression, with a backslash before a literal bracket"))]
    pub log_pattern: Option<String>,

    /// `Restart` counts against `maxRestarts`, as a failure with no rule does. `Retry` restarts the workers and
    /// does not count. Nor does `ReplacePod`, or `AvoidNode`, which also keeps the job's new pods off that node for
    /// a while. `FailJob` ends the job.
    pub action: FailureAction,
}

/// What a rule does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum FailureAction {
    Restart,
    Retry,
    ReplacePod,
    AvoidNode,
    FailJob,
}
