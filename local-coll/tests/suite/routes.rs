//! The fast routes are really taken, and are left where they are refused.

use std::{env::consts::ARCH, thread};

use device_backend::testing::skip;
use local_coll::{FallbackKind, Group};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{
    KIB, MIB,
    checker::{
        Call, Checker,
        Collective::{AllGatherUneven, AllToAll, AllToAllUneven},
        FORMS, Form, Memory, collectives,
    },
    job::{each_case, fallback, finish, on_groups},
};

/// Makes the call that gains most from single copies, and says whether it used them.
fn uses_single_copy(group: &mut Group) -> bool {
    let before = group.stats().single_copy_calls();
    let call = Call(AllToAll, MIB / 8, Form::Apart, Memory::Ordinary);
    Checker::<u64>::new(group, group.size() * MIB / 8).check(group, call);
    group.stats().single_copy_calls() > before
}

/// Applies a filter for `process_vm_readv` to this thread.
fn filter_reads(action: SeccompAction) -> Result<(), Box<dyn std::error::Error>> {
    let rules = [(libc::SYS_process_vm_readv, Vec::new())].into();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

fn can_filter() -> bool {
    let can = thread::spawn(|| filter_reads(SeccompAction::Errno(1)).is_ok()).join().unwrap();
    if !can {
        skip("seccomp filters are refused");
    }
    can
}

#[test]
fn group_buffers_skip_staging() {
    // There one rank would overwrite pieces that another only reads.
    let is_staged =
        |collective, form| matches!(collective, AllToAll | AllToAllUneven) && form == Form::ByRank;
    on_groups(&[2, 3, 8], |mut group| {
        let mut checker = Checker::<f32>::new(&group, 8 * 64 * KIB);
        let mut calls = 0;
        for collective in collectives() {
            let is_uneven = matches!(collective, AllGatherUneven | AllToAllUneven);
            // In an uneven call the count is the largest part's.
            for count in [if is_uneven { 32 * KIB } else { 4 * KIB }, 64 * KIB] {
                for form in FORMS.into_iter().filter(|&form| !is_staged(collective, form)) {
                    let call = Call(collective, count, form, Memory::Shared);
                    checker.check(&mut group, call);
                    checker.check(&mut group, Call(collective, count, form, Memory::Ordinary));
                    calls += 1;
                    let stats = group.stats();
                    assert_eq!(
                        (stats.direct_calls(), stats.calls()),
                        (calls, 2 * calls),
                        "{call:?}"
                    );
                }
            }
        }
    });
}

#[test]
fn large_ordinary_slices_are_read_where_they_lie() {
    on_groups(&[2, 3], |mut group| match fallback(&group.stats(), FallbackKind::Staging) {
        Some(reason) => skip(reason),
        None => assert!(uses_single_copy(&mut group)),
    });
}

#[test]
fn one_rank_that_turns_single_copy_off_is_spared_the_system_call() {
    if !can_filter() {
        return;
    }
    each_case(
        [0, 2],
        |me, &strict| {
            if me.rank == strict {
                filter_reads(SeccompAction::KillProcess).unwrap();
            }
            let mut group = me.builder().single_copy(me.rank != strict).join().unwrap();
            let mut subgroup = group.split(0, 0).unwrap();
            for group in [&mut group, &mut subgroup] {
                assert!(
                    !uses_single_copy(group)
                        && fallback(&group.stats(), FallbackKind::Staging).is_some()
                );
            }
        },
        |job, _| finish(job.start_all(3)),
    );
}

#[test]
fn refused_reads_fall_back_to_staging_and_say_so() {
    if !can_filter() {
        return;
    }
    let refusing: [&[usize]; 2] = [&[1], &[0, 1, 2]];
    each_case(
        [false, true].into_iter().flat_map(|later| refusing.map(|ranks| (later, ranks))),
        |me, &(later, ranks)| {
            let refuse = |now: bool| {
                if now && ranks.contains(&me.rank) {
                    filter_reads(SeccompAction::Errno(libc::EPERM.cast_unsigned())).unwrap();
                }
            };
            refuse(!later);
            let mut group = me.join();
            if later && !uses_single_copy(&mut group) {
                return skip(fallback(&group.stats(), FallbackKind::Staging).unwrap());
            }
            refuse(later);
            for _ in 0..2 {
                assert!(
                    !uses_single_copy(&mut group)
                        && fallback(&group.stats(), FallbackKind::Staging).is_some()
                );
            }
        },
        |job, _| finish(job.start_all(3)),
    );
}
