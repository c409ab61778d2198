//! Every collective gives the reference's bits.

use std::{env, fs, path::Path, thread, time::Duration};

use device_backend::testing::{skip, with_own_tmpfs};
use local_coll::{Group, Op, Pod, bf16, f16};

use crate::{
    KIB, MIB,
    checker::{
        ALLOCATIONS, Call, Checker, Collective, FORMS, Form, MEMORIES, MOVES, Memory, collectives,
        reductions, storage,
    },
    job::{LONG, SIZES, at_once, each_case, finish, on_each_rank, on_groups, unique_name},
    numbers::Number,
};

const IN_LINE: usize = 112;
const SLOT: usize = 256 * KIB;
/// No slice in a sweep has more bytes.
const LONGEST: usize = 4 * MIB + KIB;

/// Counts on both sides of each size at which the route may change.
fn counts<T>(size: usize, edges: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let edges = edges.into_iter().chain([IN_LINE / size, IN_LINE, SLOT / size, SLOT]);
    let around = |bytes: usize| [0, 1, 2].map(|step| (bytes / size_of::<T>() + step).max(1) - 1);
    let mut counts: Vec<_> = edges.flat_map(around).chain([0, 1]).collect();
    counts.sort_unstable();
    counts.dedup();
    counts
}

fn powers_and_more() -> impl Iterator<Item = usize> {
    (10..=20).map(|power| 1 << power).chain([3 * MIB + 1000])
}

fn sweep<T: Pod>(
    group: &mut Group,
    checker: &mut Checker<T>,
    collectives: impl IntoIterator<Item = Collective>,
    counts: &[usize],
    memories: &[Memory],
) {
    for collective in collectives {
        for (index, &count) in counts.iter().enumerate() {
            let bytes = collective.len(count, group.size()) * size_of::<T>();
            for (turn, &memory) in (index..).zip(memories).filter(|_| bytes <= LONGEST) {
                // Large calls take turns: the three counts around an edge see one form each.
                let forms = if bytes <= 32 * KIB { &FORMS[..] } else { &FORMS[turn % 3..][..1] };
                for &form in forms {
                    checker.check(group, Call(collective, count, form, memory));
                }
            }
        }
    }
}

fn sweep_floats(mut group: Group, memories: &[Memory]) {
    let mut checker = Checker::<f32>::new(&group, LONGEST / 4);
    let counts = counts::<f32>(group.size(), powers_and_more());
    sweep(&mut group, &mut checker, collectives(), &counts, memories);
}

#[test]
fn ordinary_slices_get_the_reference_result_at_every_size() {
    on_groups(&SIZES, |group| sweep_floats(group, &[Memory::Ordinary]));
}

#[test]
#[ignore = "slow: sweeps every size again"]
fn staging_alone_gets_the_reference_result_at_every_size() {
    on_each_rank(&SIZES, |me| {
        sweep_floats(me.builder().single_copy(false).join().unwrap(), &[Memory::Ordinary]);
    });
}

#[test]
fn group_buffers_get_the_reference_result_at_every_size() {
    on_groups(&SIZES, |group| sweep_floats(group, &[Memory::Shared]));
}

#[test]
#[ignore = "slow: sweeps every size again"]
fn ranks_may_mix_ordinary_slices_and_group_buffers() {
    on_groups(&SIZES, |group| sweep_floats(group, &[Memory::Mixed]));
}

#[test]
fn moves_take_any_plain_type() {
    fn moves<T: Pod>(group: &mut Group) {
        let counts = counts::<T>(group.size(), [16 * KIB]);
        let mut checker = Checker::<T>::for_moves(group, LONGEST / size_of::<T>());
        sweep(group, &mut checker, MOVES, &counts, &MEMORIES[..2]);
    }
    on_groups(&[1, 2, 3, 5], |mut group| {
        moves::<u8>(&mut group);
        moves::<[u8; 3]>(&mut group);
        group.all_to_all(&mut [(); 30]).unwrap();
    });
}

/// `bytes` is the longest slice's length, roughly.
fn reduce_every_type(group: &mut Group, bytes: &[usize]) {
    fn reduce<T: Number>(group: &mut Group, bytes: &[usize]) {
        let size = group.size();
        let mut checker = Checker::<T>::new(group, bytes[bytes.len() - 1] / size_of::<T>() + size);
        for (turn, &op) in T::OPS.iter().enumerate() {
            for (turn, collective) in (turn..).zip(reductions(op)) {
                for (turn, bytes) in (turn..).zip(bytes) {
                    let count = bytes.div_ceil(size_of::<T>() * collective.len(1, size));
                    let (form, memory) = (FORMS[turn % 3], MEMORIES[turn % 2]);
                    checker.check(group, Call(collective, count, form, memory));
                }
            }
        }
    }
    macro_rules! each {
        ($($type:ty)*) => { $(reduce::<$type>(group, bytes);)* };
    }
    each!(f16 bf16 f32 f64 u8 u16 u32 u64 i8 i16 i32 i64);
}

#[test]
fn every_type_and_operation_reduces_as_the_reference_does() {
    on_groups(&SIZES, |mut group| {
        let bytes = [0, 1, 40, 1001, 20_011, 140_003, SLOT + 1001];
        // The reference's work grows with the square of the size.
        let classes = if group.size() <= 3 { 7 } else { 6 };
        reduce_every_type(&mut group, &bytes[..classes]);
    });
}

#[test]
#[ignore = "slow: sweeps every type again"]
fn ranks_on_different_instruction_sets_get_the_same_bits() {
    const SETS: [&str; 3] = ["portable", "avx2", "avx512"];
    each_case(
        [0, 1],
        |me, _| {
            let mut group = me.join();
            let asked = env::var("MEMLANE_SIMD").unwrap();
            let place = |set| SETS.iter().position(|&known| known == set).unwrap();
            assert!(place(group.stats().instruction_set()) <= place(&asked));
            if group.stats().instruction_set() != asked {
                skip(format_args!("this processor has no {asked}"));
            }
            reduce_every_type(&mut group, &[1, 40, 1001, 20_011, 140_003]);
        },
        |job, shift| {
            finish([0, 1, 2].map(|rank| {
                job.start_with(rank, 3, |it| _ = it.env("MEMLANE_SIMD", SETS[(rank + shift) % 3]))
            }));
        },
    );
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_entered() {
    each_case(
        SIZES,
        |me, _| {
            let (mut group, dir) = (me.join(), env::var_os("MARKS").unwrap());
            for late in 0..me.size {
                let mark = Path::new(&dir).join(late.to_string());
                if me.rank == late {
                    thread::sleep(Duration::from_millis(10));
                    fs::write(&mark, "").unwrap();
                }
                group.barrier().unwrap();
                assert!(mark.exists());
            }
        },
        |job, &size| {
            let dir = tempfile::tempdir().unwrap();
            let start = |rank| job.start_with(rank, size, |it| _ = it.env("MARKS", dir.path()));
            finish((0..size).map(start).collect::<Vec<_>>());
        },
    );
}

#[test]
fn sixty_four_threads_make_a_group() {
    // A process of its own has all its descriptors for these ranks.
    on_each_rank(&[1], |_| {
        let name = unique_name();
        at_once((0..64).rev(), |rank| {
            let builder = Group::builder(&name, rank, 64).timeout(LONG).join_timeout(LONG);
            let mut group = builder.join().unwrap();
            let mut checker = Checker::<f32>::new(&group, 64 * 4100);
            for (turn, collective) in collectives().enumerate() {
                for (turn, count) in (turn..).zip([1, 67, 4099, 4100]) {
                    let call = Call(collective, count, FORMS[turn % 3], MEMORIES[turn % 2]);
                    checker.check(&mut group, call);
                }
            }
        });
    });
}

#[test]
fn blocking_calls_allocate_nothing() {
    on_groups(&[1, 3], |mut group| {
        let mut checker = Checker::<f32>::new(&group, 3 * MIB / 4);
        for collective in collectives() {
            for (count, memory) in [0, 4, 1000, MIB / 4]
                .into_iter()
                .flat_map(|count| MEMORIES.map(|memory| (count, memory)))
            {
                for form in [Form::InPlace, Form::Apart] {
                    let call = Call(collective, count, form, memory);
                    checker.check(&mut group, call);
                    assert_eq!(checker.allocations, 0, "{call:?}");
                }
            }
        }
        let before = ALLOCATIONS.get();
        group.idle(0).unwrap();
        group.within(LONG).barrier().unwrap();
        assert_eq!(ALLOCATIONS.get(), before);
    });
}

#[test]
#[ignore = "slow: reduces 2 GiB"]
fn eight_ranks_reduce_256_mib_each_with_a_small_dev_shm() {
    let info = fs::read_to_string("/proc/meminfo").unwrap();
    let free = info.split_whitespace().skip_while(|&word| word != "MemAvailable:").nth(1).unwrap();
    let limit = fs::read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
    let room = (free.parse::<u64>().unwrap() << 10).min(limit.trim().parse().unwrap_or(u64::MAX));
    // The ranks run this too, when they have used some of it up.
    if room < 4 << 30 && env::var_os("HAS_ROOM").is_none() {
        return skip("it needs 4 GiB of free memory");
    }
    if !with_own_tmpfs("/dev/shm".as_ref(), 64_000_000, |test| _ = test.env("HAS_ROOM", "1")) {
        return;
    }
    on_groups(&[8], |mut group| {
        let rank = u32::try_from(group.rank()).unwrap();
        for is_shared in [false, true] {
            let mut data = storage::<u32>(&group, 256 * MIB / 4, is_shared);
            data.iter_mut().zip(rank..).for_each(|(value, index)| *value = index);
            group.all_reduce(&mut data, Op::Sum).unwrap();
            assert!(data.iter().zip(0..).all(|(&sum, index)| sum == 8 * index + 28));
        }
        assert_eq!(group.stats().direct_calls(), 1);
    });
}
