//! Runs an ElasticJob on one machine, with processes for pods, and the operator's own decisions and coordinator.

mod pod;
mod ports;
mod python;
mod template;

use std::{
    collections::BTreeMap,
    fs, io,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use flexor_agent::process::{self, Reaper, Signal, Signals};
use flexor_api::{
    ElasticJob, Phase, Problem, StrategySource,
    manifest::{self, Document},
};
use flexor_operator::job::{Actions, LiveJob, Now, is_for_the_brain};
use flexor_rendezvous::{
    PodName,
    server::{self, Whereabouts},
};
use serde_json::json;
use tempfile::TempDir;
use tokio::{net::TcpListener, time::Instant};

use crate::{pod::Pod, ports::Ports};

/// How often the manifest is read for changes.
const READ_INTERVAL: Duration = Duration::from_millis(200);
/// Why the brain does nothing here. Processes have no resources for it to choose.
const NO_BRAIN: &str = "flexor local has none";

/// Why a local job did not succeed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file holds no job that could run.
    #[error("{path}: {1}", path = .0.display())]
    Manifest(PathBuf, String),
    /// The job has failed, for the reason that its last event gave.
    #[error("the job has failed")]
    Failed,
    /// The user ended it.
    #[error("the job was stopped by {0}")]
    Interrupted(Signal),
    /// A call to the system failed.
    #[error("cannot run the job on this machine: {0}")]
    System(#[from] io::Error),
}

/// Runs the job in `manifest` to its end, following edits of the file. Its status is kept in `status_file`.
pub async fn run(manifest: &Path, status_file: Option<&Path>) -> Result<(), Error> {
    let mut source = Source::open(manifest)?;
    let mut signals = Signals::new(&[Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP])?;
    let mut reaper = Reaper::new()?;
    let mut live = LiveJob::new(&source.job, &[], Now::read());
    live.handle_grant(Err(NO_BRAIN.into()));
    let credentials = serve(&live, &source.job).await?;

    let (mut pods, mut news) = (BTreeMap::<PodName, Pod>::new(), live.host().news());
    let (mut ports, mut interrupted) = (Ports::default(), None);
    loop {
        let mut job = source.job.clone();
        job.spec.suspend = interrupted.map(|_| true).or(job.spec.suspend);
        // As on a cluster, the pods of a job that is deleted have only their grace period.
        job.metadata.deletion_timestamp = interrupted.map(|_| jiff::Timestamp::now().into());
        live.set_idle_settings(Vec::from_iter(turn_the_brain_off(&mut job)));
        let views: Vec<_> = pods.values().map(|pod| pod.view.clone()).collect();
        let actions = live.decide(&job, &views, Now::read());
        live.handle_stored();
        let wake = Instant::now() + actions.wake.map_or(READ_INTERVAL, |wake| wake.min(READ_INTERVAL));
        for (place, pod) in &actions.route {
            live.handle_routed(*place, ports.route(*place, pod.clone())?);
        }
        carry_out(actions, &job, &mut live, &mut pods, credentials.path());
        if let Some(path) = status_file {
            write_status(path, &job, &live, &pods)?;
        }

        let phase = live.status().phase;
        match interrupted {
            _ if pods.values().any(Pod::is_running) => {}
            _ if phase.is_finished() => return if phase == Phase::Succeeded { Ok(()) } else { Err(Error::Failed) },
            Some(signal) => return Err(Error::Interrupted(signal)),
            None => {}
        }
        tokio::select! {
            signal = signals.next() => if interrupted.replace(signal).is_some() {
                process::kill_descendants(&[]);
            },
            (pid, status) = reaper.next() => {
                pods.values_mut().for_each(|pod| pod.handle_exit(pid, status));
                // With no container around it, what a pod leaves behind would live on.
                process::kill_descendants(&pods.values().filter_map(|pod| pod.pid).collect::<Vec<_>>());
            }
            _ = news.changed() => {}
            () = tokio::time::sleep_until(wake) => source.follow(),
        }
    }
}

/// A parameter-server job is sized by rules that ask for no grant. Returns a sentence, if they would have applied.
fn turn_the_brain_off(job: &mut ElasticJob) -> Option<String> {
    (job.spec.has_servers() && is_for_the_brain(&job.spec)).then(|| {
        job.spec.optimize_mode = Some("manual".into());
        format!("the brain does not size the job: {NO_BRAIN}")
    })
}

fn carry_out(
    actions: Actions,
    job: &ElasticJob,
    live: &mut LiveJob,
    pods: &mut BTreeMap<PodName, Pod>,
    credentials: &Path,
) {
    for event in &actions.events {
        if event.warning { tracing::warn!("{}", event.message) } else { tracing::info!("{}", event.message) }
    }
    for new in actions.create {
        pods.insert(new.name.clone(), Pod::start(job, &new, credentials));
        live.handle_created(new, Now::read());
    }
    for pod in pods.values_mut() {
        pod.view.deleting |= actions.delete.contains(&pod.view.name);
        if pod.view.deleting || actions.stop.contains(&pod.view.name) {
            pod.stop();
        }
    }
    pods.retain(|_, pod| pod.is_running() || !pod.view.deleting);
}

/// Serves the job's coordinator on loopback, and returns the folder that tells its agents how to reach it.
async fn serve(live: &LiveJob, job: &ElasticJob) -> io::Result<TempDir> {
    let token = random_digits()?;
    let (listener, folder) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?, TempDir::with_prefix("flexor-")?);
    fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    fs::write(folder.path().join("address"), listener.local_addr()?.to_string())?;
    fs::write(folder.path().join("token"), &token)?;
    let directory =
        (job.metadata.uid.clone().unwrap_or_default(), Whereabouts::Here { host: live.host().clone(), token });
    tokio::spawn(server::serve(listener, None, Arc::new(directory)));
    Ok(folder)
}

fn random_digits() -> io::Result<String> {
    let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
    Ok(hex::encode(random.map_err(|_| io::Error::other("no source of random numbers"))?.expose()))
}

/// The file reads as an ElasticJob too.
fn write_status(path: &Path, job: &ElasticJob, live: &LiveJob, pods: &BTreeMap<PodName, Pod>) -> io::Result<()> {
    let pids: BTreeMap<_, _> = pods.iter().filter_map(|(name, pod)| Some((name, pod.pid?.as_raw()))).collect();
    let staged = path.with_added_extension("new");
    let metadata = json!({"name": job.metadata.name, "namespace": "local"});
    let state = json!({"metadata": metadata, "spec": job.spec, "status": live.status(), "pods": pids});
    fs::write(&staged, format!("{state:#}\n"))
        .and_then(|()| fs::rename(&staged, path))
        .map_err(|error| io::Error::other(format!("cannot write {}: {error}", path.display())))
}

/// The manifest file, and the latest good job in it.
struct Source<'a> {
    path: &'a Path,
    job: ElasticJob,
    seen: Option<(std::time::SystemTime, u64)>,
}

impl<'a> Source<'a> {
    fn open(path: &'a Path) -> Result<Self, Error> {
        let seen = stamp(path);
        let mut job = Self::read(path).map_err(|why| Error::Manifest(path.into(), why))?;
        // Each invocation is a job of its own. Workers tell from the prefix that they are on no cluster.
        job.metadata.uid = Some(format!("local-{:.16}", random_digits()?));
        template::report_unhonoured(&job, None);
        Ok(Self { path, job, seen })
    }

    fn follow(&mut self) {
        let now = stamp(self.path);
        if now.is_none() || std::mem::replace(&mut self.seen, now) == now {
            return;
        }
        match Self::read(self.path) {
            Ok(job) if job.spec.has_servers() != self.job.spec.has_servers() => {
                tracing::warn!(
                    "{}: the job goes on unchanged: it cannot gain or lose its pool `ps`",
                    self.path.display()
                )
            }
            Ok(job) => {
                template::report_unhonoured(&job, Some(&self.job));
                self.job.spec = job.spec;
                self.job.metadata.annotations = job.metadata.annotations;
            }
            Err(why) => tracing::warn!("{}: the job goes on unchanged, because {why}", self.path.display()),
        }
    }

    fn read(path: &Path) -> Result<ElasticJob, String> {
        let (documents, mut jobs) = (manifest::read(path).map_err(|error| error.to_string())?, Vec::new());
        let has_no_effect =
            |kind: &str| tracing::warn!("the {kind} in {} has no effect on this machine", path.display());
        for document in &documents {
            match document {
                Document::Job(job) => jobs.push(job.clone()),
                Document::Refused(problems) => return Err(Problem::list(problems)),
                Document::Strategy(_) => return Err("a strategy stands beside the job: put it in spec.strategy".into()),
                Document::ConfigMap(_) => {}
                Document::Plan(_) => has_no_effect("ScalePlan"),
                Document::Other { kind } => has_no_effect(kind),
            }
        }
        let [mut job] = <[_; 1]>::try_from(jobs)
            .map_err(|jobs| format!("it must hold one ElasticJob, and holds {}", jobs.len()))?;
        job.spec.translate().iter().for_each(|note| tracing::warn!("{note}"));

        let mut config_maps = documents.iter().filter(|document| matches!(document, Document::ConfigMap(_))).count();
        if let Some((name, _)) = job.spec.strategy_from.as_ref().and_then(StrategySource::config_map) {
            let strategy = manifest::strategy_beside(&job, &documents)
                .ok_or_else(|| format!("the ConfigMap {name} is not in it: add that, after a line with ---"))?;
            (job.spec.strategy, job.spec.strategy_from) = (Some(strategy.map_err(|error| error.to_string())?), None);
            config_maps -= 1;
        }
        if config_maps > 0 {
            has_no_effect("ConfigMap");
        }
        Ok(*job)
    }
}

fn stamp(path: &Path) -> Option<(std::time::SystemTime, u64)> {
    let metadata = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    Some((metadata.modified().ok()?, metadata.len()))
}
