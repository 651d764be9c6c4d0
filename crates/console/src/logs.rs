//! Reads the logs of all of a job's pods, and merges them.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    future::ready,
    pin::pin,
    time::Duration,
};

use flexor_api::{ElasticJob, Incident};
use futures::{
    AsyncBufReadExt, Stream, StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, SelectAll},
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerState, Pod};
use kube::{ResourceExt, api::LogParams};
use tokio::{
    sync::Semaphore,
    time::{error::Elapsed, timeout},
};

use crate::{
    Cluster, Error,
    cluster::{PARALLEL_REQUESTS, main_container},
};

/// An incident's log begins this long before it was diagnosed.
const BEFORE_INCIDENT: SignedDuration = SignedDuration::from_secs(60);
/// It ends this long after.
const AFTER_INCIDENT: SignedDuration = SignedDuration::from_secs(2);
/// How often new pods are looked for.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// A longer line is split.
const MAX_LINE_BYTES: usize = 1 << 20;

/// Which lines are wanted.
#[derive(Clone, Debug, Default)]
pub struct LogFilter {
    /// Only the pods with these full or short names. If it is empty, all pods.
    pub pods: Vec<String>,
    /// Only this many of each pod's last lines.
    pub tail: Option<u32>,
    /// Only lines from this time on.
    pub since: Option<Timestamp>,
}

/// One line of a pod's log.
#[derive(Clone, Debug, PartialEq)]
pub struct LogLine {
    /// When its node received it.
    pub time: Timestamp,
    /// The pod's short name, such as `worker-3`.
    pub pod: String,
    /// The text, without the line break.
    pub text: String,
}

impl Cluster {
    /// Gives `show` the lines so far, in the order of their times.
    pub async fn logs(&self, job: &ElasticJob, filter: &LogFilter, mut show: impl FnMut(LogLine)) -> Result<(), Error> {
        let pods = self.chosen_pods(job, filter).await?;
        if pods.is_empty() {
            let name = job.name_any();
            let like = if filter.pods.is_empty() { "" } else { " of that name" };
            return Err(Error::Refused(format!(
                "{name} has no pod{like} that has started: see `flexor status {name}`"
            )));
        }
        let heads = Vec::from_iter(pods.iter().map(|pod| async move {
            let mut lines = self.lines_of(job, pod, filter, false).await?;
            Ok::<_, Error>(lines.next().await.map(|line| (line, lines)))
        }));
        let heads: Vec<_> = stream::iter(heads).buffered(PARALLEL_REQUESTS).try_collect().await?;
        let mut heads = Vec::from_iter(heads.into_iter().flatten());
        while let Some(earliest) = (0..heads.len()).min_by_key(|&index| heads[index].0.time) {
            let (line, mut lines) = heads.remove(earliest);
            show(line);
            if let Some(next) = lines.next().await {
                heads.insert(earliest, (next, lines));
            }
        }
        Ok(())
    }

    /// Gives `show` lines as they come, also from pods that come later, until the job and its logs have ended.
    pub async fn follow_logs(
        &self,
        job: &ElasticJob,
        filter: &LogFilter,
        mut show: impl FnMut(LogLine),
    ) -> Result<(), Error> {
        let openings = &Semaphore::new(PARALLEL_REQUESTS);
        // The time of each pod's last line. A log that is cut off is opened again from there, while its pod runs.
        let mut latest = HashMap::new();
        let mut open = HashSet::new();
        let mut lines = SelectAll::new();
        // `tail` applies only to the pods that exist at the start, and only until they have shown a line.
        let mut tail = filter.tail;
        let mut tails = HashMap::new();
        loop {
            let has_ended = self.job(&job.name_any()).await?.status.is_some_and(|status| status.phase.is_finished());
            for pod in self.chosen_pods(job, filter).await? {
                let name = pod.name_any();
                let last = latest.get(&name).copied();
                // On a dead node a pod appears to run for ever. Only its expired grace period shows that it has ended.
                let is_ending =
                    has_ended || pod.metadata.deletion_timestamp.as_ref().is_some_and(|end| end.0 < Timestamp::now());
                let is_running = main_state(&pod).is_some_and(|state| state.running.is_some()) && !is_ending;
                if (last.is_none() || is_running) && open.insert(name.clone()) {
                    let last: Option<Timestamp> = last.flatten();
                    let rest = LogFilter {
                        pods: Vec::new(),
                        tail: tails.entry(name.clone()).or_insert(tail).filter(|_| last.is_none()),
                        since: last.or(filter.since),
                    };
                    // The log is opened while the others are read, so that a node that does not answer delays no other
                    // log.
                    let log = Box::pin(async move {
                        let _permit = openings.acquire().await;
                        let log = self.lines_of(job, &pod, &rest, true).await?;
                        Ok::<_, Error>(log.skip_while(move |line| ready(Some(line.time) <= last)).map(Ok))
                    });
                    let log = log.try_flatten_stream().map(Some);
                    latest.insert(name.clone(), last);
                    lines.push(log.chain(stream::iter([None])).map(move |line| (name.clone(), line)));
                }
            }
            if has_ended && open.is_empty() {
                return Ok(());
            }
            tail = None;
            let mut pause = pin!(tokio::time::sleep(POLL_INTERVAL));
            while let Some((pod, line)) = (&mut lines).take_until(&mut pause).next().await {
                match line.transpose()? {
                    Some(line) => {
                        latest.insert(pod, Some(line.time));
                        show(line);
                    }
                    None => _ = open.remove(&pod),
                }
            }
            pause.await;
        }
    }

    /// The last lines that the incident's pod wrote before it. They come from the pod's log, or else from status.
    pub async fn logs_before(&self, job: &ElasticJob, incident: &Incident, tail: usize) -> Result<Vec<LogLine>, Error> {
        let time = incident.time.0;
        let mut lines = VecDeque::new();
        // A pod that has hung may have been silent for longer, so the second try reads its whole log.
        for since in [time.checked_sub(BEFORE_INCIDENT).ok(), None] {
            let filter = LogFilter { pods: Vec::from_iter(incident.pod.clone()), tail: None, since };
            let keep = |line: LogLine| {
                lines.extend((line.time.duration_since(time) <= AFTER_INCIDENT).then_some(line));
                lines.drain(..lines.len().saturating_sub(tail));
            };
            match self.logs(job, &filter, keep).await {
                Ok(()) if lines.is_empty() => {}
                Ok(()) | Err(Error::Refused(_)) => break,
                Err(error) => return Err(error),
            }
        }
        let former = job.status.iter().flat_map(|status| &status.former_pods);
        for pod in former.filter(|pod| incident.pod.as_ref() == Some(&pod.name)).take(usize::from(lines.is_empty())) {
            let line = |text: &str| LogLine { time: pod.time.0, pod: short_name(job, &pod.name), text: text.into() };
            lines.extend(pod.last_lines.lines().map(line));
        }
        Ok(lines.split_off(lines.len().saturating_sub(tail)).into())
    }

    async fn chosen_pods(&self, job: &ElasticJob, filter: &LogFilter) -> Result<Vec<Pod>, Error> {
        let is_named =
            |pod: &Pod| filter.pods.iter().any(|it| *it == pod.name_any() || *it == short_name(job, &pod.name_any()));
        let mut pods = self.pods(job).await?;
        pods.retain(|pod| {
            main_state(pod).is_some_and(|state| state.waiting.is_none()) && (filter.pods.is_empty() || is_named(pod))
        });
        Ok(pods)
    }

    /// A log that cannot be reached counts as empty, so that one dead node does not hide the other logs.
    async fn lines_of(
        &self,
        job: &ElasticJob,
        pod: &Pod,
        filter: &LogFilter,
        follow: bool,
    ) -> Result<impl Stream<Item = LogLine> + Unpin + use<>, Error> {
        let options = LogParams {
            container: main_container(pod),
            follow,
            tail_lines: filter.tail.map(i64::from),
            since_time: filter.since,
            timestamps: true,
            ..Default::default()
        };
        let name = pod.name_any();
        let api = self.api::<Pod>();
        let log = match with_timeout(api.log_stream(&name, &options)).await {
            Ok(Ok(log)) => Some(Box::pin(log)),
            Ok(Err(kube::Error::Api(status))) if status.code == 403 => {
                return Err(Error::Api("read logs".into(), status.message));
            }
            Ok(Err(error)) => unavailable(&name, &error),
            Err(error) => unavailable(&name, &error),
        };
        let pod = short_name(job, &name);
        let lines = stream::unfold((log, Timestamp::UNIX_EPOCH), move |(log, last)| {
            let pod = pod.clone();
            async move {
                let mut log = log?;
                let mut bytes = Vec::new();
                let mut part = futures::AsyncReadExt::take(&mut log, MAX_LINE_BYTES as u64);
                part.read_until(b'\n', &mut bytes).await.ok().filter(|&count| count > 0)?;
                let line = String::from_utf8_lossy(&bytes);
                let stamped = line.split_once(' ').and_then(|(time, text)| Some((time.parse().ok()?, text)));
                let (time, text) = stamped.unwrap_or((last, &line));
                Some((LogLine { time, pod, text: text.trim_end_matches(['\n', '\r']).into() }, (Some(log), time)))
            }
        });
        Ok(Box::pin(lines))
    }
}

/// `worker-3` for `gpt-edljob-worker-3`.
pub(crate) fn short_name(job: &ElasticJob, pod: &str) -> String {
    pod.strip_prefix(&format!("{}-edljob-", job.name_any())).unwrap_or(pod).into()
}

/// A timeout of 10 s. It is counted in ten parts, so that it does not expire while a pager blocks the whole thread.
async fn with_timeout<T>(request: impl Future<Output = T>) -> Result<T, Elapsed> {
    let mut request = pin!(request);
    for _ in 1..10 {
        if let Ok(answer) = timeout(Duration::from_secs(1), &mut request).await {
            return Ok(answer);
        }
    }
    timeout(Duration::from_secs(1), request).await
}

fn unavailable<T>(pod: &str, why: &dyn std::error::Error) -> Option<T> {
    tracing::warn!("cannot read the log of pod {pod}: {why}");
    None
}

fn main_state(pod: &Pod) -> Option<&ContainerState> {
    let name = main_container(pod)?;
    let containers = pod.status.as_ref()?.container_statuses.as_ref()?;
    containers.iter().find(|container| container.name == name)?.state.as_ref()
}
