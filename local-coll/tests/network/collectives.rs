//! What the collectives compute, held against a group of the same ranks in shared memory.

use std::thread;

use bytemuck::cast_slice;
use device_backend::testing::{Gate, pattern};
use local_coll::{DType, Element, Error, FallbackKind, Group, Op, Route, bf16, f16};

use crate::{
    BRIEF, CHUNK, assert_fails,
    cluster::{Node, SOON, each_cluster, few_on_gpu, is_on_gpu, on_hosts},
    job::{LONG, assert_works, fallback, finish},
    side::{download, upload},
    stand_in::Quirk,
};

fn oracle(node: &Node) -> Group {
    let name = format!("{}-oracle", node.me.name);
    Group::builder(name, node.me.rank, node.me.size).timeout(LONG).join().unwrap()
}

/// Makes one call in shared memory, and then over the network on host and on device memory.
macro_rules! compare {
    ($it:ident.$name:ident($len:expr $(, $argument:expr)*)) => {{
        let mut expected = $it.values($len);
        let (mut host, stream) = (expected.clone(), &$it.node.stream);
        let mut data = upload(stream, cast_slice(&host));
        $it.oracle.$name(&mut expected $(, $argument)*).unwrap();
        $it.group.$name(&mut host $(, $argument)*).unwrap();
        $it.group.on(stream).$name(&mut data, DType::U32 $(, $argument)*).unwrap();
        let what = format!("{} of {}", stringify!($name), host.len());
        assert!(host == expected, "{what} on the host");
        assert!(download(stream, &data) == cast_slice::<_, u8>(&expected), "{what} on the device");
    }};
    ($it:ident.$name:ident($len:expr => $output:expr $(, $argument:expr)*)) => {{
        let (from, mut expected) = ($it.values($len), $it.values($output));
        let (mut host, stream) = (expected.clone(), &$it.node.stream);
        let [input, mut output] = [&from, &host].map(|host| upload(stream, cast_slice(host)));
        $it.oracle.$name(&from, &mut expected $(, $argument)*).unwrap();
        $it.group.$name(&from, &mut host $(, $argument)*).unwrap();
        $it.group.on(stream).$name(&input, &mut output, DType::U32 $(, $argument)*).unwrap();
        let what = format!("{} of {}", stringify!($name), from.len());
        assert!(host == expected, "{what} on the host");
        assert!(download(stream, &output) == cast_slice::<_, u8>(&expected), "{what} on the device");
        assert!(download(stream, &input) == cast_slice::<_, u8>(&from), "{what} wrote its input");
    }};
}

struct Comparison<'a> {
    node: &'a Node<'a>,
    group: Group,
    oracle: Group,
    seed: u64,
}

impl<'a> Comparison<'a> {
    fn new(node: &'a Node, group: Group) -> Self {
        assert_eq!(group.stats().route(), Route::Network);
        Self { node, oracle: oracle(node), seed: group.rank() as u64, group }
    }

    fn values(&mut self, len: usize) -> Vec<u32> {
        self.seed += 256;
        bytemuck::pod_collect_to_vec(&pattern(4 * len, self.seed))
    }

    /// Makes every call in one of its forms, with parts of `part` elements.
    fn every_call(&mut self, part: usize, is_in_place: bool) {
        let (rank, size, it) = (self.group.rank(), self.group.size(), self);
        let (root, whole) = (part % size, part * size);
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

        compare!(it.broadcast(whole, root));
        compare!(it.all_to_all_uneven_into(all_sends => all_receives, &sends, &receives));
        // The library has the first, and lacks the second.
        let ops = [Op::Sum, Op::BitXor];
        if is_in_place {
            compare!(it.all_gather(whole));
            compare!(it.all_gather_uneven(all_shares, &shares));
            compare!(it.gather(roots_whole, root));
            compare!(it.scatter(roots_whole, root));
            compare!(it.all_to_all(whole));
            compare!(it.all_to_all_uneven(all_swaps, &swaps));
            for op in ops {
                compare!(it.reduce(whole, op, root));
                compare!(it.all_reduce(whole, op));
                compare!(it.reduce_scatter(whole, op));
            }
        } else {
            compare!(it.all_gather_into(part => whole));
            compare!(it.all_gather_uneven_into(shares[rank] => all_shares, &shares));
            compare!(it.gather_into(part => unused, root));
            compare!(it.scatter_into(unused => part, root));
            compare!(it.all_to_all_into(whole => whole));
            compare!(it.all_to_all_uneven_into(all_swaps => all_swaps, &swaps, &swaps));
            for op in ops {
                compare!(it.reduce_into(whole => unused, op, root));
                compare!(it.all_reduce_into(whole => whole, op));
                compare!(it.reduce_scatter_into(whole => part, op));
            }
        }
    }
}

#[test]
fn every_collective_gives_what_shared_memory_gives_in_either_form_or_a_mix() {
    on_hosts(&["ab", "abc", "abab"], |node, group| {
        let (is_odd, mut it) = (group.rank() % 2 == 1, Comparison::new(node, group));
        for part in [0, 1, 70_002] {
            for is_in_place in [true, false, is_odd] {
                it.every_call(part, is_in_place);
            }
        }
    });
}

#[test]
fn data_beyond_the_staging_goes_in_rounds() {
    on_hosts(&["ab"], |node, group| {
        let is_odd = group.rank() == 1;
        Comparison::new(node, group).every_call(CHUNK / 8 + 1001, is_odd);
    });
}

#[test]
fn a_group_of_one_may_take_the_network() {
    each_cluster(
        [()],
        |me, ()| {
            let node = Node::stand_in(me, Quirk::Notices);
            let group = node.builder().route(Route::Network).join().unwrap();
            let mut it = Comparison::new(&node, group);
            [true, false].into_iter().for_each(|is_in_place| it.every_call(5, is_in_place));
        },
        |cluster, ()| finish(cluster.start_all("a")),
    );
}

/// Sums, products and means of two or four of these values are exact in every type.
fn reduce<T: Element>(it: &mut Comparison, ops: &[Op], from: fn(i8) -> T) {
    let values = pattern(1003, it.group.rank() as u64);
    let values = Vec::from_iter(values.iter().map(|byte| from((byte % 7).cast_signed() - 3)));
    let stream = &it.node.stream;
    for &op in ops {
        let (mut expected, mut host) = (values.clone(), values.clone());
        let mut data = upload(stream, cast_slice(&values));
        it.oracle.all_reduce(&mut expected, op).unwrap();
        it.group.all_reduce(&mut host, op).unwrap();
        it.group.on(stream).all_reduce(&mut data, T::DTYPE, op).unwrap();
        let expected: &[u8] = cast_slice(&expected);
        assert!(cast_slice::<_, u8>(&host) == expected, "{op} of {} on the host", T::DTYPE);
        assert!(download(stream, &data) == expected, "{op} of {} on the device", T::DTYPE);
    }
}

#[test]
#[expect(clippy::cast_sign_loss, reason = "large values make unsigned sums wrap")]
fn what_the_library_cannot_reduce_the_cpu_does_and_the_stats_say_so() {
    use Op::*;
    on_hosts(&["ab", "abcd"], |node, group| {
        let it = &mut Comparison::new(node, group);
        macro_rules! integers {
            ($ops:expr, $($type:ty),*) => { $(reduce(it, &$ops, |value| value as $type);)* };
        }
        let floats = [Sum, Product, Min, Max, Average];
        reduce(it, &floats, f16::from);
        reduce(it, &floats, bf16::from);
        reduce(it, &floats, f32::from);
        reduce(it, &floats, f64::from);
        integers!([Sum, Product, Min, Max], i8, u8, i32, u32, i64, u64);
        assert_eq!(fallback(&it.group.stats(), FallbackKind::CpuReductions), None);

        integers!([Sum, Product, Min, Max], i16, u16);
        integers!([Average, BitAnd, BitOr, BitXor], i8, u8, i16, u16, i32, u32, i64, u64);
        assert!(fallback(&it.group.stats(), FallbackKind::CpuReductions).is_some());
    });
}

#[test]
fn different_calls_are_a_mismatch_on_every_rank_and_change_nothing() {
    each_cluster(
        few_on_gpu(2, 0..8),
        |me, &case| {
            let node = Node::new(me);
            let (mut group, stream, size) = (node.join(), &node.stream, me.size);
            group.set_timeout(SOON);
            // Only the last rank differs.
            let odd = usize::from(me.rank + 1 == size);
            let before = pattern(24 * size, me.rank as u64);
            let (mut host, mut data) = (before.clone(), upload(stream, &before));
            let mut counts = vec![24; size];
            (counts[0], counts[1]) = (24 + odd, 24 - odd);
            let mut on = group.on(stream);
            let result = match case {
                0 => on.all_reduce(&mut data, DType::U8, [Op::Sum, Op::Max][odd]),
                1 => on.all_to_all_uneven(&mut data, DType::U8, &counts),
                2 => on.all_gather(&mut data, [DType::I32, DType::F32][odd]),
                3 => on.broadcast(&mut data, DType::U8, odd),
                4 => group.all_gather_uneven(&mut host, &counts),
                5 => group.all_reduce(&mut host[odd..], Op::Sum),
                6 if odd == 1 => group.barrier(),
                7 if odd == 1 => group.all_to_all::<u8>(&mut []),
                _ => group.all_to_all(&mut host),
            };
            assert_fails!(result, Error::Mismatch { call, other_call, .. } if call != other_call);
            assert_eq!((&host, &download(stream, &data)), (&before, &before));
            assert_fails!(group.barrier(), Error::Ended { .. });
        },
        |cluster, &case| {
            finish(cluster.start_all(if case == 0 || is_on_gpu() { "ab" } else { "abc" }))
        },
    );
}

#[test]
fn a_collective_waits_for_a_slow_kernel_and_a_barrier_for_a_slow_rank() {
    on_hosts(&["ab"], |node, mut group| {
        let (stream, rank) = (node.device.stream().unwrap(), group.rank());
        let mut data = upload(&stream, &[1; 4096]);
        group.on(&stream).all_reduce(&mut data, DType::U8, Op::Sum).unwrap();

        let gate = (rank == 1).then(|| Gate::hold(&stream).unwrap());
        // SAFETY: the memory outlives the call, which waits for the stream.
        unsafe { stream.fill_raw(data.ptr(), 7, data.len()) }.unwrap();
        let pending = group.submit(data, move |group, data| {
            group.on(&stream).all_reduce(data, DType::U8, Op::Sum)
        });
        assert!(gate.is_none() || !pending.wait_timeout(BRIEF));
        drop(gate);
        assert_eq!(download(&node.stream, &pending.wait().unwrap()), [14; 4096]);

        let mut oracle = oracle(node);
        let barrier = (rank == 0).then(|| group.submit((), |group, ()| group.barrier()));
        assert!(barrier.as_ref().is_none_or(|barrier| !barrier.wait_timeout(BRIEF)));
        oracle.barrier().unwrap();
        match barrier {
            Some(barrier) => barrier.wait().unwrap(),
            None => group.barrier().unwrap(),
        }
    });
}

#[test]
fn workers_idle_past_the_timeout_until_the_leader_calls() {
    on_hosts(&["ab", "abc"], |node, mut group| {
        let (leader, mut oracle) = (group.size() - 1, oracle(node));
        for request in 1..3u8 {
            let mut data = [0];
            oracle.barrier().unwrap();
            if group.rank() == leader {
                thread::sleep(3 * BRIEF);
                data = [request];
            } else {
                group.within(BRIEF).idle(leader).unwrap();
            }
            group.broadcast(&mut data, leader).unwrap();
            assert_eq!(data, [request]);
        }
    });
}

#[test]
fn submitted_calls_keep_their_place_among_blocking_ones() {
    on_hosts(&["ab"], |_, mut group| {
        let pending = Vec::from_iter((1..5).map(|len| {
            group.submit(vec![len; len], |group, data| group.all_reduce(data, Op::Sum))
        }));
        assert_works(&mut group);
        for (len, pending) in (1..5).zip(pending) {
            assert_eq!(pending.wait().unwrap(), vec![2 * len; len]);
        }
    });
}

#[test]
fn a_split_gives_each_subgroup_the_route_that_its_hosts_need() {
    on_hosts(&["ab", "aaab"], |_, mut group| {
        let (rank, size) = (group.rank(), group.size());
        let mut half = group.split(rank / 2, size - rank).unwrap();
        let route = if rank + 2 < size { Route::SharedMemory } else { Route::Network };
        assert_eq!((half.rank(), half.size(), half.stats().route()), (1 - rank % 2, 2, route));
        assert_works(&mut group);
        drop(group);
        let mut ranks = [rank; 2];
        half.all_gather(&mut ranks).unwrap();
        assert_eq!(ranks, [rank | 1, rank & !1]);
    });
}

#[test]
fn a_nan_on_any_rank_survives_a_minimum_and_a_maximum() {
    on_hosts(&["ab"], |node, mut group| {
        for op in [Op::Min, Op::Max] {
            let mut host = [1.0f32; 3];
            (host[group.rank()], host[2]) = (f32::NAN, group.rank() as f32);
            let mut data = upload(&node.stream, cast_slice(&host));
            group.all_reduce(&mut host, op).unwrap();
            group.on(&node.stream).all_reduce(&mut data, DType::F32, op).unwrap();
            assert!(host[0].is_nan() && host[1].is_nan() && host[2] == f32::from(op == Op::Max));
            assert_eq!(download(&node.stream, &data), cast_slice::<_, u8>(&host));
        }
    });
}
