//! Drives the real coordinator and members through seeded crashes, partitions, delays, resizes, failovers,
//! suspensions and storage that hangs.
//!
//! The clock, the workers, the keepers and the operator are models. `FLEXOR_TEST_SEEDS=0..10000` chooses the seeds.

mod pod;
mod reported_steps;
mod world;

use world::World;

#[test]
fn no_seat_is_held_twice_no_stale_round_steps_no_only_copy_is_deleted_losses_are_counted_and_the_job_always_resumes() {
    let seeds = std::env::var("FLEXOR_TEST_SEEDS").unwrap_or("0..100".into());
    let (first, end) = seeds.split_once("..").expect("give seeds as FIRST..END");
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    let mut rounds = 0;
    for seed in seeds.clone() {
        let run = std::panic::catch_unwind(|| World::new(seed).run());
        rounds += run.unwrap_or_else(|_| panic!("seed {seed} fails; run it alone with --nocapture for its log"));
    }
    assert!(rounds > 3 * seeds.count(), "the faults have ended only {rounds} rounds");
}
