// The forwarder's hipRTC. It answers with our PTX for the source, as nvcc made it, so the card runs
// the very kernels of the CUDA backend and needs no compiler beside its driver.

#include <stdlib.h>
#include <string.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

// Each file's name, its text and its PTX, and then an empty name. `xtask/src/hip.rs` writes it.
extern "C" const char KERNEL_FILES[];

namespace {

enum Result { SUCCESS = 0, OUT_OF_MEMORY = 1, INVALID_PROGRAM = 4, COMPILATION = 6 };

struct Program {
    const char *ptx;
};

const char LOG[] = "error: the forwarder has no PTX for this source; build it again";

const char *after(const char *string) { return string + strlen(string) + 1; }

const char *ptx_of(const char *file, const char *text) {
    for (const char *it = KERNEL_FILES; *it; it = after(after(after(it)))) {
        if (!strcmp(it, file) && !strcmp(after(it), text)) return after(after(it));
    }
    return nullptr;
}

} // namespace

EXPORT const char *hiprtcGetErrorString(Result) { return "the forwarder's compiler failed"; }

EXPORT Result hiprtcCreateProgram(Program **result, const char *text, const char *file, int,
                                  const char **, const char **) {
    *result = static_cast<Program *>(malloc(sizeof(Program)));
    if (!*result) return OUT_OF_MEMORY;
    (*result)->ptx = ptx_of(file, text);
    return SUCCESS;
}

EXPORT Result hiprtcCompileProgram(Program *program, int, const char **) {
    return program->ptx ? SUCCESS : COMPILATION;
}

EXPORT Result hiprtcGetProgramLogSize(Program *program, size_t *len) {
    *len = program->ptx ? 0 : strlen(LOG);
    return SUCCESS;
}

EXPORT Result hiprtcGetProgramLog(Program *program, char *log) {
    if (!program->ptx) memcpy(log, LOG, strlen(LOG));
    return SUCCESS;
}

// The driver takes PTX with its NUL.
EXPORT Result hiprtcGetCodeSize(Program *program, size_t *len) {
    if (!program->ptx) return INVALID_PROGRAM;
    *len = strlen(program->ptx) + 1;
    return SUCCESS;
}

EXPORT Result hiprtcGetCode(Program *program, char *code) {
    if (!program->ptx) return INVALID_PROGRAM;
    strcpy(code, program->ptx);
    return SUCCESS;
}

EXPORT Result hiprtcDestroyProgram(Program **program) {
    free(*program);
    return SUCCESS;
}
