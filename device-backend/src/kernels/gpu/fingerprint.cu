// Sums the terms of a fingerprint. After a change, run `cargo xtask ptx`.
//
// Each block writes one partial sum, and the host adds those up, so a launch needs no atomics and
// no memory that was cleared first. `term` has a twin in `fingerprint/sum.rs`.

using Word = unsigned long long;

constexpr unsigned THREADS = 256;

__device__ Word term(Word index, Word word) {
    Word x = word + (index + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

// A word of a range of any alignment, filled up with zeros. No byte outside the range is read.
__device__ Word word_at(const unsigned char* src, Word len, Word index) {
    const Word at = index * 8;
    const unsigned skew = size_t(src) % 8;
    if (index > 0 && at + 16 <= len) {
        const Word* around = reinterpret_cast<const Word*>(src + at - skew);
        return skew == 0 ? around[0] : around[0] >> 8 * skew | around[1] << (64 - 8 * skew);
    }
    Word word = 0;
    for (unsigned i = 0; i < 8 && at + i < len; i++) word |= Word(src[at + i]) << 8 * i;
    return word;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fingerprint(const unsigned char* src, Word len, Word* sums) {
    const Word first = Word(blockIdx.x) * THREADS + threadIdx.x, stride = Word(gridDim.x) * THREADS;
    const Word pairs = size_t(src) % 16 == 0 ? len / 16 : 0, words = (len + 7) / 8;
    const ulonglong2* from = reinterpret_cast<const ulonglong2*>(src);
    Word sum = 0;

    // Every load of a round is issued before the first is used, to keep the memory busy.
    constexpr unsigned AHEAD = 4;
    Word pair = first;
#pragma unroll 1
    for (; pair + (AHEAD - 1) * stride < pairs; pair += AHEAD * stride) {
        ulonglong2 held[AHEAD];
#pragma unroll
        for (unsigned i = 0; i < AHEAD; i++) held[i] = from[pair + i * stride];
#pragma unroll
        for (unsigned i = 0; i < AHEAD; i++) {
            const Word index = 2 * (pair + i * stride);
            sum += term(index, held[i].x) + term(index + 1, held[i].y);
        }
    }
#pragma unroll 1
    for (; pair < pairs; pair += stride) {
        const ulonglong2 held = from[pair];
        sum += term(2 * pair, held.x) + term(2 * pair + 1, held.y);
    }
#pragma unroll 1
    for (Word index = 2 * pairs + first; index < words; index += stride) {
        sum += term(index, word_at(src, len, index));
    }

    // Through shared memory, so that nothing depends on how many threads run in step.
    __shared__ Word partial[THREADS];
    partial[threadIdx.x] = sum;
    for (unsigned reach = THREADS / 2; reach > 0; reach /= 2) {
        __syncthreads();
        if (threadIdx.x < reach) partial[threadIdx.x] = sum += partial[threadIdx.x + reach];
    }
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
