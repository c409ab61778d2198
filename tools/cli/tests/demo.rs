//! The demo, run as a user runs it.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

use device_backend::ByteSize;
use memlane_cli::{child::spawn_tied, synthetic};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

const MODEL: &str = "model.safetensors";

/// The demo, with `dir` as both its working and its temporary directory.
fn demo(dir: &TempDir, arguments: &[&str]) -> Command {
    let program = match env::var_os("MEMLANE_BIN_DIR") {
        Some(bin) => Path::new(&bin).join("memlane"),
        None => PathBuf::from(env!("CARGO_BIN_EXE_memlane")),
    };
    let mut command = Command::new(std::path::absolute(program).unwrap());
    command.arg("demo").args(arguments).current_dir(dir).env("TMPDIR", dir.path());
    command
}

#[track_caller]
fn report(command: &mut Command) -> String {
    let output = command.output().unwrap();
    // With no terminal there is no progress bar either.
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success());
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(report.contains("Verified"), "{report}");
    report
}

#[track_caller]
fn assert_fails(command: &mut Command, words: &[&str]) {
    assert_failed(command.output().unwrap(), words);
}

#[track_caller]
fn assert_failed(output: Output, words: &[&str]) {
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{error}");
    assert!(error.starts_with("error: ") && error.lines().count() == 1, "{error}");
    assert!(words.iter().all(|word| error.contains(word)), "{words:?} in {error}");
    assert!(output.stdout.is_empty());
}

/// The size that follows `label` in a report.
#[track_caller]
fn size_after(report: &str, label: &str) -> u64 {
    let (_, rest) = report.split_once(label).unwrap_or_else(|| panic!("no {label:?} in\n{report}"));
    let size: String = rest.split_whitespace().take(2).collect();
    size.trim_end_matches([',', ':']).parse::<ByteSize>().unwrap().0
}

fn folder_with_model(size: u64) -> TempDir {
    let dir = TempDir::new().unwrap();
    synthetic::write_checkpoint(&File::create(dir.path().join(MODEL)).unwrap(), size, 1).unwrap();
    dir
}

fn folder_with_tensors(lens: &[usize]) -> TempDir {
    let data: Vec<_> = lens
        .iter()
        .map(|&len| {
            let mut bytes = vec![0; len];
            fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
            bytes
        })
        .collect();
    let views = data.iter().enumerate().map(|(number, bytes)| {
        (format!("\"t{number}\""), TensorView::new(Dtype::U8, vec![bytes.len()], bytes).unwrap())
    });
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join(MODEL), safetensors::serialize(views, None).unwrap()).unwrap();
    dir
}

#[track_caller]
fn assert_checksums_match(dir: &TempDir) {
    let bytes = fs::read(dir.path().join(MODEL)).unwrap();
    let expected: BTreeMap<_, _> = (SafeTensors::deserialize(&bytes).unwrap().iter())
        .map(|(name, tensor)| (name.to_owned(), crc32fast::hash(tensor.data())))
        .collect();
    let written = fs::read(dir.path().join("crc.json")).unwrap();
    assert_eq!(serde_json::from_slice::<BTreeMap<String, u32>>(&written).unwrap(), expected);
}

fn entries(dir: impl AsRef<Path>) -> usize {
    fs::read_dir(dir).unwrap().count()
}

#[test]
fn no_argument_streams_a_generated_model_within_smaller_budgets_and_leaves_nothing() {
    let dir = TempDir::new().unwrap();
    let report = report(&mut demo(&dir, &[]));
    let size = |label| size_after(&report, label);
    let (device, host) = (size("Budgets    device"), size(", host"));
    assert!(device + host < size("Model"), "{report}");
    assert!(size("device tier") <= device && size("host tier") <= host, "{report}");
    assert!(size("file -> device") > size("Model"), "{report}");
    let (_, held) = report.split_once("Held").unwrap();
    assert!(size_after(held, "plain,") < size("on the host"), "{report}");
    if !report.contains("GPU, by driver") {
        let overhead = 32 << 20;
        assert!(size("process RSS") < device + host + size("budget and a") + overhead, "{report}");
    }
    assert_eq!(entries(&dir), 0);
}

#[test]
fn unmodified_tensors_are_never_written_and_their_checksums_match() {
    let dir = folder_with_model(16 << 20);
    let arguments = [".", "--device-budget", "3m", "--host-budget", "2 MiB", "--passes", "2"];
    let report = report(demo(&dir, &arguments).args(["--crc", "crc.json"]));
    assert!(report.contains("device 3 MiB, host 2 MiB"), "{report}");
    assert_eq!(report.matches("GB/s").count(), 2, "{report}");
    assert!(!report.contains("-> file"), "{report}");
    assert_checksums_match(&dir);
}

#[test]
fn json_has_the_figures_of_all_ranks_and_nothing_else() {
    let dir = folder_with_tensors(&[300_000, 300_001, 300_002, 300_003]);
    for ranks in [1, 2] {
        let arguments = [MODEL, "--device-budget", "512k", "--host-budget", "0", "--passes", "2"];
        let mut command = demo(&dir, &arguments);
        let output = command.args(["--json", "--ranks", &ranks.to_string()]).output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["model"], json!({ "path": MODEL, "bytes": 1_200_006, "tensors": 4 }));
        assert_eq!(report["ranks"], ranks);
        assert_eq!(report["budget_bytes"], json!({ "device": 512 << 10, "host": 0 }));
        assert!((300_003..=512 << 10).contains(&report["peak_bytes"]["device"].as_u64().unwrap()));
        let moved = &report["moved"][0];
        assert_eq!(json!([moved["from"], moved["to"]]), json!(["file", "device"]));
        assert!(moved["plain_bytes"].as_u64().unwrap() > 1_200_006, "{report}");
        let [_, pass] = &report["passes"].as_array().unwrap()[..] else { panic!("{report}") };
        let bytes = pass["seconds"].as_f64().unwrap() * pass["bytes_per_second"].as_f64().unwrap();
        assert_eq!(bytes.round(), 1_200_006.0);
    }
    assert_fails(&mut demo(&dir, &["absent", "--json"]), &["absent"]);
}

#[test]
fn rewrite_spills_and_leaves_the_checkpoint_alone() {
    let dir = folder_with_model(16 << 20);
    let before = fs::read(dir.path().join(MODEL)).unwrap();
    let arguments = [MODEL, "--rewrite", "--spill-dir", "new/spill", "--crc", "crc.json"];
    let report = report(&mut demo(&dir, &arguments));
    assert!(size_after(&report, "spill file") > 4 << 20, "{report}");
    assert!(fs::read(dir.path().join(MODEL)).unwrap() == before);
    assert_eq!(entries(dir.path().join("new/spill")), 0);
    assert_checksums_match(&dir);
}

#[test]
fn the_report_shows_what_coding_saves_in_every_rank() {
    let dir = folder_with_model(16 << 20);
    for (coding, ranks, shares) in [("always", "2", 66..85), ("never", "1", 100..101)] {
        let arguments = [MODEL, "--rewrite", "--passes", "2", "--crc", "crc.json"];
        let report = report(demo(&dir, &arguments).args(["--coding", coding, "--ranks", ranks]));
        let (_, line) = report.split_once("device -> ").unwrap();
        let share = size_after(line, "plain,") * 100 / size_after(line, " ");
        assert!(shares.contains(&share), "{report}");
        assert_checksums_match(&dir);
    }
}

#[test]
fn default_budgets_work_for_lopsided_and_tiny_models() {
    for lens in [&[9_000_001, 4097, 0, 1, 300_000][..], &[5_000_003], &[1], &[0]] {
        let dir = folder_with_tensors(lens);
        for extra in [&[][..], &["--rewrite"], &["--rewrite", "--host-budget", "0"]] {
            report(demo(&dir, &[MODEL, "--crc", "crc.json"]).args(extra));
            assert_checksums_match(&dir);
        }
    }
}

#[test]
fn tensor_over_the_device_budget_fails_with_both_numbers() {
    let dir = folder_with_tensors(&[10, 70_000]);
    assert_fails(&mut demo(&dir, &[MODEL, "--device-budget", "65536"]), &["t1", "70000", "65536"]);
}

#[test]
fn mistakes_fail_with_one_line_that_names_the_cause() {
    let dir = folder_with_model(1 << 20);
    let whole = fs::read(dir.path().join(MODEL)).unwrap();
    fs::write(dir.path().join("cut"), &whole[..whole.len() - 1]).unwrap();
    for (arguments, words) in [
        (&["absent"][..], &["absent", "No such file"][..]),
        (&["cut"], &["cut", "truncated"]),
        (&[MODEL, "--device-budget", "lots"], &["--device-budget", "lots"]),
        (&[MODEL, "--host-budget", "9000t"], &["host memory", "free"]),
        (&[MODEL, "--coding", "often"], &["--coding", "often"]),
        (&[MODEL, "--passes", "0"], &["--passes"]),
        (&[MODEL, "--ranks", "0"], &["--ranks"]),
        (&[MODEL, "--ranks", "257"], &["--ranks", "256"]),
        (&[MODEL, "--ranks", "2", "--host-budget", "9000t"], &["each of 2 ranks", "free"]),
        (&[MODEL, "--sideways"], &["--sideways"]),
        (&[MODEL, "--crc", "absent/crc.json"], &["absent/crc.json"]),
        (&["--crc", MODEL], &[MODEL, "file to write"]),
        (&[MODEL, "--rewrite", "--spill-dir", "cut"], &["cut", "--spill-dir"]),
    ] {
        assert_fails(&mut demo(&dir, arguments), words);
    }
    assert_fails(demo(&dir, &[MODEL]).env("MEMLANE_BACKEND", "abacus"), &["abacus"]);
    assert!(fs::read(dir.path().join(MODEL)).unwrap() == whole);
}

#[test]
fn killed_demo_leaves_no_file() {
    let dir = TempDir::new().unwrap();
    let arguments = ["--spill-dir", ".", "--passes", "1000000"];
    let mut child = demo(&dir, &arguments).stdout(Stdio::null()).spawn().unwrap();
    let (descriptors, real_dir) =
        (format!("/proc/{}/fd", child.id()), dir.path().canonicalize().unwrap());
    let is_being_written = |link: PathBuf| {
        fs::read_link(&link).is_ok_and(|target| target.starts_with(&real_dir))
            && fs::metadata(&link).is_ok_and(|file| file.len() > 0)
    };
    while !fs::read_dir(&descriptors).unwrap().flatten().any(|entry| is_being_written(entry.path()))
    {
        assert_eq!(child.try_wait().unwrap(), None);
        thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(entries(&dir), 0);
}

#[test]
#[ignore = "slow: streams 512 MiB through two ranks"]
fn ranks_hand_on_a_generated_model_within_their_budgets_and_leave_nothing() {
    let dir = TempDir::new().unwrap();
    let report = report(&mut demo(&dir, &["--ranks", "2", "--passes", "1"]));
    let size = |label| size_after(&report, label);
    let (device, host) = (size("Budgets    device"), size(", host"));
    assert!(2 * (device + host) < size("Model"), "{report}");
    assert!(size("device tier") <= device && size("host tier") <= host, "{report}");
    assert_eq!(size("Handed on"), size("Model"), "{report}");
    assert_eq!(entries(&dir), 0);
}

#[test]
fn any_number_of_ranks_gathers_the_checksums_of_the_checkpoint() {
    let dir = folder_with_model(16 << 20);
    for ranks in ["2", "3", "4"] {
        let arguments = [MODEL, "--device-budget", "3m", "--host-budget", "1m", "--passes", "2"];
        let report = report(demo(&dir, &arguments).args(["--ranks", ranks, "--crc", "crc.json"]));
        assert!(report.contains(&format!("host 1 MiB for each of {ranks} ranks")), "{report}");
        assert_eq!(report.matches("GB/s").count(), 2, "{report}");
        assert_checksums_match(&dir);
        fs::remove_file(dir.path().join("crc.json")).unwrap();
    }
}

#[test]
fn ranks_hand_on_what_they_spilled() {
    let dir = folder_with_model(16 << 20);
    let arguments =
        [MODEL, "--ranks", "2", "--rewrite", "--spill-dir", "spill", "--crc", "crc.json"];
    let report = report(&mut demo(&dir, &arguments));
    assert!(size_after(&report, "spill file") > 1 << 20, "{report}");
    assert_eq!(entries(dir.path().join("spill")), 0);
    assert_checksums_match(&dir);
}

#[test]
fn ranks_need_room_for_only_one_tensor_and_may_have_none() {
    for lens in [&[4 << 20, (4 << 20) - 1, 4097, 0, 1, (4 << 20) - 2][..], &[1], &[0]] {
        let dir = folder_with_tensors(lens);
        let arguments = [MODEL, "--ranks", "3", "--device-budget", "4MiB", "--host-budget", "0"];
        for extra in [&[][..], &["--rewrite"]] {
            report(demo(&dir, &arguments).args(["--crc", "crc.json"]).args(extra));
            assert_checksums_match(&dir);
        }
    }
}

#[test]
fn one_ranks_failure_is_reported_and_not_its_peers_loss_of_it() {
    let dir = TempDir::new().unwrap();
    let view = |shape: &[usize]| TensorView::new(Dtype::U8, shape.to_vec(), &[7]).unwrap();
    // No channel carries that many dimensions.
    let tensors = [("a", view(&[1])), ("b", view(&[1])), ("deep", view(&[1; 25]))];
    fs::write(dir.path().join(MODEL), safetensors::serialize(tensors, None).unwrap()).unwrap();
    let arguments = [MODEL, "--ranks", "4", "--crc", "crc.json"];
    assert_fails(&mut demo(&dir, &arguments), &["error: rank ", "deep", "dimensions"]);
    assert_eq!(entries(&dir), 1);
}

/// A demo of three ranks that would run for hours, and their process ids once all are streaming.
fn endless_ranks(dir: &TempDir) -> (Child, Vec<i32>) {
    let mut command = demo(dir, &[MODEL, "--ranks", "3", "--rewrite", "--spill-dir", "."]);
    command.args(["--passes", "100000000", "--crc", "crc.json"]);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = spawn_tied(&mut command, libc::SIGKILL).unwrap();
    let (parent, real_dir) =
        (format!("PPid:\t{}\n", child.id()), dir.path().canonicalize().unwrap());
    let is_spill = |link: PathBuf| {
        fs::read_link(&link).is_ok_and(|it| it.starts_with(&real_dir) && !it.ends_with(MODEL))
    };
    let streaming_rank = |process: fs::DirEntry| {
        let status = fs::read_to_string(process.path().join("status")).ok()?;
        let mut files = fs::read_dir(process.path().join("fd")).ok()?.flatten();
        let is_one = status.contains(&parent) && files.any(|file| is_spill(file.path()));
        process.file_name().to_str()?.parse().ok().filter(|_| is_one)
    };
    let start = Instant::now();
    loop {
        let ranks: Vec<_> =
            fs::read_dir("/proc").unwrap().flatten().filter_map(streaming_rank).collect();
        if ranks.len() == 3 {
            return (child, ranks);
        }
        assert_eq!(child.try_wait().unwrap(), None);
        assert!(start.elapsed() < Duration::from_secs(60), "only {ranks:?} started");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn killed_rank_ends_the_others_with_an_error_and_leaves_nothing() {
    let dir = folder_with_model(16 << 20);
    let (child, ranks) = endless_ranks(&dir);
    // SAFETY: it takes no pointer. The rank runs until it is killed, so the id is still its own.
    assert_eq!(unsafe { libc::kill(ranks[1], libc::SIGKILL) }, 0);
    assert_failed(child.wait_with_output().unwrap(), &["rank ", "died", "SIGKILL"]);
    assert!(ranks.iter().all(|rank| !Path::new(&format!("/proc/{rank}")).exists()));
    assert_eq!(entries(&dir), 1);
}

#[test]
fn killed_demo_takes_its_ranks_with_it() {
    let dir = folder_with_model(16 << 20);
    let (mut child, _) = endless_ranks(&dir);
    child.kill().unwrap();
    // The ranks share its standard error, which ends only when the last of them has.
    child.wait_with_output().unwrap();
    assert_eq!(entries(&dir), 1);
}

#[test]
fn variant_reaches_every_rank() {
    let dir = folder_with_tensors(&[3000, 5000]);
    fs::rename(dir.path().join(MODEL), dir.path().join("model.fp16.safetensors")).unwrap();
    fs::write(dir.path().join(MODEL), "not a model").unwrap();
    for ranks in ["1", "2"] {
        let report = report(&mut demo(&dir, &[".", "--variant", "fp16", "--ranks", ranks]));
        assert!(report.contains("all 2 tensors"), "{report}");
    }
    assert_fails(&mut demo(&dir, &[".", "--variant", "bf16"]), &["bf16", "model.fp16.safetensors"]);
    assert_fails(&mut demo(&dir, &["--variant", "fp16"]), &["needs a model's folder"]);
}
