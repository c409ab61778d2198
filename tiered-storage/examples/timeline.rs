//! Writes a store's moves as a timeline, which <https://ui.perfetto.dev> opens.
//!
//! `cargo run -p tiered-storage --example timeline -- [FILE]`

use std::{
    env,
    error::Error,
    fmt, fs,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Instant,
};

use serde_json::{Map, Value, json};
use tiered_storage::{Device, Store};
use tracing::{
    Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id},
};
use tracing_subscriber::{Layer, layer::Context, prelude::*, registry::LookupSpan};

/// Turns each move's span into a slice, on a track for its route.
struct Timeline {
    start: Instant,
    events: Arc<Mutex<Vec<Value>>>,
}

struct Move {
    start: Instant,
    fields: Map<String, Value>,
}

impl Visit for Move {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.insert(field.name().into(), value.into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Timeline {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if let Some(span) =
            context.span(id).filter(|it| it.metadata().target() == "tiered_storage::move")
        {
            let mut it = Move { start: Instant::now(), fields: Map::new() };
            attributes.record(&mut it);
            span.extensions_mut().insert(it);
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let Some(it) = context.span(&id).and_then(|span| span.extensions_mut().remove::<Move>())
        else {
            return;
        };
        let [from, to] = ["from", "to"].map(|side| it.fields[side].as_str().unwrap_or_default());
        let mut events = self.events.lock().unwrap();
        // Moves on one route overlap, which only asynchronous events may.
        let number = events.len();
        for (phase, time) in [("b", it.start), ("e", Instant::now())] {
            events.push(json!({
                "name": format!("{from} to {to}"), "cat": "move", "id": number, "pid": 1, "tid": 1,
                "ph": phase, "ts": (time - self.start).as_secs_f64() * 1e6, "args": it.fields,
            }));
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let default = || env::temp_dir().join("memlane-timeline.json");
    let path = env::args_os().nth(1).map_or_else(default, PathBuf::from);
    let events = Arc::<Mutex<Vec<Value>>>::default();
    let timeline = Timeline { start: Instant::now(), events: events.clone() };
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(timeline))?;

    // Three training steps over 24 layers, of which the device and the host each hold 8.
    let device = Device::auto()?;
    let builder = Store::builder(&device).device_budget(32 << 20).host_budget(32 << 20);
    let (store, stream) = (builder.spill_dir(env::temp_dir()).build()?, device.stream()?);
    let layers = (0..24).map(|_| store.buffer(4 << 20)).collect::<Result<Vec<_>, _>>()?;
    let _plan = store.schedule(&layers)?;
    for layer in layers.iter().cycle().take(3 * layers.len()) {
        drop(layer.write(&stream)?);
    }
    stream.synchronize()?;

    let events = events.lock().unwrap();
    fs::write(&path, serde_json::to_vec(&json!({ "traceEvents": *events }))?)?;
    println!("wrote {} moves to {}", events.len() / 2, path.display());
    Ok(())
}
