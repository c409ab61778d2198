// Folds arrays in order, element by element. After a change, run `cargo xtask ptx`.
//
// The bits must be those that `Op` describes. So float arithmetic uses the `_rn` intrinsics, which
// CUDA never fuses or approximates. On HIP they are the plain operators, and the compiler's options
// see to that. The constants and the table have twins in `backends/vendor/kernels/reduce.rs`.

constexpr unsigned SOURCES = 256;
constexpr unsigned THREADS = 256;
constexpr unsigned VECTOR = 16;

enum Op : unsigned { SUM, PRODUCT, MIN, MAX, AVERAGE, BIT_AND, BIT_OR, BIT_XOR };

struct Table {
    const void* src[SOURCES];
    void* dst;
    size_t count;
    // How many vectors the arrays start with. It is zero unless all are aligned to one.
    size_t vectors;
    unsigned sources;
    Op op;
};

using u64 = unsigned long long;

#define INLINE __device__ __forceinline__

template <typename Wide>
INLINE Wide mean(Wide sum, unsigned n) {
    return sum / Wide(n);
}

// Long division in two steps, as the sum has at most 72 bits.
template <>
INLINE __int128 mean(__int128 sum, unsigned n) {
    const __int128 size = sum < 0 ? -sum : sum;
    const u64 high = u64(size >> 32), low = high % n << 32 | unsigned(size);
    const __int128 quotient = (high / n << 32) + low / n;
    return sum < 0 ? -quotient : quotient;
}

// `Word` is unsigned, so that it wraps. `Wide` holds any sum exactly.
template <typename T, typename Word, typename Wide>
struct Integer {
    static constexpr bool HAS_BITS = true;

    template <Op OP>
    struct Fold {
        using Element = T;
        using Held = Wide;

        static INLINE Held widen(T value) { return value; }

        static INLINE Held combine(Held a, Held b) {
            switch (OP) {
                case SUM: return T(Word(a) + Word(b));
                case PRODUCT: return T(Word(a) * Word(b));
                case MIN: return T(a) < T(b) ? T(a) : T(b);
                case MAX: return T(a) > T(b) ? T(a) : T(b);
                case AVERAGE: return a + b;
                case BIT_AND: return a & b;
                case BIT_OR: return a | b;
                default: return a ^ b;
            }
        }

        static INLINE T finish(Held value, unsigned n) {
            return T(OP == AVERAGE ? mean(value, n) : value);
        }
    };
};

INLINE float add(float a, float b) { return __fadd_rn(a, b); }
INLINE double add(double a, double b) { return __dadd_rn(a, b); }
INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
INLINE double multiply(double a, double b) { return __dmul_rn(a, b); }
INLINE float divide(float a, float b) { return __fdiv_rn(a, b); }
INLINE double divide(double a, double b) { return __ddiv_rn(a, b); }

struct F16 {
    using Bits = unsigned short;
    using Held = float;
    static constexpr Bits QUIET_NAN = 0x7e00;

#ifdef __CUDACC__
    static INLINE float widen(Bits bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }

    static INLINE Bits narrow(float value) {
        Bits bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
    }
#else
    static INLINE float widen(Bits bits) { return __builtin_bit_cast(_Float16, bits); }
    static INLINE Bits narrow(float value) { return __builtin_bit_cast(Bits, _Float16(value)); }
#endif
};

struct BF16 {
    using Bits = unsigned short;
    using Held = float;
    static constexpr Bits QUIET_NAN = 0x7fc0;

    static INLINE float widen(Bits bits) { return __uint_as_float(unsigned(bits) << 16); }

    // To nearest even. The instruction for it needs compute capability 8.0.
    static INLINE Bits narrow(float value) {
        const unsigned bits = __float_as_uint(value);
        return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

struct F32 {
    using Bits = unsigned;
    using Held = float;
    static constexpr Bits QUIET_NAN = 0x7fc00000;

    static INLINE float widen(Bits bits) { return __uint_as_float(bits); }
    static INLINE Bits narrow(float value) { return __float_as_uint(value); }
};

struct F64 {
    using Bits = u64;
    using Held = double;
    static constexpr Bits QUIET_NAN = 0x7ff8000000000000;

    static INLINE double widen(Bits bits) { return __longlong_as_double(bits); }
    static INLINE Bits narrow(double value) { return __double_as_longlong(value); }
};

template <typename Format>
struct Float {
    static constexpr bool HAS_BITS = false;

    template <Op OP>
    struct Fold {
        using Element = typename Format::Bits;
        using Held = typename Format::Held;

        static INLINE Held widen(Element bits) { return Format::widen(bits); }

        // A comparison with a NaN is false, which picks `b`.
        static INLINE Held combine(Held a, Held b) {
            switch (OP) {
                case PRODUCT: return multiply(a, b);
                case MIN: return a != a || a < b || (a == b && signbit(a)) ? a : b;
                case MAX: return a != a || a > b || (a == b && signbit(b)) ? a : b;
                default: return add(a, b);
            }
        }

        static INLINE Element finish(Held value, unsigned n) {
            if (OP == AVERAGE) value = divide(value, Held(n));
            return value != value ? Format::QUIET_NAN : Format::narrow(value);
        }
    };
};

template <typename T, unsigned N>
struct alignas(N * sizeof(T)) Pack {
    T lanes[N];
};

// Folds the packs of `N` elements from `first` to `end`. A thread reads a pack of every source
// before it writes that pack, so the target may be a source.
template <typename Fold, unsigned N>
INLINE void fold_packs(const Table& table, size_t first, size_t end) {
    using Packed = Pack<typename Fold::Element, N>;
    const size_t stride = size_t(gridDim.x) * THREADS;
#pragma unroll 1
    for (size_t at = first + size_t(blockIdx.x) * THREADS + threadIdx.x; at < end; at += stride) {
        typename Fold::Held held[N];
        Packed pack = static_cast<const Packed*>(table.src[0])[at];
#pragma unroll
        for (unsigned i = 0; i < N; i++) held[i] = Fold::widen(pack.lanes[i]);
#pragma unroll 1
        for (unsigned source = 1; source < table.sources; source++) {
            pack = static_cast<const Packed*>(table.src[source])[at];
#pragma unroll
            for (unsigned i = 0; i < N; i++) {
                held[i] = Fold::combine(held[i], Fold::widen(pack.lanes[i]));
            }
        }
#pragma unroll
        for (unsigned i = 0; i < N; i++) pack.lanes[i] = Fold::finish(held[i], table.sources);
        static_cast<Packed*>(table.dst)[at] = pack;
    }
}

template <typename Type, Op OP>
INLINE void fold_if_asked(const Table& table) {
    using Fold = typename Type::template Fold<OP>;
    constexpr unsigned LANES = VECTOR / sizeof(typename Fold::Element);
    if (table.op != OP) return;
    fold_packs<Fold, LANES>(table, 0, table.vectors);
    fold_packs<Fold, 1>(table, table.vectors * LANES, table.count);
}

template <typename Type>
INLINE void reduce(const Table& table) {
    fold_if_asked<Type, SUM>(table);
    fold_if_asked<Type, PRODUCT>(table);
    fold_if_asked<Type, MIN>(table);
    fold_if_asked<Type, MAX>(table);
    fold_if_asked<Type, AVERAGE>(table);
    if constexpr (Type::HAS_BITS) {
        fold_if_asked<Type, BIT_AND>(table);
        fold_if_asked<Type, BIT_OR>(table);
        fold_if_asked<Type, BIT_XOR>(table);
    }
}

#define KERNEL(name, ...)                                                           \
    extern "C" __global__ void __launch_bounds__(THREADS) name(const Table table) { \
        reduce<__VA_ARGS__>(table);                                                 \
    }

KERNEL(reduce_u8, Integer<unsigned char, unsigned, unsigned>)
KERNEL(reduce_u16, Integer<unsigned short, unsigned, unsigned>)
KERNEL(reduce_u32, Integer<unsigned, unsigned, u64>)
KERNEL(reduce_u64, Integer<u64, u64, __int128>)
KERNEL(reduce_i8, Integer<signed char, unsigned, int>)
KERNEL(reduce_i16, Integer<short, unsigned, int>)
KERNEL(reduce_i32, Integer<int, unsigned, long long>)
KERNEL(reduce_i64, Integer<long long, u64, __int128>)
KERNEL(reduce_f16, Float<F16>)
KERNEL(reduce_bf16, Float<BF16>)
KERNEL(reduce_f32, Float<F32>)
KERNEL(reduce_f64, Float<F64>)
