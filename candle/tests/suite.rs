//! The adapter against candle's own layers, loader and models, on the device that `Bridge::auto` picks.

#[path = "../examples/llama/config.rs"]
mod config;
#[path = "../examples/llama/model.rs"]
mod model;

use std::{
    collections::HashMap,
    env, fs,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
};

use candle_core::{CpuStorage, D, DType, Device, InplaceOp1, Layout, Module, Result, Tensor, Var};
use candle_nn::{VarBuilder, ops};
use candle_transformers::models::llama as stock;
use memlane_candle::{
    Bridge, Weights, store_error,
    tiered_storage::{Buffer, Error, Store, Tier},
};
use serde_json::json;
use tempfile::TempDir;

const KIB: u64 = 1 << 10;

fn bridge() -> Bridge {
    let bridge = Bridge::auto().unwrap();
    assert!(env::var_os("MEMLANE_TEST_NEEDS_GPU").is_none() || bridge.candle().is_cuda());
    bridge
}

/// The type that a model runs in. Files have bf16, so the CPU converts.
fn dtype(bridge: &Bridge) -> DType {
    if bridge.candle().is_cpu() { DType::F32 } else { DType::BF16 }
}

fn random(shape: &[usize], seed: u64) -> Tensor {
    let (mut random, count) = (fastrand::Rng::with_seed(seed), shape.iter().product());
    let values = Vec::from_iter((0..count).map(|_: usize| (random.f32() - 0.5) / 4.0));
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap().to_dtype(DType::BF16).unwrap()
}

fn input(bridge: &Bridge, shape: &[usize]) -> Result<Tensor> {
    random(shape, 99).to_dtype(dtype(bridge))?.to_device(bridge.candle())
}

fn saved(shapes: impl IntoIterator<Item = (String, Vec<usize>)>) -> Result<TempDir> {
    let tensors = HashMap::from_iter(
        shapes.into_iter().zip(0..).map(|((name, it), seed)| (name, random(&it, seed))),
    );
    let folder = tempfile::tempdir()?;
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors"))
        .map(|()| folder)
}

/// candle's own loader.
fn resident(bridge: &Bridge, folder: &Path) -> Result<VarBuilder<'static>> {
    VarBuilder::from_buffered_safetensors(
        fs::read(folder.join("model.safetensors"))?,
        dtype(bridge),
        bridge.candle(),
    )
}

fn under(bridge: &Bridge, folder: &Path, budget: u64) -> Result<Weights> {
    Weights::builder(bridge).device_budget(budget).dtype(dtype(bridge)).open(folder)
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

#[track_caller]
fn assert_same(ours: &Tensor, theirs: &Tensor) {
    assert_eq!((ours.shape(), ours.dtype()), (theirs.shape(), theirs.dtype()));
    assert!(values(ours).unwrap() == values(theirs).unwrap());
}

#[track_caller]
fn assert_says<T>(result: Result<T>, words: &str) {
    let error = result.err().expect("it must fail").to_string();
    assert!(error.contains(words), "{error}");
}

struct Shrink;

impl InplaceOp1 for Shrink {
    fn name(&self) -> &'static str {
        "shrink"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        *storage = CpuStorage::F32(Vec::new());
        Ok(())
    }
}

fn counting(bridge: &Bridge) -> Buffer {
    let store = Store::builder(bridge.device())
        .device_budget(4 << 20)
        .host_budget(4 << 20)
        .build()
        .unwrap();
    let buffer = store.buffer(24).unwrap();
    buffer.write_from([0f32, 1., 2., 3., 4., 5.].map(f32::to_ne_bytes).as_flattened()).unwrap();
    buffer
}

#[test]
fn a_lease_is_a_tensor_that_no_clone_or_view_outlives() -> Result<()> {
    let (bridge, mut kept) = (bridge(), Vec::new());
    let lease = counting(&bridge).read(bridge.stream()).unwrap();
    let sum = bridge.with_tensor(&lease, DType::F32, (2, 3), |it| {
        #[cfg(feature = "cuda")]
        if let candle_core::Storage::Cuda(storage) = &*it.storage_and_layout().0 {
            use candle_core::cuda::cudarc::driver::DevicePtr;
            let address =
                storage.as_cuda_slice::<f32>()?.device_ptr(&storage.device.cuda_stream()).0;
            assert_eq!(address, lease.ptr().addr());
        }
        kept.extend([it.clone(), it.t()?]);
        it.sum(0)
    })?;
    let panics = |it: &Tensor| -> Result<()> {
        kept.push(it.clone());
        panic!("the caller's own")
    };
    assert!(
        catch_unwind(AssertUnwindSafe(|| bridge.with_tensor(&lease, DType::F32, (2, 3), panics)))
            .is_err()
    );
    for it in &kept {
        let ones = Tensor::ones((it.dim(1)?, 1), DType::F32, bridge.candle())?;
        let uses = [
            it.sum_all(),
            it.matmul(&ones),
            it + it,
            it.to_dtype(DType::F16),
            it.force_contiguous(),
        ];
        assert!(uses.iter().all(Result::is_err) && it.to_vec2::<f32>().is_err());
        assert!(it.copy().and_then(|it| it.exp()).is_err());
    }
    drop(kept);
    assert_eq!(values(&sum)?, [3., 5., 7.]);
    if bridge.candle().is_cpu() {
        assert_says(
            bridge.with_tensor(&lease, DType::F32, 6, |it| it.inplace_op1(&Shrink)),
            "replaced",
        );
    }
    assert_eq!(bridge.with_tensor(&lease, DType::F32, 6, values)?, [0., 1., 2., 3., 4., 5.]);
    assert_says(bridge.with_tensor(&lease, DType::F32, 7, values), "24 bytes");
    assert_says(bridge.with_tensor(&lease, DType::F32, (1 << 62, 4), values), "24 bytes");
    Ok(())
}

#[test]
fn a_write_lasts_under_a_write_lease_and_is_an_error_under_a_read_lease() -> Result<()> {
    let bridge = bridge();
    let (buffer, nines) = (counting(&bridge), Tensor::new(&[9f32, 9.], bridge.candle())?);
    let mut lease = buffer.write(bridge.stream()).unwrap();
    bridge.with_tensor_mut(&mut lease, DType::F32, 6, |it| it.slice_set(&nines, 0, 1))?;
    drop(lease);
    buffer.move_to(Tier::Host).wait().unwrap();
    let lease = buffer.read(bridge.stream()).unwrap();
    assert_eq!(bridge.with_tensor(&lease, DType::F32, 6, values)?, [0., 9., 9., 3., 4., 5.]);
    assert_says(
        bridge.with_tensor(&lease, DType::F32, 6, |it| it.slice_set(&nines, 0, 4)),
        "written to",
    );
    Ok(())
}

fn stack() -> Result<TempDir> {
    saved(
        (0..12).flat_map(|n| {
            [(format!("{n}.weight"), vec![128, 128]), (format!("{n}.bias"), vec![128])]
        }),
    )
}

#[test]
fn linear_layers_give_candles_results_and_gradients_under_any_budget() -> Result<()> {
    let (bridge, folder) = (bridge(), stack()?);
    let (theirs, x) =
        (resident(&bridge, folder.path())?, Var::from_tensor(&input(&bridge, &[2, 3, 128])?)?);
    let expected = (0..12).try_fold(x.as_tensor().clone(), |x, n| {
        candle_nn::linear(128, 128, theirs.pp(n))?.forward(&x)
    })?;
    let gradient = |y: &Tensor| y.sum_all()?.backward().map(|it| it.get(&x).unwrap().clone());
    for budget in [40, 200, 330, 4096].map(|it| it * KIB) {
        let weights = under(&bridge, folder.path(), budget)?;
        let layers = (0..12).map(|n| weights.pp(n).linear()).collect::<Result<Vec<_>>>()?;
        let run = |x: Tensor| layers.iter().try_fold(x, |x, it| it.forward(&x));
        (0..3).for_each(|_| assert_same(&run(x.detach()).unwrap(), &expected));
        assert_same(&gradient(&run(x.as_tensor().clone())?)?, &gradient(&expected)?);
        let usage = weights.load()?;
        assert!(
            usage.staying + usage.store <= budget
                && weights.store().stats().peak(Tier::Device) <= usage.store
        );
        assert_eq!(usage.streamed == 0, budget == 4096 * KIB);
        assert_says(weights.pp(0).linear(), "before you run any");
    }
    Ok(())
}

#[test]
fn mistakes_and_a_changed_file_are_errors_that_name_the_cause() -> Result<()> {
    let (bridge, folder) = (bridge(), stack()?);
    let tight = under(&bridge, folder.path(), 10 * KIB)?;
    assert_says(tight.pp("head").linear(), "head.weight");
    tight.weight("0.weight")?;
    assert_says(tight.load(), "raise it to 32768");

    let weights = under(&bridge, folder.path(), 32 * KIB)?;
    let [first, _] = [weights.weight("0.weight")?, weights.weight("1.weight")?];
    let copy = first.tensor()?;
    copy.slice_set(&copy.zeros_like()?, 0, 0)?;
    assert_same(&first.tensor()?, &resident(&bridge, folder.path())?.get_unchecked("0.weight")?);

    let packed = folder.path().join("packed.safetensors");
    random(&[4, 4], 0).to_dtype(DType::F8E4M3)?.save_safetensors("weight", &packed)?;
    assert_says(under(&bridge, &packed, 32 * KIB)?.linear(), "quantized");

    let weights =
        Weights::builder(&bridge).device_budget(32 * KIB).host_budget(0).open(folder.path())?;
    let layers = [weights.weight("0.weight")?, weights.weight("1.weight")?];
    weights.load()?;
    fs::File::options().write(true).open(folder.path().join("model.safetensors"))?.set_len(4096)?;
    let error = layers[1].tensor().unwrap_err();
    assert!(matches!(store_error(&error), Some(Error::FileChanged { .. })), "{error}");
    Ok(())
}

#[test]
fn a_table_beyond_the_budget_is_read_by_rows_and_an_index_beyond_it_is_an_error() -> Result<()> {
    let (bridge, folder) = (bridge(), saved([("weight".into(), vec![2000, 64])])?);
    let theirs = candle_nn::embedding(2000, 64, resident(&bridge, folder.path())?)?;
    let ours = under(&bridge, folder.path(), 64 * KIB)?.embedding()?;
    let ids = Tensor::new(&[[7u32, 1999, 7], [0, 200, 3]], bridge.candle())?;
    for ids in
        [ids.clone(), ids.t()?, ids.get(1)?.to_dtype(DType::U8)?, ids.to_dtype(DType::I64)?.get(1)?]
    {
        assert_same(&ours.forward(&ids)?, &theirs.forward(&ids)?);
    }
    let error = ours.forward(&Tensor::new(&[2000u32], bridge.candle())?).unwrap_err();
    assert!(matches!(store_error(&error), Some(Error::NoSuchRow { .. })), "{error}");
    assert_same(&ours.forward(&ids)?, &theirs.forward(&ids)?);
    assert_says(ours.forward(&ids.to_dtype(DType::F32)?), "integers");
    Ok(())
}

#[test]
fn paged_experts_give_the_resident_ones_results_and_move_only_their_misses() -> Result<()> {
    let parts = [("up", [32, 64]), ("down", [64, 32])];
    let apart =
        (0..12).flat_map(|n| parts.map(|(name, shape)| (format!("{n}.{name}"), shape.to_vec())));
    let stacked = parts.map(|(name, [rows, columns])| (name.to_owned(), vec![12, rows, columns]));
    let (bridge, folder) = (bridge(), saved(apart.chain(stacked))?);
    let (theirs, x) = (resident(&bridge, folder.path())?, input(&bridge, &[12, 64])?);
    let mlp = |x: &Tensor, it: &[Tensor]| ops::silu(&x.matmul(&it[0].t()?)?)?.matmul(&it[1].t()?);
    let chosen = Tensor::from_iter((0..12u32).flat_map(|it| [it, (it + 5) % 12]), bridge.candle())?
        .reshape((12, 2))?;
    let scales = input(&bridge, &[12, 2])?;
    for (is_stacked, budget) in [(false, 8), (false, 40), (true, 40), (true, 400)] {
        let weights = under(&bridge, folder.path(), budget * KIB)?;
        let experts = match is_stacked {
            true => weights.stacked_experts(&["up", "down"])?,
            false => weights.experts(12, &["up", "down"])?,
        };
        let mut expected = x.zeros_like()?;
        for n in 0..12u32 {
            let part = |name| match is_stacked {
                true => theirs.get_unchecked(name)?.get(n as usize),
                false => theirs.pp(n).get_unchecked(name),
            };
            let mut routes = [[n, 2 * n], [(n + 7) % 12, 2 * ((n + 7) % 12) + 1]];
            routes.sort_unstable();
            let column = |at: usize| Tensor::new(&routes.map(|it| it[at]), bridge.candle());
            let result = mlp(&x.index_select(&column(0)?, 0)?, &[part("up")?, part("down")?])?;
            let scales =
                scales.flatten_all()?.index_select(&column(1)?, 0)?.unsqueeze(D::Minus1)?;
            expected = expected.index_add(&column(0)?, &result.broadcast_mul(&scales)?, 0)?;
        }
        assert_same(&experts.forward(&x, &chosen, &scales, mlp)?, &expected);
        assert_eq!(experts.stats()?.misses, 12);
        experts.fetch(&[11])?;
        assert_eq!(experts.stats()?.hits, u64::from(budget > 8));
        assert_says(experts.forward(&x, &(&chosen + &chosen)?, &scales, mlp), "of 12");
    }
    Ok(())
}

fn small_llama(is_tied: bool) -> Result<TempDir> {
    let matrices = [
        ("self_attn.q", 64, 64),
        ("self_attn.k", 32, 64),
        ("self_attn.v", 32, 64),
        ("self_attn.o", 64, 64),
    ];
    let matrices =
        [&matrices[..], &[("mlp.gate", 160, 64), ("mlp.up", 160, 64), ("mlp.down", 64, 160)]]
            .concat();
    let mut shapes =
        vec![("model.embed_tokens".into(), vec![200, 64]), ("model.norm".into(), vec![64])];
    shapes.extend((!is_tied).then(|| ("lm_head".to_owned(), vec![200, 64])));
    for n in 0..4 {
        shapes.extend(
            matrices.iter().map(|it| (format!("model.layers.{n}.{}_proj", it.0), vec![it.1, it.2])),
        );
        shapes.extend(
            ["input", "post_attention"]
                .map(|it| (format!("model.layers.{n}.{it}_layernorm"), vec![64])),
        );
    }
    let folder = saved(shapes.into_iter().map(|(name, shape)| (name + ".weight", shape)))?;
    let config = json!({
        "model_type": "llama", "hidden_size": 64, "intermediate_size": 160, "vocab_size": 200,
        "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 256, "tie_word_embeddings": is_tied,
        "rope_parameters": {
            "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0,
            "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
        },
    });
    fs::write(folder.path().join("config.json"), format!("\u{feff}{config:#}\r\n"))?;
    Ok(folder)
}

/// Holds the streamed Llama, and a stock one on our builder, against a stock one on candle's.
fn assert_llamas_agree(folder: &Path, budget: u64) -> Result<()> {
    let (bridge, config) = (bridge(), config::read(folder).unwrap());
    let (weights, dtype, device) =
        (under(&bridge, folder, budget)?, dtype(&bridge), bridge.candle());
    let mut streamed = model::Llama::new(&weights, &config, dtype, device)?;
    let whole = |builder| -> Result<_> {
        Ok((
            stock::Llama::load(builder, &config)?,
            stock::Cache::new(true, dtype, &config, device)?,
        ))
    };
    let (mut theirs, mut loaded) =
        (whole(resident(&bridge, folder)?)?, whole(bridge.var_builder(folder, dtype)?)?);
    for (tokens, position) in [(&[1u32, 50, 199, 7, 7][..], 0), (&[33], 5), (&[120], 6)] {
        let tokens = Tensor::new(tokens, device)?.unsqueeze(0)?;
        let expected = theirs.0.forward(&tokens, position, &mut theirs.1)?;
        assert_same(&streamed.forward(&tokens, position)?, &expected);
        assert_same(&loaded.0.forward(&tokens, position, &mut loaded.1)?, &expected);
    }
    assert!(weights.load()?.streamed > 0);
    Ok(())
}

#[test]
fn the_examples_llama_has_the_logits_of_candles() -> Result<()> {
    for (is_tied, budget) in [(false, 60), (true, 60), (true, 250)] {
        let folder = small_llama(is_tied)?;
        assert_eq!(config::read(folder.path()).unwrap().rope_theta, 500.0);
        assert_llamas_agree(folder.path(), budget * KIB)?;
    }
    Ok(())
}

#[test]
#[ignore = "slow: it runs the real SmolLM2, from the folder that MEMLANE_TEST_SMOLLM2 names"]
fn the_real_smollm2_has_the_logits_of_candles_in_half_its_size() -> Result<()> {
    let Some(folder) = env::var_os("MEMLANE_TEST_SMOLLM2") else {
        memlane_candle::tiered_storage::device_backend::testing::skip(
            "MEMLANE_TEST_SMOLLM2 names no folder",
        );
        return Ok(());
    };
    assert_llamas_agree(folder.as_ref(), 128 << 20)
}

#[test]
fn the_builder_loads_any_type_as_candles_does_and_checks_shapes() -> Result<()> {
    let (bridge, folder) =
        (bridge(), saved([("a".into(), vec![3, 5]), ("none".into(), vec![3, 0])])?);
    let ours = bridge.var_builder(folder.path(), DType::BF16)?;
    let theirs = resident(&bridge, folder.path())?;
    for dtype in [DType::BF16, DType::F32] {
        assert_same(
            &ours.to_dtype(dtype).get((3, 5), "a")?,
            &theirs.to_dtype(dtype).get((3, 5), "a")?,
        );
    }
    assert_eq!(ours.get_unchecked("none")?.dims(), [3, 0]);
    assert_says(ours.get((5, 3), "a"), "shape mismatch");
    assert_says(ours.get(1, "b"), "cannot find tensor b");
    Ok(())
}
