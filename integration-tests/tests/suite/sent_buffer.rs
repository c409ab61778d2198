//! A peer must keep no hold on memory that was sent to it.

use std::{env, error::Error, process, time::Duration};

use device_backend::testing::{in_own_process, pattern, rerun_current_test};
use local_coll::{Channel, DType, TensorSpec};
use memlane_cli::{child::spawn_tied, ram, scratch};
use tiered_storage::{Device, Sleep, Store};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const LEN: usize = 96 << 20;
const ROUNDS: usize = 2;
const TIMEOUT: Duration = Duration::from_secs(60);
/// Holds the key, in the receiver's process.
const RECEIVER: &str = "MEMLANE_TEST_RECEIVER";

#[test]
fn a_stable_buffer_that_was_sent_gives_the_driver_its_memory_back_in_a_sleep() -> Result {
    if let Ok(key) = env::var(RECEIVER) {
        return receive(&key);
    }
    // Other tests would disturb the count of this process's memory.
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let key = format!("sent-buffer-{}-{:x}", process::id(), fastrand::u64(..));
    let mut peer = spawn_tied(rerun_current_test().env(RECEIVER, &key), libc::SIGKILL)?;
    let sender = Channel::new(key).sender()?.with_timeout(TIMEOUT);

    let (device, dir) = (Device::auto()?, tempfile::tempdir_in(scratch::default_dir())?);
    // The first sleep pins the ring, which at its default size would hide what the sleep gives back.
    let builder = Store::builder(&device).stable_budget(LEN as u64).ring_size(4 << 20);
    let store = builder.spill_dir(dir.path()).build()?;
    let (stream, buffer) = (device.stream()?, store.build_buffer(LEN).stable().build()?);
    stream.write(&mut buffer.write(&stream)?, &pattern(LEN, 1))?;
    let (spec, address) = (TensorSpec::new(DType::U8, &[LEN])?, buffer.stable_ptr());

    for _ in 0..ROUNDS {
        let lease = buffer.read(&stream)?;
        assert_eq!(Some(lease.ptr()), address);
        sender.send_device(&spec, &lease, &stream)?;
        drop(lease);
        // From its answer on, the peer is connected and allocates nothing.
        sender.reverse().recv::<u8>()?;

        let awake = in_use(&device)?;
        store.sleep([&buffer], Sleep::File).wait()?;
        let returned = awake.saturating_sub(in_use(&device)?);
        // A process's count also takes in what the move to the file touched.
        let least = if device.is_host() { LEN / 4 * 3 } else { LEN };
        assert!(returned >= least as u64, "the driver got {returned} of {LEN} bytes back");
    }
    sender.send::<u8>(&TensorSpec::new(DType::U8, &[0])?, &[])?;
    assert!(peer.wait()?.success());
    Ok(())
}

fn receive(key: &str) -> Result {
    let receiver = Channel::new(key).receiver()?.with_timeout(TIMEOUT);
    let device = Device::auto()?;
    let (stream, mut memory) = (device.stream()?, device.alloc(LEN)?);
    let (mut found, expected) = (vec![0; LEN], pattern(LEN, 1));
    for _ in 0..ROUNDS {
        found.fill(0);
        stream.write(&mut memory, &found)?;
        receiver.recv_device(&mut memory, &stream)?;
        stream.read(&memory, &mut found)?;
        assert!(found == expected);
        receiver.reverse().send::<u8>(&TensorSpec::new(DType::U8, &[0])?, &[])?;
    }
    // An exit would free memory while the sender counts.
    receiver.recv::<u8>()?;
    Ok(())
}

/// The host's free memory changes with every other program, so there this process's stands in.
fn in_use(device: &Device) -> Result<u64> {
    if device.is_host() {
        return Ok(ram::resident().ok_or("the kernel doesn't say what is resident")?);
    }
    let memory = device.memory_info()?;
    Ok(memory.total - memory.free)
}
