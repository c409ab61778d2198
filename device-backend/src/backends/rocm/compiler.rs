//! hipRTC, which compiles our kernels at run time for whichever card there is.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    path::Path,
    ptr,
    sync::OnceLock,
};

use super::runtime::Runtime;
use crate::{
    Error, Result,
    backends::vendor::{Names, checked, functions, kernels::Source},
    contract::ability::KERNELS,
};

/// A `hiprtcResult`.
pub(super) type RtcCode = c_int;
/// A `hiprtcProgram`.
pub(super) type Program = *mut c_void;

/// They keep floats exact. `cargo xtask amdgcn` reads them too.
const OPTIONS: &str = include_str!("../../kernels/gpu/hip_options.txt");

const HIPRTC: Names = Names {
    product: "ROCm's hipRTC",
    setting: "MEMLANE_HIPRTC_LIBRARY",
    files: &["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so.5", "libhiprtc.so"],
    toolkit: Some(super::TOOLKIT),
    in_wheel: "torch/lib",
};

functions!(Compiler {
    hiprtcGetErrorString(RtcCode) -> *const c_char;
    hiprtcCreateProgram(
        *mut Program, *const c_char, *const c_char, c_int, *mut *const c_char, *mut *const c_char
    ) -> RtcCode;
    hiprtcCompileProgram(Program, c_int, *mut *const c_char) -> RtcCode;
    hiprtcGetProgramLogSize(Program, *mut usize) -> RtcCode;
    hiprtcGetProgramLog(Program, *mut c_char) -> RtcCode;
    hiprtcGetCodeSize(Program, *mut usize) -> RtcCode;
    hiprtcGetCode(Program, *mut c_char) -> RtcCode;
    hiprtcDestroyProgram(*mut Program) -> RtcCode;
});

fn unsupported(reason: String) -> Error {
    Error::Unsupported { ability: KERNELS, reason }
}

/// Strings, and the array of pointers that C takes them as.
fn c_strings<'a>(texts: impl IntoIterator<Item = &'a str>) -> (Vec<CString>, Vec<*const c_char>) {
    let owned: Vec<_> = texts.into_iter().map(|it| CString::new(it).unwrap_or_default()).collect();
    let pointers = owned.iter().map(|it| it.as_ptr()).collect();
    (owned, pointers)
}

impl Compiler {
    /// The first call's outcome stands for the life of the process.
    pub(super) fn get(hip: &Runtime) -> Result<&'static Self> {
        static COMPILER: OnceLock<Result<Compiler>> = OnceLock::new();
        COMPILER.get_or_init(|| Self::load(Path::new(&hip.path()))).as_ref().map_err(Clone::clone)
    }

    /// Another version's compiler may make code that this runtime can't load. So the runtime itself
    /// comes first, which holds the compiler up to version 6, and then its folder.
    fn load(runtime: &Path) -> Result<Self> {
        let beside = HIPRTC.files.iter().map(|file| runtime.with_file_name(file));
        let mut near = HIPRTC.unless_set([runtime.to_owned()].into_iter().chain(beside));
        if let Some(compiler) = near.find_map(|library| Self::resolve(library).ok()) {
            return Ok(compiler);
        }
        Self::resolve(HIPRTC.open().map_err(unsupported)?).map_err(|symbol| {
            let Names { product, setting, .. } = HIPRTC;
            unsupported(format!(
                "the library found for hipRTC lacks {symbol}; set {setting} to that of {product}"
            ))
        })
    }

    /// The code for a target such as `gfx942`, or else for the thread's current GPU.
    pub(super) fn compile(&self, source: &Source, target: Option<&str>) -> Result<Vec<u8>> {
        let file = format!("{}.cu", source.name);
        let (_main, main) = c_strings([source.text, &file]);
        let (_names, mut names) = c_strings(source.includes.iter().map(|&(name, _)| name));
        let (_texts, mut texts) = c_strings(source.includes.iter().map(|&(_, text)| text));
        let target = target.map(|target| format!("--offload-arch={target}"));
        let (_options, mut options) = c_strings(OPTIONS.lines().chain(target.as_deref()));
        let [includes, count] =
            [&names, &options].map(|list| c_int::try_from(list.len()).expect("there are a few"));

        let mut program = ptr::null_mut();
        // SAFETY: each array has as many strings as is said, and all outlive the program.
        unsafe {
            let (texts, names) = (texts.as_mut_ptr(), names.as_mut_ptr());
            checked!(
                self,
                hiprtcCreateProgram(&raw mut program, main[0], main[1], includes, texts, names)
            )?;
            let code = checked!(self, hiprtcCompileProgram(program, count, options.as_mut_ptr()))
                .map_err(|error| {
                    let cause = self.complaint(program).unwrap_or_else(|| error.to_string());
                    unsupported(format!("hipRTC can't compile {file}: {cause}"))
                })
                .and_then(|()| self.code(program));
            (self.hiprtcDestroyProgram)(&raw mut program);
            code
        }
    }

    /// # Safety
    ///
    /// The program must be alive.
    unsafe fn code(&self, program: Program) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the caller's promise, and the code has the length that was asked for.
        unsafe {
            checked!(self, hiprtcGetCodeSize(program, &raw mut len))?;
            let mut code = vec![0u8; len];
            checked!(self, hiprtcGetCode(program, code.as_mut_ptr().cast())).map(|()| code)
        }
    }

    /// The log's first error, or else its first line.
    ///
    /// # Safety
    ///
    /// The program must be alive.
    unsafe fn complaint(&self, program: Program) -> Option<String> {
        let mut len = 0;
        // SAFETY: the caller's promise. The log has room for a NUL, which its length may not count.
        let log = unsafe {
            checked!(self, hiprtcGetProgramLogSize(program, &raw mut len)).ok()?;
            let mut log = vec![0u8; len + 1];
            checked!(self, hiprtcGetProgramLog(program, log.as_mut_ptr().cast())).ok()?;
            log
        };
        let log = CStr::from_bytes_until_nul(&log).ok()?.to_string_lossy();
        log.lines().find(|line| line.contains("error:")).or(log.lines().next()).map(Into::into)
    }

    fn check(&self, call: &'static str, code: RtcCode) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: there is no precondition, and a text is a static C string.
        let message = unsafe {
            match (self.hiprtcGetErrorString)(code) {
                text if text.is_null() => "an unknown error".into(),
                text => CStr::from_ptr(text).to_string_lossy().into_owned(),
            }
        };
        Err(Error::Driver { call, code, message })
    }
}

#[cfg(test)]
mod tests {
    use std::env;

    use super::*;
    use crate::{
        backends::vendor::kernels::SOURCES,
        testing::{in_own_process, skip},
    };

    /// The oldest compiler that we take knows it.
    const TARGET: Option<&str> = Some("gfx90a");

    /// AMD's own compiler needs no card.
    fn with_amds_compiler(test: impl FnOnce(&Compiler)) {
        if env::var_os("MEMLANE_TEST_HIP_HEADERS").is_none() {
            return skip("HIP's development package isn't known to be installed");
        }
        if in_own_process(|it| _ = it.env_remove("MEMLANE_HIP_LIBRARY")) {
            test(Compiler::get(Runtime::get().unwrap()).unwrap());
        }
    }

    fn assert_compiles(compiler: &Compiler, source: &Source) {
        let code = compiler.compile(source, TARGET).unwrap();
        let has_its_name = code.windows(source.name.len()).any(|it| it == source.name.as_bytes());
        assert!(code.starts_with(b"\x7fELF") && has_its_name, "{}", source.name);
    }

    #[test]
    fn amds_compiler_takes_a_kernel_and_its_error_is_passed_on() {
        with_amds_compiler(|compiler| {
            assert_compiles(compiler, SOURCES[0]);
            let (text, includes) = ("#include \"part/wrong.cuh\"", &[("part/wrong.cuh", "y x;")]);
            let error = compiler.compile(&Source { text, includes, ..*SOURCES[0] }, TARGET);
            let message = error.unwrap_err().to_string();
            assert!(message.contains("wrong.cuh:1:1: error: unknown type name 'y'"), "{message}");
        });
    }

    #[test]
    #[ignore = "slow: the large kernels take seconds to compile"]
    fn amds_compiler_takes_every_kernel() {
        with_amds_compiler(|compiler| SOURCES.iter().for_each(|it| assert_compiles(compiler, it)));
    }
}
