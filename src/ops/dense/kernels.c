#include "ops/dense/kernels.h"

#include <stdio.h>

#include "base/sizes.h"
#include "ops/dense/tiled.h"
#include "sgemm_bi/dense.h"

// What a kernel may be compiled for.
static const struct {
    int type;
    const char *name;
} TYPES[] = {{SGB_TYPE_F32, "f32"}, {SGB_TYPE_BF16, "bf16"}, {SGB_TYPE_F16, "f16"}, {SGB_TYPE_16, "16bit"}};

enum { EITHER_16 = 3, SLOTS_PER_VARIANT = SGB_COUNT(TYPES) * SGB_LAYOUTS };

static const char *const FILES[] = {"dense/gemm_fma.cu", "dense/gemm_mma.cu", "dense/gemm_wgmma.cu"};

static const struct {
    const char *name, *file;
} SUPPORT[] = {{"sum_segments", "dense/sum_segments.cu"},
               {"align_rows", "dense/align_rows.cu"},
               {"gemm_tiny", "dense/gemm_tiny.cu"}};

static const struct {
    const char *name;
    uint32_t flags;
} LAYOUTS[] = {{"nn", 0}, {"nt", SGB_TRANSPOSE_B}, {"tn", SGB_TRANSPOSE_A}, {"ones", 0}};

static int type_index(int type) {
    return type == SGB_TYPE_16 ? EITHER_16 : type;
}

static int slot_of(const SgbVariant *variant, int type, SgbLayouts layouts) {
    return SGB_SUPPORT_SLOTS + (int)(variant - sgb_variants) * SLOTS_PER_VARIANT +
           type_index(type) * SGB_LAYOUTS + (int)layouts;
}

// Unless it is specialised, a wgmma variant is one kernel, in the slot of its first layout.
int sgb_dense_slot(const SgbDevice *device, const SgbVariant *variant, int type, SgbLayouts layouts) {
    if (variant->backend != SGB_WGMMA)
        return slot_of(variant, type == SGB_TYPE_F32 ? type : SGB_TYPE_16, layouts);
    return device->specialized
               ? slot_of(variant, type, layouts)
               : slot_of(variant, SGB_TYPE_16, (SgbLayouts)__builtin_ctz(variant->narrow_layouts));
}

int sgb_continuing_slot(int slot) {
    return slot + sgb_variant_count * SLOTS_PER_VARIANT;
}

static int count_slots(void) {
    return SGB_SUPPORT_SLOTS + 2 * sgb_variant_count * SLOTS_PER_VARIANT;
}

void sgb_describe_dense(SgbKernelSpec *spec, const SgbVariant *v, int type, SgbLayouts layouts,
                        int shared_bytes) {
    sgb_start_spec(spec, SGB_FAMILY_DENSE, slot_of(v, type, layouts), v->name, FILES[v->backend]);
    SgbKernelInfo *info = &spec->info;
    const bool any_layout = v->backend == SGB_WGMMA && type == SGB_TYPE_16;
    const unsigned served = any_layout ? v->narrow_layouts : 1U << layouts;
    if (!any_layout)
        snprintf(info->name, sizeof info->name, "%s_%s_%s", v->name, TYPES[type_index(type)].name,
                 LAYOUTS[layouts].name);
    info->specialized = type == SGB_TYPE_BF16 || type == SGB_TYPE_F16;
    sgb_describe_tile(spec, v, shared_bytes);
    if (layouts == SGB_ONES_N)
        info->role = SGB_KERNEL_BIAS_GRADIENT;
    info->dtypes = type == SGB_TYPE_16 ? 1U << SGB_BF16 | 1U << SGB_F16 : 1U << type;
    for (int i = 0; i < SGB_LAYOUTS; i++)
        info->layouts |= (served >> i & 1) << LAYOUTS[i].flags;
    sgb_define(spec, "TYPE", type);
    sgb_define(spec, "LAYOUT_A", sgb_layout_of_a(layouts));
    sgb_define(spec, "LAYOUT_B", sgb_layout_of_b(layouts));
    sgb_define(spec, "LAYOUT_BITS", (int)served);
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    if (slot < SGB_SUPPORT_SLOTS) {
        sgb_start_spec(spec, SGB_FAMILY_DENSE, slot, SUPPORT[slot].name, SUPPORT[slot].file);
        return true;
    }
    const bool continues = slot >= sgb_continuing_slot(SGB_SUPPORT_SLOTS);
    slot -= continues ? sgb_continuing_slot(0) : 0;
    const int index = slot - SGB_SUPPORT_SLOTS, type = TYPES[index % SLOTS_PER_VARIANT / SGB_LAYOUTS].type;
    const SgbLayouts layouts = (SgbLayouts)(index % SGB_LAYOUTS);
    const SgbVariant *variant = &sgb_variants[index / SLOTS_PER_VARIANT];
    if (!sgb_variant_fits(variant, device) || !sgb_variant_takes(variant, type, layouts) ||
        sgb_dense_slot(device, variant, type == SGB_TYPE_16 ? SGB_TYPE_BF16 : type, layouts) != slot)
        return false;
    sgb_describe_dense(spec, variant, type, layouts, sgb_kernel_shared_bytes(variant, type, layouts));
    if (!continues)
        return true;
    const size_t named = strlen(spec->info.name);
    snprintf(spec->info.name + named, sizeof spec->info.name - named, "_continued");
    spec->slot = sgb_continuing_slot(slot);
    spec->info.role = SGB_KERNEL_SUPPORT;
    sgb_define(spec, "CONTINUES", 1);
    return variant->traits & SGB_CONTINUES && spec->info.layouts >> SGB_TRANSPOSE_A & 1;
}

static SgbVariantName name_variant(int index) {
    return index < sgb_variant_count ? sgb_variant_name(&sgb_variants[index]) : (SgbVariantName){0};
}

static bool has_variant(const SgbDevice *device, int index) {
    return sgb_variant_fits(&sgb_variants[index], device);
}

const SgbKernelTable sgb_dense_kernels = {count_slots, describe, name_variant, has_variant};
