//! One caller's accident must not become another's hang, false error or wrong bytes.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::Pin,
    sync::Arc,
    task::{Context, Wake},
    thread,
    time::Duration,
};

use device_backend::testing::{Gate, pattern};
use tiered_storage::{
    Buffer, Error,
    Tier::{File, Host},
};

use crate::fixture::{Fixture, HEAD_START, MIB, Outcome, eventually};

#[test]
fn a_failed_write_fails_its_readers_on_other_streams() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let (buffer, failing, mut seen) = (it.filled(64, 1), it.device.stream()?, [0; 64]);
    let (lease, gate) = (buffer.write(&failing)?, Gate::hold(&failing)?);
    failing.call(|| resume_unwind(Box::new("a kernel fails")))?;
    drop(lease);
    let lease = buffer.read(&it.stream)?;
    gate.open();
    assert!(it.stream.read(&lease, &mut seen).is_err());
    Ok(())
}

#[test]
fn a_later_failure_on_the_stream_keeps_a_finished_write() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let (buffer, failing) = (it.filled(64, 1), it.device.stream()?);
    let (lease, gate) = (buffer.write(&failing)?, Gate::hold(&failing)?);
    failing.after(|_| thread::sleep(HEAD_START));
    drop(lease);
    failing.call(|| resume_unwind(Box::new("another kernel fails")))?;
    gate.open();
    assert!(*buffer.read_host()? == pattern(64, 1));
    Ok(())
}

#[test]
fn a_host_function_may_drop_a_lease() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let buffer = it.filled(MIB, 1);
    let (lease, moved) = (buffer.write(&it.stream)?, buffer.move_to(Host));
    it.stream.call(move || drop(lease))?;
    moved.wait()?;
    it.assert_holds(&buffer, 1);
    Ok(())
}

#[test]
fn a_panicking_waker_strands_nobody_else() -> Outcome {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            resume_unwind(Box::new("a waker fails"));
        }
    }

    let it = Fixture::new(MIB, MIB);
    let buffer = it.store.buffer(64)?;
    let writer = buffer.write_host()?;
    let (mut first, second) = (buffer.read_host_async(), buffer.read_host_async());
    let waker = Arc::new(Panics).into();
    assert!(Pin::new(&mut first).poll(&mut Context::from_waker(&waker)).is_pending());
    drop((writer, first));
    drop(second.wait()?);
    assert!(!buffer.state().is_leased());
    Ok(())
}

#[test]
fn a_destructor_may_read_a_buffer_while_its_thread_unwinds() {
    struct ReadsWhenDropped<'a>(&'a Buffer, &'a mut Option<Result<[u8; 64], Error>>);
    impl Drop for ReadsWhenDropped<'_> {
        fn drop(&mut self) {
            let mut bytes = [0; 64];
            *self.1 = Some(self.0.read_into(0, &mut bytes).map(|()| bytes));
        }
    }

    let it = Fixture::new(MIB, MIB);
    let (buffer, mut read) = (it.filled_in(Host, 64, 1), None);
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        let _reader = ReadsWhenDropped(&buffer, &mut read);
        resume_unwind(Box::new("the caller fails"));
    }));
    assert!(unwound.is_err());
    assert_eq!(read.unwrap().unwrap()[..], pattern(64, 1));
}

#[test]
fn a_granted_lease_frees_its_other_copies_for_those_who_wait() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let (tenant, older) = (it.filled_in(File, MIB, 1), it.filled_in(Host, MIB, 2));
    let (younger, slow) = (it.store.buffer(MIB)?, it.device.stream()?);
    let (lease, gate) = (tenant.read(&slow)?, Gate::hold(&slow)?);
    drop(lease);
    let (older, younger) = (older.read_async(&it.stream), younger.write_host_async());
    gate.open();
    let _kept = older.wait()?;
    younger.wait()?;
    Ok(())
}

#[test]
fn a_lease_on_an_upload_that_failed_hangs_no_eviction() -> Outcome {
    let it = Fixture::with(MIB, MIB, |it| it.lease_timeout(Duration::MAX));
    let buffer = it.filled_in(Host, MIB, 1);
    it.faults.delay_copies(HEAD_START * 5);
    let lease = buffer.read(&it.stream)?;
    it.faults.lose_device();
    eventually("the upload ends", || buffer.state().moving().is_none());
    let other = it.store.buffer(MIB)?.write_host_async();
    drop(lease);
    assert!(other.wait_timeout(Duration::from_secs(60)));
    Ok(())
}

#[test]
fn waiting_for_a_stream_does_not_use_up_the_lease_timeout() -> Outcome {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let it = Fixture::with(MIB, MIB, |it| it.lease_timeout(TIMEOUT));
    let buffer = it.filled(64, 1);
    let lease = buffer.write(&it.stream)?;
    let (reader, writer) = (buffer.read_host_async(), buffer.write_host_async());
    let gate = Gate::hold(&it.stream)?;
    drop(lease);
    thread::sleep(TIMEOUT);
    gate.open();
    drop(reader.wait()?);
    writer.wait()?;
    Ok(())
}
