//! Keeps training state: in memory that outlives the workers, in a peer's memory, and in storage.
//!
//! A *snapshot* is the state at one step. Each rank writes one *part* of it, which is a safetensors file. A snapshot
//! that has been committed to [`Storage`] is a *checkpoint*. The [`Keeper`] moves parts about as bytes; what touches
//! tensors is in `python/flexor/checkpoint`.

mod error;
mod export;
mod keeper;
mod part;
#[cfg(test)]
mod seeds;
mod snapshot;
mod storage;
mod thread_pool;

pub use error::Error;
pub use export::{Exported, export};
pub use keeper::{
    Config, Keeper, KeeperStatus, Resumed,
    memory_limits::{memory_in_use, memory_kills},
};
pub use snapshot::{Rewind, Snapshot, Stamp};
pub use storage::{Entry, Journal, Storage, Stored};

fn crypto_provider() -> rustls::crypto::CryptoProvider {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in a fraction of aws-lc's time")]
    rustls::crypto::ring::default_provider()
}
