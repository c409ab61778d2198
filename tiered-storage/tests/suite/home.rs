//! Paths that start with `~`.

use std::{env, fs, path::Path};

use device_backend::testing::in_own_process;
use tiered_storage::{DType, Device, Store};

use crate::{
    fixture::{Outcome, scratch},
    sandbox::names_in,
};

#[test]
fn a_leading_tilde_is_the_home_folder_in_every_path() -> Outcome {
    let dir = scratch();
    if !in_own_process(|test| _ = test.env("HOME", dir.path())) {
        assert_eq!(names_in(dir.path()), ["model.safetensors", "spill", "work"]);
        assert!(names_in(&dir.path().join("work")).is_empty());
        return Ok(());
    }
    let work = env::home_dir().unwrap().join("work");
    fs::create_dir(&work).and_then(|()| env::set_current_dir(&work))?;
    let store =
        Store::builder(&Device::host()).host_budget(1 << 20).spill_dir("~/spill").build()?;
    tiered_storage::probe(Path::new("~/spill"))?;
    let buffer = store.buffer(3)?;
    buffer.write_host()?.fill(7);
    store.save("~/model.safetensors").tensor("w", DType::U8, [3], &buffer).write().wait()?;
    let model = store.open_checkpoint("~")?;
    let start = model["w"].offset();
    let lent = store.lend_file("~/model.safetensors", Some(start..start + 3))?;
    assert_eq!([&*model["w"].buffer().read_host()?, &*lent[0].read_host()?], [[7; 3]; 2]);
    Ok(())
}
