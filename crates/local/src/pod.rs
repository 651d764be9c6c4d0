//! A process that takes the place of a pod.

use std::{
    env, io,
    path::Path,
    process::{Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use flexor_agent::process::{self, Pid, Signal};
use flexor_api::{ElasticJob, Pool};
use flexor_operator::pod::{NewPod, PodDetails, PodState, PodView, launch_flag, revision};

use crate::{python, template};

#[derive(Debug)]
pub struct Pod {
    pub view: PodView,
    /// Its first process, while that runs.
    pub pid: Option<Pid>,
    grace: Duration,
    stopping_since: Option<Instant>,
}

impl Pod {
    pub fn start(job: &ElasticJob, new: &NewPod, credentials: &Path) -> Self {
        let pool = &job.spec.replica_specs[&new.pool];
        let started = spawn(job, pool, new, credentials);
        let state = match &started {
            Ok(pid) => {
                tracing::info!("pod {} is process {pid}", new.name);
                PodState::Running(jiff::Timestamp::now())
            }
            Err(error) => PodState::unstarted(format!("cannot start: {error}")),
        };
        let NewPod { name, pool: pool_name, id, index, .. } = new.clone();
        let revision = revision(job, pool);
        let view = PodView {
            name,
            pool: pool_name,
            id,
            index,
            revision,
            deleting: false,
            holds_resources: started.is_ok(),
            state,
            details: PodDetails::default(),
        };
        Self { view, pid: started.ok(), grace: pool.template.grace(), stopping_since: None }
    }

    pub fn is_running(&self) -> bool {
        self.pid.is_some()
    }

    /// Sends SIGTERM, or when called again after the grace period, SIGKILL.
    pub fn stop(&mut self) {
        let Some(pid) = self.pid else { return };
        match self.stopping_since {
            None => _ = process::signal_group(pid, Signal::SIGTERM),
            Some(since) if since.elapsed() >= self.grace => _ = process::signal_group(pid, Signal::SIGKILL),
            Some(_) => {}
        }
        self.stopping_since.get_or_insert_with(Instant::now);
    }

    pub fn handle_exit(&mut self, pid: Pid, status: ExitStatus) {
        if self.pid.take_if(|own| *own == pid).is_some() {
            self.view.state = PodState::exited(process::exit_code(status).into(), "");
            self.view.holds_resources = false;
        }
    }
}

fn spawn(job: &ElasticJob, pool: &Pool, new: &NewPod, credentials: &Path) -> io::Result<Pid> {
    let variables = template::environment(job, pool, new);
    let mut command = Command::new(env::current_exe()?);
    command.args(["agent", launch_flag(job, pool), "--"]);
    command.args(pool.template.command().iter().map(|word| template::expand(word, &variables)));
    command.envs(python::variables()?);
    command.envs(variables).env(flexor_api::env::CREDENTIALS_DIR, credentials).stdin(Stdio::null());
    if let Some(folder) = template::working_dir(pool) {
        command.current_dir(folder);
    }
    process::spawn(&mut command).map_err(io::Error::other)
}
