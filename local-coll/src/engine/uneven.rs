//! The collectives whose pieces differ in length. A step of their own comes first, in which the
//! ranks show each other their counts.

use std::mem;

use super::{
    Engine, Slices,
    calls::check_len,
    link::Tray,
    moves::{Move, Pattern},
};
use crate::{Error, Result, call::Call, error::require};

/// What passes between this rank and one other, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Piece {
    /// The start and the length of what goes there, in this rank's input.
    pub(super) sent: (usize, usize),
    /// The same of what comes from there, in this rank's output.
    pub(super) received: (usize, usize),
    /// Where that starts in the other's input.
    origin: usize,
}

impl Engine {
    pub(crate) fn all_gather_uneven(
        &mut self,
        call: Call,
        slices: Slices<'_>,
        counts: &[usize],
    ) -> Result<()> {
        let Slices { mut input, output, is_in_place } = slices;
        let longest =
            self.agree_on_gather(call, (input.len(), output.len()), is_in_place, counts)?;
        if is_in_place {
            let (start, len) = self.pieces[self.link.rank].received;
            input = input.part(start, len);
        }
        self.with_pieces(|engine, pieces| {
            engine.carry(&Move {
                pattern: Pattern::AllGather,
                longest,
                input,
                output,
                outgoing: |_| input,
                incoming: |from: usize| {
                    (0, output.part(pieces[from].received.0, pieces[from].received.1))
                },
            })
        })
    }

    pub(crate) fn all_to_all_uneven(
        &mut self,
        call: Call,
        slices: Slices<'_>,
        send_counts: &[usize],
        receive_counts: &[usize],
    ) -> Result<()> {
        let Slices { input, output, is_in_place } = slices;
        let lens = (input.len(), output.len());
        let longest =
            self.agree_on_exchange(call, lens, is_in_place, send_counts, receive_counts)?;
        self.with_pieces(|engine, pieces| {
            engine.carry(&Move {
                pattern: if is_in_place { Pattern::Swap } else { Pattern::AllToAll },
                longest,
                input,
                output,
                outgoing: |to: usize| input.part(pieces[to].sent.0, pieces[to].sent.1),
                incoming: |from: usize| {
                    let Piece { received: (start, len), origin, .. } = pieces[from];
                    (origin, output.part(start, len))
                },
            })
        })
    }

    /// Lays an allgather's pieces out in an input and an output of those lengths, checks that all
    /// ranks have the same counts, and returns the length of the longest piece.
    pub(super) fn agree_on_gather(
        &mut self,
        call: Call,
        (input, output): (usize, usize),
        is_in_place: bool,
        counts: &[usize],
    ) -> Result<usize> {
        let total = self.lay_out(call, "counts", counts, |piece| &mut piece.received)?;
        check_len(call, if is_in_place { "data" } else { "output" }, output, total)?;
        if !is_in_place {
            check_len(call, "input", input, self.pieces[self.rank].received.1)?;
        }

        self.show(call, counts.iter())?;
        for other_rank in (0..self.size).filter(|&rank| rank != self.rank) {
            for (owner, &count) in counts.iter().enumerate() {
                let other_count = self.shown(other_rank, owner);
                if other_count != count {
                    let [ours, theirs] =
                        [count, other_count].map(|n| format!("{n} from rank {owner}"));
                    return Err(mismatch(call, (self.rank, ours), (other_rank, theirs)));
                }
            }
        }
        Ok(self.pieces.iter().map(|piece| piece.received.1).max().unwrap_or(0))
    }

    /// The same for an all-to-all.
    pub(super) fn agree_on_exchange(
        &mut self,
        call: Call,
        (input, output): (usize, usize),
        is_in_place: bool,
        send_counts: &[usize],
        receive_counts: &[usize],
    ) -> Result<usize> {
        let [sends, receives, from, to] = match is_in_place {
            true => ["counts", "counts", "data", "data"],
            false => ["send_counts", "receive_counts", "input", "output"],
        };
        let total = self.lay_out(call, sends, send_counts, |piece| &mut piece.sent)?;
        check_len(call, from, input, total)?;
        let total = self.lay_out(call, receives, receive_counts, |piece| &mut piece.received)?;
        check_len(call, to, output, total)?;

        self.show(call, send_counts.iter().chain(receive_counts))?;
        self.compare_counts(call, send_counts, receive_counts)
    }

    /// Checks every pair of ranks, so that all find a mismatch in the same step. Notes where each
    /// piece for this rank starts, and returns the length of the longest of all.
    fn compare_counts(&mut self, call: Call, sends: &[usize], receives: &[usize]) -> Result<usize> {
        let (size, bytes) = (self.size, |count: usize| count.saturating_mul(call.element.size));
        let shown = |this: &Self, rank, own: &[usize], skip, other: usize| match rank == this.rank {
            true => own[other],
            false => this.shown(rank, skip + other),
        };
        let mut longest = 0;
        for sender in 0..size {
            let mut start = 0usize;
            for receiver in 0..size {
                let sent = shown(self, sender, sends, 0, receiver);
                let expected = shown(self, receiver, receives, size, sender);
                if sent != expected {
                    let ours = (sender, format!("{sent} to rank {receiver}"));
                    return Err(mismatch(
                        call,
                        ours,
                        (receiver, format!("{expected} from rank {sender}")),
                    ));
                }
                if receiver == self.rank {
                    self.pieces[sender].origin = start;
                }
                (start, longest) = (start.saturating_add(bytes(sent)), longest.max(bytes(sent)));
            }
        }
        Ok(longest)
    }

    /// Puts the pieces one after another, and returns their bytes in all.
    fn lay_out(
        &mut self,
        call: Call,
        name: &str,
        counts: &[usize],
        place: impl Fn(&mut Piece) -> &mut (usize, usize),
    ) -> Result<usize> {
        let (size, given, what) = (self.size, counts.len(), call.name());
        require!(given == size, "{what}: `{name}` has {given} counts, and the group {size} ranks");
        let total = self.pieces.iter_mut().zip(counts).try_fold(0usize, |start, (piece, count)| {
            let len = count.checked_mul(call.element.size)?;
            *place(piece) = (start, len);
            start.checked_add(len)
        });
        total.ok_or_else(|| Error::Invalid(format!("{what}: the sum of `{name}` overflows")))
    }

    fn show<'a>(&mut self, call: Call, counts: impl Iterator<Item = &'a usize>) -> Result<()> {
        self.link.begin(call);
        if let Some(network) = &mut self.network {
            return network
                .show(self.link.call, &Vec::from_iter(counts.map(|&count| count as u64)));
        }
        for (number, &count) in counts.enumerate() {
            self.link.outbox(Tray::Slot).set_word(number, count);
        }
        self.link.step()
    }

    fn shown(&self, rank: usize, number: usize) -> usize {
        match &self.network {
            None => self.link.inbox(Tray::Slot, rank).word(number),
            Some(network) => network.shown(rank, number),
        }
    }

    fn with_pieces(&mut self, run: impl FnOnce(&mut Self, &[Piece]) -> Result<()>) -> Result<()> {
        let pieces = mem::take(&mut self.pieces);
        let result = run(self, &pieces);
        self.pieces = pieces;
        result
    }
}

fn mismatch(call: Call, one: (usize, String), other: (usize, String)) -> Error {
    Error::Mismatch {
        rank: one.0,
        call: format!("{call} with {}", one.1),
        other_rank: other.0,
        other_call: format!("{call} with {}", other.1),
    }
}
