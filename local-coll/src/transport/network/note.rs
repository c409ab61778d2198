//! The note that a failing rank writes to the store. The library would tell its peers only that a
//! connection broke, and on some networks it tells them nothing.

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

#[cfg(test)]
mod tests {
    use device_backend::testing::fuzz;

    use super::*;

    const SIZE: usize = 4;

    #[test]
    fn a_mutated_note_is_refused_or_names_only_ranks_of_the_group() {
        let (call, other_call) = ("barrier".into(), "broadcast from rank 2".into());
        let samples = [
            Error::Aborted { rank: 1 },
            Error::PeerFailed { rank: 3 },
            Error::Timeout { missing: vec![0, 2], waited: Duration::from_millis(1500) },
            Error::Mismatch { rank: 0, call, other_rank: 3, other_call },
        ]
        .map(|error| {
            let note = write(3, &error);
            assert_eq!(read(&note, SIZE).unwrap().to_string(), error.to_string());
            note
        });
        fuzz::text(&samples, |note| {
            let ranks = match read(note, SIZE).inspect(|it| assert!(!it.to_string().is_empty())) {
                None => return false,
                Some(Error::Aborted { rank } | Error::PeerFailed { rank }) => vec![rank],
                Some(Error::Timeout { missing, .. }) => missing,
                Some(Error::Mismatch { rank, other_rank, .. }) => vec![rank, other_rank],
                Some(other) => panic!("no rank leaves {other:?}"),
            };
            assert!(ranks.iter().all(|&rank| rank < SIZE));
            true
        });
    }
}
