//! The soak's short form.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use device_backend::{Device, testing::skip};
use memlane_cli::child::spawn_tied;

/// The kinds of work that every device can do, as the report names them.
const ALWAYS: [&str; 20] = [
    "store steps",
    "budget changes",
    "stashed copies",
    "slices",
    "joins",
    "learned passes",
    "kept buffers",
    "kept writes",
    "row gathers",
    "region wakes",
    "cache puts",
    "cache hits",
    "cache hits across processes",
    "cache evictions",
    "pool steps",
    "host collectives",
    "threaded collectives",
    "device collectives",
    "shared blocks",
    "messages",
];

#[test]
#[ignore = "slow: runs for at least 10 seconds"]
fn all_crates_together_survive_kills_and_faults() {
    let program = match env::var_os("MEMLANE_BIN_DIR") {
        Some(bin) => Path::new(&bin).join("soak"),
        None => PathBuf::from(env!("CARGO_BIN_EXE_soak")),
    };
    let mut command = Command::new(program);
    command.args(["--seconds=10", "--seed=1"]).stdout(Stdio::piped()).stderr(Stdio::piped());
    let output = spawn_tied(&mut command, libc::SIGKILL).unwrap().wait_with_output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && out.contains("Passed"), "{out}{err}");

    let assert_done = |work: &str| {
        let count = out.lines().find_map(|line| line.strip_prefix(work)?.strip_prefix(": "));
        assert!(count.is_some_and(|it| it.parse().is_ok_and(|n: u64| n > 0)), "no {work} in {out}");
    };
    ALWAYS.into_iter().for_each(assert_done);
    let device = Device::auto().unwrap();
    for (work, ability) in [
        ("coded reads", device.coder().map(drop)),
        ("graph replays", device.check_graphs()),
        ("captured gathers", device.check_graphs().and(device.check_kernels())),
    ] {
        match ability {
            Ok(()) => assert_done(work),
            Err(error) => skip(format_args!("the soak's {work}, since {error}")),
        }
    }
}
