#include "runtime/registry.h"

#include "runtime/operation.h"

#define ADDRESS(name) &sgb_##name##_op,
const SgbOp *const sgb_ops[SGB_OP_COUNT] = {SGB_OPS(ADDRESS)};

int32_t sgb_check_families(uint32_t families) {
    if ((families & ~SGB_FAMILY_NONE) >> SGB_OP_COUNT)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "families is 0x%" PRIx32 ", which has a bit that is no SGB_FAMILY_", families);
    return SGB_OK;
}

uint32_t sgb_with_needed_ops(uint32_t families) {
    for (int i = SGB_OP_COUNT - 1; i >= 0; i--)
        families |= families >> i & 1 ? sgb_ops[i]->needs : 0;
    return families & SGB_ALL_FAMILIES;
}

const SgbOperation *sgb_find_operation(const char *name) {
    for (int i = 0; i < SGB_OP_COUNT; i++)
        for (const SgbOperation *const *operation = sgb_ops[i]->operations; *operation; operation++)
            if (strcmp(name, (*operation)->name) == 0)
                return *operation;
    return NULL;
}

int32_t sgb_list_kernels(uint32_t families, const SgbDevice *device, SgbKernelSpec **specs, int *count) {
    size_t slots = 0;
    for (int i = 0; i < SGB_OP_COUNT; i++)
        slots += families >> i & 1 ? (size_t)sgb_ops[i]->kernels->slots() : 0;
    *count = 0;
    *specs = sgb_allocate(slots, sizeof **specs);
    if (!*specs)
        return SGB_ERR_NO_MEMORY;
    // From the end: the slowest kernels to compile come last in the tables, and should start first.
    for (int i = SGB_OP_COUNT - 1; i >= 0; i--)
        for (int slot = sgb_ops[i]->kernels->slots() - 1; families >> i & 1 && slot >= 0; slot--)
            *count += sgb_ops[i]->kernels->describe(device, slot, &(*specs)[*count]);
    return SGB_OK;
}
