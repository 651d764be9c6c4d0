//! Runs the brain inside the operator: shares the cluster among the jobs that ask, and stores what they measure.

mod allocator;
mod candidate;
mod cluster_state;
mod profiles;
mod service;
#[cfg(test)]
mod tests;

pub use service::Brain;
