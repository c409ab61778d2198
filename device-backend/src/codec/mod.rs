//! A lossless code for floating-point data, on the CPU and in kernels.
//!
//! The exponents of real weights have under 3 bits of entropy, so bf16 shrinks about 1.47 times. Bytes
//! are coded in blocks of [`BLOCK`] bytes, each of which can be decoded alone. The bytes after the last
//! whole block aren't coded. [`Header`] describes a block's format. Uncoded bytes are called *plain*,
//! and coded ones *stored*.
//!
//! Encoding takes two passes. A *survey* chooses each block's header, which gives its exact length.
//! With that [`Recipe`], any part of the stored bytes can be written by itself, and the CPU and a
//! kernel write the same bytes.
//!
//! Decoding needs no second buffer: the stored bytes are put at the end of the plain bytes' memory,
//! and *expanded* in place.
//!
//! ```
//! use device_backend::codec::Recipe;
//!
//! let weights = (0..100_000u32).map(|it| ((it as f32).sin().to_bits() >> 16) as u16);
//! let plain: Vec<u8> = weights.flat_map(u16::to_le_bytes).collect();
//! let recipe = Recipe::survey(&plain);
//! let layout = recipe.layout();
//! assert!(layout.stored_len() < plain.len() * 3 / 4);
//!
//! let mut memory = vec![0; plain.len()];
//! recipe.encode(&plain, 0..layout.stored_len(), &mut memory[layout.saved()..])?;
//! layout.expand(&mut memory)?;
//! assert_eq!(memory, plain);
//! # Ok::<(), device_backend::Error>(())
//! ```

mod coder;
mod cpu;
mod expander;
pub(crate) mod gpu;
mod header;
mod layout;
mod on_host;

pub use coder::{Coder, Queued};
pub use cpu::{decode_block, encode_block, is_vectorised, survey_block};
pub use expander::Expander;
#[doc(hidden)]
pub use gpu::arguments::CodecCall;
pub use header::{BLOCK, Header};
pub use layout::{Layout, Recipe};
