// Reads the missing rows from pinned memory, and writes each to its leader's place in `out` and to
// its slot. A team takes the part of one row that lies in one block.

// The link is fastest when neighbouring threads read whole lines.
constexpr unsigned LINE = 128;

// Loads a range of a block's stored bytes to the same offsets in shared memory. It starts at a
// multiple of 16.
INLINE void load_stored(
    Expander& team, const Extent* extents, const StoredBlock& block, unsigned from, unsigned to) {
    constexpr unsigned SWEEPS = BLOCK / SWEEP + 1;
    // It wraps around in the threads that come before the range.
    const unsigned first = from + threadIdx.x * 16 - unsigned(block.start + from) % LINE;
    const Extent* next = extents + block.first_extent;
    Extent extent = *next;
    // Every load is issued before the first is used.
    uint4 held[SWEEPS] = {};
#pragma unroll
    for (unsigned i = 0; i < SWEEPS; i++) {
        const unsigned offset = first + i * SWEEP;
        if (offset < from || offset >= to) continue;
        const Word stored = block.start + offset;
#pragma unroll 1
        while (stored >= extent.end) extent = *++next;
        held[i] = *reinterpret_cast<const uint4*>(stored + extent.bias);
    }
#pragma unroll
    for (unsigned i = 0; i < SWEEPS; i++) {
        const unsigned offset = first + i * SWEEP;
        if (offset >= from && offset < to) team.bytes[offset / 16] = held[i];
    }
    __syncthreads();
}

// Writes those of a block's 16 bytes at `offset` that lie in a range, which starts at `target`.
INLINE void put_values(Byte* target, unsigned from, unsigned to, unsigned offset, uint4 values) {
    const Word address = Word(target) + offset - from;
    if (address % 16 == 0 && offset >= from && offset + 16 <= to) {
        *reinterpret_cast<uint4*>(address) = values;
        return;
    }
#pragma unroll 1
    for (unsigned word = 0; word < 16; word += 4) {
        if (address % 4 == 0 && offset + word >= from && offset + word + 4 <= to) {
            *reinterpret_cast<unsigned*>(address + word) = values.x;
        } else {
#pragma unroll
            for (unsigned i = 0; i < 4; i++) {
                if (offset + word + i < from || offset + word + i >= to) continue;
                *reinterpret_cast<Byte*>(address + word + i) = Byte(values.x >> 8 * i);
            }
        }
        values = make_uint4(values.y, values.z, values.w, 0);
    }
}

// What shared memory holds of a block, if not planes of values of that width.
constexpr unsigned AS_IT_IS = 0, ONLY_ZEROS = 8;

// Decodes a block that has been loaded, and says what that has left. A damaged one gives zeros.
INLINE unsigned decode_loaded(const RowCall& call, Expander& team, unsigned len) {
    const uint4 header = team.bytes[0];
    const Format format = format_of(header);
    if (format.len == len && kind_of(header) == ZEROS) return ONLY_ZEROS;
    if (format.len == len && decode_block(team, header, format)) return format.width;
    if (threadIdx.x == 0) call.books->is_damaged = 1;
    return ONLY_ZEROS;
}

// With the registers of four teams to a multiprocessor, the loads in flight would be spilled.
constexpr unsigned FETCHERS_AT_ONCE = TEAMS_AT_ONCE < 3 ? TEAMS_AT_ONCE : 3;

extern "C" __global__ void __launch_bounds__(THREADS, FETCHERS_AT_ONCE)
    rows_fetch(const RowCall call) {
    __shared__ Expander team;
    team.steps[threadIdx.x] = step_of(threadIdx.x);
    const Word parts = Word(call.books->last_misses) * call.row_blocks;
#pragma unroll 1
    for (Word part = blockIdx.x; part < parts; part += gridDim.x) {
        const unsigned row = call.missing[part / call.row_blocks];
        const Word start = row * call.row_len, end = start + call.row_len;
        const Word number = start / BLOCK + part % call.row_blocks, block_at = number * BLOCK;
        if (block_at >= end) continue;
        const unsigned from = start > block_at ? unsigned(start - block_at) : 0;
        const unsigned to = end < block_at + BLOCK ? unsigned(end - block_at) : BLOCK;

        const StoredBlock block = call.blocks[number];
        const bool is_plain = block.len == BLOCK;
        if (threadIdx.x == 0) {
            atomicAdd(&call.books->last_bytes, Word(is_plain ? to - from : block.len));
        }
        load_stored(
            team, call.extents, block, is_plain ? from / 16 * 16 : 0, is_plain ? to : block.len);
        const unsigned form = is_plain ? AS_IT_IS : decode_loaded(call, team, block.len);
        __syncthreads();

        const Word in_row = block_at + from - start;
        const Word leader = call.stamps[row] - call.books->base - 1;
        Byte* const out = call.out + leader * call.row_len + in_row;
        Byte* const slot = slot_at(call, call.places[row]);
#pragma unroll 1
        for (unsigned offset = from / 16 * 16 + threadIdx.x * 16; offset < to; offset += SWEEP) {
            uint4 values = make_uint4(0, 0, 0, 0);
            if (form == AS_IT_IS) values = team.bytes[offset / 16];
            if (form == 1) values = values_at<1>(team, offset);
            if (form == 2) values = values_at<2>(team, offset);
            if (form == 4) values = values_at<4>(team, offset);
            put_values(out, from, to, offset, values);
            if (slot) put_values(slot + in_row, from, to, offset, values);
        }
        __syncthreads();
    }
}
