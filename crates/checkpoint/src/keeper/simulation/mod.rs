//! Simulates jobs with real keepers on one path, through dead workers and pods, resizes, stops, competing jobs and
//! failing storage.
//!
//! After each of those a round begins, and what it loads is checked against four invariants:
//!
//! 1. It is one save, whole, of this job or of one that had the path before it.
//! 2. It is no older than any step of which every part survives somewhere.
//! 3. It is no older than what was reported as stored, as handed over, or as replicated before one pod died.
//! 4. It is the step that the keeper reports, from which status counts the loss.
//!
//! `edits.rs` checks the same invariants for jobs whose pods are all replaced.
//!
//! A seed decides the faults, but not the order of a pod's tasks that wake at one instant.

mod edits;
mod script;
mod world;

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    os::unix::net::SocketAddr,
    pin::pin,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use serde_json::{Value, json};
use tokio::time::sleep;

use self::{
    script::{Outcome, PART_BYTES, Script, State},
    world::{NO_STORAGE, PodId, World},
};
use super::memory::Memory;
use crate::{Journal, Keeper, seeds, storage::faulty::Health};

const ROUNDS: usize = 6;
const MAX_PODS: usize = 4;

struct Simulation {
    world: World,
    /// Later jobs have higher numbers.
    job: u64,
    settings: Value,
    ranks_per_pod: usize,
    pods: Vec<PodId>,
    /// The pods of the last round, in the order of their ranks.
    members: Vec<PodId>,
    /// The last step that was saved. No step is used twice, so a step identifies its save.
    step: u64,
    /// The step that the next round must resume at least.
    promised: Option<u64>,
    /// The same if memory is lost.
    stored: Option<u64>,
    /// Whether `promised` still holds if any one pod dies.
    is_replicated: bool,
    /// How often each thing has happened.
    counts: BTreeMap<&'static str, u64>,
}

/// What a script has been told while it trained.
#[derive(Default)]
struct Progress {
    step: Cell<u64>,
    whole: Cell<Option<u64>>,
    stored: Cell<Option<u64>>,
}

#[test]
fn a_round_resumes_all_that_survives_or_was_promised_and_nothing_of_a_later_run() {
    let seeds = seeds::chosen_or(0..24);
    let is_broad = seeds.end - seeds.start >= 24;
    let mut counts = BTreeMap::new();
    for seed in seeds {
        let mut simulation = Simulation::new(seed, counts);
        (0..ROUNDS).for_each(|_| simulation.round());
        counts = simulation.counts;
    }
    println!("{counts:#?}");
    for event in ["from memory", "from storage", "sat out", "death", "hand-over", "stop", "rival refused", "path taken"]
    {
        assert!(!is_broad || counts.contains_key(event), "no seed has a case of {event}");
    }
}

#[test]
fn a_new_first_pod_waits_for_frozen_storage_when_another_pod_knows_of_a_later_step_there() {
    play(1366);
}

#[test]
fn a_pod_that_sits_out_stays_until_the_snapshot_that_was_resumed_from_it_is_stored() {
    play(2543);
    play(7970);
}

#[test]
fn a_pod_that_sits_out_with_parts_that_nobody_needs_leaves() {
    play(1226);
}

#[test]
fn what_pods_hold_from_before_a_round_that_they_sat_out_does_not_stand_in_for_frozen_storage() {
    play(8463);
}

fn play(seed: u64) {
    let mut simulation = Simulation::new(seed, BTreeMap::new());
    (0..ROUNDS).for_each(|_| simulation.round());
}

impl Simulation {
    fn new(seed: u64, counts: BTreeMap<&'static str, u64>) -> Self {
        let mut world = World::new(seed);
        let random = &mut world.random;
        let slots = (random.u8(..4) == 0).then(|| random.u64(..8));
        let settings = json!({
            "keep": random.usize(1..=2),
            "persist_every_ms": random.choice([300, 3_000, 300_000]),
            "timeout_ms": 1_800_000,
            "max_memory": slots.map(|slots| slots * Memory::capacity_for(PART_BYTES)),
        });
        let ranks_per_pod = random.usize(1..=2);
        world.note(format!("{ranks_per_pod} ranks a pod, with {settings}"));
        Self {
            world,
            job: 0,
            settings,
            ranks_per_pod,
            pods: Vec::new(),
            members: Vec::new(),
            step: 0,
            promised: None,
            stored: None,
            is_replicated: false,
            counts,
        }
    }

    fn round(&mut self) {
        self.maybe_inject_storage_fault();
        if self.one_in(6) {
            self.cut_a_start_short();
        }
        let Some(mut script) = self.resume() else { return };
        self.maybe_inject_storage_fault();
        let fault = self.world.random.u8(..10);
        if fault == 0 {
            self.let_a_rival_try();
        }
        let span = self.span(0..=120);
        if fault == 8 {
            return self.lose_the_path(script, span);
        }
        self.train(&mut script, span);
        if let 1..=3 = fault {
            // The other pods' workers go on until they hear of it.
            self.kill_a_pod();
            let span = self.span(0..=20);
            self.world.pass(span);
        }
        drop(script);
        match fault {
            3 => self.kill_a_pod(),
            4 | 5 => self.shrink(),
            6 => self.suspend(),
            7 => self.delete_and_apply(),
            _ => {}
        }
        let span = if self.one_in(8) { self.span(0..=8_000) } else { self.span(0..=20) };
        self.world.pass(span);
    }

    /// Chooses the next round's pods. Some are new, and some sit out.
    fn choose_members(&mut self) {
        while self.pods.is_empty() || (self.pods.len() < MAX_PODS && !self.one_in(3)) {
            self.pods.push(self.world.add_pod(&format!("job {}", self.job)));
        }
        if self.one_in(3) {
            self.world.random.shuffle(&mut self.pods);
        }
        let size = if self.one_in(3) { self.world.random.usize(1..=self.pods.len()) } else { self.pods.len() };
        self.members = self.pods[..size].into();
        let outsiders = Vec::from_iter(self.pods[size..].iter().filter_map(|&pod| self.keeper(pod).address()));
        self.members.iter().for_each(|&pod| self.keeper(pod).set_peers(outsiders.clone()));
        self.count_if(!outsiders.is_empty(), "sat out");
        self.world.note(format!("a round of pods {:?}, while {:?} sit out", self.members, &self.pods[size..]));
    }

    /// A round whose workers die while they start or load.
    fn cut_a_start_short(&mut self) {
        self.choose_members();
        let span = self.span(0..=60);
        let start = start(self.sockets(&self.members), self.world.path, self.settings.clone());
        self.world.run_for(span, pin!(start));
        self.world.note("it is cut short");
        self.is_replicated = false;
        if self.one_in(3) {
            self.kill_a_pod();
        }
    }

    /// Starts a round, and checks what it loads.
    fn resume(&mut self) -> Option<Script> {
        self.choose_members();
        let began = self.world.now;
        let stored = self.stored.max(self.world.reported_stored);
        let in_memory = self.latest_in_memory();
        let in_storage = self.latest_in_storage();
        let (script, state) = match self.start(&self.members.clone()) {
            Ok(started) => started,
            Err(error) => return self.expect_outage(&error, began),
        };
        let step = state.map(|state| state.step);
        let resumed = self.keeper(self.members[0]).watch_status().borrow().resumed.expect("a load is reported");
        self.world.note(format!("it loads {state:?}, and reports {resumed:?}"));

        assert!(state.is_none_or(|state| state.job <= self.job), "job {} has loaded a later one's state", self.job);
        assert!(step >= in_memory, "every part of step {in_memory:?} was in memory");
        assert!(step >= in_storage, "step {in_storage:?} was in storage");
        assert!(step >= stored, "step {stored:?} was reported as stored");
        assert!(step >= self.promised, "step {:?} was safe", self.promised);
        assert_eq!(resumed.step, step);
        assert!(resumed.from_storage || step.is_none() || step <= self.latest_in_memory().max(in_memory));

        self.count_if(step.is_some(), if resumed.from_storage { "from storage" } else { "from memory" });
        self.promised = step;
        self.is_replicated = false;
        Some(script)
    }

    fn start(&mut self, pods: &[PodId]) -> Outcome<(Script, Option<State>)> {
        self.world.run("a round's start", start(self.sockets(pods), self.world.path, self.settings.clone()))
    }

    /// One for each rank.
    fn sockets(&self, pods: &[PodId]) -> Vec<SocketAddr> {
        pods.iter().flat_map(|pod| vec![self.world.pods[pod].socket.clone(); self.ranks_per_pod]).collect()
    }

    /// Saves step after step, and is cut off wherever it is after `span`.
    fn train(&mut self, script: &mut Script, span: Duration) {
        let began = self.world.now;
        let progress = Progress { step: self.step.into(), ..Progress::default() };
        let span = if self.one_in(10) { 30 * span } else { span };
        let work = train(script, self.job, &progress, self.world.random.fork(), span / 8);
        let failure = self.world.run_for(span, pin!(work));
        self.note_training(&progress, failure, began);
    }

    fn note_training(&mut self, progress: &Progress, failure: Option<Outcome<()>>, began: Duration) {
        self.step = progress.step.get();
        self.stored = self.stored.max(progress.stored.get().filter(|_| self.world.path != NO_STORAGE));
        let Progress { whole, stored, .. } = progress;
        self.world.note(format!("it saves up to {}: {:?} is whole, {:?} stored", self.step, whole.get(), stored.get()));
        if let Some(step) = whole.get() {
            self.promised = Some(step);
            self.is_replicated = self.members.len() > 1 && self.settings["max_memory"].is_null();
        }
        if let Some(Err(error)) = failure {
            self.expect_outage::<()>(&error, began);
        }
    }

    fn kill_a_pod(&mut self) {
        let Some(pod) = self.world.random.choice(self.pods.clone()) else { return };
        self.world.note(format!("pod {pod} dies"));
        self.count_if(true, "death");
        self.remove(pod);
        if !std::mem::take(&mut self.is_replicated) {
            self.promised = None;
        }
    }

    /// Some pods, possibly all, hand over at the same time. Each ends when it has finished.
    fn shrink(&mut self) {
        self.world.random.shuffle(&mut self.pods);
        let leavers = self.pods[..self.world.random.usize(1..=self.pods.len().min(2))].to_vec();
        self.world.note(format!("pods {leavers:?} hand over"));
        self.count_if(true, "hand-over");
        self.is_replicated = false;
        self.end(&leavers, |keeper| keeper.hand_over(), true);
    }

    /// Suspends the job. No pod ends before all have finished.
    fn suspend(&mut self) {
        self.world.note("the job is suspended");
        self.count_if(true, "stop");
        self.end(&self.pods.clone(), |keeper| keeper.finish(), false);
    }

    /// Deletes the job. Each pod ends when it has finished. The next job comes after that or, unless storage is down,
    /// at once.
    fn delete_and_apply(&mut self) {
        self.world.note("the job is deleted");
        self.count_if(true, "stop");
        self.pods.iter().for_each(|&pod| self.keeper(pod).announce_end());
        self.job += 1;
        if self.has_had_a_recent_outage() || self.one_in(2) {
            return self.end(&self.pods.clone(), |keeper| keeper.finish(), true);
        }
        for pod in std::mem::take(&mut self.pods) {
            self.world.remove_pod_after(pod, self.keeper(pod).finish());
        }
        self.count_if(true, "applied again at once");
        self.resume();
    }

    /// After `span` the job's machines are paused, for so long that a later job takes the path. Then they go on.
    fn lose_the_path(&mut self, mut script: Script, span: Duration) {
        let began = self.world.now;
        let progress = Progress { step: self.step.into(), ..Progress::default() };
        let mut work = Box::pin(train(&mut script, self.job, &progress, self.world.random.fork(), span / 8));
        let failure = self.world.run_for(span, work.as_mut());
        let has_failed = failure.is_some();
        self.note_training(&progress, failure, began);
        if has_failed || self.has_had_a_recent_outage() || !self.journal().is_owned_by(&format!("job {}", self.job)) {
            return;
        }
        self.world.note("the job is paused, and another takes its path");
        self.count_if(true, "path taken");
        self.world.pods.values_mut().for_each(|pod| pod.is_paused = true);
        let pod = self.world.add_pod(&format!("job {}", self.job + 1));
        let (mut taker, inherited) = self.start(&[pod]).expect("a silent job has kept its path");
        self.step += 100_000; // The paused script counts on from where it was.
        let taken = State { job: self.job + 1, step: self.step };
        let store = async {
            let turn = taker.settle().await?;
            taker.save(turn, taken, true).await?;
            taker.settle().await?;
            taker.wait().await
        };
        self.world.run("a persist", store).unwrap();
        drop(taker);
        self.world.run("a pod's end", self.keeper(pod).finish()).unwrap();
        self.world.remove_pod(pod);
        self.world.pods.values_mut().for_each(|pod| pod.is_paused = false);

        let span = self.span(0..=200);
        self.world.run_for(span, work.as_mut());
        let inherited = inherited.map(|state| state.step);
        assert!(progress.stored.get() <= inherited, "a job has stored on a path that it lost at step {inherited:?}");
        drop(work);
        drop(script);
        if self.one_in(2) {
            self.kill_a_pod();
        }
        self.choose_members();
        if let Ok((_, Some(state))) = self.start(&self.members.clone()) {
            assert!(state.job <= self.job, "job {} has loaded a later one's state", self.job);
        }
        self.end(&self.pods.clone(), |keeper| keeper.finish(), true);
        let journal = self.journal();
        let steps = Vec::from_iter(journal.checkpoints.iter().map(|entry| entry.snapshot.step));
        assert!(journal.is_owned_by(&format!("job {}", taken.job)), "the path has gone back to the job that lost it");
        assert_eq!(steps.last(), Some(&taken.step));
        assert!(steps.iter().all(|&step| step == taken.step || Some(step) <= inherited), "storage has {steps:?}");
        self.job += 2;
        self.promised = Some(taken.step);
    }

    fn end<F>(&mut self, pods: &[PodId], send: impl Fn(&Keeper) -> F, is_each_alone: bool)
    where
        F: Future<Output = Result<(), crate::Error>>,
    {
        let send = |&pod: &PodId| {
            let sent = send(self.keeper(pod));
            async move { (pod, sent.await) }
        };
        let mut ends = FuturesUnordered::from_iter(pods.iter().map(send));
        while let Some((pod, result)) = self.world.run("a pod's end", ends.next()) {
            self.world.note(format!("pod {pod} is through: {result:?}"));
            self.count_if(result.is_err(), "a loss was reported");
            if is_each_alone {
                self.remove(pod);
            }
        }
        pods.iter().for_each(|&pod| self.remove(pod));
    }

    /// A second job asks for the path of a live one, and must be refused without a change to the journal.
    fn let_a_rival_try(&mut self) {
        self.world.pass(Duration::from_secs(1));
        if self.has_had_a_recent_outage() {
            return;
        }
        self.world.note("a rival comes");
        let pod = self.world.add_pod("rival");
        let refusal = self.start(&[pod]).err().expect("the rival has got the path");
        assert!(refusal.contains("is in use by another job"), "{refusal}");
        self.world.remove_pod(pod);
        assert!(!self.journal().is_owned_by("rival"));
        self.count_if(true, "rival refused");
    }

    /// Only heartbeats show that a run is alive, and a storage outage stops them.
    fn has_had_a_recent_outage(&self) -> bool {
        self.world.has_had_an_outage(self.world.now.saturating_sub(Duration::from_secs(10)))
    }

    /// A script may raise only because of storage that is down.
    fn expect_outage<T>(&mut self, error: &str, since: Duration) -> Option<T> {
        self.world.note(format!("the script raises: {error}"));
        assert!(self.world.has_had_an_outage(since), "the script has raised with storage sound: {error}");
        self.count_if(true, "raised in an outage");
        None
    }

    fn maybe_inject_storage_fault(&mut self) {
        let span = if self.one_in(4) { self.span(0..=40_000) } else { self.span(0..=2_000) };
        let health = match self.world.random.u8(..10) {
            0 | 1 => Health::Slow(self.span(2..=100)),
            2 => Health::Frozen(span),
            3 => Health::ReadOnly,
            _ => return,
        };
        self.world.inject_storage_fault(health, span);
    }

    /// The latest step of which the job's live keepers hold every part.
    fn latest_in_memory(&self) -> Option<u64> {
        let mut held: BTreeMap<(u64, u32), BTreeSet<u32>> = BTreeMap::new();
        for store in self.pods.iter().flat_map(|&pod| self.keeper(pod).shared.stores()) {
            for part in store.read(|state| state.parts.clone()).values().filter(|part| part.lease().is_some()) {
                held.entry((part.label.snapshot.step, part.label.snapshot.parts)).or_default().insert(part.label.rank);
            }
        }
        held.into_iter().filter(|((_, parts), ranks)| ranks.len() == *parts as usize).map(|((step, _), _)| step).max()
    }

    fn latest_in_storage(&mut self) -> Option<u64> {
        self.journal().checkpoints.iter().filter(|it| it.is_readable()).map(|entry| entry.snapshot.step).max()
    }

    fn journal(&mut self) -> Journal {
        let storage = self.world.storage.direct.clone();
        self.world.run("a look at the journal", Journal::read(&storage)).unwrap()
    }

    fn remove(&mut self, pod: PodId) {
        self.pods.retain(|&it| it != pod);
        self.world.remove_pod(pod);
    }

    fn keeper(&self, pod: PodId) -> &Keeper {
        &self.world.pods[&pod].keeper
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.world.random.u8(..count) == 0
    }

    fn span(&mut self, milliseconds: RangeInclusive<u64>) -> Duration {
        Duration::from_millis(self.world.random.u64(milliseconds))
    }

    fn count_if(&mut self, has_happened: bool, event: &'static str) {
        if has_happened {
            *self.counts.entry(event).or_default() += 1;
        }
    }
}

async fn start(keepers: Vec<SocketAddr>, path: &str, settings: Value) -> Outcome<(Script, Option<State>)> {
    let mut script = Script::start(&keepers, path, &settings).await?;
    let state = script.load().await?;
    Ok((script, state))
}

/// It ends only by an error.
async fn train(
    script: &mut Script,
    job: u64,
    progress: &Progress,
    mut random: fastrand::Rng,
    step_time: Duration,
) -> Outcome<()> {
    let mut is_persisting = false;
    loop {
        let turn = script.settle().await?;
        if turn.whole.is_some() {
            progress.whole.set(Some(progress.step.get()));
        }
        if is_persisting && random.bool() {
            script.wait().await?;
            progress.stored.set(Some(progress.step.get()));
            is_persisting = false;
            continue;
        }
        is_persisting = random.u8(..5) == 0;
        progress.step.update(|step| step + 1);
        script.save(turn, State { job, step: progress.step.get() }, is_persisting).await?;
        sleep(step_time).await;
    }
}
