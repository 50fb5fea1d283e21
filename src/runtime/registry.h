// The list of ops, which the build writes into ops/list.h. Op i has the public bit 1 << i, and needs only
// earlier ones.
#ifndef SGB_RUNTIME_REGISTRY_H
#define SGB_RUNTIME_REGISTRY_H

#include "ops/list.h"
#include "runtime/op.h"

#define SGB_DECLARE_OP(name) extern const SgbOp sgb_##name##_op;
SGB_OPS(SGB_DECLARE_OP)

enum { SGB_ALL_FAMILIES = (1 << SGB_OP_COUNT) - 1 };

extern const SgbOp *const sgb_ops[SGB_OP_COUNT];

static inline int sgb_op_index(uint32_t family) {
    return __builtin_ctz(family);
}

// Fails if `families` has a bit that this version does not know.
int32_t sgb_check_families(uint32_t families);

// Those ops and the ones that they need.
uint32_t sgb_with_needed_ops(uint32_t families);

// By its call's name without "sgb_". NULL if there is none.
const SgbOperation *sgb_find_operation(const char *name);

// The kernels that those ops have on a device. Free *specs.
int32_t sgb_list_kernels(uint32_t families, const SgbDevice *device, SgbKernelSpec **specs, int *count);

#endif
