//! Serves the job's coordinator, and writes the address and the token that its agents need.

use std::{fs, io, net::Ipv4Addr, sync::Arc};

use flexor_api::ElasticJob;
use flexor_operator::job::LiveJob;
use flexor_rendezvous::server::{self, CoordinatorLocation};
use tempfile::TempDir;
use tokio::net::TcpListener;

/// Serves the job's coordinator on loopback, and returns the folder that tells its agents how to reach it.
pub async fn serve(live: &LiveJob, job: &ElasticJob) -> io::Result<TempDir> {
    let token = random_hex()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let folder = TempDir::with_prefix("flexor-")?;
    fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    fs::write(folder.path().join("address"), listener.local_addr()?.to_string())?;
    fs::write(folder.path().join("token"), &token)?;
    let directory =
        (job.metadata.uid.clone().unwrap_or_default(), CoordinatorLocation::Here { host: live.host().clone(), token });
    tokio::spawn(server::serve(listener, None, Arc::new(directory)));
    Ok(folder)
}

/// 64 random hexadecimal digits.
pub fn random_hex() -> io::Result<String> {
    let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
    Ok(hex::encode(random.map_err(|_| io::Error::other("no source of random numbers"))?.expose()))
}
