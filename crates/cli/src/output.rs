//! Writes to standard output.

use std::io::{self, Write};

/// Prints `text`. If the reader has closed the pipe, as `head` does, the process exits with code 0.
pub fn show(text: &str) {
    let mut stdout = io::stdout().lock();
    if let Err(error) = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        let is_closed = error.kind() == io::ErrorKind::BrokenPipe;
        if !is_closed {
            tracing::error!("cannot write the output: {error}");
        }
        std::process::exit(i32::from(!is_closed));
    }
}
