//! The protocol: one line of JSON each way, over TCP. A client sends a [`Hello`], and then [`Request`]s.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Error,
    position::{Position, QueueConfig, Shard},
};

pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    pub key: String,
    /// Absent for a client that outlives rounds, as the workers of a parameter-server job do.
    pub seat: Option<Seat>,
}

/// A worker of an all-reduce job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub round: u64,
    pub rank: u32,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    /// Chooses the queue for this connection's later requests.
    Open {
        name: String,
        #[serde(rename = "plan")]
        config: QueueConfig,
        #[serde(rename = "part")]
        role: ClientRole,
    },
    /// Finishes some shards, and asks for one. With `wait`, the reply comes once there is one or the end has come.
    /// The shards in `used` have been read to their end, and only await the optimizer's step.
    Take {
        finished: Vec<Shard>,
        used: Vec<Shard>,
        wait: bool,
    },
    Finish {
        finished: Vec<Shard>,
    },
    PutBack {
        shard: Shard,
        failure: Option<String>,
    },
    /// Puts back all shards that the client holds.
    Close,
    Grow {
        size: u64,
        is_final: bool,
    },
    Position,
    /// Goes back to `position`. `load` counts this client's restores, to tell a new one from another rank's copy of the
    /// last.
    Restore {
        position: Value,
        load: u32,
    },
    /// From an agent: the worker in the client's seat has failed.
    Blame {
        why: String,
    },
}

/// What a client does in its job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientRole {
    /// It trains on what it takes.
    #[default]
    Trainer,
    /// A worker of a parameter-server job. It gets no shard until the chief has set the variables and opened the queue.
    Follower,
    /// It hands its shards to others, so its own failure does not count against them.
    Dispatcher,
}

#[derive(Debug, Serialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
pub enum Reply {
    Done,
    Shard(Shard),
    NoneNow,
    End,
    Position { position: Position, is_over: bool },
    Refused { message: String, is_poisoned: bool },
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        Self::Refused { is_poisoned: matches!(error, Error::Poisoned(_)), message: error.to_string() }
    }
}
