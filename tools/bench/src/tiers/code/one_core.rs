//! `cpu-code/*`: each step of the code on one core, beside a copy of the same plain bytes.

use std::hint::black_box;

use device_backend::codec::Recipe;

use crate::{
    Result,
    harness::{Comparison, Settings, Side, Unit, compare, gb_per_second},
    pattern::Pattern,
};

/// More than a core's caches hold.
const MOST: usize = 256 << 20;

#[derive(Clone, Copy)]
pub(super) enum Step {
    Survey,
    /// From a survey that is already made.
    Encode,
    /// In place.
    Decode,
}

pub(super) fn beside_memcpy(settings: &Settings, step: Step) -> Result<Comparison> {
    let mut plain = vec![0; settings.size.min(MOST)];
    Pattern::weights().fill(&mut plain);
    let (plain, memory) = (&plain[..], || vec![1; plain.len()]);
    let mut ours = Coding { step, plain, recipe: Recipe::survey(plain), memory: memory() };
    let mut theirs = Copying { plain, memory: memory() };
    compare(settings.quick, Unit::GB_PER_SECOND, &mut ours, "memcpy".into(), &mut theirs)
}

struct Coding<'a> {
    step: Step,
    plain: &'a [u8],
    recipe: Recipe,
    /// Stored bytes go to its end, from where they are expanded.
    memory: Vec<u8>,
}

impl Coding<'_> {
    fn encode(&mut self) -> Result {
        let layout = self.recipe.layout();
        let stored = &mut self.memory[layout.saved()..];
        Ok(self.recipe.encode(self.plain, 0..layout.stored_len(), stored)?)
    }

    fn decode(&mut self) -> Result {
        Ok(self.recipe.layout().expand(&mut self.memory)?)
    }
}

impl Side for Coding<'_> {
    fn round(&mut self) -> Result<f64> {
        let len = self.plain.len();
        match self.step {
            Step::Survey => gb_per_second(len, || {
                self.recipe = Recipe::survey(self.plain);
                Ok(())
            }),
            Step::Encode => gb_per_second(len, || self.encode()),
            Step::Decode => self.encode().and_then(|()| gb_per_second(len, || self.decode())),
        }
    }

    /// Takes the steps that follow the timed one.
    fn verify(&mut self) -> Result {
        match self.step {
            Step::Survey => self.encode().and_then(|()| self.decode())?,
            Step::Encode => self.decode()?,
            Step::Decode => {}
        }
        same(&self.memory, self.plain)
    }
}

struct Copying<'a> {
    plain: &'a [u8],
    memory: Vec<u8>,
}

impl Side for Copying<'_> {
    fn round(&mut self) -> Result<f64> {
        gb_per_second(self.plain.len(), || {
            black_box(&mut self.memory).copy_from_slice(self.plain);
            Ok(())
        })
    }

    fn verify(&mut self) -> Result {
        same(&self.memory, self.plain)
    }
}

fn same(found: &[u8], plain: &[u8]) -> Result {
    if found == plain { Ok(()) } else { Err("the result differs from the weights".into()) }
}
