// A row cache: three kernels that run one after another, with the same argument. After a change,
// run `cargo xtask ptx`.
//
// `rows/lru.rs` is the same policy on the CPU, and `rows/arguments.rs` has the structs' twins. A
// *block* is the code's 32 KiB here, and a block of threads is a *team*.

#include "codec/team.cuh"

#include "codec/format.cuh"

#include "codec/decode.cuh"

#include "rows/books.cuh"

#include "rows/fetch.cuh"
#include "rows/look_up.cuh"
#include "rows/spread.cuh"
