//! The OpenMP threads of the caller's library, lent to a group.
//!
//! They spin for milliseconds after each of the library's operations. So they are awake when a call begins, and
//! helpers of our own would have to fight them for the cores.

use std::{
    ffi::{CStr, CString, c_int, c_uint, c_void},
    fs, mem,
    os::unix::ffi::OsStrExt,
    path::Path,
};

use local_coll::ThreadPool;

use super::queue;

type Body = extern "C" fn(*mut c_void);
type Number = extern "C" fn() -> c_int;

/// GNU's entry points, which Intel's and LLVM's runtimes have too.
#[derive(Clone, Copy)]
pub(super) struct OpenMp {
    parallel: unsafe extern "C" fn(Body, *mut c_void, c_uint, c_uint),
    max_threads: Number,
    thread_number: Number,
    level: Number,
    places: Number,
    place_size: extern "C" fn(c_int) -> c_int,
    place_cores: unsafe extern "C" fn(c_int, *mut c_int),
}

impl OpenMp {
    /// The runtime that a library uses, which must be loaded and stay so.
    pub(super) fn of(library: &Path) -> Option<Self> {
        // GNU's runtime would wait for ever for threads that were its parent's.
        if is_forked() {
            return None;
        }
        let path = CString::new(library.as_os_str().as_bytes()).ok()?;
        // SAFETY: it loads nothing. The handle is never closed.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        // As the library's own calls do, it prefers a runtime that was preloaded.
        let find = |name: &CStr| {
            // SAFETY: both are handles.
            let found =
                [libc::RTLD_DEFAULT, handle].map(|it| unsafe { libc::dlsym(it, name.as_ptr()) });
            found.into_iter().find(|it| !it.is_null())
        };
        // SAFETY: OpenMP and GNU's ABI give the functions of these names those types.
        unsafe {
            let number = |name| find(name).map(|it| mem::transmute::<*mut c_void, Number>(it));
            Some(Self {
                parallel: mem::transmute::<
                    *mut c_void,
                    unsafe extern "C" fn(Body, *mut c_void, c_uint, c_uint),
                >(find(c"GOMP_parallel")?),
                max_threads: number(c"omp_get_max_threads")?,
                thread_number: number(c"omp_get_thread_num")?,
                level: number(c"omp_get_level")?,
                places: number(c"omp_get_num_places")?,
                place_size: mem::transmute::<*mut c_void, extern "C" fn(c_int) -> c_int>(find(
                    c"omp_get_place_num_procs",
                )?),
                place_cores: mem::transmute::<*mut c_void, unsafe extern "C" fn(c_int, *mut c_int)>(
                    find(c"omp_get_place_proc_ids")?,
                ),
            })
        }
    }

    fn count(self) -> usize {
        (self.max_threads)().try_into().unwrap_or(1)
    }
}

/// Whether this process was forked, and hasn't run a new program since.
fn is_forked() -> bool {
    const FORKED_WITHOUT_EXEC: u64 = 0x40;
    let status = fs::read("/proc/self/stat").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let flags = status.rsplit_once(") ").and_then(|it| it.1.split(' ').nth(6)?.parse::<u64>().ok());
    flags.is_none_or(|it| it & FORKED_WITHOUT_EXEC != 0)
}

impl ThreadPool for OpenMp {
    /// Returns 0 unless the whole team can be used. A parallel region waits for all its threads, so a
    /// team larger than the rank's cores would stall for whole time slices, and asking for a smaller
    /// team would end the other threads. A queue's thread would also start a second team of its own.
    fn threads(&self, share: usize) -> usize {
        let is_free = (self.level)() == 0 && !queue::is_serving_any();
        Some(self.count()).filter(|count| is_free && (2..=share).contains(count)).unwrap_or(0)
    }

    fn run(&self, work: &(dyn Fn(usize) + Sync)) {
        type Region<'a> = (Number, &'a (dyn Fn(usize) + Sync));

        extern "C" fn body(region: *mut c_void) {
            // SAFETY: it is the one below, which outlives the parallel region.
            let (number, work) = unsafe { *region.cast::<Region<'_>>() };
            work(number().try_into().unwrap_or(usize::MAX));
        }

        let mut region: Region<'_> = (self.thread_number, work);
        // SAFETY: it returns once all threads have run `body`. Zero asks for the usual number of them.
        unsafe { (self.parallel)(body, (&raw mut region).cast(), 0, 0) }
    }

    fn spins(&self) -> bool {
        true
    }

    /// The cores of OpenMP's places, which exist under `OMP_PROC_BIND` or `OMP_PLACES`.
    fn cores(&self) -> Vec<usize> {
        let of_place = |place| {
            let mut cores = vec![0; (self.place_size)(place).try_into().unwrap_or(0)];
            // SAFETY: it writes as many as the place has.
            unsafe { (self.place_cores)(place, cores.as_mut_ptr()) };
            cores
        };
        (0..(self.places)()).flat_map(of_place).filter_map(|it| it.try_into().ok()).collect()
    }
}
