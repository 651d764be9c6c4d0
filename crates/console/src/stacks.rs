//! Collects the Python stacks of a job's workers. It uses `exec`, so Kubernetes decides who is allowed to.

use std::time::Duration;

use flexor_api::{AGENT_DIR, ElasticJob};
use flexor_rendezvous::{Rank, StackGroup};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::AttachParams};
use serde::Serialize;
use tokio::{io::AsyncReadExt, time::timeout};

use crate::{
    Cluster, Error,
    cluster::{PARALLEL_REQUESTS, main_container},
    logs::short_name,
};

const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_BYTES: u64 = 8 << 20;

/// A stack that one or more workers share.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Stack {
    /// The workers.
    pub ranks: Vec<Rank>,
    /// Their pods.
    pub pods: Vec<String>,
    /// Their Python frames, the innermost last. There are none if they do not answer.
    pub frames: Vec<String>,
    /// The collectives that they have begun and not finished.
    pub waits: Vec<String>,
}

impl Cluster {
    /// The stacks of all workers. The rarest comes first, since the others are likely to be waiting for it.
    pub async fn stacks(&self, job: &ElasticJob) -> Result<Vec<Stack>, Error> {
        if job.spec.is_parameter_server_job() {
            return Err(Error::Refused("the tasks of a parameter-server job show no stacks: see `flexor logs`".into()));
        }
        let is_running =
            |pod: &Pod| pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running"));
        let pods = stream::iter(self.pods(job).await?.into_iter().filter(is_running));
        let mut answers =
            pods.map(async |pod| (self.stack_groups(&pod).await, pod.name_any())).buffered(PARALLEL_REQUESTS);
        let mut stacks: Vec<Stack> = Vec::new();
        while let Some((answer, pod)) = answers.next().await {
            for StackGroup { ranks, stack, waits } in
                answer.inspect_err(|why| tracing::warn!("pod {pod} {why}")).unwrap_or_default()
            {
                let frames = stack.lines().map(String::from).collect();
                let waits = Vec::from_iter(waits.into_iter().filter_map(|wait| wait.operations.into_iter().next()));
                let pod = short_name(job, &pod);
                match stacks.iter_mut().find(|known| known.frames == frames && known.waits == waits) {
                    Some(known) => {
                        known.ranks.extend(ranks);
                        known.pods.push(pod);
                    }
                    None => stacks.push(Stack { ranks, pods: vec![pod], frames, waits }),
                }
            }
        }
        if stacks.is_empty() {
            let name = job.name_any();
            return Err(Error::Refused(format!("no worker of {name} can be seen running: see `flexor status {name}`")));
        }
        stacks.iter_mut().for_each(|stack| stack.ranks.sort());
        stacks.sort_by_key(|stack| (stack.ranks.len(), stack.ranks.first().copied()));
        Ok(stacks)
    }

    /// An error's text completes the sentence "pod NAME ...".
    async fn stack_groups(&self, pod: &Pod) -> Result<Vec<StackGroup>, String> {
        let options = AttachParams { container: main_container(pod), stderr: false, ..Default::default() };
        let ask = async {
            let command = [format!("{AGENT_DIR}/flexor"), "stacks-here".into()];
            let started = self.api::<Pod>().exec(&pod.name_any(), command, &options).await;
            let mut process =
                started.map_err(|error| format!("cannot be entered, as `kubectl exec` would: {error}"))?;
            let mut answer = Vec::new();
            if let Some(stdout) = process.stdout() {
                _ = stdout.take(MAX_BYTES).read_to_end(&mut answer).await;
            }
            serde_json::from_slice(&answer).map_err(|_| "has an agent that gave no stacks: see `flexor logs`".into())
        };
        timeout(TIMEOUT, ask).await.unwrap_or_else(|_| Err("does not answer".into()))
    }
}
