//! What a worker tells the supervisor, one line of JSON at a time.

use serde::{Deserialize, Serialize};

use crate::footprint::Footprint;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// It has made a segment of this name.
    Made(String),
    /// A round has ended. It is whole if no call in it failed.
    Round { is_whole: bool, faults: u64, verified: u64 },
    /// It has left a group, and holds this much.
    Resting(Footprint),
}

impl Report {
    pub(crate) fn send(&self) {
        println!("{}", serde_json::to_string(self).expect("it is plain data"));
    }
}
