//! A Llama on streamed layers. It does its arithmetic in the order of candle's stock model, so the logits are the same.

use std::f32::consts::TAU;

use candle_core::{DType, Device, IndexOp, Module, Result, Tensor};
use candle_nn::{RmsNorm, ops, rotary_emb};
use candle_transformers::{
    models::llama::{Config, Llama3RopeType},
    utils::{build_causal_mask, repeat_kv},
};
use memlane_candle::{Embedding, Linear, Weights};

pub(crate) struct Llama {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
    /// The cosines and sines of each position's rotation.
    rotations: [Tensor; 2],
}

struct Block {
    norms: [RmsNorm; 2],
    attention: [Linear; 4],
    mlp: [Linear; 3],
    head_size: usize,
    /// The keys and values of the earlier positions.
    past: Option<[Tensor; 2]>,
}

impl Llama {
    pub(crate) fn new(
        weights: &Weights,
        config: &Config,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let (model, head_size) =
            (weights.pp("model"), config.hidden_size / config.num_attention_heads);
        let norm = |weights: Weights| {
            weights.tensor("weight").map(|it| RmsNorm::new(it, config.rms_norm_eps))
        };
        let block = |number| {
            let layer = model.pp("layers").pp(number);
            let attention = |name| layer.pp("self_attn").pp(name).linear();
            let mlp = |name| layer.pp("mlp").pp(name).linear();
            Ok(Block {
                norms: [
                    norm(layer.pp("input_layernorm"))?,
                    norm(layer.pp("post_attention_layernorm"))?,
                ],
                attention: [
                    attention("q_proj")?,
                    attention("k_proj")?,
                    attention("v_proj")?,
                    attention("o_proj")?,
                ],
                mlp: [mlp("gate_proj")?, mlp("up_proj")?, mlp("down_proj")?],
                head_size,
                past: None,
            })
        };
        let table = model.pp("embed_tokens");
        Ok(Self {
            blocks: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            norm: norm(model.pp("norm"))?,
            embedding: table.embedding()?,
            head: if config.tie_word_embeddings { table } else { weights.pp("lm_head") }
                .linear()?,
            rotations: rotations(config, head_size, dtype, device)?,
        })
    }

    /// The logits of the token that follows `tokens`, of which the first is at `position`.
    pub(crate) fn forward(&mut self, tokens: &Tensor, position: usize) -> Result<Tensor> {
        let (count, [cos, sin]) = (tokens.dim(1)?, &self.rotations);
        let (cos, sin) = (cos.narrow(0, position, count)?, sin.narrow(0, position, count)?);
        let mask =
            (count > 1).then(|| build_causal_mask(count, position, tokens.device())).transpose()?;
        let mut x = self.embedding.forward(tokens)?;
        for block in &mut self.blocks {
            x = (block.attend(&x, [&cos, &sin], mask.as_ref())? + x)?;
            let (normed, [gate, up, down]) = (block.norms[1].forward(&x)?, &block.mlp);
            x = (down.forward(&(ops::silu(&gate.forward(&normed)?)? * up.forward(&normed)?)?)?
                + x)?;
        }
        let last = self.norm.forward(&x)?.i((.., count - 1))?.contiguous()?;
        self.head.forward(&last)?.to_dtype(DType::F32)
    }
}

impl Block {
    fn attend(
        &mut self,
        x: &Tensor,
        [cos, sin]: [&Tensor; 2],
        mask: Option<&Tensor>,
    ) -> Result<Tensor> {
        let ((batch, count, width), [q, k, v, out]) = (x.dims3()?, &self.attention);
        let normed = self.norms[0].forward(x)?;
        let heads = |layer: &Linear| {
            layer
                .forward(&normed)?
                .reshape((batch, count, (), self.head_size))?
                .transpose(1, 2)?
                .contiguous()
        };
        let rotated = |layer| rotary_emb::rope(&heads(layer)?, cos, sin);
        let (queries, mut keys, mut values) = (rotated(q)?, rotated(k)?, heads(v)?);
        if let Some([old_keys, old_values]) = &self.past {
            (keys, values) =
                (Tensor::cat(&[old_keys, &keys], 2)?, Tensor::cat(&[old_values, &values], 2)?);
        }
        self.past = Some([keys.clone(), values.clone()]);

        let for_each_query = |it: Tensor| {
            let group = queries.dim(1)? / it.dim(1)?;
            repeat_kv(it, group)?.to_dtype(DType::F32)
        };
        let scores = queries.to_dtype(DType::F32)?.matmul(&for_each_query(keys)?.t()?)?;
        let mut scores = (scores / (self.head_size as f64).sqrt())?;
        if let Some(mask) = mask {
            let never = Tensor::new(f32::NEG_INFINITY, x.device())?.broadcast_as(scores.shape())?;
            scores = mask.broadcast_as(scores.shape())?.where_cond(&never, &scores)?;
        }
        let mixed =
            ops::softmax_last_dim(&scores)?.matmul(&for_each_query(values)?.contiguous()?)?;
        out.forward(&mixed.to_dtype(x.dtype())?.transpose(1, 2)?.reshape((batch, count, width))?)
    }
}

fn rotations(
    config: &Config,
    head_size: usize,
    dtype: DType,
    device: &Device,
) -> Result<[Tensor; 2]> {
    let scaling =
        config.rope_scaling.as_ref().filter(|it| matches!(it.rope_type, Llama3RopeType::Llama3));
    let speed = |place: usize| {
        let speed = 1.0 / config.rope_theta.powf(place as f32 / head_size as f32);
        let Some(it) = scaling else { return speed };
        // Llama 3 slows the rotations that took longer than the context on which it was first trained.
        let turns = it.original_max_position_embeddings as f32 / (TAU / speed);
        let kept = ((turns - it.low_freq_factor) / (it.high_freq_factor - it.low_freq_factor))
            .clamp(0.0, 1.0);
        (1.0 - kept) * speed / it.factor + kept * speed
    };
    let speeds = Tensor::from_iter((0..head_size).step_by(2).map(speed), device)?.unsqueeze(0)?;
    let positions =
        Tensor::from_iter((0..config.max_position_embeddings).map(|it| it as f32), device)?;
    let angles = positions.unsqueeze(1)?.matmul(&speeds)?;
    Ok([angles.cos()?.to_dtype(dtype)?, angles.sin()?.to_dtype(dtype)?])
}
