//! Runs or bundles the demo or the benchmark, on the backend that was asked for.

use std::{env, ffi::OsString, path::Path};

use crate::{
    Result,
    arguments::Arguments,
    backend::{Backend, Place},
    bundle::{self, Bundle},
    cargo, tool,
};

/// The command by which a bundle's script calls its copy of xtask. The tool's name follows it.
pub(crate) const BUNDLED_COMMAND: &str = "tool-bundled";

pub(crate) struct Launch {
    name: &'static str,
    backend: Option<Backend>,
    pub(crate) bundle: Option<Bundle>,
}

impl Launch {
    /// Takes `--backend` and `--bundle`.
    pub(crate) fn new(name: &'static str, arguments: &mut Arguments) -> Result<Self> {
        let backend = Backend::take(arguments, Backend::GPUS)?;
        let dir = arguments.take_value("--bundle")?;
        Ok(Self { name, backend, bundle: dir.map(|dir| Bundle::at(dir.into())).transpose()? })
    }

    pub(crate) fn finish(self, binary: &Path, arguments: &Arguments) -> Result {
        let Some(mut bundle) = self.bundle else {
            return exec(binary, self.backend, Place::Checkout, arguments.rest());
        };
        bundle.add(bundle::BIN, self.name, binary);
        bundle.add(bundle::BIN, "xtask", &env::current_exe()?);
        let mut command: Vec<OsString> = vec![BUNDLED_COMMAND.into(), self.name.into()];
        if let Some(backend) = self.backend {
            backend.equip(&mut bundle)?;
            command.extend(["--backend", backend.name()].map(Into::into));
        }
        bundle.write("xtask", &[&command, arguments.rest()].concat())
    }
}

pub(crate) fn demo(mut arguments: Arguments) -> Result {
    Launch::new("demo", &mut arguments)?.finish(&cargo::build_tool("demo")?, &arguments)
}

pub(crate) fn run_bundled(mut arguments: Arguments) -> Result {
    let backend = Backend::take(&mut arguments, Backend::GPUS)?;
    let (name, rest) = arguments.rest().split_first().ok_or("name the tool to run")?;
    exec(&bundle::root()?.join(bundle::BIN).join(name), backend, Place::Bundle, rest)
}

fn exec(binary: &Path, backend: Option<Backend>, place: Place, arguments: &[OsString]) -> Result {
    let settings = backend.map(|backend| backend.settings(place)).transpose()?;
    tool::exec(binary, arguments, settings.unwrap_or_default())
}
