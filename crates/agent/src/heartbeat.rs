//! Heartbeats: the connection that carries reports to the coordinator and directives back, and that reconnects.
//!
//! It has a thread of its own, so that nothing else in the agent can delay a heartbeat.

use std::{io, time::Duration};

use flexor_api::defaults;
use flexor_rendezvous::{
    Directive, HEARTBEATS_PER_TIMEOUT, Hello, Identity, QUICK_HEARTBEAT, Report, Work,
    client::{self, Client},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    discovery::Discovery,
    error::{Context, Error},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MIN_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_millis(400);
/// How long closing may take. An agent that hosts the coordinator stays until the others have heard of the job's end.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The agent's handle on the heartbeat thread.
#[derive(Debug)]
pub struct CoordinatorLink {
    /// The latest report, and when it was made. `None` once the link is closed.
    reports: Option<watch::Sender<(Report, Instant)>>,
    events: mpsc::UnboundedReceiver<CoordinatorEvent>,
    thread_ended: oneshot::Receiver<()>,
}

#[derive(Debug)]
pub enum CoordinatorEvent {
    /// The first directive on a connection, or one that differs from the last.
    Directive(Box<Directive>),
    /// There is no connection, for this reason. It is being retried.
    Disconnected(String),
}

impl CoordinatorLink {
    pub fn start(discovery: Discovery, identity: Identity) -> Result<Self, Error> {
        let (report_sender, report_receiver) = watch::channel((Report::default(), Instant::now()));
        let (event_sender, events) = mpsc::unbounded_channel();
        let (end_sender, thread_ended) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context("start a thread")?;
        let heartbeats = HeartbeatLoop { discovery, identity, reports: report_receiver, events: event_sender };
        std::thread::Builder::new()
            .name("heartbeat".into())
            .spawn(move || {
                runtime.block_on(heartbeats.run());
                end_sender.send(())
            })
            .context("start a thread")?;
        Ok(Self { reports: Some(report_sender), events, thread_ended })
    }

    /// The next event. It is safe to cancel.
    pub async fn next(&mut self) -> CoordinatorEvent {
        match self.events.recv().await {
            Some(event) => event,
            None => std::future::pending().await,
        }
    }

    /// Replaces the report. It is sent at once, unless the only change is more steps, which the next heartbeat carries.
    pub fn publish(&self, report: Report) {
        let Some(reports) = &self.reports else { return };
        reports.send_if_modified(|(old, made_at)| {
            *made_at = Instant::now();
            old.replace(report)
        });
    }

    /// Sends the last report, and disconnects.
    pub async fn close(&mut self) {
        if self.reports.take().is_some() {
            _ = timeout(CLOSE_TIMEOUT, &mut self.thread_ended).await;
        }
    }
}

/// What runs on the heartbeat thread.
struct HeartbeatLoop {
    discovery: Discovery,
    identity: Identity,
    reports: watch::Receiver<(Report, Instant)>,
    events: mpsc::UnboundedSender<CoordinatorEvent>,
}

impl HeartbeatLoop {
    /// Connects again and again, until the link is closed.
    async fn run(mut self) {
        let mut backoff = Duration::ZERO;
        let mut closed = self.reports.clone();
        loop {
            let connected = tokio::select! {
                connected = self.connect(backoff) => connected,
                _ = closed.wait_for(|_| false) => break,
            };
            let began = Instant::now();
            let result = match connected {
                Ok(client) => self.exchange(client).await,
                Err(error) => Err(error),
            };
            let Err(error) = result else { break };
            let has_lasted = began.elapsed() > MAX_BACKOFF;
            backoff = if has_lasted { Duration::ZERO } else { (backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF) };
            _ = self.events.send(match error {
                client::Error::Version(why) => CoordinatorEvent::Directive(Directive::refusal(why).into()),
                error => CoordinatorEvent::Disconnected(error.to_string()),
            });
        }
        self.discovery.finish_hosting().await;
    }

    async fn connect(&mut self, backoff: Duration) -> Result<Client, client::Error> {
        if !backoff.is_zero() {
            sleep(backoff).await;
        }
        let endpoint = self.discovery.find().await?;
        let failed = |why: &dyn std::fmt::Display| client::Error::Rejected(format!("{}: {why}", endpoint.address));
        match timeout(CONNECT_TIMEOUT, Client::connect(&endpoint)).await {
            Ok(result @ (Ok(_) | Err(client::Error::Version(_)))) => result,
            Ok(Err(error)) => Err(failed(&error)),
            Err(_) => Err(failed(&"no answer")),
        }
    }

    /// Exchanges messages until the connection fails, or with `Ok` until the link is closed.
    async fn exchange(&mut self, mut client: Client) -> Result<(), client::Error> {
        let silent = || io::Error::new(io::ErrorKind::TimedOut, "the coordinator has gone silent");
        client.send_hello(&Hello { identity: self.identity.clone(), report: self.report() }).await?;

        let mut last_directive = None;
        let mut heartbeat_timeout = defaults::HEARTBEAT_TIMEOUT;
        let mut received_at = Instant::now();
        let mut sent_at = Instant::now();
        loop {
            let is_quick = self.reports.borrow().0.work.as_ref().is_some_and(Work::has_quick_heartbeats);
            let usual_interval = heartbeat_timeout / HEARTBEATS_PER_TIMEOUT;
            let interval = if is_quick { usual_interval.min(QUICK_HEARTBEAT) } else { usual_interval };
            tokio::select! {
                biased;
                directive = client.receive() => {
                    let directive = directive?;
                    received_at = Instant::now();
                    heartbeat_timeout = directive.heartbeat_timeout;
                    if last_directive.replace(directive.clone()).as_ref() != Some(&directive) {
                        _ = self.events.send(CoordinatorEvent::Directive(directive.into()));
                    }
                    continue;
                }
                changed = self.reports.changed() => if changed.is_err() {
                    return Ok(());
                },
                () = sleep_until(sent_at + interval) => {
                    if received_at.elapsed() > heartbeat_timeout {
                        return Err(silent().into());
                    }
                }
            }
            timeout(heartbeat_timeout, client.report(&self.report())).await.map_err(|_| silent())??;
            sent_at = Instant::now();
        }
    }

    /// The latest report, with its idle time brought up to now.
    fn report(&mut self) -> Report {
        let (mut report, made_at) = self.reports.borrow_and_update().clone();
        if let Some(work) = &mut report.work {
            work.progress.idle += made_at.elapsed();
        }
        report
    }
}
