// What each address stands for.

#include "stand_in.h"

#include <sys/mman.h>

Table regions, pieces;
size_t used[DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void lock_regions(void) { pthread_mutex_lock(&lock); }

hipError_t unlock_regions(hipError_t passed_on) {
    pthread_mutex_unlock(&lock);
    return passed_on;
}

size_t first_after(const Table *table, const void *address) {
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        const Region *region = table->at[middle];
        if ((uintptr_t)region->start + region->len > (uintptr_t)address) high = middle;
        else low = middle + 1;
    }
    return low;
}

Region *containing(const Table *table, const void *address) {
    size_t index = first_after(table, address);
    bool found = index < table->count && (uintptr_t)table->at[index]->start <= (uintptr_t)address;
    return found ? table->at[index] : NULL;
}

Region *starting_at(const Table *table, const void *address, Kind kind) {
    Region *region = containing(table, address);
    return region && region->start == address && region->kind == kind ? region : NULL;
}

bool overlaps(const Table *table, const void *start, size_t len) {
    size_t index = first_after(table, start);
    return index < table->count && (uintptr_t)table->at[index]->start < (uintptr_t)start + len;
}

Region *insert(Table *table, Kind kind, char *start, size_t len, char *bytes) {
    if (table->count == table->capacity) {
        table->capacity = table->capacity * 2 + 64;
        table->at = realloc(table->at, table->capacity * sizeof *table->at);
        if (!table->at) abort();
    }
    is_in_use[current_device] = true;
    Region *region = new_zeroed(sizeof *region);
    *region = (Region){.kind = kind,
                       .start = start,
                       .len = len,
                       .bytes = bytes,
                       .device = current_device,
                       .file = -1};
    size_t index = first_after(table, start);
    memmove(table->at + index + 1, table->at + index, (table->count++ - index) * sizeof *table->at);
    return table->at[index] = region;
}

void erase(Table *table, Region *region) {
    size_t index = first_after(table, region->start);
    memmove(table->at + index, table->at + index + 1, (--table->count - index) * sizeof *table->at);
    free(region);
}

Region *new_shadowed(Kind kind, size_t len, int protection) {
    if (len > SIZE_MAX / 4) return NULL;
    size_t half = whole_pages(len);
    char *start =
        mmap(NULL, 2 * half, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return NULL;
    // A fork would otherwise have to copy the page tables of all device memory.
    madvise(start, 2 * half, MADV_DONTFORK);
    if (mprotect(start + half, half, protection)) {
        munmap(start, 2 * half);
        return NULL;
    }
    return insert(&regions, kind, start, len, start + half);
}

void delete_shadowed(Region *region) {
    munmap(region->start, 2 * whole_pages(region->len));
    erase(&regions, region);
}
