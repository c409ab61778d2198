// An exported allocation moves into a memfd, which importers open through /proc. An importer's
// mapping holds a lock on the byte whose offset is its process id.

#include "stand_in.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

// What a handle holds.
typedef struct {
    int32_t process, file;
    // The memfd's name. It is random, since process ids and descriptors are both reused.
    char name[56];
} Export;

// The name goes on with the number of the device.
#define PREFIX "hip-stand-in-"

_Static_assert(sizeof(Export) == sizeof(hipIpcMemHandle_t), "a handle has 64 bytes");

static bool share(Region *region, int file) {
    size_t len = whole_pages(region->len);
    if (mmap(region->bytes, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) ==
        MAP_FAILED) {
        return false;
    }
    madvise(region->bytes, len, MADV_DONTFORK);
    return true;
}

static bool write_all(int file, const char *bytes, size_t len) {
    for (ssize_t written; len; bytes += written, len -= (size_t)written) {
        if ((written = write(file, bytes, len)) <= 0) return false;
    }
    return true;
}

static bool move_to_file(Region *region) {
    unsigned long long token[2];
    if (getrandom(token, sizeof token, 0) != sizeof token) return false;
    Export export = {.process = getpid()};
    // It fills the handle, so that every byte of one matters.
    snprintf(export.name, sizeof export.name, PREFIX "%c%020llx%021llx", '0' + region->device,
             token[0], token[1]);
    export.file = memfd_create(export.name, MFD_CLOEXEC);
    if (export.file < 0) return false;
    if (ftruncate(export.file, (off_t)region->len) ||
        (region->touched && !write_all(export.file, region->bytes, region->len)) ||
        !share(region, export.file)) {
        close(export.file);
        return false;
    }
    region->file = export.file;
    memcpy(&region->handle, &export, sizeof export);
    return true;
}

static hipError_t get_handle(hipIpcMemHandle_t *handle, void *start) {
    Region *region = starting_at(&regions, start, ALLOCATION);
    if (region && region->file < 0 && region->touched) {
        // A write during the move would be lost.
        unlock_regions(hipSuccess);
        wait_for_streams(EVERY_DEVICE);
        lock_regions();
        region = starting_at(&regions, start, ALLOCATION);
    }
    if (!handle || !region || settings.no_ipc) return hipErrorInvalidValue;
    if (region->file < 0 && !move_to_file(region)) return hipErrorOutOfMemory;
    *handle = region->handle;
    return hipSuccess;
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *handle, void *start) {
    ANSWER_LOCKED(get_handle(handle, start));
}

static bool leads_to(const char *path, const Export *export) {
    char expected[128], found[128] = {0};
    snprintf(expected, sizeof expected, "/memfd:%s (deleted)", export->name);
    return readlink(path, found, sizeof found - 1) > 0 && !strcmp(found, expected);
}

static int open_file(const Export *export) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", export->process, export->file);
    if (export->name[sizeof export->name - 1] || !leads_to(path, export)) return -1;
    int file = open(path, O_RDWR | O_CLOEXEC);
    // The exporter may have reused the descriptor in between.
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    if (file < 0 || leads_to(path, export)) return file;
    close(file);
    return -1;
}

static hipError_t open_handle(void **result, const hipIpcMemHandle_t *handle, unsigned flags) {
    // The value of hipIpcMemLazyEnablePeerAccess changed, and each version accepts only its own.
    if (!result || flags != (settings.version >= 60000000 ? 1u : 0u)) return hipErrorInvalidValue;
    Export export;
    memcpy(&export, handle, sizeof export);
    if (export.process == getpid()) return hipErrorInvalidContext;
    for (size_t index = 0; index < regions.count; index++) {
        Region *region = regions.at[index];
        if (region->kind == IMPORT && !memcmp(&region->handle, handle, sizeof *handle)) {
            region->opens++;
            *result = region->start;
            return hipSuccess;
        }
    }
    int file = open_file(&export);
    if (file < 0) return hipErrorInvalidDevicePointer;
    int owner = export.name[strlen(PREFIX)] - '0';
    struct flock mark = {.l_type = F_RDLCK, .l_start = getpid(), .l_len = 1};
    if ((settings.no_peers && owner != current_device) || fcntl(file, F_OFD_SETLK, &mark)) {
        close(file);
        return hipErrorInvalidDevice;
    }
    struct stat status;
    Region *region =
        fstat(file, &status) ? NULL : new_shadowed(IMPORT, (size_t)status.st_size, PROT_NONE);
    bool is_shared = region && share(region, file);
    close(file);
    if (!is_shared) {
        if (region) delete_shadowed(region);
        return hipErrorOutOfMemory;
    }
    region->handle = *handle;
    region->device = owner;
    region->opens = 1;
    *result = region->start;
    return hipSuccess;
}

hipError_t hipIpcOpenMemHandle(void **result, hipIpcMemHandle_t handle, unsigned flags) {
    ANSWER_LOCKED(open_handle(result, &handle, flags));
}

static hipError_t close_handle(void *start) {
    Region *region = starting_at(&regions, start, IMPORT);
    if (!region) return hipErrorInvalidValue;
    if (!--region->opens) delete_shadowed(region);
    return hipSuccess;
}

hipError_t hipIpcCloseMemHandle(void *start) { ANSWER_LOCKED(close_handle(start)); }

// A process that is ending drops its locks in no particular order.
static bool is_ending(long process) {
    enum { PF_EXITING = 4 };
    char path[64], line[1024] = {0};
    snprintf(path, sizeof path, "/proc/%ld/stat", process);
    FILE *file = fopen(path, "re");
    if (!file) return true;
    const char *fields = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    unsigned flags;
    return !fields || sscanf(fields, ") %*c %*d %*d %*d %*d %*d %u", &flags) != 1 ||
           flags & PF_EXITING;
}

void check_is_closed(const Region *region) {
    struct flock mark = {.l_type = F_WRLCK};
    if (fcntl(region->file, F_OFD_GETLK, &mark)) abort();
    if (mark.l_type == F_UNLCK || is_ending(mark.l_start)) return;
    fprintf(stderr, "hipFree of an export that process %ld has open\n", (long)mark.l_start);
    abort();
}
