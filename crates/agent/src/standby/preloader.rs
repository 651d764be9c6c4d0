//! Keeps a standby ready to fork at all times, while a fork of it tries the next import.

use std::{
    collections::VecDeque,
    os::fd::RawFd,
    time::{Duration, Instant},
};

use flexor_rendezvous::ColdImport;

use super::{
    cold_imports::ColdImports,
    handle::{Fork, Preloaded, Standby, Startup},
    import::{Import, ImportMismatch, Rejection},
};
use crate::process::Pid;

/// An import that takes this long is left to the workers.
const IMPORT_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_IMPORTS_IN_A_TRIAL: usize = 100;
/// After this many failures, no other standby is started.
const MAX_FAILURES: u32 = 3;
/// So that the lists of imports fit their messages.
const MAX_IMPORTS: usize = 1000;

#[derive(Debug, Default)]
pub struct Preloader {
    /// The standby that has imported the script's prologue. It stays, in case a later import proves wrong.
    base: Option<Ready>,
    /// The standby that has made the most imports, if that is another.
    latest: Option<Ready>,
    trial: Option<Trial>,
    queue: VecDeque<QueuedImport>,
    /// The imports that `base` has made.
    prologue: Vec<String>,
    /// The further ones that `latest` has made.
    learned: Vec<String>,
    cold: ColdImports,
    /// How many standbys have died, or have failed to fork, with none to fall back on.
    failures: u32,
}

/// Who asks for an import.
#[derive(Debug, PartialEq, Eq)]
pub enum Origin {
    /// The script's source. The first round waits for these, since its workers would make them anyway.
    Script,
    /// The pods that are training. A new pod waits for these before it interrupts them.
    Peers,
    Worker,
    /// The rejected import that needs this one.
    DependencyOf(String),
}

impl Preloader {
    /// Whether there is no standby, none is starting, and one is worth starting.
    pub fn needs_standby(&self) -> bool {
        self.is_empty() && self.failures < MAX_FAILURES
    }

    /// Begins with a standby that has only just been started.
    pub fn begin(&mut self, standby: Standby, now: Instant) {
        self.trial = Some(Trial { standby, tasks: Vec::new(), began: now });
    }

    /// Whether it has made the imports that a new pod waits for.
    pub fn is_warm(&self) -> bool {
        let is_starting = self.base.is_none() && self.trial.is_some();
        let mut tasks = self.trial.iter().flat_map(|trial| &trial.tasks).chain(&self.queue);
        !is_starting && !tasks.any(|task| matches!(task.origin, Origin::Script | Origin::Peers))
    }

    pub fn preloaded(&self) -> Option<&Preloaded> {
        self.best().map(|ready| &ready.preloaded)
    }

    pub fn pids(&self) -> Vec<Pid> {
        let ready = self.base.iter().chain(&self.latest).map(|ready| ready.standby.pid);
        ready.chain(self.trial.as_ref().map(|trial| trial.standby.pid)).collect()
    }

    pub fn enqueue(&mut self, import: Import, origin: Origin) {
        if !self.is_empty() && self.queue.len() < MAX_IMPORTS {
            self.queue.push_back(QueuedImport::new(Import { follows_code: true, ..import }, origin));
        }
    }

    /// Forks from what is ready. `None` means a cold start.
    pub async fn fork(&mut self, fork: &Fork<'_>, fds: &[RawFd]) -> Option<Pid> {
        let result = self.best()?.standby.fork(fork, fds).await;
        result.unwrap_or_else(|error| self.fail_to_fork(&error))
    }

    /// Starts the next import, and returns when to be called again at the latest.
    pub async fn advance(&mut self, now: Instant) -> Option<Instant> {
        if let Some(trial) = self.trial.take_if(|trial| now >= trial.began + IMPORT_TIMEOUT) {
            trial.standby.kill();
            self.fail(trial.tasks, format!("takes over {IMPORT_TIMEOUT:?} to import"), IMPORT_TIMEOUT);
        }
        while self.trial.is_none()
            && let Some(task) = self.queue.pop_front()
        {
            if self.cold.covers(&task.import.target) {
                self.end_prologue(&task);
            } else {
                self.begin_trial(task, now).await;
            }
        }
        if self.trial.is_none()
            && let Some(summary) = self.cold.take_summary()
        {
            tracing::warn!("{summary}");
        }
        self.trial.as_ref().map(|trial| trial.began + IMPORT_TIMEOUT)
    }

    /// Waits for the import that is being tried. It is safe to cancel.
    pub async fn next_result(&mut self) {
        let Some(trial) = &self.trial else { return std::future::pending().await };
        let report = trial.standby.startup_report().await;
        let Some(Trial { standby, mut tasks, began }) = self.trial.take() else { return };
        if let Some(QueuedImport { origin: Origin::DependencyOf(rejected), .. }) = tasks.first() {
            self.cold.discount(rejected, began.elapsed().as_secs_f64());
        }
        let mut rest = tasks.split_off(report.done.min(tasks.len())).into_iter();
        match report.state {
            Startup::Ready { preloaded, script } => {
                self.requeue(rest);
                if tasks.is_empty() {
                    self.requeue(script.into_iter().flatten().map(|import| QueuedImport::new(import, Origin::Script)));
                } else {
                    let targets = Vec::from_iter(tasks.iter().map(|task| task.import.target.as_str())).join(" ");
                    tracing::debug!("the standby has imported {targets} in {:.2?}", began.elapsed());
                }
                self.promote(Ready { standby, preloaded }, tasks);
            }
            Startup::Rejected(rejection) => {
                standby.kill();
                let rejected = rest.next();
                self.requeue(rest);
                if let Some(task) = rejected {
                    self.reject(task, rejection);
                }
                self.requeue(tasks.into_iter());
            }
        }
    }

    /// Drops the standbys that hold an import which a worker would have made differently.
    pub fn handle_mismatch(&mut self, ImportMismatch { target, is_outdated, rejection, .. }: ImportMismatch) {
        if is_outdated || self.prologue.contains(&target) {
            self.kill_all();
        } else {
            self.fall_back_to_base();
        }
        if !is_outdated {
            self.cold.add(target, rejection);
        }
    }

    /// Makes an import cold because workers of another pod could not use it. Returns whether that drops a standby.
    pub fn handle_peers_mismatch(&mut self, cold: &ColdImport) -> bool {
        if self.cold.covers(&cold.target) {
            return false;
        }
        let target = cold.target.clone();
        let rejection = Rejection::new(cold.why.clone(), cold.took.as_secs_f64());
        let tried = self.trial.iter().flat_map(|trial| &trial.tasks).find(|task| task.import.target == target);
        let is_held = tried.is_some() || self.learned.contains(&target) || self.prologue.contains(&target);
        if tried.is_some_and(|task| task.origin == Origin::Script) || self.prologue.contains(&target) {
            self.kill_all();
        } else if is_held {
            self.fall_back_to_base();
        }
        self.cold.add(target, rejection);
        is_held
    }

    pub fn handle_exit(&mut self, pid: Pid, ending: &str) {
        if let Some(trial) = self.trial.take_if(|trial| trial.standby.pid == pid) {
            self.fail(trial.tasks, format!("{ending} when it was imported ahead"), trial.began.elapsed());
        } else if self.latest.take_if(|ready| ready.standby.pid == pid).is_some() {
            self.fall_back_to_base();
        } else if self.base.take_if(|ready| ready.standby.pid == pid).is_some() {
            self.lose_base(ending);
        }
    }

    fn is_empty(&self) -> bool {
        self.base.is_none() && self.trial.is_none()
    }

    fn best(&self) -> Option<&Ready> {
        self.latest.as_ref().or(self.base.as_ref())
    }

    async fn begin_trial(&mut self, first: QueuedImport, now: Instant) {
        let mut tasks = vec![first];
        while tasks.len() < MAX_IMPORTS_IN_A_TRIAL
            && let Some(next) = self.queue.pop_front_if(|next| next.can_share_a_trial_with(&tasks[0]))
        {
            tasks.extend(Some(next).filter(|next| !self.cold.covers(&next.import.target)));
        }
        let cold = self.cold.modules();
        let Some(best) = self.best().filter(|best| best.preloaded.imports.len() + cold.len() < MAX_IMPORTS) else {
            return;
        };
        let more = tasks[1..].iter().map(|task| task.import.target.as_str()).collect();
        let forked = best.standby.fork_standby(&tasks[0].import, more, cold).await;
        let forked = forked.unwrap_or_else(|error| self.fail_to_fork(&error));
        self.trial = forked.map(|standby| Trial { standby, tasks, began: now });
    }

    fn promote(&mut self, ready: Ready, done: Vec<QueuedImport>) {
        let is_prologue = done.iter().all(|task| !task.import.follows_code);
        let targets = done.into_iter().map(|task| task.import.target);
        let replaced = if is_prologue {
            self.prologue.extend(targets);
            self.base.replace(ready)
        } else {
            self.learned.extend(targets);
            self.latest.replace(ready)
        };
        if let Some(replaced) = replaced {
            replaced.standby.kill();
        }
    }

    /// Puts `tasks` at the front of the queue, in their order.
    fn requeue(&mut self, tasks: impl DoubleEndedIterator<Item = QueuedImport>) {
        tasks.rev().for_each(|task| self.queue.push_front(task));
    }

    fn fail(&mut self, mut tasks: Vec<QueuedImport>, why: String, took: Duration) {
        if tasks.len() > 1 {
            return self.requeue(tasks.into_iter().map(|task| QueuedImport { needs_own_trial: true, ..task }));
        }
        let Some(task) = tasks.pop() else { return self.lose_base("did not start") };
        self.reject(task, Rejection::new(why, took.as_secs_f64()));
    }

    fn reject(&mut self, task: QueuedImport, mut rejection: Rejection) {
        let target = &task.import.target;
        tracing::debug!("the standby cannot import {target}, which {}", rejection.why);
        self.end_prologue(&task);
        self.requeue(rejection.dependencies.drain(..).map(|dependency| {
            let import = Import { target: dependency, follows_code: true, ..task.import.clone() };
            QueuedImport::new(import, Origin::DependencyOf(target.clone()))
        }));
        self.cold.add(task.import.target, rejection);
    }

    /// A cold module ends the prologue, since its code runs before all later imports. No round waits for those.
    fn end_prologue(&mut self, cold: &QueuedImport) {
        for task in self.queue.iter_mut().filter(|task| [&cold.origin, &task.origin] == [&Origin::Script; 2]) {
            task.import.follows_code = true;
            task.origin = Origin::Worker;
        }
    }

    fn fail_to_fork<T>(&mut self, error: &std::io::Error) -> Option<T> {
        if self.latest.is_some() {
            self.fall_back_to_base();
        } else {
            self.lose_base(&format!("cannot fork: {error}"));
        }
        None
    }

    fn lose_base(&mut self, what_happened: &str) {
        self.kill_all();
        self.failures += 1;
        let next = if self.needs_standby() { "starting another standby" } else { "workers will start cold" };
        tracing::warn!("{next}, because the standby {what_happened}");
    }

    fn fall_back_to_base(&mut self) {
        self.queue.clear();
        self.learned.clear();
        let trial = self.trial.take().map(|trial| trial.standby);
        trial.into_iter().chain(self.latest.take().map(|ready| ready.standby)).for_each(Standby::kill);
    }

    fn kill_all(&mut self) {
        self.fall_back_to_base();
        self.prologue.clear();
        if let Some(base) = self.base.take() {
            base.standby.kill();
        }
    }
}

#[derive(Debug)]
struct Ready {
    standby: Standby,
    preloaded: Preloaded,
}

/// A standby that is starting, or is making the imports of `tasks`.
#[derive(Debug)]
struct Trial {
    standby: Standby,
    tasks: Vec<QueuedImport>,
    began: Instant,
}

#[derive(Debug)]
struct QueuedImport {
    import: Import,
    origin: Origin,
    /// Whether it gets a trial to itself, because one that it shared has died without naming the cause.
    needs_own_trial: bool,
}

impl QueuedImport {
    fn new(import: Import, origin: Origin) -> Self {
        Self { import, origin, needs_own_trial: false }
    }

    fn can_share_a_trial_with(&self, other: &Self) -> bool {
        let may_share = |task: &Self| task.import.follows_code && !task.needs_own_trial;
        let [ours, theirs] = [self, other].map(|task| (&task.origin, &task.import.env, &task.import.changed_settings));
        may_share(self) && may_share(other) && ours == theirs
    }
}
