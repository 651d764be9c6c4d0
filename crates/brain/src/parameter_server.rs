//! The rules that size parameter-server jobs.
//!
//! Their throughput grows with the workers until the servers are busy, so they need no model of step times.

use std::fmt;

use crate::resources::Resources;

/// Workers are added to bring the busiest server to this CPU load.
const TARGET_LOAD: f64 = 0.8;
/// They are added only while its load is below this.
const GROW_BELOW: f64 = 0.7;
/// Above this load a server is enlarged.
const HOT: f64 = 0.9;
/// Below this load the job is not training yet.
const IDLE: f64 = 0.01;
/// To count as useful, new workers must add this share of the server load that as many old ones caused.
const MIN_GAIN: f64 = 0.25;
/// A job starts with its limits divided by this. The rest is for growth.
const INITIAL_DIVISOR: u64 = 2;
/// The CPU per pod that the initial counts assume.
const ASSUMED_MILLICORES: u64 = 2000;
/// At first, one in this many pods is a server.
const PODS_PER_SERVER: u32 = 4;
/// A pod's initial request if the job has no limit, and the most that it can be.
const MILLICORES: (u64, u64) = (1000, 4000);
const MEMORY_BYTES: (u64, u64) = (2 << 30, 8 << 30);

/// The measured load of a running job, and its room for growth.
#[derive(Clone, Copy, Debug)]
pub struct Load<'a> {
    /// Each of its servers.
    pub servers: &'a [Server],
    /// How many workers it has.
    pub workers: u32,
    /// How many it may have.
    pub max_workers: u32,
    /// The CPU that its limits leave for enlarging a server.
    pub spare_millicores: u64,
    /// The workers that it had before it last grew, and the millicores that all servers used then.
    pub before: Option<(u32, u64)>,
}

/// One server's CPU, in millicores.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Server {
    pub used: u64,
    pub allotted: u64,
}

/// What to do, or why to do nothing. Each `busy` is that of the busiest server, in percent.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant's sentence is in `Display`")]
pub enum Recommendation {
    Grow { workers: u32, busy: u32 },
    Enlarge { server: usize, millicores: u64, busy: u32 },
    ServersAreBusy { busy: u32 },
    NoRoom { busy: u32 },
    NoGain,
    Idle,
}

/// The servers and the workers to start with, within `limits`, if the job has `others` pods in other roles.
pub fn initial_counts(limits: Resources, others: u32) -> (u32, u32) {
    let pods = if limits.millicores == u64::MAX { 0 } else { limits.millicores / INITIAL_DIVISOR / ASSUMED_MILLICORES };
    let pods = u32::try_from(pods).unwrap_or(u32::MAX);
    let servers = (pods / PODS_PER_SERVER).max(1);
    (servers, pods.saturating_sub(servers.saturating_add(others)).max(2))
}

/// The initial requests of each of a job's `pods`, for the resources that its template leaves out.
pub fn initial_requests(limits: Resources, pods: u32) -> Resources {
    let share = |limit: u64, (default, maximum): (u64, u64), granularity: u64| match limit {
        u64::MAX => default,
        _ => ((limit / INITIAL_DIVISOR / u64::from(pods.max(1))).min(maximum) / granularity).max(1) * granularity,
    };
    Resources {
        millicores: share(limits.millicores, MILLICORES, 10),
        memory_bytes: share(limits.memory_bytes, MEMORY_BYTES, 1 << 20),
        ..Resources::default()
    }
}

/// A hot server is doubled, as far as there is room. Workers are added while all servers have time to spare.
pub fn recommend(Load { servers, workers, max_workers, spare_millicores, before }: Load<'_>) -> Recommendation {
    let loads = servers.iter().map(|server| server.used as f64 / server.allotted.max(1) as f64).enumerate();
    let Some((server, load)) = loads.max_by(|one, other| one.1.total_cmp(&other.1)).filter(|it| it.1 >= IDLE) else {
        return Recommendation::Idle;
    };
    let busy = (100.0 * load).round() as u32;
    let allotted = servers[server].allotted;
    let used: u64 = servers.iter().map(|server| server.used).sum();
    let had_no_effect = before.is_some_and(|(fewer, less)| {
        let growth = f64::from(workers) / f64::from(fewer) - 1.0;
        growth > 0.0 && (used as f64) < less as f64 * (1.0 + MIN_GAIN * growth)
    });
    let more = (f64::from(workers) * (TARGET_LOAD / load).min(2.0)) as u32;
    match load {
        HOT.. if spare_millicores >= allotted.div_ceil(4) => {
            Recommendation::Enlarge { server, millicores: allotted + allotted.min(spare_millicores), busy }
        }
        _ if load >= GROW_BELOW || more <= workers => Recommendation::ServersAreBusy { busy },
        _ if had_no_effect => Recommendation::NoGain,
        _ if max_workers <= workers => Recommendation::NoRoom { busy },
        _ => Recommendation::Grow { workers: more.min(max_workers), busy },
    }
}

impl fmt::Display for Recommendation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Grow { workers, busy } => write!(f, "grows to {workers}, since the servers are at most {busy}% busy"),
            Self::Enlarge { millicores, busy, .. } => {
                write!(f, "has a server that is {busy}% busy, and whose replacement gets {millicores}m of cpu")
            }
            Self::ServersAreBusy { busy } => write!(f, "stays, since a server is {busy}% busy"),
            Self::NoRoom { busy } => write!(f, "has the most that it may have, with the servers at most {busy}% busy"),
            Self::NoGain => f.write_str("stays, since its last new workers gave the servers no more to do"),
            Self::Idle => f.write_str("stays, since the servers are idle"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Recommendation::*, *};

    const UNLIMITED: Resources =
        Resources { accelerators: u64::MAX, millicores: u64::MAX, memory_bytes: u64::MAX, pods: u64::MAX };

    /// Follows the recommendations for a job whose first `useful` workers each load its one server with 100m.
    fn settle(useful: u32, max_workers: u32, mut spare_millicores: u64) -> (u32, u64, Recommendation) {
        let mut workers = 2;
        let mut allotted = 1000;
        let mut before = None;
        loop {
            let used = allotted.min(100 * u64::from(useful.min(workers)));
            let servers = &[Server { used: 0, allotted }, Server { used, allotted }];
            match recommend(Load { servers, workers, max_workers, spare_millicores, before }) {
                Grow { workers: more, .. } => {
                    before = Some((workers, used));
                    workers = more;
                }
                Enlarge { millicores, .. } => {
                    spare_millicores -= millicores - allotted;
                    allotted = millicores;
                }
                rest => return (workers, allotted, rest),
            }
        }
    }

    #[test]
    fn workers_are_added_until_something_else_is_the_bottleneck() {
        assert_eq!(settle(100, 100, 0), (8, 1000, ServersAreBusy { busy: 80 }));
        assert_eq!(settle(100, 5, 0), (5, 1000, NoRoom { busy: 50 }));
        assert_eq!(settle(2, 100, 0), (4, 1000, NoGain));
        assert_eq!(settle(0, 100, 0), (2, 1000, Idle));
    }

    #[test]
    fn the_hot_server_is_enlarged_as_far_as_the_limits_allow() {
        let servers = &[Server { used: 300, allotted: 1000 }, Server { used: 1900, allotted: 2000 }];
        let with =
            |spare_millicores| recommend(Load { servers, workers: 4, max_workers: 9, spare_millicores, before: None });
        let enlarged = |millicores| Enlarge { server: 1, millicores, busy: 95 };
        assert_eq!([9000, 600, 400].map(with), [enlarged(4000), enlarged(2600), ServersAreBusy { busy: 95 }]);
    }

    #[test]
    fn a_job_starts_with_half_of_its_limits() {
        let limits = |cores: u64| Resources { millicores: 1000 * cores, memory_bytes: cores << 31, ..UNLIMITED };
        assert_eq!([UNLIMITED, limits(6), limits(64)].map(|it| initial_counts(it, 1)), [(1, 2), (1, 2), (4, 11)]);
        let requests = [UNLIMITED, limits(6), limits(640)].map(|it| initial_requests(it, 4));
        assert_eq!(
            requests.map(|it| (it.millicores, it.memory_bytes >> 20)),
            [(1000, 2048), (750, 1536), (4000, 8192)]
        );
    }
}
