//! Builds the [`RoundLayout`] that all pods of a new round are sent.

use std::collections::BTreeSet;

use flexor_api::strategy::Shape;

use super::{
    job_state::JobState,
    membership::{Bounds, Candidate},
};
use crate::{MAX_HOSTS, MAX_HOSTS_WITHOUT_STRATEGY, RoundLayout, SourcedStrategy};

/// Each of the `members` must have made an offer.
pub fn describe(job: &JobState, strategy: Option<&SourcedStrategy>, members: &[Candidate]) -> RoundLayout {
    let bounds = Bounds::of(job, strategy);
    let shapes = bounds.shapes(members);
    let agent = |member: &Candidate| &job.agents[&member.pod];
    let hardware = |member| agent(member).identity.hardware.as_ref();
    let device_type = |(pool, shape): (usize, &Shape)| {
        let given = members.iter().filter(|member| member.pool == pool).find_map(hardware);
        given.map_or(&shape.pool, |hardware| &hardware.device_type).clone()
    };
    let vendors = BTreeSet::from_iter(members.iter().filter_map(hardware).map(|hardware| &hardware.vendor));
    let host = |member| Some((agent(member).report.offer?.beacon.ip(), member.processes, member.pool));
    let max_hosts = if strategy.is_some() || shapes.len() > 1 { MAX_HOSTS } else { MAX_HOSTS_WITHOUT_STRATEGY };
    RoundLayout {
        device_types: shapes.iter().enumerate().map(device_type).collect(),
        is_cross_vendor: vendors.len() > 1,
        excludes_stragglers: members.iter().any(|member| agent(member).excludes_stragglers(&job.settings)),
        hosts: if members.len() <= max_hosts { members.iter().filter_map(host).collect() } else { Vec::new() },
        sizes: bounds.sizes(members),
        shapes,
        strategy: strategy.cloned(),
    }
}
