//! What a failing rank leaves in the store. The library would tell its peers only that a connection
//! broke, and on some networks not even that.

use std::time::Duration;

use crate::Error;

pub(super) const KEY: &str = "ended";

/// The error of `rank`, as its peers should see it.
pub(super) fn write(rank: usize, error: &Error) -> String {
    let list = |ranks: &[usize]| ranks.iter().map(|rank| format!("\n{rank}")).collect::<String>();
    match error {
        Error::Aborted { rank } => format!("aborted\n{rank}"),
        Error::Timeout { missing, waited } => {
            format!("timeout\n{}{}", waited.as_micros(), list(missing))
        }
        Error::Mismatch { rank, call, other_rank, other_call } => {
            format!("mismatch\n{rank}\n{call}\n{other_rank}\n{other_call}")
        }
        _ => format!("failed\n{rank}"),
    }
}

pub(super) fn read(note: &str, size: usize) -> Option<Error> {
    let rank = |line: &str| line.parse().ok().filter(|&rank| rank < size);
    Some(match note.lines().collect::<Vec<_>>()[..] {
        ["aborted", who] => Error::Aborted { rank: rank(who)? },
        ["failed", who] => Error::PeerFailed { rank: rank(who)? },
        ["timeout", waited, ref missing @ ..] => Error::Timeout {
            missing: missing.iter().map(|line| rank(line)).collect::<Option<_>>()?,
            waited: Duration::from_micros(waited.parse().ok()?),
        },
        ["mismatch", one, call, other, other_call] => Error::Mismatch {
            rank: rank(one)?,
            call: call.into(),
            other_rank: rank(other)?,
            other_call: other_call.into(),
        },
        _ => return None,
    })
}
