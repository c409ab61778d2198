//! What all ranks must agree on in a call, and how that is packed into a flag line.

mod on_device;
mod plan;
mod uneven;

use std::{any::TypeId, fmt};

use crate::{DType, Element, Error, Op, Pod, Result, bf16, f16, kernels::OPS};
pub(crate) use plan::{Move, Plan, Reduction};
use uneven::Piece;
pub(crate) use uneven::{Counts, Pieces, Steps};

macro_rules! kinds {
    ($($variant:ident $name:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Kind { $($variant,)* }

        const KINDS: &[(Kind, &str)] = &[$((Kind::$variant, $name),)*];
    };
}

kinds! {
    Join "join",
    Barrier "barrier",
    Split "split",
    Broadcast "broadcast",
    AllGather "all_gather",
    AllGatherUneven "all_gather_uneven",
    Gather "gather",
    Scatter "scatter",
    AllToAll "all_to_all",
    AllToAllUneven "all_to_all_uneven",
    Reduce "reduce",
    AllReduce "all_reduce",
    ReduceScatter "reduce_scatter",
}

/// The types that are known by name. A type's place here is its code.
const NAMED: [DType; 20] = {
    use DType::*;
    [
        U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64, Bool, F8E4M3, F8E4M3Fnuz,
        F8E5M2, F8E5M2Fnuz, F8E8M0, C64, C128,
    ]
};

/// An element type. Those that aren't numbers are told apart by their size alone.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Type {
    code: u32,
    pub(crate) size: usize,
}

impl Type {
    const CODE_BITS: u32 = 21;
    const LAST_CODE: u32 = (1 << Self::CODE_BITS) - 1;

    /// The compiler folds all of this into a constant.
    #[inline(always)]
    pub(crate) fn of<T: Pod>() -> Self {
        macro_rules! find {
            ($($number:ty)*) => {
                None$(.or((TypeId::of::<T>() == TypeId::of::<$number>()).then_some(<$number>::DTYPE)))*
            };
        }
        let dtype = find!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize f16 bf16 f32 f64);
        Self::new(dtype, size_of::<T>())
    }

    /// For a type of whole bytes.
    pub(crate) fn of_dtype(dtype: DType) -> Self {
        Self::new(Some(dtype), dtype.bits() / 8)
    }

    #[inline(always)]
    fn new(dtype: Option<DType>, size: usize) -> Self {
        let code = NAMED.iter().position(|&named| Some(named) == dtype);
        let code = u32::try_from(code.unwrap_or(NAMED.len() + size)).unwrap_or(u32::MAX);
        Self { code: code.min(Self::LAST_CODE), size }
    }

    fn from_code(code: u32) -> Self {
        let place = code as usize;
        Self { code, size: NAMED.get(place).map_or_else(|| place - NAMED.len(), |d| d.bits() / 8) }
    }

    #[inline]
    pub(crate) fn dtype(self) -> Option<DType> {
        NAMED.get(self.code as usize).copied()
    }

    /// How many elements that many bytes are.
    #[inline]
    pub(crate) fn count(self, bytes: usize) -> usize {
        bytes.checked_div(self.size).unwrap_or(0)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype() {
            Some(dtype) => dtype.fmt(f),
            None => write!(f, "{}-byte values", self.size),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Call {
    pub(crate) kind: Kind,
    pub(crate) op: Op,
    pub(crate) element: Type,
    /// One part's, in a call that has parts.
    pub(crate) bytes: usize,
    pub(crate) root: usize,
    pub(crate) is_on_device: bool,
}

/// A [`Call`] in shared memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fingerprint {
    /// Five bits of kind, the parity of the call's number, whether it is on a device, four bits of
    /// operation, and the type.
    pub(crate) tag: u32,
    /// The bytes above eight bits of root. No address space has more than 56 bits.
    pub(crate) detail: u64,
}

impl Call {
    #[inline]
    pub(crate) fn plain(kind: Kind) -> Self {
        Self {
            kind,
            op: Op::Sum,
            element: Type::of::<u8>(),
            bytes: 0,
            root: 0,
            is_on_device: false,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        KINDS[self.kind as usize].1
    }

    #[inline(always)]
    pub(crate) fn reduces(self) -> bool {
        matches!(self.kind, Kind::Reduce | Kind::AllReduce | Kind::ReduceScatter)
    }

    /// With the call's `number` in it, a rank that is in another call of the same kind shows too.
    #[inline]
    pub(crate) fn fingerprint(self, number: u64) -> Fingerprint {
        Fingerprint {
            tag: (self.kind as u32) << 27
                | u32::from(number % 2 == 1) << 26
                | u32::from(self.is_on_device) << 25
                | (self.op as u32) << Type::CODE_BITS
                | self.element.code,
            detail: (self.bytes as u64) << 8 | self.root as u64,
        }
    }
}

impl Fingerprint {
    /// Checks that another rank is in the same call.
    pub(crate) fn compare(self, rank: usize, other: Self, other_rank: usize) -> Result<()> {
        let words = |call: Self| call.call().map(|call| call.to_string());
        if self == other {
            return Ok(());
        }
        Err(match (words(self), words(other)) {
            (Some(call), Some(other_call)) if call != other_call => {
                Error::Mismatch { rank, call, other_rank, other_call }
            }
            _ => Error::Corrupt { reason: format!("rank {other_rank} announced an invalid call") },
        })
    }

    /// `None` if no call has this fingerprint.
    fn call(self) -> Option<Call> {
        Some(Call {
            kind: KINDS.get((self.tag >> 27) as usize)?.0,
            op: *OPS.get((self.tag >> Type::CODE_BITS & 15) as usize)?,
            element: Type::from_code(self.tag & Type::LAST_CODE),
            bytes: usize::try_from(self.detail >> 8).ok()?,
            root: usize::try_from(self.detail & 255).ok()?,
            is_on_device: self.tag >> 25 & 1 == 1,
        })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Kind::*;
        let Self { kind, op, element, bytes, root, is_on_device } = *self;
        f.write_str(self.name())?;
        if self.reduces() {
            write!(f, " ({op})")?;
        }
        let count = element.count(bytes);
        match kind {
            Join | Barrier | Split => Ok(()),
            AllGatherUneven | AllToAllUneven => write!(f, " of {element}"),
            Broadcast | Reduce | AllReduce => write!(f, " of {count} {element}"),
            _ => write!(f, " of {count} {element} a rank"),
        }?;
        if is_on_device {
            f.write_str(" on a device")?;
        }
        if matches!(kind, Broadcast | Gather | Scatter | Reduce) {
            write!(f, " with root {root}")?;
        }
        Ok(())
    }
}
