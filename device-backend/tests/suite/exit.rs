//! A process ends well while its threads are in a vendor's library. The stand-in aborts if its
//! teardown meets one.

use std::{mem, thread, time::Duration};

use device_backend::{Communicator, Device, Result, drop_later};

use crate::{
    communicator::{await_join, eventually},
    rocm::on_stand_in,
};

fn joined(device: &Device) -> Result<Communicator> {
    let communicator = device.communicator(&device.communicator_id()?, 0, 1, Duration::MAX)?;
    await_join(device, &communicator).map(|()| communicator)
}

/// Returns from the test, and so exits, as soon as the library has begun to close.
fn exit_during(close: impl FnOnce(Communicator)) -> Result<()> {
    on_stand_in(700, "", |device, library| {
        close(joined(device)?);
        eventually(|| library.call("standInIsClosing", 0) == 1);
        Ok(())
    })
}

#[test]
fn threads_that_outlive_main_keep_out_of_the_runtimes_teardown() -> Result<()> {
    on_stand_in(700, "slow-exit", |device, _| {
        let device = device.clone();
        thread::spawn(move || {
            loop {
                drop(device.alloc(1));
            }
        });
        Ok(())
    })
}

#[test]
fn threads_that_outlive_main_keep_out_of_the_collective_librarys_teardown() -> Result<()> {
    on_stand_in(700, "", |device, _| {
        let communicator = mem::ManuallyDrop::new(joined(device)?);
        thread::spawn(move || while communicator.check().is_ok() {});
        Ok(())
    })
}

#[test]
fn an_exit_waits_for_a_slow_close() -> Result<()> {
    exit_during(drop_later)
}

#[test]
fn an_exit_waits_for_a_slow_abort() -> Result<()> {
    exit_during(|communicator| mem::ManuallyDrop::new(communicator).abort())
}
