//! The scheduler, run with a fake clock and a fake mover: no thread, memory or disk.

mod coding;
mod costs;
mod plans;
mod random;
mod room;
mod seating;
mod sim;
mod turns;
