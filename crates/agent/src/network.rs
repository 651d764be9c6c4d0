//! This pod's address, and the ports that it opens for a round.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket},
    time::Duration,
};

use axum::serve::Listener;
use flexor_rendezvous::{Assignment, Offer, Store};
use nix::{
    ifaddrs::getifaddrs,
    sys::socket::{Backlog, listen},
};
use tokio::{
    net::{TcpStream, lookup_host},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use crate::error::{Context, Error};

/// The ports of one round. No round uses another's, so none sees a connection or a key that was meant for another.
#[derive(Debug)]
pub struct Ports {
    /// It listens from the start, so that workers need not wait for the store's process to connect.
    store: Option<TcpListener>,
    store_address: SocketAddr,
    /// The beacon accepts connections and drops them. A pod that has lost the coordinator probes its neighbour's.
    beacon_address: SocketAddr,
    _beacon: JoinSet<()>,
}

impl Ports {
    pub fn open(address: IpAddr, store_port: Option<u16>) -> io::Result<Self> {
        let bind = |port| TcpListener::bind((listening_for(address), port));
        let store = bind(store_port.unwrap_or(0)).or_else(|_| bind(0))?;
        listen(&store, Backlog::MAXCONN)?;
        let beacon = bind(0)?;
        beacon.set_nonblocking(true)?;

        let store_address = SocketAddr::new(address, store.local_addr()?.port());
        let beacon_address = SocketAddr::new(address, beacon.local_addr()?.port());
        let mut beacon = tokio::net::TcpListener::from_std(beacon)?;
        let mut task = JoinSet::new();
        task.spawn(async move {
            loop {
                Listener::accept(&mut beacon).await;
            }
        });
        Ok(Self { store: Some(store), store_address, beacon_address, _beacon: task })
    }

    pub fn offer(&self, served: bool, shards_port: u16) -> Offer {
        let store = Store { address: self.store_address, served, shards_port };
        Offer { store, beacon: self.beacon_address }
    }

    /// The store's socket, if this agent is to serve it. Otherwise the port is freed, for the worker with rank 0.
    pub fn take_store_listener(&mut self, assignment: &Assignment) -> Option<TcpListener> {
        self.store.take().filter(|_| assignment.seat == 0 && assignment.store.served)
    }
}

/// Returns once `beacon` has closed, or has not answered for `limit`.
pub async fn until_lost(beacon: SocketAddr, limit: Duration) {
    let interval = limit / 5;
    let mut seen = Instant::now();
    while seen.elapsed() < limit {
        match timeout(interval, TcpStream::connect(beacon)).await {
            Ok(Ok(_)) => seen = Instant::now(),
            Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => return,
            Ok(Err(_)) => {}
            Err(_) => continue,
        }
        sleep(interval).await;
    }
}

/// The address of `host`, in IPv4 if it has one.
pub async fn resolve(host: &str) -> io::Result<IpAddr> {
    let addresses = lookup_host((host.trim_matches(['[', ']']), 0)).await?.map(|address| address.ip());
    addresses.min_by_key(IpAddr::is_ipv6).ok_or_else(|| io::ErrorKind::NotFound.into())
}

/// Whether `host` can only mean this machine. Debian maps a machine's own name to 127.0.1.1, which is not that.
pub fn is_loopback_name(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

pub fn is_local(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

/// The address at which machines that reach `peer` can reach this one.
pub async fn own_address(peer: &str) -> Result<IpAddr, Error> {
    match resolve(peer).await.context(format!("resolve {peer}"))? {
        host if host.is_loopback() && !is_loopback_name(peer) => Ok(outward_address().unwrap_or(host)),
        host => address_facing(host).context(format!("find a route to {host}")),
    }
}

pub fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into()
}

/// The interface for gloo to use, if it would not find `address` by itself.
///
/// Gloo listens on what the host name resolves to, and on loopback when that fails.
pub async fn interface_for_gloo(address: IpAddr) -> Option<String> {
    let name = nix::unistd::gethostname().ok()?;
    let resolved = timeout(Duration::from_secs(1), resolve(name.to_str()?)).await;
    if let Ok(Ok(own)) = resolved
        && (own == address || !(own.is_loopback() || address.is_loopback()))
    {
        return None;
    }
    interfaces().find(|(_, own)| *own == address).map(|(name, _)| name)
}

/// What to listen on, in order to be reached at `address`.
pub fn listening_for(address: IpAddr) -> IpAddr {
    if address.is_loopback() { address } else { wildcard(address) }
}

pub fn wildcard(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

fn interfaces() -> impl Iterator<Item = (String, IpAddr)> {
    getifaddrs().into_iter().flatten().filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
        Some((interface.interface_name, v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))?))
    })
}

/// The address that this machine has on its route to `peer`. Nothing is sent.
fn address_facing(peer: IpAddr) -> io::Result<IpAddr> {
    let socket = UdpSocket::bind((wildcard(peer), 0))?;
    socket.connect((peer, 9))?;
    Ok(socket.local_addr()?.ip())
}

/// The first IPv4 address that other machines could reach.
fn outward_address() -> Option<IpAddr> {
    interfaces().map(|(_, address)| address).find(|address| address.is_ipv4() && !address.is_loopback())
}
