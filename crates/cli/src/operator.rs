//! `flexor operator`, and the check of it that `helm test` runs.

use std::{
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr, TcpStream},
    thread::sleep,
    time::Duration,
};

use anyhow::{Result, bail};
use clap::Args;
use flexor_operator::{NodePolicy, pod::AgentImage};

const CHECK_ATTEMPTS: u32 = 120;
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Arguments {
    /// The image that job pods copy the agent from
    #[arg(long)]
    agent_image: String,
    /// Its imagePullPolicy
    #[arg(long, default_value = "IfNotPresent")]
    agent_pull_policy: String,
    /// A Secret for pulling it, which must exist in each job's namespace. May be repeated
    #[arg(long)]
    agent_pull_secret: Vec<String>,
    /// The Service, in the operator's namespace, that leads to the agent port
    #[arg(long)]
    service: String,
    /// The port that agents connect to, over TLS
    #[arg(long, default_value_t = 8443)]
    agent_port: u16,
    /// The port of /healthz, /readyz and /metrics
    #[arg(long, default_value_t = 8080)]
    metrics_port: u16,
    /// Run only the jobs of this namespace
    #[arg(long)]
    namespace: Option<String>,
    /// Give each job a NetworkPolicy that admits only its own pods
    #[arg(long)]
    network_policies: bool,
    /// The largest share of the nodes that a pod avoids as bad, in percent
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u8).range(..=100))]
    bad_nodes_percent: u8,
    /// How long a bad node is avoided
    #[arg(long, default_value = "1h")]
    forgive_nodes_after: flexor_api::Span,
    /// This pod's name
    #[arg(long, env = flexor_api::env::POD_NAME)]
    pod_name: String,
    /// This pod's address
    #[arg(long, env = flexor_api::env::POD_IP)]
    pod_ip: IpAddr,
}

impl Arguments {
    pub fn into_config(self) -> flexor_operator::Config {
        let Self { pod_name, pod_ip, service, agent_port, metrics_port, namespace, network_policies, .. } = self;
        let nodes = NodePolicy { max_percent: self.bad_nodes_percent, forgive_after: self.forgive_nodes_after.into() };
        let agent = AgentImage {
            name: self.agent_image,
            pull_policy: self.agent_pull_policy,
            pull_secrets: self.agent_pull_secret,
        };
        flexor_operator::Config {
            pod_name,
            pod_ip,
            service,
            agent_port,
            metrics_port,
            agent,
            namespace,
            network_policies,
            nodes,
        }
    }
}

/// Waits until the Service at `address` routes to the leader, and the leader has listed the jobs.
pub fn check(address: SocketAddr) -> Result<()> {
    let scrape = || {
        let mut stream = TcpStream::connect_timeout(&address, CHECK_INTERVAL)?;
        let mut page = String::new();
        stream.set_read_timeout(Some(10 * CHECK_INTERVAL))?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut page).and(io::Result::Ok(page))
    };
    let mut last_error = String::new();
    for _ in 0..CHECK_ATTEMPTS {
        last_error = match scrape() {
            Ok(page) if page.lines().any(|line| line == "flexor_watching 1") => {
                println!("an operator leads, and watches ElasticJobs");
                return Ok(());
            }
            Ok(_) => {
                "no replica leads and can list ElasticJobs: see their logs, and that the CRDs are installed".into()
            }
            Err(error) => format!("the operator cannot be reached at {address}: {error}"),
        };
        sleep(CHECK_INTERVAL);
    }
    bail!(last_error)
}
