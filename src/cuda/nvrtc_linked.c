// The build compiles this file with SGB_STATIC_NVRTC when it links NVRTC's archives in.
#include "cuda/nvrtc.h"

#ifdef SGB_STATIC_NVRTC

#define DECLARE(name, parameters) int name parameters;
SGB_NVRTC_FUNCTIONS(DECLARE)
__attribute__((weak)) NvrtcSetFlowCallback nvrtcSetFlowCallback;

bool sgb_nvrtc_linked(SgbNvrtc *nvrtc) {
#define ADDRESS(name, parameters) name,
    *nvrtc = (SgbNvrtc){SGB_NVRTC_FUNCTIONS(ADDRESS) 0, "built in", nvrtcSetFlowCallback};
    return true;
}

#else

bool sgb_nvrtc_linked(SgbNvrtc *nvrtc) {
    (void)nvrtc;
    return false;
}

#endif
