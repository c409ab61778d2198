//! The soak's short form.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use memlane_cli::child::spawn_tied;

#[test]
#[ignore = "slow: runs for 10 seconds"]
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
}
