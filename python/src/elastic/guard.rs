//! Shrinks elastic budgets just before another library's allocator asks the driver for memory.
//!
//! PyTorch has no hook for that. Its out-of-memory observer can't prevent the error, and while one of
//! our pools is open, PyTorch frees no cached block. So its calls to the driver are redirected here.
//!
//! The calls arrive under the allocator's lock, on any thread, with or without the GIL. Nothing here
//! needs that lock or the GIL, and each call is forwarded unchanged.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char, c_int, c_void},
    panic::catch_unwind,
    ptr,
    sync::{
        Mutex,
        atomic::{
            AtomicU64, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use device_backend::{Device, process::Birth};
use pyo3::prelude::*;

use super::redirect::{Library, function_at};
use crate::{device::Place, error::Result, lock};

type Malloc = unsafe extern "C" fn(*mut c_void, usize) -> c_int;
type MemCreate = unsafe extern "C" fn(*mut c_void, usize, *const c_void, u64) -> c_int;
type GetDevice = unsafe extern "C" fn(*mut c_int) -> c_int;
type GetProcAddress =
    unsafe extern "C" fn(*const c_char, *mut *mut c_void, c_int, u64, *mut c_int) -> c_int;

/// The runtime's and the driver's own functions, or zero.
static MALLOC: AtomicUsize = AtomicUsize::new(0);
static MEM_CREATE: AtomicUsize = AtomicUsize::new(0);
static GET_DEVICE: AtomicUsize = AtomicUsize::new(0);

/// The guarded devices, by ordinal. The lock is also held while a library's calls are being redirected.
static GUARDED: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
/// The fork generation of the process that last guarded a device. A forked child must not call the
/// driver.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Makes the elastic budgets on `device` shrink before the loaded `library` allocates there. The
/// library must have allocated at least once. Returns the names of the functions that are now
/// redirected.
#[pyfunction]
pub(super) fn guard_allocations(
    py: Python<'_>,
    library: &str,
    device: &str,
) -> Result<Vec<String>> {
    let place = Place::named(py, Some(device))?;
    Ok(py.detach(|| guard(library, place)).unwrap_or_default())
}

fn guard(library: &str, place: Place) -> Option<Vec<String>> {
    let library = Library::loaded(library)?;
    let [get_device, malloc_name, create_name] = match place.device.backend_name() {
        "rocm" => [c"hipGetDevice", c"hipMalloc", c"hipMemCreate"],
        _ => [c"cudaGetDevice", c"cudaMalloc", c"cuMemCreate"],
    };
    GET_DEVICE.store(library.functions(get_device).last()?, Release);
    let creates = library.functions(create_name).chain(in_the_driver(create_name));
    let calls = [
        (malloc_name, &MALLOC, malloc as Malloc as usize, library.functions(malloc_name).collect()),
        (create_name, &MEM_CREATE, mem_create as MemCreate as usize, creates.collect::<Vec<_>>()),
    ];

    GENERATION.store(Birth::now().generation(), Relaxed);
    let (mut guarded, mut found) = (lock(&GUARDED), Vec::new());
    guarded.insert(place.ordinal, place.device);
    for (name, original, ours, candidates) in calls {
        if let Some(theirs) = candidates.into_iter().find(|&it| library.calls(it))
            && [0, theirs].contains(&original.load(Relaxed))
        {
            original.store(theirs, Release);
            // SAFETY: ours has the documented signature of theirs, and Python unloads no module.
            unsafe { library.redirect(theirs, ours) };
        }
        found.extend(library.calls(ours).then(|| name.to_string_lossy().into_owned()));
    }
    Some(found)
}

/// The addresses of a function of NVIDIA's driver, which libraries look up as they run.
fn in_the_driver(name: &CStr) -> Vec<usize> {
    let Some(driver) = Library::loaded("libcuda.so") else { return Vec::new() };
    let look_up = |address| {
        let (mut function, mut status) = (ptr::null_mut(), 0);
        // SAFETY: that is its signature, and the pointers are to locals.
        let code = unsafe {
            let call = function_at::<GetProcAddress>(address);
            call(name.as_ptr(), &raw mut function, 12_000, 0, &raw mut status)
        };
        (code == 0 && !function.is_null()).then(|| function.expose_provenance())
    };
    let looked_up = driver.functions(c"cuGetProcAddress_v2").filter_map(look_up);
    driver.functions(name).chain(looked_up).collect()
}

fn make_room(len: usize) {
    let _ = catch_unwind(|| {
        let mut ordinal = 0;
        if Birth::now().generation() != GENERATION.load(Relaxed) {
            return None;
        }
        // SAFETY: it was stored before any call came here, and that is its signature.
        let code = unsafe { function_at::<GetDevice>(GET_DEVICE.load(Acquire))(&raw mut ordinal) };
        let ordinal = usize::try_from(ordinal).ok().filter(|_| code == 0)?;
        let device = lock(&GUARDED).get(&ordinal).cloned()?;
        tiered_storage::make_room(&device, len as u64);
        Some(())
    });
}

unsafe extern "C" fn malloc(out: *mut c_void, len: usize) -> c_int {
    make_room(len);
    // SAFETY: the function that our caller meant, with its arguments.
    unsafe { function_at::<Malloc>(MALLOC.load(Acquire))(out, len) }
}

unsafe extern "C" fn mem_create(
    out: *mut c_void,
    len: usize,
    properties: *const c_void,
    flags: u64,
) -> c_int {
    make_room(len);
    // SAFETY: the function that our caller meant, with its arguments.
    unsafe { function_at::<MemCreate>(MEM_CREATE.load(Acquire))(out, len, properties, flags) }
}
