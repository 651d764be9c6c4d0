//! The state of training in a resizable Loop's workers, and the rule by which they agree on it after a fault.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use flexor_rendezvous::Round;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LiveState {
    pub step: u64,
    /// A hash of the round that computed each step. Pods that have committed different attempts at one differ in it.
    weights: u64,
    /// The round whose gradients for the next step it holds, and has not committed.
    prepared: Option<Round>,
}

impl LiveState {
    pub fn loaded(step: u64, round: Round) -> Self {
        Self { step, weights: round.0, prepared: None }
    }

    pub fn is_between_steps(&self) -> bool {
        self.prepared.is_none()
    }

    pub fn prepare(&mut self, round: Round) {
        self.prepared = Some(round);
    }

    pub fn commit(&mut self) {
        let round = self.prepared.take().expect("a pod that is behind holds no gradients");
        self.weights = BuildHasherDefault::<DefaultHasher>::default().hash_one((self.weights, round.0));
        self.step += 1;
    }

    /// What the pods of a round go on with. A joiner has no state.
    pub fn agreed(members: &[Option<Self>]) -> Self {
        let mut states = Vec::from_iter(members.iter().flatten().copied());
        let furthest = states.iter().map(|state| state.step).max().expect("no pod of the round has the state");
        if states.len() < members.len() {
            assert!(states.iter().all(|it| it.step == furthest && it.is_between_steps()), "a joiner comes in mid-step");
        }
        for state in &mut states {
            if state.step < furthest {
                state.commit();
            }
            state.prepared = None;
        }
        assert!(states.iter().all(|state| *state == states[0]), "pods have committed different steps: {members:?}");
        states[0]
    }
}
