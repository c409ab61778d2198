//! Each collective's arguments, checked and turned into a move or a reduction.

use device_backend::Stream;

use super::{
    super::{
        Engine, Link,
        calls::{check_len, kernel_of},
    },
    rounds::{Fold, Move},
};
use crate::{
    Result,
    call::{Call, Kind},
    device::{Readable, Regions, Writable},
};

/// Of an uneven call: the elements for each rank, and from each.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Counts<'a> {
    pub(crate) sent: &'a [usize],
    pub(crate) received: &'a [usize],
}

impl Engine {
    /// Only the network route takes host memory here, which has no `stream`.
    pub(crate) fn on_regions(
        &mut self,
        call: Call,
        stream: Option<&Stream>,
        regions: Regions<'_>,
        counts: Counts<'_>,
    ) -> Result<()> {
        match call.kind {
            Kind::Reduce | Kind::AllReduce | Kind::ReduceScatter => {
                self.reduce_regions(call, stream, regions)
            }
            Kind::AllGatherUneven | Kind::AllToAllUneven => {
                self.move_uneven_regions(call, stream, regions, counts)
            }
            Kind::Scatter | Kind::AllToAll => self.deal_regions(call, stream, regions),
            _ => self.share_regions(call, stream, regions),
        }?;
        if call.is_on_device {
            self.member().counters.device_calls.add_one();
        }
        Ok(())
    }

    /// A broadcast, a gather or an allgather.
    fn share_regions(
        &mut self,
        call: Call,
        stream: Option<&Stream>,
        regions: Regions<'_>,
    ) -> Result<()> {
        let Regions { mut input, mut output, is_in_place } = regions;
        let (rank, size, is_broadcast) = (self.rank, self.size, call.kind == Kind::Broadcast);
        let is_root = rank == call.root;
        let is_sender = match call.kind {
            Kind::Broadcast => is_root,
            Kind::Gather => !is_root,
            _ => true,
        };
        if is_sender && matches!(call.kind, Kind::Broadcast | Kind::Gather) {
            output = Writable::EMPTY;
        } else if !is_broadcast && is_in_place {
            input = input.nth(rank, self.part_of(call, input.len())?);
        } else if !is_broadcast {
            check_len(call, "output", output.len(), input.len().saturating_mul(size))?;
        }
        let len = input.len();
        self.begin(call, len)?;
        let plan = Move {
            is_in_place,
            longest: len,
            common: Some(input.only_if(is_sender)),
            outgoing: &|_| input,
            incoming: &|from| match is_broadcast {
                true => output.only_if(from == call.root),
                false => output.nth(from, len),
            },
        };
        Self::carry_regions(
            (&mut self.link, &mut self.device, &mut self.network),
            call,
            stream,
            &plan,
        )
    }

    /// A scatter or an all-to-all.
    fn deal_regions(
        &mut self,
        call: Call,
        stream: Option<&Stream>,
        regions: Regions<'_>,
    ) -> Result<()> {
        let Regions { mut input, mut output, is_in_place } = regions;
        let (rank, size, is_scatter) = (self.rank, self.size, call.kind == Kind::Scatter);
        if !is_scatter {
            check_len(call, "output", output.len(), input.len())?;
        } else if rank != call.root {
            input = Readable::EMPTY;
        } else if is_in_place {
            output = output.nth(rank, self.part_of(call, input.len())?);
        } else {
            check_len(call, "input", input.len(), output.len().saturating_mul(size))?;
        }
        let len = if is_scatter { output.len() } else { self.part_of(call, input.len())? };
        self.begin(call, len)?;
        let plan = Move {
            is_in_place,
            longest: len,
            common: None,
            outgoing: &|to| input.nth(to, len),
            incoming: &|from| match is_scatter {
                true => output.only_if(from == call.root),
                false => output.nth(from, len),
            },
        };
        Self::carry_regions(
            (&mut self.link, &mut self.device, &mut self.network),
            call,
            stream,
            &plan,
        )
    }

    fn move_uneven_regions(
        &mut self,
        call: Call,
        stream: Option<&Stream>,
        Regions { input, output, is_in_place }: Regions<'_>,
        Counts { sent, received }: Counts<'_>,
    ) -> Result<()> {
        let lens = (input.len(), output.len());
        let (longest, common) = if call.kind == Kind::AllGatherUneven {
            let longest = self.agree_on_gather(call, lens, is_in_place, received)?;
            let (start, len) = self.pieces[self.rank].received;
            (longest, Some(if is_in_place { input.part(start, len) } else { input }))
        } else {
            (self.agree_on_exchange(call, lens, is_in_place, sent, received)?, None)
        };
        let pieces = &self.pieces;
        let plan = Move {
            is_in_place,
            longest,
            common,
            outgoing: &|to| common.unwrap_or(input.part(pieces[to].sent.0, pieces[to].sent.1)),
            incoming: &|from| output.part(pieces[from].received.0, pieces[from].received.1),
        };
        Self::carry_regions(
            (&mut self.link, &mut self.device, &mut self.network),
            call,
            stream,
            &plan,
        )
    }

    fn reduce_regions(
        &mut self,
        call: Call,
        stream: Option<&Stream>,
        regions: Regions<'_>,
    ) -> Result<()> {
        let Regions { input, mut output, is_in_place } = regions;
        let (rank, mut len) = (self.rank, input.len());
        if call.kind == Kind::ReduceScatter {
            len = self.part_of(call, len)?;
            if is_in_place {
                output = output.nth(rank, len);
            }
        }
        if call.kind == Kind::Reduce && rank != call.root {
            output = Writable::EMPTY;
        } else {
            check_len(call, "output", output.len(), len)?;
        }
        self.begin(call, len)?;
        let (kernel, dtype) = kernel_of(call)?;
        let fold = Fold { kernel, dtype, op: call.op };
        if let Some(network) = &mut self.network {
            stream.map_or(Ok(()), |stream| network.wait_for(call, stream))?;
            let Link { call: fingerprint, member, .. } = &self.link;
            return network.reduce((call, *fingerprint), fold, (input, output), &member.counters);
        }
        Self::in_rounds(&mut self.link, &mut self.device, (call, stream), |it| match call.kind {
            Kind::AllReduce => it.all_reduce(fold, input, output),
            Kind::Reduce => it.reduce_whole(fold, input, output),
            _ => it.reduce_scatter(fold, input, output),
        })
    }
}
