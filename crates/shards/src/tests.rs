use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::json;

use crate::{
    Error,
    position::{Plan, Position, Shard},
    queue::{Deal, Queue},
    strikes::Strikes,
};

const PLAN: Plan =
    Plan { size: 10, shard_size: 4, epochs: 1, seed: None, growing: false, attempts: 2, skip_poisoned: false };

fn take(queue: &mut Queue, holder: u64) -> Option<Shard> {
    if let Ok(Deal::Shard(shard)) = queue.take(holder, false) { Some(shard) } else { None }
}

fn drain(queue: &mut Queue) -> Vec<[u64; 3]> {
    let shards = std::iter::from_fn(|| take(queue, 0).inspect(|&shard| queue.finish(0, shard)));
    shards.map(|it| [it.epoch, it.start, it.stop]).collect()
}

fn open(plan: Plan) -> Queue {
    Queue::new(plan, Strikes::default())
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
                    queue.restore(Position::read(saved.0.clone()).unwrap(), 1).unwrap();
                }
            }
        }
        hands.keys().for_each(|&holder| queue.dismiss(holder, None));
        let shards = model.iter().map(|it| [it.epoch, it.start, it.stop]).chain(drain(&mut queue));
        let mut records = Vec::from_iter(shards.flat_map(|[epoch, start, stop]| (start..stop).map(move |at| (epoch, at))));
        records.sort();
        prop_assert_eq!(records, Vec::from_iter((0..epochs).flat_map(|epoch| (0..size).map(move |at| (epoch, at)))));
        prop_assert_eq!(queue.take(0, false), Ok(Deal::End));
    }
}

#[test]
fn new_records_join_the_epoch_that_is_being_dealt() {
    let mut queue = open(Plan { size: 0, epochs: 2, growing: true, ..PLAN });
    assert_eq!(queue.take(0, false), Ok(Deal::NoneYet));
    queue.grow(2, false).unwrap();
    let first = take(&mut queue, 1).unwrap();
    queue.grow(7, false).unwrap();
    assert_eq!(drain(&mut queue), [[0, 2, 6], [0, 6, 7], [1, 0, 4], [1, 4, 7]]);
    queue.grow(8, true).unwrap();
    assert_eq!((drain(&mut queue), queue.take(0, false)), (vec![[1, 7, 8]], Ok(Deal::NoneFree)));
    queue.finish(1, first);
    assert!(queue.take(0, false) == Ok(Deal::End) && queue.grow(9, false).is_err());
}

/// Trains with a reader that is two shards ahead, and crashes when it `is_bad`. Returns the starts and the crashes.
fn train(queue: &mut Queue, mut is_bad: impl FnMut(Shard) -> bool) -> Result<(Vec<u64>, u32), Error> {
    let (mut trained, mut crashes) = (Vec::new(), 0);
    while let Deal::Shard(first) = queue.take(0, false)? {
        let ahead = (0..2).map_while(|_| if let Ok(Deal::Shard(it)) = queue.take(0, true) { Some(it) } else { None });
        let hand = Vec::from_iter([first].into_iter().chain(ahead));
        if hand.iter().any(|&shard| is_bad(shard)) {
            queue.dismiss(0, Some("it crashed"));
            crashes += 1;
        } else {
            hand.iter().for_each(|&shard| queue.finish(0, shard));
            trained.extend(hand.iter().map(|shard| shard.start));
        }
    }
    trained.sort();
    Ok((trained, crashes))
}

#[test]
fn of_the_shards_that_were_read_ahead_only_the_bad_one_is_found_poisoned() {
    let plan = Plan { size: 20, epochs: 2, ..PLAN };
    let mut queue = open(Plan { skip_poisoned: true, ..plan });
    assert_eq!(train(&mut queue, |it| it.start == 4), Ok((vec![0, 0, 8, 8, 12, 12, 16, 16], 2)));
    assert_eq!(queue.position().skipped, 2);
    let refusal = train(&mut open(plan), |it| it.start == 4).unwrap_err().to_string();
    assert!(refusal.starts_with("records 4 to 7 have failed 2 times, most recently because it crashed"));
}

#[test]
fn failures_that_any_shard_would_have_had_poison_none() {
    let mut failures = 0..4;
    let (trained, crashes) = train(&mut open(Plan { size: 80, ..PLAN }), |_| failures.next().is_some()).unwrap();
    assert_eq!((trained.len(), crashes), (20, 4));
}

#[test]
fn data_that_is_bad_all_through_is_not_skipped_for_long() {
    for (size, words) in [(40, "Every other shard"), (1 << 40, "1000 other shards")] {
        let refusal = train(&mut open(Plan { size, skip_poisoned: true, ..PLAN }), |_| true).unwrap_err();
        assert!(matches!(refusal, Error::Poisoned(why) if why.contains(words)));
    }
}

#[test]
fn a_rank_that_loads_late_sets_nobody_back_and_a_second_load_does() {
    let (mut queue, position) = (open(PLAN), open(PLAN).position());
    let starts = [1, 1, 2].map(|load| (queue.restore(position.clone(), load), take(&mut queue, 1).unwrap().start).1);
    assert_eq!(starts, [0, 4, 0]);
}

#[test]
fn a_position_of_version_one_resumes_with_the_same_shards() {
    let stored = serde_json::from_str(include_str!("../tests/version-1.json")).unwrap();
    let mut queue = open(Plan { size: 100, shard_size: 10, seed: Some(3), ..PLAN });
    queue.restore(Position::read(stored).unwrap(), 1).unwrap();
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
        let refusal = Position::read(stored).and_then(|position| open(PLAN).restore(position, 1)).unwrap_err();
        assert!(refusal.to_string().contains(cure), "{field}: {refusal}");
    }
}
