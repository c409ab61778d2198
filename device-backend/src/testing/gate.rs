//! A kernel that takes as long as the test wants.

use std::{sync::mpsc, time::Duration};

use crate::{Result, Stream};

/// Holds a stream's later work back until the gate is opened or dropped.
///
/// While a GPU's stream is held, every free waits too, and so may other streams' host functions. A
/// gate opens by itself after 30 s, so that such a mistake fails a test instead of hanging it.
#[derive(Debug)]
#[must_use = "the gate opens when it is dropped"]
pub struct Gate(#[expect(dead_code, reason = "dropping it is the signal")] mpsc::Sender<()>);

impl Gate {
    /// Holds `stream` from this point on.
    pub fn hold(stream: &Stream) -> Result<Self> {
        let (opener, opened) = mpsc::channel();
        stream.call(move || {
            let _ = opened.recv_timeout(Duration::from_secs(30));
        })?;
        Ok(Self(opener))
    }

    /// Lets the stream go on.
    pub fn open(self) {}
}
