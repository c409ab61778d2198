//! Copies between buffers and spans of the caller's own device memory.

use std::sync::Arc;

use device_backend::{DeviceBuffer, DeviceBufferMut, Stream, drop_later};

use crate::{
    Buffer, BufferId, Error, Failed, Result, Store, Tier,
    runtime::{Runtime, reply_to},
    scheduler::{Command, Via},
    space::footprint,
    state::Goal,
    transfer::{
        exchange::{Exchange, Spans},
        scatter::Scatter,
    },
};

/// A copy that hands the caller's memory back when it ends, in success or failure.
pub type Transfer<T> = device_backend::Pending<T, Failed<T>>;

/// A gather holds room for at most this much at once, so that any amount can flow through the host.
const MOST_HELD: u64 = 64 << 20;

/// # Spans of your own memory
///
/// A server that owns its tensors, as for a KV cache, copies buffers out of and into them with no
/// lease and no device budget. `spans[i]` lists the pieces of `buffers[i]`, end to end, from any
/// number of allocations. Make pieces with [`DeviceMemory::split`](crate::DeviceMemory::split) or
/// [`DeviceMemory::from_raw`](crate::DeviceMemory::from_raw).
///
/// Both calls start once the work that is queued on `stream` has ended. They run on the store's own
/// streams, one for each direction, and hand the pieces back when nothing touches them any more.
impl Store {
    /// Replaces the buffers' contents with the bytes in the spans.
    ///
    /// The bytes go to the host, or to disk if the host can't hold them. The transfer ends as soon
    /// as the spans have been read. If it fails, each buffer holds its old bytes, the new ones or
    /// no data.
    pub fn gather<'a, D: DeviceBuffer + Send + 'static>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        spans: Vec<Vec<D>>,
        stream: &Stream,
    ) -> Transfer<Vec<Vec<D>>> {
        self.exchange(buffers, spans, stream, |runtime, named, exchange| {
            if let Some(id) = exchange.repeated() {
                return exchange.fail(Error::Invalid(format!("{id} is named twice in one gather")));
            }
            let command = |(tier, buffers)| {
                let (via, exchange) = (Some(Via::Spans(exchange.clone())), exchange.clone());
                let reply = reply_to(move |_, outcome| {
                    outcome.err().into_iter().for_each(|it| exchange.fail(it))
                });
                Command { goal: Goal::Fill(tier), buffers, via, reply }
            };
            let commands: Vec<_> = batches(runtime, &named).into_iter().map(command).collect();
            runtime.update(|scheduler| {
                commands.into_iter().for_each(|command| scheduler.submit(command))
            });
        })
    }

    /// Copies the buffers into the spans, from whichever tier is fastest. The buffers keep their
    /// copies. A buffer that is read from disk twice in a short time also gets a copy on the host.
    ///
    /// When the transfer has ended, work on any stream sees the bytes. If it fails, the spans hold
    /// unspecified bytes.
    pub fn scatter<'a, D: DeviceBufferMut + Send + 'static>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        spans: Vec<Vec<D>>,
        stream: &Stream,
    ) -> Transfer<Vec<Vec<D>>> {
        self.exchange(buffers, spans, stream, |runtime, named, exchange| {
            let (buffers, spans): (_, Vec<_>) =
                named.into_iter().map(|it| (it.id, it.spans)).unzip();
            runtime.borrow(buffers, Some(Via::Spans(exchange.clone())), move |borrowed| {
                let borrowed = match borrowed {
                    Ok(borrowed) => borrowed,
                    Err(error) => return exchange.fail(error),
                };
                let scatter = Arc::new(Scatter { borrowed, exchange: exchange.clone() });
                exchange.ready.when_open(move |ready| match ready {
                    Ok(()) => scatter.start(&spans),
                    Err(error) => scatter.exchange.fail(error),
                });
            });
        })
    }

    fn exchange<'a, D: DeviceBuffer + Send + 'static>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        pieces: Vec<Vec<D>>,
        stream: &Stream,
        submit: impl FnOnce(&Arc<Runtime>, Vec<Named>, Arc<Exchange>),
    ) -> Transfer<Vec<Vec<D>>> {
        let named = match pair_up(self.runtime(), buffers.into_iter().collect(), &pieces, stream) {
            Ok(named) => named,
            Err(error) => return Transfer::ready(Err(Failed::new(error, pieces))),
        };
        let (transfer, completer) = Transfer::channel();
        let spans = named.iter().map(|it| (it.id, it.spans.clone())).collect();
        let exchange = Exchange::new(spans, stream, |outcome| {
            if completer.is_detached() {
                // Freeing them could stall the thread that ends the last copy.
                return drop_later(pieces);
            }
            completer.complete(match outcome {
                Ok(()) => Ok(pieces),
                Err(error) => Err(Failed::new(error, pieces)),
            });
        });
        submit(self.runtime(), named, exchange);
        transfer
    }
}

/// A buffer of the call, with its spans.
struct Named {
    id: BufferId,
    len: usize,
    spans: Spans,
}

/// Checks the arguments, and orders `stream` behind earlier work on the pieces.
fn pair_up<D: DeviceBuffer>(
    runtime: &Arc<Runtime>,
    buffers: Vec<&Buffer>,
    pieces: &[Vec<D>],
    stream: &Stream,
) -> Result<Vec<Named>> {
    runtime.check_stream(stream)?;
    if buffers.len() != pieces.len() {
        let (buffers, lists) = (buffers.len(), pieces.len());
        return Err(Error::Invalid(format!(
            "there are {buffers} buffers, but {lists} lists of spans"
        )));
    }
    let ids = runtime.ids(buffers.iter().copied())?;
    let pair = |((id, buffer), pieces): ((BufferId, &Buffer), &Vec<D>)| {
        for piece in pieces {
            runtime.check_device(piece.device(), "a span")?;
            piece.order_on(stream)?;
        }
        let spans: Spans = pieces.iter().map(|piece| (piece.ptr(), piece.len())).collect();
        match (buffer.len(), spans.iter().map(|span| span.1).fold(0, usize::saturating_add)) {
            (len, total) if len == total => Ok(Named { id, len, spans }),
            (len, total) => {
                Err(Error::Invalid(format!("{id} has {len} bytes, but its spans have {total}")))
            }
        }
    };
    ids.into_iter().zip(buffers).zip(pieces).map(pair).collect()
}

/// Divides a gather into requests that each fit the host, and one for what never can.
fn batches(runtime: &Runtime, named: &[Named]) -> Vec<(Tier, Vec<BufferId>)> {
    let budget = runtime.host_budget;
    let (mut batches, mut too_large, mut held) = (Vec::<(_, Vec<_>)>::new(), Vec::new(), 0);
    for it in named {
        let room = footprint(it.len as u64);
        match batches.last_mut() {
            _ if room > budget && runtime.disk.can_spill() => too_large.push(it.id),
            Some((_, batch)) if held + room <= MOST_HELD.min(budget / 2) => {
                batch.push(it.id);
                held += room;
            }
            _ => {
                batches.push((Tier::Host, vec![it.id]));
                held = room;
            }
        }
    }
    batches.extend((!too_large.is_empty()).then_some((Tier::File, too_large)));
    batches
}
