//! A hello with most of its optional parts, as JSON for tests to alter.

use std::time::Duration;

use flexor_rendezvous::{
    Assignment, Flags, HealthCheckResult, Hello, Identity, Load, Offer, Outcome, Progress, Rank, Report, Round, Step,
    Store, Work,
};
use serde_json::{Value, json};

pub fn hello(pod: &str) -> Value {
    let address = ([127, 0, 0, 1], 1).into();
    let store = Store { address, served: true, shards_port: 1 };
    let assignment = Assignment {
        round: Round(2),
        seat: 0,
        seats: 2,
        first_rank: Rank(0),
        world_size: 16,
        store,
        neighbour: address,
        restarts: 1,
        max_restarts: 3,
        is_in_place: false,
    };
    let progress = Progress {
        steps: Step(120),
        trained: Duration::from_secs(6),
        idle: Duration::from_millis(20),
        saved_steps: Some(Step(100)),
        may_save: true,
        ..Progress::default()
    };
    let work = Work {
        progress,
        load: Some(Load { rank: Rank(1), busiest: 90, typical: 30 }),
        outcome: Some(Outcome::Stopped),
        ended: true,
        ..Work::new(assignment)
    };
    let result = HealthCheckResult {
        assignment: Assignment { round: Round(1), seats: 1, world_size: 8, restarts: 0, ..assignment },
        result: Ok(1500),
    };
    let report = Report {
        offer: Some(Offer { store, beacon: address }),
        imports: vec!["torch".into()],
        health_check: Some(result),
        work: Some(work),
        ..Report::default()
    };
    let flags = Flags {
        min_pods: Some(2),
        max_pods: Some(4),
        max_restarts: Some(3),
        exclude_straggler: true,
        ..Flags::default()
    };
    let identity =
        Identity { pod: pod.into(), instance: 7, launch: 0, processes: 8, flags, notes: Vec::new(), hardware: None };
    json!(Hello { identity, report })
}
