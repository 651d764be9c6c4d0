//! Hang detection: finds a worker that a signal has stopped, and once steps cease, samples what each worker is doing.
//!
//! It only gathers evidence. The coordinator decides whether a stall is a hang, since it hears from every pod. The
//! samples come from `flexor_shim/watchdog.py`.

use std::time::{Duration, Instant};

use flexor_rendezvous::{Progress, Rank, StackGroup, Stall, Step};

use crate::{
    process::{self, Activity},
    stacks::StackRequest,
    worker_channel::StackSample,
    workers::Workers,
};

const TICK: Duration = Duration::from_millis(500);
/// A worker is stopped for good when this many ticks in a row find it stopped. Counting ticks, and not time, allows
/// for a scheduler that stops and continues the agent along with its workers.
const STOPPED_TICKS: u32 = 5;
/// Sampling begins once there has been no step for this long, plus the time of three steps.
const STALL: Duration = Duration::from_secs(3);
const STALL_BEFORE_FIRST_STEP: Duration = Duration::from_secs(15);
/// Each sample costs a worker some tens of milliseconds, so the interval grows as a stall goes on.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_secs(10);
/// A worker that reads or writes more than this is active.
const MIN_BYTES_PER_SECOND: f64 = 100e3;
/// Keeps a report far below the limit on messages.
const MAX_STACK_GROUPS: usize = 16;

#[derive(Debug)]
pub struct Watchdog {
    /// By local rank.
    watched: Vec<WatchedWorker>,
    next_tick: Instant,
    steps: Step,
    /// When that count of steps was first seen.
    idle_since: Instant,
    /// Present during a stall.
    sampling: Option<Sampling>,
    stall: Option<Stall>,
}

impl Watchdog {
    pub fn new(first_rank: Rank, worker_count: u32, now: Instant) -> Self {
        let watched = (0..worker_count).map(|local_rank| WatchedWorker::new(Rank(first_rank.0 + local_rank))).collect();
        Self { watched, next_tick: now, steps: Step(0), idle_since: now, sampling: None, stall: None }
    }

    pub fn record_sample(&mut self, local_rank: u32, sample: StackSample) {
        let worker = &mut self.watched[local_rank as usize];
        worker.new_sample = Some(sample.clone());
        worker.sample_for_user = Some(sample);
    }

    pub fn handle_stack_request(&mut self, request: StackRequest, workers: &Workers) {
        match request {
            StackRequest::Sample => {
                for (watched, worker) in self.watched.iter_mut().zip(workers.iter()) {
                    watched.sample_for_user = None;
                    worker.request_stack_sample();
                }
            }
            StackRequest::Collect(reply) => _ = reply.send(self.stack_groups(|worker| &worker.sample_for_user)),
        }
    }

    /// Does what is due, and returns when to be called again.
    pub fn advance(&mut self, workers: &Workers, progress: &Progress, is_saving: bool, now: Instant) -> Instant {
        // A tick that is this late means that the agent was itself stopped. That time is no stall.
        if progress.steps != self.steps || now > self.next_tick + STALL {
            self.steps = progress.steps;
            self.idle_since = now;
            self.sampling = None;
            self.stall = None;
        }
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            for (watched, worker) in self.watched.iter_mut().zip(workers.iter()) {
                watched.stopped_ticks = if worker.is_stopped() { watched.stopped_ticks + 1 } else { 0 };
            }
            if self.is_sample_due(progress, now) {
                self.sample(workers, is_saving, now);
            }
        }
        self.next_tick
    }

    /// A worker that a signal has stopped, and nothing has continued.
    pub fn stopped_worker(&self) -> Option<Rank> {
        self.watched.iter().find(|worker| worker.stopped_ticks >= STOPPED_TICKS).map(|worker| worker.rank)
    }

    pub fn stall(&self) -> Option<Stall> {
        self.stall.clone()
    }

    fn is_sample_due(&self, progress: &Progress, now: Instant) -> bool {
        let idle = now - self.idle_since;
        match self.sampling {
            Some(last) => now >= last.sampled_at + (idle / 10).clamp(MIN_SAMPLE_INTERVAL, MAX_SAMPLE_INTERVAL),
            None if progress.steps == Step(0) => idle >= STALL_BEFORE_FIRST_STEP,
            None => idle >= STALL + 3 * progress.time_of(Step(1)),
        }
    }

    /// Takes in the answers to the last request for samples, and sends the next.
    fn sample(&mut self, workers: &Workers, is_saving: bool, now: Instant) {
        let activity = process::activity_by_session(&workers.pids());
        let elapsed = self.sampling.map_or(Duration::ZERO, |last| now - last.sampled_at);
        let mut is_active = is_saving;
        for (watched, worker) in self.watched.iter_mut().zip(workers.iter()) {
            is_active |= watched.update(activity.get(&worker.pid).copied().unwrap_or_default(), elapsed);
            worker.request_stack_sample();
        }

        let active_at = self.sampling.filter(|_| !is_active).map_or(now, |last| last.active_at);
        // The first request has no answers yet.
        if self.sampling.replace(Sampling { sampled_at: now, active_at }).is_some() {
            let mut stack_groups = self.stack_groups(|worker| &worker.last_sample);
            stack_groups.truncate(MAX_STACK_GROUPS);
            self.stall = Some(Stall { quiet: now - active_at, stack_groups });
        }
    }

    /// Groups the workers whose samples are alike.
    fn stack_groups(&self, sample_of: impl Fn(&WatchedWorker) -> &Option<StackSample>) -> Vec<StackGroup> {
        let mut groups: Vec<StackGroup> = Vec::new();
        for worker in &self.watched {
            let StackSample { stack, waits, .. } = sample_of(worker).clone().unwrap_or_default();
            match groups.iter_mut().find(|group| group.stack == stack && group.waits == waits) {
                Some(group) => group.ranks.push(worker.rank),
                None => groups.push(StackGroup { ranks: vec![worker.rank], stack, waits }),
            }
        }
        groups
    }
}

#[derive(Clone, Copy, Debug)]
struct Sampling {
    sampled_at: Instant,
    /// When a worker was last found active.
    active_at: Instant,
}

#[derive(Debug)]
struct WatchedWorker {
    rank: Rank,
    stopped_ticks: u32,
    /// Its answer to the watchdog's latest request.
    new_sample: Option<StackSample>,
    /// Its answer to the request before.
    last_sample: Option<StackSample>,
    /// Its answer since a user last asked for stacks.
    sample_for_user: Option<StackSample>,
    activity: Activity,
}

impl WatchedWorker {
    fn new(rank: Rank) -> Self {
        let activity = Activity::default();
        Self { rank, stopped_ticks: 0, new_sample: None, last_sample: None, sample_for_user: None, activity }
    }

    /// Returns whether the worker has been active in the time that has `elapsed` since the last call.
    fn update(&mut self, activity: Activity, elapsed: Duration) -> bool {
        let has_moved = self.new_sample != self.last_sample;
        self.last_sample = self.new_sample.take();
        // A rank that waits for a collective, a send or a receive on a GPU spins, so its CPU time means nothing.
        let is_waiting = self.last_sample.as_ref().is_some_and(|sample| !sample.waits.is_empty());
        let before = std::mem::replace(&mut self.activity, activity);
        let computes = activity.cpu_time.saturating_sub(before.cpu_time) > elapsed / 10 && !is_waiting;
        let io_bytes = activity.io_bytes.saturating_sub(before.io_bytes);
        has_moved || computes || io_bytes as f64 > MIN_BYTES_PER_SECOND * elapsed.as_secs_f64()
    }
}
