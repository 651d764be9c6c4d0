//! Reads a trace of nodes that fail and return.

use std::path::Path;

use flexor_api::text;
use serde::Deserialize;

use super::Error;

const DAY_S: f64 = 86_400.0;

/// Nodes that fail and return, in the order of time.
#[derive(Clone, Debug, Default)]
pub struct Faults(pub(super) Vec<NodeChange>);

#[derive(Clone, Copy, Debug)]
pub struct NodeChange {
    pub time: f64,
    /// Nodes are numbered in the order of their first faults.
    pub node: usize,
    pub is_fault: bool,
}

#[derive(Deserialize)]
struct Event {
    node_id: String,
    event_time: f64,
    event_type: Kind,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Kind {
    FaultStart,
    FaultEnd,
}

impl Faults {
    /// Reads a trace in InfiniteHBD's format. The workload begins on its day `from`.
    pub fn read(path: &Path, from: f64) -> Result<Self, Error> {
        let text = text::read(path).map_err(|error| Error::in_file(path, error))?;
        let advice = "write a JSON list of objects with node_id, event_time in days, and event_type";
        let mut events: Vec<Event> =
            serde_json::from_str(&text).map_err(|error| Error::in_file(path, format!("{error}: {advice}")))?;
        events.sort_by(|one, other| one.event_time.total_cmp(&other.event_time));

        let mut nodes = std::collections::HashMap::new();
        let change = |Event { node_id, event_time, event_type }| {
            let next = nodes.len();
            let node = *nodes.entry(node_id).or_insert(next);
            NodeChange { time: (event_time - from) * DAY_S, node, is_fault: event_type == Kind::FaultStart }
        };
        Ok(Self(events.into_iter().map(change).collect()))
    }
}
