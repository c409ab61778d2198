//! The command line.

use std::{ffi::OsString, path::PathBuf};

use clap::{Args, CommandFactory, Parser};

use crate::{
    Result, backend::Place, bench, bundle::Bundle, gpu_tests, host_tests, launch::Launch, lint,
    package, ptx, python, wheel,
};

const NOTES: &str = "\
ROCm is built in if HIP's headers are under HIP_PATH, ROCM_PATH, /opt/rocm or /usr. With no AMD
card, --backend rocm makes demo, test-gpu and bench forward HIP's calls to an NVIDIA card. That
needs a C++ compiler, and CUDA's headers: from CUDA_PATH or /usr/local/cuda, or else from pip.

MEMLANE_PYTHON names a Python that has python/requirements-dev.txt, in place of a new environment.";

/// Runs the project's demo, tests, benchmarks and lints.
///
/// A command's `rest` holds the words that it passes to another program.
#[derive(Parser)]
#[command(bin_name = "cargo xtask", long_about = None, after_help = NOTES, args_override_self = true)]
pub(crate) enum Command {
    /// Stream a model through budgets smaller than it, and verify it
    #[command(disable_help_flag = true)]
    Demo {
        #[command(flatten)]
        launch: Launch,
        /// A checkpoint, and the demo's own options, which `demo --help` lists
        #[arg(value_name = "ARGUMENT")]
        rest: Vec<OsString>,
    },
    /// Run the tests that need no GPU
    Test(host_tests::Options),
    /// Run all tests, the slow ones too, and the examples on a real device
    TestGpu(gpu_tests::Options),
    /// Install the Python package and PyTorch, and run its tests
    TestPython(python::TestOptions),
    /// Measure each case beside its peer; `coll`, `channel` and `torch` install theirs with pip
    #[command(disable_help_flag = true)]
    Bench(bench::Options),
    /// Draw headline.svg and allreduce.svg from what `bench --json` wrote
    #[command(disable_help_flag = true)]
    Chart {
        /// Files of results, and the tool's own options, which `chart --help` lists
        #[arg(value_name = "ARGUMENT")]
        rest: Vec<OsString>,
    },
    /// Say what this machine offers, and what to change
    #[command(disable_help_flag = true)]
    Doctor {
        /// The directory that a store would spill to, and the options that `doctor --help` lists
        #[arg(value_name = "ARGUMENT")]
        rest: Vec<OsString>,
    },
    /// Show what a cache's directory holds, verify it or clear it
    #[command(disable_help_flag = true)]
    Cache {
        /// The directory, and the tool's own options, which `cache --help` lists
        #[arg(value_name = "ARGUMENT")]
        rest: Vec<OsString>,
    },
    /// Check the format, clippy's lints and the documentation
    Lint(lint::Options),
    /// Install the crates, the command and the wheel outside the checkout, and run them
    Package(package::Options),
    /// Build the Python package's manylinux wheel; installs maturin and zig with pip
    Wheel(wheel::Options),
    /// Compile the kernels to the PTX that is embedded; needs nvcc
    Ptx(ptx::Options),
    /// Check that the kernels compile for AMD's cards; needs clang-22, or another in CLANG
    Amdgcn,
}

/// `--bundle`, and how a bundle's copy of xtask knows where it is.
#[derive(Args)]
pub(crate) struct Bundling {
    /// Build a folder instead, whose `run` script does this on a host with no Rust and no network
    ///
    /// The script takes further arguments. It unpacks to a temporary folder; `run --unpack DIR`
    /// unpacks to one that stays, to run single binaries from.
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,

    #[arg(long, hide = true, conflicts_with = "bundle")]
    from_bundle: bool,
}

impl Bundling {
    /// The bundle to write, if one was asked for.
    pub(crate) fn begin(&self) -> Result<Option<Bundle>> {
        self.bundle.clone().map(Bundle::at).transpose()
    }

    pub(crate) fn place(&self) -> Place {
        if self.from_bundle { Place::Bundle } else { Place::Checkout }
    }
}

/// Parses the words after the program's name.
pub(crate) fn parse(
    words: impl IntoIterator<Item = impl Into<OsString>>,
) -> std::result::Result<Command, clap::Error> {
    let mut root = Command::command();
    root.build();
    let mut words = words.into_iter().map(Into::into);
    let name = words.next().unwrap_or_else(|| "help".into());
    let passes_on = |it: &&clap::Command| it.get_positionals().any(|arg| arg.get_id() == "rest");
    let words = match root.find_subcommand(&name).filter(passes_on) {
        Some(command) => own_options_first(command, words),
        None => words.collect(),
    };
    Command::try_parse_from(["xtask".into(), name].into_iter().chain(words))
}

/// Our options may stand anywhere before a `--`, among the words for another program. clap takes
/// unknown options only at the end of the line, so this moves the other words there.
fn own_options_first(
    command: &clap::Command,
    mut words: impl Iterator<Item = OsString>,
) -> Vec<OsString> {
    let (mut ours, mut theirs) = (Vec::new(), vec!["--".into()]);
    while let Some(word) = words.next() {
        let text = word.to_string_lossy().into_owned();
        let name = if text == "-h" { "--help" } else { text.split('=').next().unwrap_or_default() };
        let is_named = |long| name.strip_prefix("--") == Some(long);
        match command.get_arguments().find(|option| option.get_long().is_some_and(is_named)) {
            Some(option) => {
                ours.push(word);
                if option.get_action().takes_values() && !text.contains('=') {
                    ours.extend(words.next());
                }
            }
            None if text == "--" => theirs.extend([word].into_iter().chain(&mut words)),
            None => theirs.push(word),
        }
    }
    [ours, theirs].concat()
}

pub(crate) fn asks_for_help(words: &[OsString]) -> bool {
    words.iter().take_while(|word| *word != "--").any(|word| word == "--help" || word == "-h")
}

/// Prints xtask's share of the help for a command whose tool then prints its own.
pub(crate) fn print_help(name: &str) -> Result {
    let mut root = Command::command();
    root.build();
    let command = root.find_subcommand_mut(name).ok_or("there is no such command")?;
    println!("{}", command.render_long_help());
    Ok(())
}

/// The words for a test program, to which cargo's customary `--` would turn flags into filters.
pub(crate) fn for_tests(words: &[OsString]) -> impl Iterator<Item = &OsString> {
    words.iter().filter(|word| *word != "--")
}

#[cfg(test)]
mod tests {
    use clap::error::ErrorKind;

    use super::*;
    use crate::backend::Backend;

    fn demo(line: &str) -> (Launch, Vec<OsString>) {
        match parse(["demo"].into_iter().chain(line.split_whitespace())).unwrap() {
            Command::Demo { launch, rest } => (launch, rest),
            _ => unreachable!(),
        }
    }

    fn refusal(line: &str) -> Option<ErrorKind> {
        parse(line.split_whitespace()).err().map(|error| error.kind())
    }

    #[test]
    fn our_option_is_found_among_the_tools_own() {
        for line in ["model --bundle b --ranks 2", "model --ranks 2 --bundle=b"] {
            let (launch, rest) = demo(line);
            assert_eq!(launch.bundling.bundle, Some("b".into()));
            assert_eq!(rest, ["model", "--ranks", "2"]);
        }
    }

    #[test]
    fn words_after_a_double_dash_are_left_alone() {
        let (launch, rest) = demo("-- --bundle b");
        assert_eq!(launch.bundling.bundle, None);
        assert_eq!(rest, ["--", "--bundle", "b"]);
    }

    /// A bundle's script names one, and its user may name another.
    #[test]
    fn the_last_backend_wins() {
        assert_eq!(demo("--backend rocm x --backend=cuda").0.backend, Some(Backend::Cuda));
        assert_eq!(demo("x").0.backend, None);
    }

    #[test]
    fn mistakes_are_refused() {
        for line in [
            "demo --bundle",
            "demo x --bundle=",
            "demo --bundle --rewrite",
            "demo --backend host",
            "test --backend cuda",
            "test --affected",
            "test-gpu --jobs 0",
            "test-gpu --jobs 1.5",
            "test-python --torch ../2",
            "package git whee",
            "lint --pyton",
            "tset",
        ] {
            assert!(refusal(line).is_some_and(|kind| kind != ErrorKind::DisplayHelp), "{line}");
        }
    }

    #[test]
    fn help_is_ours_unless_the_tool_has_options_to_list() {
        for line in ["", "--help", "test lease --help", "test-gpu -h", "ptx -h", "help demo"] {
            assert_eq!(refusal(line), Some(ErrorKind::DisplayHelp), "{line}");
        }
        assert_eq!(refusal("test -- --help"), None);
        assert!(asks_for_help(&demo("--help").1));
    }
}
