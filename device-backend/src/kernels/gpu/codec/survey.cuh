// Chooses each block's kind and symbols from an eighth of it, and then counts its escapes exactly.

constexpr unsigned KINDS = 5;
constexpr unsigned SYMBOLS = 3 * LEVELS;

struct Survey {
    const Byte* plain;
    uint4* headers;
    Word blocks;
};

// Arrays of `KINDS` start at `BF16`.
struct Surveyor {
    // How often the sample has each symbol.
    unsigned tallies[KINDS][256];
    // The same for bits 2 to 6 of its even bytes, which only FP8 looks at.
    unsigned even_bytes[32];
    // The symbols that may be chosen, each below its tally, in no order.
    unsigned candidates[KINDS][256];
    unsigned candidate_count[KINDS];
    // How much of the sample each level takes.
    unsigned taken[KINDS][LEVELS];
    uint4 headers[KINDS];
    // The shortest length that the sample suggests, above its kind.
    unsigned best;
    // What `escapes_in` gives for each top byte.
    unsigned escapes[256];
    RowSums rows;
};

INLINE void tally_sample(Surveyor& team, const Byte* plain) {
    const unsigned me = threadIdx.x;
    // 128 bytes of each KiB, at a place that moves, so as not to follow a matrix's columns.
    const uint4 sample = at<uint4>(plain, me / 8 * 1024 + me % 64 * 16);
    for (unsigned kind = 0; kind < KINDS; kind++) team.tallies[kind][me] = 0;
    if (me < 32) team.even_bytes[me] = 0;
    if (me < KINDS) team.candidate_count[me] = 0;
    if (me < KINDS * LEVELS) team.taken[me / LEVELS][me % LEVELS] = 0;
    __syncthreads();

    const unsigned words[] = {sample.x, sample.y, sample.z, sample.w};
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        atomicAdd(&team.tallies[BF16 - 1][words[i] >> 7 & 0xff], 1u);
        atomicAdd(&team.tallies[F32 - 1][words[i] >> 23 & 0xff], 1u);
        atomicAdd(&team.even_bytes[words[i] >> 2 & 31], 1u);
        atomicAdd(&team.even_bytes[words[i] >> 18 & 31], 1u);
    }
    __syncthreads();

    // The other kinds' symbols are parts of those.
    const unsigned halves = team.tallies[BF16 - 1][me] += team.tallies[F32 - 1][me];
    if (halves > 0) {
        atomicAdd(&team.tallies[F16 - 1][me >> 3], halves);
        atomicAdd(&team.tallies[E5M2 - 1][me >> 3], halves);
        atomicAdd(&team.tallies[E4M3 - 1][me >> 4], halves);
    }
    if (me < 32) {
        atomicAdd(&team.tallies[E5M2 - 1][me], team.even_bytes[me]);
        atomicAdd(&team.tallies[E4M3 - 1][me >> 1], team.even_bytes[me]);
    }
    __syncthreads();
}

// Puts each kind's commonest symbols in its header.
INLINE void rank_symbols(Surveyor& team) {
    const unsigned me = threadIdx.x;
    if (me == 0) team.best = BLOCK << 8;
#pragma unroll 1
    for (unsigned kind = 0; kind < KINDS; kind++) {
        const unsigned tally = team.tallies[kind][me];
        // The lowest symbols fill the places that a sample with few leaves.
        if (tally > 0 || me < SYMBOLS) {
            team.candidates[kind][atomicAdd(&team.candidate_count[kind], 1u)] = tally << 8 | me;
        }
    }
    __syncthreads();

#pragma unroll 1
    for (unsigned kind = 0; kind < KINDS; kind++) {
        // Weights have few candidates, so each kind starts in another row of threads.
        const unsigned mine = (me + kind * ROW) % THREADS, count = team.candidate_count[kind];
        if (mine >= count) continue;
        const unsigned candidate = team.candidates[kind][mine];
        unsigned rank = 0;
#pragma unroll 4
        for (unsigned other = 0; other < count && rank < SYMBOLS; other++) {
            rank += team.candidates[kind][other] > candidate;
        }
        if (rank < SYMBOLS) {
            at<Byte>(&team.headers[kind], 1 + rank) = Byte(candidate);
            atomicAdd(&team.taken[kind][rank / 3], candidate >> 8);
        }
    }
    __syncthreads();
}

// The kind that the sample suits best, or `ZEROS` if it suits none.
INLINE unsigned choose_kind(Surveyor& team) {
    const unsigned me = threadIdx.x;
    if (me < KINDS) {
        const unsigned kind = me + 1;
        at<Byte>(&team.headers[me], 0) = Byte(kind);
        unsigned left = format_of(team.headers[me]).values;
        Counts escapes = 0;
#pragma unroll
        for (unsigned level = 0; level < LEVELS; level++) {
            left -= team.taken[me][level] * (BLOCK / SWEEP);
            escapes |= Word(left) << 16 * level;
        }
        atomicMin(&team.best, format_of(with_escapes(team.headers[me], escapes)).len << 8 | kind);
    }
    __syncthreads();
    return team.best & 0xff;
}

// This thread's escapes, and above them whether it saw a bit that is set.
template <unsigned WIDTH>
INLINE Counts count_escapes(const Surveyor& team, const Byte* plain) {
    // Loads in flight keep the memory busy. No byte of `counts` passes 128.
    constexpr unsigned AHEAD = 4;
    unsigned counts = 0, bits = 0;
#pragma unroll 1
    for (unsigned first = threadIdx.x * 16; first < BLOCK; first += AHEAD * SWEEP) {
        uint4 held[AHEAD];
#pragma unroll
        for (unsigned i = 0; i < AHEAD; i++) held[i] = at<uint4>(plain, first + i * SWEEP);
#pragma unroll
        for (unsigned i = 0; i < AHEAD; i++) {
            const unsigned words[] = {held[i].x, held[i].y, held[i].z, held[i].w};
#pragma unroll
            for (unsigned word = 0; word < 4; word++) {
                bits |= words[word];
                // In FP8 the lowest bit of this byte isn't the sign, but it is extra anyway.
#pragma unroll
                for (unsigned end = WIDTH; end <= 4; end += WIDTH) {
                    const unsigned top = end == 1 ? words[word] << 1 : words[word] >> (8 * end - 9);
                    counts += team.escapes[top & 0xff];
                }
            }
        }
    }
    return widened(counts) | Word(bits != 0) << 16 * LEVELS;
}

INLINE uint4 survey_block(Surveyor& team, const Byte* plain) {
    const uint4 as_it_is = make_uint4(PLAIN, 0, 0, 0);
    tally_sample(team, plain);
    rank_symbols(team);
    const unsigned kind = choose_kind(team);
    if (kind == ZEROS) return as_it_is;

    uint4 header = team.headers[kind - 1];
    const Format format = format_of(header);
    team.escapes[threadIdx.x] = escapes_in(codes_of(header, threadIdx.x >> format.extra));
    __syncthreads();
    const Counts own = format.width == 2   ? count_escapes<2>(team, plain)
                       : format.width == 4 ? count_escapes<4>(team, plain)
                                           : count_escapes<1>(team, plain);
    Counts total = 0;
    sum_before(own, total, team.rows);
    if (count_of(total, LEVELS) == 0) return make_uint4(ZEROS, 0, 0, 0);
    header = with_escapes(header, total);
    return format_of(header).len < BLOCK ? header : as_it_is;
}

extern "C" __global__ void __launch_bounds__(THREADS) codec_survey(const Survey survey) {
    __shared__ Surveyor team;
#pragma unroll 1
    for (Word block = blockIdx.x; block < survey.blocks; block += gridDim.x) {
        const uint4 header = survey_block(team, survey.plain + block * BLOCK);
        if (threadIdx.x == 0) survey.headers[block] = header;
    }
}
