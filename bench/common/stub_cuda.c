/* As much of libcuda.so.1 as Triton's launchers call. It describes an H100, and runs nothing. */

#include <stdint.h>
#include <string.h>

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetDevice_v2) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuGetErrorString) SUCCEEDS(cuInit) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuOccupancyMaxActiveClusters) SUCCEEDS(cuTensorMapEncodeIm2col)

enum { MAX_THREADS_PER_BLOCK = 0, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97, INVALID_VALUE = 1 };

void (*on_launch)(const void *config, void *function, void **parameters);
static uintptr_t handles;

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
    if (on_launch) on_launch(config, function, parameters);
    return 0;
}

int cuCtxGetCurrent(uintptr_t *context) { *context = 1; return 0; }
int cuDriverGetVersion(int *version) { *version = 13020; return 0; }
int cuModuleLoadData(uintptr_t *module, const void *image) { *module = ++handles; return 0; }
int cuModuleGetFunction(uintptr_t *function, void *module, const char *name) { *function = ++handles; return 0; }
int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) { *value = pointer; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 232448 : 0;
    return 0;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
    *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return 0;
}

/* It refuses what the driver would of a matrix's place in memory, and writes its arguments into the map. */
int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, uint64_t address, const uint64_t *sizes,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
    if (rank != 2 || address % 16 || strides[0] % 16 || !sizes[0] || !sizes[1] || box[0] > 256 || box[1] > 256)
        return INVALID_VALUE;
    uint64_t fields[16] = {address, type, sizes[0], sizes[1], strides[0], box[0], box[1], swizzle, fill};
    memcpy(map, fields, sizeof fields);
    return 0;
}
