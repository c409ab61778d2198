//! Memory from the group.

use local_coll::{Error, Op};

use crate::{
    KIB, MIB, assert_fails,
    job::{assert_works, on_each_rank, on_groups},
};

#[test]
fn a_buffer_is_zeroed_even_where_another_lay() {
    on_groups(&[2], |mut group| {
        let mut neighbour = group.alloc::<u8>(100).unwrap();
        neighbour.fill(7);
        for len in [0, 1, 100, 4 * KIB, 20 * KIB + 1, 3 * MIB].repeat(3) {
            let mut buffer = group.alloc::<u8>(len).unwrap();
            assert!(buffer.len() == len && buffer.iter().all(|&byte| byte == 0), "{len}");
            assert!(group.stats().buffer_bytes() >= len as u64 + 100);
            buffer.fill(0xff);
            group.all_reduce(&mut buffer, Op::Max).unwrap();
        }
        assert_eq!(*neighbour, [7; 100]);
        drop(neighbour);
        assert_eq!(group.stats().buffer_bytes(), 0);
    });
}

#[test]
fn ranks_allocate_when_and_as_much_as_they_like() {
    on_groups(&[3], |mut group| {
        let (rank, mut kept) = (group.rank(), Vec::new());
        for round in 1..6 {
            kept.extend((0..rank).map(|_| group.alloc::<u8>(round * MIB + 1).unwrap()));
            let mut buffer = group.alloc::<usize>(8 * KIB + rank * 1001).unwrap();
            let slice = &mut buffer[rank * 1001..];
            slice.fill(rank + round);
            group.all_reduce(slice, Op::Sum).unwrap();
            assert!(slice.iter().all(|&sum| sum == 3 + 3 * round));
        }
        assert_eq!(group.stats().direct_calls(), 5);
    });
}

#[test]
fn a_huge_buffer_is_refused_and_harms_nothing() {
    on_groups(&[2], |mut group| {
        let huge = group.alloc::<u8>(1 << 46);
        assert_fails!(huge, Error::OutOfMemory { asked, .. } if *asked >= 1 << 46);
        for len in [usize::MAX, usize::MAX / 8, usize::MAX / 8 + 2] {
            assert_fails!(group.alloc::<u64>(len), Error::OutOfMemory { .. } | Error::Invalid(_));
        }
        assert_eq!(group.stats().buffer_bytes(), 0);
        assert_works(&mut group);
    });
}

#[test]
fn a_buffer_outlives_its_group_and_serves_another_as_ordinary_memory() {
    on_each_rank(&[2], |me| {
        let mut buffer = me.join().alloc::<u32>(MIB / 4).unwrap();
        buffer.fill(21);
        let mut group = me.join();
        group.all_reduce(&mut buffer, Op::Sum).unwrap();
        assert_eq!(group.stats().direct_calls(), 0);
        drop(group);
        assert!(buffer.iter().all(|&value| value == 42));
    });
}

#[test]
fn a_buffer_past_the_cgroups_limit_is_refused() {
    if device_backend::testing::with_memory_limit(128 * MIB) {
        let name = format!("limited-{}", std::process::id());
        let group = local_coll::Group::builder(name, 0, 1).join().unwrap();
        let first = group.alloc::<u8>(80 * MIB).unwrap();
        assert_fails!(group.alloc::<u8>(80 * MIB), Error::OutOfMemory { asked, free, .. } if free < asked);
        drop(first);
        group.alloc::<u8>(80 * MIB).unwrap();
    }
}

/// A failed call replaces the pages that peers could reach, and a device would keep the old ones.
#[test]
fn peers_reach_no_buffer_while_it_is_registered_with_a_device() {
    on_groups(&[2], |mut group| {
        let (device, mut buffer) = (local_coll::Device::auto().unwrap(), group.alloc(MIB).unwrap());
        buffer.fill(1u8);
        let mut registered = device.register(buffer).unwrap();
        group.all_reduce(&mut registered[..], Op::Sum).unwrap();
        assert_eq!(group.stats().direct_calls(), 0);
        let mut buffer = registered.into_inner().unwrap();
        group.all_reduce(&mut buffer[..], Op::Sum).unwrap();
        assert_eq!(group.stats().direct_calls(), 1);
        assert!(buffer.iter().all(|&byte| byte == 4));
    });
}
