//! What is particular to the host's graphs: functions as kernels, and the orders that show mistakes.

use std::{
    sync::{Arc, Mutex, mpsc},
    time::Duration,
};

use device_backend::{Device, Error, Result, testing::Gate};

#[test]
fn work_with_no_edge_between_runs_in_both_orders() -> Result<()> {
    let (stream, side) = (Device::host().stream()?, Device::host().stream()?);
    let log = Arc::new(Mutex::new(String::new()));
    let note = |letter| {
        let log = log.clone();
        move || log.lock().unwrap().push(letter)
    };
    // SAFETY: the streams get only functions, which own what they use.
    unsafe {
        let capturing = stream.begin_capture()?;
        side.wait_captured(&stream.record_captured()?)?;
        stream.call_repeatedly(note('m'))?;
        side.call_repeatedly(note('s'))?;
        stream.wait_captured(&side.record_captured()?)?;
        stream.call_repeatedly(note('.'))?;
        let graph = capturing.end()?;
        (0..2).try_for_each(|_| graph.launch(&stream))?;
    }
    stream.call_repeatedly(note('!'))?;
    stream.synchronize()?;
    assert_eq!(*log.lock().unwrap(), "sm.ms.!");
    Ok(())
}

#[test]
fn a_panic_in_a_graph_fails_later_waits() -> Result<()> {
    let stream = Device::host().stream()?;
    // SAFETY: the stream gets only a function, which uses no memory.
    unsafe {
        let capturing = stream.begin_capture()?;
        stream.call_repeatedly(|| panic!("a kernel fails"))?;
        capturing.end()?.launch(&stream)?;
    }
    assert_eq!(stream.synchronize(), Err(Error::Panicked));
    Ok(())
}

#[test]
fn a_panic_in_the_destructor_of_a_graphs_function_does_not_stop_the_stream() -> Result<()> {
    struct PanicsWhenDropped;

    impl Drop for PanicsWhenDropped {
        fn drop(&mut self) {
            panic!("a destructor fails");
        }
    }

    let (stream, owned) = (Device::host().stream()?, PanicsWhenDropped);
    let gate = Gate::hold(&stream)?;
    // SAFETY: the stream gets only a function, which owns what it uses.
    unsafe {
        let capturing = stream.begin_capture()?;
        stream.call_repeatedly(move || _ = std::hint::black_box(&owned))?;
        // The graph is dropped here, so the queued launch is the function's last owner.
        capturing.end()?.launch(&stream)?;
    }
    gate.open();
    let (sender, receiver) = mpsc::channel();
    stream.after(move |outcome| _ = sender.send(outcome));
    receiver.recv_timeout(Duration::from_secs(30)).expect("the stream's thread is alive")
}

#[test]
fn a_stream_that_is_not_joined_or_is_waited_for_fails_the_capture() -> Result<()> {
    let (stream, side) = (Device::host().stream()?, Device::host().stream()?);
    // SAFETY: the streams get only functions, and no memory rests on the wait.
    unsafe {
        let capturing = stream.begin_capture()?;
        side.wait_captured(&stream.record_captured()?)?;
        side.call_repeatedly(|| ())?;
        assert!(matches!(capturing.end(), Err(Error::Driver { code: 904, .. })));

        let capturing = stream.begin_capture()?;
        assert!(stream.synchronize().is_err_and(|it| it.is_graph_capture()));
        assert!(matches!(capturing.end(), Err(Error::Driver { code: 901, .. })));
    }
    side.synchronize().and_then(|()| stream.synchronize())
}
