//! The collectives whose pieces differ in length. A step of their own comes first, in which the
//! ranks show each other their counts.

use super::{Call, Kind, Plan, plan::check_len};
use crate::{
    Error, Result,
    error::require,
    memory::{Buffers, Memory},
};

/// The elements for each rank, and from each. An even call has none.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Counts<'a> {
    pub(crate) sent: &'a [usize],
    pub(crate) received: &'a [usize],
}

/// What checking a call needs of a transport.
pub(crate) trait Steps {
    /// Sets the call that the following steps belong to.
    fn begin(&mut self, call: Call);
    /// Shows counts to the peers, and waits until all have done so in the same call.
    fn show(&mut self, counts: &mut dyn Iterator<Item = &usize>) -> Result<()>;
    /// One of the counts that a peer has just shown.
    fn shown(&self, rank: usize, number: usize) -> usize;
}

/// What passes between this rank and one other, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Piece {
    /// The start and the length of what goes there, in this rank's input.
    pub(super) sent: (usize, usize),
    /// The same of what comes from there, in this rank's output.
    pub(super) received: (usize, usize),
    /// Where that starts in the other's input.
    pub(super) origin: usize,
}

/// A rank's piece for each rank, in the current call.
#[derive(Debug)]
pub(crate) struct Pieces {
    rank: usize,
    all: Vec<Piece>,
}

impl Pieces {
    pub(crate) fn new((rank, size): (usize, usize)) -> Self {
        Self { rank, all: vec![Piece::default(); size] }
    }

    /// Lays the pieces out in the buffers, and checks the counts against all other ranks'.
    pub(crate) fn agree<I: Memory, O: Memory>(
        &mut self,
        call: Call,
        buffers: Buffers<I, O>,
        counts: Counts<'_>,
        peers: &mut dyn Steps,
    ) -> Result<Plan<'_, I, O>> {
        let Buffers { input, output, is_in_place } = buffers;
        let lens = Buffers { input: input.len(), output: output.len(), is_in_place };
        let longest = match call.kind {
            Kind::AllGatherUneven => self.agree_on_gather(call, lens, counts.received, peers),
            _ => self.agree_on_exchange(call, lens, counts, peers),
        }?;
        Ok(Plan::uneven(call, self.rank, buffers, (&self.all, longest)))
    }

    /// Returns the length of the longest piece.
    fn agree_on_gather(
        &mut self,
        call: Call,
        Buffers { input, output, is_in_place }: Buffers<usize, usize>,
        counts: &[usize],
        peers: &mut dyn Steps,
    ) -> Result<usize> {
        let total = self.lay_out(call, "counts", counts, |piece| &mut piece.received)?;
        check_len(call, if is_in_place { "data" } else { "output" }, output, total)?;
        if !is_in_place {
            check_len(call, "input", input, self.all[self.rank].received.1)?;
        }

        peers.show(&mut counts.iter())?;
        for other_rank in (0..self.all.len()).filter(|&rank| rank != self.rank) {
            for (owner, &count) in counts.iter().enumerate() {
                let other_count = peers.shown(other_rank, owner);
                if other_count != count {
                    let [ours, theirs] =
                        [count, other_count].map(|n| format!("{n} from rank {owner}"));
                    return Err(mismatch(call, (self.rank, ours), (other_rank, theirs)));
                }
            }
        }
        Ok(self.all.iter().map(|piece| piece.received.1).max().unwrap_or(0))
    }

    /// The same for an all-to-all.
    fn agree_on_exchange(
        &mut self,
        call: Call,
        Buffers { input, output, is_in_place }: Buffers<usize, usize>,
        counts: Counts<'_>,
        peers: &mut dyn Steps,
    ) -> Result<usize> {
        let [sends, receives, from, to] = match is_in_place {
            true => ["counts", "counts", "data", "data"],
            false => ["send_counts", "receive_counts", "input", "output"],
        };
        let total = self.lay_out(call, sends, counts.sent, |piece| &mut piece.sent)?;
        check_len(call, from, input, total)?;
        let total = self.lay_out(call, receives, counts.received, |piece| &mut piece.received)?;
        check_len(call, to, output, total)?;

        peers.show(&mut counts.sent.iter().chain(counts.received))?;
        self.compare_counts(call, counts, peers)
    }

    /// Checks every pair of ranks, so that all find a mismatch in the same step. Notes where each
    /// piece for this rank starts, and returns the length of the longest of all.
    fn compare_counts(&mut self, call: Call, own: Counts<'_>, peers: &dyn Steps) -> Result<usize> {
        let (size, bytes) =
            (self.all.len(), |count: usize| count.saturating_mul(call.element.size));
        let shown = |rank, own: &[usize], skip, other: usize| match rank == self.rank {
            true => own[other],
            false => peers.shown(rank, skip + other),
        };
        let mut longest = 0;
        for sender in 0..size {
            let mut start = 0usize;
            for receiver in 0..size {
                let sent = shown(sender, own.sent, 0, receiver);
                let expected = shown(receiver, own.received, size, sender);
                if sent != expected {
                    let ours = (sender, format!("{sent} to rank {receiver}"));
                    let theirs = (receiver, format!("{expected} from rank {sender}"));
                    return Err(mismatch(call, ours, theirs));
                }
                if receiver == self.rank {
                    self.all[sender].origin = start;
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
        let (size, given, what) = (self.all.len(), counts.len(), call.name());
        require!(given == size, "{what}: `{name}` has {given} counts, and the group {size} ranks");
        let total = self.all.iter_mut().zip(counts).try_fold(0usize, |start, (piece, count)| {
            let len = count.checked_mul(call.element.size)?;
            *place(piece) = (start, len);
            start.checked_add(len)
        });
        total.ok_or_else(|| Error::Invalid(format!("{what}: the sum of `{name}` overflows")))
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
