// The kernels' own source as plain C++: as for CUDA if `WAVE` is 32, and else as for HIP.
//
// It is compiled for the thread sanitizer, whose calls before each access `teams.cpp` answers.

#include "language.h"

#include "../../../kernels/gpu/codec.cu"

// The sizes that `arguments.rs` counts on.
static_assert(sizeof(Piece) == 32 && sizeof(Turns) <= 256 && THREADS == 256);

static void grant_ranges(const Survey& it) {
    grant(it.plain, it.blocks * BLOCK, READ);
    grant(it.headers, it.blocks * HEADER, WRITE);
}

static void grant_ranges(const Encoding& it) {
    // Of a plain block, only what is asked for need exist.
    const Piece& last = it.pieces[it.piece_count - 1];
    const Word tail = format_of(last.header).len < BLOCK ? BLOCK : int(it.len) - last.start;
    grant(it.plain, Word(it.piece_count - 1) * BLOCK + tail, READ);
    grant(it.pieces, it.piece_count * sizeof(Piece), READ);
    grant(it.out, it.len, WRITE);
    grant(it.changed, 4, WRITE);
}

static void grant_ranges(const Expansion& it) {
    grant(it.plain, Word(it.blocks) * BLOCK, WRITE);
    grant(it.stored, (it.bases[it.blocks / STARTS_TO_A_BASE] + it.starts[it.blocks]) * 16, READ);
    grant(it.turns, sizeof(Turns), POLL);
    grant(it.damaged, 4, WRITE);
}

template <typename Argument, void KERNEL(Argument)>
static void launch(const void* argument, unsigned teams, Word seed) {
    grant(argument, sizeof(Argument), READ);
    grant_ranges(at<Argument>(argument, 0));
    run([](const void* it) { KERNEL(at<Argument>(it, 0)); }, argument, teams, WAVE, seed);
}

extern "C" void emulate(Word kernel, const void* argument, unsigned teams, Word seed) {
    if (kernel == 0) launch<Survey, codec_survey>(argument, teams, seed);
    if (kernel == 1) launch<Encoding, codec_encode>(argument, teams, seed);
    if (kernel == 2) launch<Expansion, codec_expand>(argument, teams, seed);
}
