//! Starts a replica: it serves agents and metrics at once, and reconciles for as long as it leads.

use std::{
    collections::HashSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use flexor_api::labels;
use flexor_rendezvous::server;
use futures::{StreamExt, channel::mpsc};
use k8s_openapi::{NamespaceResourceScope, api::core::v1::Service};
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{
        Controller, WatchStreamExt,
        controller::{self, Action},
        watcher,
    },
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::Semaphore,
    task::JoinSet,
    time::{interval, sleep, timeout},
};

use crate::{
    authority::Authority,
    brain::Board,
    directory::Jobs,
    job::REFRESH,
    leader::{self, Signpost},
    metrics,
    nodes::{self, BadNodes, NodePolicy},
    plans::Plans,
    pod::{AgentImage, Index},
    reconcile::{CONCURRENCY, Context, Guarded, reconcile},
    topology::Labels,
};

/// What a replica is told.
#[derive(Clone, Debug)]
pub struct Config {
    /// Its pod's name.
    pub pod_name: String,
    /// Its pod's address.
    pub pod_ip: IpAddr,
    /// The Service in its namespace that leads to `agent_port` on all replicas.
    pub service: String,
    /// Where it serves agents, over TLS.
    pub agent_port: u16,
    /// Where it serves health and metrics.
    pub metrics_port: u16,
    /// What it injects.
    pub agent: AgentImage,
    /// The one namespace whose jobs it runs. `None` is all.
    pub namespace: Option<String>,
    /// Whether each job gets a NetworkPolicy that admits only its own pods.
    pub network_policies: bool,
    /// How it treats bad nodes.
    pub nodes: NodePolicy,
}

/// Why the operator stopped, or why one reconciliation failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A request to the API server failed.
    #[error("cannot {0}: {1}")]
    Api(&'static str, Box<kube::Error>),
    /// The Service cannot lead agents here.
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
    pub(crate) fn api(action: &'static str) -> impl FnOnce(kube::Error) -> Self {
        move |error| Self::Api(action, error.into())
    }
}

/// Runs until SIGTERM or SIGINT.
pub async fn run(config: Config) -> Result<(), Error> {
    _ = flexor_rendezvous::crypto_provider().install_default();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let client = Client::try_default().await.map_err(Error::api("find the cluster"))?;
    let service_address = service_address(&client, &config.service).await?;
    let authority = Authority::load_or_create(&Api::default_namespaced(client.clone())).await?;

    let (tls, own_address) = (authority.server_config()?, SocketAddr::new(config.pod_ip, config.agent_port));
    let leases = leader::client().await?;
    let jobs = Arc::new(Jobs::new(authority, Signpost::new(leases.clone()), own_address));
    let anywhere: IpAddr =
        if config.pod_ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let agents = server::serve(TcpListener::bind((anywhere, config.agent_port)).await?, Some(tls), jobs.clone());
    let metrics = axum::serve(TcpListener::bind((anywhere, config.metrics_port)).await?, metrics::routes(jobs.clone()));

    let (is_elected, election) = leader::candidate(leases.clone(), &config.pod_name, own_address).await?.watch().await;
    let identity = leader::identity(&config.pod_name, own_address);
    let terms = async {
        loop {
            jobs.mandate.granted().await;
            tracing::info!("this replica leads");
            tokio::select! {
                biased;
                () = jobs.mandate.lapsed() => {}
                () = lead(client.clone(), jobs.clone(), &config, service_address) => {}
            }
            // Another may lead by now. Dropping the coordinators hangs up on their agents, who will find it.
            tracing::warn!("this replica no longer leads: it could not renew its Lease in time");
            jobs.by_uid().clear();
            metrics::set_watching(false);
        }
    };
    let result = tokio::select! {
        result = agents => result.map_err(Error::Serve),
        result = metrics => result.map_err(Error::Serve),
        () = jobs.mandate.confirm(leases, identity, is_elected.clone()) => Err(Error::Deposed),
        () = terms => Err(Error::Deposed),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };

    // The coordinators go before the Lease does, which the election gives up once nobody listens to it.
    jobs.by_uid().clear();
    drop(is_elected);
    _ = timeout(Duration::from_secs(3), election).await;
    result
}

async fn lead(client: Client, jobs: Arc<Jobs>, config: &Config, address: SocketAddr) {
    let (wake, woken) = mpsc::unbounded();
    let controller = Controller::<Guarded>::new(config.watched(&client), watcher::Config::default())
        .with_config(controller::Config::default().concurrency(CONCURRENCY))
        .reconcile_on(woken);
    let existing = controller.store();
    let context = Arc::new(Context {
        pods: Index::default(),
        nodes: BadNodes::new(client.clone(), config.nodes),
        labels: Labels::new(client.clone()),
        board: Board::default(),
        plans: Plans::new(client.clone()),
        creations: Semaphore::new(CONCURRENCY.into()),
        isolates: config.network_policies,
        agent: config.agent.clone(),
        instance: config.pod_name.clone(),
        jobs: jobs.clone(),
        client,
        address,
        wake,
    });

    let complain = |error| tracing::warn!("cannot watch: {error}. Are the CRD and the operator's roles installed?");
    let ours = watcher::Config::default().labels(&format!("{}={}", labels::MANAGED_BY, labels::MANAGER));
    let watching = watcher(config.watched(&context.client), ours).default_backoff().for_each(async |event| {
        for job in event.map(|event| context.pods.apply(event)).map_err(complain).unwrap_or_default() {
            _ = context.wake.unbounded_send(job);
        }
    });
    let read_nodes = async || _ = context.nodes.refresh(&context.pods).await.map_err(|error| tracing::warn!("{error}"));
    let reconciling = async {
        context.pods.listed().await;
        read_nodes().await;
        let results = controller.run(reconcile, |_, _, _| Action::requeue(REFRESH), context.clone());
        let each = async |result| {
            if let Err(controller::Error::QueueError(error)) = result {
                complain(error);
            }
        };
        let listed = async { metrics::set_watching(existing.wait_until_ready().await.is_ok()) };
        tokio::join!(results.for_each(each), listed);
    };
    let reading_nodes = async {
        loop {
            sleep(nodes::READ_INTERVAL).await;
            read_nodes().await;
        }
    };

    // A deleted job is not reconciled, so its coordinator is dropped here.
    let forgetting = async {
        let mut ticks = interval(REFRESH);
        loop {
            ticks.tick().await;
            let mut jobs = jobs.by_uid();
            let uids: HashSet<_> = existing.state().iter().filter_map(|job| job.uid()).collect();
            jobs.retain(|uid, _| uids.contains(uid));
            context.pods.retain(&uids);
            context.board.retain(&uids);
        }
    };
    let following_plans =
        context.plans.follow(config.watched(&context.client), |job| _ = context.wake.unbounded_send(job));
    let failing_orphans = async {
        loop {
            let result = context.plans.fail_orphans(|job| existing.get(job).is_some()).await;
            result.unwrap_or_else(|error| tracing::warn!("{error}"));
            sleep(REFRESH).await;
        }
    };
    // A task of its own, so that no reconciliation waits for a decision among a thousand jobs.
    let (mut brain, shared, sees_the_cluster) = (JoinSet::new(), context.clone(), config.namespace.is_none());
    brain.spawn(async move {
        shared.board.serve(shared.client.clone(), sees_the_cluster, |job| _ = shared.wake.unbounded_send(job)).await
    });
    tokio::select! {
        () = following_plans => {}
        () = failing_orphans => {}
        _ = brain.join_next() => {}
        () = reconciling => {}
        () = watching => {}
        () = reading_nodes => {}
        () = forgetting => {}
    }
}

impl Config {
    fn watched<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self, client: &Client) -> Api<K> {
        self.namespace.as_ref().map_or_else(|| Api::all(client.clone()), |name| Api::namespaced(client.clone(), name))
    }
}

async fn service_address(client: &Client, name: &str) -> Result<SocketAddr, Error> {
    let service = Api::<Service>::default_namespaced(client.clone()).get(name).await;
    let spec = service.map_err(Error::api("read the operator's Service"))?.spec.unwrap_or_default();
    let port = spec.ports.iter().flatten().next().and_then(|port| u16::try_from(port.port).ok());
    let ip = spec.cluster_ip.and_then(|ip| ip.parse::<IpAddr>().ok());
    ip.zip(port).map(SocketAddr::from).ok_or_else(|| Error::Service(name.into()))
}
