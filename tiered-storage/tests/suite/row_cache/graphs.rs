//! Gathers in a captured graph.

use super::*;

/// `None` if the device can't capture a gather.
fn rig_for_graphs(setup: Setup) -> Option<Rig> {
    let rig = Rig::new(setup, normal(Float::Bf16, 16 << 14, 1), 1 << 14, 2);
    if rig.it.device.check_graphs().is_err() || !rig.cache.is_capturable() {
        skip("the device has no graphs, or no kernels for rows");
        return None;
    }
    Some(rig)
}

#[test]
fn a_graph_gathers_from_a_cache_that_was_made_in_its_capture_and_loads_the_table() -> Outcome {
    for setup in [Plain, Coded] {
        let Some(rig) = rig_for_graphs(setup) else { return Ok(()) };
        let Fixture { store, stream, device, .. } = &rig.it;
        let mut arguments = rig.arguments(&[0, 0], IndexType::I64, stream);
        let mut whole = device.alloc(rig.table.len())?;
        // SAFETY: the stream gets only work that can be captured.
        let capturing = unsafe { stream.begin_capture() }?;
        let capture = store.capture(stream, 128 << 10)?;
        capture.load(&rig.table, &mut whole)?;
        let cache = store.row_cache(&rig.table, rig.cache.row_len(), 2)?;
        // SAFETY: the graph runs in the brackets below, and the memory outlives their waits.
        unsafe { cache.gather_captured(&raw(&arguments), stream.raw()) }?;
        let (recording, graph) = (capture.finish()?, capturing.end()?);
        assert_eq!(cache.stats().calls, 0, "a capture runs nothing");

        for (indices, misses) in [([3i64, 9], 2), ([9, 5], 1), ([5, 9], 0)] {
            stream.write(&mut arguments[0], indices.map(i64::to_ne_bytes).as_flattened())?;
            let replay = cache.replay(stream)?;
            // SAFETY: as above.
            let replayed = recording.replay(stream, || unsafe { graph.launch(stream) });
            drop(replay);
            replayed.wait()?;
            assert_rows(&rig.bytes, &arguments[1], &indices, stream);
            assert_eq!(cache.stats().last_misses, misses);
        }
        assert!(rig.it.joined(&[whole]) == rig.bytes);
        drop(recording);
        rig.gather(&[1, 15])?;
    }
    Ok(())
}

#[test]
fn a_capturing_stream_is_refused_an_ordinary_gather_and_keeps_its_capture() -> Outcome {
    let Some(rig) = rig_for_graphs(Plain) else { return Ok(()) };
    let (stream, cache) = (&rig.it.stream, &rig.cache);
    let arguments = rig.arguments(&[1], IndexType::I64, stream);
    let open = cache.replay(stream)?;
    // SAFETY: the stream gets no work.
    let capturing = unsafe { stream.begin_capture() }?;
    drop(open);
    // SAFETY: it is refused.
    let queued = unsafe { cache.gather_raw(&raw(&arguments), stream) };
    assert!(matches!(queued, Err(Error::Invalid(_))), "{queued:?}");
    assert!(matches!(cache.replay(stream), Err(Error::Invalid(_))));
    let [named, out] = arguments;
    let failed = cache.gather(named, IndexType::I64, out, stream).wait().unwrap_err();
    assert!(matches!(failed.error(), Error::Invalid(_)), "{}", failed.error());
    capturing.end()?;
    rig.gather_on(&[2], IndexType::I64, &rig.it.device.stream()?)?;
    Ok(rig.gather(&[3])?)
}

#[test]
fn another_streams_call_waits_for_an_open_replay() -> Outcome {
    let rig = Arc::new(Rig::small(Plain, 2));
    let (replay, other) = (rig.cache.replay(&rig.it.device.stream()?)?, rig.clone());
    let call = thread::spawn(move || other.gather(&[1]));
    thread::sleep(HEAD_START);
    assert_eq!(rig.cache.stats().calls, 0);
    drop(replay);
    Ok(call.join().unwrap()?)
}

#[test]
fn a_table_on_disk_cant_be_captured_and_says_what_to_raise() {
    let rig = Rig::small(OnDisk, 2);
    let arguments = rig.arguments(&[1], IndexType::I64, &rig.it.stream);
    // SAFETY: it is refused.
    let error =
        unsafe { rig.cache.gather_captured(&raw(&arguments), rig.it.stream.raw()) }.unwrap_err();
    assert!(matches!(error, Error::Device(DeviceError::Unsupported { .. })), "{error}");
    let has_kernels = rig.it.device.backend_name() != "rocm";
    assert!(!has_kernels || error.to_string().contains("raise the host budget"), "{error}");
    rig.cache.resize(3).unwrap();
}
