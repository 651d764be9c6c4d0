//! Standard output.

use std::io::{self, Write};

/// A reader that has had enough, such as `head`, is no error.
pub fn show(text: &str) {
    let mut stdout = io::stdout().lock();
    if let Err(error) = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        let is_enough = error.kind() == io::ErrorKind::BrokenPipe;
        if !is_enough {
            tracing::error!("cannot write the output: {error}");
        }
        std::process::exit(i32::from(!is_enough));
    }
}
