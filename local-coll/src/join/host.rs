//! The side of the rank that came first.

use std::{
    io, mem,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use super::{
    Joining, Sign, TICK,
    address::Listener,
    message::{Message, Word},
    socket::{self, Heard, Socket},
};
use crate::{
    Error, MAX_RANKS, Result,
    engine::Engine,
    error::failed,
    transport::shm::{control::Control, heap::Heap},
};

/// After two ranks have given different sizes, the host keeps listening this long, to report the
/// mismatch to later ranks.
const LINGER: Duration = Duration::from_secs(1);

struct Host<'a> {
    joining: &'a Joining<'a>,
    listener: Listener<'a>,
    /// Each guest's socket, with its rank once it has been welcomed. A guest disconnects once it is in
    /// the group.
    guests: Vec<(Socket, Option<usize>)>,
    is_claimed: [bool; MAX_RANKS],
}

/// Makes the group's memory, and hands it out until every rank is in the group.
pub(super) fn receive<'a>(joining: &'a Joining<'a>, listener: Listener<'a>) -> Result<Engine> {
    let (rank, size) = (joining.request.rank, joining.request.size);
    let _badge = Sign::put_up(&joining.address.badge(rank));
    let (control, heap) = (Control::create(rank, size)?, Heap::create(rank, size)?);
    let engine = Engine::new(control, heap, joining.request.settings.clone())?;
    let mut host = Host { joining, listener, guests: Vec::new(), is_claimed: [false; _] };
    host.is_claimed[rank] = true;

    let Err(error) = host.fill_seats(&engine) else { return Ok(engine) };
    let error = engine.fail(error);
    if let Error::SizeMismatch { other_rank, other_size, .. } = error {
        let _ = host.linger(Message { word: Word::OtherSize, rank: other_rank, size: other_size });
    }
    Err(error)
}

impl Host<'_> {
    fn own(&self, word: Word) -> Message {
        Message { word, rank: self.joining.request.rank, size: self.joining.request.size }
    }

    fn fill_seats(&mut self, engine: &Engine) -> Result<()> {
        let control = &engine.member().host.control;
        while !(0..self.joining.request.size).all(|rank| control.has_come(rank)) {
            engine.check_peers()?;
            // The real group may have been forming when this rank came a second time.
            self.joining.refuse_a_whole_group()?;
            self.joining.check_time(|| engine.missing())?;
            self.wait().map_err(failed("accept a rank"))?;
            let mut guests = mem::take(&mut self.guests).into_iter();
            let served = guests.try_for_each(|(socket, rank)| self.serve(engine, socket, rank));
            self.guests.extend(guests);
            served?;
        }
        Ok(())
    }

    fn wait(&mut self) -> io::Result<()> {
        let guests = self.guests.iter().map(|guest| &guest.0);
        socket::wait(guests.chain([&self.listener.socket]), TICK);
        while let Some(socket) = self.listener.socket.accept()? {
            if socket.peer_user()? == rustix::process::geteuid().as_raw() {
                self.guests.push((socket, None));
            }
        }
        Ok(())
    }

    fn serve(&mut self, engine: &Engine, socket: Socket, welcomed: Option<usize>) -> Result<()> {
        let say =
            |word, fds: &[_]| socket.say(self.own(word), fds).map_err(failed("answer a rank"));
        let member = &engine.member().host;
        match (socket.hear().map_err(failed("hear a rank"))?, welcomed) {
            (Heard::Nothing, _) => self.guests.push((socket, welcomed)),
            (Heard::Closed, None) => {}
            (_, Some(rank)) if member.control.has_come(rank) => {}
            (Heard::Closed, Some(rank)) => return Err(Error::Died { rank }),
            (_, Some(rank)) => return Err(Error::Left { rank }),
            (Heard::Message(Message { word: Word::Hello, rank, size }, _), None) => {
                // A rank that joins again after a failure must not be answered by the meeting that
                // failed.
                engine.check_peers()?;
                let (own_rank, own_size) = (self.joining.request.rank, self.joining.request.size);
                if size != own_size {
                    say(Word::OtherSize, &[])?;
                    self.is_claimed[rank] = true;
                    return Err(Error::SizeMismatch {
                        rank: own_rank,
                        size: own_size,
                        other_rank: rank,
                        other_size: size,
                    });
                } else if self.is_claimed[rank] {
                    say(Word::RankTaken, &[])?;
                } else {
                    say(Word::Welcome, &[member.control.as_fd(), member.heap.as_fd()])?;
                    self.is_claimed[rank] = true;
                    self.guests.push((socket, Some(rank)));
                }
            }
            (_, None) => say(Word::OtherVersion, &[])?,
        }
        Ok(())
    }

    /// Reports the size mismatch to each rank that arrives. `odd` is the rank whose size differs from
    /// the host's.
    fn linger(&mut self, odd: Message) -> io::Result<()> {
        let (own, started) = (self.own(Word::OtherSize), Instant::now());
        while self.is_claimed[..own.size.max(odd.size)].contains(&false)
            && started.elapsed() < LINGER
            && self.joining.check_time(Vec::new).is_ok()
        {
            self.wait()?;
            for (socket, welcomed) in mem::take(&mut self.guests) {
                match socket.hear()? {
                    Heard::Nothing => self.guests.push((socket, welcomed)),
                    Heard::Message(Message { word: Word::Hello, rank, size }, _) => {
                        // This rank has had the error already, so it is trying again and needs a new
                        // meeting.
                        if mem::replace(&mut self.is_claimed[rank], true) {
                            return Ok(());
                        }
                        socket.say(if size == own.size { odd } else { own }, &[])?;
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}
