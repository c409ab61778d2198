//! Two GPUs, and two processes that share memory, on the stand-in for HIP.

use std::{
    env,
    ffi::c_int,
    io::{self, BufRead, BufReader, Read, Write},
    process::{self, Child, Stdio},
    sync::atomic::Ordering::SeqCst,
    thread,
    time::{Duration, Instant},
};

use device_backend::{
    Address, Device, DeviceMemory, Error, Event, Exported, IpcHandle, Result,
    testing::{Faults, Gate, pattern, rerun_current_test},
};

use crate::{all_work::leave_work, rocm::on_stand_in};

const LEN: usize = 4096;

#[test]
fn the_current_gpu_is_the_threads_own() -> Result<()> {
    on_stand_in(700, "", |first, hip| {
        assert_eq!(hip.call("hipSetDevice", 1), 0);
        assert_eq!(Device::current_ordinal("rocm")?, 1);
        assert_eq!(Device::auto_current()?, Device::rocm(1)?);
        assert_eq!(thread::spawn(Device::auto_current).join().unwrap()?, *first);
        Ok(())
    })
}

#[test]
fn a_mark_of_all_work_covers_one_gpu_and_a_mark_everywhere_those_in_use() -> Result<()> {
    on_stand_in(700, "", |first, _| {
        assert_eq!(first.record_everywhere()?.len(), 1);
        let second = Device::rocm(1)?;
        let held = second.stream()?;
        let (gate, behind_it) = (Gate::hold(&held)?, held.record());
        first.record_all()?.wait()?;
        assert!(!behind_it.is_done());
        gate.open();

        for device in [first, &Faults::wrap(first).0] {
            let ended = leave_work(&second)?;
            let events = device.record_everywhere()?;
            events.iter().try_for_each(Event::wait)?;
            assert!(events.len() == 2 && ended.load(SeqCst));
        }
        Ok(())
    })
}

#[test]
fn a_refusal_for_a_capture_is_told_from_other_errors() -> Result<()> {
    const CAPTURE_UNSUPPORTED: c_int = 900;
    on_stand_in(700, "", |device, hip| {
        for code in [CAPTURE_UNSUPPORTED, 1] {
            hip.fail_next(c"hipDeviceSynchronize", code);
            let error = device.record_all().unwrap_err();
            assert_eq!(error.is_graph_capture(), code == CAPTURE_UNSUPPORTED);
        }
        device.record_all()?.wait()
    })
}

/// Has `writer` copy from `owner`'s pinned memory into its mapped memory.
fn copy_into_a_mapping(owner: &Device, writer: &Device) -> Result<()> {
    let (page, mut host) = (owner.page_size().unwrap(), owner.pinned(LEN)?);
    let (addresses, stream, mut found) = (owner.reserve(page)?, writer.stream()?, vec![0; LEN]);
    addresses.map(0..page)?;
    host.copy_from_slice(&pattern(LEN, 1));
    let (to, from) = (Address::Device(addresses.ptr()), Address::Host(host.as_mut_ptr()));
    // SAFETY: both ranges outlive the wait.
    unsafe { stream.copy_raw(to, from, LEN) }.and_then(|()| stream.synchronize())?;
    // SAFETY: the view owns the range.
    let view = unsafe { DeviceMemory::from_raw(owner, addresses.ptr(), LEN, addresses) };
    owner.stream()?.read(&view, &mut found)?;
    assert!(found == pattern(LEN, 1));
    Ok(())
}

#[test]
fn a_peer_reaches_mapped_and_pinned_memory() -> Result<()> {
    on_stand_in(700, "", |first, _| {
        let second = Device::rocm(1)?;
        copy_into_a_mapping(first, &second).and(copy_into_a_mapping(&second, first))
    })
}

#[test]
fn a_gpu_with_no_peer_still_maps_memory() -> Result<()> {
    on_stand_in(700, "no-peers", |first, _| {
        assert!(copy_into_a_mapping(first, &Device::rocm(1)?).is_err());
        copy_into_a_mapping(first, first)
    })
}

const HANDLE: &str = "MEMLANE_TEST_HANDLE";

/// The importer's process. It opens the block twice, and closes it once for each line of its input.
fn import_as_told(handle: &str) -> Result<()> {
    let bytes: Vec<u8> = handle.split(' ').map(|byte| byte.parse().unwrap()).collect();
    let (device, handle) = (Device::rocm(1)?, IpcHandle::from_bytes(&bytes)?);
    let mut imports = match device.import(&handle) {
        Err(Error::Unsupported { .. }) => Vec::new(),
        first => vec![first?, device.import(&handle)?],
    };
    loop {
        eprintln!("{} open", imports.len());
        if io::stdin().read(&mut [0]).unwrap() == 0 {
            process::exit(0);
        }
        imports.pop();
    }
}

struct Importer(Child);

impl Importer {
    fn start(handle: &IpcHandle) -> Self {
        let bytes: Vec<_> = handle.to_bytes().iter().map(u8::to_string).collect();
        let mut command = rerun_current_test();
        command.env(HANDLE, bytes.join(" ")).stdin(Stdio::piped()).stderr(Stdio::piped());
        Self(command.stdout(Stdio::null()).spawn().unwrap())
    }

    fn says(&mut self) -> String {
        BufReader::new(self.0.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap()
    }

    fn close_one(&mut self) -> String {
        self.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        self.says()
    }
}

impl Drop for Importer {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// Drops a block that another process has open, and checks that it is freed only after `let_go`.
fn assert_is_freed_after(let_go: impl FnOnce(Importer) -> Option<Importer>) -> Result<()> {
    on_stand_in(700, "", |device, _| {
        if let Ok(handle) = env::var(HANDLE) {
            return import_as_told(&handle);
        }
        let before = device.memory_info()?;
        let block: Exported = device.alloc_exported(LEN)?;
        let (handle, mut importer) = (block.handle(), Importer::start(&block.handle()));
        assert_eq!(importer.says(), "2 open");
        drop(block);
        assert_eq!(importer.close_one(), "1 open");
        assert_eq!(Importer::start(&handle).says(), "0 open", "a dropped block was imported");
        assert!(device.memory_info()?.free < before.free);

        let (_still_running, start) = (let_go(importer), Instant::now());
        while device.memory_info()? != before {
            assert!(start.elapsed() < Duration::from_secs(60), "the block was never freed");
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    })
}

#[test]
fn an_export_is_freed_after_its_importer_has_closed_it() -> Result<()> {
    assert_is_freed_after(|mut importer| {
        assert_eq!(importer.close_one(), "0 open");
        Some(importer)
    })
}

#[test]
fn an_export_is_freed_after_its_importer_has_been_killed() -> Result<()> {
    assert_is_freed_after(|_importer| None)
}
