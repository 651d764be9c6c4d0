//! Keeps pods that should stop until their snapshots are safe, and reports that in the condition Storing.

use flexor_api::ConditionType;
use flexor_rendezvous::{Activity, View};

use super::{pass::Pass, status::StatusRecorder};
use crate::pod::PodView;

/// The keys in the keepers' list of problems that explain why a stop has to wait.
const BLOCKING_PROBLEMS: [&str; 2] = ["NotPersisted", "NotHandedOver"];

/// Whether any pod must stay for its snapshots.
pub fn is_storing(pass: &Pass<'_>, view: &View) -> bool {
    !storing_pods(pass, view).is_empty()
}

/// Tells whether a pod may be stopped. While any pod stores, all connected pods stay: they may hold parts it needs.
pub fn may_stop<'a>(pass: &Pass<'_>, view: &'a View) -> impl Fn(&PodView) -> bool + use<'a> {
    let is_storing = is_storing(pass, view);
    move |pod| {
        let may_hold_parts = view.pods.contains_key(&pod.name) || view.storing.contains(&pod.name);
        !is_storing || pod.state.has_ended() || !may_hold_parts
    }
}

/// Says what waits for which pods, and how to give up on them.
pub fn record(recorder: &mut StatusRecorder, pass: &Pass<'_>, view: &View) {
    let storing = storing_pods(pass, view);
    let is_finished = recorder.status.phase.is_finished();
    let Some(first) = storing.first() else {
        recorder.clear(ConditionType::Storing);
        // Nothing waits for storage any more, whatever the pods last reported.
        if is_finished || pass.is_suspended {
            recorder.status.unstored_since = None;
        }
        return;
    };
    let (reason, what) = if is_finished || view.activity == Activity::Trained {
        ("BeforeEnding", "the job ends once its last snapshot is in storage")
    } else if pass.is_suspended {
        ("BeforeSuspending", "the job is suspended once its latest snapshot is in storage")
    } else {
        ("BeforeResizing", "pods go once their snapshots are with pods that stay, or in storage")
    };
    let pods = match storing.len() {
        1 => format!("pod {}", first.name),
        count => format!("{count} pods, such as {}", first.name),
    };
    let problems = BLOCKING_PROBLEMS.iter().filter_map(|key| view.checkpoints.problems.get(*key));
    let problems = String::from_iter(problems.map(|why| format!(" ({why})")));
    let message = format!(
        "{what}, and that is awaited from {pods}{problems}. \
         To give up the steps that storage lacks, delete the pods or the job"
    );
    recorder.set_while(ConditionType::Storing, reason, Some(&message));
}

/// A job that is being deleted waits for no snapshot.
fn storing_pods<'a>(pass: &Pass<'a>, view: &View) -> Vec<&'a PodView> {
    let is_deleted = pass.job.metadata.deletion_timestamp.is_some();
    pass.pods.iter().filter(|pod| !is_deleted && !pod.state.has_ended() && view.storing.contains(&pod.name)).collect()
}
