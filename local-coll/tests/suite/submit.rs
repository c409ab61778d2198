//! Calls that don't block.

use std::sync::mpsc;

use local_coll::{DeviceError, Error, Failed, Group, Op, Pending};

use crate::{
    KIB, assert_fails,
    job::{LONG, assert_works, on_groups},
};

fn submit_sum(group: &mut Group, data: Vec<usize>) -> Pending<Vec<usize>, Failed<Vec<usize>>> {
    group.submit(data, |group, data| group.all_reduce(data, Op::Sum))
}

/// Holds up what is submitted later, until the result is dropped.
fn hold_up(group: &mut Group) -> mpsc::Sender<()> {
    let (gate, opened) = mpsc::channel();
    drop(group.submit(opened, |_, opened| {
        assert_eq!(opened.recv_timeout(LONG), Err(mpsc::RecvTimeoutError::Disconnected));
        Ok(())
    }));
    gate
}

#[test]
fn submissions_and_blocking_calls_run_in_the_order_made() {
    on_groups(&[1, 3], |mut group| {
        let (size, mut pending) = (group.size(), Vec::new());
        // Each call has a length of its own, so one out of turn is a mismatch.
        for len in 1..200 {
            let mut data = vec![len; len];
            if (len + group.rank()) % 5 == 0 {
                group.all_reduce(&mut data, Op::Sum).unwrap();
                assert_eq!(data, vec![len * size; len]);
            } else {
                pending.push((len, submit_sum(&mut group, data)));
            }
        }
        for (len, pending) in pending.into_iter().rev() {
            assert_eq!(pending.wait().unwrap(), vec![len * size; len]);
        }
    });
}

#[test]
fn a_submission_is_awaited_on_tokio_and_hands_back_its_group_buffer() {
    on_groups(&[2], |mut group| {
        let task = async move {
            let mut buffer = group.alloc::<u32>(64 * KIB)?;
            buffer.fill(1);
            for _ in 0..5 {
                buffer = group.submit(buffer, |group, it| group.all_reduce(it, Op::Sum)).await?;
            }
            assert!(buffer.iter().all(|&sum| sum == 32) && group.stats().direct_calls() == 5);
            Ok::<(), Error>(())
        };
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
        runtime.block_on(runtime.spawn(task)).unwrap().unwrap();
    });
}

#[test]
fn dropping_the_handle_or_the_group_stops_nothing() {
    on_groups(&[2], |mut group| {
        if group.rank() == 0 {
            let gate = hold_up(&mut group);
            drop(submit_sum(&mut group, vec![1]));
            let last = submit_sum(&mut group, vec![10; 2]);
            drop(group);
            assert!(!last.is_done());
            drop(gate);
            assert_eq!(last.wait().unwrap(), [30; 2]);
        } else {
            assert_eq!(submit_sum(&mut group, vec![2]).wait().unwrap(), [3]);
            assert_eq!(submit_sum(&mut group, vec![20; 2]).wait().unwrap(), [30; 2]);
        }
    });
}

#[test]
fn a_panic_ends_the_group_and_every_buffer_is_handed_back() {
    on_groups(&[2], |mut group| {
        assert_works(&mut group);
        let is_panicking = group.rank() == 0;
        let first = group.submit(vec![7], move |group, data| {
            if is_panicking {
                group.idle(1)?;
                panic!("on purpose");
            }
            group.all_reduce(data, Op::Sum)
        });
        let second = submit_sum(&mut group, vec![8]);
        let (error, data) = first.wait().unwrap_err().into_parts();
        match error {
            Error::Device(DeviceError::Panicked) if is_panicking => {}
            Error::PeerFailed { rank: 0, .. } if !is_panicking => {}
            error => panic!("{error}"),
        }
        assert_eq!(data, Some(vec![7]));
        for pending in [second, submit_sum(&mut group, vec![8])] {
            let (error, data) = pending.wait().unwrap_err().into_parts();
            assert!(matches!(error, Error::Ended { .. }) && data == Some(vec![8]), "{error}");
        }
        assert_fails!(group.barrier(), Error::Ended { .. });
    });
}

#[test]
fn a_submission_keeps_the_timeout_that_it_was_made_with() {
    on_groups(&[1], |mut group| {
        let gate = hold_up(&mut group);
        let pending = group.within(LONG * 2).submit(None, |group, seen| {
            *seen = Some(group.timeout());
            Ok(())
        });
        drop(gate);
        assert_eq!(pending.wait().unwrap(), Some(LONG * 2));
    });
}
