// Copies many small spans in one launch. After a change, run `cargo xtask ptx`.
//
// The table travels in the kernel's parameters, so a launch needs no memory that outlives the call.
// Block (x, y) copies tile y of span x. The constants and the table have twins in
// `backends/vendor/kernels/copy_spans.rs`.

constexpr unsigned SPANS = 200;
constexpr unsigned THREADS = 256;
constexpr unsigned TILE = 16384;

struct Table {
    char* dst[SPANS];
    const char* src[SPANS];
    unsigned len[SPANS];
};

// Both sides must be equally far from a multiple of the word.
template <typename Word>
__device__ void copy_tile(char* dst, const char* src, unsigned len) {
    const unsigned head = min(len, unsigned(-size_t(dst) % sizeof(Word)));
    const unsigned words = (len - head) / sizeof(Word);
    const unsigned tail = head + words * sizeof(Word);
    const Word* from = reinterpret_cast<const Word*>(src + head);
    Word* to = reinterpret_cast<Word*>(dst + head);

    // Every load of a round is issued before its first store: a read across the link takes long.
    constexpr unsigned AHEAD = 4;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < words; first += AHEAD * THREADS) {
        Word held[AHEAD];
#pragma unroll
        for (unsigned i = 0; i < AHEAD; i++) {
            if (first + i * THREADS < words) held[i] = from[first + i * THREADS];
        }
#pragma unroll
        for (unsigned i = 0; i < AHEAD; i++) {
            if (first + i * THREADS < words) to[first + i * THREADS] = held[i];
        }
    }
    if (threadIdx.x < head) dst[threadIdx.x] = src[threadIdx.x];
    if (tail + threadIdx.x < len) dst[tail + threadIdx.x] = src[tail + threadIdx.x];
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_spans(const Table table) {
    const unsigned start = blockIdx.y * TILE, whole = table.len[blockIdx.x];
    if (start >= whole) return;
    char* dst = table.dst[blockIdx.x] + start;
    const char* src = table.src[blockIdx.x] + start;
    const unsigned len = min(whole - start, TILE);

    const size_t skew = size_t(dst) ^ size_t(src);
    if (skew % 16 == 0) {
        copy_tile<uint4>(dst, src, len);
    } else if (skew % 4 == 0) {
        copy_tile<unsigned>(dst, src, len);
    } else {
        copy_tile<char>(dst, src, len);
    }
}
