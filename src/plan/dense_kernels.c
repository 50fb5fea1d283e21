#include "plan/dense_kernels.h"

#include <stdio.h>

#include "base/sizes.h"
#include "sgemm_bi/dense.h"

enum { TYPES = 2, SLOTS_PER_VARIANT = TYPES * SGB_LAYOUTS };

static const struct {
    const char *name, *file;
} FAMILIES[] = {{"fma", "gemm_fma.cu"}, {"mma", "gemm_mma.cu"}, {"wgmma", "gemm_wgmma.cu"}},
  SUPPORT[] = {{"sum_segments", "sum_segments.cu"}, {"align_rows", "align_rows.cu"}};

static const struct {
    const char *name;
    int a, b;
    uint32_t flags;
} LAYOUTS[] = {{"nn", SGB_K_MAJOR, SGB_MN_MAJOR, 0},
               {"nt", SGB_K_MAJOR, SGB_K_MAJOR, SGB_TRANSPOSE_B},
               {"tn", SGB_MN_MAJOR, SGB_MN_MAJOR, SGB_TRANSPOSE_A},
               {"ones", SGB_ONES, SGB_MN_MAJOR, 0}};

const char *sgb_kernel_family_name(SgbKernelFamily family) {
    return FAMILIES[family].name;
}

int sgb_variant_tier(const SgbVariant *variant) {
    return variant->family == SGB_FMA ? SGB_TIER_SCALAR : SGB_TIER_TENSOR;
}

int sgb_variant_threads(const SgbVariant *variant) {
    const int producer = variant->family != SGB_WGMMA ? 0 : variant->warps_m > 4 ? 128 : 32;
    return variant->warps_m * variant->warps_n * 32 + producer;
}

// The sizes of the tiles in kernels_src/common/loaders.cuh, which checks them when it is compiled.
static int operand_bytes(const SgbVariant *v, int type, int layout, int extent) {
    if (layout == SGB_ONES)
        return 0;
    int bytes = extent * v->tile_k * sgb_type_size(type);
    if (v->traits & SGB_WIDEN)
        bytes = 4 * extent * v->tile_k + (v->tile_k > 32 ? 4 * v->tile_k : 128);
    else if (v->family == SGB_FMA && layout == SGB_K_MAJOR)
        bytes += 16 * extent;
    return (bytes + 127) & -128;
}

int sgb_kernel_shared_bytes(const SgbVariant *v, int type, SgbLayouts layouts) {
    const int stage = operand_bytes(v, type, LAYOUTS[layouts].a, v->tile_m) +
                      operand_bytes(v, type, LAYOUTS[layouts].b, v->tile_n);
    const int rest =
        v->family == SGB_WGMMA ? SGB_TMA_BARRIER_BYTES + v->warps_m * v->buffers * SGB_TMA_PIECE_BYTES : 0;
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
    return (variant->family != SGB_WGMMA || sgb_has_wgmma(device)) &&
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
    const int within = variant->family == SGB_WGMMA ? __builtin_ctz(variant->narrow_layouts) : (int)layouts;
    return SGB_SUPPORT_SLOTS + (int)(variant - sgb_variants) * SLOTS_PER_VARIANT +
           (type != SGB_TYPE_F32) * SGB_LAYOUTS + within;
}

static int count_slots(void) {
    return SGB_SUPPORT_SLOTS + sgb_variant_count * SLOTS_PER_VARIANT;
}

static void describe_product(const SgbVariant *v, int type, SgbLayouts layouts, SgbKernelSpec *spec) {
    SgbKernelInfo *info = &spec->info;
    const unsigned served = v->family == SGB_WGMMA ? v->narrow_layouts : 1U << layouts;
    if (v->family == SGB_WGMMA)
        snprintf(info->name, sizeof info->name, "%s", v->name);
    else
        snprintf(info->name, sizeof info->name, "%s_%s_%s", v->name, type == SGB_TYPE_F32 ? "f32" : "16bit",
                 LAYOUTS[layouts].name);
    snprintf(info->variant, sizeof info->variant, "%s", v->name);
    snprintf(info->kernel_family, sizeof info->kernel_family, "%s", FAMILIES[v->family].name);
    info->role = layouts == SGB_ONES_N ? SGB_KERNEL_BIAS_GRADIENT : SGB_KERNEL_PRODUCT;
    info->tier = sgb_variant_tier(v);
    info->dtypes = type == SGB_TYPE_16 ? 1U << SGB_BF16 | 1U << SGB_F16 : 1U << type;
    for (int i = 0; i < SGB_LAYOUTS; i++)
        info->layouts |= (served >> i & 1) << LAYOUTS[i].flags;
    info->tile_m = v->tile_m;
    info->tile_n = v->tile_n;
    info->tile_k = v->tile_k;
    info->stages = v->stages;
    info->threads = sgb_variant_threads(v);
    info->shared_bytes = sgb_kernel_shared_bytes(v, type, layouts);
    spec->file = FAMILIES[v->family].file;

    const struct {
        const char *name;
        int value;
    } constants[] = {{"TYPE", type},
                     {"LAYOUT_A", LAYOUTS[layouts].a},
                     {"LAYOUT_B", LAYOUTS[layouts].b},
                     {"LAYOUT_BITS", (int)served},
                     {"TILE_M", v->tile_m},
                     {"TILE_N", v->tile_n},
                     {"TILE_K", v->tile_k},
                     {"WARPS_M", v->warps_m},
                     {"WARPS_N", v->warps_n},
                     {"STAGES", v->stages},
                     {"BLOCKS", v->blocks},
                     {"SHARED_BYTES", info->shared_bytes},
                     {"BUFFERS", v->buffers},
                     {"WIDEN", (v->traits & SGB_WIDEN) != 0},
                     {"ANY_STORE", (v->traits & SGB_ANY_STORE) != 0},
                     {"ALTERNATE", (v->traits & SGB_ALTERNATE) != 0}};
    size_t used = 0;
    for (size_t i = 0; i < SGB_COUNT(constants) && used < sizeof spec->defines; i++)
        used += (size_t)snprintf(spec->defines + used, sizeof spec->defines - used, "#define SGB_%s %d\n",
                                 constants[i].name, constants[i].value);
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    *spec = (SgbKernelSpec){.info = {.size = sizeof spec->info, .family = SGB_FAMILY_DENSE}, .slot = slot};
    if (slot < SGB_SUPPORT_SLOTS) {
        snprintf(spec->info.name, sizeof spec->info.name, "%s", SUPPORT[slot].name);
        spec->info.role = SGB_KERNEL_SUPPORT;
        spec->info.threads = SGB_SUPPORT_THREADS;
        spec->file = SUPPORT[slot].file;
        return true;
    }
    const int index = slot - SGB_SUPPORT_SLOTS,
              type = index / SGB_LAYOUTS % TYPES ? SGB_TYPE_16 : SGB_TYPE_F32;
    const SgbLayouts layouts = (SgbLayouts)(index % SGB_LAYOUTS);
    const SgbVariant *variant = &sgb_variants[index / SLOTS_PER_VARIANT];
    if (!sgb_variant_fits(variant, device) || !sgb_variant_takes(variant, type, layouts) ||
        sgb_dense_slot(variant, type, layouts) != slot)
        return false;
    describe_product(variant, type, layouts, spec);
    return true;
}

const SgbFamily sgb_dense_family = {"dense", "SGB_FAMILY_DENSE", count_slots, describe};
