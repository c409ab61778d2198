//! Generates text from a Llama-family folder, under a budget that is smaller than the model.
//!
//! `cargo run --release --example llama -- FOLDER --compare`, with `--features cuda` for a GPU.

mod config;
mod model;

use std::{path::PathBuf, process::ExitCode, time::Instant};

use candle_core::{DType, Device, Tensor};
use candle_transformers::models::llama::{self as stock, LlamaEosToks};
use clap::Parser;
use memlane_candle::{
    Bridge, Weights,
    tiered_storage::{ByteSize, Store},
};
use tokenizers::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Generates text from a Llama-family folder, under a budget that is smaller than the model.
#[derive(Parser)]
struct Options {
    /// A folder with config.json, tokenizer.json and the weights
    folder: PathBuf,
    #[arg(long, default_value = "The capital of France is")]
    prompt: String,
    /// The most tokens to generate
    #[arg(long, default_value_t = 24)]
    tokens: usize,
    /// Device memory for weights, such as 2GiB [default: half of the checkpoint's size]
    #[arg(long)]
    device_budget: Option<ByteSize>,
    /// Also run candle's own resident model, and fail unless every logit is the same
    #[arg(long)]
    compare: bool,
}

struct Run {
    tokens: Vec<u32>,
    logits: Vec<Vec<f32>>,
}

/// Always takes the likeliest token.
fn generate(
    (label, prompt, most, ends): (&str, &[u32], usize, &[u32]),
    device: &Device,
    mut forward: impl FnMut(&Tensor, usize) -> candle_core::Result<Tensor>,
) -> Result<Run> {
    let (mut tokens, mut logits, mut times) = (prompt.to_vec(), Vec::new(), Vec::new());
    let mut position = 0;
    while logits.len() < most && (position == 0 || !ends.contains(&tokens[position])) {
        let (began, input) =
            (Instant::now(), Tensor::new(&tokens[position..], device)?.unsqueeze(0)?);
        let next = forward(&input, position)?.squeeze(0)?.to_vec1::<f32>()?;
        times.push(began.elapsed().as_secs_f64());
        position = tokens.len();
        tokens.extend((0u32..).zip(&next).max_by(|a, b| a.1.total_cmp(b.1)).map(|it| it.0));
        logits.push(next);
    }
    times.sort_by(f64::total_cmp);
    if let Some(median) = times.get(times.len() / 2) {
        println!("{label}: {:.2} tokens a second", 1.0 / median);
    }
    Ok(Run { tokens, logits })
}

fn run(Options { folder, prompt, tokens, device_budget, compare }: Options) -> Result<()> {
    let (bridge, config, path) =
        (Bridge::auto()?, config::read(&folder)?, folder.join("tokenizer.json"));
    let tokenizer =
        Tokenizer::from_file(&path).map_err(|error| format!("{}: {error}", path.display()))?;
    let prompt = tokenizer.encode(prompt, true)?.get_ids().to_vec();
    if prompt.is_empty() || prompt.len().saturating_add(tokens) > config.max_position_embeddings {
        let most = config.max_position_embeddings;
        return Err(
            format!("the prompt must have a token, and at most {most} with the new ones").into()
        );
    }
    let ends = match config.eos_token_id.clone() {
        Some(LlamaEosToks::Single(token)) => vec![token],
        Some(LlamaEosToks::Multiple(tokens)) => tokens,
        None => Vec::new(),
    };
    // candle can't multiply bf16 matrices on the CPU.
    let (device, dtype) =
        (bridge.candle(), if bridge.candle().is_cpu() { DType::F32 } else { DType::BF16 });
    let size = Store::builder(bridge.device()).build()?.open_checkpoint(&folder)?.total_bytes();
    let budget = device_budget.map_or(size / 2, |it| it.0);

    let weights = Weights::builder(&bridge).device_budget(budget).dtype(dtype).open(&folder)?;
    let mut llama = model::Llama::new(&weights, &config, dtype, device)?;
    let streamed = ByteSize(weights.load()?.streamed);
    println!(
        "{} of weights under a budget of {}; {streamed} stream",
        ByteSize(size),
        ByteSize(budget)
    );
    let ours = generate(("streamed", &prompt, tokens, &ends), device, |it, position| {
        llama.forward(it, position)
    })?;
    println!("{}", tokenizer.decode(&ours.tokens, true)?);
    drop((llama, weights));

    if compare {
        let began = Instant::now();
        let llama = stock::Llama::load(bridge.var_builder(&folder, dtype)?, &config)?;
        println!("the resident model loads in {:.2?}", began.elapsed());
        let mut cache = stock::Cache::new(true, dtype, &config, device)?;
        let forward = |it: &Tensor, position| llama.forward(it, position, &mut cache);
        if generate(("resident", &prompt, tokens, &ends), device, forward)?.logits != ours.logits {
            return Err("the logits differ from the resident model's".into());
        }
        println!("every logit is the resident model's");
    }
    Ok(())
}

fn main() -> ExitCode {
    let failed = run(Options::parse()).inspect_err(|error| eprintln!("error: {error}")).is_err();
    ExitCode::from(u8::from(failed))
}
