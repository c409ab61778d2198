//! `gpu-code/*`: the code's kernels, from device memory to device memory, beside nvCOMP's ANS.

use std::sync::Arc;

use device_backend::{
    Address, DeviceMemory, Stream,
    codec::{Coder, Queued, Recipe},
};

use crate::{
    Result,
    harness::{Comparison, Samples, Settings, Side, Skipped, Unit, compare, gb_per_second},
    pattern::{PIECE, Pattern},
    raw::{Aim, Ans},
};

const MOST: usize = 1 << 30;

pub(super) fn beside_nvcomp(settings: &Settings, aim: Aim) -> Result<Comparison> {
    if settings.device.is_host() && !settings.ours_only {
        return Err(Skipped("it needs a GPU".into()).into());
    }
    let (weights, len) = (Pattern::weights(), settings.size.min(MOST));
    let unit = if aim == Aim::Size { Unit::BYTES } else { Unit::GB_PER_SECOND };
    let mut ours = Kernels::new(settings, &weights, len, aim)?;
    let version = match settings.device.backend_name() {
        "cuda" => Ans::version(),
        _ => Err("nvCOMP needs CUDA".into()),
    };
    match version {
        Ok(version) => {
            let mut theirs = Ans::at_its_best(&weights, len, aim)?;
            let peer = format!("nvCOMP {version}: {}", theirs.name());
            compare(settings.quick, unit, &mut ours, peer, &mut theirs)
        }
        Err(why) => {
            let figures = Samples::new((0..5).map(|_| ours.round()).collect::<Result<_>>()?);
            ours.verify()?;
            Err(Skipped(format!("ours is {:.1} {}, but {why}", figures.median(), unit.name)).into())
        }
    }
}

/// The weights are in pieces, as a store's buffers are, and all are queued before one wait.
struct Kernels<'a> {
    aim: Aim,
    coder: Coder,
    stream: Stream,
    weights: &'a Pattern,
    plain: Vec<DeviceMemory>,
    /// Each piece's stored bytes.
    stored: Vec<DeviceMemory>,
    /// Where each is expanded.
    expanded: Vec<DeviceMemory>,
    recipes: Vec<Arc<Recipe>>,
}

impl<'a> Kernels<'a> {
    fn new(settings: &Settings, weights: &'a Pattern, len: usize, aim: Aim) -> Result<Self> {
        let device = &settings.device;
        let (coder, stream) = (device.coder()?, device.stream()?);
        let pieces = || device.alloc(len)?.split(PIECE);
        let (mut plain, stored, expanded) = (pieces()?, pieces()?, pieces()?);
        for (number, piece) in plain.iter_mut().enumerate() {
            stream.write(piece, weights.piece(number))?;
        }
        let recipes = Vec::new();
        let mut this = Self { aim, coder, stream, weights, plain, stored, expanded, recipes };
        this.encode().map(|()| this)
    }

    /// Both passes, and the wait between them.
    fn encode(&mut self) -> Result {
        let Self { coder, stream, plain, stored, .. } = &*self;
        // SAFETY: the pieces are aligned and ours, and `finish` keeps the work until it has passed.
        let surveys = plain.iter().map(|it| unsafe { coder.survey(stream, it.ptr(), PIECE) });
        let recipes: Vec<_> = self.finish(surveys)?.into_iter().map(Arc::new).collect();
        self.finish(plain.iter().zip(stored).zip(&recipes).map(|((plain, stored), recipe)| {
            let all = 0..recipe.layout().stored_len();
            // SAFETY: as above, and stored bytes are never longer than plain ones.
            unsafe { coder.encode(stream, plain.ptr(), recipe, all, stored.ptr()) }
        }))?;
        self.recipes = recipes;
        Ok(())
    }

    /// The stored bytes are first put where an upload would leave them, which isn't timed.
    fn decode(&self) -> Result<f64> {
        let Self { coder, stream, stored, expanded, recipes, .. } = self;
        let pieces = || expanded.iter().zip(recipes.iter().map(|it| it.layout()));
        let placed = pieces().zip(stored).try_for_each(|((memory, layout), stored)| {
            let [to, from] = [memory.ptr().add(layout.saved()), stored.ptr()].map(Address::Device);
            // SAFETY: both ranges lie in pieces that are ours until the wait below.
            unsafe {
                stream.fill_raw(memory.ptr(), 0, PIECE)?;
                stream.copy_raw(to, from, layout.stored_len())
            }
        });
        stream.synchronize().and(placed)?;
        gb_per_second(expanded.len() * PIECE, || {
            // SAFETY: the pieces are aligned and ours, and `finish` keeps the work until it has passed.
            self.finish(
                pieces().map(|(it, layout)| unsafe { coder.expand(stream, it.ptr(), layout) }),
            )
        })
    }

    fn finish<T>(&self, work: impl Iterator<Item = Queued<T>>) -> Result<Vec<T>> {
        let queued: Vec<_> = work.collect();
        self.stream.synchronize()?;
        queued.into_iter().map(|it| Ok(it.outcome()?)).collect()
    }
}

impl Side for Kernels<'_> {
    fn round(&mut self) -> Result<f64> {
        match self.aim {
            Aim::Size => Ok(self.recipes.iter().map(|it| it.layout().stored_len() as f64).sum()),
            Aim::Encode => gb_per_second(self.plain.len() * PIECE, || self.encode()),
            Aim::Decode => self.decode(),
        }
    }

    fn verify(&mut self) -> Result {
        self.decode()?;
        let mut found = self.stream.device().pinned(PIECE)?;
        for (number, piece) in self.expanded.iter().enumerate() {
            self.stream.read(piece, &mut found)?;
            if *found != *self.weights.piece(number) {
                return Err(format!("piece {number} decodes to other bytes").into());
            }
        }
        Ok(())
    }
}
