use std::{
    sync::{
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::Duration,
};

use device_backend::{
    Device, Result,
    driver_lock::{self, DriverLock},
    testing::{Faults, Gate, in_own_process},
};

#[test]
fn the_holder_allocates_and_other_threads_wait() -> Result<()> {
    let device = Device::auto()?;
    let guard = driver_lock::lock();
    drop((device.alloc(64)?, device.pinned(64)?));
    let (sender, allocated) = mpsc::channel();
    thread::spawn(move || sender.send(device.alloc(64).is_ok()));
    assert!(allocated.recv_timeout(Duration::from_millis(50)).is_err());
    drop(guard);
    assert_eq!(allocated.recv(), Ok(true));
    Ok(())
}

#[test]
fn freeing_a_detached_transfer_does_not_block_the_holder() -> Result<()> {
    let (device, faults) = Faults::wrap(&Device::auto()?);
    let (stream, guard) = (device.stream()?, driver_lock::lock());
    let [first, second] = [(); 2].map(|()| (device.pinned(64).unwrap(), device.alloc(64).unwrap()));
    let gate = Gate::hold(&stream)?;
    drop(stream.upload(first.0, first.1));
    let behind = stream.upload(second.0, second.1);
    gate.open();
    assert!(behind.wait_timeout(Duration::from_secs(20)), "the free holds up the completions");
    assert_eq!(faults.device_bytes(), 128);

    drop((behind.wait()?, guard));
    while faults.device_bytes() > 0 {
        thread::yield_now();
    }
    Ok(())
}

#[test]
fn an_installed_lock_guards_every_allocation_and_free() -> Result<()> {
    static LOCKS: AtomicUsize = AtomicUsize::new(0);
    static UNLOCKS: AtomicUsize = AtomicUsize::new(0);
    struct Counting;
    // SAFETY: only one thread of this process takes it.
    unsafe impl DriverLock for Counting {
        fn lock(&self) {
            LOCKS.fetch_add(1, SeqCst);
        }

        unsafe fn unlock(&self) {
            UNLOCKS.fetch_add(1, SeqCst);
        }
    }

    if in_own_process(|_| {}) {
        let device = Device::auto()?;
        driver_lock::install(Counting)?;
        let memory = (device.alloc(1)?, device.pinned(1)?, device.register(vec![0])?);
        assert_eq!(LOCKS.load(SeqCst), 3);
        drop(memory);
        assert_eq!((LOCKS.load(SeqCst), UNLOCKS.load(SeqCst)), (6, 6));
        assert!(driver_lock::install(Counting).is_err());
    }
    Ok(())
}

#[test]
fn a_forked_child_allocates_and_frees_though_another_thread_held_the_lock() {
    if !in_own_process(|_| {}) {
        return;
    }
    let is_dropped_later = || {
        let (kept, gone) = mpsc::channel::<()>();
        device_backend::drop_later(kept);
        gone.recv().is_err()
    };
    assert!(is_dropped_later());
    let (held, is_held) = mpsc::channel();
    thread::spawn(move || {
        let _guard = driver_lock::lock();
        held.send(()).unwrap();
        loop {
            thread::park();
        }
    });
    is_held.recv().unwrap();
    let mut status = 0;
    // SAFETY: the child only allocates, and ends without unwinding. The alarm makes a hang a failure.
    unsafe {
        if libc::fork() == 0 {
            libc::alarm(20);
            libc::_exit((!(Device::host().alloc(4096).is_ok() && is_dropped_later())).into());
        }
        libc::wait(&raw mut status);
    }
    assert_eq!(status, 0);
}
