use std::iter;

use device_backend::{
    DType::{self, BF16, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64},
    testing::{in_own_process, pattern, skip},
};
use fastrand::Rng;

use super::{
    ALIGN_FROM, Isa, Kernel, LINE, Stores, copy, copy_streaming, gap_to_line, instruction_set,
    reference::{self, mantissa_bits, mask},
    table,
};
use crate::kernels::element::{OPS, Op};

const DTYPES: [DType; 12] = [F16, BF16, F32, F64, U8, U16, U32, U64, I8, I16, I32, I64];

fn instruction_sets() -> Vec<Isa> {
    let (present, absent): (Vec<_>, _) = Isa::ALL.iter().partition(|isa| isa.is_available());
    for isa in absent {
        skip(format_args!("this CPU has no {}", Isa::name(isa)));
    }
    present
}

fn defined() -> impl Iterator<Item = (DType, Op)> {
    let pairs = DTYPES.into_iter().flat_map(|dtype| OPS.map(|op| (dtype, op)));
    pairs.filter(|&(dtype, op)| Kernel::find(dtype, op).is_some())
}

/// Bytes at a chosen distance past a line boundary, with guard bytes on both sides.
struct Guarded {
    memory: Vec<u8>,
    start: usize,
    len: usize,
}

impl Guarded {
    const GUARD: u8 = 0xa5;

    fn new(bytes: &[u8], offset: usize) -> Self {
        let mut memory = vec![Self::GUARD; bytes.len() + 8 * LINE];
        let start = gap_to_line(memory.as_mut_ptr()) + LINE + offset;
        memory[start..][..bytes.len()].copy_from_slice(bytes);
        Self { memory, start, len: bytes.len() }
    }

    fn pointer(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.start)
    }

    /// The first place, counted from the start of the bytes, that isn't `expected` or a guard.
    fn first_difference(&self, expected: &[u8]) -> Option<isize> {
        assert_eq!(expected.len(), self.len);
        let guards = iter::repeat(&Self::GUARD);
        let whole = guards.clone().take(self.start).chain(expected).chain(guards);
        let index = whole.zip(&self.memory).position(|(wanted, found)| wanted != found)?;
        Some(index.cast_signed() - self.start.cast_signed())
    }
}

/// The sources of a reduction, and its result.
struct Case {
    dtype: DType,
    op: Op,
    sources: Vec<Vec<u8>>,
    expected: Vec<u8>,
}

impl Case {
    /// `value` gives the bits for a source and an index.
    fn new(
        (dtype, op): (DType, Op),
        sources: usize,
        len: usize,
        mut value: impl FnMut(usize, usize) -> u64,
    ) -> Self {
        let size = dtype.bits() / 8;
        let skipped = if cfg!(target_endian = "big") { 8 - size } else { 0 };
        let bytes = |bits: u64| bits.to_ne_bytes().into_iter().skip(skipped).take(size);
        let mut case = Self { dtype, op, sources: vec![Vec::new(); sources], expected: Vec::new() };
        for index in 0..len {
            let values: Vec<_> = (0..sources).map(|at| value(at, index) & mask(dtype)).collect();
            for (source, &bits) in case.sources.iter_mut().zip(&values) {
                source.extend(bytes(bits));
            }
            case.expected.extend(bytes(reference::reduce(dtype, op, &values)));
        }
        case
    }

    /// Reduces into up to three targets, one of which may be a source, at random alignments.
    fn check(&self, sets: &[Isa], rng: &mut Rng) {
        let Self { dtype, op, sources, expected } = self;
        let (count, bytes) = (sources.len(), expected.len());
        for (&isa, stores) in sets.iter().flat_map(|isa| {
            [Stores::Cached, Stores::Claimed, Stores::Streaming].map(|stores| (isa, stores))
        }) {
            let mut outputs: Vec<_> = (count..count + rng.usize(0..=2)).collect();
            let blank: Vec<_> = expected.iter().map(|byte| !byte).collect();
            let before: Vec<_> =
                sources.iter().chain(iter::repeat_n(&blank, outputs.len())).collect();
            if outputs.is_empty() || rng.bool() {
                outputs.insert(rng.usize(..=outputs.len()), rng.usize(..count));
            }
            let mut offset = || [0, 16, 16, rng.usize(..LINE)][rng.usize(..4)];
            let mut buffers: Vec<_> =
                before.iter().map(|bytes| Guarded::new(bytes, offset())).collect();

            let pointers: Vec<_> = buffers.iter_mut().map(Guarded::pointer).collect();
            let from: Vec<_> = pointers[..count].iter().map(|source| source.cast_const()).collect();
            let to: Vec<_> = outputs.iter().map(|&index| pointers[index]).collect();
            let kernel = Kernel(table::find(isa, *dtype, *op).unwrap());
            // SAFETY: The CPU has `isa`, and the buffers are separate and `bytes` long.
            unsafe { kernel.run(&from, &to, bytes, stores) };

            for (index, buffer) in buffers.iter().enumerate() {
                let wanted = if outputs.contains(&index) { expected } else { before[index] };
                assert_eq!(
                    buffer.first_difference(wanted),
                    None,
                    "buffer {index}: {dtype} {op}, {count} x {bytes} bytes, {isa:?}, {stores:?}"
                );
            }
        }
    }
}

/// The extremes of an integer; or a float's zeros, subnormals, ties, infinities and NaNs.
fn special_values(dtype: DType) -> Vec<u64> {
    let sign = mask(dtype) / 2 + 1;
    let mut values = vec![0, 1, 2, 3, sign - 2, sign - 1];
    if let Some(mantissa) = mantissa_bits(dtype) {
        let normal = 1 << mantissa;
        let (one, infinity) = (sign / 2 - normal, sign - normal);
        let half_a_step = one - (mantissa as u64 + 1) * normal;
        values.extend([normal - 1, normal, one - normal, one, one + 1, half_a_step]);
        values.extend([infinity - 1, infinity, infinity + 1, infinity + normal / 2]);
    }
    values.iter().flat_map(|bits| [*bits, bits | sign]).collect()
}

/// Floats are mostly near one, so that a long fold stays finite and depends on its order.
fn random_case(pair: (DType, Op), sources: usize, len: usize, rng: &mut Rng) -> Case {
    let (dtype, _) = pair;
    let (special, sign) = (special_values(dtype), mask(dtype) / 2 + 1);
    Case::new(pair, sources, len, |_, _| match (rng.usize(..4 * sources), mantissa_bits(dtype)) {
        (0, _) => special[rng.usize(..special.len())],
        (1, _) | (_, None) => rng.u64(..),
        (_, Some(mantissa)) => {
            (sign / 2 - (3 << mantissa) + rng.u64(..4 << mantissa)) | (rng.u64(..) & sign)
        }
    })
}

fn special_pairs(pair: (DType, Op)) -> Case {
    let special = special_values(pair.0);
    let len = special.len();
    Case::new(pair, 2, len * len, |source, index| special[[index / len, index % len][source]])
}

#[test]
fn only_bitwise_operations_on_floats_and_other_types_have_no_kernel() {
    for (index, op) in OPS.into_iter().enumerate() {
        assert_eq!(op as usize, index);
        let bitwise = matches!(op, Op::BitAnd | Op::BitOr | Op::BitXor);
        for dtype in DTYPES {
            let undefined = bitwise && mantissa_bits(dtype).is_some();
            assert_eq!(Kernel::find(dtype, op).is_none(), undefined, "{dtype} {op}");
        }
        for dtype in [DType::Bool, DType::F8E4M3, DType::C64] {
            assert!(Kernel::find(dtype, op).is_none(), "{dtype} {op}");
        }
    }
}

#[test]
fn every_length_and_alignment_matches_the_reference() {
    let (sets, mut rng) = (instruction_sets(), Rng::with_seed(1));
    for pair in defined() {
        let size = pair.0.bits() / 8;
        let long: Vec<_> = (0..24).map(|_| rng.usize(2 * LINE..3 * ALIGN_FROM) / size).collect();
        for len in (0..=2 * LINE / size).chain(long) {
            random_case(pair, rng.usize(1..=5), len, &mut rng).check(&sets, &mut rng);
        }
    }
}

#[test]
fn many_sources_fold_in_order() {
    let (sets, mut rng) = (instruction_sets(), Rng::with_seed(2));
    for pair in defined() {
        for sources in [7, 16, 255, 256] {
            random_case(pair, sources, 383 * 8 / pair.0.bits(), &mut rng).check(&sets, &mut rng);
        }
    }
}

#[test]
fn every_pair_of_special_values_matches_the_reference() {
    let (sets, mut rng) = (instruction_sets(), Rng::with_seed(3));
    defined().for_each(|pair| special_pairs(pair).check(&sets, &mut rng));
}

#[test]
fn every_half_pattern_matches_the_reference() {
    let (sets, mut rng) = (instruction_sets(), Rng::with_seed(4));
    for pair in defined().filter(|(dtype, _)| matches!(dtype, F16 | BF16)) {
        // Neighbours add up to a tie.
        for sources in [1, 2] {
            Case::new(pair, sources, 1 << 16, |source, index| (index + source) as u64)
                .check(&sets, &mut rng);
        }
    }
}

#[test]
fn integer_average_is_exact_at_the_extremes() {
    let (sets, mut rng) = (instruction_sets(), Rng::with_seed(5));
    for dtype in DTYPES.into_iter().filter(|&dtype| mantissa_bits(dtype).is_none()) {
        let special = special_values(dtype);
        for sources in 1..=256 {
            // One source is off by one, which puts the mean as near a whole number as it gets.
            let value = |source, index: usize| {
                let nudge = if source == 0 { [0, 1, u64::MAX][index % 3] } else { 0 };
                special[index / 3].wrapping_add(nudge)
            };
            Case::new((dtype, Op::Average), sources, 3 * special.len(), value)
                .check(&sets, &mut rng);
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_threads_float_settings_change_nothing_and_survive() {
    use super::mxcsr::{self, DEFAULT, STATUS};

    let (sets, mut rng) = (instruction_sets(), Rng::with_seed(6));
    let cases: Vec<_> = defined().map(special_pairs).collect();
    let (flush_results, flush_inputs, round_down, round_up) = (0x8000, 0x40, 0x2000, 0x4000);
    let changed = [flush_results, flush_inputs, round_down, round_up].map(|bits| DEFAULT | bits);
    let trap_everything = 0;
    for settings in changed.into_iter().chain([trap_everything]) {
        // SAFETY: Until the default is back, only the kernels do float arithmetic.
        unsafe { mxcsr::write(settings) };
        cases.iter().for_each(|case| case.check(&sets, &mut rng));
        let after = mxcsr::read();
        // SAFETY: These are the settings that Rust assumes.
        unsafe { mxcsr::write(DEFAULT) };
        assert_eq!(after & !STATUS, settings);
    }
}

#[test]
fn copies_write_exactly_their_bytes() {
    let (sets, mut rng) = (instruction_sets(), Rng::with_seed(7));
    for len in (0..4 * LINE).chain([4096, 70_001]) {
        let bytes = pattern(len, 7);
        let mut check = |copy: &dyn Fn(*mut u8, *mut u8)| {
            let mut source = Guarded::new(&bytes, rng.usize(..LINE));
            let mut target = Guarded::new(&vec![0; len], rng.usize(..LINE));
            copy(source.pointer(), target.pointer());
            assert_eq!(target.first_difference(&bytes), None, "{len} bytes");
        };
        for stores in [Stores::Cached, Stores::Streaming] {
            // SAFETY: The buffers are separate and `len` long.
            check(&|source, target| unsafe { copy(source, target, len, stores) });
        }
        for &isa in &sets {
            // SAFETY: The CPU has `isa`, and the buffers are separate and `len` long.
            check(&|source, target| unsafe { copy_streaming(isa, source, target, len) });
        }
    }
}

#[test]
fn a_cap_only_lowers_the_instruction_set() {
    let sets = instruction_sets();
    for &isa in &sets {
        assert_eq!(Isa::best_up_to(isa.name()), isa);
    }
    for cap in ["avx512", "", "nonsense"] {
        assert_eq!(Some(&Isa::best_up_to(cap)), sets.last());
    }
}

#[test]
fn the_environment_sets_the_cap() {
    if in_own_process(|command| _ = command.env("MEMLANE_SIMD", "portable")) {
        assert_eq!(instruction_set(), "portable");
    }
}
