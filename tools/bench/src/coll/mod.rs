//! Suite `coll`: collectives beside the faster of Open MPI and MPICH.
//!
//! This process only gives orders. Each side is a job of rank processes that lasts for all the
//! cases of one rank count, and that sleeps on a socket while another side has its turn.
//! Suite `channel` runs on the same jobs.

pub(crate) mod cores;
pub(crate) mod data;
pub(crate) mod job;
pub(crate) mod launch;
mod our_calls;
mod our_rank;
mod peer;
pub(crate) mod race;
pub(crate) mod sides;
mod waiting;
pub(crate) mod work;

use std::{cell::RefCell, rc::Rc};

use crate::{
    Result,
    harness::{Case, Settings},
};
use cores::Placement;
pub(crate) use our_rank::serve as serve_as_rank;
use sides::Sides;
use work::{BYTES, LARGE, Operation, Work};

const RANKS: [usize; 4] = [2, 4, 8, 16];

pub(crate) fn cases(_: &Settings) -> Result<Vec<Case>> {
    let cores = cores::available()?;
    let mut cases = Vec::new();
    for ranks in RANKS.into_iter().filter(|&ranks| ranks <= cores.len()) {
        let sides = Rc::new(RefCell::new(Sides::new(Placement::pinned(&cores[..ranks]))));
        cases.push(case(format!("barrier/{ranks}"), &sides, Work::new(Operation::Barrier, 0, 1)));
        for operation in Operation::WITH_DATA {
            let least = if operation == Operation::AllReduceShared { LARGE } else { 0 };
            for bytes in BYTES.into_iter().filter(|&bytes| bytes >= least) {
                let name = format!("{}/{ranks}/{bytes}", operation.name());
                cases.push(case(name, &sides, Work::new(operation, bytes, ranks)));
            }
        }
    }
    if let Some(two) = cores.get(..2) {
        let sides = Rc::new(RefCell::new(Sides::new(Placement::crowded(8, two))));
        cases.push(case(
            "oversubscribed".into(),
            &sides,
            Work::new(Operation::AllReduce, LARGE, 8),
        ));
        let few = Placement::pinned(&cores[..cores.len().min(4)]);
        cases.push(Case::new("death-notice", move |s| waiting::death_notice(s, &few)));
        let pair = Placement::pinned(two);
        cases.push(Case::new("blocked-cpu", move |_| waiting::blocked_cpu(&pair)));
    }
    Ok(cases)
}

pub(crate) fn case(name: String, sides: &Rc<RefCell<Sides>>, work: Work) -> Case {
    let sides = Rc::clone(sides);
    Case::new(name, move |settings| sides.borrow_mut().race(settings, work))
}
