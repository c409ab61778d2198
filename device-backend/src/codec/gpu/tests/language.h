// What a kernel's source takes from its compiler: as for CUDA if `WAVE` is 32, and else as for HIP.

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
