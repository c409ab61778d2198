// hipMemAllocationProp as it is from HIP 5.4 on. Older headers order its fields differently, so
// the fixtures read it through this copy, whichever header they are compiled against.
#pragma once

struct AllocationProperties {
    int type;
    int requested_handle_type;
    int location_type;
    int device;
    void *win32_metadata;
    unsigned char compression;
    unsigned char rdma_capable;
    unsigned short usage;
};

// hipDeviceAttributeVirtualMemoryManagementSupported, which older headers lack.
enum { VIRTUAL_MEMORY_ATTRIBUTE = 89 };
