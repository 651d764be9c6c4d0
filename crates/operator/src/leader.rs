//! Elects one replica to lead. Its name on the Lease ends with its address, which is how the others find it.

use std::{net::SocketAddr, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::{Api, Client};
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, timeout, timeout_at},
};

use crate::error::Error;

const LEASE: &str = "flexor-leader";
const LEASE_SECONDS: u64 = 8;
/// The leader renews the Lease when this much of it is left.
const RENEW_SECONDS: u64 = 5;
/// A term ends this long before the Lease does, in case another replica's clock is ahead.
const MARGIN: Duration = Duration::from_millis(500);
const CONFIRM_INTERVAL: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
/// How long an agent waits for a redirect. Without one it calls again, and may then reach the leader directly.
const LOCATE_TIMEOUT: Duration = Duration::from_secs(1);
/// However many agents ask, the Lease is read no more often than this.
const CACHE_TIME: Duration = Duration::from_millis(500);

/// Until when this replica may lead: the end of the last Lease that it has seen in its name.
///
/// The election alone is not enough, since a leader that cannot reach the API server never hears that it has lost.
#[derive(Clone, Debug, Default)]
pub struct Leadership(watch::Sender<Option<Instant>>);

/// Reads the leader's address from the Lease.
#[derive(Debug)]
pub struct LeaderLocator {
    leases: Api<Lease>,
    latest: Mutex<Option<(Instant, Option<SocketAddr>)>>,
}

/// A separate client for the Lease, with short timeouts. Without them it would wait out TCP's back-off after an outage.
pub async fn client() -> Result<Client, Error> {
    let with_timeouts = |mut config: kube::Config| {
        config.connect_timeout = Some(REQUEST_TIMEOUT);
        config.read_timeout = Some(REQUEST_TIMEOUT);
        config.try_into()
    };
    let config = kube::Config::infer().await.map_err(kube::Error::InferConfig);
    config.and_then(with_timeouts).map_err(Error::api("find the cluster"))
}

pub fn identity(pod_name: &str, address: SocketAddr) -> String {
    format!("{pod_name}@{address}")
}

pub async fn candidate(client: Client, pod_name: &str, address: SocketAddr) -> Result<LeaseManager, Error> {
    let namespace = client.default_namespace().to_owned();
    let builder = LeaseManagerBuilder::new(client, LEASE).with_namespace(namespace);
    let builder = builder.with_identity(identity(pod_name, address)).with_field_manager(pod_name);
    Ok(builder.with_duration(LEASE_SECONDS).with_grace(RENEW_SECONDS).build().await?)
}

impl Leadership {
    /// Reads the Lease every second while this replica is elected. Returns when the election has stopped.
    pub async fn confirm(&self, client: Client, identity: String, mut is_elected: watch::Receiver<bool>) {
        let leases = Api::default_namespaced(client);
        while is_elected.wait_for(|&is_elected| is_elected).await.is_ok() {
            if let Some(lease) = read(&leases).await {
                let now = Instant::now();
                self.0.send_replace(time_left(&lease, &identity, Timestamp::now()).map(|left| now + left));
            }
            sleep(CONFIRM_INTERVAL).await;
        }
    }

    pub fn is_valid(&self) -> bool {
        self.0.borrow().is_some_and(|end| Instant::now() < end)
    }

    /// Waits until this replica leads.
    pub async fn acquired(&self) {
        _ = self.0.subscribe().wait_for(|end| end.is_some_and(|end| Instant::now() < end)).await;
    }

    /// Waits until this replica no longer leads.
    pub async fn lost(&self) {
        let mut ends = self.0.subscribe();
        while let Some(end) = { *ends.borrow_and_update() }
            && timeout_at(end, ends.changed()).await.is_ok()
        {}
    }
}

impl LeaderLocator {
    pub fn new(client: Client) -> Self {
        Self { leases: Api::default_namespaced(client), latest: Mutex::new(None) }
    }

    pub async fn leader(&self) -> Option<SocketAddr> {
        let mut latest = self.latest.lock().await;
        if latest.is_none_or(|(read, _)| read.elapsed() > CACHE_TIME) {
            let lease = timeout(LOCATE_TIMEOUT, read(&self.leases)).await.ok().flatten();
            let holder = lease.and_then(|lease| lease.holder_identity);
            *latest = Some((Instant::now(), holder.and_then(|holder| holder.split_once('@')?.1.parse().ok())));
        }
        latest.and_then(|(_, leader)| leader)
    }
}

async fn read(leases: &Api<Lease>) -> Option<LeaseSpec> {
    leases.get(LEASE).await.ok()?.spec
}

/// How long `identity` may go on leading. It wrote the time of renewal itself, so only its own clock counts.
fn time_left(lease: &LeaseSpec, identity: &str, now: Timestamp) -> Option<Duration> {
    let renewed = lease.renew_time.as_ref().filter(|_| lease.holder_identity.as_deref() == Some(identity))?;
    let age = Duration::try_from(now.duration_since(renewed.0)).unwrap_or_default();
    Duration::from_secs(LEASE_SECONDS).checked_sub(age + MARGIN)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

    use super::*;

    #[test]
    fn a_term_ends_before_the_lease_does_and_at_once_when_that_is_anothers() {
        let renewed = Timestamp::UNIX_EPOCH;
        let lease =
            LeaseSpec { holder_identity: Some("a".into()), renew_time: Some(MicroTime(renewed)), ..Default::default() };
        let left = |identity, seconds| time_left(&lease, identity, renewed + Duration::from_secs(seconds));
        assert_eq!([left("a", 3), left("a", 8), left("b", 0)], [Some(Duration::from_millis(4500)), None, None]);
    }
}
