// The part of the CUDA driver API that the library uses, as a table of functions opened at run time.
#ifndef SGB_CUDA_DRIVER_H
#define SGB_CUDA_DRIVER_H

#include <stddef.h>
#include <stdint.h>

// Contexts, streams, modules and functions are 64-bit handles that the library never looks into.
typedef uint64_t CuHandle;

enum {
    CU_ERROR_OUT_OF_MEMORY = 2,
    CU_STREAM_NON_BLOCKING = 1,
    CU_CAPTURE_MODE_RELAXED = 2,
    CU_DEVICE_CLOCK_KHZ = 13,
    CU_DEVICE_MULTIPROCESSORS = 16,
    CU_DEVICE_MEMORY_CLOCK_KHZ = 36,
    CU_DEVICE_MEMORY_BUS_BITS = 37,
    CU_DEVICE_CAPABILITY_MAJOR = 75,
    CU_DEVICE_CAPABILITY_MINOR = 76,
    CU_DEVICE_SHARED_BYTES_OPT_IN = 97,
    CU_FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8,
    CU_LAUNCH_CLUSTER_SIZE = 4,
    CU_LAUNCH_PDL = 6, // programmatic stream serialisation
    CU_TENSOR_UINT8 = 0,
    CU_TENSOR_UINT16 = 1,
    CU_TENSOR_FLOAT32 = 7,
    CU_TENSOR_PROMOTE_256B = 3
};

typedef struct {
    int id;
    _Alignas(8) unsigned value[16];
} CuLaunchAttribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    CuHandle stream;
    CuLaunchAttribute *attributes;
    unsigned attribute_count;
} CuLaunchConfig;

// clang-format off
#define SGB_DRIVER_FUNCTIONS(X) \
    X(cuInit, (unsigned flags)) \
    X(cuGetErrorName, (int result, const char **name)) \
    X(cuGetErrorString, (int result, const char **text)) \
    X(cuDriverGetVersion, (int *version)) \
    X(cuDeviceGetCount, (int *count)) \
    X(cuDeviceGet, (int *device, int ordinal)) \
    X(cuDeviceGetName, (char *name, int size, int device)) \
    X(cuDeviceGetAttribute, (int *value, int attribute, int device)) \
    X(cuDevicePrimaryCtxRetain, (CuHandle *context, int device)) \
    X(cuDevicePrimaryCtxRelease, (int device)) \
    X(cuCtxGetCurrent, (CuHandle *context)) \
    X(cuCtxGetDevice, (int *device)) \
    X(cuCtxPushCurrent, (CuHandle context)) \
    X(cuCtxPopCurrent, (CuHandle *context)) \
    X(cuCtxSynchronize, (void)) \
    X(cuStreamCreate, (CuHandle *stream, unsigned flags)) \
    X(cuStreamDestroy, (CuHandle stream)) \
    X(cuStreamSynchronize, (CuHandle stream)) \
    X(cuStreamIsCapturing, (CuHandle stream, int *status)) \
    X(cuThreadExchangeStreamCaptureMode, (int *mode)) \
    X(cuModuleLoadData, (CuHandle *module, const void *image)) \
    X(cuModuleUnload, (CuHandle module)) \
    X(cuModuleGetFunction, (CuHandle *function, CuHandle module, const char *name)) \
    X(cuFuncSetAttribute, (CuHandle function, int attribute, int value)) \
    X(cuLaunchKernelEx, (const CuLaunchConfig *config, CuHandle function, void **arguments, void **extra)) \
    X(cuTensorMapEncodeTiled, (void *map, int type, uint32_t rank, uint64_t base, const uint64_t *sizes, \
                               const uint64_t *strides, const uint32_t *box, const uint32_t *steps, \
                               int interleave, int swizzle, int promotion, int fill)) \
    X(cuMemAlloc, (uint64_t *address, size_t bytes)) \
    X(cuMemFree, (uint64_t address)) \
    X(cuMemcpyHtoDAsync, (uint64_t to, const void *from, size_t bytes, CuHandle stream)) \
    X(cuMemcpyDtoHAsync, (void *to, uint64_t from, size_t bytes, CuHandle stream))
// clang-format on

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a name and a parameter list
#define SGB_FUNCTION_FIELD(name, parameters) int(*name) parameters;

typedef struct {
    SGB_DRIVER_FUNCTIONS(SGB_FUNCTION_FIELD)
    int (*cuStreamGetGreenCtx)(CuHandle stream, CuHandle *green); // NULL before CUDA 12.4, which has none
} SgbDriver;

int32_t sgb_driver_open(SgbDriver *driver);

// Finds one more function of the driver, for tools and tests. `to` is the address of a function pointer.
int32_t sgb_driver_find(const char *name, void *to);
// The same, as it was in a later CUDA than 12.0.
int32_t sgb_driver_find_at(int version, const char *name, void *to);

// Turns a driver's result into a status, recording which call failed.
int32_t sgb_driver_status(const SgbDriver *driver, const char *call, int result);

#define SGB_CU(driver, name, ...) sgb_driver_status(driver, #name, (driver)->name(__VA_ARGS__))

#endif
