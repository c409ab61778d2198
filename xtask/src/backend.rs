//! `--backend`, and the settings that make a program run on one.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::{
    Result,
    bundle::{self, Bundle},
    hip,
};

/// Environment variables.
pub(crate) type Settings = Vec<(&'static str, OsString)>;

const RCCL_SETTING: &str = "MEMLANE_RCCL_LIBRARY";
const NCCL: &str = "libnccl.so.2";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Backend {
    Host,
    Cuda,
    Rocm,
}

/// Where this copy of xtask is, and so where its programs and libraries come from.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Checkout,
    Bundle,
}

impl Backend {
    pub(crate) const GPUS: [Self; 2] = [Self::Cuda, Self::Rocm];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Cuda => "cuda",
            Self::Rocm => "rocm",
        }
    }

    /// Reads the `--backend` of a command that offers these two.
    pub(crate) fn parser([first, second]: [Self; 2]) -> impl TypedValueParser<Value = Self> {
        PossibleValuesParser::new([first.name(), second.name()])
            .map(move |name| if name == first.name() { first } else { second })
    }

    /// Decides for this machine, so a bundle asks only once it runs.
    pub(crate) fn settings(self, place: Place) -> Result<Settings> {
        if self != Self::Rocm {
            return Ok(vec![("MEMLANE_BACKEND", self.name().into())]);
        }
        if has_amd_card() {
            if matches!(place, Place::Checkout) {
                hip::headers()?;
            }
            eprintln!("rocm: using AMD's runtime");
            return Ok(rocm_settings("amd", None));
        }
        let forwarder = match place {
            Place::Checkout => hip::build_forwarder()?,
            Place::Bundle => bundle::root()?.join(bundle::LIB).join(hip::LIBRARY),
        };
        if !forwarder.is_file() {
            return Err("there is no AMD card, and this bundle can't forward HIP to CUDA; \
                        build it with --backend rocm"
                .into());
        }
        let rccl = setting(RCCL_SETTING)
            .or_else(|| setting("MEMLANE_NCCL_LIBRARY"))
            .or_else(|| nccl_of_pip().map(Into::into))
            .unwrap_or_else(|| NCCL.into());
        eprintln!("rocm: no AMD card; forwarding HIP to CUDA, with {} as RCCL", rccl.display());
        let mut settings = rocm_settings("forwarded", Some(&forwarder));
        settings.push((RCCL_SETTING, rccl));
        Ok(settings)
    }

    /// Adds what [`settings`](Self::settings) may need on another machine.
    pub(crate) fn equip(self, bundle: &mut Bundle) -> Result {
        if self == Self::Rocm {
            hip::headers()?;
            match hip::build_forwarder() {
                Ok(forwarder) => bundle.add(bundle::LIB, hip::LIBRARY, &forwarder),
                Err(error) if has_amd_card() => {
                    eprintln!("warning: the bundle will need an AMD card: {error}");
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// A test holds the run to `kind`, by asking the library that was loaded.
pub(crate) fn rocm_settings(kind: &str, library: Option<&Path>) -> Settings {
    let mut settings =
        vec![("MEMLANE_BACKEND", "rocm".into()), ("MEMLANE_TEST_HIP_KIND", kind.into())];
    settings.extend(library.map(|path| ("MEMLANE_HIP_LIBRARY", path.into())));
    settings
}

fn has_amd_card() -> bool {
    Path::new("/dev/kfd").exists()
}

fn setting(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn nccl_of_pip() -> Option<PathBuf> {
    let script = "import nvidia.nccl as it; print(*it.__path__, sep='\\n')";
    let output = Command::new("python3").args(["-c", script]).output().ok()?;
    let folders = String::from_utf8(output.stdout).ok()?;
    folders.lines().map(|it| Path::new(it).join("lib").join(NCCL)).find(|path| path.is_file())
}
