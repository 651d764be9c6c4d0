//! Starts a replica: it serves agents and metrics at once, and reconciles for as long as it leads.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use flexor_rendezvous::server;
use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::timeout,
};

use crate::{
    authority::Authority,
    config::Config,
    controller, endpoints,
    error::Error,
    leader::{self, LeaderLocator},
    metrics,
    registry::JobRegistry,
};

/// Runs until SIGTERM or SIGINT.
pub async fn run(config: Config) -> Result<(), Error> {
    _ = flexor_rendezvous::crypto_provider().install_default();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let client = Client::try_default().await.map_err(Error::api("find the cluster"))?;
    let service_address = service_address(&client, &config.service).await?;
    let authority = Authority::load_or_create(&Api::default_namespaced(client.clone())).await?;

    let tls = authority.server_config()?;
    let own_address = SocketAddr::new(config.pod_ip, config.agent_port);
    let leases = leader::client().await?;
    let jobs = Arc::new(JobRegistry::new(authority, LeaderLocator::new(leases.clone()), own_address));
    let anywhere: IpAddr =
        if config.pod_ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let agents = server::serve(TcpListener::bind((anywhere, config.agent_port)).await?, Some(tls), jobs.clone());
    let metrics =
        axum::serve(TcpListener::bind((anywhere, config.metrics_port)).await?, endpoints::routes(jobs.clone()));

    let (is_elected, election) = leader::candidate(leases.clone(), &config.pod_name, own_address).await?.watch().await;
    let identity = leader::identity(&config.pod_name, own_address);
    let terms = async {
        loop {
            jobs.leadership.acquired().await;
            tracing::info!("this replica leads");
            tokio::select! {
                biased;
                () = jobs.leadership.lost() => {}
                () = controller::run(client.clone(), jobs.clone(), &config, service_address) => {}
            }
            // Another replica may lead by now. Dropping the coordinators disconnects their agents, which then find it.
            tracing::warn!("this replica no longer leads: it could not renew its Lease in time");
            jobs.by_uid().clear();
            metrics::set_watching(false);
        }
    };
    let result = tokio::select! {
        result = agents => result.map_err(Error::Serve),
        result = metrics => result.map_err(Error::Serve),
        () = jobs.leadership.confirm(leases, identity, is_elected.clone()) => Err(Error::Deposed),
        () = terms => Err(Error::Deposed),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };

    // Stop the coordinators before the Lease is released. The election releases it when `is_elected` is dropped.
    jobs.by_uid().clear();
    drop(is_elected);
    _ = timeout(Duration::from_secs(3), election).await;
    result
}

async fn service_address(client: &Client, name: &str) -> Result<SocketAddr, Error> {
    let service = Api::<Service>::default_namespaced(client.clone()).get(name).await;
    let spec = service.map_err(Error::api("read the operator's Service"))?.spec.unwrap_or_default();
    let port = spec.ports.iter().flatten().next().and_then(|port| u16::try_from(port.port).ok());
    let ip = spec.cluster_ip.and_then(|ip| ip.parse::<IpAddr>().ok());
    ip.zip(port).map(SocketAddr::from).ok_or_else(|| Error::Service(name.into()))
}
