//! What a job can be told to time. `mpi_rank.c` repeats the names and the constants.

pub(crate) const BYTES: [usize; 6] = [8, 1 << 10, LARGE, 256 << 10, 4 << 20, MOST_BYTES];
pub(crate) const MOST_BYTES: usize = 64 << 20;

/// From this many bytes up, each call is timed alone, between writing its input and reading its
/// result. Smaller ones are timed in batches.
pub(crate) const LARGE: usize = 16 << 10;
/// The back-to-back calls of a batch.
pub(crate) const BATCH: usize = 256;
/// A batch goes round this many buffers, so each is summed in place only 16 times and stays finite.
pub(crate) const RING: usize = 16;
/// The elements of a cache line, on which each of those buffers starts.
pub(crate) const LINE: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Barrier,
    AllReduce,
    AllReduceShared,
    AllGather,
    Broadcast,
    ReduceScatter,
    AllToAll,
    /// A message from rank 0 to rank 1, and then one back.
    RoundTrip,
    /// In device memory, and only in place.
    DeviceAllReduce,
}

impl Operation {
    pub(crate) const WITH_DATA: [Self; 6] = [
        Self::AllReduce,
        Self::AllReduceShared,
        Self::AllGather,
        Self::Broadcast,
        Self::ReduceScatter,
        Self::AllToAll,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::AllReduce => "allreduce",
            Self::AllReduceShared => "allreduce-shared",
            Self::AllGather => "allgather",
            Self::Broadcast => "broadcast",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllToAll => "alltoall",
            Self::RoundTrip => "round-trip",
            Self::DeviceAllReduce => "device-allreduce",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::WITH_DATA
            .into_iter()
            .chain([Self::Barrier, Self::RoundTrip, Self::DeviceAllReduce])
            .find(|it| it.name() == name)
    }

    /// What an MPI job can do in its stead. MPI's two reduce-scatters have different algorithms.
    pub(crate) fn names_in_mpi(self) -> Vec<&'static str> {
        match self {
            Self::AllReduceShared => vec![Self::AllReduce.name()],
            Self::ReduceScatter => vec![self.name(), "reduce-scatter-v"],
            _ => vec![self.name()],
        }
    }

    pub(crate) fn can_be_out_of_place(self) -> bool {
        !matches!(self, Self::Barrier | Self::Broadcast | Self::RoundTrip | Self::DeviceAllReduce)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub(crate) operation: Operation,
    /// The `f32`s of the longer of a rank's input and its result.
    pub(crate) whole: usize,
}

impl Work {
    pub(crate) fn new(operation: Operation, bytes: usize, ranks: usize) -> Self {
        use Operation::{AllGather, AllToAll, ReduceScatter};
        let parts =
            if matches!(operation, AllGather | ReduceScatter | AllToAll) { ranks } else { 1 };
        Self { operation, whole: (bytes / size_of::<f32>()).next_multiple_of(parts) }
    }

    pub(crate) fn bytes(self) -> usize {
        self.whole * size_of::<f32>()
    }
}
