// hipRTC, modules and launches. A program's code is the name of its file, and the device that was
// current when it was compiled.

#include "stand_in.h"

#include <hip/hiprtc.h>
#include <stdio.h>
#include <xmmintrin.h>

#include "kernels.h"

typedef struct ihipModule_t {
    char file[64];
    int device;
} Code;

struct _hiprtcProgram {
    Code code;
    bool is_compiled;
    char log[256];
};

struct ihipModuleSymbol_t {
    Code code;
    Prepare kernel;
};

const char *hiprtcGetErrorString(hiprtcResult code) {
    return code == HIPRTC_ERROR_COMPILATION ? "HIPRTC_ERROR_COMPILATION" : "another error";
}

hiprtcResult hiprtcCreateProgram(hiprtcProgram *result, const char *text, const char *file,
                                 int count, const char **texts, const char **names) {
    if (!result || !text || !*text || !file || (count && !(texts && names))) {
        return HIPRTC_ERROR_INVALID_INPUT;
    }
    *result = new_zeroed(sizeof **result);
    snprintf((*result)->code.file, sizeof(*result)->code.file, "%s", file);
    return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int count, const char **options) {
    if (count && !options) return HIPRTC_ERROR_INVALID_INPUT;
    hipError_t refusal;
    const char *file = program->code.file;
    if (is_refused(__func__, &refusal) || settings.bad_compiler || !find_kernel(file, NULL)) {
        snprintf(program->log, sizeof program->log,
                 "warning: this isn't the cause\n%s:1:1: error: the stand-in refuses it\n", file);
        return HIPRTC_ERROR_COMPILATION;
    }
    program->code.device = current_device;
    program->is_compiled = true;
    return HIPRTC_SUCCESS;
}

// As in HIP, the log's length leaves a NUL out, and none is written.
hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram program, size_t *len) {
    *len = strlen(program->log);
    return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcGetProgramLog(hiprtcProgram program, char *log) {
    memcpy(log, program->log, strlen(program->log));
    return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcGetCodeSize(hiprtcProgram program, size_t *len) {
    *len = sizeof(Code);
    return program->is_compiled ? HIPRTC_SUCCESS : HIPRTC_ERROR_INVALID_PROGRAM;
}

hiprtcResult hiprtcGetCode(hiprtcProgram program, char *code) {
    memcpy(code, &program->code, sizeof(Code));
    return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcDestroyProgram(hiprtcProgram *program) {
    free(*program);
    return HIPRTC_SUCCESS;
}

// The two devices take each other's code no more than cards of different kinds do.
static hipError_t load(hipModule_t *result, const void *image) {
    Code code;
    memcpy(&code, image, sizeof code);
    if (code.device != current_device) return hipErrorNoBinaryForGpu;
    *result = memcpy(new_zeroed(sizeof code), &code, sizeof code);
    return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t *result, const void *image) { ANSWER(load(result, image)); }

static hipError_t get_function(hipFunction_t *result, const Code *code, const char *name) {
    Prepare kernel = find_kernel(code->file, name);
    if (!kernel) return hipErrorNotFound;
    *result = new_zeroed(sizeof **result);
    **result = (struct ihipModuleSymbol_t){*code, kernel};
    return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t *result, hipModule_t module, const char *name) {
    ANSWER(get_function(result, module, name));
}

// A card faults on an address that isn't its own, such as the host's for pinned memory.
static void *resolve_on_device(const void *start, size_t len, void *context) {
    Reach *reach = context;
    const Region *region = containing(&regions, start);
    if (!region || region->kind == HOST) reach->code = hipErrorIllegalAddress;
    return resolve(start, len, reach);
}

static void run(hipStream_t stream, hipError_t status, void *data) {
    (void)stream, (void)status;
    Prepared *prepared = data;
    enum { EXACT = 0x1f80, FLUSHING = 0x9fc0 };
    _mm_setcsr(settings.no_subnormals ? FLUSHING : EXACT);
    prepared->run(prepared);
    _mm_setcsr(EXACT);
    free(prepared);
}

static hipError_t launch(hipFunction_t function, Launch shape, hipStream_t stream, void **arguments) {
    if (function->code.device != current_device) return hipErrorInvalidDevice;
    if (!shape.blocks[0] || !shape.blocks[1] || !arguments) return hipErrorInvalidValue;
    const char *file = function->code.file;
    if (settings.wrong_copies && !strcmp(file, "copy_spans.cu")) shape.threads--;
    if (settings.wrong_sums && !strcmp(file, "fingerprint.cu")) shape.threads--;

    Reach reach = begin_reach(stream);
    shape.resolve = resolve_on_device, shape.context = &reach;
    lock_regions();
    Prepared *prepared = function->kernel(&shape, arguments);
    unlock_regions(hipSuccess);
    bool is_lost = (reach.is_of_peer && settings.lossy_peers) ||
                   (settings.idle_coder && !strcmp(file, "codec.cu"));
    hipError_t code = reach.code || is_lost ? reach.code : queue_kernel(stream, run, prepared);
    if (code || is_lost) free(prepared);
    return code;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned threads, unsigned threads_y, unsigned threads_z,
                                 unsigned shared, hipStream_t stream, void **arguments,
                                 void **extra) {
    bool is_plain = z == 1 && threads_y == 1 && threads_z == 1 && !shared && !extra;
    Launch shape = {.blocks = {x, y}, .threads = threads};
    ANSWER(is_plain ? launch(function, shape, stream, arguments) : hipErrorNotSupported);
}
