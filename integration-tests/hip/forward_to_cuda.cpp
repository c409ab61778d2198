// A libamdhip64 with AMD's ABI that does its work on an NVIDIA card, so that real DMA, pinning, IPC,
// virtual memory and kernels can pass through the ROCm backend.
// `cargo xtask test-gpu --backend rocm` builds it.
//
// In this file HIP's type and flag names stand for CUDA's. Each is either asserted to have AMD's
// value, or translated.

#include <stdio.h>
#include <stdlib.h>

#include "allocation_properties.h"
#include "nvidia_detail.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// The mapping answers with AMD's numbers, and with hipErrorUnknown for a code that it lacks.
static_assert(hipErrorInvalidValue == 1 && hipErrorOutOfMemory == 2 && hipErrorNoDevice == 100);
static_assert(hipErrorNotReady == 600 && hipErrorPeerAccessAlreadyEnabled == 704);
static_assert(hipErrorHostMemoryAlreadyRegistered == 712 && hipErrorUnknown == 999);

static_assert(hipMemcpyHostToDevice == 1 && hipMemcpyDeviceToHost == 2 && hipMemcpyDefault == 4);
static_assert(hipStreamNonBlocking == 1 && hipStreamCaptureModeRelaxed == 2);
static_assert(hipEventBlockingSync == 1 && hipEventDisableTiming == 2);
static_assert(hipHostRegisterPortable == 1 && hipHostRegisterMapped == 2);
static_assert(hipHostMallocPortable == 1 && hipHostMallocMapped == 2);
static_assert(sizeof(hipIpcMemHandle_t) == 64 && sizeof(CUmemGenericAllocationHandle) == 8);
static_assert(sizeof(CUmemAccessDesc) == 12 && CU_MEM_ACCESS_FLAGS_PROT_READWRITE == 3);
static_assert(CU_MEM_LOCATION_TYPE_DEVICE == 1 && CU_MEM_ALLOCATION_TYPE_PINNED == 1);
static_assert(CU_MEM_ALLOC_GRANULARITY_RECOMMENDED == 1);

namespace {

constexpr int VERSION = 70000000;
// hipIpcMemLazyEnablePeerAccess in that version.
constexpr unsigned LAZY_PEER_ACCESS = 1;
// hipEventReleaseToDevice and hipEventReleaseToSystem. CUDA always does the latter.
constexpr unsigned AMD_EVENT_FLAGS = 0xc0000000;
// hipHostMallocNumaUser, hipHostMallocCoherent and hipHostMallocNonCoherent.
constexpr unsigned AMD_HOST_FLAGS = 0xe0000000;

// The runtime binds a thread to its device's primary context when it must; the driver doesn't.
hipError_t bind_context() {
    CUcontext context = nullptr;
    if (cuCtxGetCurrent(&context) == CUDA_SUCCESS && context) return hipSuccess;
    int device = 0;
    if (hipError_t code = mappedGetDevice(&device)) return code;
    if (hipError_t code = mappedSetDevice(device)) return code;
    // Before CUDA 12, choosing a device didn't start its context.
    return CUDART_VERSION < 12000 ? mappedFree(nullptr) : hipSuccess;
}

#define DRIVER(call) \
    if (hipError_t code = bind_context()) return code; \
    return hipCUResultTohipError(call)

CUmemAllocationProp translate(const AllocationProperties &properties) {
    CUmemAllocationProp result = {};
    result.type = CUmemAllocationType(properties.type);
    result.requestedHandleTypes = CUmemAllocationHandleType(properties.requested_handle_type);
    result.location.type = CUmemLocationType(properties.location_type);
    result.location.id = properties.device;
    return result;
}

struct Callback {
    hipStreamCallback_t function;
    hipStream_t stream;
    void *data;
};

void run_callback(void *boxed) {
    Callback callback = *static_cast<Callback *>(boxed);
    free(boxed);
    callback.function(callback.stream, hipSuccess, callback.data);
}

} // namespace

// Calls that pass straight through.

#define FORWARD(name, parameters, arguments) \
    EXPORT hipError_t hip##name parameters { return mapped##name arguments; }

FORWARD(Init, (unsigned flags), (flags))
FORWARD(GetLastError, (), ())
FORWARD(GetDeviceCount, (int *count), (count))
FORWARD(GetDevice, (int *device), (device))
FORWARD(SetDevice, (int device), (device))
FORWARD(DeviceSynchronize, (), ())
FORWARD(DeviceCanAccessPeer, (int *can, int device, int peer), (can, device, peer))
FORWARD(DeviceEnablePeerAccess, (int peer, unsigned flags), (peer, flags))
FORWARD(MemGetInfo, (size_t *available, size_t *total), (available, total))
FORWARD(Free, (void *start), (start))
FORWARD(IpcGetMemHandle, (hipIpcMemHandle_t *handle, void *start), (handle, start))
FORWARD(IpcCloseMemHandle, (void *start), (start))
FORWARD(HostRegister, (void *host, size_t len, unsigned flags), (host, len, flags))
FORWARD(HostUnregister, (void *host), (host))
FORWARD(HostGetDevicePointer, (void **result, void *host, unsigned flags), (result, host, flags))
FORWARD(HostFree, (void *host), (host))
FORWARD(StreamCreateWithFlags, (hipStream_t *stream, unsigned flags), (stream, flags))
FORWARD(StreamCreateWithPriority, (hipStream_t *stream, unsigned flags, int priority),
        (stream, flags, priority))
FORWARD(DeviceGetPCIBusId, (char *address, int len, int device), (address, len, device))
FORWARD(DeviceGetStreamPriorityRange, (int *least, int *greatest), (least, greatest))
FORWARD(StreamDestroy, (hipStream_t stream), (stream))
FORWARD(StreamQuery, (hipStream_t stream), (stream))
FORWARD(StreamSynchronize, (hipStream_t stream), (stream))
FORWARD(StreamWaitEvent, (hipStream_t stream, hipEvent_t event, unsigned flags),
        (stream, event, flags))
FORWARD(EventDestroy, (hipEvent_t event), (event))
FORWARD(EventRecord, (hipEvent_t event, hipStream_t stream), (event, stream))
FORWARD(EventQuery, (hipEvent_t event), (event))
FORWARD(MemcpyAsync, (void *to, const void *from, size_t len, hipMemcpyKind kind, hipStream_t stream),
        (to, from, len, kind, stream))
FORWARD(MemsetAsync, (void *to, int byte, size_t len, hipStream_t stream), (to, byte, len, stream))

EXPORT const char *hipGetErrorString(hipError_t code) { return mappedGetErrorString(code); }

// Calls whose arguments or answers differ.

EXPORT hipError_t hipRuntimeGetVersion(int *version) {
    *version = VERSION;
    return hipSuccess;
}

EXPORT hipError_t hipDeviceGetName(char *name, int len, int device) {
    char card[256] = {};
    if (len <= 0) return hipErrorInvalidValue;
    if (hipError_t code = mappedInit(0)) return code;
    if (hipError_t code = mappedDeviceGetName(card, sizeof card - 1, device)) return code;
    snprintf(name, size_t(len), "%s through HIP's ABI", card);
    return hipSuccess;
}

EXPORT hipError_t hipDeviceGetAttribute(int *value, int attribute, int device) {
    // hipDeviceAttributeComputeCapabilityMajor. The card is of no generation of AMD's.
    if (attribute == 23) return *value = 0, hipSuccess;
    if (attribute != VIRTUAL_MEMORY_ATTRIBUTE) return hipErrorInvalidValue;
    if (hipError_t code = mappedInit(0)) return code;
    auto supported = CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
    return hipCUResultTohipError(cuDeviceGetAttribute(value, supported, device));
}

EXPORT hipError_t hipDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    if (hipError_t code = mappedInit(0)) return code;
    return mappedDevicePrimaryCtxGetState(device, flags, active);
}

EXPORT hipError_t hipMalloc(void **result, size_t len) {
    // CUDA rounds the length up without looking for overflow.
    return len >> 56 ? hipErrorOutOfMemory : mappedMalloc(result, len);
}

EXPORT hipError_t hipHostMalloc(void **result, size_t len, unsigned flags) {
    return mappedHostMalloc(result, len, flags & ~AMD_HOST_FLAGS);
}

EXPORT hipError_t hipMemGetAddressRange(CUdeviceptr *start, size_t *len, CUdeviceptr address) {
    if (hipError_t code = bind_context()) return code;
    return mappedMemGetAddressRange(start, len, address);
}

EXPORT hipError_t hipIpcOpenMemHandle(void **result, hipIpcMemHandle_t handle, unsigned flags) {
    if (flags != LAZY_PEER_ACCESS) return hipErrorInvalidValue;
    return mappedIpcOpenMemHandle(result, handle, cudaIpcMemLazyEnablePeerAccess);
}

EXPORT hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    return mappedEventCreateWithFlags(event, flags & ~AMD_EVENT_FLAGS);
}

// As a host function, so that it costs what the CUDA backend's callbacks do.
EXPORT hipError_t hipStreamAddCallback(hipStream_t stream, hipStreamCallback_t function, void *data,
                                       unsigned flags) {
    if (!function || flags) return hipErrorInvalidValue;
    auto *boxed = static_cast<Callback *>(malloc(sizeof(Callback)));
    if (!boxed) return hipErrorOutOfMemory;
    *boxed = {function, stream, data};
    cudaError_t code = cudaLaunchHostFunc(stream, run_callback, boxed);
    if (code != cudaSuccess) free(boxed);
    return hipCUDAErrorTohipError(code);
}

// The image is PTX, from `forward_compiler.cpp`.
EXPORT hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
    if (hipError_t code = bind_context()) return code;
    return mappedModuleLoadData(module, image);
}

EXPORT hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    if (hipError_t code = bind_context()) return code;
    return mappedModuleGetFunction(function, module, name);
}

EXPORT hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                        unsigned threads_x, unsigned threads_y, unsigned threads_z,
                                        unsigned shared, hipStream_t stream, void **arguments,
                                        void **extra) {
    if (hipError_t code = bind_context()) return code;
    return mappedModuleLaunchKernel(function, x, y, z, threads_x, threads_y, threads_z, shared,
                                    stream, arguments, extra);
}

// Calls that HIP 5's headers don't map.

EXPORT hipError_t hipThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    return hipCUDAErrorTohipError(cudaThreadExchangeStreamCaptureMode(mode));
}

EXPORT int hipGetStreamDeviceId(hipStream_t stream) {
    CUcontext context = nullptr;
    CUdevice device = -1;
    if (bind_context() || cuStreamGetCtx(stream, &context) || cuCtxPushCurrent(context)) return -1;
    CUresult code = cuCtxGetDevice(&device);
    cuCtxPopCurrent(&context);
    return code == CUDA_SUCCESS ? device : -1;
}

EXPORT hipError_t hipMemGetAllocationGranularity(size_t *result,
                                                 const AllocationProperties *properties,
                                                 CUmemAllocationGranularity_flags option) {
    CUmemAllocationProp translated = translate(*properties);
    DRIVER(cuMemGetAllocationGranularity(result, &translated, option));
}

EXPORT hipError_t hipMemAddressReserve(CUdeviceptr *result, size_t len, size_t alignment,
                                       CUdeviceptr hint, unsigned long long flags) {
    DRIVER(cuMemAddressReserve(result, len, alignment, hint, flags));
}

EXPORT hipError_t hipMemAddressFree(CUdeviceptr start, size_t len) {
    DRIVER(cuMemAddressFree(start, len));
}

EXPORT hipError_t hipMemCreate(CUmemGenericAllocationHandle *result, size_t len,
                               const AllocationProperties *properties, unsigned long long flags) {
    CUmemAllocationProp translated = translate(*properties);
    DRIVER(cuMemCreate(result, len, &translated, flags));
}

EXPORT hipError_t hipMemRelease(CUmemGenericAllocationHandle memory) {
    DRIVER(cuMemRelease(memory));
}

EXPORT hipError_t hipMemMap(CUdeviceptr start, size_t len, size_t offset,
                            CUmemGenericAllocationHandle memory, unsigned long long flags) {
    DRIVER(cuMemMap(start, len, offset, memory, flags));
}

EXPORT hipError_t hipMemSetAccess(CUdeviceptr start, size_t len, const CUmemAccessDesc *access,
                                  size_t count) {
    DRIVER(cuMemSetAccess(start, len, access, count));
}

EXPORT hipError_t hipMemUnmap(CUdeviceptr start, size_t len) { DRIVER(cuMemUnmap(start, len)); }
