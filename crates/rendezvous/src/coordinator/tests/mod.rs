//! Tests of the whole coordinator, with one file for each subject.

mod admission;
mod adoption;
pub mod harness;
mod health_check;
mod heartbeat_loss;
mod in_place;
mod lost_work;
mod planned_stop;
mod recovery;
mod seat_state;
mod snapshots;
mod start;
mod straggler;
mod strategy;
