//! The cache of all jobs' pods. It keeps only a [`PodView`] of each, since 10,000 whole pods fill hundreds of MiB.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Mutex, MutexGuard, PoisonError},
};

use flexor_rendezvous::PodName;
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, runtime::watcher::Event};
use tokio::sync::watch;

use super::{observe::observe, view::PodView};
use crate::job_ref::JobRef;

#[derive(Debug, Default)]
pub struct PodCache {
    state: Mutex<State>,
    is_listed: watch::Sender<bool>,
}

#[derive(Debug, Default)]
struct State {
    /// By the job's UID.
    jobs: HashMap<String, JobPods>,
    /// While the watch lists all pods again: those that have not been listed yet.
    unconfirmed: HashSet<(String, PodName)>,
}

#[derive(Debug)]
struct JobPods {
    job: JobRef,
    present: BTreeMap<PodName, PodView>,
    /// The last views of the pods that have gone since the job last asked.
    departed: Vec<PodView>,
}

impl PodCache {
    /// Applies an event of the watch, and returns the jobs whose pods have changed.
    pub fn apply(&self, event: Event<Pod>) -> Vec<JobRef> {
        let state = &mut *self.lock();
        match event {
            Event::Apply(pod) | Event::InitApply(pod) => Vec::from_iter(state.update(&pod, false)),
            Event::Delete(pod) => Vec::from_iter(state.update(&pod, true)),
            Event::Init => {
                let jobs = state.jobs.iter();
                state.unconfirmed =
                    jobs.flat_map(|(uid, it)| it.present.keys().map(|pod| (uid.clone(), pod.clone()))).collect();
                Vec::new()
            }
            Event::InitDone => {
                self.is_listed.send_replace(true);
                let depart = |(uid, pod): (String, PodName)| {
                    let job_pods = state.jobs.get_mut(&uid)?;
                    job_pods.departed.extend(job_pods.present.remove(&pod));
                    Some(job_pods.job.clone())
                };
                std::mem::take(&mut state.unconfirmed).into_iter().filter_map(depart).collect()
            }
        }
    }

    /// Waits until the first list is complete.
    pub async fn listed(&self) {
        _ = self.is_listed.subscribe().wait_for(|&is_listed| is_listed).await;
    }

    /// A job's pods, and those that have gone since the last call.
    pub fn take(&self, job_uid: &str) -> (Vec<PodView>, Vec<PodView>) {
        let views = |it: &mut JobPods| (it.present.values().cloned().collect(), std::mem::take(&mut it.departed));
        self.lock().jobs.get_mut(job_uid).map(views).unwrap_or_default()
    }

    /// How many nodes have a pod.
    pub fn count_nodes(&self) -> usize {
        let state = self.lock();
        let pods = state.jobs.values().flat_map(|job_pods| job_pods.present.values());
        pods.filter_map(|pod| pod.details.node.as_ref()).collect::<HashSet<_>>().len()
    }

    /// Forgets the jobs that have no pods, unless they are among these.
    pub fn retain(&self, job_uids: &HashSet<String>) {
        self.lock().jobs.retain(|uid, job_pods| job_uids.contains(uid) || !job_pods.present.is_empty());
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn update(&mut self, pod: &Pod, is_gone: bool) -> Option<JobRef> {
        let owner = pod.owner_references().iter().find(|owner| owner.kind == "ElasticJob")?;
        let view = observe(pod)?;
        let job = JobRef::new(&owner.name).within(&pod.namespace()?);
        self.unconfirmed.remove(&(owner.uid.clone(), view.name.clone()));
        let new = || JobPods { job: job.clone(), present: BTreeMap::new(), departed: Vec::new() };
        let job_pods = self.jobs.entry(owner.uid.clone()).or_insert_with(new);
        if is_gone {
            job_pods.present.remove(&view.name);
            job_pods.departed.push(view);
        } else if job_pods.present.insert(view.name.clone(), view.clone()) == Some(view) {
            return None;
        }
        Some(job)
    }
}

#[cfg(test)]
mod tests {
    use flexor_api::labels;
    use serde_json::json;

    use super::*;

    fn pod(name: &str) -> Pod {
        let owner = json!({"apiVersion": "", "kind": "ElasticJob", "name": "job", "uid": "uid"});
        let labels = json!({labels::POOL: "worker", labels::ID: "0", labels::INDEX: "0"});
        let metadata = json!({"name": name, "namespace": "team", "labels": labels, "ownerReferences": [owner]});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"containers": [{"name": "main"}]}})).unwrap()
    }

    #[test]
    fn only_changes_wake_a_job_and_a_pod_that_a_new_list_lacks_has_gone() {
        let cache = PodCache::default();
        let events =
            [Event::Apply(pod("a")), Event::Apply(pod("b")), Event::Init, Event::InitApply(pod("b")), Event::InitDone];
        assert_eq!(events.map(|event| cache.apply(event).len()), [1, 1, 0, 0, 1]);
        let (present, departed) = cache.take("uid");
        assert_eq!(
            [present, departed].map(|pods| Vec::from_iter(pods.into_iter().map(|pod| pod.name))),
            [["b".into()], ["a".into()]]
        );
        assert_eq!(cache.take("uid").1, []);
    }
}
