//! Reads a Llama's `config.json`, and refuses one that the model would run wrongly.

use std::{error::Error, fs, path::Path};

use candle_transformers::models::llama::{Config, LlamaConfig};
use serde_json::Value;

pub(crate) fn read(folder: &Path) -> Result<Config, Box<dyn Error + Send + Sync>> {
    let path = folder.join("config.json");
    let parsed = || -> Result<_, Box<dyn Error>> {
        let mut json: Value =
            serde_json::from_str(fs::read_to_string(&path)?.trim_start_matches('\u{feff}'))?;
        if json["model_type"] != "llama" {
            return Err(format!(
                "its model_type is {}, and only \"llama\" runs here",
                json["model_type"]
            )
            .into());
        }
        if !json["quantization_config"].is_null()
            || json["hidden_act"].as_str().is_some_and(|it| it != "silu")
        {
            return Err(
                "a quantized model, or one whose hidden_act isn't silu, doesn't run here".into()
            );
        }
        // Version 5 of transformers writes both settings of the rotation in one object.
        if let Some(rope) = json.get("rope_parameters").filter(|it| it.is_object()).cloned() {
            json["rope_theta"] = rope["rope_theta"].clone();
            json["rope_scaling"] = if rope["rope_type"] == "default" { Value::Null } else { rope };
        }
        let head_size = json["head_dim"].as_u64();
        let config = serde_json::from_value::<LlamaConfig>(json)?.into_config(false);
        let usual = config.hidden_size.checked_div(config.num_attention_heads).filter(|&it| it > 0);
        if usual.is_none_or(|usual| head_size.is_some_and(|it| it != usual as u64)) {
            return Err("its heads must divide hidden_size evenly among them".into());
        }
        Ok(config)
    };
    Ok(parsed().map_err(|error| format!("{}: {error}", path.display()))?)
}
