// Allocations, pinned host memory, and the checks on copies.

#include "stand_in.h"

#include <sys/mman.h>
#include <unistd.h>

static hipError_t get_info(size_t *free_bytes, size_t *total) {
    static int crowd;
    if (settings.crowded && crowd < 40) {
        crowd++;
        used[current_device] += 64 << 20;
    }
    if (free_bytes) *free_bytes = DEVICE_BYTES - used[current_device];
    if (total) *total = DEVICE_BYTES;
    return hipSuccess;
}

hipError_t hipMemGetInfo(size_t *free_bytes, size_t *total) {
    ANSWER_LOCKED(get_info(free_bytes, total));
}

static hipError_t allocate(void **result, size_t len) {
    if (!result) return hipErrorInvalidValue;
    *result = NULL;
    if (!len) return hipSuccess;
    if (len > DEVICE_BYTES - used[current_device]) return hipErrorOutOfMemory;
    Region *region = new_shadowed(ALLOCATION, len, PROT_READ | PROT_WRITE);
    if (!region) return hipErrorOutOfMemory;
    used[current_device] += whole_pages(len);
    *result = region->start;
    return hipSuccess;
}

hipError_t hipMalloc(void **result, size_t len) { ANSWER_LOCKED(allocate(result, len)); }

static hipError_t deallocate(void *start) {
    if (!start) return hipSuccess;
    wait_for_streams(current_device);
    lock_regions();
    Region *region = starting_at(&regions, start, ALLOCATION);
    if (!region) return unlock_regions(hipErrorInvalidValue);
    if (region->file >= 0) {
        check_is_closed(region);
        close(region->file);
    }
    used[region->device] -= whole_pages(region->len);
    delete_shadowed(region);
    return unlock_regions(hipSuccess);
}

hipError_t hipFree(void *start) { ANSWER(deallocate(start)); }

static hipError_t get_range(void **start, size_t *len, void *address) {
    Region *region = containing(&regions, address);
    if (region && region->kind == RESERVATION) region = containing(&pieces, address);
    if (!region) return hipErrorNotFound;
    if (start) *start = region->start;
    if (len) *len = region->len;
    return hipSuccess;
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t *start, size_t *len, hipDeviceptr_t address) {
    ANSWER_LOCKED(get_range(start, len, address));
}

static hipError_t pin(char *host, size_t len, bool owned, bool portable) {
    if (!host || !len || len > SIZE_MAX / 4) return hipErrorInvalidValue;
    if (overlaps(&regions, host, len)) return hipErrorHostMemoryAlreadyRegistered;
    size_t offset = (uintptr_t)host % PAGE;
    // It fails if any page isn't mapped.
    if (msync(host - offset, offset + len, MS_ASYNC)) return hipErrorInvalidValue;
    char *view =
        mmap(NULL, offset + len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (view == MAP_FAILED) return hipErrorOutOfMemory;
    Region *region = insert(&regions, HOST, host, len, host);
    region->on_device = insert(&regions, HOST_ON_DEVICE, view + offset, len, host);
    region->owned = owned;
    region->portable = region->on_device->portable = portable;
    return hipSuccess;
}

static hipError_t unpin(void *host, bool owned) {
    wait_for_streams(current_device);
    lock_regions();
    Region *region = starting_at(&regions, host, HOST);
    if (!region || region->owned != owned) {
        return unlock_regions(owned ? hipErrorInvalidValue : hipErrorHostMemoryNotRegistered);
    }
    size_t offset = (uintptr_t)host % PAGE;
    munmap(region->on_device->start - offset, offset + region->len);
    if (owned) munmap(host, region->len);
    erase(&regions, region->on_device);
    erase(&regions, region);
    return unlock_regions(hipSuccess);
}

hipError_t hipHostRegister(void *host, size_t len, unsigned flags) {
    bool is_known = !(flags & ~(unsigned)(hipHostRegisterPortable | hipHostRegisterMapped));
    bool portable = flags & hipHostRegisterPortable;
    ANSWER_LOCKED(is_known ? pin(host, len, false, portable) : hipErrorInvalidValue);
}

hipError_t hipHostUnregister(void *host) { ANSWER(unpin(host, false)); }

static hipError_t allocate_pinned(void **result, size_t len) {
    if (!result) return hipErrorInvalidValue;
    *result = NULL;
    if (!len) return hipSuccess;
    char *host = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (host == MAP_FAILED) return hipErrorOutOfMemory;
    hipError_t code = pin(host, len, true, true);
    if (code) munmap(host, len);
    else *result = host;
    return code;
}

hipError_t hipHostMalloc(void **result, size_t len, unsigned flags) {
    (void)flags;
    ANSWER_LOCKED(allocate_pinned(result, len));
}

hipError_t hipHostFree(void *host) { ANSWER(host ? unpin(host, true) : hipSuccess); }

static hipError_t get_device_pointer(void **result, char *host, unsigned flags) {
    Region *region = containing(&regions, host);
    if (!result || flags || !region || region->kind != HOST) return hipErrorInvalidValue;
    *result = region->on_device->start + (host - region->start);
    return hipSuccess;
}

hipError_t hipHostGetDevicePointer(void **result, void *host, unsigned flags) {
    ANSWER_LOCKED(get_device_pointer(result, host, flags));
}

Reach begin_reach(hipStream_t stream) {
    int device = device_of(stream);
    return (Reach){.device = device, .code = device == current_device ? 0 : hipErrorInvalidHandle};
}

char *resolve(const char *start, size_t len, Reach *reach) {
    Region *region = containing(&regions, start);
    if (!region) {
        reach->is_pageable = true;
        return (char *)start;
    }
    if (!reach->code && !holds(region, start, len)) reach->code = hipErrorInvalidValue;
    if (!reach->code && region->kind == RESERVATION) {
        reach->code = check_access(start, len, reach->device);
    }
    bool is_on_host = region->kind == HOST || region->kind == HOST_ON_DEVICE;
    if (region->device != reach->device) {
        if (!is_on_host) reach->is_of_peer = true;
        else if (!region->portable && !reach->code) reach->code = hipErrorIllegalAddress;
    }
    region->touched = true;
    return region->bytes + (start - region->start);
}

static hipError_t copy(void *to, const void *from, size_t len, hipStream_t stream) {
    if (!len) return hipSuccess;
    Reach reach = begin_reach(stream);
    lock_regions();
    to = resolve(to, len, &reach);
    from = resolve(from, len, &reach);
    unlock_regions(hipSuccess);
    if (reach.code) return reach.code;
    if (!to || !from) return hipErrorInvalidValue;
    if (reach.is_of_peer && settings.lossy_peers) return hipSuccess;
    return queue_copy(stream, to, from, len, reach.is_pageable);
}

hipError_t hipMemcpyAsync(void *to, const void *from, size_t len, hipMemcpyKind kind,
                          hipStream_t stream) {
    bool is_known = (unsigned)kind <= hipMemcpyDefault;
    ANSWER(is_known ? copy(to, from, len, stream) : hipErrorInvalidMemcpyDirection);
}

static hipError_t fill(void *to, int byte, size_t len, hipStream_t stream) {
    if (!len) return hipSuccess;
    Reach reach = begin_reach(stream);
    lock_regions();
    to = resolve(to, len, &reach);
    unlock_regions(hipSuccess);
    if (reach.code) return reach.code;
    if (reach.is_pageable || reach.is_of_peer) return hipErrorInvalidValue;
    return queue_fill(stream, to, byte, len);
}

hipError_t hipMemsetAsync(void *to, int byte, size_t len, hipStream_t stream) {
    ANSWER(fill(to, byte, len, stream));
}
