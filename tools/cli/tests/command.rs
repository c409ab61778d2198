//! `memlane doctor`, and what all subcommands share: help, mistakes and standard output.

use std::{
    env,
    fs::File,
    io,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};

fn memlane(arguments: &[&str]) -> Command {
    let mut command = Command::new(match env::var_os("MEMLANE_BIN_DIR") {
        Some(bin) => Path::new(&bin).join("memlane"),
        None => PathBuf::from(env!("CARGO_BIN_EXE_memlane")),
    });
    command.args(arguments).env("MEMLANE_BACKEND", "host");
    command
}

/// The exit status, the output and the errors.
fn run(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code().unwrap(), out, err)
}

fn run_json(command: &mut Command) -> (i32, Value) {
    let (status, report, errors) = run(command.arg("--json"));
    assert_eq!(errors, "");
    (status, serde_json::from_str(&report).unwrap())
}

#[test]
fn every_subcommand_has_help_that_needs_no_checkout() {
    for name in ["doctor", "demo", "cache"] {
        let (status, help, _) = run(&mut memlane(&[name, "--help"]));
        assert_eq!(status, 0);
        assert!(help.contains(&format!("Usage: memlane {name}")), "{help}");
        assert!(help.contains("--json") && !help.contains("xtask"), "{help}");
    }
    let version = format!("memlane {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(run(&mut memlane(&["--version"])), (0, version, String::new()));
    let (status, _, help) = run(&mut memlane(&[]));
    assert!(status == 2 && help.contains("Commands:"), "{help}");
}

#[test]
fn a_missing_argument_is_named_in_one_line() {
    let (status, report, error) = run(&mut memlane(&["cache", "--json"]));
    assert_eq!((status, report.as_str(), error.lines().count()), (1, "", 1));
    assert!(error.starts_with("error: ") && error.contains("<DIR>"), "{error}");
}

#[test]
fn a_closed_pipe_changes_no_exit_status_and_a_full_disk_is_an_error() {
    let closed = || io::pipe().unwrap().1;
    for arguments in [&["--help"][..], &["doctor"]] {
        let (status, _, errors) = run(memlane(arguments).stdout(closed()));
        assert_eq!((status, errors.as_str()), (0, ""));
        let (status, _, error) = run(memlane(arguments).stdout(File::create("/dev/full").unwrap()));
        assert!(status == 1 && error.contains("No space left"), "{error}");
    }
    assert_eq!(run(memlane(&["cache"]).stderr(closed())).0, 1);
}

#[test]
fn doctor_gives_typed_facts_as_json_and_the_same_ones_as_text() {
    let dir = tempfile::tempdir().unwrap();
    let (status, report) = run_json(memlane(&["doctor"]).arg(dir.path()));
    assert_eq!((status, &report["usable"]), (0, &json!(true)), "{report}");
    assert_eq!(report["backends"]["chosen"], "host");
    assert!(report["backends"]["devices"][0]["total_bytes"].as_u64().unwrap() > 0);
    assert_eq!(report["disk"]["path"], dir.path().to_str().unwrap());
    assert!(report["disk"]["alignment_bytes"].as_u64().unwrap().is_power_of_two());
    assert_eq!(report["collectives"]["groups"], json!({ "available": true, "reason": null }));
    let absent = &report["abilities"]["collective_library"];
    assert_eq!(absent["available"], false);

    let (_, text, _) = run(memlane(&["doctor"]).arg(dir.path()));
    assert!(text.contains(&format!("no: {}", absent["reason"].as_str().unwrap())), "{text}");
    for problem in report["problems"].as_array().unwrap() {
        assert!(text.contains(problem["remedy"].as_str().unwrap()), "{problem} in {text}");
    }
}

#[test]
fn doctor_still_reports_when_the_backend_and_the_directory_are_unusable() {
    let dir = tempfile::tempdir().unwrap();
    let mut doctor = memlane(&["doctor"]);
    doctor.arg(dir.path().join("absent")).env("MEMLANE_BACKEND", "abacus");
    let (status, report) = run_json(&mut doctor);
    assert_eq!((status, &report["usable"]), (1, &json!(false)));
    assert_eq!(
        json!([report["backends"]["chosen"], report["disk"]["writable"]]),
        json!([null, false])
    );
    let fatal = report["problems"].as_array().unwrap().iter().filter(|it| it["fatal"] == true);
    assert_eq!(fatal.count(), 2, "{report}");
}
