// Decodes one block in a team's shared memory.

struct Expander {
    // First the stored bytes. Then the top bytes replace all that follows the low ones, which
    // gives a plane for each byte of a value. A level may read a word or two past those.
    uint4 bytes[(HEADER + BLOCK + 16) / 16];
    // For the low and high bits of four codes: how `pick` takes their symbols from a level's table
    // and the next four that escaped, and above that how many bits of the latter it takes.
    unsigned steps[256];
    RowSums rows[MOST_ROUNDS];
    unsigned block;
};

INLINE unsigned step_of(unsigned bits) {
    unsigned places = 0, escaped = 0;
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        const unsigned code = (bits >> i & 1) | (bits >> (i + 3) & 2);
        places |= (code == 3 ? 4 + escaped++ : code) << 4 * i;
    }
    return places | 8 * escaped << 16;
}

// What a thread keeps of its group of one round, while the top bytes overwrite it.
struct Held {
    unsigned low[LEVELS], high[LEVELS], extra[MOST_EXTRA];
    // The escapes of the groups before it.
    Counts before;
};

INLINE Held hold_group(
    Expander& team, const Format& format, Counts escapes, unsigned round, Counts& total) {
    const unsigned group = round * THREADS + threadIdx.x;
    Held held = {};
    Counts own = 0;
#pragma unroll
    for (unsigned level = 0; level < LEVELS; level++) {
        const unsigned count = level == 0 ? format.values : count_of(escapes, level - 1);
        if (level > 0 && group * GROUP >= count) continue;
        held.low[level] = at<unsigned>(team.bytes, format.level_at[level] + codes_at(group));
        held.high[level] = at<unsigned>(team.bytes, format.level_at[level] + codes_at(group) + 8);
        // What fills a level up is no escape, whatever it holds.
        const unsigned left = count - group * GROUP;
        if (level > 0 && left < GROUP) held.low[level] &= (1u << left) - 1;
        own |= Word(__popc(held.low[level] & held.high[level])) << 16 * level;
    }
#pragma unroll
    for (unsigned bit = 0; bit < MOST_EXTRA; bit++) {
        const unsigned plane = format.extra_at + bit * (format.values / 8);
        if (bit < format.extra) held.extra[bit] = at<unsigned>(team.bytes, plane + group * 4);
    }
    held.before = sum_before(own, total, team.rows[round]);
    return held;
}

// The symbols of 32 codes, of which those that escape take theirs from `offset` on.
INLINE void decode_group(
    const Expander& team, unsigned table, unsigned low, unsigned high, unsigned offset,
    unsigned (&symbols)[GROUP / 4]) {
    const unsigned even = (low & 0x0f0f0f0f) | (high << 4 & 0xf0f0f0f0);
    const unsigned odd = (low >> 4 & 0x0f0f0f0f) | (high & 0xf0f0f0f0);
    unsigned bit = offset * 8;
#pragma unroll
    for (unsigned i = 0; i < GROUP / 4; i++) {
        const unsigned step = team.steps[(i % 2 == 0 ? even : odd) >> i / 2 * 8 & 0xff];
        const unsigned* around = &at<unsigned>(team.bytes, bit / 32 * 4);
        const unsigned escaped = unsigned((Word(around[1]) << 32 | around[0]) >> bit % 32);
        symbols[i] = pick(table, escaped, step);
        bit += step >> 16;
    }
}

// Turns the symbols of this thread's group into top bytes.
INLINE void add_extra(Expander& team, const Format& format, const Held& held, unsigned round) {
    const unsigned offset = format.extra_at + (round * THREADS + threadIdx.x) * GROUP;
    const unsigned kept = (0xff >> format.extra) * 0x01010101;
#pragma unroll 1
    for (unsigned half = 0; half < 2; half++) {
        uint4& place = at<uint4>(team.bytes, offset + half * 16);
        const uint4 symbols = place;
        unsigned top[] = {symbols.x, symbols.y, symbols.z, symbols.w};
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            top[i] = (top[i] & kept) << format.extra;
#pragma unroll
            for (unsigned bit = 0; bit < MOST_EXTRA; bit++) {
                // The product has a bit of the nibble in each byte.
                const unsigned nibble = held.extra[bit] >> 16 * half >> 4 * i & 15;
                top[i] |= nibble * (0x00204081 << bit) & 0x01010101 << bit;
            }
        }
        place = make_uint4(top[0], top[1], top[2], top[3]);
    }
}

// Turns stored bytes of the format's length into planes, or gives false in all threads. Once the
// escapes are known to add up, no level is longer than the one before, or reads past the next.
INLINE bool decode_block(Expander& team, uint4 header, const Format& format) {
    const Counts escapes = escapes_of(header);
    Held held[MOST_ROUNDS] = {};
    Counts total = 0;
#pragma unroll
    for (unsigned round = 0; round < MOST_ROUNDS; round++) {
        if (round * ROUND < format.values) {
            held[round] = hold_group(team, format, escapes, round, total);
        }
    }
    if (total != escapes) return false;

    const unsigned top_at = format.extra_at, last = count_of(escapes, LEVELS - 1);
#pragma unroll 1
    for (unsigned sweep = 0; sweep < last; sweep += SWEEP) {
        const unsigned mine = sweep + threadIdx.x * 16;
        uint4 symbols = make_uint4(0, 0, 0, 0);
        if (mine < last) symbols = at<uint4>(team.bytes, format.level_at[LEVELS] + mine);
        __syncthreads();
        if (mine < last) at<uint4>(team.bytes, top_at + mine) = symbols;
        __syncthreads();
    }

    // Each level spreads the symbols of the next out where they lie, from the far end.
#pragma unroll 1
    for (unsigned level = LEVELS; level-- > 0;) {
        const unsigned count = level == 0 ? format.values : count_of(escapes, level - 1);
        const unsigned table = table_of(header, level);
#pragma unroll
        for (unsigned round = MOST_ROUNDS; round-- > 0;) {
            Held& own = held[round];
            if (round * ROUND < count) {
                const unsigned first = round * ROUND + threadIdx.x * GROUP;
                const unsigned from = top_at + count_of(own.before, level);
                unsigned symbols[GROUP / 4] = {};
                if (first < count) decode_group(team, table, own.low[2], own.high[2], from, symbols);
                __syncthreads();
                if (first < count) put_group(team.bytes, top_at + first, symbols);
                __syncthreads();
            }
            // The codes move up, since an index that isn't a constant would leave the registers.
            own.low[2] = own.low[1], own.low[1] = own.low[0];
            own.high[2] = own.high[1], own.high[1] = own.high[0];
        }
    }
#pragma unroll
    for (unsigned round = 0; round < MOST_ROUNDS; round++) {
        if (format.extra > 0 && round * ROUND < format.values) {
            add_extra(team, format, held[round], round);
        }
    }
    return true;
}

// The 16 plain bytes at `offset`, from the planes of a decoded block.
template <unsigned WIDTH>
INLINE uint4 values_at(const Expander& team, unsigned offset) {
    constexpr unsigned PLANE = BLOCK / WIDTH;
    const Byte* from = &at<Byte>(team.bytes, HEADER + offset / WIDTH);
    uint4 values;
    if (WIDTH == 1) {
        values = at<uint4>(from, 0);
    } else if (WIDTH == 2) {
        const uint2 low = at<uint2>(from, 0), top = at<uint2>(from, PLANE);
        values = make_uint4(
            pick(low.x, top.x, 0x5140), pick(low.x, top.x, 0x7362), pick(low.y, top.y, 0x5140),
            pick(low.y, top.y, 0x7362));
    } else {
        values = transposed(make_uint4(
            at<unsigned>(from, 0), at<unsigned>(from, PLANE), at<unsigned>(from, 2 * PLANE),
            at<unsigned>(from, 3 * PLANE)));
    }
    return make_uint4(
        rotated_back<WIDTH>(values.x), rotated_back<WIDTH>(values.y), rotated_back<WIDTH>(values.z),
        rotated_back<WIDTH>(values.w));
}

// With registers for four teams on a multiprocessor, some decode while others wait for memory.
#ifdef __CUDACC__
constexpr unsigned TEAMS_AT_ONCE = 4;
#else
// Most of AMD's compute units have shared memory for only one, which may then have every register.
constexpr unsigned TEAMS_AT_ONCE = 1;
#endif
