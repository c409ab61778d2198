// What a team's threads do together, and the instructions that vendors spell differently.

using Byte = unsigned char;
using Word = unsigned long long;

#define INLINE static __device__ __forceinline__

constexpr unsigned THREADS = 256;
// The threads that shuffle among themselves: a whole warp, or half a wavefront of 64.
constexpr unsigned ROW = 32;

// Each of the low four nibbles of `places` picks one of the eight bytes, from 0 to 7.
INLINE unsigned pick(unsigned low, unsigned high, unsigned places) {
#ifdef __CUDACC__
    return __byte_perm(low, high, places);
#else
    places = (places & 0xff) | (places & 0xff00) << 8;
    return __builtin_amdgcn_perm(high, low, (places | places << 4) & 0x07070707);
#endif
}

INLINE Word from_lower_in_row(Word value, unsigned distance) {
#ifdef __CUDACC__
    return __shfl_up_sync(~0u, value, distance, ROW);
#else
    return __shfl_up(value, distance, ROW);
#endif
}

// Memory at a multiple of the type's size.
template <typename T>
INLINE T& at(void* base, unsigned offset) {
    return *reinterpret_cast<T*>(static_cast<Byte*>(base) + offset);
}

template <typename T>
INLINE const T& at(const void* base, unsigned offset) {
    return *reinterpret_cast<const T*>(static_cast<const Byte*>(base) + offset);
}

struct alignas(16) RowSums {
    Word of[THREADS / ROW];
};

// Gives the sum of `total` and of what lower threads own, and adds what all own to `total`. It has
// a barrier, and another must pass before `rows` is used again.
INLINE Word sum_before(Word own, Word& total, RowSums& rows) {
    Word sum = own;
#pragma unroll
    for (unsigned distance = 1; distance < ROW; distance *= 2) {
        const Word lower = from_lower_in_row(sum, distance);
        if (threadIdx.x % ROW >= distance) sum += lower;
    }
    if (threadIdx.x % ROW == ROW - 1) rows.of[threadIdx.x / ROW] = sum;
    __syncthreads();
    Word before = 0;
#pragma unroll
    for (unsigned row = 0; row < THREADS / ROW; row++) {
        if (row == threadIdx.x / ROW) before = total;
        total += rows.of[row];
    }
    return before + sum - own;
}
