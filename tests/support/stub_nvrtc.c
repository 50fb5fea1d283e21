// A shared library with NVRTC's symbols that can only tell its version, MAJOR.4.
#include "cuda/nvrtc.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN: most of these ignore their parameters

#define nvrtcVersion unused_version
#define REFUSE(name, parameters)                                                                             \
    int name parameters {                                                                                    \
        return 11;                                                                                           \
    }
SGB_NVRTC_FUNCTIONS(REFUSE)
#undef nvrtcVersion

// NOLINTEND

int nvrtcVersion(int *major, int *minor) {
    *major = MAJOR;
    *minor = 4;
    return 0;
}
