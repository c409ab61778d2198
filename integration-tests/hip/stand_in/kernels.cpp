// Builds the kernels that copy, reduce and fingerprint as AMD's compiler sees them, for the CPU.
//
// A block's threads run one after another, from the last to the first, and a barrier does nothing.
// That suits these kernels, in which a thread reads only what higher ones have finished.

#include "kernels.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static thread_local
#define __syncthreads()

#define __fadd_rn(a, b) ((a) + (b))
#define __dadd_rn(a, b) ((a) + (b))
#define __fmul_rn(a, b) ((a) * (b))
#define __dmul_rn(a, b) ((a) * (b))
#define __fdiv_rn(a, b) ((a) / (b))
#define __ddiv_rn(a, b) ((a) / (b))
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define __longlong_as_double(bits) __builtin_bit_cast(double, bits)
#define __double_as_longlong(value) __builtin_bit_cast(long long, value)

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) ulonglong2 {
    unsigned long long x, y;
};
static thread_local struct {
    unsigned x, y;
} threadIdx, blockIdx, gridDim;

static unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }

namespace spans {
#include "copy_spans.cu"
}
namespace sums {
#include "fingerprint.cu"
}
namespace folds {
#include "reduce.cu"
}

struct Threads : Prepared {
    Launch launch;
    void (*thread)(const Threads &);
    union {
        spans::Table spans;
        folds::Table folds;
        struct {
            const unsigned char *src;
            sums::Word len, *out;
        } sums;
    };
};

namespace {

void run_threads(const Prepared *prepared) {
    const auto &it = *static_cast<const Threads *>(prepared);
    gridDim = {it.launch.blocks[0], it.launch.blocks[1]};
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++) {
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
            for (threadIdx.x = it.launch.threads; threadIdx.x-- > 0;) it.thread(it);
        }
    }
}

Threads *begin(const Launch *launch, void (*thread)(const Threads &)) {
    auto *prepared = static_cast<Threads *>(malloc(sizeof(Threads)));
    if (!prepared) abort();
    prepared->run = run_threads, prepared->launch = *launch, prepared->thread = thread;
    return prepared;
}

// Inlined, so that no thread copies the table.
__attribute__((flatten)) void copy_thread(const Threads &it) { spans::copy_spans(it.spans); }

Prepared *prepare_copy(const Launch *launch, void **arguments) {
    Threads *prepared = begin(launch, copy_thread);
    auto &table = prepared->spans = *static_cast<spans::Table *>(arguments[0]);
    for (unsigned i = 0; i < launch->blocks[0]; i++) {
        resolve(launch, table.dst[i], table.len[i]);
        resolve(launch, table.src[i], table.len[i]);
    }
    return prepared;
}

Prepared *prepare_sum(const Launch *launch, void **arguments) {
    Threads *prepared = begin(launch, [](const Threads &it) {
        sums::fingerprint(it.sums.src, it.sums.len, it.sums.out);
    });
    auto &[src, len, out] = prepared->sums;
    memcpy(&src, arguments[0], 8), memcpy(&len, arguments[1], 8), memcpy(&out, arguments[2], 8);
    resolve(launch, src, len);
    resolve(launch, out, launch->blocks[0] * sizeof *out);
    return prepared;
}

template <void (*REDUCE)(folds::Table)>
void fold_thread(const Threads &it) {
    REDUCE(it.folds);
}

template <void (*REDUCE)(folds::Table), size_t SIZE>
Prepared *prepare_fold(const Launch *launch, void **arguments) {
    Threads *prepared = begin(launch, fold_thread<REDUCE>);
    auto &table = prepared->folds = *static_cast<folds::Table *>(arguments[0]);
    for (unsigned i = 0; i < table.sources; i++) resolve(launch, table.src[i], table.count * SIZE);
    resolve(launch, table.dst, table.count * SIZE);
    return prepared;
}

#define FOLD(kind, bits) \
    {"reduce.cu", "reduce_" #kind #bits, prepare_fold<folds::reduce_##kind##bits, bits / 8>}

const struct {
    const char *file, *name;
    Prepare kernel;
} KERNELS[] = {
    {"copy_spans.cu", "copy_spans", prepare_copy},
    {"fingerprint.cu", "fingerprint", prepare_sum},
    FOLD(u, 8), FOLD(u, 16), FOLD(u, 32), FOLD(u, 64),
    FOLD(i, 8), FOLD(i, 16), FOLD(i, 32), FOLD(i, 64),
    FOLD(f, 16), FOLD(bf, 16), FOLD(f, 32), FOLD(f, 64),
};

} // namespace

Prepare find_kernel(const char *file, const char *name) {
    if (!strcmp(file, "codec.cu")) return find_coding_kernel(name);
    for (const auto &it : KERNELS) {
        if (!strcmp(it.file, file) && (!name || !strcmp(it.name, name))) return it.kernel;
    }
    return nullptr;
}
