// AMD's own mapping of HIP onto CUDA. It is made of inline functions, and those whose names the
// forwarder exports are renamed from hipX to mappedX.
#pragma once

#define __HIP_PLATFORM_NVIDIA__
// The half types aren't used, and would need NVIDIA's C++ library.
#define __CUDA_FP16_H__

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <hip/hip_version.h>

// Functions that we never call mention what later versions of CUDA dropped or changed.
#if CUDART_VERSION >= 12000 && HIP_VERSION_MAJOR < 6
#define cudaBindTexture(...) cudaErrorNotSupported
#define cudaBindTexture2D(...) cudaErrorNotSupported
#define cudaGetTextureAlignmentOffset(...) cudaErrorNotSupported
#endif
#if CUDART_VERSION >= 13000 && HIP_VERSION_MAJOR < 7
struct OldDeviceProp : cudaDeviceProp {
    int clockRate, memoryClockRate, computeMode, cooperativeMultiDeviceLaunch;
    int kernelExecTimeoutEnabled;
};
#define cudaDeviceProp OldDeviceProp
#define cudaDevAttrCooperativeMultiDeviceLaunch cudaDevAttrCooperativeLaunch
#define cudaLaunchCooperativeKernelMultiDevice(...) cudaErrorNotSupported
#define cudaMemAdvise(...) cudaErrorNotSupported
#define cudaMemPrefetchAsync(...) cudaErrorNotSupported
#undef cuCtxCreate
#define cuCtxCreate(...) CUDA_ERROR_NOT_SUPPORTED
#endif

#define hipDeviceCanAccessPeer mappedDeviceCanAccessPeer
#define hipDeviceEnablePeerAccess mappedDeviceEnablePeerAccess
#define hipDeviceGetAttribute mappedDeviceGetAttribute
#define hipDeviceGetName mappedDeviceGetName
#define hipDeviceGetPCIBusId mappedDeviceGetPCIBusId
#define hipDeviceGetStreamPriorityRange mappedDeviceGetStreamPriorityRange
#define hipDevicePrimaryCtxGetState mappedDevicePrimaryCtxGetState
#define hipDeviceSynchronize mappedDeviceSynchronize
#define hipEventCreateWithFlags mappedEventCreateWithFlags
#define hipEventDestroy mappedEventDestroy
#define hipEventQuery mappedEventQuery
#define hipEventRecord mappedEventRecord
#define hipFree mappedFree
#define hipGetDevice mappedGetDevice
#define hipGetDeviceCount mappedGetDeviceCount
#define hipGetErrorString mappedGetErrorString
#define hipGetLastError mappedGetLastError
#define hipHostFree mappedHostFree
#define hipHostGetDevicePointer mappedHostGetDevicePointer
#define hipHostMalloc mappedHostMalloc
#define hipHostRegister mappedHostRegister
#define hipHostUnregister mappedHostUnregister
#define hipInit mappedInit
#define hipIpcCloseMemHandle mappedIpcCloseMemHandle
#define hipIpcGetMemHandle mappedIpcGetMemHandle
#define hipIpcOpenMemHandle mappedIpcOpenMemHandle
#define hipMalloc mappedMalloc
#define hipMemAddressFree mappedMemAddressFree
#define hipMemAddressReserve mappedMemAddressReserve
#define hipMemCreate mappedMemCreate
#define hipMemGetAddressRange mappedMemGetAddressRange
#define hipMemGetAllocationGranularity mappedMemGetAllocationGranularity
#define hipMemGetInfo mappedMemGetInfo
#define hipMemMap mappedMemMap
#define hipMemRelease mappedMemRelease
#define hipMemSetAccess mappedMemSetAccess
#define hipMemUnmap mappedMemUnmap
#define hipMemcpyAsync mappedMemcpyAsync
#define hipMemsetAsync mappedMemsetAsync
#define hipModuleGetFunction mappedModuleGetFunction
#define hipModuleLaunchKernel mappedModuleLaunchKernel
#define hipModuleLoadData mappedModuleLoadData
#define hipRuntimeGetVersion mappedRuntimeGetVersion
#define hipSetDevice mappedSetDevice
#define hipStreamAddCallback mappedStreamAddCallback
#define hipStreamCreateWithFlags mappedStreamCreateWithFlags
#define hipStreamCreateWithPriority mappedStreamCreateWithPriority
#define hipStreamDestroy mappedStreamDestroy
#define hipStreamQuery mappedStreamQuery
#define hipStreamSynchronize mappedStreamSynchronize
#define hipStreamWaitEvent mappedStreamWaitEvent
#define hipThreadExchangeStreamCaptureMode mappedThreadExchangeStreamCaptureMode

#include <hip/hip_runtime_api.h>

#undef hipDeviceCanAccessPeer
#undef hipDeviceEnablePeerAccess
#undef hipDeviceGetAttribute
#undef hipDeviceGetName
#undef hipDeviceGetPCIBusId
#undef hipDeviceGetStreamPriorityRange
#undef hipDevicePrimaryCtxGetState
#undef hipDeviceSynchronize
#undef hipEventCreateWithFlags
#undef hipEventDestroy
#undef hipEventQuery
#undef hipEventRecord
#undef hipFree
#undef hipGetDevice
#undef hipGetDeviceCount
#undef hipGetErrorString
#undef hipGetLastError
#undef hipHostFree
#undef hipHostGetDevicePointer
#undef hipHostMalloc
#undef hipHostRegister
#undef hipHostUnregister
#undef hipInit
#undef hipIpcCloseMemHandle
#undef hipIpcGetMemHandle
#undef hipIpcOpenMemHandle
#undef hipMalloc
#undef hipMemAddressFree
#undef hipMemAddressReserve
#undef hipMemCreate
#undef hipMemGetAddressRange
#undef hipMemGetAllocationGranularity
#undef hipMemGetInfo
#undef hipMemMap
#undef hipMemRelease
#undef hipMemSetAccess
#undef hipMemUnmap
#undef hipMemcpyAsync
#undef hipMemsetAsync
#undef hipModuleGetFunction
#undef hipModuleLaunchKernel
#undef hipModuleLoadData
#undef hipRuntimeGetVersion
#undef hipSetDevice
#undef hipStreamAddCallback
#undef hipStreamCreateWithFlags
#undef hipStreamCreateWithPriority
#undef hipStreamDestroy
#undef hipStreamQuery
#undef hipStreamSynchronize
#undef hipStreamWaitEvent
#undef hipThreadExchangeStreamCaptureMode
