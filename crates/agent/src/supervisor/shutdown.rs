//! How the supervisor leaves: the signals that tell it to, its grace period, and the wait for the last snapshot.

use std::time::{Duration, Instant};

use flexor_rendezvous::{Destination, Outcome, Release, Report};

use super::{Ending, Supervisor, sleep_until};
use crate::{config::Rendezvous, error::Error, process::Signal, round::RoundState};

/// The end of the grace period is kept for reporting what was lost.
const REPORTING_TIME: Duration = Duration::from_millis(500);
const INTERRUPTED: &str = "Ctrl-C was pressed";

#[derive(Debug)]
pub(super) struct Shutdown {
    /// What stops the workers: SIGTERM, or the signal that has told this agent to leave.
    pub signal: Signal,
    is_signalled: bool,
    /// When to stop waiting for snapshots. A stop that Flexor has chosen has no deadline.
    deadline: Option<Instant>,
}

impl Default for Shutdown {
    fn default() -> Self {
        Self { signal: Signal::SIGTERM, is_signalled: false, deadline: None }
    }
}

impl Supervisor {
    /// The first signal makes the pod leave the job. Ctrl-C after it ends every wait.
    pub(super) fn handle_stop_signal(&mut self, signal: Signal) {
        let now = Instant::now();
        self.shutdown.is_signalled = true;
        self.snapshots.announce_end();
        if matches!(self.config.rendezvous, Rendezvous::Pod) {
            self.start_grace_period();
        }
        if !self.member.is_leaving() {
            tracing::info!("leaving the job, because of {signal}");
            self.shutdown.signal = signal;
            self.member.leave(now);
        } else if signal == Signal::SIGINT
            && let Some(round) = &mut self.round
        {
            round.kill(&mut self.workers, now);
            if self.snapshots.is_sending() {
                self.shutdown.deadline = Some(now);
                self.snapshots.give_up(INTERRUPTED);
            }
        }
    }

    /// Gives up on snapshots that the grace period has no more time for, or returns when it will.
    pub(super) fn enforce_grace_period(&mut self, now: Instant) -> Option<Instant> {
        if !self.snapshots.is_sending() {
            return None;
        }
        // A pod's grace period began with the signal. Elsewhere nothing is about to kill this process, so the
        // snapshots get a whole one of their own.
        if self.shutdown.is_signalled {
            self.start_grace_period();
        }
        let deadline = self.shutdown.deadline?;
        if now < deadline {
            return Some(deadline);
        }
        self.snapshots.give_up(match self.config.rendezvous {
            Rendezvous::Pod => "terminationGracePeriodSeconds ran out",
            Rendezvous::Peers(_) => "--shutdown-timeout ran out",
        });
        None
    }

    /// Stores the last snapshot and disconnects. Returns `result`, unless training succeeded and its state is lost.
    pub(super) async fn shut_down(mut self, result: Result<Ending, Error>) -> Result<Ending, Error> {
        let is_handed_over = self.snapshots.release() == Some(&Release::HandedOver);
        let report = Report { offer: None, ..self.report(Instant::now()) };
        // While the job goes on, the other pods must not wait for this one's storage.
        if !self.has_job_ended() {
            self.coordinator.close().await;
        }
        if is_handed_over && matches!(result, Ok(Ending::Left(_))) {
            self.start_grace_period();
        }
        self.store_last_snapshot(report).await;
        self.coordinator.close().await;

        let Some(Release::Lost(why)) = self.snapshots.release() else { return result };
        let error = Error::LastSnapshot(why.clone());
        let has_trained_to_the_end = self.round.as_ref().and_then(RoundState::outcome) == Some(&Outcome::Succeeded);
        match result {
            Ok(Ending::Succeeded) if has_trained_to_the_end => return Err(error),
            // It had no seat in the last round. The pods that had one are responsible for the result.
            Ok(Ending::Succeeded) => {}
            _ if is_handed_over => tracing::warn!("the latest snapshot is lost unless other pods stay: {why}"),
            _ => tracing::error!("{error}"),
        }
        result
    }

    /// Waits until the snapshot is in storage or is given up, and keeps `report` up to date meanwhile.
    async fn store_last_snapshot(&mut self, report: Report) {
        self.snapshots.send_to(Some(Destination::Storage));
        loop {
            let deadline = self.enforce_grace_period(Instant::now());
            self.coordinator.publish(Report { checkpoints: self.snapshots.report(), ..report.clone() });
            if !self.snapshots.is_sending() {
                return;
            }
            tokio::select! {
                () = self.snapshots.changed() => {}
                signal = self.stop_signals.next() => match signal {
                    Signal::SIGINT => self.snapshots.give_up(INTERRUPTED),
                    _ => self.handle_stop_signal(signal),
                },
                () = sleep_until(deadline) => {}
            }
        }
    }

    /// From now on, snapshots are waited for only as long as the grace period lasts.
    fn start_grace_period(&mut self) {
        self.shutdown.deadline.get_or_insert(Instant::now() + self.config.grace.saturating_sub(REPORTING_TIME));
    }
}
