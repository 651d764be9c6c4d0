//! The addresses of a parameter-server job: a loopback port for each task, which a replacement pod takes over.

use std::{collections::BTreeMap, io, net::Ipv4Addr};

use flexor_rendezvous::{PodName, Route, TaskId};
use tokio::net::TcpSocket;

#[derive(Debug, Default)]
pub struct Ports(BTreeMap<TaskId, [TcpSocket; 2]>);

impl Ports {
    pub fn route(&mut self, task: TaskId, pod: Option<PodName>) -> io::Result<Route> {
        let [server, shards] = match self.0.remove(&task) {
            Some(known) => known,
            None => [reserve()?, reserve()?],
        };
        let route = Route { pod, address: server.local_addr()?, shards_port: shards.local_addr()?.port() };
        self.0.insert(task, [server, shards]);
        Ok(route)
    }
}

/// Binds a port without listening. The kernel then assigns it to no other socket, but a server that sets
/// `SO_REUSEADDR` can listen on it, as gRPC's servers do.
fn reserve() -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    Ok(socket)
}
