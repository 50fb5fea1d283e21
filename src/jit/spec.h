// What the planner hands to the compiler.
#ifndef SGB_BASE_KERNEL_H
#define SGB_BASE_KERNEL_H

#include "sgemm_bi/kernels.h"

typedef struct {
    SgbKernelInfo info;
    int slot;          // what its family's steps call it
    const char *file;  // in kernels_src/
    char defines[512]; // the lines that go before that file
} SgbKernelSpec;

#endif
