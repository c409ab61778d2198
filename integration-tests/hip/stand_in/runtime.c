// Settings, errors and devices.

#include "stand_in.h"

#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

struct Settings settings;
_Thread_local int current_device;
_Atomic bool is_in_use[DEVICES];
static _Thread_local hipError_t last_error;
static bool is_forked;
static atomic_bool is_torn_down;

typedef struct Failure {
    struct Failure *next;
    int code;
    char function[];
} Failure;

static pthread_mutex_t failures_lock = PTHREAD_MUTEX_INITIALIZER;
static Failure *failures;

void *new_zeroed(size_t size) {
    void *memory = calloc(1, size);
    if (!memory) abort();
    return memory;
}

static void read_quirks(const char *list) {
    char *copy = strdup(list), *rest = copy;
    for (char *name; (name = strtok_r(rest, ", ", &rest));) {
        if (!strcmp(name, "equal-pieces")) settings.equal_pieces = true;
        else if (!strcmp(name, "keeps-memory")) settings.keeps_memory = true;
        else if (!strcmp(name, "crowded")) settings.crowded = true;
        else if (!strcmp(name, "no-crossing")) settings.no_crossing = true;
        else if (!strcmp(name, "no-ipc")) settings.no_ipc = true;
        else if (!strcmp(name, "no-peers")) settings.no_peers = true;
        else if (!strcmp(name, "lossy-peers")) settings.lossy_peers = true;
        else if (!strcmp(name, "gfx12")) settings.gfx12 = true;
        else if (!strcmp(name, "slow-exit")) settings.slow_exit = true;
        else if (!strcmp(name, "bad-compiler")) settings.bad_compiler = true;
        else if (!strcmp(name, "wrong-copies")) settings.wrong_copies = true;
        else if (!strcmp(name, "wrong-sums")) settings.wrong_sums = true;
        else if (!strcmp(name, "idle-coder")) settings.idle_coder = true;
        else if (!strcmp(name, "no-subnormals")) settings.no_subnormals = true;
        else {
            // A misspelt quirk would let its test pass without testing anything.
            fprintf(stderr, "HIP_STAND_IN_QUIRKS: there is no quirk %s\n", name);
            abort();
        }
    }
    free(copy);
}

static void note_fork(void) { is_forked = true; }

static void tear_down(void) {
    is_torn_down = true;
    if (settings.slow_exit) usleep(100000);
}

static void start(void) {
    const char *version = getenv("HIP_STAND_IN_VERSION"), *quirks = getenv("HIP_STAND_IN_QUIRKS");
    const char *visible = getenv("HIP_VISIBLE_DEVICES");
    settings.version = version && *version ? atoi(version) : 70000000;
    settings.no_device = visible && (!*visible || !strcmp(visible, "-1"));
    if (quirks) read_quirks(quirks);
    pthread_atfork(NULL, NULL, note_fork);
    atexit(tear_down);
}

void standInFailNext(const char *function, int code) {
    Failure *failure = new_zeroed(sizeof *failure + strlen(function) + 1), **link = &failures;
    failure->code = code;
    strcpy(failure->function, function);
    pthread_mutex_lock(&failures_lock);
    while (*link) link = &(*link)->next;
    *link = failure;
    pthread_mutex_unlock(&failures_lock);
}

static bool take_failure(const char *function, hipError_t *code) {
    pthread_mutex_lock(&failures_lock);
    Failure **link = &failures;
    while (*link && strcmp((*link)->function, function)) link = &(*link)->next;
    Failure *failure = *link;
    if (failure) *link = failure->next;
    pthread_mutex_unlock(&failures_lock);
    if (!failure) return false;
    *code = (hipError_t)failure->code;
    free(failure);
    return true;
}

bool is_refused(const char *function, hipError_t *code) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    if (is_torn_down) {
        fprintf(stderr, "%s was called after the runtime's teardown\n", function);
        abort();
    }
    // A forked child has none of the streams' threads, and may have inherited a held lock.
    *code = hipErrorNotInitialized;
    if (is_forked || take_failure(function, code)) return true;
    *code = hipErrorNoDevice;
    return settings.no_device && strcmp(function, "hipRuntimeGetVersion");
}

hipError_t remember(hipError_t code) {
    if (code != hipSuccess && code != hipErrorNotReady) last_error = code;
    return code;
}

hipError_t hipGetLastError(void) {
    hipError_t code = last_error;
    last_error = hipSuccess;
    return code;
}

const char *hipGetErrorString(hipError_t code) {
    switch ((int)code) {
    case hipSuccess: return "no error";
    case hipErrorInvalidValue: return "invalid argument";
    case hipErrorOutOfMemory: return "out of memory";
    case hipErrorNotInitialized: return "initialization error";
    case hipErrorInvalidDevicePointer: return "invalid device pointer";
    case hipErrorNoDevice: return "no ROCm-capable device is detected";
    case hipErrorInvalidDevice: return "invalid device ordinal";
    case hipErrorInvalidContext: return "invalid device context";
    case hipErrorInvalidHandle: return "invalid resource handle";
    case hipErrorNotFound: return "named symbol not found";
    case hipErrorNotReady: return "device not ready";
    case hipErrorIllegalAddress: return "an illegal memory access was encountered";
    case hipErrorPeerAccessAlreadyEnabled: return "peer access is already enabled";
    case hipErrorHostMemoryAlreadyRegistered:
        return "part or all of the requested memory range is already mapped";
    case hipErrorHostMemoryNotRegistered:
        return "pointer does not correspond to a registered memory region";
    case hipErrorLaunchFailure: return "unspecified launch failure";
    case hipErrorNotSupported: return "operation not supported";
    default: return "unknown error";
    }
}

static hipError_t give(int *result, int value) {
    if (!result) return hipErrorInvalidValue;
    *result = value;
    return hipSuccess;
}

hipError_t hipInit(unsigned flags) { ANSWER(flags ? hipErrorInvalidValue : hipSuccess); }

hipError_t hipRuntimeGetVersion(int *version) { ANSWER(give(version, settings.version)); }

hipError_t hipGetDeviceCount(int *count) {
    give(count, 0);
    ANSWER(give(count, DEVICES));
}

hipError_t hipGetDevice(int *device) { ANSWER(give(device, current_device)); }

hipError_t hipSetDevice(int device) {
    ANSWER(is_device(device) ? give(&current_device, device) : hipErrorInvalidDevice);
}

static hipError_t get_name(char *name, int len, int device) {
    if (!is_device(device)) return hipErrorInvalidDevice;
    if (!name || len <= 0) return hipErrorInvalidValue;
    snprintf(name, (size_t)len, "CPU stand-in for HIP");
    return hipSuccess;
}

hipError_t hipDeviceGetName(char *name, int len, hipDevice_t device) {
    ANSWER(get_name(name, len, device));
}

static hipError_t get_pci_address(char *address, int len, int device) {
    if (!is_device(device)) return hipErrorInvalidDevice;
    if (!address || len < 13) return hipErrorInvalidValue;
    // In a domain where machines have no device, so that no real card's node is found.
    snprintf(address, (size_t)len, "ffff:%02x:00.0", device);
    return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char *address, int len, int device) {
    ANSWER(get_pci_address(address, len, device));
}

static hipError_t get_attribute(int *value, int attribute, int device) {
    if (!is_device(device)) return hipErrorInvalidDevice;
    if (attribute == hipDeviceAttributeComputeCapabilityMajor)
        return give(value, settings.gfx12 ? 12 : 9);
    bool is_known = attribute == VIRTUAL_MEMORY_ATTRIBUTE && settings.version >= 50400000;
    return is_known ? give(value, 1) : hipErrorInvalidValue;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
    ANSWER(get_attribute(value, (int)attribute, device));
}

hipError_t hipDevicePrimaryCtxGetState(hipDevice_t device, unsigned *flags, int *active) {
    if (flags) *flags = 0;
    ANSWER(is_device(device) ? give(active, is_in_use[device]) : hipErrorInvalidDevice);
}

hipError_t hipDeviceCanAccessPeer(int *can, int device, int peer) {
    bool are_known = is_device(device) && is_device(peer);
    ANSWER(are_known ? give(can, device != peer && !settings.no_peers) : hipErrorInvalidDevice);
}

static hipError_t enable_peer(int peer, unsigned flags) {
    static atomic_bool enabled[DEVICES][DEVICES];
    if (flags) return hipErrorInvalidValue;
    if (!is_device(peer) || peer == current_device || settings.no_peers) {
        return hipErrorInvalidDevice;
    }
    bool was_enabled = atomic_exchange(&enabled[current_device][peer], true);
    return was_enabled ? hipErrorPeerAccessAlreadyEnabled : hipSuccess;
}

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) { ANSWER(enable_peer(peer, flags)); }

static hipError_t exchange_mode(hipStreamCaptureMode *mode) {
    static _Thread_local hipStreamCaptureMode current = hipStreamCaptureModeGlobal;
    if (!mode || (unsigned)*mode > hipStreamCaptureModeRelaxed) return hipErrorInvalidValue;
    hipStreamCaptureMode before = current;
    current = *mode;
    *mode = before;
    return hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
    ANSWER(exchange_mode(mode));
}
