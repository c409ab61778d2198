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

#[test]
fn with_no_card_cuda_is_an_error_and_auto_is_the_host() {
    if in_own_process(|it| _ = it.env("CUDA_VISIBLE_DEVICES", "").env_remove("MEMLANE_BACKEND")) {
        assert!(matches!(Device::cuda(0), Err(Error::Unavailable { .. })));
        assert_eq!(Device::auto().unwrap(), Device::host());
    }
}

#[test]
fn a_forced_backend_with_no_card_does_not_fall_back() {
    if in_own_process(|it| _ = it.env("CUDA_VISIBLE_DEVICES", "").env("MEMLANE_BACKEND", "cuda")) {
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
    if Device::cuda(0).is_err() {
        return skip("no NVIDIA card");
    }
    for bad in [1000, usize::MAX] {
        let error = Device::cuda(bad).unwrap_err();
        assert!(matches!(error, Error::NoSuchDevice { ordinal, count: 1.., .. } if ordinal == bad));
    }
}

#[test]
fn the_legacy_default_stream_is_adopted_and_the_per_thread_one_refused() {
    let Ok(device) = Device::cuda(0) else { return skip("no NVIDIA card") };
    // SAFETY: both default streams live as long as the context.
    let [legacy, per_thread] = [0, 2].map(|raw| unsafe { device.adopt_stream(RawStream(raw), ()) });
    legacy.unwrap().synchronize().unwrap();
    assert!(per_thread.unwrap_err().to_string().contains("per-thread"));
}
