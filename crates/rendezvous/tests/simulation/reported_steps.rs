//! The steps that a coordinator has been told of, and so must report if they are lost.

use std::collections::BTreeMap;

use flexor_rendezvous::{Report, Round};

#[derive(Clone, Debug, Default)]
pub struct ReportedSteps {
    /// The furthest step of each round whose loss is yet to be counted.
    reached: BTreeMap<Round, u64>,
    /// The latest round that is over. Later reports of it, as from a pod that was cut off, need not be counted.
    closed: Round,
}

impl ReportedSteps {
    pub fn record(&mut self, report: &Report) {
        let Some(work) = report.work.as_ref().filter(|work| work.assignment.round > self.closed) else { return };
        let round = work.assignment.round;
        // A new coordinator follows only the latest round that it hears of, even if status has not closed the last.
        self.reached.retain(|&earlier, _| earlier <= self.closed || earlier >= round);
        self.close(Round(round.0 - 1));
        // The model saves each step, under the job's number for it.
        let Some(step) = work.progress.snapshot_step else { return };
        let reached = self.reached.entry(round).or_default();
        *reached = step.max(*reached);
    }

    pub fn close(&mut self, round: Round) {
        self.closed = self.closed.max(round);
    }

    /// Returns the furthest step before `round`, whose restart counts the losses of all rounds before it.
    pub fn settle(&mut self, round: Round) -> u64 {
        self.close(Round(round.0 - 1));
        self.reached.extract_if(..round, |_, _| true).map(|(_, step)| step).max().unwrap_or(0)
    }

    /// What status holds. Of a round that is running, a new coordinator knows only what its pods say again.
    pub fn of_closed_rounds(&self) -> Self {
        let reached = self.reached.range(..=self.closed).map(|(round, step)| (*round, *step)).collect();
        Self { reached, closed: self.closed }
    }
}
