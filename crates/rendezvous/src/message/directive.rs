//! What the coordinator sends to an agent.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::milliseconds;
use crate::{Addresses, Assignment, ColdImport, Donor, RoundLayout, Settings, Task};

/// The whole of what the coordinator wants from one agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Directive {
    /// What to do.
    pub order: Order,
    /// After this much silence, each side treats the other as gone.
    #[serde(rename = "heartbeat_timeout_ms", with = "milliseconds")]
    pub heartbeat_timeout: Duration,
    /// The time between SIGTERM and SIGKILL after a fault.
    #[serde(rename = "fault_grace_ms", with = "milliseconds")]
    pub fault_grace: Duration,
    /// Whether the next round will do without this pod, which must first hand its snapshots to one that stays.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retires: bool,
    /// For a pod that retires and is replaced: the `successor` that each pod that stays has reported. It may be empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub successors: Option<Arc<[SocketAddr]>>,
    /// Whether all pods are to go, so that the latest snapshot must reach storage once the workers have stopped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub halted: bool,
    /// For the first pods of a round: the keepers of live pods that are not in it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<SocketAddr>,
    /// What any pod has reported as its `cold_import`.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub cold_imports: Arc<[ColdImport]>,
    /// A user's request to store the latest snapshot now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub persist: Option<String>,
    /// For a pod with no seat: whether its parked or joining workers stay. Otherwise they are stopped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_workers: bool,
    /// For an idle pod: the provisional seat with which to start its workers as joiners.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prepare: Option<Assignment>,
    /// Comes with `prepare`, and with [`Order::Round`] until the agent has reported work in that round.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub round_layout: Option<Arc<RoundLayout>>,
    /// Comes with [`Order::Task`], until the agent has reported that task.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub addresses: Option<Arc<Addresses>>,
}

/// What an agent is to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Train nothing, and warm up.
    Wait {
        /// The modules that the running workers are known to import.
        imports: Arc<[String]>,
        /// Whether the job trains without this pod, so that the wait is no sign of trouble.
        spare: bool,
        /// Present for as long as the others train, if they take snapshots.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        donor: Option<Donor>,
    },
    /// Take part in a round.
    Round {
        /// The pod's seat.
        assignment: Assignment,
        /// The round's stage.
        stage: Stage,
    },
    /// Run the health check in place of the script, with the pods that have the same store.
    HealthCheck {
        /// The pod's seat among those. Its round number is unused.
        assignment: Assignment,
        /// Whether to give up, because the other pod has.
        abandon: bool,
    },
    /// Run one task of a parameter-server job. Only the agents of such a job are told this.
    Task {
        /// The task.
        task: Task,
        /// [`Stage::Run`] or [`Stage::Stop`].
        stage: Stage,
    },
    /// Hand the snapshots over and exit: another pod is to take this one's place, for this reason.
    Leave(String),
    /// Exit: training has succeeded.
    Succeed,
    /// Exit: the job has failed, or refuses this agent, for this reason.
    Fail(String),
}

/// What the workers of a round are to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// Train.
    Run,
    /// A resize waits for a save. After the next one, pause for a moment.
    AwaitSave,
    /// The round is about to stop. Finish a save that has begun, and delay one that would need the other pods.
    Hold {
        /// Whether it cannot wait for the step after a save, which is the only proof that the save is whole.
        urgent: bool,
    },
    /// Have the workers leave their process group and wait for the next round, or stop them if they cannot.
    Park,
    /// Stop the workers.
    Stop {
        /// Whether they get the pod's whole grace period, or only the short one for faults.
        planned: bool,
    },
}

impl Directive {
    /// Tells an agent to exit, for this reason.
    pub fn refusal(why: String) -> Self {
        Self::new(Order::Fail(why), &Settings::default())
    }

    pub(crate) fn new(order: Order, &Settings { heartbeat_timeout, fault_grace, .. }: &Settings) -> Self {
        Self {
            order,
            heartbeat_timeout,
            fault_grace,
            retires: false,
            successors: None,
            halted: false,
            peers: Vec::new(),
            cold_imports: Arc::default(),
            persist: None,
            keeps_workers: false,
            prepare: None,
            round_layout: None,
            addresses: None,
        }
    }
}
