//! Which agents are let into the job.

use std::time::Instant;

use super::{agent::Agent, job_state::JobState};
use crate::{Identity, MAX_PODS, MAX_PROCESSES, Refusal, admission::check_capacity};

pub fn check(job: &JobState, identity: &Identity, now: Instant) -> Result<(), Refusal> {
    if !job.knows(identity) {
        check_for_room(job, identity)?;
    }
    check_limits(identity).and_then(|()| check_fixed_seat(job, identity, now)).map_err(Refusal::Never)
}

fn check_for_room(job: &JobState, identity: &Identity) -> Result<(), Refusal> {
    let pods = match &job.roster {
        // The job has ended, so this agent belongs to the next one at the same address.
        None if job.has_failed() || job.account.ledger.finished_launches > 0 => return Err(Refusal::NotNow),
        // The roster of a job that has ended is empty, while its pods may still be storing.
        Some(roster) if !roster.pods.contains_key(&identity.pod) => roster.pods.len().max(job.takeover.pod_count()),
        _ => MAX_PODS as usize,
    };
    check_capacity(job.agents.len(), pods)
}

fn check_limits(identity: &Identity) -> Result<(), String> {
    if !(1..=MAX_PROCESSES).contains(&identity.processes) {
        return Err(format!("a pod runs 1 to {MAX_PROCESSES} workers, not {}", identity.processes));
    }
    if identity.pod.as_str().len() > 300 {
        return Err("a pod's name has at most 300 bytes".into());
    }
    if identity.hardware.as_ref().is_some_and(|hardware| hardware.device_type.len() > 63) {
        return Err("a device type has at most 63 bytes".into());
    }
    Ok(())
}

fn check_fixed_seat(job: &JobState, identity: &Identity, now: Instant) -> Result<(), String> {
    let Some(seat) = identity.flags.fixed_seat else { return Ok(()) };
    let holds_it = |agent: &&Agent| {
        let other = &agent.identity;
        other.flags.fixed_seat == Some(seat) && other.pod != identity.pod && other.launch == identity.launch
    };
    match job.agents.values().filter(holds_it).find(|agent| job.is_responsive(agent, now)) {
        Some(holder) if !holder.report.leaving => {
            Err(format!("--node-rank {seat} is taken by {}: give each node its own", holder.identity.pod))
        }
        _ => Ok(()),
    }
}
