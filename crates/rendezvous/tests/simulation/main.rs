//! Drives the real coordinator and members through seeded crashes, partitions, delays, resizes, failovers,
//! suspensions and storage that hangs. In a third of the seeds the script recovers in place.
//!
//! The clock, the workers, the keepers and the operator are models. `FLEXOR_TEST_SEEDS=0..10000` chooses the seeds.

mod live_state;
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
    let mut in_place = 0;
    for seed in seeds.clone() {
        let run = std::panic::catch_unwind(|| World::new(seed).run());
        let counts = run.unwrap_or_else(|_| panic!("seed {seed} fails; run it alone with --nocapture for its log"));
        rounds += counts.all;
        in_place += counts.in_place;
    }
    let count = seeds.count();
    assert!(rounds > 3 * count, "the faults have ended only {rounds} rounds");
    assert!(in_place >= count / 3, "only {in_place} rounds have gone on in place");
}
