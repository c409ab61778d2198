//! Makes one loaded library call a function of ours in place of another's.
//!
//! A library keeps the address of each function that it calls in its writable data: in its global
//! offset table once the call has been bound, or in a table of its own. Only those words change. No
//! code does, and no other library sees a difference.

use std::{
    ffi::{CStr, CString, c_int, c_void},
    mem,
    ops::Range,
    ptr, slice,
    sync::atomic::{
        AtomicUsize,
        Ordering::{AcqRel, Relaxed},
    },
};

const WORD: usize = size_of::<usize>();

/// A shared library of this process, which is never unloaded from now on.
pub(super) struct Library {
    handle: *mut c_void,
    data: Vec<Range<usize>>,
    /// The part of the data that the loader has made read-only.
    sealed: Range<usize>,
}

struct Search<'a> {
    name: &'a str,
    found: Option<(CString, Library)>,
}

impl Library {
    /// The one whose file's name starts with `name`, if it has been loaded.
    pub(super) fn loaded(name: &str) -> Option<Self> {
        let mut search = Search { name, found: None };
        // SAFETY: `visit` takes the pointer as what it is, and only during this call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        let (path, library) = search.found?;
        // SAFETY: the string ends in a zero, and nothing is loaded.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        (!handle.is_null()).then_some(Self { handle, ..library })
    }

    /// The addresses that its calls of `name` may go to: a preloaded function's, and that of the
    /// one in it or in its dependencies.
    pub(super) fn functions(&self, name: &CStr) -> impl Iterator<Item = usize> + use<> {
        // SAFETY: both are handles, and the string ends in a zero.
        let find = |handle| unsafe { libc::dlsym(handle, name.as_ptr()) }.expose_provenance();
        [libc::RTLD_DEFAULT, self.handle].map(find).into_iter().filter(|&it| it != 0)
    }

    pub(super) fn calls(&self, function: usize) -> bool {
        self.words().any(|word| word.load(Relaxed) == function)
    }

    /// # Safety
    ///
    /// Both must be functions of one signature, and `ours` must stay for good. Only one thread at a
    /// time may call this.
    pub(super) unsafe fn redirect(&self, theirs: usize, ours: usize) {
        for word in self.words().filter(|word| word.load(Relaxed) == theirs) {
            let page = word.as_ptr().map_addr(|it| it - it % page_size());
            let protect = |access| {
                // SAFETY: a page of the library's data, which stays readable.
                !self.sealed.contains(&page.addr())
                    || unsafe { libc::mprotect(page.cast(), page_size(), access) } == 0
            };
            if protect(libc::PROT_READ | libc::PROT_WRITE) {
                let _ = word.compare_exchange(theirs, ours, AcqRel, Relaxed);
                protect(libc::PROT_READ);
            }
        }
    }

    fn words(&self) -> impl Iterator<Item = &AtomicUsize> {
        let addresses = |it: &Range<usize>| {
            (it.start.next_multiple_of(WORD)..it.end - it.end % WORD).step_by(WORD)
        };
        // SAFETY: an aligned word of data that stays mapped. Relaxed loads of a word are allowed on
        // read-only pages too.
        let word = |at| unsafe { AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(at)) };
        self.data.iter().flat_map(addresses).map(word)
    }
}

unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader's description of one object, and the search of `Library::loaded`.
    let (info, search) = unsafe { (&*info, &mut *search.cast::<Search<'_>>()) };
    if info.dlpi_name.is_null() {
        return 0;
    }
    // SAFETY: the loader's string, and its list of that many headers.
    let (path, headers) = unsafe {
        let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
        (CStr::from_ptr(info.dlpi_name), headers)
    };
    let file = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    if !file.starts_with(search.name.as_bytes()) {
        return 0;
    }
    let mut library = Library { handle: ptr::null_mut(), data: Vec::new(), sealed: 0..0 };
    for header in headers {
        let start = info.dlpi_addr.wrapping_add(header.p_vaddr);
        #[expect(clippy::cast_possible_truncation, reason = "they are addresses")]
        let [start, end] = [start, start.wrapping_add(header.p_memsz)].map(|it| it as usize);
        match header.p_type {
            libc::PT_LOAD if header.p_flags & libc::PF_W != 0 => library.data.push(start..end),
            // The loader rounds both ends down.
            libc::PT_GNU_RELRO => {
                library.sealed = start - start % page_size()..end - end % page_size()
            }
            _ => {}
        }
    }
    search.found = Some((path.into(), library));
    1
}

fn page_size() -> usize {
    // SAFETY: always safe.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

/// # Safety
///
/// `address` must be that of a function of type `F`.
pub(super) unsafe fn function_at<F: Copy>(address: usize) -> F {
    const { assert!(size_of::<F>() == WORD) };
    // SAFETY: the caller's promise.
    unsafe { mem::transmute_copy(&ptr::with_exposed_provenance::<c_void>(address)) }
}
