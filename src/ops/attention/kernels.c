#include "ops/attention/kernels.h"

#include <stdio.h>

#include "attention/spread.h"

// Those without wgmma fit 99 KiB of shared memory.
const SgbAttentionVariant sgb_attention_variants[] = {
    {"online_wgmma_64", SGB_TIER_TENSOR, 64, {{12, 128, 2}, {8, 128, 4}, {8, 96, 4}}, SGB_WGMMA_KIND},
    {"online_wgmma_64", SGB_TIER_TENSOR, 64, {{8, 128, 2}, {8, 64, 4}, {8, 64, 4}}, SGB_WGMMA_KIND, true},
    {"online_wgmma_128", SGB_TIER_TENSOR, 128, {{8, 128, 2}, {8, 96, 3}, {8, 64, 4}}, SGB_WGMMA_KIND},
    {"online_wgmma_128", SGB_TIER_TENSOR, 128, {{8, 128, 2}, {8, 64, 4}, {8, 64, 4}}, SGB_WGMMA_KIND, true},
    {"online_wgmma_256",
     SGB_TIER_TENSOR,
     256,
     {{8, 64, 2, true}, {8, 48, 2, true}, {8, 48, 2, true}},
     SGB_WGMMA_KIND},
    {"online_wgmma_256",
     SGB_TIER_TENSOR,
     256,
     {{8, 64, 2, true}, {8, 48, 2, true}, {8, 48, 2, true}},
     SGB_WGMMA_KIND,
     true},
    {"online_spread_128", SGB_TIER_TENSOR, 128, {{1, 128}, {1, 128}}, SGB_SPREAD_KIND},
    {"online_spread_256", SGB_TIER_TENSOR, 256, {{1, 128}, {1, 128}}, SGB_SPREAD_KIND},
    {"online_decode_128", SGB_TIER_TENSOR, 128, {{1, 128, 4}}, SGB_DECODING_KIND},
    {"online_decode_256", SGB_TIER_TENSOR, 256, {{1, 128, 4, true}}, SGB_DECODING_KIND},
    {"online_decode_512", SGB_TIER_TENSOR, 512, {{1, 128, 4}}, SGB_DECODING_KIND},
    {"online_mma_64", SGB_TIER_TENSOR, 64, {{4, 128, 2}, {4, 32, 2}, {4, 32, 2}}},
    {"online_mma_128", SGB_TIER_TENSOR, 128, {{4, 64, 2}, {4, 32, 2}, {4, 32, 2}}},
    {"online_mma_256", SGB_TIER_TENSOR, 256, {{4, 64, 2, true}, {4, 32, 1, true}, {4, 32, 1}}},
    {"online_mma_512", SGB_TIER_TENSOR, 512, {{2, 16, 2}, {1, 16, 2}, {1, 16, 2}}},
    {"online_fma_64", SGB_TIER_SCALAR, 64, {{4, 16, 2}, {4, 16, 2}, {4, 16, 2}}},
    {"online_fma_128", SGB_TIER_SCALAR, 128, {{4, 16, 2}, {4, 8, 2}, {4, 8, 2}}},
    {"online_fma_256", SGB_TIER_SCALAR, 256, {{2, 16, 2}, {2, 8, 2}, {2, 8, 2}}},
    {"online_fma_512", SGB_TIER_SCALAR, 512, {{1, 8, 2}, {1, 8, 1}, {1, 8, 1}}},
    {NULL}};

enum { VARIANTS = SGB_COUNT(sgb_attention_variants) - 1 };

// Tensor cores have a kernel for each type, and the second slot of a pair is f16's.
int sgb_attention_slot(const SgbAttentionVariant *v, SgbAttentionPass pass, int type) {
    return SGB_ATTENTION_MERGE_SLOT + 1 +
           2 * ((int)(v - sgb_attention_variants) * SGB_ATTENTION_PASSES + (int)pass) +
           (v->tier == SGB_TIER_TENSOR && type == SGB_TYPE_F16);
}

int sgb_attention_threads(const SgbAttentionVariant *v, SgbAttentionPass pass) {
    if (v->kind == SGB_SPREAD_KIND && pass == SGB_PASS_SUMS)
        return SGB_SUMMING_THREADS;
    return v->kind == SGB_DECODING_KIND ? 320
                                        : 32 * v->tilings[pass].warps + (v->kind == SGB_WGMMA_KIND ? 128 : 0);
}

int sgb_attention_box_rows(const SgbAttentionVariant *v, SgbAttentionPass pass) {
    const int steps = 64 | v->tilings[pass].step | (pass == SGB_PASS_DQ ? v->tilings[SGB_PASS_DKV].step : 0);
    return steps & -steps;
}

static int wgmma_bytes(const SgbAttentionVariant *v, SgbAttentionPass pass) {
    const SgbAttentionTiling t = v->tilings[pass], keys = v->tilings[SGB_PASS_DKV];
    const int pitch = 2 * v->head_dim, rows = 16 * t.warps, barriers = 256;
    if (pass == SGB_PASS_FORWARD) {
        const int queries = v->head_dim > 128 || t.warps > 8 ? pitch : 0,
                  totals = v->head_dim > 128 ? 0 : 2 * pitch;
        return t.step * (2 * t.stages * pitch + 128) + rows * (queries + totals) + barriers;
    }
    if (pass == SGB_PASS_STORED)
        return 4 * (SGB_STORED_TILE_BYTES + 64 * pitch) + barriers;
    return 2 * rows * pitch + barriers + v->options * 4 * 32 * t.warps +
           (int)sgb_max(t.stages * t.step * 2 * pitch, keys.stages * keys.step * (2 * pitch + 12));
}

// Each kernel checks its own.
int sgb_attention_shared_bytes(const SgbAttentionVariant *v, SgbAttentionPass pass) {
    const SgbAttentionTiling t = v->tilings[pass];
    const int pitch = v->head_dim * (v->tier == SGB_TIER_SCALAR ? 4 : 2) + 16, rows = 16 * t.warps;
    if (v->kind == SGB_WGMMA_KIND)
        return wgmma_bytes(v, pass);
    if (v->kind == SGB_SPREAD_KIND)
        return pass == SGB_PASS_SUMS ? SGB_VALUES_AT : (rows + SGB_SCORED_KEYS) * pitch;
    if (v->kind == SGB_DECODING_KIND)
        return 3072 + t.stages * t.step * 128 +
               rows * (2 * v->head_dim + 4 * t.step + 4 * sgb_attention_slice(v, pass));
    if (pass == SGB_PASS_FORWARD)
        return (t.wide ? 0 : rows * sgb_attention_slice(v, pass) * 4) + (rows + t.stages * t.step) * pitch;
    return 2 * (rows + t.stages * t.step) * pitch;
}

static const char *backend_of(const SgbAttentionVariant *v) {
    return v->kind == SGB_WGMMA_KIND ? "wgmma" : v->tier == SGB_TIER_SCALAR ? "fma" : "mma";
}

static int count_slots(void) {
    return 2 + 2 * VARIANTS * SGB_ATTENTION_PASSES;
}

static bool has_variant(const SgbDevice *device, int index) {
    return sgb_attention_variants[index].kind != SGB_WGMMA_KIND || sgb_has_wgmma(device);
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const struct {
        const char *name, *file;
    } KERNELS[][SGB_ATTENTION_PASSES] = {
        [SGB_PORTABLE_KIND] = {{"forward", "attention/forward.cu"},
                               {"dq", "attention/dq.cu"},
                               {"dkv", "attention/dkv.cu"}},
        [SGB_WGMMA_KIND] = {{"forward", "attention/forward_wgmma.cu"},
                            {"backward", "attention/backward_wgmma.cu"},
                            {"dq", "attention/dq_wgmma.cu"}},
        [SGB_DECODING_KIND] = {{"decode", "attention/decode.cu"}},
        [SGB_SPREAD_KIND] = {{"scores", "attention/spread_scores.cu"}, {"sums", "attention/spread_sums.cu"}}};
    const bool merges = slot == SGB_ATTENTION_MERGE_SLOT;
    sgb_start_spec(spec, SGB_FAMILY_ATTENTION, slot, merges ? "attention_merge" : "attention_rows",
                   merges ? "attention/merge.cu" : "attention/rows.cu");
    spec->info.threads = merges ? SGB_ATTENTION_MAX_DEPTH : 32 * SGB_ATTENTION_ROW_WARPS;
    sgb_define(spec, "PLAIN_POINTERS", 1);
    if (spec->slot <= SGB_ATTENTION_MERGE_SLOT)
        return true;
    const int index = slot / 2 - 1, type = slot % 2 ? SGB_TYPE_F16 : SGB_TYPE_BF16;
    const SgbAttentionVariant *v = &sgb_attention_variants[index / SGB_ATTENTION_PASSES];
    const SgbAttentionPass pass = (SgbAttentionPass)(index % SGB_ATTENTION_PASSES);
    const bool scalar = v->tier == SGB_TIER_SCALAR;
    const bool unused =
        v->kind == SGB_WGMMA_KIND && pass == SGB_PASS_STORED && (v->options || v->tilings[pass].wide);
    if (sgb_attention_slot(v, pass, type) != spec->slot || unused || !KERNELS[v->kind][pass].name ||
        !has_variant(device, index / SGB_ATTENTION_PASSES))
        return false;
    snprintf(spec->info.name, sizeof spec->info.name, "attention_%s_%s%s_%d%s", KERNELS[v->kind][pass].name,
             backend_of(v), v->options ? "_options" : "", v->head_dim,
             scalar                 ? ""
             : type == SGB_TYPE_F16 ? "_f16"
                                    : "_bf16");
    sgb_name_variant(spec, v->name, backend_of(v));
    spec->file = KERNELS[v->kind][pass].file;
    spec->info.tier = v->tier;
    spec->info.threads = sgb_attention_threads(v, pass);
    spec->info.shared_bytes = sgb_attention_shared_bytes(v, pass);
    sgb_define(spec, "SCALAR", scalar);
    sgb_define(spec, "TILE_TYPE", scalar ? SGB_TYPE_F32 : type);
    sgb_define(spec, "HEAD_DIM", v->head_dim);
    sgb_define(spec, "SLICE", sgb_attention_slice(v, pass));
    sgb_define(spec, "WARPS", v->tilings[pass].warps);
    sgb_define(spec, "STEP", v->tilings[pass].step);
    sgb_define(spec, "STAGES", v->tilings[pass].stages);
    sgb_define(spec, "SHARED_BYTES", spec->info.shared_bytes);
    if (v->kind == SGB_PORTABLE_KIND)
        sgb_define(spec, "PLAIN_PRODUCTS", 1);
    if (v->kind == SGB_WGMMA_KIND) {
        sgb_define(spec, "OPTIONS", v->options);
        sgb_define(spec, "MAY_STORE", sgb_may_store_ds(v));
        sgb_define(spec, "BOX", sgb_attention_box_rows(v, pass));
        sgb_define(spec, "DKV_STEP", v->tilings[SGB_PASS_DKV].step);
        sgb_define(spec, "DKV_STAGES", v->tilings[SGB_PASS_DKV].stages);
    }
    return true;
}

static SgbVariantName name_variant(int index) {
    const SgbAttentionVariant *v = &sgb_attention_variants[sgb_min(index, VARIANTS)];
    return (SgbVariantName){v->name, backend_of(v), v->tier};
}

const SgbKernelTable sgb_attention_kernels = {count_slots, describe, name_variant, has_variant};
