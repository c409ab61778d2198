// Puts each block's stored bytes together in shared memory, and writes a range of them out.
//
// The header alone says where a part lies and ends. So bytes that have changed since the survey
// spoil the block, which is reported, and nothing else.

// The bytes that follow the last whole block are one more plain block, which the range cuts short.
struct Piece {
    uint4 header;
    // Where its stored bytes start, from `out`. The first piece may start before that.
    int start;
};

struct Encoding {
    const Byte* plain;
    // At most `THREADS` for each team.
    const Piece* pieces;
    Byte* out;
    unsigned* changed;
    unsigned piece_count, len;
};

struct Encoder {
    uint4 stored[BLOCK / 16];
    // What `codes_of` gives for each top byte.
    unsigned codes[256];
    RowSums rows[MOST_ROUNDS];
    Piece piece;
};

// Stores the low bytes of a group's rotated values, and gives the top ones.
template <unsigned WIDTH>
INLINE void split_group(Encoder& team, const Byte* plain, unsigned group, unsigned (&top)[8]) {
    unsigned planes[WIDTH][GROUP / 4];
#pragma unroll
    for (unsigned i = 0; i < 2 * WIDTH; i++) {
        const uint4 held = at<uint4>(plain, group * GROUP * WIDTH + i * 16);
        const unsigned x = rotated<WIDTH>(held.x), y = rotated<WIDTH>(held.y);
        const unsigned z = rotated<WIDTH>(held.z), w = rotated<WIDTH>(held.w);
        uint4 sorted = make_uint4(x, y, z, w);
        if (WIDTH == 4) sorted = transposed(sorted);
        if (WIDTH == 2) {
            sorted = make_uint4(
                pick(x, y, 0x6420), pick(z, w, 0x6420), pick(x, y, 0x7531), pick(z, w, 0x7531));
        }
        const unsigned words[] = {sorted.x, sorted.y, sorted.z, sorted.w};
        constexpr unsigned EACH = 4 / WIDTH;
#pragma unroll
        for (unsigned j = 0; j < 4; j++) planes[j / EACH][i * EACH + j % EACH] = words[j];
    }
#pragma unroll
    for (unsigned plane = 0; plane + 1 < WIDTH; plane++) {
        put_group(team.stored, HEADER + plane * (BLOCK / WIDTH) + group * GROUP, planes[plane]);
    }
#pragma unroll
    for (unsigned i = 0; i < GROUP / 4; i++) top[i] = planes[WIDTH - 1][i];
}

// Adds up to 32 bits to a level's plane at `offset`, from those of its value number `first`.
INLINE void put_bits(Encoder& team, unsigned offset, unsigned first, unsigned bits) {
    const Word moved = Word(bits) << first % GROUP;
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        const unsigned word = unsigned(moved >> 32 * half);
        if (word == 0) continue;
        atomicOr(&at<unsigned>(team.stored, offset + codes_at(first / GROUP + half)), word);
    }
}

// Encodes this thread's group of one round, and adds all groups' escapes to `total`.
INLINE void encode_round(
    Encoder& team, const Byte* plain, const Format& format, Counts expected, unsigned round,
    Counts& total) {
    const unsigned group = round * THREADS + threadIdx.x;
    unsigned top[GROUP / 4];
    if (format.width == 2) {
        split_group<2>(team, plain, group, top);
    } else if (format.width == 4) {
        split_group<4>(team, plain, group, top);
    } else {
        split_group<1>(team, plain, group, top);
    }
#pragma unroll 1
    for (unsigned bit = 0; bit < format.extra; bit++) {
        unsigned bits = 0;
#pragma unroll
        for (unsigned i = 0; i < GROUP / 4; i++) {
            // The product's top nibble has a bit of each byte.
            bits |= (top[i] >> bit & 0x01010101) * 0x10204080 >> 28 << 4 * i;
        }
        at<unsigned>(team.stored, format.extra_at + bit * (format.values / 8) + group * 4) = bits;
    }

    // Going backwards, a value makes room in a level only if it has escaped the one before.
    unsigned low[LEVELS] = {}, high[LEVELS] = {}, counts = 0, in_last = 0;
#pragma unroll
    for (unsigned i = GROUP; i-- > 0;) {
        const unsigned codes = team.codes[top[i / 4] >> 8 * (i % 4) & 0xff];
        const unsigned escapes = escapes_in(codes);
#pragma unroll
        for (unsigned level = 0; level < LEVELS; level++) {
            const unsigned room = level == 0 ? 1 : escapes >> 8 * (level - 1) & 1;
            low[level] = low[level] << room | (codes >> 8 * level & 1);
            high[level] = high[level] << room | (codes >> (8 * level + 1) & 1);
        }
        counts += escapes;
        in_last = in_last << 1 | escapes >> 16;
    }

    const Counts own = widened(counts), before = sum_before(own, total, team.rows[round]);
    at<unsigned>(team.stored, format.level_at[0] + codes_at(group)) = low[0];
    at<unsigned>(team.stored, format.level_at[0] + codes_at(group) + 8) = high[0];
#pragma unroll
    for (unsigned level = 0; level < LEVELS; level++) {
        if (count_of(before + own, level) > count_of(expected, level)) return;
    }
#pragma unroll
    for (unsigned level = 1; level < LEVELS; level++) {
        put_bits(team, format.level_at[level], count_of(before, level - 1), low[level]);
        put_bits(team, format.level_at[level] + 8, count_of(before, level - 1), high[level]);
    }
    unsigned next = format.level_at[LEVELS] + count_of(before, LEVELS - 1);
#pragma unroll 1
    for (; in_last != 0; in_last &= in_last - 1) {
        const unsigned i = __popc(~in_last & (in_last - 1));
        // An index that isn't a constant would move the array out of the registers.
        unsigned word = 0;
#pragma unroll
        for (unsigned j = 0; j < GROUP / 4; j++) word |= top[j] * (1u << i / 4 >> j & 1);
        at<Byte>(team.stored, next++) = Byte((word >> 8 * (i % 4) & 0xff) >> format.extra);
    }
}

// Fills `team.stored`. Some thread gives false unless the header suits the bytes.
INLINE bool encode_block(Encoder& team, const Byte* plain, uint4 header, const Format& format) {
    if (threadIdx.x == 0) team.stored[0] = header;
    if (kind_of(header) == ZEROS) return bits_set(plain) == 0;

    team.codes[threadIdx.x] = codes_of(header, threadIdx.x >> format.extra);
#pragma unroll 1
    for (unsigned to = format.level_at[1] + threadIdx.x * 16; to < format.len; to += SWEEP) {
        team.stored[to / 16] = make_uint4(0, 0, 0, 0);
    }
    __syncthreads();
    Counts total = 0;
#pragma unroll 1
    for (unsigned round = 0; round < format.values / ROUND; round++) {
        encode_round(team, plain, format, escapes_of(header), round, total);
    }
    return total == escapes_of(header);
}

// Only the last of all stored bytes can leave `len` short of a multiple of 16.
INLINE void write_out(Byte* out, const void* stored, int len) {
    // A row's stores fill whole lines of the destination, for a part of one is slow on the link.
    const int lead = int(reinterpret_cast<Word>(out) % (ROW * 16)), whole = len / 16 * 16;
#pragma unroll 2
    for (int from = int(threadIdx.x) * 16 - lead; from < whole; from += SWEEP) {
        if (from >= 0) at<uint4>(out, from) = at<uint4>(stored, from);
    }
    const int odd = whole + int(threadIdx.x);
    if (odd < len) out[odd] = at<Byte>(stored, odd);
}

extern "C" __global__ void __launch_bounds__(THREADS) codec_encode(const Encoding encoding) {
    __shared__ Encoder team;
    // The pieces lie across the link, where reads would later queue behind this kernel's writes.
    const unsigned mine = blockIdx.x + threadIdx.x * gridDim.x;
    uint4 my_header = make_uint4(0, 0, 0, 0);
    int my_start = 0;
    if (mine < encoding.piece_count) {
        my_header = encoding.pieces[mine].header, my_start = encoding.pieces[mine].start;
    }

#pragma unroll 1
    for (unsigned index = blockIdx.x; index < encoding.piece_count; index += gridDim.x) {
        if (index == mine) team.piece.header = my_header, team.piece.start = my_start;
        __syncthreads();
        const Piece piece = team.piece;
        const Format format = format_of(piece.header);
        const Byte* plain = encoding.plain + Word(index) * BLOCK;
        if (format.len < BLOCK && !encode_block(team, plain, piece.header, format)) {
            *encoding.changed = 1;
        }
        __syncthreads();

        const int skip = piece.start < 0 ? -piece.start : 0, room = int(encoding.len) - piece.start;
        const int len = (room < int(format.len) ? room : int(format.len)) - skip;
        Byte* out = encoding.out + (piece.start + skip);
        if (format.len < BLOCK) {
            write_out(out, &team.stored[skip / 16], len);
        } else {
            write_out(out, plain + skip, len);
        }
    }
}
