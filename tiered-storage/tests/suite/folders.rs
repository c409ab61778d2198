//! Which checkpoint a folder means.

use std::fs;

use tiered_storage::{CheckpointProblem as Problem, Error};

use crate::checkpoint::{FIRST, Folder, INDEX, MODEL, SECOND, index, paths, shard};

/// A folder in which each file has one tensor, named as the file is. `index: a b` is an index.
fn folder_of(entries: &[&str]) -> Folder {
    let folder = Folder::new();
    for entry in entries {
        let (index_name, files) =
            entry.split_once(": ").map_or((None, *entry), |it| (Some(it.0), it.1));
        let homes: Vec<_> = files.split(' ').map(|name| (name, name)).collect();
        homes.iter().for_each(|(name, _)| _ = folder.write(name, shard(&[name])));
        index_name.into_iter().for_each(|name| _ = folder.write(name, index(&homes)));
    }
    folder
}

fn variant(folder: &Folder, variant: &str) -> Result<Vec<String>, Error> {
    let model = folder.store.open_checkpoint_with(folder.path("")).variant(variant).open()?;
    Ok(model.tensors().iter().map(|tensor| tensor.name().to_owned()).collect())
}

#[test]
fn standard_names_win_in_each_librarys_order() {
    let folder = folder_of(&[
        MODEL,
        &format!("{INDEX}: {FIRST} {SECOND}"),
        "old.safetensors.index.json: old.safetensors",
        "adapter_model.safetensors consolidated.safetensors model.fp16.safetensors",
    ]);
    folder.assert_holds("", &[MODEL]);
    for gone in [MODEL, INDEX] {
        fs::remove_file(folder.path(gone)).unwrap();
        folder.assert_holds("", &[FIRST, SECOND]);
    }

    let (whole, listed) =
        ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors.index.json");
    let folder = folder_of(&[whole, &format!("{listed}: part"), "vae.safetensors"]);
    folder.assert_holds("", &["part"]);
    fs::remove_file(folder.path(listed)).unwrap();
    folder.assert_holds("", &[whole]);
}

/// The files hold safetensors whatever they are called, since only their contents say how they are read.
#[test]
fn pytorchs_names_come_after_those_of_safetensors_and_before_all_others() {
    let (whole, listed) = ("pytorch_model.bin", "pytorch_model.bin.index.json");
    let (converted, stray) = ("pytorch_model.safetensors", "consolidated.safetensors");
    let folder = folder_of(&[MODEL, whole, converted, stray, "a.gguf", &format!("{listed}: part")]);
    for (first, tensor) in [MODEL, converted, whole, listed, stray, "a.gguf"]
        .into_iter()
        .zip([MODEL, converted, whole, "part", stray, "a.gguf"])
    {
        folder.assert_holds("", &[tensor]);
        fs::remove_file(folder.path(first)).unwrap();
    }
    folder_of(&["diffusion_pytorch_model.bin", "diffusion_pytorch_model.bin.index.json: part"])
        .assert_holds("", &["part"]);
}

#[test]
fn config_may_name_the_weights_inside_its_folder() {
    let folder = folder_of(&[MODEL, "mine.safetensors", "mine.safetensors.index.json: part"]);
    let name = |name| folder.write("config.json", format!(r#"{{"transformers_weights": {name}}}"#));
    name(r#""mine.safetensors""#).assert_holds("", &["mine.safetensors"]);
    name(r#""mine.safetensors.index.json""#).assert_holds("", &["part"]);
    name("null").assert_holds("", &[MODEL]);
    let problem = name(r#""../mine.safetensors""#).problem("", "config.json");
    assert!(matches!(problem, Problem::OutsideFolder { .. }));
    assert!(matches!(name("7").problem("", "config.json"), Problem::BadConfig { .. }));
    folder
        .write("config.json", r#"{"time_step_limit": [0.0, Infinity]}"#)
        .assert_holds("", &[MODEL]);
}

#[test]
fn variant_is_found_in_every_spelling() {
    for entry in [
        "model.fp16.safetensors",
        "unet.fp16.safetensors",
        "pytorch_model.fp16.bin",
        "pytorch_model.bin.index.fp16.json: a b",
        "pytorch_model.fp16-00001-of-00002.bin pytorch_model.fp16-00002-of-00002.bin",
        "llama.fp16.gguf",
        "model.safetensors.index.fp16.json: a b",
        "diffusion_pytorch_model.safetensors.index.fp16.json: a b",
        "diffusion_pytorch_model.safetensors.fp16.index.json: a b",
        "model.fp16-00001-of-00002.safetensors model.fp16-00002-of-00002.safetensors",
        "model-00001-of-00002.fp16.safetensors model-00002-of-00002.fp16.safetensors",
    ] {
        let folder =
            folder_of(&[entry, &format!("{INDEX}: {FIRST} {SECOND}"), "model.bf16.safetensors"]);
        assert_eq!(variant(&folder, "fp16").unwrap().join(" "), entry.rsplit(": ").next().unwrap());
        folder.assert_holds("", &[FIRST, SECOND]);
    }
}

#[test]
fn absent_variant_lists_what_there_is_and_is_never_a_path() {
    let folder = folder_of(&[MODEL, "model.fp16.safetensors", "model.x/y.safetensors"]);
    for asked in ["bf16", "", "x/y", "x/../model", "fp16\0"] {
        let error = variant(&folder, asked).unwrap_err();
        let Error::Checkpoint { problem: Problem::NoSuchVariant { choices, .. }, .. } = error
        else {
            panic!("{error}")
        };
        assert_eq!(choices, paths(["model.fp16.safetensors", MODEL]));
    }
    let of_a_file = folder.store.open_checkpoint_with(folder.path(MODEL)).variant("fp16").open();
    assert!(matches!(of_a_file, Err(Error::Invalid(_))));
}

#[test]
fn the_only_checkpoint_opens_under_any_name() {
    for entry in [
        "flux1-dev.safetensors",
        "last.ckpt",
        "w-1-of-2.pt w-2-of-2.pt",
        "w-0-of-2.safetensors w-1-of-2.safetensors",
        "w-0-of-1.safetensors w-1-of-1.safetensors",
        "mine.safetensors.index.json: a.safetensors b.safetensors",
    ] {
        let names: Vec<_> = entry.rsplit(": ").next().unwrap().split(' ').collect();
        folder_of(&[entry]).assert_holds("", &names);
    }
}

#[test]
fn unrelated_files_are_named_and_never_merged() {
    for names in [
        ["ae.safetensors", "flux1-dev.safetensors"],
        ["model.bf16.safetensors", "model.fp16.safetensors"],
        ["a-1-of-1.safetensors", "b-1-of-1.safetensors"],
        ["a.safetensors.index.json", "b.safetensors.index.json"],
        [MODEL, "diffusion_pytorch_model.safetensors"],
        ["mmproj.gguf", "model-Q4_K_M.gguf"],
        ["consolidated.00.pth", "consolidated.01.pth"],
        ["pytorch_model.bin", "diffusion_pytorch_model.bin"],
    ] {
        assert_eq!(folder_of(&names).choices(""), paths(names));
    }
    let pipeline = folder_of(&["unet/model.safetensors", "vae/model.safetensors"]);
    assert_eq!(pipeline.choices(""), paths(["unet", "vae"]));
    pipeline.write("model_index.json", "{}").write("lora.safetensors", shard(&["a"]));
    assert_eq!(pipeline.choices(""), paths(["unet", "vae", "lora.safetensors"]));
}

#[test]
fn gap_is_an_error_even_if_the_index_skips_it() {
    let [first, second, third] = [1, 2, 3].map(|n| format!("model-0000{n}-of-00003.safetensors"));
    let folder = folder_of(&[&first, &third, "consolidated.safetensors"]);
    assert_eq!(folder.problem("", &second), Problem::MissingShard);
    folder.write(INDEX, index(&[(&first, &first), (&third, &third)]));
    assert_eq!(folder.problem("", &second), Problem::MissingShard);
    folder.write(&second, "never read").assert_holds("", &[&first, &third]);
}
