//! Sizes parameter-server jobs. Tsuccessor workers scale until the servers are busy, so rules do where others need a model.

use std::fmt;

use crate::Resources;

/// Workers are added to bring the busiest server to this, once it is below the second.
const AIM: (f64, f64) = (0.8, 0.7);
/// Above this a server is hot.
const HOT: f64 = 0.9;
/// Below this the job is not training yet.
const IDLE: f64 = 0.01;
/// New workers must give the servers this much of the load that as many old ones gave.
const LEAST_GAIN: f64 = 0.25;
/// A job starts with this much of its limits, and the rest is for growth.
const FIRST_SHARE: u64 = 2;
/// The processors that a first size reckons with for each pod, and how many pods there are to a server.
const FIRST_POD: (u64, u32) = (2000, 4);
/// What a pod asks for with no limit to go by, and at most.
const MILLICORES: (u64, u64) = (1000, 4000);
const MEMORY_BYTES: (u64, u64) = (2 << 30, 8 << 30);

/// What a running job has shown.
#[derive(Clone, Copy, Debug)]
pub struct Reading<'a> {
    /// Each of its servers.
    pub servers: &'a [Server],
    /// How many workers it has.
    pub workers: u32,
    /// How many it may have.
    pub most_workers: u32,
    /// The processors that its limits leave for enlarging a server.
    pub spare_millicores: u64,
    /// The workers that it had before it last grew, and the millicores that all servers used then.
    pub before: Option<(u32, u64)>,
}

/// One server's processors, in thousandths.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Server {
    pub used: u64,
    pub allotted: u64,
}

/// What to do, or why to do nothing. Each `busy` is that of the busiest server, in percent.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "their words are below")]
pub enum Advice {
    Grow { workers: u32, busy: u32 },
    Enlarge { server: usize, millicores: u64, busy: u32 },
    ServersAreBusy { busy: u32 },
    NoRoom { busy: u32 },
    NoGain,
    Idle,
}

/// The servers and the workers to start with, within `limits`, beside so many `others`.
pub fn first_counts(limits: Resources, others: u32) -> (u32, u32) {
    let pods = if limits.millicores == u64::MAX { 0 } else { limits.millicores / FIRST_SHARE / FIRST_POD.0 };
    let pods = u32::try_from(pods).unwrap_or(u32::MAX);
    let servers = (pods / FIRST_POD.1).max(1);
    (servers, pods.saturating_sub(servers.saturating_add(others)).max(2))
}

/// What each of so many `pods` asks for at first, where its template says nothing.
pub fn first_requests(limits: Resources, pods: u32) -> Resources {
    let share = |limit: u64, (default, most): (u64, u64), size_constraints: u64| match limit {
        u64::MAX => default,
        _ => ((limit / FIRST_SHARE / u64::from(pods.max(1))).min(most) / size_constraints).max(1) * size_constraints,
    };
    Resources {
        millicores: share(limits.millicores, MILLICORES, 10),
        memory_bytes: share(limits.memory_bytes, MEMORY_BYTES, 1 << 20),
        ..Resources::default()
    }
}

/// A hot server is doubled, as far as there is room. Workers are added while all servers have time to spare.
pub fn advise(Reading { servers, workers, most_workers, spare_millicores, before }: Reading<'_>) -> Advice {
    let loads = servers.iter().map(|server| server.used as f64 / server.allotted.max(1) as f64).enumerate();
    let Some((server, load)) = loads.max_by(|one, other| one.1.total_cmp(&other.1)).filter(|it| it.1 >= IDLE) else {
        return Advice::Idle;
    };
    let (busy, allotted) = ((100.0 * load).round() as u32, servers[server].allotted);
    let used: u64 = servers.iter().map(|server| server.used).sum();
    let was_in_vain = before.is_some_and(|(fewer, less)| {
        let growth = f64::from(workers) / f64::from(fewer) - 1.0;
        growth > 0.0 && (used as f64) < less as f64 * (1.0 + LEAST_GAIN * growth)
    });
    let more = (f64::from(workers) * (AIM.0 / load).min(2.0)) as u32;
    match load {
        HOT.. if spare_millicores >= allotted.div_ceil(4) => {
            Advice::Enlarge { server, millicores: allotted + allotted.min(spare_millicores), busy }
        }
        _ if load >= AIM.1 || more <= workers => Advice::ServersAreBusy { busy },
        _ if was_in_vain => Advice::NoGain,
        _ if most_workers <= workers => Advice::NoRoom { busy },
        _ => Advice::Grow { workers: more.min(most_workers), busy },
    }
}

impl fmt::Display for Advice {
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
    use super::{Advice::*, *};

    const UNLIMITED: Resources =
        Resources { accelerators: u64::MAX, millicores: u64::MAX, memory_bytes: u64::MAX, pods: u64::MAX };

    /// Follows the advice for a job in which each of the first `useful` workers gives its one server 100m to do.
    fn settle(useful: u32, most_workers: u32, mut spare_millicores: u64) -> (u32, u64, Advice) {
        let (mut workers, mut allotted, mut before) = (2, 1000, None);
        loop {
            let used = allotted.min(100 * u64::from(useful.min(workers)));
            let servers = &[Server { used: 0, allotted }, Server { used, allotted }];
            match advise(Reading { servers, workers, most_workers, spare_millicores, before }) {
                Grow { workers: more, .. } => (before, workers) = (Some((workers, used)), more),
                Enlarge { millicores, .. } => {
                    (spare_millicores, allotted) = (spare_millicores + allotted - millicores, millicores)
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
            |spare_millicores| advise(Reading { servers, workers: 4, most_workers: 9, spare_millicores, before: None });
        let enlarged = |millicores| Enlarge { server: 1, millicores, busy: 95 };
        assert_eq!([9000, 600, 400].map(with), [enlarged(4000), enlarged(2600), ServersAreBusy { busy: 95 }]);
    }

    #[test]
    fn a_job_starts_with_half_of_its_limits() {
        let limits = |cores: u64| Resources { millicores: 1000 * cores, memory_bytes: cores << 31, ..UNLIMITED };
        assert_eq!([UNLIMITED, limits(6), limits(64)].map(|it| first_counts(it, 1)), [(1, 2), (1, 2), (4, 11)]);
        let requests = [UNLIMITED, limits(6), limits(640)].map(|it| first_requests(it, 4));
        assert_eq!(
            requests.map(|it| (it.millicores, it.memory_bytes >> 20)),
            [(1000, 2048), (750, 1536), (4000, 8192)]
        );
    }
}
