// The op's variants and kernels.
#include <stdio.h>

#include "ops/fp8/fp8.h"

const SgbFp8Variant sgb_fp8_variants[] = {{{"fp8_wgmma_128x256", true, 256, 128}, 128, 1, 4, 1250},
                                          {{"fp8_wgmma_192x128", true, 128, 128}, 192, 1, 4, 950},
                                          {{"fp8_wgmma_128x128", true, 128, 128}, 128, 1, 6, 685},
                                          {{"fp8_wgmma_64x256", true, 256, 128}, 64, 2, 5, 715},
                                          {{"fp8_wgmma_64x128", true, 128, 128}, 64, 2, 8, 540},
                                          {{"fp8_mma_64x128", false, 128, 128}, 64, 2, 1, 2000},
                                          {{"fp8_project_wgmma_16", true, 16, 512}},
                                          {{"fp8_project_wgmma_32", true, 32, 512}},
                                          {{"fp8_project_wgmma_48", true, 48, 256}},
                                          {{"fp8_project_wgmma_64", true, 64, 256}},
                                          {{"fp8_project_wgmma_96", true, 96, 256}},
                                          {{"fp8_project_mma_32", false, 32, 256}}};
const int sgb_fp8_variant_count = SGB_COUNT(sgb_fp8_variants);

static int count_slots(void) {
    return SGB_FP8_VARIANT_SLOTS + 2 * sgb_fp8_variant_count;
}

static bool has_variant(const SgbDevice *device, int index) {
    return sgb_fp8_variants[index].tile.wgmma == sgb_has_wgmma(device);
}

static SgbVariantName name_variant(int index) {
    if (index >= sgb_fp8_variant_count)
        return (SgbVariantName){0};
    const SgbProjectVariant *v = &sgb_fp8_variants[index].tile;
    return (SgbVariantName){v->name, v->wgmma ? "wgmma" : "mma", SGB_TIER_TENSOR};
}

static void describe_support(int slot, SgbKernelSpec *spec) {
    static const struct {
        const char *name, *file;
        int threads;
    } KERNELS[SGB_FP8_VARIANT_SLOTS] = {{"fp8_encode"},
                                        {"fp8_encode_silu"},
                                        {"fp8_encode_gelu"},
                                        {"fp8_encode_gelu_tanh"},
                                        {"fp8_encode_gelu_new"},
                                        {"fp8_encode_norm", "fp8/norm.cu", SGB_FP8_NORM_THREADS},
                                        {"fp8_pad", "fp8/pad.cu", SGB_SUPPORT_THREADS},
                                        {"fp8_mix_experts", "decoding/mix.cu", SGB_MIXING_THREADS}};
    const bool encodes = slot < SGB_FP8_NORM_SLOT;
    sgb_start_spec(spec, SGB_FAMILY_FP8, slot, KERNELS[slot].name,
                   encodes ? "fp8/encode.cu" : KERNELS[slot].file);
    if (encodes)
        sgb_define(spec, "ACTIVATION", slot - 1);
    else
        spec->info.threads = KERNELS[slot].threads;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    if (slot < SGB_FP8_VARIANT_SLOTS) {
        describe_support(slot, spec);
        return true;
    }
    const int index = (slot - SGB_FP8_VARIANT_SLOTS) / 2,
              type = SGB_BF16 + (slot - SGB_FP8_VARIANT_SLOTS) % 2;
    const SgbFp8Variant *v = &sgb_fp8_variants[index];
    sgb_start_spec(spec, SGB_FAMILY_FP8, slot, v->tile.name,
                   !v->rows        ? "fp8/project.cu"
                   : v->tile.wgmma ? "fp8/gemm_wgmma.cu"
                                   : "fp8/gemm_mma.cu");
    spec->info.threads = sgb_fp8_threads(v);
    if (!v->rows) {
        snprintf(spec->info.name, sizeof spec->info.name, "%s_%s", v->tile.name,
                 type == SGB_BF16 ? "bf16" : "f16");
        sgb_define(spec, "TYPE", type);
        sgb_describe_projections(spec, &v->tile, 1);
        return has_variant(device, index);
    }
    sgb_name_variant(spec, v->tile.name, name_variant(index).backend);
    sgb_define(spec, "TILE_M", spec->info.tile_m = v->rows);
    sgb_define(spec, "TILE_N", spec->info.tile_n = v->tile.tile);
    if (v->tile.wgmma)
        sgb_define(spec, "PLAIN_POINTERS", 1);
    sgb_define(spec, "ACROSS", v->across);
    sgb_define(spec, "STAGES", spec->info.stages = v->stages);
    spec->info.tile_k = v->tile.step;
    return has_variant(device, index) && type == SGB_BF16;
}

const SgbKernelTable sgb_fp8_kernels = {count_slots, describe, name_variant, has_variant};
