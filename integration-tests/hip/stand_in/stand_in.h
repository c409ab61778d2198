// A stand-in for libamdhip64 that runs on the CPU, for tests. Where HIP's versions differ, or HIP
// differs from CUDA, it behaves in the way that is hardest on its caller.
//
// `xtask/src/hip.rs` builds it. It reads these settings at its first call:
//
//     HIP_VISIBLE_DEVICES    Empty or -1 hides both devices.
//     HIP_STAND_IN_VERSION   What hipRuntimeGetVersion reports; 70000000 by default.
//     HIP_STAND_IN_QUIRKS    A comma list of the faults in `struct Settings`, with - for _.
#pragma once

#define _GNU_SOURCE
#ifndef __HIP_PLATFORM_AMD__
#define __HIP_PLATFORM_AMD__
#endif

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <hip/hip_runtime_api.h>

#include "../allocation_properties.h"

// Makes the process's next call of `function` do nothing and return `code`.
void standInFailNext(const char *function, int code);

#pragma GCC visibility push(hidden)

enum { DEVICES = 2, PAGE = 4096 };
#define DEVICE_BYTES ((size_t)8 << 30)

// runtime.c

extern struct Settings {
    int version;
    bool no_device;
    bool equal_pieces; // hipMemSetAccess needs a reservation's pieces to have one size.
    bool keeps_memory; // Unmapped memory is free again only at hipMemAddressFree.
    bool crowded;      // Other processes take 64 MiB before each of the first 40 hipMemGetInfo.
    bool no_crossing;  // A copy can't cross from one piece into the next.
    bool gfx12;        // The card says that it is of that generation, and not of the ninth.
    bool slow_exit;    // Its teardown takes long enough for another thread to run into it.
    bool no_peers;     // Neither device can reach the other's memory.
    bool lossy_peers;  // A copy that reaches the other device's memory succeeds and moves nothing.
    bool no_ipc;       // hipIpcGetMemHandle fails.
    bool bad_compiler;  // hipRTC refuses every source.
    bool wrong_copies;  // The last thread of each block of the copy kernel does nothing.
    bool wrong_sums;    // The same in the fingerprint kernel.
    bool idle_coder;    // The coding kernels do nothing.
    bool no_subnormals; // Kernels flush them to zero.
} settings;

extern _Thread_local int current_device;
// Whether the process has made a stream or memory on a device.
extern _Atomic bool is_in_use[DEVICES];

// Whether the call must return `*code` without doing anything.
bool is_refused(const char *function, hipError_t *code);
// Keeps an error for hipGetLastError.
hipError_t remember(hipError_t code);
// Zeroed. Aborts if there is no memory.
void *new_zeroed(size_t size);

// The whole body of a HIP function.
#define ANSWER(work)  \
    hipError_t code_; \
    return remember(is_refused(__func__, &code_) ? code_ : (work))

// The same, with the regions locked.
#define ANSWER_LOCKED(work) ANSWER((lock_regions(), unlock_regions(work)))

static inline bool is_device(int device) { return device >= 0 && device < DEVICES; }

// regions.c. All but the first need the lock.

typedef enum { ALLOCATION, IMPORT, RESERVATION, PIECE, HOST, HOST_ON_DEVICE } Kind;

typedef struct Region {
    Kind kind;
    char *start;
    size_t len;
    char *bytes; // Where the CPU finds what `start` stands for.
    int device; // Whose memory it is.
    bool touched;             // Whether work on it was ever queued.
    hipIpcMemHandle_t handle; // Of an import, or an exported allocation.
    int file;                 // Behind an exported allocation, or -1.
    size_t opens;             // Of an import.
    size_t kept[DEVICES];     // What a reservation has unmapped and not given back.
    struct Physical *memory;  // Behind a piece.
    bool accessible[DEVICES]; // Whether hipMemSetAccess has opened a piece to each device.
    struct Region *on_device; // The device's view of host memory.
    bool portable;            // Whether host memory is pinned for every device.
    bool owned;               // Whether host memory came from hipHostMalloc.
} Region;

// Regions that don't overlap, in order of address.
typedef struct {
    Region **at;
    size_t count, capacity;
} Table;

extern Table regions, pieces;
extern size_t used[DEVICES];

void lock_regions(void);
hipError_t unlock_regions(hipError_t passed_on);
Region *insert(Table *table, Kind kind, char *start, size_t len, char *bytes);
void erase(Table *table, Region *region);
// The index of the first region that ends after `address`.
size_t first_after(const Table *table, const void *address);
Region *containing(const Table *table, const void *address);
Region *starting_at(const Table *table, const void *address, Kind kind);
bool overlaps(const Table *table, const void *start, size_t len);
// Addresses that always fault, and a shadow for their bytes, with `protection`. Null on failure.
Region *new_shadowed(Kind kind, size_t len, int protection);
void delete_shadowed(Region *region);

static inline size_t whole_pages(size_t len) { return (len + PAGE - 1) / PAGE * PAGE; }

static inline bool holds(const Region *region, const void *start, size_t len) {
    return len <= region->len - (size_t)((const char *)start - region->start);
}

// memory.c

// What a copy, a fill or a launch has found out about its ranges.
typedef struct {
    int device; // That of its stream.
    hipError_t code;
    bool is_pageable, is_of_peer;
} Reach;

// Work is queued only on a stream of the current device. The regions must not be locked.
Reach begin_reach(hipStream_t stream);
// Where the CPU finds a range. An unknown one is pageable. Needs the lock.
char *resolve(const char *start, size_t len, Reach *reach);

// virtual_memory.c

// Whether one copy by `device` may touch this part of a reservation. Needs the lock.
hipError_t check_access(const char *start, size_t len, int device);

// ipc.c

// Aborts the process if another has this exported allocation open.
void check_is_closed(const Region *region);

// streams.c. The regions must not be locked.

// -1 if the handle is not that of a live stream.
int device_of(hipStream_t stream);
hipError_t queue_copy(hipStream_t stream, void *to, const void *from, size_t len, bool wait);
hipError_t queue_fill(hipStream_t stream, void *to, int byte, size_t len);
hipError_t queue_kernel(hipStream_t stream, hipStreamCallback_t run, void *data);
enum { EVERY_DEVICE = -1 };
hipError_t wait_for_streams(int device);

#pragma GCC visibility pop
