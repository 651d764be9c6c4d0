//! The settings of one replica of the operator.

use std::net::IpAddr;

use crate::{bad_nodes::NodePolicy, pod::AgentImage};

/// The settings of one replica.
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
    /// The image that the agent is copied from into each pod.
    pub agent: AgentImage,
    /// The one namespace whose jobs it runs. `None` is all.
    pub namespace: Option<String>,
    /// Whether each job gets a NetworkPolicy that admits only its own pods.
    pub network_policies: bool,
    /// How it treats bad nodes.
    pub nodes: NodePolicy,
}
