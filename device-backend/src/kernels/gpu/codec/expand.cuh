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

template <unsigned WIDTH>
INLINE void write_values(const Expander& team, Byte* plain) {
#pragma unroll 2
    for (unsigned to = threadIdx.x * 16; to < BLOCK; to += SWEEP) {
        at<uint4>(plain, to) = values_at<WIDTH>(team, to);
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
