// The operation families. Family i has the public bit 1 << i, and needs only earlier ones.
#ifndef SGB_OPS_FAMILIES_H
#define SGB_OPS_FAMILIES_H

#include "runtime/steps.h"

typedef enum {
    SGB_DENSE,
    SGB_QUANTIZED,
    SGB_BINARY,
    SGB_QR,
    SGB_ROWS,
    SGB_ATTENTION,
    SGB_GROUPED,
    SGB_FAMILY_COUNT
} SgbFamilyIndex;

extern const SgbFamily *const sgb_families[SGB_FAMILY_COUNT];

// Fails if `families` has a bit that this version does not know.
int32_t sgb_check_families(uint32_t families);

// Those families and the ones that they need.
uint32_t sgb_with_needed_families(uint32_t families);

// The kernels that a family has on a device. Free *specs.
int32_t sgb_list_kernels(const SgbFamily *family, const SgbDevice *device, SgbKernelSpec **specs, int *count);

#endif
