// The op's kernels. Picks a tile for the fused projections, and lays out their shared memory.
#include <stdio.h>

#include "ops/decoding/decoding.h"

typedef struct {
    const char *name;
    bool wgmma;
    int tile, step; // columns and terms
} Variant;

static const Variant VARIANTS[] = {{"project_wgmma_16", true, 16, 256}, {"project_wgmma_32", true, 32, 256},
                                   {"project_wgmma_48", true, 48, 128}, {"project_wgmma_64", true, 64, 128},
                                   {"project_wgmma_96", true, 96, 128}, {"project_mma_16", false, 16, 128},
                                   {"project_mma_32", false, 32, 128},  {"project_mma_64", false, 64, 64}};

enum { THREADS = SGB_NORM_THREADS + 64 };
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
    spec->info.threads = appends ? 32 * SGB_APPENDING_WARPS : THREADS;
    if (appends)
        return true;
    sgb_name_variant(spec, VARIANTS[index].name, name_variant(index).backend);
    sgb_define(spec, "WGMMA_BACKEND", VARIANTS[index].wgmma);
    sgb_define(spec, "TILE_N", spec->info.tile_n = VARIANTS[index].tile);
    sgb_define(spec, "TILE_K", spec->info.tile_k = VARIANTS[index].step);
    return has_variant(device, index);
}

const SgbKernelTable sgb_decoding_kernels = {count_slots, describe, name_variant, has_variant};

typedef SgbProjectChoice Choice;
SGB_CHOICE(Choice);

// Numbers the tiles through the layers. The second of a gate lies in the first one's.
static int number_tiles(SgbProjectArgs *args, const Variant *v) {
    const bool gated = args->activation != SGB_NOT_GATED;
    int tiles = 0;
    for (int i = 0; i < SGB_MOST_LAYERS; i++) {
        args->layers[i].first_tile = tiles;
        tiles += gated && i ? 0 : (int)sgb_ceil_div(args->layers[i].n, v->tile >> gated);
    }
    return tiles;
}

static int64_t weight_bytes(const SgbRowArgs *norm) {
    return norm->weight ? norm->length * sgb_type_size(norm->parameter_type) : 0;
}

// In columns that a multiprocessor loads. A chain takes as long as 16 of those, and x comes from L2.
static int64_t cost_of(const SgbDevice *device, SgbProjectArgs args, const Variant *v) {
    const int64_t blocks =
        number_tiles(&args, v) * sgb_most_in_use(&args) * sgb_ceil_div(args.norm.rows, SGB_PROJECTED_ROWS);
    const int64_t each = sgb_max(v->tile, 24) + sgb_min(args.norm.rows, SGB_PROJECTED_ROWS) / 4;
    return sgb_ceil_div(blocks, device->multiprocessors) * (each + 1);
}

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
        if (suits && (chosen->variant < 0 ||
                      cost_of(device, *args, v) < cost_of(device, *args, &VARIANTS[chosen->variant])))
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
    step.shared_bytes = (uint32_t)(SGB_RESIDENT_AT + 2 * args->norm.length + weight_bytes(&args->norm));
    sgb_emit(sink, SGB_FAMILY_DECODING, &step);
}

static void add_map(SgbStep *step, size_t offset, uint64_t base, int64_t rows, int64_t k, int64_t box_rows) {
    step->maps[step->map_count++] = (SgbMapSpec){
        offset, base, 2, 2, {(uint64_t)k, (uint64_t)rows}, {2 * (uint64_t)k}, {64, (uint32_t)box_rows}};
}

// Gives the bytes of shared memory. Small weights leave room for the next kernel's, which then load early.
static int64_t lay_out(const SgbDevice *device, const Choice *chosen, SgbProjectArgs *args) {
    const Variant *v = &VARIANTS[chosen->variant];
    const int64_t steps = sgb_ceil_div(args->norm.length, v->step);
    const int64_t resident = chosen->resident        ? 2 * steps * v->step + weight_bytes(&args->norm)
                             : args->routing.indices ? SGB_CHOSEN_BYTES
                                                     : 0;
    args->x_rows =
        chosen->resident ? 0 : (int32_t)sgb_round_up(sgb_min(args->norm.rows, SGB_PROJECTED_ROWS), 8);
    args->stages_at = (int32_t)sgb_round_up(SGB_RESIDENT_AT + resident, 1024);
    const int64_t stage = 2LL * v->step * (args->x_rows + v->tile);
    const int64_t needed =
        sgb_max(sgb_ceil_div(args->tiles * sgb_most_in_use(args), device->multiprocessors) * steps, 2);
    args->stages = (int32_t)sgb_min(sgb_min((device->shared_bytes - args->stages_at) / stage, needed),
                                    SGB_MOST_PROJECT_STAGES);
    args->refills = args->stages < needed;
    return args->stages_at + args->stages * stage;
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
    args->tiles = number_tiles(args, v);
    const bool gated = args->activation != SGB_NOT_GATED;
    const int64_t tiles = args->tiles * sgb_most_in_use(args), room = sink->device->multiprocessors;
    const int64_t shared_bytes = lay_out(sink->device, chosen, args);
    sgb_start_step(&step, SGB_PROJECT_SLOTS + 2 * chosen->variant + x->type - SGB_BF16, &all, sizeof all);
    step.block[0] = THREADS;
    step.grid[0] = (uint32_t)(args->routing.indices ? sgb_min(tiles, room)
                                                    : sgb_ceil_div(tiles, sgb_ceil_div(tiles, room)));
    step.grid[1] = (uint32_t)sgb_ceil_div(x->rows, SGB_PROJECTED_ROWS);
    step.shared_bytes = (uint32_t)shared_bytes;
    if (v->wgmma && args->x_rows)
        add_map(&step, offsetof(SgbTmaProjectArgs, x), x->x, x->rows * (gated ? 1 : sgb_most_in_use(args)),
                x->length, sgb_min(x->rows, SGB_PROJECTED_ROWS));
    for (size_t i = 0; v->wgmma && i < SGB_MOST_LAYERS; i++)
        if (args->layers[i].n)
            add_map(&step, offsetof(SgbTmaProjectArgs, weights) + i * sizeof(SgbTensorMap),
                    args->layers[i].weight,
                    (args->routing.experts - 1L) * args->routing.pitch + args->layers[i].n, x->length,
                    v->tile >> gated);
    sgb_emit(sink, SGB_FAMILY_DECODING, &step);
}
