//! Runs a coordinator on the real clock, between its owner and the agents' connections.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures::FutureExt;
use tokio::{
    sync::{Notify, watch},
    task::AbortHandle,
    time::{sleep, timeout_at},
};

use crate::{AnyCoordinator, Directive, Hello, JobProgress, Notice, PodName, Refusal, Report, View};

/// How long a routine report waits for a pass. A pass for each report would keep a core busy in a job of thousands.
const ROUTINE_DELAY: Duration = Duration::from_millis(200);

/// Runs a coordinator on the real clock, and carries its directives to the agents' connections.
///
/// Inputs that arrive together are decided on together. Dropping the last clone ends the connections.
#[derive(Clone, Debug)]
pub struct Host {
    shared: Arc<Shared>,
    _driver: Arc<Driver>,
}

/// One agent's connection to a [`Host`]. Dropping it tells the coordinator that it closed.
#[derive(Debug)]
pub(crate) struct Connection {
    shared: Arc<Shared>,
    pod: PodName,
    id: u64,
    last: Report,
    /// Closes when the same pod connects anew, or the host goes.
    pub directives: watch::Receiver<Directive>,
}

#[derive(Debug)]
struct Shared {
    state: Mutex<State>,
    /// Asks for a pass at once.
    input: Notify,
    /// Asks for a pass within [`ROUTINE_DELAY`].
    routine: Notify,
    changes: watch::Sender<()>,
}

#[derive(Debug)]
struct State {
    coordinator: Box<dyn AnyCoordinator>,
    connections: HashMap<PodName, (u64, watch::Sender<Directive>)>,
    connections_made: u64,
    view: View,
    notices: Vec<Notice>,
}

/// Stops the task that runs the passes, and closes the connections, when it is dropped.
#[derive(Debug)]
struct Driver(Arc<Shared>, AbortHandle);

impl Host {
    /// Starts on the current Tokio runtime.
    pub fn spawn(coordinator: impl AnyCoordinator + 'static) -> Self {
        Self::spawn_boxed(Box::new(coordinator))
    }

    /// The same, for a coordinator of either kind.
    pub fn spawn_boxed(coordinator: Box<dyn AnyCoordinator>) -> Self {
        let view = coordinator.view();
        let state = State { coordinator, connections: HashMap::new(), connections_made: 0, view, notices: Vec::new() };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            input: Notify::new(),
            routine: Notify::new(),
            changes: watch::Sender::new(()),
        });
        let task = tokio::spawn(drive(shared.clone())).abort_handle();
        Self { _driver: Arc::new(Driver(shared.clone(), task)), shared }
    }

    /// Gives the coordinator an input, and has it decide at once.
    pub fn update<T>(&self, input: impl FnOnce(&mut dyn AnyCoordinator) -> T) -> T {
        let result = input(&mut *self.shared.lock().coordinator);
        self.shared.advance();
        self.shared.input.notify_one();
        result
    }

    /// Puts another coordinator in its place, and disconnects the agents, which will reconnect.
    pub fn replace(&self, coordinator: Box<dyn AnyCoordinator>) {
        let mut state = self.shared.lock();
        state.coordinator = coordinator;
        state.connections.clear();
        state.notices.clear();
        drop(state);
        self.update(|_| ());
    }

    /// The coordinator's state, and the notices that led to it since the last call.
    pub fn observe(&self) -> (View, JobProgress, Vec<Notice>) {
        let mut state = self.shared.lock();
        (state.view.clone(), state.coordinator.job_progress(), std::mem::take(&mut state.notices))
    }

    /// A channel that changes whenever there is a new notice or another view.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.shared.changes.subscribe()
    }

    /// How many agents are connected.
    pub fn connections(&self) -> usize {
        self.shared.lock().connections.len()
    }

    pub(crate) fn connect(&self, hello: Hello) -> Result<Connection, Refusal> {
        let pod = hello.identity.pod.clone();
        let mut state = self.shared.lock();
        state.coordinator.handle_hello(hello, Instant::now())?;
        let (sender, directives) = watch::channel(state.coordinator.directive(&pod));
        state.connections_made += 1;
        let id = state.connections_made;
        state.connections.insert(pod.clone(), (id, sender));
        self.shared.input.notify_one();
        Ok(Connection { shared: self.shared.clone(), pod, id, last: Report::default(), directives })
    }
}

impl Connection {
    pub fn report(&mut self, report: Report) {
        let is_urgent = self.last.replace(report.clone());
        if let Some(mut state) = self.lock_if_latest() {
            state.coordinator.handle_report(&self.pod, report, Instant::now());
            if is_urgent { &self.shared.input } else { &self.shared.routine }.notify_one();
        }
    }

    /// `None` once the same pod has connected again, so that the old connection no longer speaks for it.
    fn lock_if_latest(&self) -> Option<MutexGuard<'_, State>> {
        Some(self.shared.lock()).filter(|state| state.connections.get(&self.pod).is_some_and(|(id, _)| *id == self.id))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(mut state) = self.lock_if_latest() {
            state.connections.remove(&self.pod);
            state.coordinator.handle_close(&self.pod);
            self.shared.input.notify_one();
            self.shared.changes.send_replace(());
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.1.abort();
        self.0.lock().connections.clear();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets the coordinator decide, publishes what changed, and returns when to do so again.
    fn advance(&self) -> Option<Instant> {
        let State { coordinator, connections, view, notices, .. } = &mut *self.lock();
        coordinator.advance(Instant::now());
        for (pod, (_, sender)) in connections.iter() {
            let directive = coordinator.directive(pod);
            sender.send_if_modified(|sent| std::mem::replace(sent, directive) != *sent);
        }

        let known = notices.len();
        notices.extend(std::iter::from_fn(|| coordinator.poll_notice()));
        if std::mem::replace(view, coordinator.view()) != *view || notices.len() > known {
            self.changes.send_replace(());
        }
        coordinator.poll_timeout()
    }
}

async fn drive(shared: Arc<Shared>) {
    loop {
        let input = async {
            tokio::select! {
                () = shared.input.notified() => {}
                () = shared.routine.notified().then(|()| sleep(ROUTINE_DELAY)) => {}
            }
        };
        match shared.advance() {
            Some(deadline) => _ = timeout_at(deadline.into(), input).await,
            None => input.await,
        }
    }
}
