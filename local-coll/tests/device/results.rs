//! What the calls compute, held against the same calls on host memory.

use std::thread;

use device_backend::testing::pattern;
use local_coll::{DType, Device, Element, FallbackKind, Group, Op, bf16, f16};

use crate::{
    job::{LONG, fallback, unique_name},
    rank::{Lack, Rank, on_ranks},
};

const ROUTES: [(usize, Lack); 8] = [
    (1, Lack::Nothing),
    (2, Lack::Nothing),
    (3, Lack::Nothing),
    (4, Lack::Nothing),
    (1, Lack::Ipc),
    (3, Lack::Ipc),
    (2, Lack::Import),
    (2, Lack::Kernels),
];

fn elements<T: Element>(bytes: &[u8]) -> Vec<T> {
    let mut elements = vec![T::zeroed(); bytes.len() / size_of::<T>()];
    bytemuck::cast_slice_mut(&mut elements).copy_from_slice(bytes);
    elements
}

/// Makes every call on both kinds of memory, with parts of `part` elements.
fn compare_all(it: &mut Rank, part: usize) {
    let (rank, size) = (it.group.rank(), it.group.size());
    let (root, whole) = (part % size, part * size);
    let mut seed = rank as u64;
    let mut values = |len: usize| -> Vec<u16> {
        seed += 256;
        elements(&pattern(2 * len, seed))
    };
    macro_rules! compare {
        ($name:ident($len:expr $(=> $output:expr)? $(, $argument:expr)*)) => {
            compare!(@ $name [$(input $output)?] $len $(, $argument)*)
        };
        (@ $name:ident [] $len:expr $(, $argument:expr)*) => {{
            let mut host = values($len);
            let mut data = it.upload(bytemuck::cast_slice(&host));
            it.group.on(&it.stream).$name(&mut data, DType::U16 $(, $argument)*).unwrap();
            it.group.$name(&mut host $(, $argument)*).unwrap();
            let is_same = it.download(&data) == bytemuck::cast_slice::<_, u8>(&host);
            assert!(is_same, "{} of {part}", stringify!($name));
        }};
        (@ $name:ident [input $output:expr] $len:expr $(, $argument:expr)*) => {{
            let (from, mut to) = (values($len), values($output));
            let [input, mut output] = [&from, &to].map(|host| it.upload(bytemuck::cast_slice(host)));
            it.group.on(&it.stream).$name(&input, &mut output, DType::U16 $(, $argument)*).unwrap();
            it.group.$name(&from, &mut to $(, $argument)*).unwrap();
            for (memory, host) in [(output, to), (input, from)] {
                let is_same = it.download(&memory) == bytemuck::cast_slice::<_, u8>(&host);
                assert!(is_same, "{} of {part}", stringify!($name));
            }
        }};
    }
    let counts = |of: &dyn Fn(usize) -> usize| -> (Vec<_>, usize) {
        let counts: Vec<_> = (0..size).map(|other| of(other) % 3 * part / 2).collect();
        let total = counts.iter().sum();
        (counts, total)
    };
    let (shares, all_shares) = counts(&|other| other + 2);
    let (swaps, all_swaps) = counts(&|other| rank + other + 1);
    let (sends, all_sends) = counts(&|other| 2 * rank + other + 1);
    let (receives, all_receives) = counts(&|other| 2 * other + rank + 1);
    let (roots_whole, unused) = if rank == root { (whole, whole) } else { (part, rank % 2) };

    compare!(broadcast(part, root));
    compare!(all_gather(whole));
    compare!(all_gather_into(part => whole));
    compare!(all_gather_uneven(all_shares, &shares));
    compare!(all_gather_uneven_into(shares[rank] => all_shares, &shares));
    compare!(gather(roots_whole, root));
    compare!(gather_into(part => unused, root));
    compare!(scatter(roots_whole, root));
    compare!(scatter_into(unused => part, root));
    compare!(all_to_all(whole));
    compare!(all_to_all_into(whole => whole));
    compare!(all_to_all_uneven(all_swaps, &swaps));
    compare!(all_to_all_uneven_into(all_sends => all_receives, &sends, &receives));
    compare!(reduce(part, Op::Sum, root));
    compare!(reduce_into(part => if rank == root { part } else { unused }, Op::Max, root));
    compare!(all_reduce(part, Op::Sum));
    compare!(all_reduce_into(part => part, Op::Average));
    compare!(reduce_scatter(whole, Op::Sum));
    compare!(reduce_scatter_into(whole => part, Op::BitXor));
    it.group.on(&it.stream).barrier().unwrap();
}

#[test]
fn every_collective_matches_the_hosts_on_every_route() {
    on_ranks(&ROUTES, |mut it, lack| {
        for part in [0, 1, 1001, 70_002] {
            compare_all(&mut it, part);
        }
        let stats = it.group.stats();
        assert_eq!(stats.device_calls(), 4 * 19);
        assert_eq!(
            fallback(&stats, FallbackKind::CollectivesThroughHost).is_some(),
            matches!(lack, Lack::Ipc | Lack::Import)
        );
        assert_eq!(
            fallback(&stats, FallbackKind::CpuReductions).is_some(),
            lack != Lack::Nothing || !it.device.has_kernels()
        );
    });
}

#[test]
fn data_beyond_the_staging_block_goes_in_rounds() {
    on_ranks(&[(2, Lack::Nothing), (3, Lack::Nothing), (2, Lack::Ipc)], |mut it, lack| {
        let half = if it.device.is_host() || lack == Lack::Ipc { 2 << 20 } else { 16 << 20 };
        // Elements have two bytes, so a part is a little more than the block.
        compare_all(&mut it, half + 1001);
    });
}

/// Bits that are special as a float with that many in its mantissa, or as an integer.
fn special(bits: usize, mantissa: usize) -> [u64; 16] {
    let (sign, unit) = (1u64 << (bits - 1), 1u64 << mantissa);
    let infinity = sign - unit;
    let one = (infinity >> 1) & infinity;
    let positive = [0, 1, unit - 1, one, one + 1, infinity - 1, infinity, sign - 1];
    std::array::from_fn(|at| positive[at / 2] | if at % 2 == 0 { 0 } else { sign })
}

fn compare_bits<T: Element>(it: &mut Rank, mantissa: Option<usize>) {
    use Op::*;
    let (rank, width) = (it.group.rank(), size_of::<T>());
    let special = special(8 * width, mantissa.unwrap_or(3));
    // Every triple of special values, then values of like size, whose sums round, then any.
    let mut bytes = pattern(width * 12_003, rank as u64);
    for (at, element) in bytes.chunks_mut(width).enumerate().take(8192) {
        let value = match at {
            ..4096 => special[at >> (4 * (rank % 3)) & 15],
            _ => special[6] ^ fastrand::u64(..) & (special[4] * 4 + 3) | special[at & rank & 1],
        };
        element.copy_from_slice(&value.to_le_bytes()[..width]);
    }
    let (input, host) = (it.upload(&bytes), elements::<T>(&bytes));
    let ops = [Sum, Product, Min, Max, Average, BitAnd, BitOr, BitXor];
    for op in ops.into_iter().take(if mantissa.is_some() { 5 } else { 8 }) {
        let mut expected = host.clone();
        it.group.all_reduce(&mut expected, op).unwrap();
        // The second is aligned to its elements only, which rules vector stores out.
        for mut output in it.device.alloc(2 * bytes.len()).unwrap().split(bytes.len()).unwrap() {
            it.group.on(&it.stream).all_reduce_into(&input, &mut output, T::DTYPE, op).unwrap();
            let (found, expected) = (it.download(&output), bytemuck::cast_slice(&expected));
            let wrong = found.iter().zip::<&[u8]>(expected).position(|(a, b)| a != b);
            assert_eq!(wrong.map(|at| at / width), None, "{op} of {}", T::DTYPE);
        }
    }
}

#[test]
fn every_type_and_operation_has_the_hosts_bits() {
    on_ranks(&[ROUTES[0], ROUTES[1], ROUTES[2], ROUTES[3], (3, Lack::Kernels)], |mut it, _| {
        macro_rules! each {
            ($($type:ty: $mantissa:expr),*) => { $(compare_bits::<$type>(&mut it, $mantissa);)* };
        }
        each!(f16: Some(10), bf16: Some(7), f32: Some(23), f64: Some(52));
        each!(u8: None, u16: None, u32: None, u64: None, i8: None, i16: None, i32: None, i64: None);
    });
}

#[test]
fn ranks_may_be_threads() {
    let (name, device) = (unique_name(), Device::auto().unwrap());
    let play = |rank: u8| {
        let mut group = Group::builder(&name, rank.into(), 3).timeout(LONG).join().unwrap();
        let (stream, mut data) = (device.stream().unwrap(), device.alloc(3).unwrap());
        stream.write(&mut data, &[rank; 3]).unwrap();
        group.on(&stream).all_gather(&mut data, DType::F8E4M3).unwrap();
        let mut found = [9; 3];
        stream.read(&data, &mut found).unwrap();
        assert_eq!(
            (found, fallback(&group.stats(), FallbackKind::CollectivesThroughHost)),
            ([0, 1, 2], None)
        );
    };
    thread::scope(|scope| (0..3).for_each(|rank| _ = scope.spawn(move || play(rank))));
}
