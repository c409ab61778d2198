//! Marks of all the work of a device.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use device_backend::{
    Device, Result,
    testing::{Gate, in_own_process, skip},
};

/// Leaves slow work on a stream that is then destroyed. The flag rises when the work has ended.
pub(crate) fn leave_work(device: &Device) -> Result<Arc<AtomicBool>> {
    let ended = Arc::new(AtomicBool::new(false));
    let flag = ended.clone();
    device.stream()?.call(move || {
        thread::sleep(Duration::from_millis(100));
        flag.store(true, SeqCst);
    })?;
    Ok(ended)
}

// Each has its own process, since it would wait for the other tests' gates.

#[test]
fn a_mark_of_all_work_covers_a_destroyed_stream() -> Result<()> {
    if in_own_process(|_| ()) {
        let device = Device::auto()?;
        let ended = leave_work(&device)?;
        device.record_all()?.wait()?;
        assert!(ended.load(SeqCst));

        let (stream, ended) = (device.stream()?, leave_work(&device)?);
        for event in device.record_everywhere()? {
            stream.wait_event(&event)?;
        }
        stream.synchronize()?;
        assert!(ended.load(SeqCst));
    }
    Ok(())
}

#[test]
fn a_mark_of_all_work_neither_blocks_nor_covers_later_work() -> Result<()> {
    let device = Device::auto()?;
    if !device.is_host() && !crate::cuda::has_context_events(&device) {
        skip("this driver has no event for a whole device");
    } else if in_own_process(|_| ()) {
        let (first, second) = (device.stream()?, device.stream()?);
        let earlier = Gate::hold(&first)?;
        let event = device.record_all()?;
        assert!(!event.is_done());
        earlier.open();
        first.synchronize()?;
        let _later = Gate::hold(&second)?;
        let later = second.record();
        event.wait()?;
        assert!(!later.is_done());
    }
    Ok(())
}
