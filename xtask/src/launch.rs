//! `cargo xtask demo`, and the options that it shares with `bench`.

use std::{env, ffi::OsString};

use crate::{
    Result,
    arguments::Arguments,
    backend::{Backend, Place, Settings},
    bundle::{self, Bundle},
    cargo, tool,
};

/// The command by which a bundle's script calls its copy of xtask.
pub(crate) const BUNDLED_DEMO: &str = "demo-bundled";

pub(crate) const CLI: &str = "memlane";

pub(crate) struct Launch {
    backend: Option<Backend>,
    pub(crate) bundle: Option<Bundle>,
}

impl Launch {
    /// Takes `--backend` and `--bundle`.
    pub(crate) fn new(arguments: &mut Arguments) -> Result<Self> {
        let backend = Backend::take(arguments, Backend::GPUS)?;
        let dir = arguments.take_value("--bundle")?;
        Ok(Self { backend, bundle: dir.map(|dir| Bundle::at(dir.into())).transpose()? })
    }

    pub(crate) fn settings(&self, place: Place) -> Result<Settings> {
        self.backend.map_or(Ok(Settings::new()), |backend| backend.settings(place))
    }

    /// Writes the bundle, if one was asked for. Its script calls xtask with `command`.
    pub(crate) fn write(self, command: &str, arguments: &Arguments) -> Result {
        let Some(mut bundle) = self.bundle else { return Ok(()) };
        bundle.add(bundle::BIN, "xtask", &env::current_exe()?);
        let mut command: Vec<OsString> = vec![command.into()];
        if let Some(backend) = self.backend {
            backend.equip(&mut bundle)?;
            command.extend(["--backend", backend.name()].map(Into::into));
        }
        bundle.write("xtask", &[&command, arguments.rest()].concat())
    }
}

pub(crate) fn demo(mut arguments: Arguments) -> Result {
    let (mut launch, demo) = (Launch::new(&mut arguments)?, cargo::build_tool("memlane-cli", CLI)?);
    match &mut launch.bundle {
        Some(bundle) => bundle.add(bundle::BIN, CLI, &demo),
        None => {
            return tool::exec(
                &demo,
                &words("demo", &arguments),
                launch.settings(Place::Checkout)?,
            );
        }
    }
    launch.write(BUNDLED_DEMO, &arguments)
}

pub(crate) fn bundled_demo(mut arguments: Arguments) -> Result {
    let settings = Launch::new(&mut arguments)?.settings(Place::Bundle)?;
    tool::exec(&bundle::root()?.join(bundle::BIN).join(CLI), &words("demo", &arguments), settings)
}

pub(crate) fn doctor(arguments: &Arguments) -> Result {
    tool::exec(
        &cargo::build_tool("memlane-cli", CLI)?,
        &words("doctor", arguments),
        Settings::new(),
    )
}

fn words(command: &str, arguments: &Arguments) -> Vec<OsString> {
    [&[command.into()], arguments.rest()].concat()
}
