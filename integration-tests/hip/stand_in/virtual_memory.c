// Reservations and their pieces. A piece's bytes lie in its reservation's shadow, so physical
// memory is only an entry in the accounts, and can be mapped only once.

#include "stand_in.h"

#include <sys/mman.h>

typedef struct Physical {
    size_t len;
    int device;
    bool was_mapped;
    int holders; // The handle, and the piece.
} Physical;

#define ANSWER_IF_SUPPORTED(work) \
    ANSWER_LOCKED(settings.version < 50400000 ? hipErrorNotSupported : (work))

static bool is_whole_pages(size_t len) { return len && len % PAGE == 0; }

static hipError_t check(const struct AllocationProperties *properties) {
    if (!properties || properties->type != hipMemAllocationTypePinned ||
        properties->requested_handle_type != hipMemHandleTypeNone ||
        properties->location_type != hipMemLocationTypeDevice) {
        return hipErrorInvalidValue;
    }
    return is_device(properties->device) ? hipSuccess : hipErrorInvalidDevice;
}

static hipError_t get_granularity(size_t *result, const void *properties) {
    hipError_t code = result ? check(properties) : hipErrorInvalidValue;
    if (!code) *result = PAGE;
    return code;
}

hipError_t hipMemGetAllocationGranularity(size_t *result, const hipMemAllocationProp *properties,
                                          hipMemAllocationGranularity_flags option) {
    (void)option;
    ANSWER_IF_SUPPORTED(get_granularity(result, properties));
}

static hipError_t reserve(void **result, size_t len) {
    if (!result || !is_whole_pages(len)) return hipErrorInvalidValue;
    Region *region = new_shadowed(RESERVATION, len, PROT_NONE);
    if (!region) return hipErrorOutOfMemory;
    *result = region->start;
    return hipSuccess;
}

hipError_t hipMemAddressReserve(void **result, size_t len, size_t alignment, void *hint,
                                unsigned long long flags) {
    // Several versions of HIP ignore both.
    (void)alignment, (void)hint;
    ANSWER_IF_SUPPORTED(flags ? hipErrorInvalidValue : reserve(result, len));
}

static hipError_t unreserve(void *start, size_t len) {
    Region *region = starting_at(&regions, start, RESERVATION);
    if (!region || region->len != len || overlaps(&pieces, start, len)) return hipErrorInvalidValue;
    for (int device = 0; device < DEVICES; device++) used[device] -= region->kept[device];
    delete_shadowed(region);
    return hipSuccess;
}

hipError_t hipMemAddressFree(void *start, size_t len) {
    ANSWER_IF_SUPPORTED(unreserve(start, len));
}

static hipError_t create(hipMemGenericAllocationHandle_t *result, size_t len,
                         const struct AllocationProperties *properties) {
    hipError_t code = result && is_whole_pages(len) ? check(properties) : hipErrorInvalidValue;
    if (code) return code;
    if (len > DEVICE_BYTES - used[properties->device]) return hipErrorOutOfMemory;
    used[properties->device] += len;
    Physical *memory = new_zeroed(sizeof *memory);
    *memory = (Physical){.len = len, .device = properties->device, .holders = 1};
    *result = (hipMemGenericAllocationHandle_t)memory;
    return hipSuccess;
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *result, size_t len,
                        const hipMemAllocationProp *properties, unsigned long long flags) {
    ANSWER_IF_SUPPORTED(flags ? hipErrorInvalidValue
                              : create(result, len, (const void *)properties));
}

static hipError_t release(Physical *memory) {
    if (!memory) return hipErrorInvalidValue;
    if (!--memory->holders) {
        used[memory->device] -= memory->len;
        free(memory);
    }
    return hipSuccess;
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t memory) {
    ANSWER_IF_SUPPORTED(release((Physical *)memory));
}

static Region *reservation_of(const void *start, size_t len) {
    Region *region = containing(&regions, start);
    return region && region->kind == RESERVATION && holds(region, start, len) ? region : NULL;
}

static hipError_t map(char *start, size_t len, Physical *memory) {
    Region *reservation = reservation_of(start, len);
    if (!reservation || !memory || memory->len != len || (uintptr_t)start % PAGE ||
        overlaps(&pieces, start, len)) {
        return hipErrorInvalidValue;
    }
    if (memory->was_mapped) return hipErrorNotSupported;
    char *bytes = reservation->bytes + (start - reservation->start);
    if (mprotect(bytes, len, PROT_READ | PROT_WRITE)) return hipErrorOutOfMemory;
    insert(&pieces, PIECE, start, len, bytes)->memory = memory;
    memory->was_mapped = true;
    memory->holders++;
    return hipSuccess;
}

hipError_t hipMemMap(void *start, size_t len, size_t offset, hipMemGenericAllocationHandle_t memory,
                     unsigned long long flags) {
    ANSWER_IF_SUPPORTED(offset || flags ? hipErrorInvalidValue
                                        : map(start, len, (Physical *)memory));
}

static bool has_equal_pieces(const Region *reservation) {
    size_t first = first_after(&pieces, reservation->start);
    size_t end = first_after(&pieces, reservation->start + reservation->len);
    for (size_t index = first; index < end; index++) {
        if (pieces.at[index]->len != pieces.at[first]->len) return false;
    }
    return true;
}

static hipError_t set_access(char *start, size_t len, const hipMemAccessDesc *access,
                             size_t count) {
    Region *reservation = reservation_of(start, len);
    if (!reservation || !len || !access || !count) return hipErrorInvalidValue;
    if (settings.equal_pieces && !has_equal_pieces(reservation)) return hipErrorInvalidValue;
    for (size_t index = 0; index < count; index++) {
        if (access[index].location.type != hipMemLocationTypeDevice ||
            !is_device(access[index].location.id) ||
            access[index].flags != hipMemAccessFlagsProtReadWrite) {
            return hipErrorInvalidValue;
        }
    }
    for (char *at = start; at != start + len;) {
        Region *piece = starting_at(&pieces, at, PIECE);
        if (!piece || (at += piece->len) > start + len) return hipErrorInvalidValue;
        for (size_t each = 0; each < count; each++) {
            bool is_peer = access[each].location.id != piece->memory->device;
            if (is_peer && settings.no_peers) return hipErrorInvalidDevice;
        }
    }
    size_t end = first_after(&pieces, start + len);
    for (size_t index = first_after(&pieces, start); index < end; index++) {
        for (size_t each = 0; each < count; each++) {
            pieces.at[index]->accessible[access[each].location.id] = true;
        }
    }
    return hipSuccess;
}

hipError_t hipMemSetAccess(void *start, size_t len, const hipMemAccessDesc *access, size_t count) {
    ANSWER_IF_SUPPORTED(set_access(start, len, access, count));
}

static hipError_t unmap(void *start, size_t len) {
    Region *piece = starting_at(&pieces, start, PIECE);
    if (!piece || piece->len != len) return hipErrorInvalidValue;
    // Work that is still queued on the piece will fault, as it would on a card.
    mprotect(piece->bytes, len, PROT_NONE);
    madvise(piece->bytes, len, MADV_DONTNEED);
    if (settings.keeps_memory) {
        reservation_of(start, len)->kept[piece->memory->device] += len;
        piece->memory->len = 0;
    }
    release(piece->memory);
    erase(&pieces, piece);
    return hipSuccess;
}

hipError_t hipMemUnmap(void *start, size_t len) { ANSWER_IF_SUPPORTED(unmap(start, len)); }

hipError_t check_access(const char *start, size_t len, int device) {
    for (const char *at = start; at < start + len;) {
        Region *piece = containing(&pieces, at);
        if (!piece || (settings.no_crossing && at != start)) return hipErrorInvalidValue;
        if (!piece->accessible[device]) return hipErrorIllegalAddress;
        at = piece->start + piece->len;
    }
    return hipSuccess;
}
