#include "ops/dense/kernels.h"

#include <stdio.h>

#include "base/sizes.h"
#include "ops/dense/tiled.h"
#include "sgemm_bi/dense.h"

enum { TYPES = 2, SLOTS_PER_VARIANT = TYPES * SGB_LAYOUTS };

static const struct {
    const char *name, *file;
} BACKENDS[] = {{"fma", "dense/gemm_fma.cu"}, {"mma", "dense/gemm_mma.cu"}, {"wgmma", "dense/gemm_wgmma.cu"}},
  SUPPORT[] = {{"sum_segments", "dense/sum_segments.cu"}, {"align_rows", "dense/align_rows.cu"}};

static const struct {
    const char *name;
    int a, b;
    uint32_t flags;
} LAYOUTS[] = {{"nn", SGB_K_MAJOR, SGB_MN_MAJOR, 0},
               {"nt", SGB_K_MAJOR, SGB_K_MAJOR, SGB_TRANSPOSE_B},
               {"tn", SGB_MN_MAJOR, SGB_MN_MAJOR, SGB_TRANSPOSE_A},
               {"ones", SGB_ONES, SGB_MN_MAJOR, 0}};

const char *sgb_backend_name(SgbBackend backend) {
    return BACKENDS[backend].name;
}

int sgb_variant_tier(const SgbVariant *variant) {
    return variant->backend == SGB_FMA ? SGB_TIER_SCALAR : SGB_TIER_TENSOR;
}

int sgb_variant_threads(const SgbVariant *variant) {
    const int producer = variant->backend != SGB_WGMMA ? 0 : variant->warps_m > 4 ? 128 : 32;
    return variant->warps_m * variant->warps_n * 32 + producer;
}

// The sizes of the tiles in kernels_src/dense/loaders.cuh, which checks them when it is compiled.
static int operand_bytes(const SgbVariant *v, int type, int layout, int extent) {
    if (layout == SGB_ONES)
        return 0;
    int bytes = extent * v->tile_k * sgb_type_size(type);
    if (v->traits & SGB_WIDEN)
        bytes = 4 * extent * v->tile_k + (v->tile_k > 32 ? 4 * v->tile_k : 128);
    else if (v->backend == SGB_FMA && layout == SGB_K_MAJOR)
        bytes += 16 * extent;
    return (bytes + 127) & -128;
}

int sgb_kernel_shared_bytes(const SgbVariant *v, int type, SgbLayouts layouts) {
    const int stage = operand_bytes(v, type, LAYOUTS[layouts].a, v->tile_m) +
                      operand_bytes(v, type, LAYOUTS[layouts].b, v->tile_n);
    const int rest =
        v->backend == SGB_WGMMA ? SGB_TMA_BARRIER_BYTES + v->warps_m * v->buffers * SGB_TMA_PIECE_BYTES : 0;
    return v->stages * stage + rest;
}

int sgb_variant_shared_bytes(const SgbVariant *variant) {
    return sgb_kernel_shared_bytes(variant, variant->f32_layouts ? SGB_F32 : SGB_BF16, SGB_NT);
}

bool sgb_variant_is_spare(const SgbVariant *variant, const SgbDevice *device) {
    return (variant->traits & SGB_SPARE) && sgb_has_wgmma(device);
}

bool sgb_variant_fits(const SgbVariant *variant, const SgbDevice *device) {
    if (!device->every_variant && sgb_variant_is_spare(variant, device))
        return false;
    return (variant->backend != SGB_WGMMA || sgb_has_wgmma(device)) &&
           sgb_variant_shared_bytes(variant) <= device->shared_bytes;
}

static unsigned layout_bits(const SgbVariant *variant, int type) {
    return type == SGB_TYPE_F32 ? variant->f32_layouts : variant->narrow_layouts;
}

bool sgb_variant_takes(const SgbVariant *variant, int type, SgbLayouts layouts) {
    return layout_bits(variant, type) >> layouts & 1;
}

// A wgmma variant is one kernel, in the slot of its first layout: its main loop is small beside its epilogue.
int sgb_dense_slot(const SgbVariant *variant, int type, SgbLayouts layouts) {
    const int within = variant->backend == SGB_WGMMA ? __builtin_ctz(variant->narrow_layouts) : (int)layouts;
    return SGB_SUPPORT_SLOTS + (int)(variant - sgb_variants) * SLOTS_PER_VARIANT +
           (type != SGB_TYPE_F32) * SGB_LAYOUTS + within;
}

static int count_slots(void) {
    return SGB_SUPPORT_SLOTS + sgb_variant_count * SLOTS_PER_VARIANT;
}

void sgb_describe_dense(SgbKernelSpec *spec, const SgbVariant *v, int type, SgbLayouts layouts,
                        int shared_bytes) {
    sgb_start_spec(spec, SGB_FAMILY_DENSE, sgb_dense_slot(v, type, layouts), v->name,
                   BACKENDS[v->backend].file);
    SgbKernelInfo *info = &spec->info;
    const unsigned served = v->backend == SGB_WGMMA ? v->narrow_layouts : 1U << layouts;
    if (v->backend != SGB_WGMMA)
        snprintf(info->name, sizeof info->name, "%s_%s_%s", v->name, type == SGB_TYPE_F32 ? "f32" : "16bit",
                 LAYOUTS[layouts].name);
    sgb_describe_tile(spec, v, shared_bytes);
    if (layouts == SGB_ONES_N)
        info->role = SGB_KERNEL_BIAS_GRADIENT;
    info->dtypes = type == SGB_TYPE_16 ? 1U << SGB_BF16 | 1U << SGB_F16 : 1U << type;
    for (int i = 0; i < SGB_LAYOUTS; i++)
        info->layouts |= (served >> i & 1) << LAYOUTS[i].flags;
    sgb_define(spec, "TYPE", type);
    sgb_define(spec, "LAYOUT_A", LAYOUTS[layouts].a);
    sgb_define(spec, "LAYOUT_B", LAYOUTS[layouts].b);
    sgb_define(spec, "LAYOUT_BITS", (int)served);
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    if (slot < SGB_SUPPORT_SLOTS) {
        sgb_start_spec(spec, SGB_FAMILY_DENSE, slot, SUPPORT[slot].name, SUPPORT[slot].file);
        return true;
    }
    const int index = slot - SGB_SUPPORT_SLOTS,
              type = index / SGB_LAYOUTS % TYPES ? SGB_TYPE_16 : SGB_TYPE_F32;
    const SgbLayouts layouts = (SgbLayouts)(index % SGB_LAYOUTS);
    const SgbVariant *variant = &sgb_variants[index / SLOTS_PER_VARIANT];
    if (!sgb_variant_fits(variant, device) || !sgb_variant_takes(variant, type, layouts) ||
        sgb_dense_slot(variant, type, layouts) != slot)
        return false;
    sgb_describe_dense(spec, variant, type, layouts, sgb_kernel_shared_bytes(variant, type, layouts));
    return true;
}

const SgbFamily sgb_dense_family = {"dense", "SGB_FAMILY_DENSE", count_slots, describe};
