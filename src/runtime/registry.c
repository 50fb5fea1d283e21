#include "runtime/registry.h"

#include "base/error.h"
#include "ops/attention/plan.h"
#include "ops/binary/plan.h"
#include "ops/dense/kernels.h"
#include "ops/grouped/plan.h"
#include "ops/qr/plan.h"
#include "ops/quantized/plan.h"
#include "ops/rows/plan.h"

const SgbFamily *const sgb_families[SGB_FAMILY_COUNT] = {
    [SGB_DENSE] = &sgb_dense_family,    [SGB_QUANTIZED] = &sgb_quantized_family,
    [SGB_BINARY] = &sgb_binary_family,  [SGB_QR] = &sgb_qr_family,
    [SGB_ROWS] = &sgb_rows_family,      [SGB_ATTENTION] = &sgb_attention_family,
    [SGB_GROUPED] = &sgb_grouped_family};

int32_t sgb_check_families(uint32_t families) {
    if ((families & ~SGB_FAMILY_NONE) >> SGB_FAMILY_COUNT)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "families is 0x%" PRIx32 ", which has a bit that is no SGB_FAMILY_", families);
    return SGB_OK;
}

uint32_t sgb_with_needed_families(uint32_t families) {
    for (int i = SGB_FAMILY_COUNT - 1; i >= 0; i--)
        families |= families >> i & 1 ? sgb_families[i]->needs : 0;
    return families;
}

int32_t sgb_list_kernels(const SgbFamily *family, const SgbDevice *device, SgbKernelSpec **specs,
                         int *count) {
    *count = 0;
    *specs = sgb_allocate((size_t)family->slots(), sizeof **specs);
    if (!*specs)
        return SGB_ERR_NO_MEMORY;
    // From the end: the slowest kernels to compile come last in the tables, and should start first.
    for (int slot = family->slots() - 1; slot >= 0; slot--)
        *count += family->describe(device, slot, &(*specs)[*count]);
    return SGB_OK;
}
