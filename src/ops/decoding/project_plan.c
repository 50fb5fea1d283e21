// The op's kernels. Picks a tile for the fused projections, and lays out their shared memory.
#include <stdio.h>

#include "ops/decoding/decoding.h"

typedef SgbProjectVariant Variant;

static const Variant VARIANTS[] = {{"project_wgmma_16", true, 16, 256}, {"project_wgmma_32", true, 32, 256},
                                   {"project_wgmma_48", true, 48, 128}, {"project_wgmma_64", true, 64, 128},
                                   {"project_wgmma_96", true, 96, 128}, {"project_mma_16", false, 16, 128},
                                   {"project_mma_32", false, 32, 128},  {"project_mma_64", false, 64, 64}};

_Static_assert(sizeof(SgbTmaProjectArgs) <= SGB_MAX_ARGS_BYTES, "a step holds them");

static bool has_variant(const SgbDevice *device, int index) {
    return !VARIANTS[index].wgmma || sgb_has_wgmma(device);
}

static int count_slots(void) {
    return SGB_PROJECT_SLOTS + 2 * SGB_COUNT(VARIANTS);
}

static SgbVariantName name_variant(int index) {
    return index < (int)SGB_COUNT(VARIANTS)
               ? (SgbVariantName){VARIANTS[index].name, VARIANTS[index].wgmma ? "wgmma" : "mma",
                                  SGB_TIER_TENSOR}
               : (SgbVariantName){0};
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const TYPES[] = {"f32", "bf16", "f16"};
    static const struct {
        const char *name, *file;
        int threads;
    } SMALL[] = {{"project_norm", "decoding/norm.cu", SGB_NORM_THREADS},
                 {"route", "decoding/route.cu", 32},
                 {"mix_experts", "decoding/mix.cu", SGB_MIXING_THREADS}};
    if (slot >= SGB_NORM_SLOT && slot < SGB_PROJECT_SLOTS) {
        sgb_start_spec(spec, SGB_FAMILY_DECODING, slot, SMALL[slot - SGB_NORM_SLOT].name,
                       SMALL[slot - SGB_NORM_SLOT].file);
        spec->info.threads = SMALL[slot - SGB_NORM_SLOT].threads;
        return true;
    }
    const bool appends = slot < SGB_NORM_SLOT;
    const int index = (slot - SGB_PROJECT_SLOTS) / 2,
              type = appends ? slot : SGB_BF16 + (slot - SGB_PROJECT_SLOTS) % 2;
    sgb_start_spec(spec, SGB_FAMILY_DECODING, slot, "",
                   appends ? "decoding/append.cu" : "decoding/project.cu");
    snprintf(spec->info.name, sizeof spec->info.name, "%s_%s", appends ? "rope_append" : VARIANTS[index].name,
             TYPES[type]);
    sgb_define(spec, "TYPE", type);
    spec->info.threads = appends ? 32 * SGB_APPENDING_WARPS : SGB_PROJECTING_THREADS;
    if (appends)
        return true;
    sgb_describe_projections(spec, &VARIANTS[index], 2);
    return has_variant(device, index);
}

const SgbKernelTable sgb_decoding_kernels = {count_slots, describe, name_variant, has_variant};

typedef SgbProjectChoice Choice;
SGB_CHOICE(Choice);

int32_t sgb_choose_project(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbProjectArgs *args = problem;
    const SgbDevice *device = planner->device;
    Choice *chosen = choice;
    *chosen = (Choice){-1};
    for (int i = 0; i < (int)SGB_COUNT(VARIANTS); i++) {
        const Variant *v = &VARIANTS[i];
        const bool suits = planner->force.variants
                               ? sgb_force_allows(&planner->force, i) && has_variant(device, i)
                               : v->wgmma == sgb_has_wgmma(device);
        if (suits &&
            (chosen->variant < 0 || sgb_projections_cost(device, *args, v) <
                                        sgb_projections_cost(device, *args, &VARIANTS[chosen->variant])))
            chosen->variant = i;
    }
    if (chosen->variant < 0)
        return sgb_uncovered(&planner->force, "%s", "these projections");
    chosen->resident = args->norm.weight && args->norm.rows == 1; // from two on, a launch costs less
    if (args->norm.weight && !chosen->resident)
        chosen->normalised = sgb_reserve(planner, 2 * args->norm.rows * args->norm.length);
    return SGB_OK;
}

static void emit_norm(SgbSink *sink, const SgbProjectArgs *args) {
    SgbStep step;
    sgb_start_step(&step, SGB_NORM_SLOT, args, sizeof *args);
    step.support = true;
    step.block[0] = SGB_NORM_THREADS;
    step.grid[0] = (uint32_t)args->norm.rows;
    step.shared_bytes =
        (uint32_t)(SGB_RESIDENT_AT + 2 * args->norm.length + sgb_norm_weight_bytes(&args->norm));
    sgb_emit(sink, SGB_FAMILY_DECODING, &step);
}

void sgb_emit_project(SgbSink *sink, const void *problem, const void *choice) {
    const Choice *chosen = choice;
    const Variant *v = &VARIANTS[chosen->variant];
    SgbTmaProjectArgs all = {.args = *(const SgbProjectArgs *)problem};
    SgbProjectArgs *args = &all.args;
    SgbRowArgs *x = &args->norm;
    SgbStep step;
    if (x->weight && !chosen->resident) {
        x->out = sink->workspace + chosen->normalised;
        emit_norm(sink, args);
        x->x = x->out;
        x->weight = 0;
    }
    const SgbProjectLayout layout = {v, 2, chosen->resident ? sgb_resident_bytes(v, x) : 0};
    sgb_start_projections(&step, sink->device, &layout, &all);
    step.slot = SGB_PROJECT_SLOTS + 2 * chosen->variant + x->type - SGB_BF16;
    sgb_emit(sink, SGB_FAMILY_DECODING, &step);
}
