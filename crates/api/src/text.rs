//! Reads the text files that users write, as kubectl does: in UTF-8, or in UTF-16 with a byte order mark.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// The largest file that is read. The API server takes no larger request.
pub const MAX_BYTES: u64 = 3 << 20;

/// Why a file cannot be read as text.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It could not be read.
    #[error("cannot read it: {0}")]
    Read(#[from] io::Error),
    /// It is larger than [`MAX_BYTES`].
    #[error("it is over 3 MiB, the most that Flexor reads and that Kubernetes accepts: split it, or move data out")]
    TooLarge,
    /// It is not text.
    #[error("it is not UTF-8 or UTF-16 text: save it as UTF-8")]
    Encoding,
}

/// The text of the file at `path`, or of standard input for `-`.
pub fn read(path: &Path) -> Result<String, Error> {
    let input: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    if input.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    // A byte order mark overrides UTF-8, and is removed.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed { Err(Error::Encoding) } else { Ok(text.into_owned()) }
}
