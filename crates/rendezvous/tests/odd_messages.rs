//! Whatever decodes as a message must not crash the coordinator, since one process holds those of all jobs.

mod sample;

use std::time::{Duration, Instant};

use fastrand::Rng;
use flexor_rendezvous::{AnyCoordinator, Coordinator, Hello, Order, Settings};
use serde_json::{Value, from_value, json};

/// Sets some of the numbers and flags in `value` to extremes.
fn distort(value: &mut Value, random: &mut Rng) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(|field| distort(field, random)),
        Value::Array(items) => items.iter_mut().for_each(|item| distort(item, random)),
        Value::Bool(flag) => *flag = random.bool(),
        Value::Number(_) | Value::Null if random.u8(..6) == 0 => {
            *value = json!(random.choice([0, 1, 2, 1024, u32::MAX.into(), u64::MAX - 1, u64::MAX]));
        }
        _ => {}
    }
}

#[test]
fn no_number_in_a_hello_or_a_report_makes_the_coordinator_panic() {
    let mut admitted = 0;
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let mut now = Instant::now();
        let mut coordinator = Coordinator::open(Settings::default(), now);
        for _ in 0..40 {
            let mut hello = sample::hello(random.choice(["a", "b"]).unwrap());
            let wait = json!({"group": "0", "members": 2, "number": 1, "operations": [random.choice(["x", "y"])]});
            hello["report"]["work"]["stall"] =
                json!({"quiet_ms": 1, "stack_groups": [{"ranks": [0], "stack": "", "waits": [wait]}]});
            distort(&mut hello, &mut random);
            let Ok(mut hello) = from_value::<Hello>(hello) else { continue };

            // Only a report about the round that its pod was given gets far.
            let pod = hello.identity.pod.clone();
            if let (Order::Round { assignment, .. }, Some(work)) =
                (coordinator.directive(&pod).order, &mut hello.report.work)
            {
                work.assignment = assignment;
                coordinator.handle_report(&pod, hello.report, now);
            } else {
                admitted += usize::from(coordinator.handle_hello(hello, now).is_ok());
            }
            now += Duration::from_millis(random.u64(..3000));
            coordinator.advance(now);
            _ = (coordinator.view(), coordinator.job_progress());
        }
    }
    assert!(admitted > 300, "only {admitted} messages got in");
}
