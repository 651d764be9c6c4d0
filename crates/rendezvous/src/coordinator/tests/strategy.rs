//! Which strategy is in force.

use super::harness::{Job, name};
use crate::{Activity, AnyCoordinator, FailureKind, Settings, SourcedStrategy, StrategySource};

#[test]
fn a_strategy_that_only_the_pods_know_outlives_the_coordinator() {
    let document = serde_json::from_str(r#"{"version": 1, "mesh": {"pipeline": 4}}"#).unwrap();
    let mut job = Job::running(1, "abcd");
    job.agents.get_mut(&name('a')).unwrap().strategy =
        Some(Ok(SourcedStrategy { source: StrategySource::Script, document }));
    job.pass(1.0);
    let agents = job.restart();
    "abcd".chars().for_each(|pod| job.call(pod, agents[&name(pod)].clone()));
    job.pass(60.0);
    assert_eq!((job.members().as_str(), job.causes().len()), ("abcd", 0));

    job.close('d');
    job.fail('a', FailureKind::PeerFailed);
    assert_eq!(job.members(), "ab", "6 ranks make no 4 stages");
    assert_eq!(job.coordinator.directive(&name('a')).round_layout, None, "it is sent only until the pod has begun");
}

#[test]
fn under_a_flawed_strategy_the_round_goes_on_and_no_other_starts() {
    let flawed = r#"{"version": 1, "mesh": {"pipeline": 2}, "layers": 4, "layerSplit": [1, 2]}"#;
    let mut job = Job::running(1, "ab");
    job.coordinator.set_settings(Settings { strategy: serde_json::from_str(flawed).unwrap(), ..Settings::default() });
    job.pass(600.0);
    assert!(job.members() == "ab" && job.coordinator.view().strategy_refusal.unwrap().contains("1 + 2 = 3"));

    job.fail('a', FailureKind::Script);
    assert_eq!(job.coordinator.view().activity, Activity::StrategyRefused);
    job.coordinator.set_settings(Settings::default());
    job.settle();
    assert_eq!(job.members(), "ab");
}
