//! A watch that keeps only a small view of each object.

use std::{
    collections::HashMap,
    fmt::Debug,
    sync::{Mutex, MutexGuard, PoisonError},
};

use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use serde::de::DeserializeOwned;

#[derive(Debug)]
pub struct WatchCache<V>(Mutex<State<V>>);

#[derive(Debug)]
pub struct State<V> {
    /// By UID.
    pub views: HashMap<String, V>,
    /// Whether the first list is complete.
    pub is_listed: bool,
    /// Why the last list failed, which leaves the views out of date.
    pub failure: Option<String>,
}

impl<V> Default for WatchCache<V> {
    fn default() -> Self {
        Self(Mutex::new(State { views: HashMap::new(), is_listed: false, failure: None }))
    }
}

impl<V> WatchCache<V> {
    /// Watches `api` for ever. `changed` is called with each view that is new, updated or gone.
    pub async fn watch<K: Resource + Clone + Debug + DeserializeOwned + Send + 'static>(
        &self,
        api: Api<K>,
        config: watcher::Config,
        view: fn(K) -> Option<V>,
        changed: impl Fn(&V),
    ) {
        let mut events = watcher::watcher(api, config).default_backoff().boxed();
        let mut listed = HashMap::new();
        let entry = |object: K| (object.uid().unwrap_or_default(), view(object));
        while let Some(event) = events.next().await {
            let mut state = self.lock();
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => {
                    let (uid, view) = entry(object);
                    listed.extend(Some(uid).zip(view));
                }
                Ok(Event::InitDone) => {
                    *state = State { views: std::mem::take(&mut listed), is_listed: true, failure: None };
                    state.views.values().for_each(&changed);
                }
                Ok(Event::Apply(object)) => match entry(object) {
                    (uid, Some(view)) => changed(state.views.entry(uid).insert_entry(view).get()),
                    (uid, None) => state.views.remove(&uid).iter().for_each(&changed),
                },
                Ok(Event::Delete(object)) => {
                    state.views.remove(&object.uid().unwrap_or_default()).iter().for_each(&changed)
                }
                // Only a failed list counts as a failure. A broken watch resumes with no event that could clear one.
                Err(watcher::Error::InitialListFailed(error)) => {
                    if state.failure.replace(error.to_string()).is_none() {
                        tracing::warn!("cannot list: {error}. Are the CRDs and the operator's roles installed?");
                    }
                }
                Err(error) => tracing::debug!("a watch has broken: {error}"),
            }
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, State<V>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
