// The kernels that the dense variants stand for: for fma and mma, one for each layout and operand width.
#ifndef SGB_OPS_DENSE_KERNELS_H
#define SGB_OPS_DENSE_KERNELS_H

#include "ops/dense/variants.h"

enum { SGB_SLOT_SUM_SEGMENTS, SGB_SLOT_ALIGN_ROWS, SGB_SLOT_TINY, SGB_SUPPORT_SLOTS };

extern const SgbKernelTable sgb_dense_kernels;

int sgb_dense_slot(const SgbDevice *device, const SgbVariant *variant, int type, SgbLayouts layouts);

// Of the kernel that is like this one, but starts its chains from memory.
int sgb_continuing_slot(int slot);

// `type` is SGB_TYPE_F32 or SGB_TYPE_16.
void sgb_describe_dense(SgbKernelSpec *spec, const SgbVariant *variant, int type, SgbLayouts layouts,
                        int shared_bytes);

#endif
