//! A captured CUDA graph holds raw addresses, and must survive its weights' sleep.

use std::{
    error::Error,
    ffi::{c_int, c_void},
    ptr,
};

use device_backend::{
    Address, SpanCopy,
    testing::{pattern, skip},
};
use libloading::Library;
use tiered_storage::{Device, Sleep, Store};

type Handle = *mut c_void;

macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {
        let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name))?;
        assert_eq!(function($($value),*), 0, stringify!($name));
    };
}

#[test]
fn a_graph_captured_before_a_sleep_to_disk_replays_with_the_same_bits() -> Result<(), Box<dyn Error>>
{
    const LENGTHS: [usize; 4] = [(64 << 20) + 12, 3000, 70_000, 5 << 20];
    const RELAXED: c_int = 2;
    let device = Device::auto()?;
    if device.backend_name() != "cuda" {
        skip("graphs need CUDA");
        return Ok(());
    }
    let dir = tempfile::tempdir_in(memlane_cli::scratch::default_dir())?;
    let store = Store::builder(&device).stable_budget(128 << 20).spill_dir(dir.path()).build()?;
    let (stream, total) = (device.stream()?, LENGTHS.iter().sum());
    let (mut output, expected) = (device.alloc(total)?, pattern(total, 1));
    let (mut weights, mut spans, mut start) = (Vec::new(), Vec::new(), 0);
    for len in LENGTHS {
        let weight = store.build_buffer(len).stable().build()?;
        stream.write(&mut weight.write(&stream)?, &expected[start..][..len])?;
        let (from, to) = (weight.stable_ptr().ok_or("no address")?, output.ptr().add(start));
        // Small spans, so that the graph holds kernels.
        spans.extend((0..len).step_by(1 << 17).map(|at| SpanCopy {
            dst: Address::Device(to.add(at)),
            src: Address::Device(from.add(at)),
            len: (len - at).min(1 << 17),
        }));
        weights.push(weight);
        start += len;
    }

    let raw: Handle = ptr::with_exposed_provenance_mut(stream.raw().0);
    let (mut graph, mut replay) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the signatures are those of `cuda.h`, and capturing runs nothing.
    let cuda = unsafe {
        let cuda = Library::new("libcuda.so.1")?;
        // Our calls leave no context on this thread, and the driver's need one.
        let mut context = ptr::null_mut();
        call!(cuda, cuDevicePrimaryCtxRetain(&raw mut context => *mut Handle, 0 => c_int));
        call!(cuda, cuCtxSetCurrent(context => Handle));
        call!(cuda, cuStreamBeginCapture_v2(raw => Handle, RELAXED => c_int));
        stream.copy_spans_raw(&spans)?;
        call!(cuda, cuStreamEndCapture(raw => Handle, &raw mut graph => *mut Handle));
        call!(cuda, cuGraphInstantiateWithFlags(&raw mut replay => *mut Handle, graph => Handle, 0 => u64));
        cuda
    };

    let mut found = vec![0; total];
    for _ in 0..2 {
        let awake = device.memory_info()?.free;
        store.sleep(&weights, Sleep::File).wait()?;
        assert!(device.memory_info()?.free >= awake + total as u64, "the driver got nothing back");
        // A stranger takes the memory that the weights had.
        let mut stranger = device.alloc(total)?;
        found.fill(0);
        stream.write(&mut stranger, &found)?;
        stream.write(&mut output, &found)?;

        store.wake(&weights).wait()?;
        let _leases = store.acquire(&weights, &stream).wait()?;
        // SAFETY: the leases and the output outlive the blocking read.
        unsafe {
            call!(cuda, cuGraphLaunch(replay => Handle, raw => Handle));
        }
        stream.read(&output, &mut found)?;
        assert!(found == expected);
    }
    // SAFETY: the handles are alive, and idle.
    unsafe {
        call!(cuda, cuGraphExecDestroy(replay => Handle));
        call!(cuda, cuGraphDestroy(graph => Handle));
    }
    Ok(())
}
