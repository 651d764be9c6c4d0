//! The operator's errors.

use std::io;

/// Why the operator stopped, or why one reconciliation failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A request to the API server failed.
    #[error("cannot {0}: {1}")]
    Api(&'static str, Box<kube::Error>),
    /// The operator's Service has no address that agents could call.
    #[error("the Service {0} has no cluster IP or no port: agents call that address, so it cannot be headless")]
    Service(String),
    /// The authority's Secret is damaged.
    #[error("the Secret flexor-authority has no `{0}`: restore it, or delete it to have a new one made")]
    Authority(&'static str),
    /// A key or certificate could not be made.
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    /// TLS could not be set up.
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    /// The election could not be held.
    #[error("cannot stand for leader: {0}")]
    Election(#[from] kube_lease_manager::LeaseManagerError),
    /// This replica has dropped out of the election.
    #[error("this replica no longer stands for leader")]
    Deposed,
    /// A port could not be served.
    #[error("cannot serve: {0}")]
    Serve(#[from] io::Error),
}

impl Error {
    /// For `map_err`. `action` completes "cannot ...".
    pub(crate) fn api(action: &'static str) -> impl FnOnce(kube::Error) -> Self {
        move |error| Self::Api(action, error.into())
    }
}
