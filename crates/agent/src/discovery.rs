//! Finds the coordinator: in a pod from the files that the operator mounts, and off Kubernetes by hosting it if it can.

use std::{
    env, fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_api::env::{CREDENTIALS_DIR, JOB_UID, POD_IP};
use flexor_rendezvous::{
    Activity, Coordinator, Host, Settings,
    client::Endpoint,
    server::{self, CoordinatorLocation},
};
use tokio::{net::TcpListener, time::sleep};

use crate::{
    config::PeerRendezvous,
    error::{Context, Error},
    network,
};

/// Off Kubernetes a job has no secret.
const NO_TOKEN: &str = "none";

/// How to find the coordinator, before each attempt to connect.
#[derive(Debug)]
pub enum Discovery {
    /// The files are read each time, because the kubelet updates them when the operator's address changes.
    Files { folder: PathBuf, job: String },
    /// Whoever can listen on `bind` hosts the coordinator. If it dies, another agent on that machine takes over.
    Peers { address: SocketAddr, bind: Option<SocketAddr>, job: String, settings: Box<Settings>, host: Option<Host> },
}

impl Discovery {
    /// For a pod. It also returns the pod's own address.
    pub fn for_pod() -> Result<(Self, IpAddr), Error> {
        let variable = |name| env::var(name).map_err(io::Error::other).context(format!("read {name}"));
        let address = variable(POD_IP)?.parse().map_err(io::Error::other).context("read the pod's address")?;
        Ok((Self::Files { folder: variable(CREDENTIALS_DIR)?.into(), job: variable(JOB_UID)? }, address))
    }

    /// For an agent off Kubernetes. It also returns the agent's own address.
    pub async fn for_peers(peers: &PeerRendezvous, job: &str) -> Result<(Self, IpAddr), Error> {
        let host = resolve_with_retries(&peers.host, peers.join_timeout).await?;
        let own_address = match &peers.local_address {
            Some(name) => network::resolve(name).await.context(format!("resolve --local-addr {name}"))?,
            None => network::own_address(&peers.host).await?,
        };
        let interface = if network::is_loopback_name(&peers.host) { host } else { network::wildcard(host) };
        let discovery = Self::Peers {
            address: SocketAddr::new(host, peers.port),
            bind: (peers.may_host && network::is_local(host)).then_some(SocketAddr::new(interface, peers.port)),
            job: job.into(),
            settings: peers.settings.clone().into(),
            host: None,
        };
        Ok((discovery, own_address))
    }

    /// Where to connect now. Off Kubernetes this starts a coordinator on the calling runtime, if the port is free.
    pub async fn find(&mut self) -> io::Result<Endpoint> {
        match self {
            Self::Files { folder, job } => read_endpoint(folder, job),
            Self::Peers { address, bind, job, settings, host } => {
                if host.is_none()
                    && let Some(bind) = *bind
                    && let Ok(listener) = TcpListener::bind(bind).await
                {
                    address.set_port(listener.local_addr()?.port());
                    *host = Some(host_coordinator(listener, job, Settings::clone(settings)));
                }
                Ok(Endpoint { address: *address, job: job.clone(), token: NO_TOKEN.into(), authority: None })
            }
        }
    }

    /// If this agent hosts the coordinator of a job that has ended, waits until the other agents have disconnected.
    pub async fn finish_hosting(&self) {
        if let Self::Peers { host: Some(host), .. } = self {
            let mut changes = host.subscribe();
            let has_ended = || matches!(host.update(|it| it.view().activity), Activity::Trained | Activity::Failed(..));
            while has_ended() && host.connections() > 0 && changes.changed().await.is_ok() {}
        }
    }
}

/// The secret that all pods of this job share.
pub fn job_token() -> Result<String, Error> {
    let folder = env::var_os(CREDENTIALS_DIR).unwrap_or_default();
    fs::read_to_string(Path::new(&folder).join("token")).context("read the job's token")
}

fn read_endpoint(folder: &Path, job: &str) -> io::Result<Endpoint> {
    let read = |name| fs::read_to_string(folder.join(name));
    let address: SocketAddr = read("address")?.trim().parse().map_err(io::Error::other)?;
    // Only `flexor local` has no certificate. Over any network, a missing one must not mean plain text.
    let authority = if address.ip() == Ipv4Addr::LOCALHOST { read("ca.crt").ok() } else { Some(read("ca.crt")?) };
    Ok(Endpoint { address, job: job.into(), token: read("token")?.trim().into(), authority })
}

/// A scheduler may start this node before the first one has its name.
async fn resolve_with_retries(host: &str, timeout: Duration) -> Result<IpAddr, Error> {
    let deadline = Instant::now() + timeout;
    let mut resolved = network::resolve(host).await;
    if let Err(error) = &resolved {
        tracing::warn!("cannot resolve {host}: {error}. Retrying; if there is no DNS, use an address");
    }
    while resolved.is_err() && Instant::now() < deadline {
        sleep(Duration::from_secs(1)).await;
        resolved = network::resolve(host).await;
    }
    resolved.context(format!("resolve {host}"))
}

fn host_coordinator(listener: TcpListener, job: &str, settings: Settings) -> Host {
    let host = Host::spawn(Coordinator::open(settings, Instant::now()));
    let directory = (job.to_owned(), CoordinatorLocation::Here { host: host.clone(), token: NO_TOKEN.into() });
    tokio::spawn(server::serve(listener, None, Arc::new(directory)));
    tokio::spawn(log_notices(host.clone()));
    host
}

async fn log_notices(host: Host) {
    let mut changes = host.subscribe();
    while changes.changed().await.is_ok() {
        for notice in host.observe().2 {
            tracing::info!("{notice}");
        }
    }
}
