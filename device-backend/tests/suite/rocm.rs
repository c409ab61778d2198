//! What is particular to HIP: which library is loaded, and its versions' ways.

use std::{
    collections::BTreeSet,
    env,
    ffi::{CStr, c_char, c_int},
    fs,
    path::PathBuf,
    ptr::NonNull,
    sync::mpsc,
    thread,
    time::Duration,
};

use device_backend::{
    Device, Error, Result,
    testing::{Gate, conformance, in_own_process, pattern, skip},
};
use libloading::Library;

const SETTING: &str = "MEMLANE_HIP_LIBRARY";
const STAND_IN: &str = "CPU stand-in for HIP";
/// No version of HIP has it.
const UNKNOWN: c_int = 1234;

/// The files of this process whose names start so.
fn loaded(name: &str) -> Vec<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let paths = maps.lines().filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..])));
    let is_named =
        |path: &PathBuf| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(name));
    paths.filter(is_named).collect::<BTreeSet<_>>().into_iter().collect()
}

fn the_setting() -> PathBuf {
    fs::canonicalize(env::var_os(SETTING).unwrap()).unwrap()
}

/// Only AMD's own runtime sits on HSA.
fn is_amds_runtime() -> bool {
    loaded("libamdhip64").len() == 1 && loaded("libhsa-runtime64").len() == 1
}

#[test]
fn the_suites_run_on_the_library_that_was_meant() -> Result<()> {
    let Ok(kind) = env::var("MEMLANE_TEST_HIP_KIND") else {
        skip("the backend under test isn't rocm");
        return Ok(());
    };
    let device = Device::auto()?;
    assert_eq!(device, Device::rocm(usize::from(env::var("MEMLANE_TEST_GPU") == Ok("1".into())))?);
    if kind == "amd" {
        assert!(is_amds_runtime());
        return Ok(());
    }
    assert_eq!(loaded("libamdhip64"), [the_setting()]);
    assert_eq!(device.description().contains(STAND_IN), kind == "stand-in");
    assert_eq!(device.description().contains("NVIDIA"), kind == "forwarded");
    // Or the suites would skip them.
    assert!(device.page_size().is_some());
    device.check_kernels().and(device.check_fingerprint_kernel())?;
    device.coder()?;
    crate::rocm_kernels::reduce_a_byte(&device)?;
    device.alloc_exported(1).map(drop)
}

#[test]
fn amds_runtime_has_every_function_and_no_card_is_a_clean_error() {
    if env::var_os("MEMLANE_TEST_HIP_HEADERS").is_none() {
        return skip("HIP's development package isn't known to be installed");
    }
    if in_own_process(|it| _ = it.env_remove(SETTING).env("HIP_VISIBLE_DEVICES", "-1")) {
        assert!(loaded("libamdhip64").is_empty(), "the binary must start without HIP");
        // A missing function would have been the reason instead.
        let Err(Error::Unavailable { reason, .. }) = Device::rocm(0) else { panic!("no error") };
        let (path, _) = reason.split_once(" finds no card").expect(&reason);
        assert_eq!(loaded("libamdhip64"), [fs::canonicalize(path).unwrap()]);
        assert!(is_amds_runtime());
    }
}

fn assert_is_refused(library: &str, words: &str) {
    if !cfg!(feature = "rocm") {
        return skip("built without the `rocm` feature");
    }
    if in_own_process(|it| _ = it.env(SETTING, library)) {
        let message = Device::rocm(0).unwrap_err().to_string();
        assert!(message.contains(words) && message.contains(SETTING), "{message}");
        assert!(loaded("libamdhip64").is_empty());
    }
}

#[test]
fn a_wrong_path_is_named_and_nothing_else_is_tried() {
    assert_is_refused("/absent/hip.so", "/absent/hip.so");
}

#[test]
fn another_library_is_refused_with_the_function_that_it_lacks() {
    assert_is_refused("libc.so.6", "lacks hip");
}

/// The stand-in's own interface.
pub(crate) struct StandIn(Library);

impl StandIn {
    pub(crate) fn fail_next(&self, function: &CStr, code: c_int) {
        // SAFETY: that is its signature.
        unsafe {
            let fail = self.0.get::<unsafe extern "C" fn(*const c_char, c_int)>("standInFailNext");
            fail.unwrap()(function.as_ptr(), code);
        }
    }

    /// Calls a function that takes one word at most.
    pub(crate) fn call(&self, function: &str, word: usize) -> c_int {
        // SAFETY: the tests pass what each function expects.
        unsafe { self.0.get::<unsafe extern "C" fn(usize) -> c_int>(function).unwrap()(word) }
    }
}

/// Runs `test` in a process of its own, on a stand-in for that version with those quirks.
pub(crate) fn on_stand_in(
    version: u32,
    quirks: &str,
    test: impl FnOnce(&Device, &StandIn) -> Result<()>,
) -> Result<()> {
    on_stand_in_with(version, &[("HIP_STAND_IN_QUIRKS", quirks)], test)
}

/// The same, with any variables.
pub(crate) fn on_stand_in_with(
    version: u32,
    settings: &[(&str, &str)],
    test: impl FnOnce(&Device, &StandIn) -> Result<()>,
) -> Result<()> {
    let Some(path) = env::var_os("MEMLANE_TEST_HIP_STAND_IN") else {
        skip("MEMLANE_TEST_HIP_STAND_IN doesn't name the stand-in for HIP");
        return Ok(());
    };
    let is_inside = in_own_process(|command| {
        command
            .env(SETTING, &path)
            .env("MEMLANE_RCCL_LIBRARY", &path)
            .env("MEMLANE_BACKEND", "rocm")
            .env_remove("MEMLANE_TEST_GPU")
            .envs(settings.iter().copied());
        command.env("HIP_STAND_IN_VERSION", (version * 100_000).to_string());
    });
    if !is_inside {
        return Ok(());
    }
    let device = Device::auto()?;
    assert_eq!(loaded("libamdhip64"), [the_setting()]);
    let version = format!("HIP {}.{}", version / 100, version % 100);
    assert!([STAND_IN, &version].iter().all(|words| device.description().contains(words)));
    // SAFETY: it is loaded already.
    test(&device, &StandIn(unsafe { Library::new(path) }.unwrap()))
}

fn assert_moves_bytes(device: &Device) -> Result<()> {
    let (stream, sent, mut returned) = (device.stream()?, pattern(9000, 1), vec![0; 9000]);
    let mut memory = device.alloc(sent.len())?;
    stream.write(&mut memory, &sent)?;
    stream.read(&memory, &mut returned)?;
    assert!(returned == sent);
    Ok(())
}

fn assert_lacks_virtual_memory(device: &Device, _: &StandIn) -> Result<()> {
    let before = device.memory_info()?;
    assert!(matches!(device.reserve(1), Err(Error::Unsupported { .. })));
    assert_eq!((device.page_size(), device.memory_info()?), (None, before));
    assert_moves_bytes(device)
}

#[test]
fn version_5_2_has_ipc_and_no_virtual_memory() -> Result<()> {
    on_stand_in(502, "", |device, hip| {
        assert_lacks_virtual_memory(device, hip)?;
        conformance::imports_share_a_block_and_outlive_it(device)
    })
}

#[test]
fn virtual_memory_that_keeps_its_memory_is_absent() -> Result<()> {
    on_stand_in(604, "keeps-memory", assert_lacks_virtual_memory)
}

#[test]
fn other_processes_that_allocate_during_the_trial_do_not_decide_it() -> Result<()> {
    on_stand_in(604, "crowded", |device, _| {
        assert!(device.page_size().is_some());
        Ok(())
    })
}

#[test]
fn virtual_memory_that_keeps_its_memory_is_absent_on_a_crowded_card_too() -> Result<()> {
    on_stand_in(604, "crowded, keeps-memory", |device, _| {
        assert_eq!(device.page_size(), None);
        Ok(())
    })
}

#[test]
fn virtual_memory_whose_pieces_no_copy_can_cross_is_absent() -> Result<()> {
    on_stand_in(507, "no-crossing", assert_lacks_virtual_memory)
}

#[test]
fn virtual_memory_is_absent_on_cards_that_lose_writes_to_it() -> Result<()> {
    on_stand_in(702, "gfx12", assert_lacks_virtual_memory)
}

#[test]
fn a_runtime_that_needs_equal_pieces_maps_any_and_undoes_half_a_map() -> Result<()> {
    on_stand_in(700, "equal-pieces", |device, _| {
        let (page, before) = (device.page_size().unwrap(), device.memory_info()?);
        let addresses = device.reserve(usize::try_from(before.total).unwrap() + 9 * page)?;
        assert!(addresses.ptr().addr().is_multiple_of(page as u64));
        addresses.map(0..page)?;
        addresses.map(page..4 * page)?;
        let too_much = addresses.map(4 * page..addresses.len());
        assert!(matches!(too_much, Err(Error::OutOfMemory { kind: "device", .. })));
        assert_eq!(device.memory_info()?.free, before.free - 4 * page as u64);
        // SAFETY: no work was queued.
        unsafe { addresses.unmap(0..addresses.len()) }?;
        assert_eq!(device.memory_info()?, before);
        Ok(())
    })
}

#[test]
fn refused_ipc_is_unsupported_names_the_setting_and_leaks_nothing() -> Result<()> {
    on_stand_in(603, "no-ipc", |device, _| {
        let before = device.memory_info()?;
        let Err(Error::Unsupported { reason, .. }) = device.alloc_exported(1) else { panic!() };
        assert!(reason.contains("HSA_ENABLE_IPC_MODE_LEGACY"), "{reason}");
        assert_eq!(device.memory_info()?, before);
        Ok(())
    })
}

#[test]
fn an_unknown_code_is_an_error_with_its_number_and_does_not_stick() -> Result<()> {
    on_stand_in(700, "", |device, hip| {
        let is_unknown = |error| matches!(error, Error::Driver { code: UNKNOWN, .. });
        hip.fail_next(c"hipMalloc", UNKNOWN);
        assert!(is_unknown(device.alloc(1).unwrap_err()));
        assert_eq!(hip.call("hipGetLastError", 0), 0);

        let stream = device.stream()?;
        hip.fail_next(c"hipMemcpyAsync", UNKNOWN);
        let upload = stream.upload(device.pinned(9)?, device.alloc(9)?).wait();
        assert!(is_unknown(upload.map(drop).unwrap_err().into()));
        assert_moves_bytes(device)
    })
}

#[test]
fn an_unknown_code_from_a_wait_is_never_taken_for_the_end_of_the_work() -> Result<()> {
    on_stand_in(700, "", |device, hip| {
        // At once, while the wait still spins, and later, when it sleeps.
        for after in [0, 50].map(Duration::from_millis) {
            let (stream, (ended, has_ended)) = (device.stream()?, mpsc::channel());
            stream.call(move || {
                thread::sleep(Duration::from_millis(150));
                ended.send(()).unwrap();
            })?;
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(after);
                    hip.fail_next(c"hipEventQuery", UNKNOWN);
                });
                let waited = stream.synchronize();
                assert!(matches!(waited, Ok(()) | Err(Error::Driver { code: UNKNOWN, .. })));
                assert!(has_ended.try_recv().is_ok());
            });
        }
        Ok(())
    })
}

#[test]
fn memory_that_is_registered_already_is_refused_before_hip_sees_it() -> Result<()> {
    on_stand_in(700, "", |device, hip| {
        let mut bytes = vec![0u8; 8192];
        let mut register = |device: &Device, at: usize| {
            // SAFETY: the bytes outlive every registration.
            unsafe { device.register_raw(NonNull::from(&mut bytes[at..][..4096]), ()) }
        };
        let first = register(device, 100)?;
        for at in [0, 100, 4000] {
            assert!(matches!(register(&Device::auto_nth(1)?, at), Err(Error::Invalid(_))));
        }
        drop(first);
        hip.fail_next(c"hipHostRegister", UNKNOWN);
        assert!(register(device, 0).is_err());
        register(device, 0).map(drop)
    })
}

#[test]
fn dropping_a_busy_stream_does_not_wait_for_it() -> Result<()> {
    on_stand_in(700, "", |device, _| {
        let (stream, (ended, has_ended)) = (device.stream()?, mpsc::channel());
        let gate = Gate::hold(&stream)?;
        stream.call(move || ended.send(()).unwrap())?;
        drop(stream);
        drop(device.stream()?);
        assert!(has_ended.try_recv().is_err());
        gate.open();
        has_ended.recv().unwrap();
        Ok(())
    })
}

#[test]
fn a_second_gpu_gets_its_own_work_and_the_threads_device_stays() -> Result<()> {
    on_stand_in(700, "", |first, hip| {
        let (second, before) = (Device::auto_nth(1)?, first.memory_info()?);
        assert_eq!(hip.call("hipSetDevice", 1), 0);
        let (_memory, stream) = (second.alloc(1 << 20)?, first.stream()?);
        assert!(first.memory_info()? == before && second.memory_info()?.free < before.free);
        // SAFETY: the owner is the stream.
        let adopt = |device: &Device| unsafe { device.adopt_stream(stream.raw(), stream.clone()) };
        assert!(adopt(first).is_ok() && matches!(adopt(&second), Err(Error::Invalid(_))));
        assert_moves_bytes(&second).and(assert_moves_bytes(first))?;

        let mut current: c_int = -1;
        assert_eq!(hip.call("hipGetDevice", (&raw mut current).expose_provenance()), 0);
        assert_eq!(current, 1);
        Ok(())
    })
}
