//! The seats of a round, and the state of the workers in each.

use super::agent::Agent;
use crate::{Assignment, InPlaceSupport, LossReason, Outcome, PodName, Round, Work};

/// What the workers in a seat are doing, going by their agent's last report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeatState {
    /// They are starting, training or saving.
    Running,
    /// They may still take steps, but the agent holds their saves back, so a stop would cut none short.
    Held,
    /// They have left the round's process group, and wait with their state for the next round.
    Parked,
    /// Their outcome is known, and some of their processes are still there.
    Exiting,
    /// All their processes are gone.
    Exited,
    /// The pod has been given up, so nothing is known of them.
    Lost,
}

/// One pod's part in a round.
#[derive(Debug)]
pub struct Seat {
    pub pod: PodName,
    pub work: Work,
    /// Whether its agent has reported that work.
    pub has_begun: bool,
    /// Whether its agent has said that it is leaving.
    pub is_agent_leaving: bool,
    /// Whether its owner is deleting the pod while the agent still responds. The agent may not know it yet.
    pub is_being_deleted: bool,
    /// Whether a planned stop leaves it out of the next round.
    pub retires: bool,
    /// Whether that is because its owner has asked for it. The owner may still call that off.
    pub is_retired_by_owner: bool,
    pub lost: Option<LossReason>,
    /// Whether its workers have been in a Loop that could recover in place, and have left it.
    pub has_left_resizable_loop: bool,
}

/// All the seats of one round, in rank order.
#[derive(Debug)]
pub struct Seats {
    round: Round,
    /// A seat is vacant while a new coordinator has not heard from the pod that holds it.
    seats: Vec<Option<Seat>>,
    /// Whether the pods of the vacant seats have been given up.
    pub are_vacancies_lost: bool,
}

impl Seat {
    pub fn new(pod: PodName, assignment: Assignment) -> Self {
        Self {
            pod,
            work: Work::new(assignment),
            has_begun: false,
            is_agent_leaving: false,
            is_being_deleted: false,
            retires: false,
            is_retired_by_owner: false,
            lost: None,
            has_left_resizable_loop: false,
        }
    }

    /// Takes in what its agent reports, unless that is about another seat or round.
    pub fn record(&mut self, mut work: Work) {
        if work.assignment != self.work.assignment {
            return;
        }
        // The workers' stacks from before they ended are needed to explain a timeout.
        if matches!(work.outcome, Some(Outcome::Failed(_) | Outcome::Stopped)) {
            work.stall = self.work.stall.take();
        }
        let could_park = self.work.in_place.as_ref().is_some_and(InPlaceSupport::can_park);
        self.has_left_resizable_loop = work.in_place.is_none() && (could_park || self.has_left_resizable_loop);
        // A fault ends the Loop before it ends the round, and status has to say why that is a restart.
        work.in_place = work.in_place.or(self.work.in_place.take().filter(|support| !support.can_park()));
        self.work = work;
        self.has_begun = true;
    }

    pub fn state(&self) -> SeatState {
        match self.work {
            _ if self.lost.is_some() => SeatState::Lost,
            Work { ended: true, .. } => SeatState::Exited,
            Work { outcome: Some(_), .. } => SeatState::Exiting,
            Work { parked: Some(_), .. } => SeatState::Parked,
            Work { held: true, .. } => SeatState::Held,
            _ => SeatState::Running,
        }
    }

    /// This stays true if the pod is lost afterwards.
    pub fn has_succeeded(&self) -> bool {
        self.work.outcome == Some(Outcome::Succeeded)
    }

    /// Whether its pod is going away in an orderly manner, before its workers have succeeded.
    pub fn is_leaving(&self) -> bool {
        !self.has_succeeded() && (self.is_agent_leaving || (self.is_being_deleted && self.lost.is_none()))
    }
}

impl Seats {
    pub fn new(round: Round, seats: impl IntoIterator<Item = Seat>) -> Self {
        Self { round, seats: seats.into_iter().map(Some).collect(), are_vacancies_lost: false }
    }

    pub fn vacant(round: Round, count: u32) -> Self {
        Self { round, seats: (0..count).map(|_| None).collect(), are_vacancies_lost: false }
    }

    /// Returns false, and drops `seat`, unless its assignment names a vacant seat of this round.
    pub fn fill_vacancy(&mut self, seat: Seat) -> bool {
        let Assignment { round, seat: index, .. } = seat.work.assignment;
        match self.seats.get_mut(index as usize) {
            Some(vacancy @ None) if round == self.round => {
                *vacancy = Some(seat);
                true
            }
            _ => false,
        }
    }

    pub fn round(&self) -> Round {
        self.round
    }

    /// How many there are, vacant or not.
    pub fn count(&self) -> u32 {
        self.seats.len() as u32
    }

    /// Those that are not vacant.
    pub fn taken(&self) -> impl Iterator<Item = &Seat> {
        self.seats.iter().flatten()
    }

    pub fn taken_mut(&mut self) -> impl Iterator<Item = &mut Seat> {
        self.seats.iter_mut().flatten()
    }

    /// The seat with rank 0, unless it is vacant.
    pub fn first(&self) -> Option<&Seat> {
        self.seats.first()?.as_ref()
    }

    /// The seat of `agent`, unless it has been lost from it.
    pub fn of(&self, agent: &Agent) -> Option<&Seat> {
        self.seats.get(self.index_of(agent)?)?.as_ref().filter(|seat| seat.lost.is_none())
    }

    pub fn of_mut(&mut self, agent: &Agent) -> Option<&mut Seat> {
        let index = self.index_of(agent)?;
        self.seats.get_mut(index)?.as_mut().filter(|seat| seat.lost.is_none())
    }

    pub fn has_vacancies(&self) -> bool {
        self.seats.iter().any(Option::is_none)
    }

    pub fn have_all_succeeded(&self) -> bool {
        !self.has_vacancies() && self.taken().all(Seat::has_succeeded)
    }

    pub fn has_any_succeeded(&self) -> bool {
        self.taken().any(Seat::has_succeeded)
    }

    /// Whether some pod's workers have left their process group, have ended without success, or are given up for lost.
    pub fn is_broken(&self) -> bool {
        let is_broken = |seat: &Seat| match seat.state() {
            SeatState::Running | SeatState::Held => seat.work.collective_failure.is_some(),
            SeatState::Parked => true,
            SeatState::Exiting | SeatState::Exited | SeatState::Lost => !seat.has_succeeded(),
        };
        self.are_vacancies_lost || self.taken().any(is_broken)
    }

    fn index_of(&self, agent: &Agent) -> Option<usize> {
        agent.last_seat.filter(|seat| seat.round == self.round).map(|seat| seat.index as usize)
    }
}
