// The row cache's kernels as plain C++, as `kernels.cpp` has the code's.

#include "language.h"

UNCHECKED void atomicAdd(Word* word, Word it) {
    atomically(reinterpret_cast<unsigned*>(word));
    *word += it;
}

UNCHECKED void atomicMax(Word* word, Word it) {
    atomically(reinterpret_cast<unsigned*>(word));
    if (*word < it) *word = it;
}

#include "../../../kernels/gpu/rows.cu"

// The sizes that `rows/arguments.rs` counts on.
static_assert(sizeof(Books) <= 256 && sizeof(StoredBlock) == 16 && sizeof(Extent) == 16);

static void grant_table(const RowCall& it) {
    const Word len = it.rows * it.row_len, blocks = (len + BLOCK - 1) / BLOCK;
    const StoredBlock& last = it.blocks[blocks - 1];
    const Word stored = last.start + (len % BLOCK == 0 ? last.len : len % BLOCK);
    grant(it.blocks, blocks * sizeof(StoredBlock), READ);
    Word count = 0;
    for (Word start = 0; start < stored; start = it.extents[count++].end) {
        const Extent& extent = it.extents[count];
        const Word rounded = (extent.end - start + 15) / 16 * 16;
        grant(reinterpret_cast<const void*>(start + extent.bias), rounded, READ);
    }
    grant(it.extents, count * sizeof(Extent), READ);
}

template <void KERNEL(RowCall)>
static void launch(const void* argument, unsigned teams, Word seed) {
    run([](const void* it) { KERNEL(at<RowCall>(it, 0)); }, argument, teams, WAVE, seed);
}

extern "C" void emulate(Word kernel, const void* argument, unsigned teams, Word seed) {
    const RowCall& it = at<RowCall>(argument, 0);
    const Access books = kernel == 0 ? WRITE : READ;
    grant(argument, sizeof it, READ);
    grant(it.books, sizeof(Books), WRITE);
    grant(it.indices, Word(it.count) * (it.is_wide ? 8 : 4), READ);
    grant(it.stamps, Word(it.rows) * 8, books);
    grant(it.places, Word(it.rows) * 4, books);
    grant(it.missing, Word(it.rows) * 4, books);
    grant(it.order, Word(it.slots) * 4, books);
    grant(it.mishaps, 2 * 8, WRITE);
    if (kernel == 0) return launch<rows_look_up>(argument, teams, seed);
    grant(it.out, it.count * it.row_len, WRITE);
    grant(it.slot_bytes, it.slots * it.row_len, kernel == 1 ? WRITE : READ);
    grant(it.tally, 7 * 8, WRITE);
    if (kernel == 2) return launch<rows_spread>(argument, teams, seed);
    grant_table(it);
    launch<rows_fetch>(argument, teams, seed);
}
