//! Makes a worker's last words into a [`Failure`].

use flexor_rendezvous::{Failure, FailureKind, Rank};

const MAX_LINES: usize = 12;
const MAX_BYTES: usize = 2000;
const MAX_LOG_BYTES: usize = 4096;

/// From the CUDA runtime's and the ROCm driver's descriptions of errors that no program causes.
const HARDWARE: [&str; 4] = [
    "uncorrectable ECC error encountered",
    "uncorrectable NVLink error detected",
    "GPU has fallen off the bus",
    "HW Exception by GPU node",
];
const DEVICE_MEMORY: [&str; 4] =
    ["CUDA out of memory", "HIP out of memory", "XPU out of memory", "CUDA error: out of memory"];
/// Both parts in one line are gloo's or NCCL's word that a link is down. A script's own downloads say the second too.
const NETWORK: [[&str; 2]; 5] = [
    ["gloo", "No route to host"],
    ["gloo", "Network is unreachable"],
    ["gloo", "Connection timed out"],
    ["NET/IB", "Got completion"],
    ["ncclSystemError", ""],
];
/// What gloo, NCCL, the TCPStore and `flexor.Shards` say when a peer has gone.
const ECHOES: [&str; 9] = [
    "the queue of shards has gone",
    "Connection closed by peer",
    "Connection reset by peer",
    "Read error [",
    "connectFullMesh failed",
    "ncclRemoteError",
    "remote process exited",
    "DistNetworkError",
    "Broken pipe",
];

/// `ending` says how the worker ended, and `text` is its traceback or the end of its standard error.
pub fn of(rank: Rank, ending: String, text: &str) -> Failure {
    // A progress bar redraws its line after a carriage return.
    let lines = text.lines().filter_map(|line| line.rsplit('\r').find(|part| !part.trim().is_empty()));
    let lines: Vec<_> = lines.collect();
    let last_lines = end_of(&lines[lines.len().saturating_sub(MAX_LINES)..].join("\n"), MAX_BYTES).to_owned();

    let kind = if HARDWARE.iter().any(|sign| text.contains(sign)) {
        FailureKind::Hardware
    } else if DEVICE_MEMORY.iter().any(|sign| last_lines.contains(sign)) {
        FailureKind::DeviceMemory
    } else if last_lines.lines().any(|line| NETWORK.iter().any(|parts| parts.iter().all(|part| line.contains(part)))) {
        FailureKind::Network
    } else if ECHOES.iter().any(|sign| last_lines.contains(sign)) {
        FailureKind::Echo
    } else {
        FailureKind::Script
    };
    // What it says of the shard's failures may look like any of those.
    let is_poison = last_lines.contains("PoisonedShardError: ");
    Failure {
        rank,
        kind: if is_poison { FailureKind::Script } else { kind },
        ending,
        last_lines,
        is_poison,
        ..Failure::default()
    }
}

/// Adds what is known once the worker is gone. The kernel's killer leaves no word but a count in the cgroup.
pub fn complete(failure: &mut Failure, exit_code: u8, stderr: &str, has_memory_kills: bool) {
    let was_killed = exit_code == crate::init::KILLED || failure.last_lines.contains("killed by signal: Killed");
    if was_killed && has_memory_kills {
        failure.kind = failure.kind.min(FailureKind::HostMemory);
    }
    if failure.kind != FailureKind::Echo {
        failure.log = end_of(stderr, MAX_LOG_BYTES).into();
    }
    failure.exit_code = Some(exit_code);
}

/// The failure of a worker that a signal has stopped.
pub fn stopped(rank: Rank) -> Failure {
    Failure { is_hang: true, ..of(rank, "was stopped by a signal, and not continued".into(), "") }
}

/// The last whole characters of `text` that fit in `bytes`.
pub fn end_of(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_words_are_cut_to_their_end_and_classed() {
        let text = format!("{}10%\r20%\r\nValueError: {}\n", "noise\n".repeat(100), "é".repeat(900));
        let failure = of(Rank(0), String::new(), &text);
        assert!(failure.last_lines.len() <= MAX_BYTES && failure.last_lines.contains("noise\n20%\nValueError"));
        assert_eq!(failure.kind, FailureKind::Script);

        let kind = |text| of(Rank(0), String::new(), text).kind;
        assert_eq!(kind("RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:4"), FailureKind::Echo);
        assert_eq!(kind("CUDA error: uncorrectable ECC error encountered"), FailureKind::Hardware);
        assert_eq!(kind("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate"), FailureKind::DeviceMemory);
        assert_eq!(kind("RuntimeError: [gloo/pair.cc:537] Read error [::1]:4: No route to host"), FailureKind::Network);
        assert_eq!(kind("URLError: <urlopen error [Errno 113] No route to host>"), FailureKind::Script);
        assert_eq!(of(Rank(0), String::new(), &"é".repeat(MAX_BYTES)).last_lines.len(), MAX_BYTES);
    }
}
