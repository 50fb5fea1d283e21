#include "ops/attention/online_kernels.h"

#include <stdio.h>

// Those without wgmma fit 99 KiB of shared memory.
const SgbOnlineVariant sgb_online_variants[] = {
    {"online_wgmma_64", SGB_TIER_TENSOR, 64, {{8, 128, 2}, {8, 128, 4}, {8, 64, 4}}, true},
    {"online_wgmma_128", SGB_TIER_TENSOR, 128, {{8, 128, 2}, {8, 128, 2}, {8, 64, 4}}, true},
    {"online_wgmma_256", SGB_TIER_TENSOR, 256, {{8, 64, 2}, {8, 32, 3}, {8, 32, 2}}, true},
    {"online_mma_64", SGB_TIER_TENSOR, 64, {{4, 128, 2}, {4, 32, 2}, {4, 32, 2}}},
    {"online_mma_128", SGB_TIER_TENSOR, 128, {{4, 64, 2}, {4, 32, 2}, {4, 32, 2}}},
    {"online_mma_256", SGB_TIER_TENSOR, 256, {{4, 32, 2}, {4, 16, 1}, {4, 16, 1}}},
    {"online_mma_512", SGB_TIER_TENSOR, 512, {{2, 16, 2}, {1, 16, 2}, {1, 16, 2}}},
    {"online_fma_64", SGB_TIER_SCALAR, 64, {{4, 16, 2}, {4, 16, 2}, {4, 16, 2}}},
    {"online_fma_128", SGB_TIER_SCALAR, 128, {{4, 16, 2}, {4, 8, 2}, {4, 8, 2}}},
    {"online_fma_256", SGB_TIER_SCALAR, 256, {{2, 16, 2}, {2, 8, 2}, {2, 8, 2}}},
    {"online_fma_512", SGB_TIER_SCALAR, 512, {{1, 8, 2}, {1, 8, 1}, {1, 8, 1}}},
    {NULL}};

enum { VARIANTS = SGB_COUNT(sgb_online_variants) - 1 };

// Tensor cores have a kernel for each type, and the second slot of a pair is f16's.
int sgb_online_slot(const SgbOnlineVariant *v, SgbOnlinePass pass, int type) {
    return SGB_ONLINE_ROWS_SLOT + 1 + 2 * ((int)(v - sgb_online_variants) * SGB_ONLINE_PASSES + (int)pass) +
           (v->tier == SGB_TIER_TENSOR && type == SGB_TYPE_F16);
}

int sgb_online_threads(const SgbOnlineVariant *v, SgbOnlinePass pass) {
    return 32 * v->tilings[pass].warps + (v->wgmma ? 128 : 0);
}

// Each kernel checks its own.
int sgb_online_shared_bytes(const SgbOnlineVariant *v, SgbOnlinePass pass) {
    const SgbOnlineTiling t = v->tilings[pass];
    const int pitch = v->head_dim * (v->tier == SGB_TIER_SCALAR ? 4 : 2) + (v->wgmma ? 0 : 16),
              rows = 16 * t.warps;
    const int totals = rows * (int)sgb_min(v->head_dim, SGB_ONLINE_SLICE) * 4;
    if (pass == SGB_ONLINE_FORWARD)
        return totals +
               (v->wgmma ? t.step * (2 * t.stages * pitch + 128) + 128 : (rows + t.stages * t.step) * pitch);
    return (v->wgmma ? 1024 : 0) + 2 * rows * pitch +
           t.stages * t.step * (2 * pitch + (pass == SGB_ONLINE_DKV ? (int)sizeof(SgbQueryFacts) : 0));
}

static const char *backend_of(const SgbOnlineVariant *v) {
    return v->wgmma ? "wgmma" : v->tier == SGB_TIER_SCALAR ? "fma" : "mma";
}

static int count_slots(void) {
    return 1 + 2 * VARIANTS * SGB_ONLINE_PASSES;
}

static bool has_variant(const SgbDevice *device, int index) {
    return !sgb_online_variants[index].wgmma || sgb_has_wgmma(device);
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const NAMES[][3] = {
        {"forward", "attention/online/forward.cu", "attention/online/forward_wgmma.cu"},
        {"dq", "attention/online/dq.cu", "attention/online/backward_wgmma.cu"},
        {"dkv", "attention/online/dkv.cu", "attention/online/backward_wgmma.cu"}};
    sgb_start_spec(spec, SGB_FAMILY_ATTENTION, SGB_FIRST_ONLINE_SLOT + slot, "online_rows",
                   "attention/online/rows.cu");
    spec->info.threads = 32 * SGB_ONLINE_ROW_WARPS;
    sgb_define(spec, "PLAIN_POINTERS", 1);
    if (slot == 0)
        return true;
    const int index = (slot - 1) / 2, type = slot % 2 ? SGB_TYPE_BF16 : SGB_TYPE_F16;
    const SgbOnlineVariant *v = &sgb_online_variants[index / SGB_ONLINE_PASSES];
    const SgbOnlinePass pass = (SgbOnlinePass)(index % SGB_ONLINE_PASSES);
    const bool scalar = v->tier == SGB_TIER_SCALAR;
    if (sgb_online_slot(v, pass, type) != spec->slot || !has_variant(device, index / SGB_ONLINE_PASSES))
        return false;
    snprintf(spec->info.name, sizeof spec->info.name, "online_%s_%s_%d%s", NAMES[pass][0], backend_of(v),
             v->head_dim,
             scalar                 ? ""
             : type == SGB_TYPE_F16 ? "_f16"
                                    : "_bf16");
    sgb_name_variant(spec, v->name, backend_of(v));
    spec->file = NAMES[pass][1 + v->wgmma];
    spec->info.tier = v->tier;
    spec->info.threads = sgb_online_threads(v, pass);
    spec->info.shared_bytes = sgb_online_shared_bytes(v, pass);
    sgb_define(spec, "SCALAR", scalar);
    sgb_define(spec, "TILE_TYPE", scalar ? SGB_TYPE_F32 : type);
    sgb_define(spec, "HEAD_DIM", v->head_dim);
    sgb_define(spec, "WARPS", v->tilings[pass].warps);
    sgb_define(spec, "STEP", v->tilings[pass].step);
    sgb_define(spec, "STAGES", v->tilings[pass].stages);
    sgb_define(spec, "SHARED_BYTES", spec->info.shared_bytes);
    sgb_define(spec, "OF_KEYS", pass == SGB_ONLINE_DKV);
    return true;
}

static SgbVariantName name_variant(int index) {
    const SgbOnlineVariant *v = &sgb_online_variants[sgb_min(index, VARIANTS)];
    return (SgbVariantName){v->name, backend_of(v), v->tier};
}

const SgbKernelTable sgb_online_kernels = {count_slots, describe, name_variant, has_variant};
