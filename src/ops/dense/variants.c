#include "ops/dense/variants.h"

#include "base/sizes.h"

enum { NN = 1 << SGB_NN, NT = 1 << SGB_NT, TN = 1 << SGB_TN, ONES = 1 << SGB_ONES_N, ALL = NN | NT | TN };
enum { PING_PONG = SGB_PING_PONG | SGB_PAIRS }; // paired blocks whose warpgroups ping-pong

// Sweeps on an H100 and an H200 chose these rows: each is the fastest by a margin for some shapes, and
// has only the layouts where it is. A backend's rows stay together, and between them take every layout.
// Rows of one name take different types or layouts. The costs are the output of tools/fit_costs.c.
// clang-format off
const SgbVariant sgb_variants[] = {
    // name                    backend    tile           warps  stages blocks  f32 and 16-bit layouts    traits  buffers
    {"gemm_fma_4x32",          SGB_FMA,     4,  32, 128,  1, 4,  5, 2, NN | NT | ONES, NN | NT | ONES, 0, 0,
     {7.12F, 4.20F, 20, 5974, 1.14F, 1.07F, 1.00F}},
    {"gemm_fma_16x32",         SGB_FMA,    16,  32,  64,  2, 2,  7, 2, NN | NT, NN | NT, 0, 0,
     {10.94F, 7.30F, 31, 6835, 1.12F, 1.02F, 0.97F}},
    {"gemm_fma_32x64",         SGB_FMA,    32,  64,  64,  2, 2,  3, 2, ALL,     0,       0, 0,
     {27.70F, 24.00F, 55, 4920, 1.49F, 1.32F, 0.94F}},
    {"gemm_fma_widen_32x64",   SGB_FMA,    32,  64,  64,  2, 2,  2, 2, 0,       NN | NT, SGB_WIDEN, 0,
     {26.75F, 31.19F, 44, 5365, 1.40F, 1.40F, 0.96F}},
    {"gemm_fma_widen_32x64",   SGB_FMA,    32,  64,  32,  2, 2,  2, 2, 0,       TN,      SGB_WIDEN | SGB_SPREAD, 0,
     {25.71F, 30.42F, 44, 5915, 1.40F, 1.40F, 1.00F}},
    {"gemm_fma_48x64",         SGB_FMA,    48,  64,  32,  2, 2,  5, 2, TN,      0,       0, 0,
     {37.88F, 39.35F, 86, 7380, 1.10F, 1.10F, 0.96F}},
    {"gemm_fma_48x64",         SGB_FMA,    48,  64,  32,  2, 2,  2, 2, 0,       TN,      SGB_WIDEN | SGB_SPREAD, 0,
     {36.92F, 41.36F, 86, 7241, 1.10F, 1.10F, 0.99F}},
    {"gemm_fma_widen_96x64",   SGB_FMA,    96,  64,  16,  2, 2,  2, 3, TN,      NT | TN, SGB_WIDEN, 0,
     {68.68F, 85.10F, 33, 8217, 1.10F, 1.10F, 1.00F}},
    {"gemm_fma_widen_64x128",  SGB_FMA,    64, 128,  16,  2, 2,  2, 3, ALL,     ALL,     SGB_WIDEN | SGB_CONTINUES, 0,
     {87.94F, 99.25F, 40, 4177, 1.10F, 1.10F, 0.96F}},
    {"gemm_fma_widen_96x128",  SGB_FMA,    96, 128,  16,  2, 2,  2, 2, NT,      0,       SGB_WIDEN, 0,
     {128.23F, 130.79F, 29, 7247, 1.10F, 1.10F, 1.00F}},
    {"gemm_fma_widen_128x256", SGB_FMA,   128, 256,   8,  4, 2,  2, 1, ALL,     ALL,     SGB_WIDEN, 0,
     {323.09F, 315.13F, 48, 2949, 1.10F, 1.10F, 1.00F}},

    {"gemm_mma_16x32",         SGB_MMA,    16,  32, 256,  1, 4,  4, 2, 0,       NN | NT, 0, 0,
     {3.09F, 2.89F, 17, 3771, 1.18F, 1.27F, 0.98F}},
    {"gemm_mma_32x32",         SGB_MMA,    32,  32, 128,  2, 2,  6, 2, 0,       NN | NT, SGB_SPARE, 0,
     {3.86F, 3.58F, 14, 4005, 1.19F, 1.28F, 1.00F}},
    {"gemm_mma_64x64",         SGB_MMA,    64,  64,  64,  2, 2,  4, 3, 0,       ALL,     SGB_CONTINUES, 0,
     {6.56F, 9.36F, 58, 3037, 1.26F, 1.24F, 1.00F}},
    {"gemm_mma_deep_64x64",    SGB_MMA,    64,  64, 128,  2, 2,  3, 2, 0,       TN,      SGB_SPARE, 0,
     {6.50F, 7.61F, 88, 3013, 1.37F, 1.28F, 0.99F}},
    {"gemm_mma_64x128",        SGB_MMA,    64, 128,  64,  2, 2,  4, 2, 0,       ALL,     SGB_SPARE, 0,
     {10.47F, 11.54F, 66, 2962, 1.18F, 1.14F, 0.98F}},
    {"gemm_mma_96x128",        SGB_MMA,    96, 128,  64,  2, 2,  3, 2, 0,       ALL,     SGB_SPARE, 0,
     {13.41F, 14.65F, 63, 3554, 1.37F, 1.28F, 0.98F}},
    {"gemm_mma_96x192",        SGB_MMA,    96, 192,  32,  2, 2,  5, 2, 0,       TN,      SGB_SPARE, 0,
     {18.87F, 20.26F, 74, 5219, 1.56F, 1.70F, 0.95F}},
    {"gemm_mma_128x128",       SGB_MMA,   128, 128,  64,  2, 2,  3, 2, 0,       ALL,     SGB_SPARE | SGB_CONTINUES, 0,
     {17.14F, 18.53F, 58, 3068, 1.41F, 1.34F, 0.98F}},

    {"gemm_wgmma_64x16",       SGB_WGMMA,  64,  16, 256,  4, 1,  5, 1, 0,       NN | NT, 0, 1,
     {2.80F, 2.16F, 33, 3173, 1.04F, 1.44F, 0.99F}},
    {"gemm_wgmma_64x32",       SGB_WGMMA,  64,  32, 256,  4, 1,  4, 1, 0,       NN | NT, SGB_ANY_STORE, 1,
     {3.76F, 2.40F, 12, 3196, 0.98F, 1.20F, 0.77F}},
    {"gemm_wgmma_64x64",       SGB_WGMMA,  64,  64, 128,  4, 1,  6, 1, 0,       ALL,     SGB_PAIRS | SGB_ANY_STORE, 2,
     {4.66F, 3.94F, 54, 2801, 1.11F, 1.14F, 0.87F}},
    {"gemm_wgmma_64x96",       SGB_WGMMA,  64,  96, 128,  4, 1,  5, 1, 0,       NN | NT, SGB_PAIRS, 3,
     {5.58F, 4.30F, 63, 2813, 1.12F, 1.11F, 1.12F}},
    {"gemm_wgmma_64x112",      SGB_WGMMA,  64, 112, 128,  4, 1,  4, 1, 0,       NT,      SGB_PAIRS, 2,
     {6.61F, 4.61F, 79, 2932, 1.19F, 1.20F, 1.00F}},
    {"gemm_wgmma_64x128",      SGB_WGMMA,  64, 128, 128,  4, 1,  4, 1, 0,       ALL,     SGB_ANY_STORE, 4,
     {6.64F, 5.26F, 35, 2622, 1.19F, 1.17F, 0.98F}},
    {"gemm_wgmma_64x192",      SGB_WGMMA,  64, 192,  64,  4, 1,  6, 1, 0,       NN | NT, 0, 3,
     {7.86F, 7.49F, 78, 1806, 1.24F, 1.11F, 1.04F}},
    {"gemm_wgmma_64x256",      SGB_WGMMA,  64, 256,  64,  4, 1,  5, 1, 0,       NN,      SGB_PAIRS, 3,
     {9.82F, 9.29F, 75, 1968, 1.10F, 1.10F, 0.96F}},
    {"gemm_wgmma_96x64",       SGB_WGMMA,  96,  64, 128,  8, 1,  5, 1, 0,       NN,      SGB_PAIRS, 1,
     {5.21F, 4.83F, 77, 2636, 1.22F, 1.24F, 0.97F}},
    {"gemm_wgmma_192x96",      SGB_WGMMA, 192,  96,  64, 12, 1,  5, 1, 0,       TN,      SGB_PAIRS, 1,
     {12.31F, 10.02F, 61, 517, 1.30F, 1.20F, 1.02F}},
    {"gemm_wgmma_192x128",     SGB_WGMMA, 192, 128,  64, 12, 1,  5, 1, 0,       TN,      SGB_PAIRS, 1,
     {15.36F, 14.53F, 48, 740, 1.37F, 1.32F, 1.01F}}, // between those of 192x96 and 192x192, and not fitted
    {"gemm_wgmma_128x128",     SGB_WGMMA, 128, 128,  64,  8, 1,  6, 1, 0,       ALL,     SGB_PING_PONG | SGB_ANY_STORE, 2,
     {10.93F, 9.31F, 18, 3286, 1.09F, 1.26F, 1.00F}},
    {"gemm_wgmma_128x160",     SGB_WGMMA, 128, 160,  64,  8, 1,  5, 1, 0,       NN | NT, PING_PONG, 2,
     {12.69F, 12.10F, 47, 2681, 1.14F, 1.19F, 1.08F}},
    {"gemm_wgmma_128x192",     SGB_WGMMA, 128, 192,  64,  8, 1,  5, 1, 0,       ALL,     PING_PONG, 1,
     {14.68F, 14.91F, 40, 1502, 1.20F, 1.40F, 1.00F}},
    {"gemm_wgmma_192x192",     SGB_WGMMA, 192, 192,  64, 12, 1,  4, 1, 0,       TN,      SGB_PAIRS, 1,
     {21.47F, 23.54F, 22, 1186, 1.50F, 1.56F, 1.00F}},
    {"gemm_wgmma_128x256",     SGB_WGMMA, 128, 256,  64,  8, 1,  4, 1, 0,       ALL,     SGB_PAIRS | SGB_CONTINUES, 2,
     {20.15F, 19.99F, 38, 362, 1.07F, 1.39F, 0.99F}},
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
