//! What is particular to CUDA: a thread's context, and captures of graphs.

use std::{ffi::c_int, thread};

use device_backend::{
    Device, RawStream, Result,
    testing::{in_own_process, pattern, skip},
};
use libloading::Library;

const NON_BLOCKING: usize = 1;
const GLOBAL_CAPTURE: usize = 0;

/// The driver, as another library in the process would call it.
struct Driver(Library);

impl Driver {
    fn open() -> Self {
        // SAFETY: the backend has loaded it already.
        Self(unsafe { Library::new("libcuda.so.1") }.unwrap())
    }

    /// Calls a function that takes two words at most.
    fn call(&self, name: &str, first: usize, second: usize) -> c_int {
        type Function = unsafe extern "C" fn(usize, usize) -> c_int;
        // SAFETY: the tests pass what each function expects.
        unsafe { self.0.get::<Function>(name).unwrap()(first, second) }
    }

    /// Calls a function whose first argument takes a handle, and gives that.
    fn get(&self, name: &str, second: usize) -> usize {
        let mut handle = 0usize;
        assert_eq!(self.call(name, (&raw mut handle).expose_provenance(), second), 0, "{name}");
        handle
    }

    fn context(&self) -> usize {
        self.get("cuCtxGetCurrent", 0)
    }

    fn bind_primary_context(&self) -> usize {
        let context = self.get("cuDevicePrimaryCtxRetain", 0);
        assert_eq!(self.call("cuCtxSetCurrent", context, 0), 0);
        context
    }

    fn begin_capture(&self, flags: usize) -> usize {
        let stream = self.get("cuStreamCreate", flags);
        assert_eq!(self.call("cuStreamBeginCapture_v2", stream, GLOBAL_CAPTURE), 0);
        stream
    }

    /// Whether the capture was still good.
    fn end_capture(&self, stream: usize) -> bool {
        let mut graph = 0usize;
        self.call("cuStreamEndCapture", stream, (&raw mut graph).expose_provenance()) == 0
    }
}

pub(crate) fn has_context_events(device: &Device) -> bool {
    // SAFETY: the symbol is only looked up.
    device.backend_name() == "cuda"
        && unsafe { Driver::open().0.get::<unsafe extern "C" fn()>("cuCtxRecordEvent").is_ok() }
}

fn on_cuda(test: impl FnOnce(&Device, &Driver) -> Result<()>) -> Result<()> {
    let device = Device::auto()?;
    if device.backend_name() != "cuda" {
        skip("the backend under test isn't cuda");
    } else if in_own_process(|_| ()) {
        test(&device, &Driver::open())?;
    }
    Ok(())
}

fn use_every_kind_of_call(device: &Device) -> Result<()> {
    let (stream, sent, mut returned) = (device.stream()?, pattern(9000, 1), vec![0; 9000]);
    let (mut memory, _pinned) = (device.alloc(sent.len())?, device.pinned(4096)?);
    stream.write(&mut memory, &sent)?;
    stream.read(&memory, &mut returned)?;
    assert!(returned == sent);
    device.record_everywhere()?.iter().try_for_each(device_backend::Event::wait)
}

#[test]
fn a_thread_keeps_its_context_or_its_lack_of_one() -> Result<()> {
    on_cuda(|device, driver| {
        assert_eq!(driver.context(), 0, "opening the device left a context");
        let on_a_new_thread = || {
            assert_eq!(Device::current_ordinal("cuda")?, 0);
            assert_eq!(Device::auto_current()?, *device);
            use_every_kind_of_call(device)?;
            assert_eq!(driver.context(), 0);

            let context = driver.bind_primary_context();
            assert_eq!(Device::current_ordinal("cuda")?, 0);
            use_every_kind_of_call(device)?;
            assert_eq!(driver.context(), context);
            Ok(())
        };
        thread::scope(|scope| scope.spawn(on_a_new_thread).join().unwrap())
    })
}

#[test]
fn a_foreign_capture_shows_on_its_stream_and_never_on_the_default_one() -> Result<()> {
    on_cuda(|device, driver| {
        driver.bind_primary_context();
        for flags in [0, NON_BLOCKING] {
            // SAFETY: neither stream is ever destroyed, or given any work.
            let adopt = |handle| unsafe { device.adopt_stream(RawStream(handle), ()) };
            let (default, handle) = (adopt(0)?, driver.begin_capture(flags));
            let foreign = adopt(handle)?;
            assert!(foreign.is_capturing() && !default.is_capturing());
            drop(foreign.record_captured()?);
            assert!(driver.end_capture(handle), "the capture was ruined");
            assert!(!foreign.is_capturing());
        }
        Ok(())
    })
}

#[test]
fn a_mark_of_all_work_is_refused_during_a_capture_and_works_after_it() -> Result<()> {
    on_cuda(|device, driver| {
        driver.bind_primary_context();
        for flags in [0, NON_BLOCKING] {
            let stream = driver.begin_capture(flags);
            let error = device.record_all().unwrap_err();
            assert!(error.is_graph_capture(), "{error}");
            let is_intact = driver.end_capture(stream);
            assert!(is_intact || flags == NON_BLOCKING, "a blocking stream's capture was ruined");
            device.record_all()?.wait()?;
        }
        use_every_kind_of_call(device)
    })
}
