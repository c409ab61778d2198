//! The commands that start a program of `tools/`, and the options that `demo` shares with `bench`.

use std::{ffi::OsString, path::PathBuf};

use clap::Args;

use crate::{
    Result,
    backend::{Backend, Place, Settings},
    bundle::{self, Bundle},
    cargo,
    options::{self, Bundling},
    tool,
};

/// The program that has the demo, the doctor and `cache`.
pub(crate) const CLI: &str = "memlane";

#[derive(Args)]
pub(crate) struct Launch {
    /// The backend to run on [default: a GPU if there is one]
    #[arg(long, value_parser = Backend::parser(Backend::GPUS))]
    pub(crate) backend: Option<Backend>,

    #[command(flatten)]
    pub(crate) bundling: Bundling,
}

impl Launch {
    pub(crate) fn settings(&self) -> Result<Settings> {
        self.backend.map_or(Ok(Settings::new()), |backend| backend.settings(self.bundling.place()))
    }

    /// The bundle's copy of a program, or else the one that `package` builds.
    pub(crate) fn program(&self, package: &str, name: &str) -> Result<PathBuf> {
        match self.bundling.place() {
            Place::Bundle => Ok(bundle::root()?.join(bundle::BIN).join(name)),
            Place::Checkout => cargo::build_tool(package, name),
        }
    }

    /// Writes a bundle that runs `command` on the chosen backend.
    pub(crate) fn write(&self, mut bundle: Bundle, command: &str, words: &[OsString]) -> Result {
        let mut own = Vec::new();
        if let Some(backend) = self.backend {
            backend.equip(&mut bundle)?;
            own.push(format!("--backend={}", backend.name()).into());
        }
        bundle.write_command(command, &[&own, words].concat())
    }
}

pub(crate) fn demo(launch: &Launch, words: &[OsString]) -> Result {
    if options::asks_for_help(words) {
        options::print_help("demo")?;
    }
    let (bundle, cli) = (launch.bundling.begin()?, launch.program("memlane-cli", CLI)?);
    let Some(mut bundle) = bundle else {
        return tool::exec(&cli, &[&["demo".into()], words].concat(), launch.settings()?);
    };
    bundle.add(bundle::BIN, CLI, &cli);
    launch.write(bundle, "demo", words)
}

/// Runs a subcommand of the `memlane` command.
pub(crate) fn subcommand(name: &str, words: &[OsString]) -> Result {
    let cli = cargo::build_tool("memlane-cli", CLI)?;
    tool::exec(&cli, &[&[name.into()], words].concat(), Settings::new())
}

pub(crate) fn chart(words: &[OsString]) -> Result {
    let chart = cargo::build_binary(&["--package=memlane-chart"], "chart")?;
    tool::exec(&chart, words, Settings::new())
}
