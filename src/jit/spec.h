// What the planner hands to the compiler.
#ifndef SGB_JIT_SPEC_H
#define SGB_JIT_SPEC_H

#include "sgemm_bi/kernels.h"

typedef struct {
    SgbKernelInfo info;
    int slot;          // what its op's steps call it
    const char *file;  // in kernels_src/
    char defines[512]; // the lines that go before that file
} SgbKernelSpec;

enum { SGB_SUPPORT_THREADS = 256 };

// Starts the spec of a support kernel. `family` is its op's SGB_FAMILY_ bit.
void sgb_start_spec(SgbKernelSpec *spec, uint32_t family, int slot, const char *name, const char *file);

// Gives the kernel the macro SGB_`name`.
void sgb_define(SgbKernelSpec *spec, const char *name, int value);

// Marks the kernel as one of those that stand in for a general one, and adds "_`what`" to its name.
void sgb_specialize(SgbKernelSpec *spec, const char *what);

// Says what `force` calls the kernel.
void sgb_name_variant(SgbKernelSpec *spec, const char *variant, const char *backend);

#endif
