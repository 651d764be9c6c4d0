//! What becomes of a slow pod.

use super::harness::{Job, name};
use crate::{AgentState, AnyCoordinator, Load, Order, PodPhase, Settings};

#[test]
fn a_straggler_trains_until_its_replacement_is_warm_and_a_rank_is_replaced_only_once() {
    let mut job = Job::running(3, "abc");
    job.coordinator.set_settings(Settings { exclude_straggler: Some(true), ..Settings::default() });
    let slow_down = |job: &mut Job| {
        for (pod, share) in job.members().chars().zip([90, 40, 55]) {
            job.work(pod).load =
                Some(Load { rank: job.work(pod).assignment.first_rank, busiest: share, typical: share });
        }
        job.pass(1.0);
    };
    slow_down(&mut job);
    assert_eq!((job.members().as_str(), job.coordinator.view().pods[&name('a')]), ("abc", AgentState::Dismissed));

    job.list('d', PodPhase::Started);
    job.join('d');
    job.settle();
    assert!(matches!(job.coordinator.directive(&name('a')).order, Order::Leave(why) if why.contains("works 90%")));
    slow_down(&mut job);
    assert_eq!((job.members().as_str(), job.causes()), ("bcd", vec!["Straggler a".to_owned(), "Resized -".into()]));
    assert!(job.coordinator.view().straggler.is_some_and(|message| message.starts_with("pod b is slow")));
}
