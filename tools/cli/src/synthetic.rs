//! A generated checkpoint, for machines with no model and no network.

use std::{
    f32::consts::TAU,
    fs::File,
    io::{self, Write},
};

use half::bf16;
use serde_json::json;

/// The bytes of a `bf16`.
const ELEMENT: u64 = 2;
/// Drawing each weight would be slower than the disk. So the data is made of runs of this many, each
/// from anywhere in a pool. The code sees one value at a time, and gains nothing from the repeats.
const RUN: usize = 2048;
const POOL: usize = 512 << 10;
/// The standard deviation with which a Llama starts, and near which its trained matrices stay.
const SPREAD: f32 = 0.02;

/// Writes a safetensors file of about `approx_bytes` to the empty `file`, and syncs it.
///
/// It has a Llama's names and proportions, so tiny norms lie between large matrices. The weights
/// have a normal distribution, so they shrink in the lossless code about as trained ones do. They
/// depend only on the size and `seed`, and start at an odd byte, as GPT-2's do.
pub fn write_checkpoint(mut file: &File, approx_bytes: u64, seed: u64) -> io::Result<()> {
    let mut header = String::from(r#"{"__metadata__":{"format":"pt"}"#);
    let mut data_len = 0;
    for (name, shape) in llama(approx_bytes / ELEMENT) {
        let end = data_len + shape.iter().product::<u64>() * ELEMENT;
        let entry = json!({ "dtype": "BF16", "shape": shape, "data_offsets": [data_len, end] });
        header += &format!(r#","{name}":{entry}"#);
        data_len = end;
    }
    header += if header.len().is_multiple_of(2) { "}" } else { "} " };
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(header.as_bytes())?;

    let mut random = fastrand::Rng::with_seed(seed);
    let pool = normal_weights(&mut random);
    let mut chunk = vec![0; 4 << 20];
    let mut left = usize::try_from(data_len).map_err(io::Error::other)?;
    while left > 0 {
        chunk.truncate(left);
        for run in chunk.chunks_mut(RUN * size_of::<bf16>()) {
            let weights = pool[random.usize(..=POOL - RUN)..].as_flattened();
            run.copy_from_slice(&weights[..run.len()]);
        }
        file.write_all(&chunk)?;
        left -= chunk.len();
    }
    // A direct read of dirty pages would first write them back, and be timed for it.
    file.sync_all()
}

/// By the Box-Muller transform.
fn normal_weights(random: &mut fastrand::Rng) -> Vec<[u8; 2]> {
    let pair = |_| {
        let radius = SPREAD * (-2.0 * (1.0 - random.f32()).ln()).sqrt();
        let (sine, cosine) = (TAU * random.f32()).sin_cos();
        [sine, cosine].map(|it| bf16::from_f32(radius * it).to_le_bytes())
    };
    (0..POOL / 2).flat_map(pair).collect()
}

/// The names and shapes of a model with about `elements` weights.
fn llama(elements: u64) -> Vec<(String, Vec<u64>)> {
    const LAYERS: u64 = 16;
    // A layer has 13 squares of the hidden size, and each embedding has about 16.
    let hidden = ((elements / (13 * LAYERS + 2 * 16)).isqrt() / 4 * 4).max(4);
    let (key_value, inner) = (hidden / 4, hidden * 7 / 2);
    let layer = [
        ("input_layernorm", vec![hidden]),
        ("self_attn.q_proj", vec![hidden, hidden]),
        ("self_attn.k_proj", vec![key_value, hidden]),
        ("self_attn.v_proj", vec![key_value, hidden]),
        ("self_attn.o_proj", vec![hidden, hidden]),
        ("post_attention_layernorm", vec![hidden]),
        ("mlp.gate_proj", vec![inner, hidden]),
        ("mlp.up_proj", vec![inner, hidden]),
        ("mlp.down_proj", vec![hidden, inner]),
    ];
    let in_layers =
        LAYERS * layer.iter().map(|(_, shape)| shape.iter().product::<u64>()).sum::<u64>();
    // The vocabulary takes up the rounding.
    let vocabulary = (elements.saturating_sub(in_layers + hidden) / (2 * hidden)).max(1);

    let mut tensors = vec![("model.embed_tokens.weight".into(), vec![vocabulary, hidden])];
    for number in 0..LAYERS {
        for (part, shape) in &layer {
            tensors.push((format!("model.layers.{number}.{part}.weight"), shape.clone()));
        }
    }
    tensors.push(("model.norm.weight".into(), vec![hidden]));
    tensors.push(("lm_head.weight".into(), vec![vocabulary, hidden]));
    tensors
}

#[cfg(test)]
mod tests {
    use std::fs;

    use device_backend::codec::Recipe;
    use safetensors::SafeTensors;

    use super::*;

    fn generate(approx_bytes: u64, seed: u64) -> Vec<u8> {
        let file = tempfile::NamedTempFile::new().unwrap();
        write_checkpoint(file.as_file(), approx_bytes, seed).unwrap();
        fs::read(file.path()).unwrap()
    }

    #[test]
    fn checkpoint_is_valid_unaligned_and_near_the_size_asked() {
        for asked in [0, 1 << 20, 9_000_001] {
            let (header_len, header) = SafeTensors::read_metadata(&generate(asked, 1)).unwrap();
            assert_eq!(header_len % 2, 1);
            assert!((header.data_len() as u64).abs_diff(asked) < 8 << 10, "{asked}");
        }
    }

    #[test]
    fn weights_are_normal_and_shrink_no_more_than_real_ones() {
        let file = generate(4 << 20, 1);
        let data = &file[8 + SafeTensors::read_metadata(&file).unwrap().0..];
        let weights = data.as_chunks().0.iter().take(100_000).map(|&it| bf16::from_le_bytes(it));
        let within = weights.filter(|it| it.to_f32().abs() < SPREAD).count();
        assert!((67_000..69_500).contains(&within), "{within} lie within one deviation");
        let share = Recipe::survey(data).layout().stored_len() as f64 / data.len() as f64;
        assert!((0.66..0.71).contains(&share), "they shrink to {share}");
    }

    #[test]
    fn seed_decides_the_bytes() {
        assert!(generate(1 << 20, 1) == generate(1 << 20, 1));
        assert!(generate(1 << 20, 1) != generate(1 << 20, 2));
    }
}
