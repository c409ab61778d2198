use std::time::Duration;

use device_backend::{
    Device, Error, Result,
    testing::{Ability, Call, Faults, Gate},
};

#[test]
fn a_refused_copy_hands_its_buffers_back_for_a_retry() -> Result<()> {
    let (device, faults) = Faults::wrap(&Device::auto()?);
    let (stream, mut host) = (device.stream()?, device.pinned(3)?);
    host.copy_from_slice(b"abc");
    faults.fail_nth(Call::Copy, 0);
    let failed = stream.upload(host, device.alloc(3)?).wait().unwrap_err();
    let (host, memory) = failed.into_inner().unwrap();
    let (_, memory) = stream.upload(host, memory).wait()?;
    assert_eq!(&*stream.download(memory, device.pinned(3)?).wait()?.1, b"abc");
    assert_eq!(faults.injected(), 1);
    Ok(())
}

#[test]
fn without_events_a_transfer_still_waits_for_its_copy() -> Result<()> {
    let (device, faults) = Faults::wrap(&Device::auto()?);
    let (stream, host, memory) = (device.stream()?, device.pinned(8)?, device.alloc(8)?);
    faults.fail_randomly(Call::Record, 1, 0);
    let gate = Gate::hold(&stream)?;
    let upload = stream.upload(host, memory);
    assert!(!upload.wait_timeout(Duration::from_millis(30)));
    gate.open();
    upload.wait()?;
    assert!(stream.record().is_done() && faults.injected() >= 2);
    Ok(())
}

#[test]
fn a_lost_device_fails_its_waiters_and_does_not_hang_them() -> Result<()> {
    let (device, faults) = Faults::wrap(&Device::auto()?);
    let (stream, host, memory) = (device.stream()?, device.pinned(8)?, device.alloc(8)?);
    let gate = Gate::hold(&stream)?;
    let (download, event) = (stream.download(memory, host), stream.record());
    faults.lose_device();
    gate.open();
    assert!(matches!(download.wait().unwrap_err().error(), Error::Driver { .. }));
    assert!(event.is_done() && event.wait().is_err() && stream.synchronize().is_err());
    Ok(())
}

#[test]
fn a_refused_registration_hands_the_memory_back() -> Result<()> {
    let (device, faults) = Faults::wrap(&Device::auto()?);
    faults.fail_nth(Call::Register, 0);
    assert_eq!(device.register(vec![1, 2]).unwrap_err().into_inner(), Some(vec![1, 2]));
    Ok(())
}

#[test]
fn a_panic_that_panics_again_as_it_is_dropped_strands_no_work() -> Result<()> {
    struct Bomb;

    impl Drop for Bomb {
        fn drop(&mut self) {
            std::panic::panic_any(Bomb);
        }
    }

    let device = Device::auto()?;
    let stream = device.stream()?;
    stream.after(|_| std::panic::panic_any(Bomb));
    device_backend::drop_later(Bomb);
    let (dropped, is_dropped) = std::sync::mpsc::channel::<()>();
    device_backend::drop_later(dropped);
    let upload = stream.upload(device.pinned(9)?, device.alloc(9)?);
    assert!(upload.wait_timeout(std::time::Duration::from_secs(20)) && is_dropped.recv().is_err());
    upload.wait()?;

    stream.call(|| std::panic::panic_any(Bomb))?;
    assert_eq!(stream.synchronize(), Err(Error::Panicked));
    Ok(())
}

#[test]
fn faults_reach_a_coder_as_they_reach_copies() -> Result<()> {
    const LEN: usize = device_backend::codec::BLOCK;
    let (device, faults) = Faults::wrap(&Device::auto()?);
    let coder = match device.coder() {
        Err(error) if device.backend_name() == "rocm" => {
            device_backend::testing::skip(error);
            return Ok(());
        }
        coder => coder?,
    };
    let (stream, mut memory) = (device.stream()?, device.alloc(LEN)?);
    stream.write(&mut memory, &[0; LEN])?;
    faults.fail_nth(Call::Copy, 0);
    // SAFETY: the memory and the results outlive the wait.
    let [refused, queued] = [(); 2].map(|()| unsafe { coder.survey(&stream, memory.ptr(), LEN) });
    stream.synchronize()?;
    assert!(!refused.is_queued() && matches!(refused.outcome(), Err(Error::Driver { .. })));
    assert!(queued.is_queued());
    assert_eq!(queued.outcome()?.layout().stored_len(), 16);
    assert_eq!((faults.injected(), faults.device_bytes()), (1, LEN));

    faults.hide(Ability::Kernels);
    assert!(matches!(device.coder(), Err(Error::Unsupported { .. })));
    Ok(())
}
