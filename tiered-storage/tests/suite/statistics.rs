//! What the statistics and the spans say of the moves.

use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use device_backend::testing::in_own_process;
use tracing::{Subscriber, field::Field, span};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

use crate::fixture::{Fixture, HEAD_START, MIB, Outcome};

#[test]
fn hits_misses_and_stalls_are_counted() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let buffer = it.store.buffer(4096)?;
    let writer = buffer.write_host()?;
    let before = it.store.stats();
    let reader = buffer.read_async(&it.stream);
    assert!(!reader.wait_timeout(HEAD_START));
    drop(writer);
    reader.wait()?;
    buffer.read_host()?;
    let after = it.store.stats();
    assert_eq!((after.hits(), after.misses() - before.misses()), (1, 1));
    assert!((1..=2).contains(&(after.stalls() - before.stalls())));
    assert!(after.stall_time() - before.stall_time() >= HEAD_START - Duration::from_millis(1));
    Ok(())
}

struct Log(Arc<Mutex<Vec<String>>>);

impl<S: Subscriber> Layer<S> for Log {
    fn on_new_span(&self, span: &span::Attributes<'_>, _: &span::Id, _: Context<'_, S>) {
        let mut line = String::new();
        span.record(&mut |_: &Field, value: &dyn fmt::Debug| line += &format!("{value:?} "));
        self.0.lock().unwrap().push(line.trim().replace('"', ""));
    }

    fn on_close(&self, _: span::Id, _: Context<'_, S>) {
        self.0.lock().unwrap().push("closed".into());
    }
}

#[test]
fn each_move_has_a_span_that_ends_with_it() -> Outcome {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let log = Arc::<Mutex<Vec<String>>>::default();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Log(log.clone())))?;
    let it = Fixture::new(4096, 0);
    let (first, _second) = (it.filled(4096, 1), it.filled(4000, 2));
    it.store.scatter([&first], vec![it.pieces(&[0; 4096], 100)], &it.stream).wait()?;
    let moves = [
        "nothing device 4096 1 lease",
        "device file 4096 1 eviction",
        "nothing device 4000 1 lease",
        "file device 4096 1 scatter",
    ];
    assert_eq!(*log.lock().unwrap(), moves.map(|line| [line, "closed"]).concat());
    Ok(())
}
