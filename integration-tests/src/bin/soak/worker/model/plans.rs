//! Passes under a plan that learns their order.

use device_backend::Stream;
use fastrand::Rng;

use super::{Layer, Model, read};
use crate::{Result, work::Work, worker::budget};

impl Model {
    /// The first pass teaches the plan, which then loads ahead while the budget changes.
    pub(in crate::worker) fn learn(
        &self,
        stream: &Stream,
        is_faulty: bool,
        rng: &mut Rng,
    ) -> Result {
        let mut order: Vec<_> = self.some_layers(rng).iter().collect();
        rng.shuffle(&mut order);
        let (takes_turns, marks_ends) = (rng.bool(), rng.bool());
        let plan = match takes_turns {
            true => self.store.learn_in_turn(self.layers.iter().map(Layer::buffer))?,
            false => self.store.learn(),
        };
        for pass in 0..3 {
            if takes_turns {
                plan.begin_pass();
            }
            for &planned in &order {
                let layer = if rng.u32(..16) == 0 { self.any_layer(rng) } else { planned };
                read("a planned layer", layer.buffer(), &layer.matrix.bytes, stream)?;
            }
            if takes_turns || marks_ends {
                plan.end_pass();
            }
            Work::LearnedPasses.add((pass > 0).into());
            if rng.u32(..4) == 0 {
                budget::change(&self.store, is_faulty, rng)?;
            }
        }
        Ok(())
    }
}
