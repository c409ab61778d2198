// Fills the rows of `out` that the fetch didn't: hits, repeats, and zeros for indices out of range.
// It also tells the host how the call went.

// A team copies so much at a time.
constexpr unsigned TILE = 32768;

// With no source, it writes zeros.
template <typename T>
INLINE void copy_as(Byte* target, const Byte* source, unsigned len) {
    constexpr unsigned AHEAD = 4, STEP = THREADS * sizeof(T);
#pragma unroll 1
    for (unsigned first = threadIdx.x * sizeof(T); first < len; first += AHEAD * STEP) {
        T held[AHEAD] = {};
#pragma unroll
        for (unsigned i = 0; i < AHEAD; i++) {
            if (source && first + i * STEP < len) held[i] = at<T>(source, first + i * STEP);
        }
#pragma unroll
        for (unsigned i = 0; i < AHEAD; i++) {
            if (first + i * STEP < len) at<T>(target, first + i * STEP) = held[i];
        }
    }
}

INLINE void finish(const RowCall& call) {
    Books& books = *call.books;
    const Word hits = books.last_hits, misses = books.last_misses, bytes = books.last_bytes;
    const Word tally[] = {
        books.calls + 1, books.hits + hits, books.misses + misses, books.bytes + bytes,
        hits,            misses,            bytes};
    const bool is_damaged = books.is_damaged;
    books.calls = tally[0], books.hits = tally[1], books.misses = tally[2], books.bytes = tally[3];
    books.is_unfinished = 0;
#pragma unroll
    for (unsigned i = 0; i < 7; i++) call.tally[i] = tally[i];
    if (is_damaged) call.mishaps[1] = 1;
}

extern "C" __global__ void __launch_bounds__(THREADS) rows_spread(const RowCall call) {
    if (blockIdx.x == 0 && threadIdx.x == 0) finish(call);
    const Word tiles = (call.row_len + TILE - 1) / TILE;
#pragma unroll 1
    for (Word part = blockIdx.x; part < call.count * tiles; part += gridDim.x) {
        const unsigned position = unsigned(part / tiles);
        const long long index = index_at(call, position);
        if (is_skipped(call, index)) continue;
        const Word in_row = part % tiles * TILE;
        const Byte* source = nullptr;
        if (is_row(call, index)) {
            const unsigned place = call.places[index];
            const Word leader = call.stamps[index] - call.books->base - 1;
            if (leader >= call.count || (leader == position && (place & MISSED))) continue;
            source = slot_at(call, place);
            source = (source ? source : call.out + leader * call.row_len) + in_row;
        }
        Byte* const target = call.out + position * call.row_len + in_row;
        const unsigned len = call.row_len - in_row < TILE ? unsigned(call.row_len - in_row) : TILE;
        const Word skew = Word(target) | Word(source) | len;
        if (skew % 16 == 0) {
            copy_as<uint4>(target, source, len);
        } else if (skew % 4 == 0) {
            copy_as<unsigned>(target, source, len);
        } else {
            copy_as<Byte>(target, source, len);
        }
    }
}
