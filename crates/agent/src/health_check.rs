//! One pod's part in a health check. Its workers run `flexor_shim/health_check.py`, and write their results to files.

use std::{
    fs::{self, File},
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::ExitStatus,
    time::{Duration, Instant},
};

use flexor_rendezvous::{Assignment, HealthCheckResult};

use crate::{
    config::Config,
    error::Context,
    failure,
    network::Ports,
    process::{self, Pid},
    spawner::{STORE_HAS_NO_STANDBY, Spawner},
    worker_env,
};

/// Twice what the workers wait for each other, so that this runs out only for a device that hangs.
const TIMEOUT: Duration = Duration::from_secs(120);
const MAX_MESSAGE_CHARS: usize = 500;

#[derive(Debug)]
pub struct HealthCheck {
    assignment: Assignment,
    ports: Option<Ports>,
    /// Where the workers' output goes.
    folder: PathBuf,
    deadline: Instant,
    /// Each worker, with its time in microseconds once it has passed.
    workers: Vec<(Pid, Option<u32>)>,
    /// The slowest worker's time, or why the check failed.
    result: Option<Result<u32, String>>,
    has_ended: bool,
}

impl HealthCheck {
    pub fn new(assignment: Assignment, ports: Option<Ports>, folder: PathBuf, now: Instant) -> Self {
        Self { assignment, ports, folder, deadline: now + TIMEOUT, workers: Vec::new(), result: None, has_ended: false }
    }

    /// Whether it waits for [`Self::start`].
    pub fn is_starting(&self) -> bool {
        self.workers.is_empty() && self.result.is_none()
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Starts the store and the workers. Whatever keeps them from starting fails the check.
    pub async fn start(&mut self, config: &Config, spawner: &mut Spawner) {
        let listener = self.ports.take().and_then(|mut ports| ports.take_store_listener(&self.assignment));
        if let Some(listener) = listener
            && spawner.start_store(listener).await.is_none()
        {
            return self.fail(STORE_HAS_NO_STANDBY);
        }
        for local_rank in 0..config.processes {
            let env = worker_env::for_worker(config, &self.assignment, local_rank, Path::new("/dev/null"));
            let started = match self.create_output(local_rank as usize).context("open a file") {
                Ok(streams) => spawner.start_health_check(&env, streams).await,
                Err(error) => Err(error),
            };
            match started {
                Ok(pid) => self.workers.push((pid, None)),
                Err(error) => return self.fail(&error.to_string()),
            }
        }
    }

    /// The first result stands.
    pub fn fail(&mut self, why: &str) {
        self.result.get_or_insert_with(|| Err(format!("{why:.MAX_MESSAGE_CHARS$}")));
    }

    pub fn handle_exit(&mut self, pid: Pid, status: ExitStatus) {
        let Some(index) = self.workers.iter().position(|worker| *worker == (pid, None)) else { return };
        let [stdout, stderr] = self.output_files(index).map(|file| fs::read_to_string(file).unwrap_or_default());
        let time = stdout.lines().last().and_then(|line| line.parse().ok()).filter(|_| status.success());
        self.workers[index].1 = time;
        if time.is_none() {
            let tail = failure::tail(&stderr, MAX_MESSAGE_CHARS - 100);
            let why = format!("worker {index} {}: {tail}", process::describe(status));
            self.fail(why.trim_end_matches([':', ' ', '\n']));
        } else if self.workers.iter().all(|(_, time)| time.is_some()) {
            self.result.get_or_insert(Ok(self.workers.iter().filter_map(|(_, time)| *time).max().unwrap_or(0)));
        }
    }

    /// Kills its processes once there is a result. Until they are gone, it returns its deadline.
    pub fn advance(&mut self, spared: &[Pid], now: Instant) -> Option<Instant> {
        if now >= self.deadline {
            self.fail(&format!("it took over {TIMEOUT:?}"));
        }
        if self.result.is_some() {
            // A process that hangs in a broken driver never dies, and must not hold the result back.
            self.has_ended = process::kill_descendants(spared).is_empty() || now >= self.deadline;
        }
        match self.result.as_ref().filter(|_| self.has_ended) {
            Some(Ok(time)) => tracing::info!("passed a health check, in {} ms", time / 1000),
            Some(Err(why)) => tracing::warn!("failed a health check: {why}"),
            None => return Some(self.deadline),
        }
        None
    }

    pub fn report(&self) -> Option<HealthCheckResult> {
        self.result.clone().map(|result| HealthCheckResult { assignment: self.assignment, result })
    }

    fn create_output(&self, worker: usize) -> io::Result<[OwnedFd; 2]> {
        let [stdout, stderr] = self.output_files(worker).map(File::create);
        Ok([stdout?.into(), stderr?.into()])
    }

    fn output_files(&self, worker: usize) -> [PathBuf; 2] {
        ["out", "err"].map(|stream| self.folder.join(format!("check-{worker}.{stream}")))
    }
}
