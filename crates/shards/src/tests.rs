use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::json;

use crate::{
    Error,
    position::{Plan, Position, Shard},
    queue::{Deal, Queue},
};

const PLAN: Plan =
    Plan { size: 10, shard_size: 4, epochs: 1, seed: None, growing: false, attempts: 2, skip_poisoned: false };

fn take(queue: &mut Queue, holder: u64) -> Option<Shard> {
    if let Ok(Deal::Shard(shard)) = queue.take(holder) { Some(shard) } else { None }
}

fn drain(queue: &mut Queue) -> Vec<[u64; 3]> {
    let shards = std::iter::from_fn(|| take(queue, 0).inspect(|&shard| queue.finish(0, shard)));
    shards.map(|it| [it.epoch, it.start, it.stop]).collect()
}

fn open(plan: Plan) -> Queue {
    Queue::new(plan, BTreeMap::new())
}

proptest! {
    /// The model counts each record that it is trained on, and goes back with the queue.
    #[test]
    fn through_any_losses_and_restarts_the_model_gets_each_record_once_an_epoch(
        (size, shard_size, epochs, seed) in (0..60u64, 1..9u64, 1..4u64, any::<Option<u64>>()),
        events in prop::collection::vec((0..10u8, 0..3u64), 0..200),
    ) {
        let plan = Plan { size, shard_size, epochs, seed, attempts: u32::MAX, ..PLAN };
        let (mut queue, mut model, mut hands) = (open(plan), Vec::new(), BTreeMap::<u64, Vec<Shard>>::new());
        let mut saved = (json!(queue.position()), model.clone());
        for (event, holder) in events {
            let hand = hands.entry(holder).or_default();
            match event {
                0..4 => hand.extend(take(&mut queue, holder)),
                4..7 => model.extend(hand.pop().inspect(|&shard| queue.finish(holder, shard))),
                7 => (_, _) = (hand.clear(), queue.dismiss(holder, Some("lost"))),
                8 => saved = (json!(queue.position()), model.clone()),
                _ => {
                    let plan = Plan { shard_size: shard_size + holder, seed: seed.map(|it| it ^ holder), ..plan };
                    (queue, model, hands) = (open(plan), saved.1.clone(), BTreeMap::new());
                    queue.restore(Position::read(saved.0.clone()).unwrap()).unwrap();
                }
            }
        }
        hands.keys().for_each(|&holder| queue.dismiss(holder, None));
        let shards = model.iter().map(|it| [it.epoch, it.start, it.stop]).chain(drain(&mut queue));
        let mut records = Vec::from_iter(shards.flat_map(|[epoch, start, stop]| (start..stop).map(move |at| (epoch, at))));
        records.sort();
        prop_assert_eq!(records, Vec::from_iter((0..epochs).flat_map(|epoch| (0..size).map(move |at| (epoch, at)))));
        prop_assert_eq!(queue.take(0), Ok(Deal::End));
    }
}

#[test]
fn new_records_join_the_epoch_that_is_being_dealt() {
    let mut queue = open(Plan { size: 0, epochs: 2, growing: true, ..PLAN });
    assert_eq!(queue.take(0), Ok(Deal::NoneYet));
    queue.grow(2, false).unwrap();
    let first = take(&mut queue, 1).unwrap();
    queue.grow(7, false).unwrap();
    assert_eq!(drain(&mut queue), [[0, 2, 6], [0, 6, 7], [1, 0, 4], [1, 4, 7]]);
    queue.grow(8, true).unwrap();
    assert_eq!((drain(&mut queue), queue.take(0)), (vec![[1, 7, 8]], Ok(Deal::NoneFree)));
    queue.finish(1, first);
    assert!(queue.take(0) == Ok(Deal::End) && queue.grow(9, false).is_err());
}

#[test]
fn only_the_shard_that_was_being_trained_on_is_found_poisoned() {
    for skip_poisoned in [false, true] {
        let mut queue = open(Plan { skip_poisoned, epochs: 2, ..PLAN });
        for holder in [1, 2] {
            assert_eq!([(); 2].map(|()| take(&mut queue, holder).unwrap().start), [0, 4]);
            queue.dismiss(holder, Some("it crashed"));
        }
        if skip_poisoned {
            assert_eq!(drain(&mut queue), [[0, 4, 8], [0, 8, 10], [1, 4, 8], [1, 8, 10]]);
            assert_eq!(queue.position().skipped, 2);
        } else {
            assert_eq!(
                queue.take(0),
                Err(Error::Poisoned { start: 0, last: 3, attempts: 2, why: "it crashed".into() })
            );
        }
    }
}

#[test]
fn a_rank_that_loads_late_does_not_set_the_others_back() {
    let (mut queue, position) = (open(PLAN), open(PLAN).position());
    queue.restore(position.clone()).unwrap();
    take(&mut queue, 1);
    queue.restore(position).unwrap();
    assert_eq!(take(&mut queue, 2).unwrap().start, 4);
}

#[test]
fn a_position_of_version_one_resumes_with_the_same_shards() {
    let stored = serde_json::from_str(include_str!("../tests/version-1.json")).unwrap();
    let mut queue = open(Plan { size: 100, shard_size: 10, seed: Some(3), ..PLAN });
    queue.restore(Position::read(stored).unwrap()).unwrap();
    assert_eq!(Vec::from_iter(drain(&mut queue).iter().map(|[_, start, _]| *start)), [30, 60, 90, 20, 70, 80]);
}

#[test]
fn a_position_that_cannot_be_right_is_refused_with_the_cure() {
    let sound = json!(open(PLAN).position());
    let cases = [
        ("/version", json!(2), "upgrade"),
        ("/pass/dealt", json!(4), "contradict"),
        ("/pass/shard_size", json!(0), "contradict"),
        ("/pass/start", json!(11), "contradict"),
        ("/unfinished", json!(null), "state_dict()"),
        ("/size", json!(11), "use the same data"),
    ];
    for (field, value, cure) in cases {
        let mut stored = sound.clone();
        *stored.pointer_mut(field).unwrap() = value;
        let refusal = Position::read(stored).and_then(|position| open(PLAN).restore(position)).unwrap_err();
        assert!(refusal.to_string().contains(cure), "{field}: {refusal}");
    }
}
