// A block's header, and where it puts the block's parts.

constexpr unsigned BLOCK = 32768;
constexpr unsigned HEADER = 16;
constexpr unsigned LEVELS = 3;
constexpr unsigned ZEROS = 0, BF16 = 1, F32 = 2, F16 = 3, E4M3 = 4, E5M2 = 5, PLAIN = 255;
constexpr unsigned MOST_EXTRA = 4;

// A team moves this many bytes at a time, 16 in each thread.
constexpr unsigned SWEEP = THREADS * 16;
// In a round, each thread has a group of values: those of one word in a plane of bits.
constexpr unsigned GROUP = 32;
constexpr unsigned ROUND = THREADS * GROUP;
constexpr unsigned MOST_ROUNDS = BLOCK / ROUND;

// A number of 16 bits for each level, the first level's lowest.
using Counts = Word;

INLINE unsigned count_of(Counts counts, unsigned level) { return counts >> 16 * level & 0xffff; }

INLINE unsigned kind_of(uint4 header) { return header.x & 0xff; }

INLINE Counts escapes_of(uint4 header) { return header.z >> 16 | Word(header.w) << 16; }

INLINE uint4 with_escapes(uint4 header, Counts escapes) {
    header.z = (header.z & 0xffff) | unsigned(escapes) << 16;
    header.w = unsigned(escapes >> 16);
    return header;
}

// A level's symbols, in the low three bytes.
INLINE unsigned table_of(uint4 header, unsigned level) {
    return level == 0 ? header.x >> 8 : level == 1 ? header.y : header.y >> 24 | header.z << 8;
}

// Only `len` has a meaning for zeros, and for a block whose length is `BLOCK`.
struct Format {
    unsigned width, extra, values;
    // The planes of low bytes lie before the extra bits.
    unsigned extra_at;
    // Of each level, and then of the symbols that escaped them all.
    unsigned level_at[LEVELS + 1];
    unsigned len;
};

INLINE Format format_of(uint4 header) {
    const unsigned kind = kind_of(header), shift = kind == F32 ? 2 : kind <= F16 ? 1 : 0;
    const Counts escapes = escapes_of(header);
    Format format;
    format.width = 1 << shift;
    format.extra = kind == E4M3 ? 4 : kind >= F16 ? 3 : 0;
    format.values = BLOCK >> shift;
    format.extra_at = HEADER + BLOCK - format.values;
    format.level_at[0] = format.extra_at + format.values / 8 * format.extra;
    format.level_at[1] = format.level_at[0] + format.values / 4;
    format.level_at[2] = format.level_at[1] + (count_of(escapes, 0) + 63) / 64 * 16;
    format.level_at[3] = format.level_at[2] + (count_of(escapes, 1) + 63) / 64 * 16;
    const unsigned coded = format.level_at[3] + (count_of(escapes, 2) + 15) / 16 * 16;
    format.len = kind == ZEROS ? HEADER : kind <= E5M2 && coded < BLOCK ? coded : BLOCK;
    return format;
}

// Where a level keeps the low bits of a group's codes. The high bits lie 8 bytes further on.
INLINE unsigned codes_at(unsigned group) { return group / 2 * 16 + group % 2 * 4; }

INLINE void put_group(void* stored, unsigned offset, const unsigned (&bytes)[GROUP / 4]) {
    at<uint4>(stored, offset) = make_uint4(bytes[0], bytes[1], bytes[2], bytes[3]);
    at<uint4>(stored, offset + 16) = make_uint4(bytes[4], bytes[5], bytes[6], bytes[7]);
}

// The code of a symbol in each level, in a byte each. It is 0 in those that it doesn't reach.
INLINE unsigned codes_of(uint4 header, unsigned symbol) {
    unsigned codes = 0;
#pragma unroll
    for (unsigned level = LEVELS; level-- > 0;) {
        const unsigned table = table_of(header, level);
        codes = codes << 8 | 3;
#pragma unroll
        for (unsigned place = 3; place-- > 0;) {
            if ((table >> 8 * place & 0xff) == symbol) codes = place;
        }
    }
    return codes;
}

// From a count in each of three bytes.
INLINE Counts widened(unsigned counts) {
    return pick(counts, 0, 0x4140) | Word(counts >> 16 & 0xff) << 32;
}

// Turns the codes that `codes_of` gives into a 1 in the byte of each level that they escape.
INLINE unsigned escapes_in(unsigned codes) { return codes & codes >> 1 & 0x010101; }

// The lowest bit of each value in a word.
template <unsigned WIDTH>
constexpr unsigned LOWEST = WIDTH == 1 ? 0x01010101 : WIDTH == 2 ? 0x00010001 : 1;

template <unsigned WIDTH>
INLINE unsigned rotated(unsigned values) {
    return (values << 1 & ~LOWEST<WIDTH>) | (values >> (8 * WIDTH - 1) & LOWEST<WIDTH>);
}

template <unsigned WIDTH>
INLINE unsigned rotated_back(unsigned values) {
    constexpr unsigned HIGHEST = LOWEST<WIDTH> << (8 * WIDTH - 1);
    return (values >> 1 & ~HIGHEST) | (values << (8 * WIDTH - 1) & HIGHEST);
}

// Trades the rows and columns of 4 by 4 bytes.
INLINE uint4 transposed(uint4 rows) {
    const unsigned a = pick(rows.x, rows.y, 0x5140), b = pick(rows.z, rows.w, 0x5140);
    const unsigned c = pick(rows.x, rows.y, 0x7362), d = pick(rows.z, rows.w, 0x7362);
    return make_uint4(
        pick(a, b, 0x5410), pick(a, b, 0x7632), pick(c, d, 0x5410), pick(c, d, 0x7632));
}

// The bits that any of this thread's share of a block has set.
INLINE unsigned bits_set(const Byte* plain) {
    unsigned bits = 0;
#pragma unroll
    for (unsigned sweep = 0; sweep < BLOCK; sweep += SWEEP) {
        const uint4 held = at<uint4>(plain, sweep + threadIdx.x * 16);
        bits |= held.x | held.y | held.z | held.w;
    }
    return bits;
}
