// What a row cache keeps in device memory, and the kernels' argument.

// All zeros at first.
struct Books {
    // How many indices there have been, with the latest call and before it.
    Word ticks, base;
    Word generation;
    Word calls, hits, misses, bytes, last_bytes;
    // How many slots hold a row. They are the first ones.
    unsigned filled;
    unsigned last_hits, last_misses;
    // Either means that a slot may lack the bytes that the books promise.
    unsigned is_unfinished, is_damaged;
};

// Where a block lies among the stored bytes. One of the length `BLOCK` is plain, and may end early
// if it is the last.
struct alignas(16) StoredBlock {
    Word start;
    unsigned len, first_extent;
};

// The stored bytes before `end` that no earlier extent has lie at their offset plus `bias`.
struct alignas(16) Extent {
    Word end, bias;
};

// In a row's place: the latest call that named the row didn't find it.
constexpr unsigned MISSED = 1u << 31;
constexpr unsigned NO_ROW = ~0u;

struct RowCall {
    const void* indices;
    Byte* out;
    Books* books;
    // For each row, the number of the latest index that named it, from 1, over all calls.
    Word* stamps;
    // For each row, its slot from 1 or else 0, and `MISSED`.
    unsigned* places;
    // The rows that the latest call didn't find.
    unsigned* missing;
    const StoredBlock* blocks;
    const Extent* extents;
    // The rows that have slots, the least recently used first.
    unsigned* order;
    Byte* slot_bytes;
    // Pinned memory: seven statistics, and an index out of range with a flag for damage.
    Word *tally, *mishaps;
    Word row_len;
    // It changes whenever the slots do.
    Word generation;
    unsigned count, rows, slots;
    // The most blocks that a row touches.
    unsigned row_blocks;
    unsigned is_wide, skips_negative;
};

INLINE long long index_at(const RowCall& call, unsigned position) {
    if (call.is_wide) return static_cast<const long long*>(call.indices)[position];
    return static_cast<const int*>(call.indices)[position];
}

INLINE bool is_row(const RowCall& call, long long index) { return Word(index) < call.rows; }

INLINE bool is_skipped(const RowCall& call, long long index) {
    return index == -1 && call.skips_negative;
}

// Null if the row has none.
INLINE Byte* slot_at(const RowCall& call, unsigned place) {
    const unsigned slot = place & ~MISSED;
    return slot == 0 ? nullptr : call.slot_bytes + (slot - 1) * call.row_len;
}
