// Decodes blocks in place.
//
// A block's plain bytes may cover the stored bytes of any earlier block, and of no later one. So a
// team loads its block, says so, decodes it, and writes once all earlier blocks are loaded. Teams
// draw blocks in order, so each that is waited for belongs to a team that is running, and that
// waits for nothing before it has loaded it.

constexpr unsigned MOST_BLOCKS = 1728;
constexpr unsigned STARTS_TO_A_BASE = 32;

// All zeros between launches: the last team to leave clears it.
struct Turns {
    unsigned drawn, teams_left;
    // A bit for each block.
    unsigned loaded[MOST_BLOCKS / 32];
};

struct Expansion {
    Byte* plain;
    const Byte* stored;
    Turns* turns;
    unsigned* damaged;
    unsigned blocks;
    // A block starts at the sum of its base and its start, in units of 16 bytes from `stored`.
    unsigned bases[MOST_BLOCKS / STARTS_TO_A_BASE + 1];
    unsigned short starts[MOST_BLOCKS + 4];
};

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

template <unsigned WIDTH>
INLINE void write_values(const Expander& team, Byte* plain) {
    constexpr unsigned PLANE = BLOCK / WIDTH;
#pragma unroll 2
    for (unsigned to = threadIdx.x * 16; to < BLOCK; to += SWEEP) {
        const Byte* from = &at<Byte>(team.bytes, HEADER + to / WIDTH);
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
        at<uint4>(plain, to) = make_uint4(
            rotated_back<WIDTH>(values.x), rotated_back<WIDTH>(values.y),
            rotated_back<WIDTH>(values.z), rotated_back<WIDTH>(values.w));
    }
}

INLINE void load_block(Expander& team, const Byte* stored, unsigned len) {
    // Every load is issued before the first is used.
    uint4 held[BLOCK / SWEEP] = {};
#pragma unroll
    for (unsigned i = 0; i < BLOCK / SWEEP; i++) {
        const unsigned from = i * SWEEP + threadIdx.x * 16;
        if (from < len) held[i] = at<uint4>(stored, from);
    }
#pragma unroll
    for (unsigned i = 0; i < BLOCK / SWEEP; i++) {
        if (i * SWEEP < len) team.bytes[i * THREADS + threadIdx.x] = held[i];
    }
    __syncthreads();
}

// The last row signals and waits, since the others have more to do in the deeper levels.
constexpr unsigned SIGNALLER = THREADS - 1;

// A barrier must have followed the loads.
INLINE void say_loaded(Turns* turns, unsigned block) {
    if (threadIdx.x != SIGNALLER) return;
    __threadfence();
    atomicOr(&turns->loaded[block / 32], 1u << block % 32);
}

INLINE void wait_for_earlier(Turns* turns, unsigned block) {
    const unsigned word = SIGNALLER - threadIdx.x;
    if (word * 32 < block) {
        const unsigned earlier = block - word * 32 >= 32 ? ~0u : (1u << block % 32) - 1;
        const volatile unsigned* loaded = &turns->loaded[word];
        while ((*loaded & earlier) != earlier) {}
        __threadfence();
    }
    __syncthreads();
}

INLINE void leave(Turns* turns) {
    if (threadIdx.x != SIGNALLER) return;
    __threadfence();
    if (atomicAdd(&turns->teams_left, 1u) + 1 < gridDim.x) return;
    __threadfence();
    turns->drawn = turns->teams_left = 0;
#pragma unroll 1
    for (unsigned word = 0; word < MOST_BLOCKS / 32; word++) turns->loaded[word] = 0;
}

// Gives false in all threads if the block is damaged.
INLINE bool expand_block(
    Expander& team, Turns* turns, unsigned block, const Byte* stored, unsigned len, Byte* plain) {
    // A plain block lies in its place already if nothing is saved after it.
    const bool moves = len < BLOCK || stored != plain;
    load_block(team, stored, moves ? len : 0);
    say_loaded(turns, block);
    if (!moves) return true;

    const uint4 header = team.bytes[0];
    const Format format = format_of(header);
    if (len < BLOCK && format.len != len) return false;
    const bool is_coded = len < BLOCK && kind_of(header) != ZEROS;
    if (is_coded && !decode_block(team, header, format)) return false;
    wait_for_earlier(turns, block);

    if (!is_coded) {
#pragma unroll 2
        for (unsigned to = threadIdx.x * 16; to < BLOCK; to += SWEEP) {
            at<uint4>(plain, to) = len == BLOCK ? team.bytes[to / 16] : make_uint4(0, 0, 0, 0);
        }
    } else if (format.width == 2) {
        write_values<2>(team, plain);
    } else if (format.width == 4) {
        write_values<4>(team, plain);
    } else {
        write_values<1>(team, plain);
    }
    return true;
}

// With registers for four teams on a multiprocessor, some decode while others wait for memory.
#ifdef __CUDACC__
constexpr unsigned TEAMS_AT_ONCE = 4;
#else
// Most of AMD's compute units have shared memory for only one, which may then have every register.
constexpr unsigned TEAMS_AT_ONCE = 1;
#endif

extern "C" __global__ void __launch_bounds__(THREADS, TEAMS_AT_ONCE)
    codec_expand(const Expansion expansion) {
    __shared__ Expander team;
    team.steps[threadIdx.x] = step_of(threadIdx.x);
#pragma unroll 1
    for (;;) {
        if (threadIdx.x == SIGNALLER) team.block = atomicAdd(&expansion.turns->drawn, 1u);
        __syncthreads();
        const unsigned block = team.block, next = block + 1;
        if (block >= expansion.blocks) break;
        const unsigned start = expansion.bases[block / STARTS_TO_A_BASE] + expansion.starts[block];
        const unsigned end = expansion.bases[next / STARTS_TO_A_BASE] + expansion.starts[next];
        const Byte* stored = expansion.stored + start * 16;
        Byte* plain = expansion.plain + block * BLOCK;
        const bool is_whole =
            expand_block(team, expansion.turns, block, stored, (end - start) * 16, plain);
        if (!is_whole && threadIdx.x == 0) *expansion.damaged = 1;
    }
    leave(expansion.turns);
}
