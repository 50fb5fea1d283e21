#include "cuda/nvrtc.h"

#include "base/error.h"

enum { NVRTC_OUT_OF_MEMORY = 1 };

int32_t sgb_nvrtc_status(const char *call, int result) {
    if (result == 0)
        return SGB_OK;
    if (result == NVRTC_OUT_OF_MEMORY)
        return sgb_fail(SGB_ERR_NO_MEMORY, "%s ran out of host memory", call);
    return sgb_fail(SGB_ERR_CUDA, "%s failed with error %d", call, result);
}

int32_t sgb_nvrtc_check_version(SgbNvrtc *nvrtc, int driver_version) {
    int major = 0, minor = 0;
    SGB_TRY(SGB_NVRTC(nvrtc, nvrtcVersion, &major, &minor));
    nvrtc->version = 1000 * major + 10 * minor;
    if (major < 12)
        return sgb_fail(SGB_ERR_CUDA, "it is version %d.%d, and 12.0 or later is needed", major, minor);
    if (driver_version && major > driver_version / 1000)
        return sgb_fail(SGB_ERR_CUDA, "version %d.%d is too new for this driver, which stops at CUDA %d.%d",
                        major, minor, driver_version / 1000, driver_version % 1000 / 10);
    return SGB_OK;
}
