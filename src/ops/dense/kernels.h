// The kernels that the dense variants stand for: for fma and mma, one for each layout and operand width.
#ifndef SGB_PLAN_DENSE_KERNELS_H
#define SGB_PLAN_DENSE_KERNELS_H

#include "ops/dense/variants.h"

enum { SGB_SLOT_SUM_SEGMENTS, SGB_SLOT_ALIGN_ROWS, SGB_SUPPORT_SLOTS };

extern const SgbFamily sgb_dense_family;

const char *sgb_backend_name(SgbBackend backend);
int sgb_variant_tier(const SgbVariant *variant);
int sgb_variant_threads(const SgbVariant *variant);

// Of the variant's most demanding kernel.
int sgb_variant_shared_bytes(const SgbVariant *variant);
int sgb_kernel_shared_bytes(const SgbVariant *variant, int type, SgbLayouts layouts);

bool sgb_variant_is_spare(const SgbVariant *variant, const SgbDevice *device);

// Whether the variant is compiled for the device, which must have its instructions and shared memory.
bool sgb_variant_fits(const SgbVariant *variant, const SgbDevice *device);

bool sgb_variant_takes(const SgbVariant *variant, int type, SgbLayouts layouts);

int sgb_dense_slot(const SgbVariant *variant, int type, SgbLayouts layouts);

// `type` is SGB_TYPE_F32 or SGB_TYPE_16.
void sgb_describe_dense(SgbKernelSpec *spec, const SgbVariant *variant, int type, SgbLayouts layouts,
                        int shared_bytes);

#endif
