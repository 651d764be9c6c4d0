//! Progress bars, on standard error and only if that is a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar labelled `work` that counts up to `bytes`. It is cleared when it is dropped.
pub fn of_bytes(work: String, bytes: u64) -> ProgressBar {
    start("{msg} {wide_bar} {bytes}/{total_bytes} {eta}", bytes).with_message(work)
}

/// A bar that counts a job's steps.
pub fn of_steps() -> ProgressBar {
    start("{spinner} {bar:30} {wide_msg}", 1)
}

fn start(template: &str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}
