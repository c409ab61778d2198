//! The steps in which a program uses one crate: from its archive, by git, and beside cudarc.

use std::fs;

use super::{
    CRATES,
    archives::Archives,
    git, git_url,
    project::{self, Project},
    readme,
    report::Report,
    scratch::Scratch,
};
use crate::{Result, tool::capture};

const URL_IN_README: &str = "<URL of this repository>";

/// As in the manifest of candle-core 0.11.1.
const CUDARC_OF_CANDLE: &str = r#"
[dependencies.cudarc]
version = "0.19.10"
default-features = false
features = [
    "std", "cublas", "cublaslt", "curand", "driver", "nvrtc", "f16", "f8",
    "cuda-version-from-build-system", "dynamic-linking",
]
"#;
/// Takes the place of a toolkit's `nvcc --version`. It isn't the latest, which is our fallback.
const CUDA_VERSION: (&str, &str) = ("CUDARC_CUDA_VERSION", "12080");
/// Compiles only if the crate forwards the feature, and shares its cudarc with the program.
const INTEROP: &str = "fn main() {
    let context = cudarc::driver::CudaContext::new(0).unwrap();
    LIBRARY::Device::from_cudarc_0_19(&context).unwrap();
}";

pub(super) fn from_archives(scratch: &Scratch, archives: &Archives, report: &mut Report) {
    run_examples(report, |name| {
        let readme = fs::read_to_string(archives.folder(name).join("README.md"))?;
        let tables = project::packaged(archives, name);
        Project::new(scratch, "crates", name, &tables, readme::code(&readme, "rust")?)
    });
}

pub(super) fn from_git(scratch: &Scratch, report: &mut Report) {
    let Some(url) = git_url(report) else { return };
    run_examples(report, |name| {
        let readme = git(&["show", &format!("HEAD:{name}/README.md")])?;
        let tables = readme::code(&readme, "toml")?.replace(URL_IN_README, &url);
        Project::new(scratch, "git", name, &tables, readme::code(&readme, "rust")?)
    });
}

fn run_examples<'a>(report: &mut Report, project: impl Fn(&'static str) -> Result<Project<'a>>) {
    for name in CRATES {
        for (label, features) in [("no feature", &[][..]), ("cuda", &["cuda"])] {
            report.check(&format!("{name} runs its example with {label}"), || {
                // A backend that the caller's shell forces may not be built in.
                capture(project(name)?.cargo("run", features).env_remove("MEMLANE_BACKEND"))
            });
        }
    }
}

/// Stops before linking, for which candle's choice needs the toolkit's libraries.
pub(super) fn beside_candle(scratch: &Scratch, archives: &Archives, report: &mut Report) {
    for name in CRATES {
        report.check(&format!("{name} compiles beside cudarc with candle's features"), || {
            let tables = project::packaged(archives, name) + CUDARC_OF_CANDLE;
            let main = INTEROP.replace("LIBRARY", &name.replace('-', "_"));
            let project = Project::new(scratch, "candle", name, &tables, &main)?;
            capture(project.cargo("check", &["cudarc-0_19"]).envs([CUDA_VERSION]))
        });
    }
}
