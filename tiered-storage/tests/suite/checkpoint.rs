//! Opening safetensors checkpoints: every layout that users have, and every way to damage one.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Map, json};
use tempfile::TempDir;
use tiered_storage::{Checkpoint, CheckpointProblem as Problem, DType, Device, Error, Store, Tier};

pub(crate) const MODEL: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const FIRST: &str = "model-00001-of-00002.safetensors";
pub(crate) const SECOND: &str = "model-00002-of-00002.safetensors";
const LFS_POINTER: &str =
    "version https://git-lfs.github.com/spec/v1\noid sha256:248d\nsize 5481\n";

/// A folder, and a store to open what is put in it.
pub(crate) struct Folder {
    dir: TempDir,
    device: Device,
    pub(crate) store: Store,
}

impl Folder {
    pub(crate) fn new() -> Self {
        let (dir, device) = (TempDir::new().unwrap(), Device::auto().unwrap());
        let store = Store::builder(&device).device_budget(1 << 20).host_budget(1 << 20);
        Self { store: store.build().unwrap(), dir, device }
    }

    /// Makes the folders above `name`.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        let path = self.dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub(crate) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path(name), bytes).unwrap();
        self
    }

    fn open(&self, name: &str) -> Checkpoint {
        self.store.open_checkpoint(self.path(name)).unwrap()
    }

    /// Checks that `name` opens as these tensors, and that each reaches the device intact.
    #[track_caller]
    pub(crate) fn assert_holds(&self, name: &str, names: &[&str]) {
        let (model, stream) = (self.open(name), self.device.stream().unwrap());
        assert_eq!(model.tensors().iter().map(|tensor| tensor.name()).collect::<Vec<_>>(), names);
        for name in names {
            let lease = model[name].buffer().read(&stream).unwrap();
            let mut bytes = vec![0; lease.len()];
            stream.read(&lease, &mut bytes).unwrap();
            assert!(bytes == contents(name), "{name}");
        }
    }

    /// Checks that opening `name` fails with a message that names `culprit`.
    #[track_caller]
    pub(crate) fn problem(&self, name: &str, culprit: &str) -> Problem {
        let error = self.store.open_checkpoint(self.path(name)).unwrap_err();
        let message = error.to_string();
        let Error::Checkpoint { path, problem, .. } = error else { panic!("untyped: {message}") };
        assert_eq!(path, self.path(culprit), "{message}");
        assert!(message.contains(path.to_str().unwrap()) && !message.contains('\n'), "{message}");
        problem
    }

    #[track_caller]
    fn problem_with(&self, bytes: impl AsRef<[u8]>) -> Problem {
        self.write(MODEL, bytes).problem(MODEL, MODEL)
    }

    #[track_caller]
    pub(crate) fn choices(&self, name: &str) -> Vec<PathBuf> {
        match self.problem(name, name) {
            Problem::Ambiguous { choices, .. } => choices,
            other => panic!("{other:?}"),
        }
    }

    fn write_sharded(&self) -> &Self {
        self.write(FIRST, shard(&["b", "a"])).write(SECOND, shard(&["c"]));
        self.write(INDEX, index(&[("a", FIRST), ("b", FIRST), ("c", SECOND)]))
    }
}

macro_rules! assert_matches {
    ($value:expr, $pattern:pat $(if $guard:expr)?) => {
        match $value {
            $pattern $(if $guard)? => {}
            other => panic!("unexpected {other:?}"),
        }
    };
}

/// The bytes of the tensor called `name`, of a length that is aligned to nothing.
fn contents(name: &str) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(crc32fast::hash(name.as_bytes()).into());
    (0..random.usize(1..20_000)).map(|_| random.u8(..)).collect()
}

fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn entry(name: &str, len: u64, start: u64, end: u64) -> String {
    format!(r#""{name}":{{"dtype":"U8","shape":[{len}],"data_offsets":[{start},{end}]}}"#)
}

fn file_of(entries: &[String], data_len: usize) -> Vec<u8> {
    file(&format!("{{{}}}", entries.join(",")), &vec![0; data_len])
}

/// A file with the tensors in this order, and its header in the opposite one.
pub(crate) fn shard(names: &[&str]) -> Vec<u8> {
    let (mut entries, mut data) = (Vec::new(), Vec::new());
    for name in names {
        let start = data.len() as u64;
        data.extend(contents(name));
        entries.insert(0, entry(name, data.len() as u64 - start, start, data.len() as u64));
    }
    file(&format!("{{{}}}", entries.join(",")), &data)
}

pub(crate) fn index(homes: &[(&str, &str)]) -> String {
    let map: Map<_, _> = homes.iter().map(|&(name, file)| (name.into(), file.into())).collect();
    format!("{:#}", json!({ "metadata": { "total_size": 0 }, "weight_map": map }))
}

pub(crate) fn paths<const N: usize>(names: [&str; N]) -> [&Path; N] {
    names.map(Path::new)
}

#[test]
fn file_from_the_reference_writer_gives_names_types_shapes_and_bytes() {
    let data = contents("a").repeat(24);
    let tensors = [
        ("matrix", Dtype::BF16, DType::BF16, vec![3, 4], 24),
        ("scalar", Dtype::F64, DType::F64, vec![], 8),
        ("empty", Dtype::I32, DType::I32, vec![5, 0], 0),
        ("packed é", Dtype::F4, DType::F4, vec![2, 3], 3),
        ("eight", Dtype::F8_E4M3, DType::F8E4M3, vec![7], 7),
    ];
    let views = tensors.iter().map(|(name, dtype, _, shape, len)| {
        (name, TensorView::new(*dtype, shape.clone(), &data[..*len]).unwrap())
    });
    let bytes =
        safetensors::serialize(views, Some([("format".into(), "pt".into())].into())).unwrap();
    let folder = Folder::new();
    let model = folder.write(MODEL, &bytes).open(MODEL);

    assert_eq!((model.len(), model.total_bytes(), model.is_empty()), (5, 42, false));
    assert_eq!(model.metadata()["format"], "pt");
    assert!(model.get("__metadata__").is_none());
    for (name, _, dtype, shape, len) in tensors {
        let tensor = &model[name];
        assert_eq!((tensor.dtype(), tensor.shape()), (dtype, &shape[..]));
        assert_eq!(tensor.buffer().read_host().unwrap()[..], data[..len]);
        assert_eq!(tensor.path(), folder.path(MODEL));
        assert_eq!(bytes[usize::try_from(tensor.offset()).unwrap()..][..len], data[..len]);
    }
}

#[test]
fn opening_moves_no_data_however_large_the_file() {
    let (folder, len) = (Folder::new(), 1 << 36);
    let header = file_of(&[entry("a", len, 0, len)], 0);
    let sparse = File::options().write(true).open(folder.write(MODEL, &header).path(MODEL));
    sparse.unwrap().set_len(header.len() as u64 + len).unwrap();
    let model = folder.open(MODEL);
    assert_eq!(model.total_bytes(), len);
    assert_eq!(model["a"].buffer().state().tier(), Some(Tier::File));
    assert_eq!(folder.store.stats().moved(Tier::File, Tier::Host), 0);
}

#[test]
fn file_with_no_tensors_opens_empty() {
    assert!(Folder::new().write(MODEL, file(r#"{"__metadata__":null}"#, &[])).open("").is_empty());
}

#[test]
fn header_whose_length_spells_a_pickle_or_a_brace_opens() {
    let (folder, data) = (Folder::new(), contents("a"));
    let header = format!("{{{}}}", entry("a", data.len() as u64, 0, data.len() as u64));
    for len in [0x0280, usize::from(b'{')] {
        folder.write(MODEL, file(&format!("{header:len$}"), &data)).assert_holds(MODEL, &["a"]);
    }
}

#[test]
fn shards_open_by_folder_by_index_and_without_an_index() {
    let folder = Folder::new();
    folder.write_sharded().write("._model.safetensors", "a resource fork");
    folder.assert_holds(INDEX, &["b", "a", "c"]);
    folder.assert_holds("", &["b", "a", "c"]);
    fs::remove_file(folder.path(INDEX)).unwrap();
    folder.assert_holds("", &["b", "a", "c"]);
}

#[test]
fn index_decides_which_files_count() {
    let folder = Folder::new();
    folder.write_sharded().write("consolidated.safetensors", shard(&["z"]));
    folder.assert_holds("", &["b", "a", "c"]);
}

#[test]
fn index_may_have_a_byte_order_mark_crlf_and_subfolders() {
    let folder = Folder::new();
    let text = index(&[("a", "./parts/x"), ("b", "parts//x")]).replace('\n', "\r\n");
    folder.write("parts/x", shard(&["a", "b"])).write(INDEX, format!("\u{feff}{text}"));
    folder.assert_holds("", &["a", "b"]);
}

#[test]
fn hub_cache_opens_by_snapshot_by_index_and_by_repository() {
    let folder = Folder::new();
    folder.write_sharded();
    for (blob, name) in [FIRST, SECOND, INDEX].into_iter().enumerate() {
        fs::rename(folder.path(name), folder.path(&format!("repo/blobs/{blob}"))).unwrap();
        let link = folder.path(&format!("repo/snapshots/new/{name}"));
        symlink(format!("../../blobs/{blob}"), link).unwrap();
    }
    for path in ["repo/snapshots/new", &format!("repo/snapshots/new/{INDEX}"), "repo"] {
        folder.assert_holds(path, &["b", "a", "c"]);
    }

    folder.write("repo/snapshots/old/model.safetensors", shard(&["z"]));
    assert_eq!(folder.choices("repo"), paths(["snapshots/new", "snapshots/old"]));
    folder.write("repo/refs/main", "old\n").assert_holds("repo", &["z"]);
    folder.write("repo/refs/main", "../snapshots/old");
    assert_matches!(folder.problem("repo", "repo/refs/main"), Problem::OutsideFolder { .. });
}

#[test]
fn file_cut_anywhere_is_truncated() {
    let (folder, whole) = (Folder::new(), shard(&["a", "b"]));
    for cut in (0..200).chain([whole.len() / 2, whole.len() - 1]) {
        assert_matches!(
            folder.problem_with(&whole[..cut]),
            Problem::Truncated { len, needed, .. }
                if len == cut as u64 && len < needed && needed <= whole.len() as u64
        );
    }
}

#[test]
fn overlapping_tensors_are_both_named() {
    let bytes = file_of(&[entry("a", 8, 0, 8), entry("b", 8, 4, 12)], 12);
    assert_matches!(
        Folder::new().problem_with(bytes),
        Problem::Overlap { first, second, .. } if first == "a" && second == "b"
    );
}

#[test]
fn out_of_range_tensor_is_named() {
    let folder = Folder::new();
    for (start, end) in [(100, 108), (16, 8), (8, 1 << 40), (u64::MAX - 8, u64::MAX)] {
        let bytes = file_of(&[entry("a", 8, 0, 8), entry("b", 8, start, end)], 16);
        assert_matches!(folder.problem_with(bytes), Problem::OutOfRange { name, .. } if name == "b");
    }
}

#[test]
fn bytes_of_no_tensor_are_refused() {
    let folder = Folder::new();
    for tensor in [entry("a", 8, 0, 8), entry("a", 8, 4, 12)] {
        let problem = folder.problem_with(file_of(&[tensor], 12));
        assert_matches!(problem, Problem::Gap { start, end, .. } if end - start == 4);
    }
}

#[test]
fn shape_must_fit_in_64_bits_and_match_the_offsets() {
    let folder = Folder::new();
    let problem = |dtype: &str, shape: &[u64], len: usize| {
        let header = json!({ "a": { "dtype": dtype, "shape": shape, "data_offsets": [0, len] } });
        folder.problem_with(file(&header.to_string(), &vec![0; len]))
    };
    // Both wrap round to the zero bytes that the offsets claim.
    assert_matches!(problem("U8", &[1 << 32, 1 << 32], 0), Problem::ShapeOverflow { .. });
    assert_matches!(problem("F32", &[1 << 62], 0), Problem::ShapeOverflow { .. });
    assert_matches!(problem("F32", &[3], 8), Problem::SizeMismatch { len: 8, .. });
    assert_matches!(problem("F4", &[3], 1), Problem::SizeMismatch { len: 1, .. });
    assert_matches!(problem("F7", &[1], 1), Problem::BadHeader { reason, .. } if reason.contains("F7"));
}

#[test]
fn header_over_the_limit_is_refused_unread() {
    let folder = Folder::new();
    for claimed in [100_000_001, u64::MAX] {
        let problem = folder.problem_with([&claimed.to_le_bytes()[..], b"{}"].concat());
        assert_matches!(problem, Problem::HeaderTooLarge { len, .. } if len == claimed);
    }
}

#[test]
fn other_formats_are_recognised() {
    let folder = Folder::new();
    assert_eq!(folder.problem_with(LFS_POINTER), Problem::LfsPointer);
    assert_eq!(folder.write(INDEX, LFS_POINTER).problem(INDEX, INDEX), Problem::LfsPointer);
    assert_eq!(folder.problem_with(b"\x80\x04\x95\x02\0\0\0\0\0\0\0}."), Problem::Pickle);
    for zip in [b"PK\x03\x04\0\0\x08\x08\0\0\0\0", b"PK\x03\x04\0\0\0\0\0\0\0\0"] {
        let problem = folder.problem_with(zip);
        assert_matches!(problem, Problem::BadTorch { reason, .. } if reason.contains("truncated"));
    }
    assert_matches!(folder.problem_with(b"GGUF\x03\0\0\0\x01\0"), Problem::Truncated { .. });
    let problem = folder.problem_with("<!DOCTYPE html>");
    assert_matches!(problem, Problem::BadHeader { reason, .. } if reason.contains("text"));
    assert_matches!(folder.problem_with([0; 4096]), Problem::BadHeader { .. });
}

#[test]
fn folder_without_weights_says_what_it_has() {
    let folder = Folder::new();
    assert_eq!(folder.write("config.json", "{}").problem("", ""), Problem::NoWeights);
    folder.write("training_args.bin", b"PK\x03\x04").write("rng_state_0.pth", b"PK\x03\x04");
    assert_eq!(folder.write("tokenizer.bin", [7; 100]).problem("", ""), Problem::NoWeights);
    assert_eq!(folder.write("mine.pt", LFS_POINTER).problem("", "mine.pt"), Problem::LfsPointer);
}

#[test]
fn absent_path_is_an_io_error_that_names_it() {
    let folder = Folder::new();
    let error = folder.store.open_checkpoint(folder.path(MODEL)).unwrap_err();
    assert_matches!(error, Error::Io { path, .. } if path == folder.path(MODEL));
}

#[test]
fn missing_shard_is_named_with_or_without_an_index() {
    let folder = Folder::new();
    for gone in [FIRST, SECOND] {
        fs::remove_file(folder.write_sharded().path(gone)).unwrap();
        assert_eq!(folder.problem("", gone), Problem::MissingShard);
        fs::remove_file(folder.path(INDEX)).unwrap();
        assert_eq!(folder.problem("", gone), Problem::MissingShard);
    }
}

#[test]
fn dangling_link_is_named_with_its_target() {
    let folder = Folder::new();
    fs::remove_file(folder.write_sharded().path(SECOND)).unwrap();
    symlink("blobs/gone", folder.path(SECOND)).unwrap();
    for opened in ["", SECOND] {
        let problem = folder.problem(opened, SECOND);
        assert_matches!(problem, Problem::DanglingLink { target, .. } if target.ends_with("gone"));
    }
}

#[test]
fn index_cannot_reach_outside_its_folder() {
    let folder = Folder::new();
    let (outside, inner) = (folder.write(MODEL, shard(&["a"])).path(MODEL), format!("in/{INDEX}"));
    folder.write("in/sub/file", "");
    let absolute = outside.to_str().unwrap();
    for escape in ["../model.safetensors", "sub/../../model.safetensors", absolute, "", "."] {
        let problem = folder.write(&inner, index(&[("a", escape)])).problem("in", &inner);
        assert_matches!(problem, Problem::OutsideFolder { name, .. } if name == escape);
    }
}

#[test]
fn tensor_that_its_shard_lacks_is_named() {
    let folder = Folder::new();
    folder.write_sharded().write(INDEX, index(&[("a", SECOND), ("b", FIRST)]));
    assert_matches!(folder.problem("", SECOND), Problem::MissingTensor { name, .. } if name == "a");
}

#[test]
fn repeated_name_is_refused_in_one_header_and_across_shards() {
    let folder = Folder::new();
    assert_matches!(
        folder.write_sharded().write(SECOND, shard(&["c", "a"])).problem("", SECOND),
        Problem::DuplicateName { name, first, .. } if name == "a" && first == folder.path(FIRST)
    );
    let problem = folder.problem_with(shard(&["a", "b", "a"]));
    assert_matches!(problem, Problem::DuplicateName { name, .. } if name == "a");
}

#[test]
fn pipe_or_device_in_place_of_a_file_fails_without_waiting() {
    let folder = Folder::new();
    for name in [SECOND, INDEX] {
        fs::remove_file(folder.write_sharded().path(name)).unwrap();
        assert!(Command::new("mkfifo").arg(folder.path(name)).status().unwrap().success());
        assert_matches!(folder.problem("", name), Problem::NotAFile { kind: "pipe", .. });
        fs::remove_file(folder.path(name)).unwrap();
        symlink("/dev/zero", folder.path(name)).unwrap();
        assert_matches!(folder.problem(name, name), Problem::NotAFile { kind: "device", .. });
        fs::remove_file(folder.path(name)).unwrap();
    }
}

#[test]
fn malformed_or_oversized_index_is_refused() {
    let folder = Folder::new();
    for text in ["", "{}", r#"{"weight_map":{}}"#, r#"{"weight_map":{"a":1}}"#, &"[".repeat(9999)] {
        assert_matches!(folder.write(INDEX, text).problem("", INDEX), Problem::BadIndex { .. });
    }
    File::create(folder.path(INDEX)).unwrap().set_len(1 << 36).unwrap();
    assert_matches!(folder.problem("", INDEX), Problem::IndexTooLarge { len, .. } if len == 1 << 36);
}

#[test]
fn damaged_header_is_accepted_exactly_when_the_reference_reader_accepts_it() {
    let (folder, mut random) = (Folder::new(), fastrand::Rng::with_seed(7));
    let whole = file_of(&[entry("x", 8, 0, 8), entry("y", 0, 8, 8), entry("z", 9, 8, 17)], 17);
    let mut accepted = 0;
    for _ in 0..1500 {
        let mut bytes = whole.clone();
        for _ in 0..random.usize(1..3) {
            bytes[random.usize(..whole.len())] = *random.choice(b"0189 ,-\"[]{}\0\xff").unwrap();
        }
        let ours = folder.store.open_checkpoint(folder.write(MODEL, &bytes).path(MODEL));
        let theirs = SafeTensors::deserialize(&bytes);
        assert_eq!(ours.is_ok(), theirs.is_ok(), "{}", bytes.escape_ascii());
        accepted += usize::from(ours.is_ok());
    }
    assert!((1..750).contains(&accepted), "{accepted}");
}
