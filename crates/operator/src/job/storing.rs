//! Keeps the pods that are to go until their snapshots are safe, and says so in status.

use flexor_api::{ConditionType, ElasticJob};
use flexor_rendezvous::{Activity, View};

use super::{is_suspended, status::Recorder};
use crate::pod::PodView;

/// The pods that must stay for their snapshots. Deleting the job gives those up.
pub fn storing<'a>(job: &ElasticJob, pods: &'a [PodView], view: &View) -> Vec<&'a PodView> {
    let is_deleted = job.metadata.deletion_timestamp.is_some();
    pods.iter().filter(|pod| !is_deleted && !pod.state.has_ended() && view.storing.contains(&pod.name)).collect()
}

/// Whether `pod` stays while others store. Any pod that has called may hold a part that they need.
pub fn is_needed(pod: &PodView, view: &View) -> bool {
    !pod.state.has_ended() && (view.pods.contains_key(&pod.name) || view.storing.contains(&pod.name))
}

impl Recorder<'_> {
    /// Says what the `storing` pods hold up, and how to give up on them.
    pub fn record_storing(&mut self, job: &ElasticJob, storing: &[&PodView], view: &View) {
        let Some(first) = storing.first() else {
            self.set_while(ConditionType::Storing, "", None);
            // Nothing waits for storage any more, whatever the pods said last.
            if self.status.phase.is_finished() || is_suspended(job) {
                self.status.unstored_since = None;
            }
            return;
        };
        let (reason, what) = if self.status.phase.is_finished() || view.activity == Activity::Trained {
            ("BeforeEnding", "the job ends once its last snapshot is in storage")
        } else if is_suspended(job) {
            ("BeforeSuspending", "the job is suspended once its latest snapshot is in storage")
        } else {
            ("BeforeResizing", "pods go once their snapshots are with pods that stay, or in storage")
        };
        let pods = match storing.len() {
            1 => format!("pod {}", first.name),
            count => format!("{count} pods, such as {}", first.name),
        };
        let troubles = ["NotPersisted", "NotHandedOver"].iter().filter_map(|it| view.checkpoints.troubles.get(*it));
        let trouble = String::from_iter(troubles.map(|why| format!(" ({why})")));
        let message = format!(
            "{what}, and that is awaited from {pods}{trouble}. \
             To give up the steps that storage lacks, delete the pods or the job"
        );
        self.set_while(ConditionType::Storing, reason, Some(&message));
    }
}
