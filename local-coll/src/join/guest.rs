//! The side of the ranks that came later.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{
    Joining, Sign, TICK,
    message::{Message, Word},
    socket::{self, Heard, Socket},
};
use crate::{
    Error, MAX_RANKS, Result,
    engine::Engine,
    error::failed,
    transport::shm::{control::Control, heap::Heap},
};

/// Asks the host for the group's memory, and enters the rank in the group. Returns the host's rank too,
/// or `None` if the host hung up.
pub(super) fn ask(joining: &Joining<'_>, socket: &Socket) -> Result<Option<(Engine, usize)>> {
    let (rank, size) = (joining.request.rank, joining.request.size);
    let say = |word| socket.say(Message { word, rank, size }, &[]);
    say(Word::Hello).map_err(failed("send to the first rank to join"))?;
    follow_answer(joining, socket).inspect_err(|_| _ = say(Word::Goodbye))
}

fn follow_answer(joining: &Joining<'_>, socket: &Socket) -> Result<Option<(Engine, usize)>> {
    let (rank, size) = (joining.request.rank, joining.request.size);
    let other_version = || Error::Corrupt {
        reason: "the group's ranks run different versions of local-coll".into(),
    };
    let (answer, fds) = loop {
        socket::wait([socket], TICK);
        match socket.hear().map_err(failed("receive from the first rank to join"))? {
            Heard::Message(answer, fds) => break (answer, fds),
            Heard::Closed => return Ok(None),
            Heard::Nonsense => return Err(other_version()),
            Heard::Nothing => joining.check_time(|| {
                (0..MAX_RANKS).filter(|&rank| Sign::is_up(&joining.address.badge(rank))).collect()
            })?,
        }
    };
    match (answer.word, <[_; 2]>::try_from(fds)) {
        (Word::Welcome, Ok([control, heap])) if answer.size == size => {
            let (control, heap) =
                (Control::open(control, rank, size)?, Heap::open(heap, rank, size)?);
            Ok(Some((Engine::new(control, heap, joining.request.settings.clone())?, answer.rank)))
        }
        (Word::RankTaken, _) => Err(joining.rank_taken()),
        (Word::OtherSize, _) => Err(Error::SizeMismatch {
            rank,
            size,
            other_rank: answer.rank,
            other_size: answer.size,
        }),
        _ => Err(other_version()),
    }
}

/// Adds the host to the missing ranks of a timeout, if the host doesn't react to the failure. The ranks
/// that seem to be missing may only be waiting for its answer.
pub(super) fn blame(engine: &Engine, host: usize, mut error: Error) -> Error {
    const REACTION: Duration = Duration::from_millis(200);
    let (member, started) = (engine.member().host.clone(), Instant::now());
    if let Error::Timeout { missing, .. } = &mut error
        && host != member.rank
        && !missing.contains(&host)
        && missing.iter().any(|&rank| !member.control.has_come(rank))
    {
        while member.control.is_alive(host) && started.elapsed() < REACTION {
            thread::sleep(TICK);
        }
        if member.control.is_alive(host) {
            missing.push(host);
            missing.sort_unstable();
        }
    }
    error
}
