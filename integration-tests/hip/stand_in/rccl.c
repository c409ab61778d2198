// RCCL's interface, for tests of a process's exit. A communicator has one rank and does no work,
// and closing it takes seconds. Whatever the library's teardown would run into aborts the process.

#include "stand_in.h"

#include <stdatomic.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_USAGE = 5, IN_PROGRESS = 7 };

typedef struct {
    char bytes[128];
} Id;

static atomic_bool is_torn_down, is_closing;

static void tear_down(void) {
    is_torn_down = true;
    usleep(100000);
    if (is_closing) abort();
}

// The real library adds exit handlers on threads of its own, long after it was loaded.
static void finish_joining(void) { atexit(tear_down); }

static void *close_slowly(void *unused) {
    usleep(2500000);
    is_closing = false;
    return unused;
}

int standInIsClosing(void) { return is_closing; }

int ncclGetVersion(int *version) {
    *version = 22800;
    return SUCCESS;
}

int ncclGetUniqueId(Id *id) {
    *id = (Id){0};
    return SUCCESS;
}

const char *ncclGetErrorString(void) { return "the stand-in only joins and closes"; }

int ncclCommInitRankConfig(void **communicator, int size) {
    *communicator = &is_closing;
    return size == 1 ? SUCCESS : INVALID_USAGE;
}

int ncclCommGetAsyncError(void *communicator, int *state) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (is_torn_down || !communicator) abort();
    pthread_once(&once, finish_joining);
    *state = is_closing ? IN_PROGRESS : SUCCESS;
    return SUCCESS;
}

int ncclCommFinalize(void) {
    pthread_t thread;
    is_closing = true;
    if (pthread_create(&thread, NULL, close_slowly, NULL) || pthread_detach(thread)) abort();
    return IN_PROGRESS;
}

int ncclCommAbort(void) {
    is_closing = true;
    close_slowly(NULL);
    return SUCCESS;
}

int ncclCommDestroy(void) { return SUCCESS; }

#define REFUSED(function) \
    int function(void) { return INVALID_USAGE; }

REFUSED(ncclGroupStart)
REFUSED(ncclGroupEnd)
REFUSED(ncclSend)
REFUSED(ncclRecv)
REFUSED(ncclAllReduce)
REFUSED(ncclReduce)
REFUSED(ncclReduceScatter)
REFUSED(ncclAllGather)
REFUSED(ncclBroadcast)
