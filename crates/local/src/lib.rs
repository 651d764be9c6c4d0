//! Runs an ElasticJob on one machine, with processes for pods, and the operator's own decisions and coordinator.

mod error;
mod manifest_file;
mod pod;
mod ports;
mod python;
mod server;
mod status_file;
mod template;

use std::{collections::BTreeMap, path::Path, time::Duration};

use flexor_agent::process::{self, Reaper, Signal, Signals};
use flexor_api::{ElasticJob, Phase};
use flexor_operator::job::{Actions, LiveJob, Now, has_server_autoscaling};
use flexor_rendezvous::PodName;
use tokio::time::Instant;

pub use crate::error::Error;
use crate::{manifest_file::ManifestFile, pod::Pod, ports::Ports};

/// How often the manifest is read for changes.
const READ_INTERVAL: Duration = Duration::from_millis(200);
/// The reason that status gives for having no brain. Local processes have no resources that it could allocate.
const NO_BRAIN: &str = "flexor local has none";

/// Runs the job in `manifest` to its end, following edits of the file. Its status is kept in `status_file`.
pub async fn run(manifest: &Path, status_file: Option<&Path>) -> Result<(), Error> {
    let mut file = ManifestFile::open(manifest)?;
    let mut signals = Signals::new(&[Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP])?;
    let mut reaper = Reaper::new()?;
    let mut live = LiveJob::new(&file.job, &[], Now::read());
    live.handle_allocation(Err(NO_BRAIN.into()));
    let credentials = server::serve(&live, &file.job).await?;

    let mut pods = BTreeMap::<PodName, Pod>::new();
    let mut changes = live.host().subscribe();
    let mut ports = Ports::default();
    let mut interrupted = None;
    loop {
        let mut job = file.job.clone();
        job.spec.suspend = interrupted.map(|_| true).or(job.spec.suspend);
        // As on a cluster, the pods of a job that is deleted have only their grace period.
        job.metadata.deletion_timestamp = interrupted.map(|_| jiff::Timestamp::now().into());
        live.set_ignored_settings(Vec::from_iter(disable_server_autoscaling(&mut job)));
        let views: Vec<_> = pods.values().map(|pod| pod.view.clone()).collect();
        let actions = live.decide(&job, &views, Now::read());
        live.handle_stored();
        let wake = Instant::now() + actions.wake.map_or(READ_INTERVAL, |wake| wake.min(READ_INTERVAL));
        for (task, pod) in &actions.route {
            live.handle_routed(*task, ports.route(*task, pod.clone())?);
        }
        apply(actions, &job, &mut live, &mut pods, credentials.path());
        if let Some(path) = status_file {
            status_file::write(path, &job, &live, &pods)?;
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
                // There is no container to end the processes that a pod leaves behind.
                process::kill_descendants(&pods.values().filter_map(|pod| pod.pid).collect::<Vec<_>>());
            }
            _ = changes.changed() => {}
            () = tokio::time::sleep_until(wake) => file.reload_if_changed(),
        }
    }
}

/// A parameter-server job autoscales without asking the brain, so that is turned off in its spec.
/// Returns a note for the user if this changes anything.
fn disable_server_autoscaling(job: &mut ElasticJob) -> Option<String> {
    (job.spec.is_parameter_server_job() && has_server_autoscaling(&job.spec)).then(|| {
        job.spec.optimize_mode = Some("manual".into());
        format!("the brain does not size the job: {NO_BRAIN}")
    })
}

fn apply(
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
