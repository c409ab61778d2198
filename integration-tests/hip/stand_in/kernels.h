// Our kernels' own sources, built for the CPU.
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(hidden)

// What a launch needs besides its arguments.
typedef struct {
    unsigned blocks[2], threads;
    // Where the CPU finds a range that a kernel is given.
    void *(*resolve)(const void *start, size_t len, void *context);
    void *context;
} Launch;

// The start of a launch with copies of its arguments. `free` frees it.
typedef struct Prepared {
    void (*run)(const struct Prepared *self);
} Prepared;

// A kernel, as the function that prepares its launches.
typedef Prepared *(*Prepare)(const Launch *launch, void **arguments);

// Null if that file has no such kernel. With no name, any of its kernels will do.
Prepare find_kernel(const char *file, const char *name);
Prepare find_coding_kernel(const char *name);

#pragma GCC visibility pop
#ifdef __cplusplus
}

template <typename T>
void resolve(const Launch *launch, T *&start, size_t len) {
    start = static_cast<T *>(launch->resolve(start, len, launch->context));
}
#endif
