//! Streams a checkpoint through budgets smaller than it, verifies it, and reports what happened.

mod budgets;
mod crc_file;
mod footprint;
mod options;
mod passes;
mod progress;
mod report;
mod verify;

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use device_backend::{ByteSize, Device};
use integration_tests::scratch::{self, Generated};
use tiered_storage::{Checkpoint, Store};

use crate::{budgets::Budgets, footprint::Footprint, options::Options, report::Report};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const GENERATED_SIZE: ByteSize = ByteSize(512 << 20);

fn main() -> ExitCode {
    match Options::read().and_then(|options| run(&options)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result {
    let device = Device::auto()?;
    let spill_dir = options.spill_dir.as_deref();
    if let Some(path) = &options.crc {
        crc_file::check(path)?;
    }
    let generated;
    let (path, name) = match &options.checkpoint {
        Some(path) => (path.clone(), path.display().to_string()),
        None => {
            generated = generate(&directory(spill_dir)?)?;
            (generated.path(), "a generated Llama".to_owned())
        }
    };

    let budgets = Budgets::choose(&preview(&path)?, options, &device)?;
    let stream = device.stream()?;
    let before = Footprint::now(&device)?;
    let mut builder =
        Store::builder(&device).device_budget(budgets.device).host_budget(budgets.host);
    if options.rewrite {
        builder = builder.spill_dir(directory(spill_dir)?);
    }
    let store = builder.build()?;
    let model = store.open_checkpoint(&path)?;

    let (passes, _plan) = passes::run(&store, &model, &stream, options)?;
    let timed = store.stats();
    let checksums = verify::against_files(&model, &stream)?;
    let after = Footprint::now(&device)?;
    if let Some(path) = &options.crc {
        crc_file::write(path, &checksums)?;
    }

    let overall = store.stats();
    let report = Report { device, name, model: &model, passes, timed, overall, before, after };
    match write!(io::stdout(), "{report}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("can't print the report: {error}").into())
        }
        _ => Ok(()),
    }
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
fn preview(path: &Path) -> Result<Checkpoint> {
    let store = Store::builder(&Device::host()).ring_size(0).build()?;
    Ok(store.open_checkpoint(path)?)
}
