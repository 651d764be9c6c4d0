//! Tests of one queue, with no sockets.

use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::json;

use crate::{
    Error,
    failures::FailureCounts,
    position::{Position, QueueConfig, Shard},
    queue::{Queue, Taken},
};

const CONFIG: QueueConfig =
    QueueConfig { size: 10, shard_size: 4, epochs: 1, seed: None, growing: false, attempts: 2, skip_poisoned: false };

fn take(queue: &mut Queue, client: u64) -> Option<Shard> {
    if let Ok(Taken::Shard(shard)) = queue.take(client, false) { Some(shard) } else { None }
}

fn drain(queue: &mut Queue) -> Vec<[u64; 3]> {
    let shards = std::iter::from_fn(|| take(queue, 0).inspect(|&shard| queue.finish(0, shard)));
    shards.map(|it| [it.epoch, it.start, it.stop]).collect()
}

fn open(config: QueueConfig) -> Queue {
    Queue::new(config, FailureCounts::default())
}

proptest! {
    /// The model counts each record that it is trained on, and goes back with the queue.
    #[test]
    fn through_any_losses_and_restarts_the_model_gets_each_record_once_an_epoch(
        (size, shard_size, epochs, seed) in (0..60u64, 1..9u64, 1..4u64, any::<Option<u64>>()),
        events in prop::collection::vec((0..10u8, 0..3u64), 0..200),
    ) {
        let config = QueueConfig { size, shard_size, epochs, seed, attempts: u32::MAX, ..CONFIG };
        let mut queue = open(config);
        let mut model = Vec::new();
        let mut held_by = BTreeMap::<u64, Vec<Shard>>::new();
        let mut saved = (json!(queue.position()), model.clone());
        for (event, client) in events {
            let held = held_by.entry(client).or_default();
            match event {
                0..4 => held.extend(take(&mut queue, client)),
                4..7 => model.extend(held.pop().inspect(|&shard| queue.finish(client, shard))),
                7 => {
                    held.clear();
                    queue.release(client, Some("lost"));
                }
                8 => saved = (json!(queue.position()), model.clone()),
                _ => {
                    let config = QueueConfig { shard_size: shard_size + client, seed: seed.map(|it| it ^ client), ..config };
                    queue = open(config);
                    model = saved.1.clone();
                    held_by.clear();
                    queue.restore(Position::read(saved.0.clone()).unwrap(), 1).unwrap();
                }
            }
        }
        held_by.keys().for_each(|&client| queue.release(client, None));
        let shards = model.iter().map(|it| [it.epoch, it.start, it.stop]).chain(drain(&mut queue));
        let mut records = Vec::from_iter(shards.flat_map(|[epoch, start, stop]| (start..stop).map(move |at| (epoch, at))));
        records.sort();
        prop_assert_eq!(records, Vec::from_iter((0..epochs).flat_map(|epoch| (0..size).map(move |at| (epoch, at)))));
        prop_assert_eq!(queue.take(0, false), Ok(Taken::End));
    }
}

#[test]
fn new_records_join_the_epoch_that_is_under_way() {
    let mut queue = open(QueueConfig { size: 0, epochs: 2, growing: true, ..CONFIG });
    assert_eq!(queue.take(0, false), Ok(Taken::NoneYet));
    queue.grow(2, false).unwrap();
    let first = take(&mut queue, 1).unwrap();
    queue.grow(7, false).unwrap();
    assert_eq!(drain(&mut queue), [[0, 2, 6], [0, 6, 7], [1, 0, 4], [1, 4, 7]]);
    queue.grow(8, true).unwrap();
    assert_eq!((drain(&mut queue), queue.take(0, false)), (vec![[1, 7, 8]], Ok(Taken::NoneFree)));
    queue.finish(1, first);
    assert!(queue.take(0, false) == Ok(Taken::End) && queue.grow(9, false).is_err());
}

/// Trains with a reader that is two shards ahead, and crashes when it `is_bad`. Returns the starts and the crashes.
fn train(queue: &mut Queue, mut is_bad: impl FnMut(Shard) -> bool) -> Result<(Vec<u64>, u32), Error> {
    let mut trained = Vec::new();
    let mut crashes = 0;
    while let Taken::Shard(first) = queue.take(0, false)? {
        let ahead = (0..2).map_while(|_| if let Ok(Taken::Shard(it)) = queue.take(0, true) { Some(it) } else { None });
        let held = Vec::from_iter([first].into_iter().chain(ahead));
        if held.iter().any(|&shard| is_bad(shard)) {
            queue.release(0, Some("it crashed"));
            crashes += 1;
        } else {
            held.iter().for_each(|&shard| queue.finish(0, shard));
            trained.extend(held.iter().map(|shard| shard.start));
        }
    }
    trained.sort();
    Ok((trained, crashes))
}

#[test]
fn of_the_shards_that_were_read_ahead_only_the_bad_one_is_found_poisoned() {
    let config = QueueConfig { size: 20, epochs: 2, ..CONFIG };
    let mut queue = open(QueueConfig { skip_poisoned: true, ..config });
    assert_eq!(train(&mut queue, |it| it.start == 4), Ok((vec![0, 0, 8, 8, 12, 12, 16, 16], 2)));
    assert_eq!(queue.position().skipped, 2);
    let refusal = train(&mut open(config), |it| it.start == 4).unwrap_err().to_string();
    assert!(refusal.starts_with("records 4 to 7 have failed 2 times, most recently because it crashed"));
}

#[test]
fn failures_that_any_shard_would_have_had_poison_none() {
    let mut failures = 0..4;
    let (trained, crashes) =
        train(&mut open(QueueConfig { size: 80, ..CONFIG }), |_| failures.next().is_some()).unwrap();
    assert_eq!((trained.len(), crashes), (20, 4));
}

#[test]
fn data_that_is_bad_all_through_is_not_skipped_for_long() {
    for (size, words) in [(40, "Every other shard"), (1 << 40, "1000 other shards")] {
        let refusal = train(&mut open(QueueConfig { size, skip_poisoned: true, ..CONFIG }), |_| true).unwrap_err();
        assert!(matches!(refusal, Error::Poisoned(why) if why.contains(words)));
    }
}

#[test]
fn a_rank_that_loads_late_sets_nobody_back_and_a_second_load_does() {
    let mut queue = open(CONFIG);
    let position = queue.position();
    let starts = [1, 1, 2].map(|load| {
        queue.restore(position.clone(), load).unwrap();
        take(&mut queue, 1).unwrap().start
    });
    assert_eq!(starts, [0, 4, 0]);
}

#[test]
fn a_position_of_version_one_resumes_with_the_same_shards() {
    let stored = serde_json::from_str(include_str!("../tests/version-1.json")).unwrap();
    let mut queue = open(QueueConfig { size: 100, shard_size: 10, seed: Some(3), ..CONFIG });
    queue.restore(Position::read(stored).unwrap(), 1).unwrap();
    assert_eq!(Vec::from_iter(drain(&mut queue).iter().map(|[_, start, _]| *start)), [30, 60, 90, 20, 70, 80]);
}

#[test]
fn a_position_that_cannot_be_right_is_refused_with_advice() {
    let sound = json!(open(CONFIG).position());
    let cases = [
        ("/version", json!(2), "upgrade"),
        ("/pass/dealt", json!(4), "contradict"),
        ("/pass/shard_size", json!(0), "contradict"),
        ("/pass/start", json!(11), "contradict"),
        ("/unfinished", json!(null), "state_dict()"),
        ("/size", json!(11), "use the same data"),
    ];
    for (field, value, advice) in cases {
        let mut stored = sound.clone();
        *stored.pointer_mut(field).unwrap() = value;
        let refusal = Position::read(stored).and_then(|position| open(CONFIG).restore(position, 1)).unwrap_err();
        assert!(refusal.to_string().contains(advice), "{field}: {refusal}");
    }
}
