//! `memlane cache`, run as a user runs it.

use std::{
    env, fs,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
};

use device_backend::Device;
use serde_json::{Value, json};
use tempfile::TempDir;
use tiered_storage::Cache;

/// The exit status, the output and the errors.
fn run(dir: &Path, arguments: &[&str]) -> (i32, String, String) {
    let program = match env::var_os("MEMLANE_BIN_DIR") {
        Some(bin) => Path::new(&bin).join("memlane"),
        None => PathBuf::from(env!("CARGO_BIN_EXE_memlane")),
    };
    let output = Command::new(program).arg("cache").arg(dir).args(arguments).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code().unwrap(), out, err)
}

fn page(seed: u8) -> Vec<u8> {
    let mut bytes = vec![0; 8192];
    fastrand::Rng::with_seed(seed.into()).fill(&mut bytes);
    bytes
}

/// It has the pages 0, 1 and 2 in the namespace `llama`, and page 3 in `qwen`.
fn filled() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let cache = Cache::builder(&Device::host(), dir.path()).disk_budget(8 << 20).open().unwrap();
    for (seed, namespace) in (0..).zip(["llama", "llama", "llama", "qwen"]) {
        cache.in_namespace(namespace).unwrap().insert([seed], &page(seed)).unwrap();
    }
    cache.flush().wait().unwrap();
    dir
}

/// The pages and the name in each row of the table.
fn namespaces(dir: &TempDir) -> Vec<String> {
    let (status, report, _) = run(dir.path(), &[]);
    assert_eq!(status, 0);
    let rows = report.lines().skip_while(|line| !line.ends_with("Namespace")).skip(1);
    let words = rows.map(|row| row.split_whitespace().collect::<Vec<_>>());
    words.map(|it| format!("{} {}", it[0], it[it.len() - 1])).collect()
}

/// Changes a byte of the file that has `bytes`, and says whether there is one.
fn damage(dir: &Path, bytes: &[u8]) -> bool {
    fs::read_dir(dir).unwrap().map(|it| it.unwrap().path()).any(|path| {
        if path.is_dir() {
            return damage(&path, bytes);
        }
        let found = fs::read(&path).unwrap().windows(64).position(|it| it == &bytes[..64]);
        let file = fs::OpenOptions::new().write(true).open(path).unwrap();
        found.inspect(|&at| file.write_all_at(&[!bytes[0]], at as u64).unwrap()).is_some()
    })
}

#[test]
fn it_shows_the_budget_and_each_namespace() {
    let dir = filled();
    let budget = format!("of {}", device_backend::ByteSize(8 << 20));
    assert!(run(dir.path(), &[]).1.contains(&budget));
    assert_eq!(namespaces(&dir), [r#"3 "llama""#, r#"1 "qwen""#]);
}

#[test]
fn verify_drops_a_damaged_page_and_fails_once() {
    let dir = filled();
    assert!(damage(dir.path(), &page(1)));
    let verified = |status, text: &str| (status, format!("Verified {text}.\n"), String::new());
    assert_eq!(run(dir.path(), &["verify"]), verified(1, "4 pages, and dropped 1 damaged"));
    assert_eq!(run(dir.path(), &["verify"]), verified(0, "3 pages, and found no damage"));
}

#[test]
fn clear_drops_one_namespace_or_all() {
    let dir = filled();
    assert_eq!(run(dir.path(), &["clear", "--namespace", "lama"]).0, 1);
    assert_eq!(run(dir.path(), &["--namespace", "qwen"]).0, 1);
    assert_eq!(run(dir.path(), &["clear", "--namespace", "qwen"]).1, "Dropped 1 page.\n");
    assert_eq!(namespaces(&dir), [r#"3 "llama""#]);
    assert_eq!(run(dir.path(), &["clear"]).1, "Dropped 3 pages.\n");
    assert!(run(dir.path(), &[]).1.ends_with("The cache holds no pages.\n"));
}

#[test]
fn json_gives_each_actions_figures_with_the_same_exit_status() {
    let dir = filled();
    let json = |arguments: &[&str]| {
        let (status, report, _) = run(dir.path(), &[arguments, &["--json"]].concat());
        (status, serde_json::from_str::<Value>(&report).unwrap())
    };
    let (_, shown) = json(&[]);
    assert_eq!(shown["disk_budget_bytes"], 8 << 20);
    assert_eq!(shown["directories"].as_array().unwrap().len(), 1);
    let llama = &shown["namespaces"][0];
    assert_eq!(
        json!([llama["name"], llama["pages"], llama["plain_bytes"]]),
        json!(["llama", 3, 3 * 8192])
    );
    assert!(damage(dir.path(), &page(1)));
    assert_eq!(json(&["verify"]), (1, json!({ "verified_pages": 4, "damaged_pages": 1 })));
    assert_eq!(json(&["clear"]), (0, json!({ "dropped_pages": 3 })));
    assert_eq!(json(&["show"]).1["namespaces"], json!([]));
}

#[test]
fn a_directory_that_holds_no_cache_is_an_error_and_stays_as_it_is() {
    let dir = tempfile::tempdir().unwrap();
    for path in [dir.path().to_owned(), dir.path().join("absent")] {
        let (status, report, error) = run(&path, &["clear"]);
        assert_eq!((status, report.as_str()), (1, ""));
        assert!(error.starts_with("error: ") && error.contains(path.to_str().unwrap()), "{error}");
    }
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}
