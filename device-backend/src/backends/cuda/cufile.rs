//! Direct file I/O through cuFile, which is loaded when the first file asks for it.

use std::{
    ffi::{c_int, c_void},
    fs::File,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::fs::OpenOptionsExt,
    },
    ptr,
    sync::OnceLock,
};

use libloading::Library;

use super::Cuda;
use crate::{
    DevicePtr, Error, Result,
    contract::ability::{DIRECT_IO, DirectIo, RawFile},
    driver_lock,
    stream::direct_file::status_flags,
};

/// The first is the only name that pip's wheels ship.
const NAMES: [&str; 2] = ["libcufile.so.0", "libcufile.so"];

/// A `CUfileError_t`.
#[repr(C)]
struct Status {
    code: c_int,
    driver_code: c_int,
}

/// A `CUfileDescr_t` that holds a descriptor.
#[repr(C)]
struct Description {
    kind: c_int,
    handle: FileHandle,
    operations: *const c_void,
}

#[repr(C)]
union FileHandle {
    fd: c_int,
    whole: *mut c_void,
}

const DESCRIPTOR: c_int = 1;

/// Handle, memory, length, offset in the file, offset in the memory.
type ReadOrWrite = unsafe extern "C" fn(*mut c_void, *mut u8, usize, i64, i64) -> isize;

struct CuFile {
    register: unsafe extern "C" fn(*mut *mut c_void, *mut Description) -> Status,
    deregister: unsafe extern "C" fn(*mut c_void),
    read: ReadOrWrite,
    write: ReadOrWrite,
}

impl CuFile {
    /// The first call's outcome stands for the life of the process. A context must be current.
    fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<CuFile>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: the library's initialisers are meant to be run by `dlopen`.
        let library = NAMES.iter().find_map(|name| unsafe { Library::new(*name) }.ok());
        let library = library.ok_or_else(|| refusal(format!("{} can't be loaded", NAMES[0])))?;
        // It starts threads of its own, so it is never unloaded.
        let library: &Library = Box::leak(Box::new(library));
        let lacks = |error| refusal(format!("{} lacks a function: {error}", NAMES[0]));
        // SAFETY: the signatures are those in `cufile.h`.
        unsafe {
            let open = library.get::<unsafe extern "C" fn() -> Status>("cuFileDriverOpen");
            open.map_err(lacks)?().check("cuFileDriverOpen")?;
            Ok(Self {
                register: *library.get("cuFileHandleRegister").map_err(lacks)?,
                deregister: *library.get("cuFileHandleDeregister").map_err(lacks)?,
                read: *library.get("cuFileRead").map_err(lacks)?,
                write: *library.get("cuFileWrite").map_err(lacks)?,
            })
        }
    }
}

impl Status {
    fn check(self, call: &str) -> Result<()> {
        match self {
            Self { code: 0, .. } => Ok(()),
            Self { code, driver_code } => Err(refusal(format!(
                "{call} answered {code} (driver code {driver_code}); NVIDIA's gdscheck tells why"
            ))),
        }
    }
}

/// What a [`RawFile`] points to.
struct RegisteredFile {
    handle: *mut c_void,
    _file: File,
}

/// cuFile refuses a descriptor with flags that it doesn't expect, such as `O_TMPFILE`.
fn reopen_plainly(fd: BorrowedFd<'_>) -> Result<File> {
    let (flags, path) = (status_flags(fd)?, format!("/proc/thread-self/fd/{}", fd.as_raw_fd()));
    let mut options = File::options();
    let mode = flags & libc::O_ACCMODE;
    options.read(mode != libc::O_WRONLY).write(mode != libc::O_RDONLY);
    let file = options.custom_flags(flags & libc::O_DIRECT).open(&path);
    file.map_err(|error| refusal(format!("{path} can't be opened: {error}")))
}

/// # Safety
///
/// The file must be open.
unsafe fn handle_of(file: RawFile) -> *mut c_void {
    // SAFETY: the caller's promise.
    unsafe { (*ptr::with_exposed_provenance::<RegisteredFile>(file.0)).handle }
}

fn refusal(reason: String) -> Error {
    Error::Unsupported { ability: DIRECT_IO, reason }
}

/// cuFile answers -1 for the file system's errors, and other negative numbers for its own.
fn count(call: &'static str, result: isize) -> Result<usize> {
    usize::try_from(result).map_err(|_| match result {
        -1 => Error::system(call, &io::Error::last_os_error()),
        _ => refusal(format!("{call} answered {}", result.unsigned_abs())),
    })
}

// SAFETY: cuFile's plain reads and writes return only once they have ended.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl DirectIo for Cuda {
    unsafe fn open(&self, fd: BorrowedFd<'_>) -> Result<RawFile> {
        let (mut file, mut handle) = (ptr::null_mut(), FileHandle { whole: ptr::null_mut() });
        let plain = reopen_plainly(fd)?;
        handle.fd = plain.as_raw_fd();
        let mut description = Description { kind: DESCRIPTOR, handle, operations: ptr::null() };
        // cuFile allocates and pins buffers of its own.
        let _guard = driver_lock::lock();
        self.context.enter(|_| {
            unsafe { (CuFile::get()?.register)(&raw mut file, &raw mut description) }
                .check("cuFileHandleRegister")
        })?;
        Ok(RawFile(
            Box::into_raw(Box::new(RegisteredFile { handle: file, _file: plain }))
                .expose_provenance(),
        ))
    }

    unsafe fn close(&self, file: RawFile) {
        let file =
            unsafe { Box::from_raw(ptr::with_exposed_provenance_mut::<RegisteredFile>(file.0)) };
        let _ =
            self.context.enter(|_| CuFile::get().map(|it| unsafe { (it.deregister)(file.handle) }));
    }

    unsafe fn read(&self, file: RawFile, dst: DevicePtr, len: usize, offset: u64) -> Result<usize> {
        let (file, offset) = (unsafe { handle_of(file) }, offset.cast_signed());
        self.context.enter(|_| {
            count("cuFileRead", unsafe {
                (CuFile::get()?.read)(file, dst.as_ptr(), len, offset, 0)
            })
        })
    }

    unsafe fn write(
        &self,
        file: RawFile,
        src: DevicePtr,
        len: usize,
        offset: u64,
    ) -> Result<usize> {
        let (file, offset) = (unsafe { handle_of(file) }, offset.cast_signed());
        self.context.enter(|_| {
            count("cuFileWrite", unsafe {
                (CuFile::get()?.write)(file, src.as_ptr(), len, offset, 0)
            })
        })
    }
}
