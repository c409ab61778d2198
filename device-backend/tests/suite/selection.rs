use std::process::Command;

use device_backend::{
    Device, Error, RawStream,
    testing::{in_own_process, skip},
};

#[test]
fn the_forced_backend_is_the_one_under_test() {
    match std::env::var("MEMLANE_BACKEND") {
        Ok(forced) => assert_eq!(Device::auto().unwrap().backend_name(), forced),
        Err(_) => skip("MEMLANE_BACKEND is not set"),
    }
}

fn hide_cards(command: &mut Command) -> &mut Command {
    command.envs([("CUDA_VISIBLE_DEVICES", ""), ("HIP_VISIBLE_DEVICES", "-1")])
}

#[test]
fn with_no_card_a_gpu_is_an_error_and_auto_is_the_host() {
    if in_own_process(|it| _ = hide_cards(it).env_remove("MEMLANE_BACKEND")) {
        assert!(matches!(Device::cuda(0), Err(Error::Unavailable { .. })));
        assert!(matches!(Device::rocm(0), Err(Error::Unavailable { .. })));
        assert_eq!(
            [Device::auto().unwrap(), Device::auto_nth(3).unwrap()],
            [(); 2].map(|()| Device::host())
        );
    }
}

#[test]
fn forced_cuda_with_no_card_does_not_fall_back() {
    if in_own_process(|it| _ = hide_cards(it).env("MEMLANE_BACKEND", "cuda")) {
        assert!(matches!(Device::auto(), Err(Error::Unavailable { .. })));
    }
}

#[test]
fn forced_rocm_with_no_card_does_not_fall_back() {
    if in_own_process(|it| _ = hide_cards(it).env("MEMLANE_BACKEND", "rocm")) {
        assert!(matches!(Device::auto(), Err(Error::Unavailable { .. })));
    }
}

#[test]
fn an_unknown_backend_is_named() {
    if in_own_process(|it| _ = it.env("MEMLANE_BACKEND", "tpu")) {
        assert!(Device::auto().unwrap_err().to_string().contains("\"tpu\""));
    }
}

#[test]
fn a_bad_ordinal_is_an_error_with_the_count() {
    if Device::auto().unwrap().is_host() {
        return skip("no GPU");
    }
    for bad in [1000, usize::MAX] {
        let error = Device::auto_nth(bad).unwrap_err();
        assert!(matches!(error, Error::NoSuchDevice { ordinal, count: 1.., .. } if ordinal == bad));
    }
}

#[test]
fn the_legacy_default_stream_is_adopted_and_the_per_thread_one_refused() {
    let device = Device::auto().unwrap();
    if device.is_host() {
        return skip("no GPU");
    }
    // SAFETY: the default streams live as long as the process.
    let [null, legacy, per_thread] =
        [0, 1, 2].map(|raw| unsafe { device.adopt_stream(RawStream(raw), ()) });
    null.unwrap().synchronize().unwrap();
    legacy.unwrap().synchronize().unwrap();
    assert!(per_thread.unwrap_err().to_string().contains("per-thread"));
}
