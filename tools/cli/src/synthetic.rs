//! A generated checkpoint, for machines with no model and no network.

use std::{
    fs::File,
    io::{self, Write},
};

use serde_json::json;

/// The bytes of a `bf16`.
const ELEMENT: u64 = 2;

/// Writes a safetensors file of about `approx_bytes` to the empty `file`, and syncs it.
///
/// It has a Llama's names and proportions, so tiny norms lie between large matrices. The data is
/// random, depends only on the size and `seed`, and starts at an odd byte, as GPT-2's does.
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
    let mut chunk = vec![0; 4 << 20];
    let mut left = usize::try_from(data_len).map_err(io::Error::other)?;
    while left > 0 {
        chunk.truncate(left);
        random.fill(&mut chunk);
        file.write_all(&chunk)?;
        left -= chunk.len();
    }
    // A direct read of dirty pages would first write them back, and be timed for it.
    file.sync_all()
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
    fn seed_decides_the_bytes() {
        assert!(generate(1 << 20, 1) == generate(1 << 20, 1));
        assert!(generate(1 << 20, 1) != generate(1 << 20, 2));
    }
}
