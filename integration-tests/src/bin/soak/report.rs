//! What a worker tells the supervisor, one line of JSON at a time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{footprint::Footprint, work::Work};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// It has made a segment of this name.
    Made(String),
    /// Its device can't do this kind of work, for this reason.
    Skips(Work, String),
    /// A round has ended. It is whole if no call in it failed.
    Round { is_whole: bool, faults: u64, verified: u64, done: BTreeMap<Work, u64> },
    /// It has left a group, and holds this much.
    Resting(Footprint),
}

impl Report {
    pub(crate) fn send(&self) {
        println!("{}", serde_json::to_string(self).expect("it is plain data"));
    }
}
