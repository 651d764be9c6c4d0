//! Classifies the Xids, the driver's error reports, of a pod's GPUs. `flexor_shim/xid.py` collects them.
//!
//! The severities follow NVIDIA's catalog: <https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html>.

use std::time::{Duration, Instant};

use flexor_rendezvous::{Failure, FailureKind, Rank};
use serde::Deserialize;

use crate::failure;

/// An Xid explains nothing once steps have gone on for this long after it.
const SURVIVAL_TIME: Duration = Duration::from_secs(10);
/// One fault brings a flood of Xids.
const MAX_ENTRIES: usize = 4;

/// The driver's report of an error.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Xid {
    code: u64,
    /// The GPU's UUID.
    gpu: String,
}

/// The Xids of one round that may explain its end, the most severe first.
#[derive(Debug, Default)]
pub struct XidLog(Vec<Entry>);

impl XidLog {
    pub fn record(&mut self, rank: Rank, xid: Xid, now: Instant) {
        if let Some(known) = self.0.iter_mut().find(|known| known.rank == rank && known.xid == xid) {
            known.at = now;
            return;
        }
        tracing::warn!("rank {rank}: {}", xid.describe());
        self.0.push(Entry { rank, xid, at: now });
        self.0.sort_by_key(|entry| entry.xid.severity());
        self.0.truncate(MAX_ENTRIES);
    }

    pub fn step_ends(&mut self, now: Instant) {
        self.0.retain(|entry| now < entry.at + SURVIVAL_TIME);
    }

    /// The failure of a worker whose GPU is broken. It may hang instead of ending, so nothing waits for that.
    pub fn broken_gpu(&self) -> Option<Failure> {
        let entry = self.0.first().filter(|entry| entry.xid.severity() == Severity::Broken)?;
        let mut failure = failure::classify(entry.rank, "was stopped, because its GPU is broken".into(), "");
        self.explain(&mut failure);
        Some(failure)
    }

    /// Adds the Xids to a failure's last lines, where users and their failure rules see them.
    pub fn explain(&self, failure: &mut Failure) {
        for Entry { rank, xid, .. } in &self.0 {
            if xid.severity() < Severity::Benign {
                failure.kind = FailureKind::Hardware;
            } else if *rank != failure.rank {
                continue;
            }
            let line = xid.describe();
            if !failure.last_lines.contains(&line) {
                failure.last_lines = format!("{line}\n{}", failure.last_lines).trim_end().into();
            }
        }
    }
}

#[derive(Debug)]
struct Entry {
    rank: Rank,
    xid: Xid,
    at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Severity {
    /// The GPU is of no use until it is reset or repaired.
    Broken,
    /// No program causes it, but training may outlive it. It is to blame if a worker then fails.
    Suspect,
    /// A program can cause it, or the GPU recovers from it.
    Benign,
}

impl Xid {
    fn severity(&self) -> Severity {
        self.catalog_entry().0
    }

    fn describe(&self) -> String {
        format!("Xid {} on {:.40}: {}", self.code, self.gpu, self.catalog_entry().1)
    }

    fn catalog_entry(&self) -> (Severity, &'static str) {
        match self.code {
            48 => (Severity::Broken, "a double-bit ECC error"),
            62 => (Severity::Broken, "a micro-controller has halted"),
            64 => (Severity::Broken, "bad memory could not be remapped"),
            79 => (Severity::Broken, "it has fallen off the bus"),
            95 => (Severity::Broken, "an uncontained memory error"),
            140 => (Severity::Broken, "an unrecovered ECC error"),
            46 | 158 => (Severity::Suspect, "it has timed out, and needs a reset"),
            74 | 136 => (Severity::Suspect, "a link has failed"),
            119 | 120 => (Severity::Suspect, "its system processor has failed"),
            13 | 31 | 43 => (Severity::Benign, "a fault that is most often the program's"),
            _ => (Severity::Benign, "see NVIDIA's Xid catalog"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_of(codes: &[u64], now: Instant) -> XidLog {
        let mut xids = XidLog::default();
        for &code in codes {
            xids.record(Rank(1), Xid { code, gpu: "GPU-a".into() }, now);
        }
        xids
    }

    fn explained(xids: &XidLog) -> Failure {
        let mut failure = failure::classify(Rank(1), String::new(), "CUDA error: unspecified launch failure");
        xids.explain(&mut failure);
        failure
    }

    #[test]
    fn a_programs_xids_are_shown_and_blame_no_node() {
        for code in [13, 31, 43, 45, 63, 94, 109, 999] {
            let xids = log_of(&[code], Instant::now());
            let failure = explained(&xids);
            assert_eq!((xids.broken_gpu(), failure.kind), (None, FailureKind::Script));
            assert!(failure.last_lines.starts_with(&format!("Xid {code} on GPU-a")));
        }
    }

    #[test]
    fn a_broken_gpu_is_found_in_a_flood() {
        let failure = log_of(&[13, 31, 43, 45, 94, 79, 154], Instant::now()).broken_gpu().unwrap();
        assert_eq!((failure.rank, failure.kind), (Rank(1), FailureKind::Hardware));
        assert!(failure.last_lines.contains("Xid 79 on GPU-a: it has fallen off the bus"));
    }

    #[test]
    fn a_links_error_is_blamed_only_if_training_does_not_outlive_it() {
        let now = Instant::now();
        let mut xids = log_of(&[74], now);
        xids.step_ends(now + SURVIVAL_TIME / 2);
        assert_eq!((xids.broken_gpu(), explained(&xids).kind), (None, FailureKind::Hardware));
        xids.step_ends(now + SURVIVAL_TIME);
        assert_eq!(explained(&xids).kind, FailureKind::Script);
    }
}
