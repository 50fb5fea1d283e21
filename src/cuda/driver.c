#include "cuda/driver.h"

#include <dlfcn.h>
#include <string.h>

#include "base/error.h"

// Asking for a fixed version keeps a newer driver from handing out functions with other parameters.
enum { API_VERSION = 12000, GREEN_CONTEXT_VERSION = 12040 };

int32_t sgb_driver_find_at(int version, const char *name, void *to) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return sgb_fail(SGB_ERR_CUDA, "the NVIDIA driver is missing: %s", dlerror());
    int (*look_up)(const char *name, void **function, int version, uint64_t flags, int *found);
    void *function = dlsym(library, "cuGetProcAddress_v2");
    dlclose(library);
    if (!function)
        return sgb_fail(SGB_ERR_CUDA,
                        "the NVIDIA driver is older than CUDA 12.0 (release 525), which is needed");
    memcpy(&look_up, &function, sizeof function);
    const int result = look_up(name, &function, version, 0, NULL);
    if (result != 0 || !function)
        return sgb_fail(SGB_ERR_CUDA, "the NVIDIA driver does not give %s (error %d)", name, result);
    memcpy(to, &function, sizeof function);
    return SGB_OK;
}

int32_t sgb_driver_find(const char *name, void *to) {
    return sgb_driver_find_at(API_VERSION, name, to);
}

int32_t sgb_driver_open(SgbDriver *driver) {
    int32_t status = SGB_OK;
    int version = 0;
#define FIND(name, parameters) status = status ? status : sgb_driver_find(#name, &driver->name);
    SGB_DRIVER_FUNCTIONS(FIND)
#undef FIND
    SGB_TRY(status);
    SGB_TRY(SGB_CU(driver, cuDriverGetVersion, &version));
    driver->cuStreamGetGreenCtx = NULL;
    if (version < GREEN_CONTEXT_VERSION)
        return SGB_OK;
    return sgb_driver_find_at(GREEN_CONTEXT_VERSION, "cuStreamGetGreenCtx", &driver->cuStreamGetGreenCtx);
}

int32_t sgb_driver_status(const SgbDriver *driver, const char *call, int result) {
    if (result == 0)
        return SGB_OK;
    const char *name = NULL, *text = NULL;
    driver->cuGetErrorName(result, &name);
    driver->cuGetErrorString(result, &text);
    return sgb_fail(result == CU_ERROR_OUT_OF_MEMORY ? SGB_ERR_NO_MEMORY : SGB_ERR_CUDA,
                    "%s failed with %s (%d): %s", call, name ? name : "an unknown error", result,
                    text ? text : "no description");
}
