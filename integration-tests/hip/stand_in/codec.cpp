// The coding kernels, on the emulator of their own tests, with wavefronts of 64. Its checks of each
// access are left out, for speed.

#define WAVE 64
#include "codec/gpu/tests/kernels.cpp"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

namespace {

struct Coding : Prepared {
    unsigned kernel, teams;
    union {
        Survey survey;
        Encoding encoding;
        Expansion expansion;
    };
};

void run_coding(const Prepared *prepared) {
    // The emulator runs one launch at a time.
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const auto *it = static_cast<const Coding *>(prepared);
    pthread_mutex_lock(&lock);
    emulate(it->kernel, &it->survey, it->teams, 1);
    pthread_mutex_unlock(&lock);
}

Coding *begin(unsigned kernel, unsigned teams) {
    auto *coding = static_cast<Coding *>(malloc(sizeof(Coding)));
    if (!coding) abort();
    coding->run = run_coding, coding->kernel = kernel, coding->teams = teams;
    return coding;
}

Prepared *prepare_survey(const Launch *launch, void **arguments) {
    Coding *coding = begin(0, launch->blocks[0]);
    auto &it = coding->survey = *static_cast<Survey *>(arguments[0]);
    resolve(launch, it.plain, it.blocks * BLOCK);
    resolve(launch, it.headers, it.blocks * HEADER);
    return coding;
}

Prepared *prepare_encoding(const Launch *launch, void **arguments) {
    Coding *coding = begin(1, launch->blocks[0]);
    auto &it = coding->encoding = *static_cast<Encoding *>(arguments[0]);
    // The last piece may be short.
    resolve(launch, it.plain, Word(it.piece_count - 1) * BLOCK + 1);
    resolve(launch, it.pieces, it.piece_count * sizeof(Piece));
    resolve(launch, it.out, it.len);
    resolve(launch, it.changed, sizeof *it.changed);
    return coding;
}

Prepared *prepare_expansion(const Launch *launch, void **arguments) {
    // One team draws every block. Without the checks, one that waited would never give way.
    Coding *coding = begin(2, 1);
    auto &it = coding->expansion = *static_cast<Expansion *>(arguments[0]);
    const Word stored = it.bases[it.blocks / STARTS_TO_A_BASE] + it.starts[it.blocks];
    resolve(launch, it.plain, Word(it.blocks) * BLOCK);
    resolve(launch, it.stored, stored * 16);
    resolve(launch, it.turns, sizeof(Turns));
    resolve(launch, it.damaged, sizeof *it.damaged);
    return coding;
}

} // namespace

Prepare find_coding_kernel(const char *name) {
    if (!name || !strcmp(name, "codec_survey")) return prepare_survey;
    if (!strcmp(name, "codec_encode")) return prepare_encoding;
    return strcmp(name, "codec_expand") ? nullptr : prepare_expansion;
}
