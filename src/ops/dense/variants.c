#include "ops/dense/variants.h"

#include "base/sizes.h"

enum { NN = 1 << SGB_NN, NT = 1 << SGB_NT, TN = 1 << SGB_TN, ONES = 1 << SGB_ONES_N, ALL = NN | NT | TN };
enum { PING_PONG = SGB_PING_PONG | SGB_PAIRS }; // paired blocks whose warpgroups ping-pong

// Sweeps on an H100 and an H200 chose these rows: each is the fastest by a margin for some shapes, and
// has only the layouts where it is. A backend's rows stay together, and between them take every layout.
// The costs are the output of tools/fit_costs.c.
// clang-format off
const SgbVariant sgb_variants[] = {
    // name                    backend    tile           warps  stages blocks  f32 and 16-bit layouts    traits  buffers
    {"gemm_fma_4x32",          SGB_FMA,     4,  32, 128,  1, 4,  5, 2, NN | NT | ONES, NN | NT | ONES, 0, 0,
     {6.81F, 4.20F, 20, 5545, 1.17F, 1.13F}},
    {"gemm_fma_16x32",         SGB_FMA,    16,  32,  64,  2, 2,  7, 2, NN | NT, NN | NT, 0, 0,
     {10.51F, 7.30F, 28, 6077, 1.22F, 1.10F}},
    {"gemm_fma_32x64",         SGB_FMA,    32,  64,  64,  2, 2,  3, 2, ALL,     0,       0, 0,
     {26.74F, 24.00F, 55, 4640, 1.46F, 1.29F}},
    {"gemm_fma_widen_32x64",   SGB_FMA,    32,  64,  64,  2, 2,  2, 2, 0,       ALL,     SGB_WIDEN, 0,
     {25.71F, 31.19F, 44, 5915, 1.40F, 1.40F}},
    {"gemm_fma_48x64",         SGB_FMA,    48,  64,  32,  2, 2,  5, 2, TN,      TN,      0, 0,
     {39.38F, 43.86F, 86, 7313, 1.10F, 1.10F}},
    {"gemm_fma_widen_96x64",   SGB_FMA,    96,  64,  16,  2, 2,  2, 3, TN,      NT | TN, SGB_WIDEN, 0,
     {68.00F, 81.46F, 33, 7889, 1.10F, 1.10F}},
    {"gemm_fma_widen_64x128",  SGB_FMA,    64, 128,  16,  2, 2,  2, 3, ALL,     ALL,     SGB_WIDEN, 0,
     {84.08F, 102.77F, 40, 4015, 1.10F, 1.10F}},
    {"gemm_fma_widen_96x128",  SGB_FMA,    96, 128,  16,  2, 2,  2, 2, NT,      0,       SGB_WIDEN, 0,
     {129.38F, 128.84F, 29, 7248, 1.10F, 1.10F}},
    {"gemm_fma_widen_128x256", SGB_FMA,   128, 256,   8,  4, 2,  2, 1, ALL,     ALL,     SGB_WIDEN, 0,
     {323.06F, 312.00F, 52, 3006, 1.10F, 1.10F}},

    {"gemm_mma_16x32",         SGB_MMA,    16,  32, 256,  1, 4,  4, 2, 0,       NN | NT, 0, 0,
     {2.78F, 2.78F, 17, 5327, 1.17F, 1.22F}},
    {"gemm_mma_32x32",         SGB_MMA,    32,  32, 128,  2, 2,  6, 2, 0,       NN | NT, SGB_SPARE, 0,
     {3.92F, 3.18F, 14, 4089, 1.29F, 1.36F}},
    {"gemm_mma_64x64",         SGB_MMA,    64,  64,  64,  2, 2,  4, 3, 0,       ALL,     0, 0,
     {6.56F, 9.36F, 57, 3611, 1.37F, 1.21F}},
    {"gemm_mma_64x128",        SGB_MMA,    64, 128,  64,  2, 2,  4, 2, 0,       ALL,     SGB_SPARE, 0,
     {10.31F, 11.83F, 66, 3470, 1.37F, 1.22F}},
    {"gemm_mma_96x128",        SGB_MMA,    96, 128,  64,  2, 2,  3, 2, 0,       ALL,     SGB_SPARE, 0,
     {13.34F, 14.57F, 58, 4226, 1.56F, 1.37F}},
    {"gemm_mma_128x128",       SGB_MMA,   128, 128,  64,  2, 2,  3, 2, 0,       ALL,     SGB_SPARE, 0,
     {16.64F, 18.53F, 52, 3580, 1.59F, 1.36F}},

    {"gemm_wgmma_64x16",       SGB_WGMMA,  64,  16, 256,  4, 1,  5, 1, 0,       NN | NT, 0, 1,
     {2.39F, 1.46F, 39, 4824, 1.27F, 1.49F}},
    {"gemm_wgmma_64x32",       SGB_WGMMA,  64,  32, 256,  4, 1,  4, 1, 0,       NN | NT, SGB_ANY_STORE, 1,
     {3.19F, 2.07F, 9, 3854, 1.13F, 1.41F}},
    {"gemm_wgmma_64x64",       SGB_WGMMA,  64,  64, 128,  4, 1,  6, 1, 0,       ALL,     SGB_PAIRS | SGB_ANY_STORE, 2,
     {4.57F, 3.22F, 41, 3214, 1.25F, 1.22F}},
    {"gemm_wgmma_64x96",       SGB_WGMMA,  64,  96, 128,  4, 1,  5, 1, 0,       NN | NT, SGB_PAIRS, 3,
     {6.03F, 3.62F, 63, 3672, 1.22F, 1.26F}},
    {"gemm_wgmma_64x112",      SGB_WGMMA,  64, 112, 128,  4, 1,  4, 1, 0,       NT,      SGB_PAIRS, 2,
     {7.19F, 4.30F, 84, 3659, 1.23F, 1.20F}},
    {"gemm_wgmma_64x128",      SGB_WGMMA,  64, 128, 128,  4, 1,  4, 1, 0,       ALL,     SGB_ANY_STORE, 4,
     {6.39F, 3.95F, 33, 3407, 1.34F, 1.14F}},
    {"gemm_wgmma_64x192",      SGB_WGMMA,  64, 192,  64,  4, 1,  6, 1, 0,       NN | NT, 0, 3,
     {7.98F, 6.96F, 74, 2478, 1.43F, 1.39F}},
    {"gemm_wgmma_64x256",      SGB_WGMMA,  64, 256,  64,  4, 1,  5, 1, 0,       NN,      SGB_PAIRS, 3,
     {12.00F, 10.35F, 48, 1643, 1.10F, 1.07F}},
    {"gemm_wgmma_192x96",      SGB_WGMMA, 192,  96,  64, 12, 1,  5, 1, 0,       TN,      0, 1,
     {13.52F, 8.70F, 43, 655, 1.30F, 1.34F}},
    {"gemm_wgmma_128x128",     SGB_WGMMA, 128, 128,  64,  8, 1,  6, 1, 0,       ALL,     PING_PONG | SGB_ANY_STORE, 2,
     {10.93F, 9.70F, 15, 3904, 1.35F, 1.33F}},
    {"gemm_wgmma_128x160",     SGB_WGMMA, 128, 160,  64,  8, 1,  5, 1, 0,       NN | NT, PING_PONG, 2,
     {13.07F, 11.86F, 39, 3546, 1.37F, 1.28F}},
    {"gemm_wgmma_128x192",     SGB_WGMMA, 128, 192,  64,  8, 1,  5, 1, 0,       ALL,     PING_PONG, 1,
     {14.68F, 14.62F, 36, 2586, 1.32F, 1.47F}},
    {"gemm_wgmma_192x192",     SGB_WGMMA, 192, 192,  64, 12, 1,  4, 1, 0,       TN,      SGB_PAIRS, 1,
     {21.47F, 22.62F, 28, 1347, 1.50F, 1.56F}},
    {"gemm_wgmma_128x256",     SGB_WGMMA, 128, 256,  64,  8, 1,  4, 1, 0,       ALL,     SGB_PAIRS, 2,
     {20.03F, 20.09F, 48, 285, 1.27F, 1.27F}},
};
// clang-format on

const int sgb_variant_count = SGB_COUNT(sgb_variants);
_Static_assert(SGB_COUNT(sgb_variants) <= SGB_MOST_VARIANTS, "a force has a bit for each");
const char *sgb_backend_name(SgbBackend backend) {
    static const char *const NAMES[] = {"fma", "mma", "wgmma"};
    return NAMES[backend];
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
    const int stage = operand_bytes(v, type, sgb_layout_of_a(layouts), v->tile_m) +
                      operand_bytes(v, type, sgb_layout_of_b(layouts), v->tile_n);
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

SgbVariantName sgb_variant_name(const SgbVariant *variant) {
    return (SgbVariantName){variant->name, sgb_backend_name(variant->backend), sgb_variant_tier(variant)};
}
