//! Streams a checkpoint through budgets smaller than it, verifies it, and reports what happened.

mod budgets;
mod crc_file;
mod figures;
mod footprint;
mod launcher;
mod options;
mod passes;
mod progress;
mod rank;
mod report;
mod shares;
mod verify;

use std::{
    fs,
    path::{Path, PathBuf},
};

use device_backend::{ByteSize, Device};
use tiered_storage::{Checkpoint, Store};

use self::{budgets::Budgets, figures::Figures, footprint::Footprint, report::Report};
pub(crate) use self::{options::Options, rank::serve};
use crate::{
    Relaunch, Result,
    output::Output,
    scratch::{self, Generated},
};

const GENERATED_SIZE: ByteSize = ByteSize(512 << 20);

pub(crate) fn run(options: &Options, relaunch: Relaunch<'_>) -> Result<Output> {
    if options.variant.is_some() && options.checkpoint.is_none() {
        return Err("--variant needs a model's folder (see --help)".into());
    }
    let device = Device::auto()?;
    let spill_dir = options.spill_dir.as_deref();
    if let Some(path) = &options.crc {
        crc_file::check(path)?;
    }
    let mut generated = None;
    let path = match &options.checkpoint {
        Some(path) => path.clone(),
        None => generated.insert(generate(&directory(spill_dir)?)?).path(),
    };

    let model = preview(&path, options)?;
    let budgets = Budgets::choose(&model, options, &device)?;
    let (figures, checksums) = match options.ranks {
        1 => run_alone(&device, &path, budgets, options)?,
        _ => {
            let nameless = generated.as_ref().map(Generated::file);
            launcher::run(&path, nameless, budgets, options, relaunch)?
        }
    };
    if let Some(path) = &options.crc {
        crc_file::write(path, &model, &checksums)?;
    }

    let source = options.checkpoint.as_deref();
    let report = Report { device, source, model: &model, ranks: options.ranks, figures };
    Ok(Output { text: report.to_string(), fields: report.fields(), failed: false })
}

/// Returns the figures, and the checksums in the model's order.
fn run_alone(
    device: &Device,
    path: &Path,
    budgets: Budgets,
    options: &Options,
) -> Result<(Figures, Vec<u32>)> {
    let stream = device.stream()?;
    let before = Footprint::now(device)?;
    let store = build_store(device, budgets, options)?;
    let model = options.open(&store, path)?;

    let (passes, _plan) = passes::run(&store, model.tensors(), &stream, options)?;
    let timed = store.stats();
    let checksums = verify::against_files(&model, &stream)?;
    let after = Footprint::now(device)?;
    Ok((Figures::new(passes, &timed, &store.stats(), [before, after]), checksums))
}

fn build_store(device: &Device, budgets: Budgets, options: &Options) -> Result<Store> {
    let mut builder = Store::builder(device)
        .device_budget(budgets.device)
        .host_budget(budgets.host)
        .coding(options.coding);
    if options.rewrite {
        builder = builder.spill_dir(directory(options.spill_dir.as_deref())?);
    }
    Ok(builder.build()?)
}

/// The user's directory, which is made if need be, or else a temporary one on a real disk.
fn directory(given: Option<&Path>) -> Result<PathBuf> {
    let Some(dir) = given else {
        return Ok(scratch::default_dir());
    };
    fs::create_dir_all(dir)
        .map_err(|error| format!("can't use {} as --spill-dir: {error}", dir.display()))?;
    Ok(dir.into())
}

fn generate(dir: &Path) -> Result<Generated> {
    let _spinner = progress::spinner(format!("Generating a model of {GENERATED_SIZE}"));
    Generated::write(dir, GENERATED_SIZE.0, 0).map_err(|error| {
        let (size, dir) = (GENERATED_SIZE, dir.display());
        format!("can't generate a model of {size} in {dir}: {error}; change --spill-dir").into()
    })
}

/// Opens the checkpoint in a token store, because the real one's budgets depend on the model.
fn preview(path: &Path, options: &Options) -> Result<Checkpoint> {
    let store = Store::builder(&Device::host()).ring_size(0).build()?;
    options.open(&store, path)
}
