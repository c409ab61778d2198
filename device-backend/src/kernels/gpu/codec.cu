// The lossless code: a survey, an encoder and a decoder. After a change, run `cargo xtask ptx`.
//
// `codec/header.rs` describes the format, and `codec/gpu/arguments.rs` has the twins of the
// kernels' arguments. A *block* is the code's 32 KiB here, and a block of threads is a *team*.
//
// The driver compiles this when a program first codes, so only what must be is unrolled.

#include "codec/team.cuh"

#include "codec/format.cuh"

#include "codec/decode.cuh"
#include "codec/encode.cuh"
#include "codec/expand.cuh"
#include "codec/survey.cuh"
