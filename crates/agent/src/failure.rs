//! Classifies a worker's failure by its traceback, or by the end of its standard error.

use flexor_rendezvous::{Failure, FailureKind, Rank};

use crate::process::KILLED;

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
/// From PyTorch, the CUDA runtime and `flexor.init`.
const DEVICE_MISSING: [&str; 8] = [
    "No CUDA GPUs are available",
    "No HIP GPUs are available",
    "only supported with GPUs, no GPUs found",
    "CUDA driver initialization failed",
    "no CUDA-capable device is detected",
    "device(s) is/are busy or unavailable",
    "CUDA-capable devices are busy or unavailable",
    "check the node's driver and device plugin",
];
/// The kernel's errors for a link that is down. They count only from gloo or NCCL, since a download can get them too.
const LINK_DOWN: [&str; 3] = ["No route to host", "Network is unreachable", "Connection timed out"];
/// A program or a dying peer can cause the last of these too, so it is left to a health check to blame a node.
const NETWORK: [&str; 4] = [
    "NET/IB: Got completion",
    "NET/IB : Got completion",
    "ncclSystemError",
    "Invalid access of peer GPU memory over nvlink",
];
/// NCCL's and gloo's errors for a collective that has waited for too long.
const TIMEOUTS: [&str; 3] = [
    "Watchdog caught collective operation timeout",
    "ms for recv operation to complete",
    "ms for send operation to complete",
];
/// What gloo, NCCL, the TCPStore and Flexor say when a peer has gone.
const PEER_GONE: [&str; 11] = [
    "the process group has lost a member",
    "the queue of shards has gone",
    "Connection closed by peer",
    "Connection reset by peer",
    "Read error [",
    "connectFullMesh failed",
    "ncclRemoteError",
    "remote process exited",
    "NCCL communicator was aborted",
    "DistNetworkError",
    "Broken pipe",
];

/// The failure of a worker that has parked because a collective raised `error`. That is never the script's own fault.
pub fn of_collective(rank: Rank, error: &str) -> Failure {
    let failure = classify(rank, "lost its peers".into(), error);
    let kind = if failure.kind == FailureKind::Script { FailureKind::PeerFailed } else { failure.kind };
    Failure { kind, ..failure }
}

/// `ending` says how the worker ended, and `text` is its traceback or the end of its standard error.
pub fn classify(rank: Rank, ending: String, text: &str) -> Failure {
    // A progress bar redraws its line after a carriage return.
    let lines = text.lines().filter_map(|line| line.rsplit('\r').find(|part| !part.trim().is_empty()));
    let lines: Vec<_> = lines.filter(|line| !is_native_frame(line)).collect();
    let last_lines = tail(&lines[lines.len().saturating_sub(MAX_LINES)..].join("\n"), MAX_BYTES).to_owned();

    let mentions = |patterns: &[&str]| patterns.iter().any(|pattern| last_lines.contains(pattern));
    let kind = if HARDWARE.iter().any(|pattern| text.contains(pattern)) {
        FailureKind::Hardware
    } else if mentions(&DEVICE_MEMORY) {
        FailureKind::DeviceMemory
    } else if mentions(&DEVICE_MISSING) {
        FailureKind::DeviceMissing
    } else if mentions(&NETWORK) || is_link_down(&last_lines) {
        FailureKind::Network
    } else if mentions(&TIMEOUTS) {
        FailureKind::Timeout
    } else if mentions(&PEER_GONE) {
        FailureKind::PeerFailed
    } else {
        FailureKind::Script
    };
    // This error quotes the shard's earlier failures, which may match any of the patterns above. Its type does not
    // reach us: TensorFlow wraps what a data set's generator raises, and only the text keeps the name.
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

/// Adds what is known once the worker is gone. The OOM killer's only trace is a count in the cgroup.
pub fn add_exit(failure: &mut Failure, exit_code: u8, stderr: &str, has_oom_kills: bool) {
    let was_killed = exit_code == KILLED || failure.last_lines.contains("killed by signal: Killed");
    if was_killed && has_oom_kills {
        failure.kind = failure.kind.min(FailureKind::HostMemory);
    }
    if failure.kind != FailureKind::PeerFailed {
        failure.log = tail(stderr, MAX_LOG_BYTES).into();
    }
    failure.exit_code = Some(exit_code);
}

/// The failure of a worker that a signal has stopped.
pub fn stopped(rank: Rank) -> Failure {
    Failure { is_hang: true, ..classify(rank, "was stopped by a signal, and not continued".into(), "") }
}

/// The last whole characters of `text` that fit in `bytes`.
pub fn tail(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}

/// Whether `line` belongs to a C++ backtrace of PyTorch's. Those follow their message, and would push it out of sight.
fn is_native_frame(line: &str) -> bool {
    let line = line.strip_prefix("[rank").and_then(|rest| rest.split_once("]: ")).map_or(line, |(_, rest)| rest);
    line.starts_with("frame #")
        || line.starts_with("<omitting python frames>")
        || (line.starts_with("Exception raised from ") && line.ends_with("(most recent call first):"))
}

/// Gloo gives the reason in the line that names it, and NCCL in a later one.
fn is_link_down(last_lines: &str) -> bool {
    let from_nccl = last_lines.split_once("ncclRemoteError").map(|(_, rest)| rest);
    let from_gloo = last_lines.lines().filter(|line| line.contains("gloo"));
    from_gloo.chain(from_nccl).any(|words| LINK_DOWN.iter().any(|pattern| words.contains(pattern)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workers_output_is_cut_to_its_end_and_classified() {
        let text = format!("{}10%\r20%\r\nValueError: {}\n", "noise\n".repeat(100), "é".repeat(900));
        let failure = classify(Rank(0), String::new(), &text);
        assert!(failure.last_lines.len() <= MAX_BYTES && failure.last_lines.contains("noise\n20%\nValueError"));
        assert_eq!(failure.kind, FailureKind::Script);

        let kind = |text| classify(Rank(0), String::new(), text).kind;
        assert_eq!(
            kind("RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:4"),
            FailureKind::PeerFailed
        );
        assert_eq!(kind("CUDA error: uncorrectable ECC error encountered"), FailureKind::Hardware);
        assert_eq!(kind("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate"), FailureKind::DeviceMemory);
        assert_eq!(kind("RuntimeError: [gloo/pair.cc:537] Read error [::1]:4: No route to host"), FailureKind::Network);
        assert_eq!(kind("URLError: <urlopen error [Errno 113] No route to host>"), FailureKind::Script);
        assert_eq!(classify(Rank(0), String::new(), &"é".repeat(MAX_BYTES)).last_lines.len(), MAX_BYTES);
    }

    /// How a process ends when NCCL's watchdog throws `message`.
    fn abort(message: &str) -> Failure {
        let frame = |index| format!("frame #{index}: <unknown> + 0xdbbf4 (0x7f3a in /lib/libstdc++.so.6)\n");
        let frames: String = (0..12).map(frame).collect();
        let trace =
            format!("Exception raised from run at ProcessGroupNCCL.cpp:2099 (most recent call first):\n{frames}");
        let text = format!(
            "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  [PG ID 0 Rank 1] \
             Process group watchdog thread terminated with exception: {message}\n{trace}\n{trace}\n"
        );
        classify(Rank(1), String::new(), &text)
    }

    #[test]
    fn the_watchdogs_message_is_found_above_its_backtraces() {
        let remote = |why| format!("NCCL error\nncclRemoteError: A call failed.\nLast error:\n{why}");
        let cases = [
            ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)".into(), FailureKind::Timeout),
            (remote("socketProgress: Connection closed by remote peer a<1>"), FailureKind::PeerFailed),
            (remote("socketProgressOpt: Call to recv from a<1> failed : No route to host"), FailureKind::Network),
            (remote("NET/IB: Got completion from peer a<1> with status=12"), FailureKind::Network),
            (
                "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error".into(),
                FailureKind::Network,
            ),
            ("CUDA error: device-side assert triggered".into(), FailureKind::Script),
        ];
        for (message, kind) in cases {
            let failure = abort(&message);
            assert_eq!(failure.kind, kind, "{message}");
            assert!(failure.last_lines.ends_with(&message), "{}", failure.last_lines);
        }
    }

    #[test]
    fn a_device_that_does_not_open_is_no_bug_of_the_scripts() {
        for text in ["No CUDA GPUs are available", "CUDA error: CUDA-capable device(s) is/are busy or unavailable"] {
            assert_eq!(classify(Rank(0), String::new(), text).kind, FailureKind::DeviceMissing);
        }
        assert_eq!(
            classify(Rank(0), String::new(), "OSError: the server is busy or unavailable").kind,
            FailureKind::Script
        );
    }
}
