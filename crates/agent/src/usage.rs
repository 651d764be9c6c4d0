//! Measures the pod's use of CPUs, memory and GPUs, for the brain. `flexor_shim/usage.py` adds what only a worker sees.

use std::{
    env,
    time::{Duration, Instant},
};

use flexor_checkpoint::memory_in_use;
use flexor_rendezvous::Usage;

use crate::process::{self, Pid};

const WINDOW: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct UsageMeter {
    /// CPU and memory are measured only then. Elsewhere the cgroup holds more than the job, and `/proc` is long.
    is_in_container: bool,
    /// When the window began, and the workers' CPU time by then.
    window: Option<(Instant, Duration)>,
    is_ready: bool,
    has_loop: bool,
    usage: Usage,
}

impl UsageMeter {
    pub fn new() -> Self {
        let is_in_container = env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        Self { is_in_container, window: None, is_ready: false, has_loop: false, usage: Usage::default() }
    }

    pub fn loop_begins(&mut self, total_steps: Option<u64>) {
        self.has_loop = true;
        self.usage.total_steps = total_steps;
    }

    pub fn record_batch_size(&mut self, samples: u32) {
        self.usage.samples = self.usage.samples.max(Some(samples));
    }

    pub fn record_gpu_utilization(&mut self, percent: u8) {
        self.usage.accelerator_percent = Some(percent.min(100));
    }

    /// Closes the window if it is over. Only steps call this, so set-up and pauses are not mistaken for training.
    pub fn step_ends(&mut self, workers: &[Pid], now: Instant) {
        if self.window.is_some_and(|(began, _)| now < began + WINDOW) {
            return;
        }
        let mut cpu_time = Duration::ZERO;
        if self.is_in_container {
            cpu_time = process::activity_by_session(workers).values().map(|activity| activity.cpu_time).sum();
            self.usage.memory_bytes = self.usage.memory_bytes.max(memory_in_use().unwrap_or(0));
        }
        if let Some((began, before)) = self.window.replace((now, cpu_time)) {
            self.usage.millicores = (1000.0 * cpu_time.saturating_sub(before).div_duration_f64(now - began)) as u32;
            self.is_ready = true;
        }
    }

    pub fn report(&self) -> Option<Usage> {
        self.is_ready.then(|| Usage { samples: self.usage.samples.filter(|_| !self.has_loop), ..self.usage })
    }
}
