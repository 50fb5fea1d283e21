// The part of NVRTC that the library uses, as a table of functions.
#ifndef SGB_CUDA_NVRTC_H
#define SGB_CUDA_NVRTC_H

#include <stdbool.h>

#include "cuda/driver.h"

typedef struct NvrtcProgram NvrtcProgram;

// clang-format off
#define SGB_NVRTC_FUNCTIONS(X) \
    X(nvrtcVersion, (int *major, int *minor)) \
    X(nvrtcGetNumSupportedArchs, (int *count)) \
    X(nvrtcGetSupportedArchs, (int *archs)) \
    X(nvrtcCreateProgram, (NvrtcProgram **program, const char *source, const char *name, int header_count, \
                           const char *const *headers, const char *const *header_names)) \
    X(nvrtcDestroyProgram, (NvrtcProgram **program)) \
    X(nvrtcCompileProgram, (NvrtcProgram *program, int option_count, const char *const *options)) \
    X(nvrtcGetProgramLogSize, (NvrtcProgram *program, size_t *size)) \
    X(nvrtcGetProgramLog, (NvrtcProgram *program, char *log)) \
    X(nvrtcGetCUBINSize, (NvrtcProgram *program, size_t *size)) \
    X(nvrtcGetCUBIN, (NvrtcProgram *program, char *cubin)) \
    X(nvrtcGetPTXSize, (NvrtcProgram *program, size_t *size)) \
    X(nvrtcGetPTX, (NvrtcProgram *program, char *ptx))
// clang-format on

// The callback is called now and then during a compilation, and gives 1 to cancel it.
typedef int NvrtcSetFlowCallback(NvrtcProgram *program, int (*callback)(void *user, void *unused),
                                 void *user);

typedef struct {
    SGB_NVRTC_FUNCTIONS(SGB_FUNCTION_FIELD)
    int version; // 13000 for 13.0
    char path[512];
    NvrtcSetFlowCallback *nvrtcSetFlowCallback; // NULL before 12.8
} SgbNvrtc;

// Finds an NVRTC whose cubins a driver of `driver_version` loads (0 for any). `path`, if not NULL,
// is the only place that is tried; otherwise a linked-in NVRTC is. The library that is chosen stays in the
// process.
int32_t sgb_nvrtc_open(SgbNvrtc *nvrtc, const char *path, int driver_version);

// Fills in the functions and the path if NVRTC is linked into the library.
bool sgb_nvrtc_linked(SgbNvrtc *nvrtc);

// Asks for the version, and fails unless both the kernels and the driver can use it.
int32_t sgb_nvrtc_check_version(SgbNvrtc *nvrtc, int driver_version);

int32_t sgb_nvrtc_status(const char *call, int result);

#define SGB_NVRTC(nvrtc, name, ...) sgb_nvrtc_status(#name, (nvrtc)->name(__VA_ARGS__))

#endif
