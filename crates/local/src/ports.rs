//! The addresses of a parameter-server job: a port on loopback for each place, which its pods take in turn.

use std::{collections::BTreeMap, io, net::Ipv4Addr};

use flexor_rendezvous::{PodName, Route, TaskId};
use tokio::net::TcpSocket;

#[derive(Debug, Default)]
pub struct Ports(BTreeMap<TaskId, [TcpSocket; 2]>);

impl Ports {
    pub fn route(&mut self, place: TaskId, pod: Option<PodName>) -> io::Result<Route> {
        let [task, shards] = match self.0.remove(&place) {
            Some(known) => known,
            None => [reserve()?, reserve()?],
        };
        let route = Route { pod, address: task.local_addr()?, shards_port: shards.local_addr()?.port() };
        self.0.insert(place, [task, shards]);
        Ok(route)
    }
}

/// The kernel gives a bound port to nobody else, yet lets a server that allows reuse listen on it, as gRPC's do.
fn reserve() -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    Ok(socket)
}
