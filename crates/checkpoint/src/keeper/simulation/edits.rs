//! Jobs whose pods are all replaced, with no storage or with storage that only the new pods can use.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use futures::future::join_all;

use super::{PodId, ROUNDS, Simulation, world::NO_STORAGE};
use crate::{
    seeds,
    storage::faulty::{Health, PATH},
};

/// A hand-over that takes longer is stuck.
const TIMEOUT: Duration = Duration::from_secs(120);

#[test]
fn new_pods_resume_what_the_old_ones_could_not_store() {
    let seeds = seeds::chosen_or(0..24);
    let is_broad = seeds.end - seeds.start >= 24;
    let mut counts = BTreeMap::new();
    for seed in seeds {
        counts = play(seed, counts);
    }
    println!("{counts:#?}");
    for event in ["no storage", "broken storage", "first path", "death in an edit", "successors store", "edit undone"] {
        assert!(!is_broad || counts.contains_key(event), "no seed has a case of {event}");
    }
}

#[test]
fn a_pod_that_sits_out_with_parts_of_the_latest_snapshot_waits_for_its_successors_too() {
    play(260, BTreeMap::new());
}

#[test]
fn successors_store_a_snapshot_that_is_older_than_the_round_that_they_took_it_from() {
    play(434, BTreeMap::new());
}

#[test]
fn a_pod_that_sits_out_learns_that_storage_fails_for_the_round_that_needs_its_parts() {
    play(1205, BTreeMap::new());
}

fn play(seed: u64, counts: BTreeMap<&'static str, u64>) -> BTreeMap<&'static str, u64> {
    let mut simulation = Simulation::new(seed, counts);
    if simulation.one_in(2) {
        simulation.world.path = NO_STORAGE;
    }
    (0..ROUNDS).for_each(|_| simulation.round_with_edits());
    simulation.counts
}

impl Simulation {
    fn round_with_edits(&mut self) {
        let Some(mut script) = self.resume() else { return };
        self.maybe_inject_storage_fault();
        let span = self.span(0..=120);
        self.train(&mut script, span);
        drop(script);
        while !self.pods.is_empty() && !self.one_in(3) {
            self.edit();
            let span = if self.one_in(8) { self.span(0..=8_000) } else { self.span(0..=20) };
            self.world.pass(span);
        }
        if self.world.path != NO_STORAGE && self.one_in(4) {
            self.count_if(self.members.iter().all(|pod| !self.pods.contains(pod)), "successors store");
            self.suspend();
        }
    }

    fn edit(&mut self) {
        let old_path = self.world.path;
        self.change_the_storage();
        let job = format!("job {}", self.job);
        let successors = Vec::from_iter((0..self.world.random.usize(1..=3)).map(|_| self.world.add_pod(&job)));
        let listen = join_all(successors.iter().map(|&pod| self.keeper(pod).listen()));
        let addresses = Vec::from_iter(self.world.run("listening", listen).into_iter().map(Result::unwrap));
        self.world.note(format!("pods {successors:?} replace {:?}, on {}", self.pods, self.world.path));
        self.pods.iter().for_each(|&pod| self.keeper(pod).set_successors(Some(addresses.clone())));

        let is_done = self.hand_over_to_successors();
        self.is_replicated = false;
        if is_done {
            self.end_the_old_pods();
            self.pods = successors;
            return;
        }
        assert!(!self.settings["max_memory"].is_null(), "a hand-over is stuck, though the successors have room");
        self.world.note("the edit is undone");
        self.count_if(true, "edit undone");
        successors.into_iter().for_each(|pod| self.world.remove_pod(pod));
        self.world.path = old_path;
        self.world.storage.repair_abandoned();
        for &pod in &self.pods {
            self.keeper(pod).set_successors(None);
            self.keeper(pod).stay();
        }
    }

    fn change_the_storage(&mut self) {
        let has_none = self.world.path == NO_STORAGE;
        self.count_if(has_none, "no storage");
        // With a cap on memory the edit may be undone, and a path cannot be taken back.
        if has_none && self.settings["max_memory"].is_null() && self.one_in(4) {
            self.count_if(true, "first path");
            self.world.path = PATH;
        } else if !has_none && !self.one_in(3) {
            let health = if self.one_in(2) { Health::ReadOnly } else { Health::Frozen(2 * TIMEOUT) };
            self.world.note(format!("storage stays {health:?} for the old pods"));
            self.count_if(true, "broken storage");
            self.world.storage.abandon(health);
        }
    }

    /// Returns whether all old pods that are alive have finished their hand-over.
    fn hand_over_to_successors(&mut self) -> bool {
        let hand_over = |&pod: &PodId| {
            let work = self.keeper(pod).hand_over();
            (pod, Box::pin(work))
        };
        let mut works = BTreeMap::from_iter(self.pods.iter().map(hand_over));
        if self.one_in(4) {
            let span = self.span(0..=40);
            self.world.pass(span);
            self.count_if(true, "death in an edit");
            self.kill_a_pod();
            works.retain(|pod, _| self.pods.contains(pod));
        }
        let results = self.world.run_for(TIMEOUT, pin!(join_all(works.into_values())));
        self.world.note(format!("they hand over: {results:?}"));
        results.is_some()
    }

    /// Each old pod tries its own storage once more, for as long as its grace period lasts.
    fn end_the_old_pods(&mut self) {
        let ends = join_all(self.pods.iter().map(|&pod| self.keeper(pod).finish()));
        let grace = if self.one_in(8) { self.span(0..=8_000) } else { self.span(0..=100) };
        self.world.run_for(grace, pin!(ends));
        self.pods.clone().into_iter().for_each(|pod| self.remove(pod));
    }
}
