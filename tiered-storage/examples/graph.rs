//! A pass over more layers than the device holds, captured once and replayed with one launch.

use std::error::Error;

use tiered_storage::{Device, Store, Tier, device_backend::Address};

const LAYERS: u8 = 16;
const LAYER: usize = 1 << 20;
/// What stands in for a layer's kernels copies this much of it to the output.
const SAMPLE: usize = 256;

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::auto()?;
    if let Err(error) = device.check_graphs() {
        println!("{error}");
        return Ok(());
    }
    let store = Store::builder(&device).device_budget(10 << 20).host_budget(32 << 20).build()?;
    let layers = (0..LAYERS).map(|_| store.buffer(LAYER)).collect::<Result<Vec<_>, _>>()?;
    for (number, layer) in (0..).zip(&layers) {
        layer.write_from(&vec![number; LAYER])?;
    }
    let (stream, output) = (device.stream()?, device.alloc(layers.len() * SAMPLE)?);

    // SAFETY: until the capture ends, the stream gets only the store's loads and raw copies.
    let capturing = unsafe { stream.begin_capture() }?;
    let capture = store.capture(&stream, 2 << 20)?;
    capture.plan(&layers, 1)?;
    for (number, layer) in layers.iter().enumerate() {
        let weights = capture.read(layer)?;
        let [to, from] = [output.ptr().add(number * SAMPLE), weights.ptr()].map(Address::Device);
        // SAFETY: the read is alive, and the output outlives every replay.
        unsafe { stream.copy_raw(to, from, SAMPLE) }?;
    }
    let (recording, graph) = (capture.finish()?, capturing.end()?);

    let mut bytes = vec![0; output.len()];
    for step in 0..3 {
        let before = store.stats().moved(Tier::Host, Tier::Device);
        // SAFETY: the launch is part of a replay, and the output outlives it.
        recording.replay(&stream, || unsafe { graph.launch(&stream) }).wait()?;
        stream.read(&output, &mut bytes)?;
        assert!((0..).zip(bytes.chunks(SAMPLE)).all(|(number, it)| it == [number; SAMPLE]));
        let streamed = (store.stats().moved(Tier::Host, Tier::Device) - before) / LAYER as u64;
        println!("step {step}: {streamed} of {LAYERS} layers were streamed");
    }
    Ok(())
}
