//! Runs [candle](candle_core) models on memlane's store, with no `unsafe` in your code.
//!
//! | To | Use |
//! |---|---|
//! | Run a model that doesn't fit | [`Weights`], which gives a streamed [`Linear`] and [`Embedding`], and paged [`Experts`] |
//! | Load a stock model that fits, quickly | [`Bridge::var_builder`] |
//! | Compute on a lease from a store of your own | [`Bridge::with_tensor`] and [`Bridge::with_tensor_mut`] |
//!
//! ```
//! use candle_core::{DType, Module, Tensor};
//! use memlane_candle::{Bridge, Weights};
//!
//! let (bridge, folder) = (Bridge::auto()?, tempfile::tempdir()?);
//! let file = folder.path().join("model.safetensors");
//! let layer = |n| (format!("{n}.weight"), Tensor::eye(512, DType::F32, bridge.candle()).unwrap());
//! candle_core::safetensors::save(&(0..16).map(layer).collect(), &file)?;
//!
//! // Sixteen layers of 1 MiB run in 6 MiB.
//! let weights = Weights::builder(&bridge).device_budget(6 << 20).open(&file)?;
//! let layers: Vec<_> = (0..16).map(|n| weights.pp(n).linear()).collect::<Result<_, _>>()?;
//! let ones = Tensor::ones((1, 512), DType::F32, bridge.candle())?;
//! let result = layers.iter().try_fold(ones, |x, layer| layer.forward(&x))?;
//! assert_eq!(result.sum_all()?.to_scalar::<f32>()?, 512.0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Every call returns candle's error type. [`store_error`] finds the store's typed error inside one.

mod bridge;
mod division;
mod error;
mod experts;
mod layers;
mod lending;
mod loading;
mod storage;
mod weights;

pub use bridge::Bridge;
pub use error::store_error;
pub use experts::Experts;
pub use layers::{Embedding, Linear, Weight};
pub use tiered_storage;
pub use weights::{Usage, Weights, WeightsBuilder};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/candle.md")]
struct Manual;
