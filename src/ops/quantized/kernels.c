#include "ops/quantized/kernels.h"

#include <stdio.h>

#include "sgemm_bi/dense.h"

enum {
    FP8 = 1 << SGB_FP8,
    FP4 = 1 << SGB_FP4_128,
    FP4_64 = 1 << SGB_FP4_64,
    SIGNS = 1 << SGB_SIGNS,
    BY_FP8 = 1 << SGB_SIGNS_BY_FP8,
    FORWARD = FP8 | FP4 | FP4_64 | SIGNS
};

// The costs were measured on an H200, on the fp8 and fp4 suites. Those of dX and of wgmma for 16 rows are
// estimates.
// clang-format off
const SgbQuantizedVariant sgb_quantized_variants[] = {
    // name                         backend    tile           warps stages blocks
    {{"quantized_mma_16x32",        SGB_MMA,    16,  32, 512,  1, 4, 4, 2, .cost = {2.3F, 2.7F, 50, 6000, 1.2F}}, FORWARD | BY_FP8},
    {{"quantized_mma_16x64",        SGB_MMA,    16,  64, 256,  1, 4, 4, 2, .cost = {3.9F, 4.2F, 50, 6000, 1.2F}}, FORWARD},
    {{"quantized_mma_32x64",        SGB_MMA,    32,  64, 256,  1, 4, 4, 1, .cost = {4.9F, 4.9F, 50, 6000, 1.2F}}, FORWARD},
    {{"quantized_mma_64x128",       SGB_MMA,    64, 128, 128,  1, 4, 6, 1, .cost = {14.0F, 14.0F, 150, 6000, 1.2F}}, FORWARD | BY_FP8},
    {{"quantized_mma_32x64_dx",     SGB_MMA,    32,  64,  64,  1, 8, 6, 2, .cost = {14.0F, 14.0F, 50, 6000, 1.2F}}, 1 << SGB_FP8_DX | 1 << SGB_FP4_DX},
    {{"quantized_mma_32x128_dx",    SGB_MMA,    32, 128,  64,  1, 8, 6, 2, .cost = {24.0F, 24.0F, 50, 6000, 1.2F}}, 1 << SGB_SIGNS_DX},

    {{"quantized_wgmma_16x32",      SGB_WGMMA,  16,  32, 512,  1, 8, 4, 1, .traits = SGB_PING_PONG, .cost = {2.0F, 2.0F, 50, 7000, 1.15F}}, FP8 | FP4 | FP4_64},
    {{"quantized_wgmma_16x64",      SGB_WGMMA,  16,  64, 256, 1, 12, 8, 1, .traits = SGB_PING_PONG, .cost = {3.2F, 3.2F, 50, 7000, 1.15F}}, FP8 | FP4 | FP4_64},
    {{"quantized_wgmma_16x128",     SGB_WGMMA,  16, 128, 256,  1, 8, 3, 1, .cost = {6.2F, 6.2F, 50, 7000, 1.15F}}, FP8 | FP4 | FP4_64},
    {{"quantized_wgmma_64x32",      SGB_WGMMA,  64,  32, 256,  1, 4, 6, 1, .cost = {3.6F, 3.6F, 300, 7000, 1.2F}}, FP8 | FP4 | FP4_64},
    {{"quantized_wgmma_64x64",      SGB_WGMMA,  64,  64, 256,  1, 4, 5, 1, .cost = {4.9F, 4.9F, 300, 7000, 1.2F}}, FORWARD},
    {{"quantized_wgmma_64x128",     SGB_WGMMA,  64, 128, 256,  1, 8, 4, 1, .cost = {9.0F, 9.0F, 300, 7000, 1.2F}}, FORWARD},
    {{"quantized_wgmma_128x128",    SGB_WGMMA, 128, 128, 128,  1, 8, 5, 1, .cost = {13.5F, 13.5F, 300, 7000, 1.2F}}, FP8 | FP4 | FP4_64},
};
// clang-format on

const int sgb_quantized_variant_count = SGB_COUNT(sgb_quantized_variants);

static const struct {
    const char *name;
    int code, group, layout;
    bool coded_a;
} DECODINGS[] = {[SGB_FP8] = {"fp8", SGB_CODE_E4M3, 0, SGB_K_MAJOR},
                 [SGB_FP4_128] = {"fp4_128", SGB_CODE_E2M1, 128, SGB_K_MAJOR},
                 [SGB_FP4_64] = {"fp4_64", SGB_CODE_E2M1, 64, SGB_K_MAJOR},
                 [SGB_SIGNS] = {"sign", SGB_CODE_SIGN, 0, SGB_K_MAJOR},
                 [SGB_SIGNS_BY_FP8] = {"sign_by_fp8", SGB_CODE_SIGN, 0, SGB_K_MAJOR, true},
                 [SGB_FP8_DX] = {"fp8", SGB_CODE_E4M3, 0, SGB_MN_MAJOR},
                 [SGB_FP4_DX] = {"fp4", SGB_CODE_E2M1, 0, SGB_MN_MAJOR},
                 [SGB_SIGNS_DX] = {"sign", SGB_CODE_SIGN, 0, SGB_MN_MAJOR}};

static const struct {
    const char *name, *file;
    int code;
} CODINGS[] = {
    [SGB_SLOT_QUANTIZE_FP8] = {"quantize_fp8", "quantized/quantize.cu", SGB_CODE_E4M3},
    [SGB_SLOT_QUANTIZE_FP4] = {"quantize_fp4", "quantized/quantize.cu", SGB_CODE_E2M1},
    [SGB_SLOT_DEQUANTIZE_FP8] = {"dequantize_fp8", "quantized/dequantize.cu", SGB_CODE_E4M3},
    [SGB_SLOT_DEQUANTIZE_FP4] = {"dequantize_fp4", "quantized/dequantize.cu", SGB_CODE_E2M1},
    [SGB_SLOT_QUANTIZE_BLOCKS] = {"quantize_fp8_blocks", "quantized/quantize_blocks.cu", SGB_CODE_E4M3},
    [SGB_SLOT_DEQUANTIZE_SIGN] = {"dequantize_sign", "quantized/dequantize.cu", SGB_CODE_SIGN}};

// The sizes of the tiles in kernels_src/quantized/code_loaders.cuh. The kernel checks them when it is
// compiled.
static int byte_tile(int code, int rows, int length) {
    return (int)sgb_round_up(rows * (length * code / 8 + 16), 128);
}

static int stage_bytes(const SgbVariant *v, SgbDecoding decoding) {
    const int code = DECODINGS[decoding].code, group = DECODINGS[decoding].group;
    const int a = DECODINGS[decoding].coded_a ? byte_tile(SGB_CODE_E4M3, v->tile_m, v->tile_k)
                                              : 2 * v->tile_m * v->tile_k;
    if (sgb_is_for_few_rows(v))
        return a + v->tile_n * v->tile_k * code / 8;
    if (DECODINGS[decoding].layout == SGB_MN_MAJOR)
        return a + byte_tile(code, v->tile_k, v->tile_n) + 4 * v->tile_k;
    return a + byte_tile(code, v->tile_n, v->tile_k) + (group ? 4 * v->tile_n * v->tile_k / group : 0);
}

// Of shared memory.
static int bytes_before_stages(const SgbVariant *v, SgbDecoding decoding) {
    const int table = DECODINGS[decoding].group ? SGB_PAIR_TABLE_BYTES : 0;
    return (v->backend == SGB_WGMMA ? SGB_TMA_BARRIER_BYTES : 0) +
           (sgb_is_for_few_rows(v) ? SGB_PASSED_CHAINS_BYTES + table : 0);
}

bool sgb_quantized_kernel(const SgbDevice *device, int variant, SgbDecoding decoding,
                          SgbQuantizedKernel *kernel) {
    SgbVariant v = sgb_quantized_variants[variant].variant;
    const bool wgmma = v.backend == SGB_WGMMA;
    const int stage = (int)sgb_round_up(stage_bytes(&v, decoding), wgmma ? 1024 : 128),
              rest = bytes_before_stages(&v, decoding);
    v.stages = (int)sgb_min(v.stages, (device->shared_bytes - rest) / stage);
    *kernel = (SgbQuantizedKernel){v, SGB_CODING_SLOTS + variant * SGB_DECODINGS + (int)decoding,
                                   v.stages * stage + rest};
    return (sgb_quantized_variants[variant].decodings >> decoding & 1) && v.stages >= 2 &&
           (!wgmma || sgb_has_wgmma(device));
}

static int count_slots(void) {
    return SGB_CODING_SLOTS + sgb_quantized_variant_count * SGB_DECODINGS;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    if (slot < SGB_CODING_SLOTS) {
        sgb_start_spec(spec, SGB_FAMILY_QUANTIZED, slot, CODINGS[slot].name, CODINGS[slot].file);
        sgb_define(spec, "CODE", CODINGS[slot].code);
        if (slot == SGB_SLOT_QUANTIZE_BLOCKS)
            spec->info.threads = SGB_BLOCK_QUANTIZING_THREADS;
        return true;
    }
    const SgbDecoding decoding = (SgbDecoding)((slot - SGB_CODING_SLOTS) % SGB_DECODINGS);
    SgbQuantizedKernel kernel;
    if (!sgb_quantized_kernel(device, (slot - SGB_CODING_SLOTS) / SGB_DECODINGS, decoding, &kernel))
        return false;
    sgb_start_spec(spec, SGB_FAMILY_QUANTIZED, slot, "",
                   sgb_is_for_few_rows(&kernel.variant)  ? "quantized/gemm_few_rows.cu"
                   : kernel.variant.backend == SGB_WGMMA ? "quantized/gemm_wgmma.cu"
                                                         : "quantized/gemm_mma.cu");
    snprintf(spec->info.name, sizeof spec->info.name, "%s_%s", kernel.variant.name, DECODINGS[decoding].name);
    sgb_describe_tile(spec, &kernel.variant, kernel.shared_bytes);
    spec->info.dtypes = DECODINGS[decoding].coded_a ? 1U << SGB_E4M3 : 1U << SGB_BF16 | 1U << SGB_F16;
    spec->info.layouts = 1U << (DECODINGS[decoding].layout == SGB_K_MAJOR ? SGB_TRANSPOSE_B : 0);
    sgb_define(spec, "CODE", DECODINGS[decoding].code);
    sgb_define(spec, "GROUP", DECODINGS[decoding].group);
    sgb_define(spec, "LAYOUT_B", DECODINGS[decoding].layout);
    sgb_define(spec, "CODED_A", DECODINGS[decoding].coded_a);
    return true;
}

static SgbVariantName name_variant(int index) {
    if (index < sgb_quantized_variant_count)
        return sgb_variant_name(&sgb_quantized_variants[index].variant);
    return (SgbVariantName){index == sgb_quantized_variant_count ? "dequantize" : NULL, "", SGB_TIER_TENSOR};
}

static bool has_variant(const SgbDevice *device, int index) {
    return index == sgb_quantized_variant_count ||
           sgb_quantized_variants[index].variant.backend != SGB_WGMMA || sgb_has_wgmma(device);
}

const SgbKernelTable sgb_quantized_kernels = {count_slots, describe, name_variant, has_variant};
