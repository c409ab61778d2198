//! One collective on the caller's memory, as a value that any thread can run. Those that only move data count
//! in bytes.

use std::time::Duration;

use device_backend::{DType, Stream};
use local_coll::{Group, Op, bf16, f16};
use pyo3::prelude::*;

use super::memory::CallerMemory;
use crate::{
    device::seconds,
    dtype,
    error::{Result, invalid},
};

/// Evaluates `$call` with `$T` as the Rust type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $call:expr) => {
        with_element!($dtype, $T => $call; F16 f16, BF16 bf16, F32 f32, F64 f64, U8 u8, U16 u16,
            U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64)
    };
    ($dtype:expr, $T:ident => $call:expr; $($name:ident $type:ty),*) => {
        match $dtype {
            $(DType::$name => {
                type $T = $type;
                $call
            })*
            other => return Err(invalid(format!("{other} can't be reduced"))),
        }
    };
}

/// An operation, and the type that it works on.
#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Operation(DType, Op);

#[pymethods]
impl Operation {
    #[new]
    fn new(dtype: &str, name: &str) -> Result<Self> {
        let op = match name {
            "sum" => Op::Sum,
            "product" => Op::Product,
            "min" => Op::Min,
            "max" => Op::Max,
            "average" => Op::Average,
            "and" => Op::BitAnd,
            "or" => Op::BitOr,
            "xor" => Op::BitXor,
            _ => return Err(invalid(format!("there is no reduction {name:?}"))),
        };
        Ok(Self(dtype::by_name(dtype)?, op))
    }
}

#[derive(Clone)]
enum Kind {
    Barrier(Option<Duration>),
    AllReduce(DType, Op),
    Reduce(DType, Op, usize),
    ReduceScatter(DType, Op),
    Broadcast(usize),
    Gather(usize),
    Scatter(usize),
    AllGatherInPlace,
    AllGather,
    AllGatherUneven(Vec<usize>),
    AllToAll(Vec<usize>, Vec<usize>),
}

/// A call that works in place has only an output.
#[pyclass(frozen, module = "memlane._native")]
#[derive(Clone)]
pub(crate) struct Collective {
    kind: Kind,
    input: CallerMemory,
    output: CallerMemory,
}

#[pymethods]
impl Collective {
    #[staticmethod]
    fn barrier(timeout: Option<f64>) -> Result<Self> {
        Ok(Self::in_place(Kind::Barrier(timeout.map(seconds).transpose()?), CallerMemory::NONE))
    }

    #[staticmethod]
    pub(super) fn all_reduce(data: CallerMemory, how: &Operation) -> Self {
        Self::in_place(Kind::AllReduce(how.0, how.1), data)
    }

    #[staticmethod]
    fn reduce(data: CallerMemory, how: &Operation, root: usize) -> Self {
        Self::in_place(Kind::Reduce(how.0, how.1, root), data)
    }

    #[staticmethod]
    fn broadcast(data: CallerMemory, root: usize) -> Self {
        Self::in_place(Kind::Broadcast(root), data)
    }

    #[staticmethod]
    fn all_gather_in_place(data: CallerMemory) -> Self {
        Self::in_place(Kind::AllGatherInPlace, data)
    }

    #[staticmethod]
    fn reduce_scatter(input: CallerMemory, output: CallerMemory, how: &Operation) -> Result<Self> {
        Self::apart(Kind::ReduceScatter(how.0, how.1), input, output)
    }

    #[staticmethod]
    fn gather(input: CallerMemory, output: CallerMemory, root: usize) -> Result<Self> {
        Self::apart(Kind::Gather(root), input, output)
    }

    #[staticmethod]
    fn scatter(input: CallerMemory, output: CallerMemory, root: usize) -> Result<Self> {
        Self::apart(Kind::Scatter(root), input, output)
    }

    /// With no `counts`, the parts are equal.
    #[staticmethod]
    fn all_gather(input: CallerMemory, output: CallerMemory, counts: Vec<usize>) -> Result<Self> {
        let is_even = counts.iter().all(|&count| count == input.len);
        Self::apart(
            if is_even { Kind::AllGather } else { Kind::AllGatherUneven(counts) },
            input,
            output,
        )
    }

    /// Always the uneven call: a rank whose own parts are equal can't tell that the others' are.
    #[staticmethod]
    fn all_to_all(
        input: CallerMemory,
        output: CallerMemory,
        sent: Vec<usize>,
        received: Vec<usize>,
    ) -> Result<Self> {
        Self::apart(Kind::AllToAll(sent, received), input, output)
    }
}

impl Collective {
    fn in_place(kind: Kind, output: CallerMemory) -> Self {
        Self { kind, input: CallerMemory::NONE, output }
    }

    fn apart(kind: Kind, input: CallerMemory, output: CallerMemory) -> Result<Self> {
        input.check_apart(output).map(|()| Self { kind, input, output })
    }

    /// With a stream, the memory is its device's.
    pub(super) fn run(&self, group: &mut Group, stream: Option<&Stream>) -> Result<()> {
        match (stream, &self.kind) {
            (Some(stream), kind) if !matches!(kind, Kind::Barrier(_)) => {
                self.on_device(group, stream)
            }
            _ => self.on_host(group),
        }
    }

    fn on_host(&self, group: &mut Group) -> Result<()> {
        let (input, mut output) = (self.input, self.output);
        Ok(match self.kind {
            Kind::Barrier(timeout) => group.within(timeout.unwrap_or(group.timeout())).barrier(),
            Kind::AllReduce(dtype, op) => {
                with_element!(dtype, T => group.all_reduce(output.slice_mut::<T>()?, op))
            }
            Kind::Reduce(dtype, op, root) => {
                with_element!(dtype, T => group.reduce(output.slice_mut::<T>()?, op, root))
            }
            Kind::ReduceScatter(dtype, op) => with_element!(dtype, T => {
                group.reduce_scatter_into(input.slice::<T>()?, output.slice_mut()?, op)
            }),
            Kind::Broadcast(root) => group.broadcast(output.slice_mut::<u8>()?, root),
            Kind::Gather(root) => {
                group.gather_into(input.slice::<u8>()?, output.slice_mut()?, root)
            }
            Kind::Scatter(root) => {
                group.scatter_into(input.slice::<u8>()?, output.slice_mut()?, root)
            }
            Kind::AllGatherInPlace => group.all_gather(output.slice_mut::<u8>()?),
            Kind::AllGather => group.all_gather_into(input.slice::<u8>()?, output.slice_mut()?),
            Kind::AllGatherUneven(ref counts) => {
                group.all_gather_uneven_into(input.slice::<u8>()?, output.slice_mut()?, counts)
            }
            Kind::AllToAll(ref sent, ref received) => group.all_to_all_uneven_into(
                input.slice::<u8>()?,
                output.slice_mut()?,
                sent,
                received,
            ),
        }?)
    }

    fn on_device(&self, group: &mut Group, stream: &Stream) -> Result<()> {
        let (input, output) = (&self.input.on(stream), &mut self.output.on(stream));
        let (mut group, bytes) = (group.on(stream), DType::U8);
        Ok(match self.kind {
            Kind::Barrier(_) => group.barrier(),
            Kind::AllReduce(dtype, op) => group.all_reduce(output, dtype, op),
            Kind::Reduce(dtype, op, root) => group.reduce(output, dtype, op, root),
            Kind::ReduceScatter(dtype, op) => group.reduce_scatter_into(input, output, dtype, op),
            Kind::Broadcast(root) => group.broadcast(output, bytes, root),
            Kind::Gather(root) => group.gather_into(input, output, bytes, root),
            Kind::Scatter(root) => group.scatter_into(input, output, bytes, root),
            Kind::AllGatherInPlace => group.all_gather(output, bytes),
            Kind::AllGather => group.all_gather_into(input, output, bytes),
            Kind::AllGatherUneven(ref counts) => {
                group.all_gather_uneven_into(input, output, bytes, counts)
            }
            Kind::AllToAll(ref sent, ref received) => {
                group.all_to_all_uneven_into(input, output, bytes, sent, received)
            }
        }?)
    }
}
