//! One process of a case in device memory. The same code times and checks both sides.

use std::time::{Duration, Instant};

use local_coll::Group;
use memmap2::MmapMut;

use super::{all_reduce::GroupOnDevice, round_trip::Channels};
use crate::{
    Result,
    coll::{
        data::{Data, expect, floats},
        job::{self, TIMEOUT},
        work::{LARGE, MOST_BYTES, Operation, Work},
    },
    raw::{Flags, IpcRoute, Nccl},
};

pub(super) const CHANNELS: &str = "channels";
pub(super) const RAW_IPC: &str = "raw-ipc";
pub(super) const GROUP: &str = "group";
pub(super) const RAW_NCCL: &str = "raw-nccl";

/// Small messages make this many round trips back to back, and the last is checked.
const BATCH: u32 = 16;

/// A rank's part in one side, with an input and a result on the device. Every method blocks.
pub(super) trait Side {
    /// Sets the input, and with it the length of the calls that follow.
    fn write(&mut self, bytes: &[u8]) -> Result;
    /// What is timed.
    fn call(&mut self, len: usize) -> Result;
    /// Fetches the result.
    fn read(&mut self, bytes: &mut [u8]) -> Result;
}

/// Takes the socket's name, which is also the group's, the side, the flags' descriptor, and the rank.
pub(crate) fn serve(arguments: &[String]) -> Result {
    let [socket, side, flags, rank] = arguments else {
        return Err("a rank takes four words".into());
    };
    let rank = rank.parse()?;
    let flags = Flags::open(flags.parse()?, rank, TIMEOUT)?;
    obey(socket, side, &flags).map_err(|error| format!("rank {rank}: {error}").into())
}

fn obey(socket: &str, side: &str, flags: &Flags) -> Result {
    let (rank, ranks) = (flags.rank(), flags.ranks());
    let join = || Group::builder(socket, rank, ranks).timeout(TIMEOUT).join_timeout(TIMEOUT).join();
    let ours = env!("CARGO_PKG_VERSION").to_owned();
    let (version, side): (String, Box<dyn Side>) = match side {
        CHANNELS => (ours, Box::new(Channels::new(&join()?)?)),
        GROUP => (ours, Box::new(GroupOnDevice::new(join()?)?)),
        RAW_IPC => {
            let route = IpcRoute::new(flags, MOST_BYTES)?;
            (route.card.version()?, Box::new(route))
        }
        RAW_NCCL => (Nccl::version()?, Box::new(Nccl::join(flags, MOST_BYTES)?)),
        _ => return Err(format!("an unknown side, {side:?}").into()),
    };
    let host = MmapMut::map_anon(MOST_BYTES)?;
    let mut this = Rank { side, flags, data: Data::new(ranks), host };
    job::obey(socket, rank, &version, |order| {
        let [name, whole, _, lead_in, repeats] = order.split(' ').collect::<Vec<_>>()[..] else {
            return Err(format!("an unknown order, {order:?}").into());
        };
        let operation = Operation::named(name).ok_or("an unknown operation")?;
        this.sample(Work { operation, whole: whole.parse()? }, lead_in.parse()?, repeats.parse()?)
            .map_err(|error| format!("{order}: {error}").into())
    })
}

struct Rank<'a> {
    side: Box<dyn Side + 'a>,
    flags: &'a Flags,
    data: Data,
    host: MmapMut,
}

impl Rank<'_> {
    /// A call's mean, in microseconds.
    fn sample(&mut self, work: Work, lead_in: u32, repeats: u32) -> Result<f64> {
        (0..lead_in).try_for_each(|_| self.checked_calls(work).map(drop))?;
        let total: Duration = (0..repeats).map(|_| self.checked_calls(work)).sum::<Result<_>>()?;
        Ok(total.as_secs_f64() * 1e6 / f64::from(repeats))
    }

    fn checked_calls(&mut self, work: Work) -> Result<Duration> {
        let Self { side, flags, data, host } = self;
        let (rank, whole, len) = (flags.rank(), work.whole, work.bytes());
        let is_trip = work.operation == Operation::RoundTrip;
        // An allreduce overwrites its input, so each is timed alone.
        let calls = if is_trip && len < LARGE { BATCH } else { 1 };
        data.next_turn();
        data.fill(rank, &mut floats(host)[..whole]);
        side.write(&host[..len])?;

        flags.meet()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| side.call(len))?;
        let time = start.elapsed();
        // Processes take turns on a GPU, so an early check would hold up another's timed work.
        flags.meet()?;

        side.read(&mut host[..len])?;
        let period = if is_trip { data.input(1 - rank, 0) } else { data.sum(0) };
        expect(&floats(host)[..whole], period)?;
        Ok(time / calls)
    }
}
