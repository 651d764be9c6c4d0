//! The logs of all of a job's pods, as one.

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

/// An incident's log begins this long before it was diagnosed, and ends this long after.
const AROUND: (SignedDuration, SignedDuration) = (SignedDuration::from_secs(60), SignedDuration::from_secs(2));
/// How often new pods are looked for.
const INTERVAL: Duration = Duration::from_secs(2);
/// A longer line is broken.
const MOST_LINE_BYTES: usize = 1 << 20;

/// Which lines are wanted.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Those of the pods with these names, which may leave out the job's. None is all.
    pub pods: Vec<String>,
    /// The last so many of each pod.
    pub tail: Option<u32>,
    /// Those from then on.
    pub since: Option<Timestamp>,
}

/// One line of a pod's log.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    /// When its node received it.
    pub time: Timestamp,
    /// The pod's name, less the job's.
    pub pod: String,
    /// The line, without its end.
    pub text: String,
}

impl Cluster {
    /// Gives `show` the lines so far, in the order of their times.
    pub async fn logs(&self, job: &ElasticJob, wanted: &Selection, mut show: impl FnMut(Line)) -> Result<(), Error> {
        let pods = self.chosen_pods(job, wanted).await?;
        if pods.is_empty() {
            let (name, like) = (job.name_any(), if wanted.pods.is_empty() { "" } else { " of that name" });
            return Err(Error::Refused(format!(
                "{name} has no pod{like} that has started: see `flexor status {name}`"
            )));
        }
        let heads = Vec::from_iter(pods.iter().map(|pod| async move {
            let mut lines = self.lines_of(job, pod, wanted, false).await?;
            Ok::<_, Error>(lines.next().await.map(|line| (line, lines)))
        }));
        let heads: Vec<_> = stream::iter(heads).buffered(PARALLEL_REQUESTS).try_collect().await?;
        let mut heads = Vec::from_iter(heads.into_iter().flatten());
        while let Some(earliest) = (0..heads.len()).min_by_key(|&place| heads[place].0.time) {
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
        wanted: &Selection,
        mut show: impl FnMut(Line),
    ) -> Result<(), Error> {
        let openings = &Semaphore::new(PARALLEL_REQUESTS);
        // Each pod's last line, and those whose log is open. A log that is cut is opened again, while its pod runs.
        let (mut latest, mut open, mut lines) = (HashMap::new(), HashSet::new(), SelectAll::new());
        // `tail` is for the pods that are there at first, until they have shown a line.
        let (mut tail, mut tails) = (wanted.tail, HashMap::new());
        loop {
            let has_ended = self.job(&job.name_any()).await?.status.is_some_and(|status| status.phase.is_finished());
            for pod in self.chosen_pods(job, wanted).await? {
                let (name, last) = (pod.name_any(), latest.get(&pod.name_any()).copied());
                // On a dead node a pod seems to run for ever, and only the end of its grace period says otherwise.
                let is_going =
                    has_ended || pod.metadata.deletion_timestamp.as_ref().is_some_and(|end| end.0 < Timestamp::now());
                let is_running = main_state(&pod).is_some_and(|state| state.running.is_some()) && !is_going;
                if (last.is_none() || is_running) && open.insert(name.clone()) {
                    let last: Option<Timestamp> = last.flatten();
                    let rest = Selection {
                        pods: Vec::new(),
                        tail: tails.entry(name.clone()).or_insert(tail).filter(|_| last.is_none()),
                        since: last.or(wanted.since),
                    };
                    // It is opened while the others are read, so that a node that does not answer holds none up.
                    let log = Box::pin(async move {
                        let _turn = openings.acquire().await;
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
            let mut pause = pin!(tokio::time::sleep(INTERVAL));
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

    /// What the pod where `incident` began wrote just before it, from its log or else from status.
    pub async fn logs_before(&self, job: &ElasticJob, incident: &Incident, tail: usize) -> Result<Vec<Line>, Error> {
        let (time, mut lines) = (incident.time.0, VecDeque::new());
        // A pod that has hung may have written nothing for long.
        for since in [time.checked_sub(AROUND.0).ok(), None] {
            let wanted = Selection { pods: Vec::from_iter(incident.pod.clone()), tail: None, since };
            let keep = |line: Line| {
                lines.extend((line.time.duration_since(time) <= AROUND.1).then_some(line));
                lines.drain(..lines.len().saturating_sub(tail));
            };
            match self.logs(job, &wanted, keep).await {
                Ok(()) if lines.is_empty() => {}
                Ok(()) | Err(Error::Refused(_)) => break,
                Err(error) => return Err(error),
            }
        }
        let former = job.status.iter().flat_map(|status| &status.former_pods);
        for pod in former.filter(|pod| incident.pod.as_ref() == Some(&pod.name)).take(usize::from(lines.is_empty())) {
            let line = |text: &str| Line { time: pod.time.0, pod: short_name(job, &pod.name), text: text.into() };
            lines.extend(pod.last_lines.lines().map(line));
        }
        Ok(lines.split_off(lines.len().saturating_sub(tail)).into())
    }

    async fn chosen_pods(&self, job: &ElasticJob, wanted: &Selection) -> Result<Vec<Pod>, Error> {
        let is_named =
            |pod: &Pod| wanted.pods.iter().any(|it| *it == pod.name_any() || *it == short_name(job, &pod.name_any()));
        let mut pods = self.pods(job).await?;
        pods.retain(|pod| {
            main_state(pod).is_some_and(|state| state.waiting.is_none()) && (wanted.pods.is_empty() || is_named(pod))
        });
        Ok(pods)
    }

    /// A pod whose log is out of reach has none, so that a dead node hides no other's.
    async fn lines_of(
        &self,
        job: &ElasticJob,
        pod: &Pod,
        wanted: &Selection,
        follow: bool,
    ) -> Result<impl Stream<Item = Line> + Unpin + use<>, Error> {
        let (container, tail_lines) = (main_container(pod), wanted.tail.map(i64::from));
        let options = LogParams {
            container,
            follow,
            tail_lines,
            since_time: wanted.since,
            timestamps: true,
            ..Default::default()
        };
        let (name, api) = (pod.name_any(), self.api::<Pod>());
        let log = match patiently(api.log_stream(&name, &options)).await {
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
                let (mut log, mut bytes) = (log?, Vec::new());
                let mut part = futures::AsyncReadExt::take(&mut log, MOST_LINE_BYTES as u64);
                part.read_until(b'\n', &mut bytes).await.ok().filter(|&count| count > 0)?;
                let line = String::from_utf8_lossy(&bytes);
                let stamped = line.split_once(' ').and_then(|(time, text)| Some((time.parse().ok()?, text)));
                let (time, text) = stamped.unwrap_or((last, &line));
                Some((Line { time, pod, text: text.trim_end_matches(['\n', '\r']).into() }, (Some(log), time)))
            }
        });
        Ok(Box::pin(lines))
    }
}

/// `worker-3` for `gpt-edljob-worker-3`.
pub(crate) fn short_name(job: &ElasticJob, pod: &str) -> String {
    pod.strip_prefix(&format!("{}-edljob-", job.name_any())).unwrap_or(pod).into()
}

/// A timeout of 10 s in ten parts, so that it does not run out while a pager holds up the whole thread.
async fn patiently<T>(request: impl Future<Output = T>) -> Result<T, Elapsed> {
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
    let (name, containers) = (main_container(pod)?, pod.status.as_ref()?.container_statuses.as_ref()?);
    containers.iter().find(|container| container.name == name)?.state.as_ref()
}
