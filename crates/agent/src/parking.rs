//! The pod's resizable Loops in one round: which can outlive it, and which have parked.
//!
//! A worker parks when it is told to abort, or when one of its collectives fails. It then waits for
//! [`AgentMessage::Join`], or to be stopped. The other end is `flexor/runtime/rejoin.py`.

use flexor_rendezvous::{Failure, InPlaceSupport, Parked, Step};

use crate::worker_channel::{AgentMessage, ConnectionId, Responder};

#[derive(Debug)]
pub struct Parking {
    /// By local rank. It is `None` for a worker that is in no such Loop.
    loops: Vec<Option<ResizableLoop>>,
    /// Kept once all have parked, whatever becomes of them.
    parked: Option<Parked>,
    collective_failure: Option<Failure>,
}

#[derive(Clone, Debug)]
struct ResizableLoop {
    responder: Responder,
    support: InPlaceSupport,
    /// False for a joiner, until its state has been checked against its peers'.
    has_state: bool,
    waiting: Option<Parked>,
}

impl Parking {
    pub fn new(worker_count: u32) -> Self {
        Self { loops: vec![None; worker_count as usize], parked: None, collective_failure: None }
    }

    /// The same Loops, as they begin their next round.
    pub fn for_next_round(&self) -> Self {
        let running = |it: &Option<ResizableLoop>| Some(ResizableLoop { waiting: None, ..it.clone()? });
        Self { loops: self.loops.iter().map(running).collect(), parked: None, collective_failure: None }
    }

    pub fn loop_begins(&mut self, local_rank: u32, responder: Responder, support: Option<InPlaceSupport>) {
        self.loops[local_rank as usize] =
            support.map(|support| ResizableLoop { responder, support, has_state: true, waiting: None });
    }

    pub fn joiner_is_ready(&mut self, local_rank: u32, responder: Responder) {
        let waiting = Some(Parked::default());
        self.loops[local_rank as usize] =
            Some(ResizableLoop { responder, support: InPlaceSupport::Full, has_state: false, waiting });
    }

    pub fn loop_parks(&mut self, local_rank: u32, between_steps: Option<Step>, failure: Option<Failure>) {
        self.collective_failure = self.collective_failure.take().or(failure);
        if let Some(parking) = &mut self.loops[local_rank as usize] {
            parking.waiting = Some(Parked { between_steps });
        }
        if self.can_park() && self.are_all_waiting() {
            let is_alike = self.loops.iter().flatten().all(|it| it.waiting == Some(Parked { between_steps }));
            self.parked = Some(Parked { between_steps: between_steps.filter(|_| is_alike) });
        }
    }

    pub fn disconnected(&mut self, connection: ConnectionId) {
        for entry in &mut self.loops {
            entry.take_if(|it| it.responder.connection == connection);
        }
    }

    /// The least that any worker supports.
    pub fn support(&self) -> Option<InPlaceSupport> {
        let supports: Option<Vec<_>> = self.loops.iter().map(|it| Some(&it.as_ref()?.support)).collect();
        supports?.into_iter().max().cloned()
    }

    pub fn can_park(&self) -> bool {
        self.loops.iter().all(|it| it.as_ref().is_some_and(|it| it.has_state && it.support.can_park()))
    }

    /// Whether each worker has parked, or is a joiner that is ready.
    pub fn are_all_waiting(&self) -> bool {
        self.loops.iter().all(|it| it.as_ref().is_some_and(|it| it.waiting.is_some()))
    }

    pub fn parked(&self) -> Option<Parked> {
        self.parked
    }

    pub fn collective_failure(&self) -> Option<&Failure> {
        self.collective_failure.as_ref()
    }

    /// In the order of their local ranks.
    pub fn responders(&self) -> impl Iterator<Item = &Responder> {
        self.loops.iter().flatten().map(|it| &it.responder)
    }

    pub fn abort(&self) {
        self.responders().for_each(|responder| responder.send(AgentMessage::Abort));
    }
}
