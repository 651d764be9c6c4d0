//! One pod's part in a health check. Its workers run `flexor_shim/checkup.py`, and answer in files.

use std::{
    fs::{self, File},
    io,
    os::fd::OwnedFd,
    path::PathBuf,
    process::ExitStatus,
    time::{Duration, Instant},
};

use flexor_rendezvous::{Assignment, Checked};

use crate::{
    failure,
    network::Ports,
    process::{self, Pid},
};

/// Twice what the workers wait for each other, so that this runs out only for a device that hangs.
const TIMEOUT: Duration = Duration::from_secs(120);
const MOST_CHARACTERS: usize = 500;

#[derive(Debug)]
pub struct Checkup {
    pub assignment: Assignment,
    pub ports: Option<Ports>,
    folder: PathBuf,
    deadline: Instant,
    /// Each worker, and once it has passed its time.
    workers: Vec<(Pid, Option<u32>)>,
    result: Option<Result<u32, String>>,
    has_ended: bool,
}

impl Checkup {
    pub fn new(assignment: Assignment, ports: Option<Ports>, folder: PathBuf, now: Instant) -> Self {
        Self { assignment, ports, folder, deadline: now + TIMEOUT, workers: Vec::new(), result: None, has_ended: false }
    }

    pub fn is_unstarted(&self) -> bool {
        self.workers.is_empty() && self.result.is_none()
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// The standard output and error of the next worker.
    pub fn streams(&self) -> io::Result<[OwnedFd; 2]> {
        let [output, error] = self.files(self.workers.len()).map(File::create);
        Ok([output?.into(), error?.into()])
    }

    pub fn add_worker(&mut self, pid: Pid) {
        self.workers.push((pid, None));
    }

    /// The first result stands.
    pub fn fail(&mut self, why: &str) {
        self.result.get_or_insert_with(|| Err(format!("{why:.MOST_CHARACTERS$}")));
    }

    pub fn handle_exit(&mut self, pid: Pid, status: ExitStatus) {
        let Some(index) = self.workers.iter().position(|worker| *worker == (pid, None)) else { return };
        let [output, error] = self.files(index).map(|file| fs::read_to_string(file).unwrap_or_default());
        let time = output.lines().last().and_then(|line| line.parse().ok()).filter(|_| status.success());
        self.workers[index].1 = time;
        if time.is_none() {
            let said = failure::end_of(&error, MOST_CHARACTERS - 100);
            self.fail(
                format!("worker {index} {}: {said}", process::describe(status)).trim_end_matches([':', ' ', '\n']),
            );
        } else if self.workers.iter().all(|(_, time)| time.is_some()) {
            self.result.get_or_insert(Ok(self.workers.iter().filter_map(|(_, time)| *time).max().unwrap_or(0)));
        }
    }

    /// Clears its processes away once there is a result, and until then returns its deadline.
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

    pub fn report(&self) -> Option<Checked> {
        self.result.clone().map(|result| Checked { assignment: self.assignment, result })
    }

    fn files(&self, worker: usize) -> [PathBuf; 2] {
        ["out", "err"].map(|stream| self.folder.join(format!("check-{worker}.{stream}")))
    }
}
