//! Runs the project's commands: `cargo xtask help` lists them.

mod arguments;
mod backend;
mod bench;
mod bundle;
mod cargo;
mod chart;
mod gpu_tests;
mod hip;
mod host_tests;
mod launch;
mod lint;
mod mpi;
mod package;
mod ptx;
mod python;
mod seccomp;
mod shares;
mod tally;
mod tool;

use std::{env, process::ExitCode};

use arguments::Arguments;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
Usage: cargo xtask COMMAND

  demo [CHECKPOINT] [--backend cuda|rocm] [...]
                              Stream a model through budgets smaller than it, and verify it
  test [--backend host|rocm] [--slow] [--refuse-io-uring] [--only CRATE,...] [FILTER...]
                              Every test that needs no GPU: on the host backend, and then on rocm
                              with a CPU stand-in for HIP. --slow adds those over 4 GiB to the
                              first pass; --refuse-io-uring sets a seccomp filter, as Docker does
  test-gpu [--backend cuda|rocm] [--jobs N] [FILTER...]
                              The same tests, the slow ones and the examples, on a real device.
                              --jobs runs the tests in N processes at a time
  test-python [--torch VERSION] [PYTEST ARGUMENT...]
                              Install the Python package and PyTorch, and run its tests
  bench [SUITE] [--backend cuda|rocm] [...]
                              Measure each case beside its peer; `coll` and `channel` install
                              their MPIs with pip, and `torch` what test-python does
  chart RESULTS.jsonl... [--out DIR]
                              Draw headline.svg and allreduce.svg from what bench --json wrote, in
                              docs/charts by default. Of a case given twice, the later counts
  doctor [DIR]                What this machine offers, and what to change
  lint [--python]             Format, clippy and documentation checks; or ruff and mypy
  package [STEP...]           Install from outside the checkout, and run each README's example.
                              The steps are contents, crates, git, candle, features and wheel; git
                              sees only what is committed, and wheel installs PyTorch
  ptx [--check]               Compile the kernels to the PTX that is embedded; needs nvcc

demo, bench and doctor list their own flags under --help.

ROCm is built in if HIP's headers are under HIP_PATH, ROCM_PATH, /opt/rocm or /usr. With no AMD
card, --backend rocm makes demo, test-gpu and bench forward HIP's calls to an NVIDIA card. That
needs a C++ compiler, and CUDA's headers: from CUDA_PATH or /usr/local/cuda, or else from pip.

MEMLANE_PYTHON names a Python that has python/requirements-dev.txt, in place of a new environment.

With --bundle DIR, demo, test-gpu, test-python and bench build a folder instead, whose `run` script
does the same on a machine with no Rust and no network, and takes further arguments. It unpacks to
a temporary folder; `run --unpack DIR` unpacks to one that stays, to run single binaries from.";

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result {
    let mut words = env::args_os().skip(1);
    let command = words.next().unwrap_or_else(|| "help".into());
    let mut arguments = Arguments::new(words);
    match &*command.to_string_lossy() {
        "demo" => launch::demo(arguments),
        launch::BUNDLED_DEMO => launch::bundled_demo(arguments),
        "bench" => bench::run(arguments),
        bench::BUNDLED_COMMAND => bench::run_bundled(arguments),
        "doctor" => launch::doctor(&arguments),
        "help" | "--help" | "-h" => usage(),
        _ if arguments.take_flag("--help") || arguments.take_flag("-h") => usage(),
        "test" => host_tests::run(arguments),
        "test-gpu" => gpu_tests::run(arguments),
        gpu_tests::BUNDLED_COMMAND => gpu_tests::run_bundled(arguments),
        "test-python" => python::test(arguments),
        python::BUNDLED_COMMAND => python::test_bundled(&arguments),
        "lint" => lint::run(arguments),
        "package" => package::run(&arguments),
        "chart" => chart::run(arguments),
        "ptx" => ptx::run(arguments),
        other => Err(format!("there is no command {other:?}\n\n{USAGE}").into()),
    }
}

fn usage() -> Result {
    println!("{USAGE}");
    Ok(())
}
