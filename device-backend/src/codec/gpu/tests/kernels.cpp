// The kernels' own source as plain C++: as for CUDA if `WAVE` is 32, and else as for HIP.
//
// It is compiled for the thread sanitizer, whose calls before each access `teams.cpp` answers.

#include "emulator.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define UNCHECKED static __attribute__((no_sanitize("thread"), noinline))

struct Index { unsigned x; };
#define threadIdx Index{thread_number()}
#define blockIdx Index{team_number()}
#define gridDim Index{team_count()}

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
static uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

#define __syncthreads() barrier(__LINE__)
#define __threadfence()
#define __popc __builtin_popcount

#define ATOMIC(name, result)                               \
    UNCHECKED unsigned name(unsigned* word, unsigned it) { \
        const unsigned old = *atomically(word);            \
        *word = result;                                    \
        return old;                                        \
    }
ATOMIC(atomicAdd, old + it)
ATOMIC(atomicOr, old | it)
ATOMIC(atomicMin, old < it ? old : it)

// Each place has `stride` bits. The vendors give those from 8 on meanings that we must not meet.
UNCHECKED unsigned permute(unsigned low, unsigned high, unsigned places, unsigned stride) {
    unsigned picked = 0;
    for (unsigned i = 0; i < 4; i++) {
        const unsigned place = places >> stride * i & ((1 << stride) - 1);
        if (place > 7) __builtin_trap();
        picked |= ((Word(high) << 32 | low) >> 8 * place & 0xff) << 8 * i;
    }
    return picked;
}

#if WAVE == 32
#define __CUDACC__
#define __byte_perm(low, high, places) permute(low, high, places, 4)
#define __shfl_up_sync(mask, value, distance, width) shuffle_up(value, distance, width, __LINE__)
#else
#define __builtin_amdgcn_perm(high, low, places) permute(low, high, places, 8)
#define __shfl_up(value, distance, width) shuffle_up(value, distance, width, __LINE__)
#endif

#include "../../../kernels/gpu/codec.cu"

// The sizes that `arguments.rs` counts on.
static_assert(sizeof(Piece) == 32 && sizeof(Turns) <= 256 && THREADS == 256);

static void grant_ranges(const Survey& it) {
    grant(it.plain, it.blocks * BLOCK, READ);
    grant(it.headers, it.blocks * HEADER, WRITE);
}

static void grant_ranges(const Encoding& it) {
    // Of a plain block, only what is asked for need exist.
    const Piece& last = it.pieces[it.piece_count - 1];
    const Word tail = format_of(last.header).len < BLOCK ? BLOCK : int(it.len) - last.start;
    grant(it.plain, Word(it.piece_count - 1) * BLOCK + tail, READ);
    grant(it.pieces, it.piece_count * sizeof(Piece), READ);
    grant(it.out, it.len, WRITE);
    grant(it.changed, 4, WRITE);
}

static void grant_ranges(const Expansion& it) {
    grant(it.plain, Word(it.blocks) * BLOCK, WRITE);
    grant(it.stored, (it.bases[it.blocks / STARTS_TO_A_BASE] + it.starts[it.blocks]) * 16, READ);
    grant(it.turns, sizeof(Turns), POLL);
    grant(it.damaged, 4, WRITE);
}

template <typename Argument, void KERNEL(Argument)>
static void launch(const void* argument, unsigned teams, Word seed) {
    grant(argument, sizeof(Argument), READ);
    grant_ranges(at<Argument>(argument, 0));
    run([](const void* it) { KERNEL(at<Argument>(it, 0)); }, argument, teams, WAVE, seed);
}

extern "C" void emulate(Word kernel, const void* argument, unsigned teams, Word seed) {
    if (kernel == 0) launch<Survey, codec_survey>(argument, teams, seed);
    if (kernel == 1) launch<Encoding, codec_encode>(argument, teams, seed);
    if (kernel == 2) launch<Expansion, codec_expand>(argument, teams, seed);
}
