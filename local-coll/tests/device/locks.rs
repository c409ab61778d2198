//! Calls beside threads that allocate and free, and so take the driver lock.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use device_backend::{driver_lock, testing::ApplicationLock};
use local_coll::{DType, Device, Op};

use crate::{
    job::{each_case, finish},
    rank::{Lack, Rank},
};

fn churn(device: &Device) {
    drop((device.alloc(1 << 20).unwrap(), device.pinned(4096).unwrap()));
}

#[test]
fn a_thread_allocates_and_frees_while_calls_are_pending() {
    each_case(
        [(false, Lack::Nothing), (true, Lack::Nothing), (true, Lack::Ipc)],
        |me, &(is_installed, lack)| {
            if is_installed {
                driver_lock::install(ApplicationLock::default()).unwrap();
            }
            let mut it = Rank::new(me, lack);
            static IS_OVER: AtomicBool = AtomicBool::new(false);
            let device = it.device.clone();
            let other = thread::spawn(move || {
                while !IS_OVER.load(Relaxed) {
                    churn(&device);
                    thread::sleep(Duration::from_micros(200));
                }
            });
            for round in 0..10 {
                let (data, stream) = (it.upload(&[1; 4096]), it.stream.clone());
                if round % 2 == me.rank {
                    stream.call(|| thread::sleep(Duration::from_millis(10))).unwrap();
                }
                // After the first call, none needs the lock, so its holder may wait for one.
                let _guard = (round >= 5).then(driver_lock::lock);
                let scratch = it.upload(&[0; 64]);
                let pending = it.group.submit(data, move |group, data| {
                    // Freed by the group's thread, which must not wait for the lock.
                    drop(scratch);
                    group.on(&stream).all_reduce(data, DType::U8, Op::Sum)
                });
                churn(&it.device);
                let data = pending.wait().unwrap();
                assert_eq!(it.download(&data), [2; 4096]);
            }
            IS_OVER.store(true, Relaxed);
            other.join().unwrap();
        },
        |job, _| finish(job.start_all(2)),
    );
}
