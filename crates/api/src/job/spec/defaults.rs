//! The values that apply when neither the spec nor the launcher's flags give one.

use std::time::Duration;

/// The default of `maxRestarts`.
pub const MAX_RESTARTS: u32 = 3;
/// The default of `maxRepeats`.
pub const MAX_REPEATS: u32 = 2;
/// The default of `heartbeatTimeout`.
pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
/// The default of `startWait`.
pub const START_WAIT: Duration = Duration::from_secs(15);
/// The default of `resizeDeadline`.
pub const RESIZE_DEADLINE: Duration = Duration::from_secs(300);
/// The default of `hangTimeout`.
pub const HANG_TIMEOUT: Duration = Duration::from_secs(1800);
/// The default of `checkpoint.persistEvery`.
pub const PERSIST_EVERY: Duration = Duration::from_secs(300);
/// The default of `faultGrace`.
pub const FAULT_GRACE: Duration = Duration::from_millis(500);
