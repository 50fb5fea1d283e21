// The grouped kernels are some of the dense variants, compiled to find their group first.
#include "ops/grouped/grouped.h"

#include <stdio.h>

#include "ops/dense/kernels.h"
#include "ops/dense/tiled.h"
#include "sgemm_bi/dense.h"

// A wgmma kernel runs the GEMMs that it takes. Of the others, the last that is for as many rows as an average
// group has runs it, or else the first.
static const struct {
    const char *variant;
    int type, rows;
    int wave[2]; // the relative time of a wave of tiles, alone and in pairs
} KERNELS[] = {{"gemm_fma_32x64", SGB_TYPE_F32},
               {"gemm_fma_widen_32x64", SGB_TYPE_16},
               {"gemm_mma_16x32", SGB_TYPE_16},
               {"gemm_mma_64x128", SGB_TYPE_16, 17},
               {"gemm_wgmma_64x128", SGB_TYPE_16, .wave = {210}},
               {"gemm_wgmma_128x192", SGB_TYPE_16, .wave = {335, 305}},
               {"gemm_wgmma_128x256", SGB_TYPE_16, .wave = {480, 450}}};

typedef struct {
    int slot;
    bool paired;
} Choice;

enum { LAYOUTS = SGB_TN + 1 };

// The variant's row for the slot's layouts, if it has one.
static const SgbVariant *find_variant(int slot) {
    for (const SgbVariant *v = sgb_variants; v < sgb_variants + sgb_variant_count; v++)
        if (strcmp(v->name, KERNELS[slot / LAYOUTS].variant) == 0 &&
            sgb_variant_takes(v, KERNELS[slot / LAYOUTS].type, (SgbLayouts)(slot % LAYOUTS)))
            return v;
    return NULL;
}

static bool is_filled(int slot) {
    return find_variant(slot) != NULL;
}

// Every variant takes the first layouts.
static const SgbVariant *variant_of(int slot) {
    return find_variant(is_filled(slot) ? slot : slot - slot % LAYOUTS);
}

static int shared_bytes(int slot) {
    return sgb_kernel_shared_bytes(variant_of(slot), KERNELS[slot / LAYOUTS].type,
                                   (SgbLayouts)(slot % LAYOUTS)) +
           (variant_of(slot)->backend == SGB_WGMMA ? 0 : (int)sizeof(SgbGemmArgs));
}

static int count_slots(void) {
    return SGB_COUNT(KERNELS) * LAYOUTS;
}

static bool has_variant(const SgbDevice *device, int index) {
    const SgbVariant *v = variant_of(index * LAYOUTS);
    return v->backend != SGB_WGMMA || sgb_variant_fits(v, device);
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const FILES[] = {"grouped/gemm_fma.cu", "grouped/gemm_mma.cu",
                                        "grouped/gemm_wgmma.cu"};
    static const char *const NAMES[LAYOUTS] = {"nn", "nt", "tn"};
    static const uint32_t FLAGS[LAYOUTS] = {0, SGB_TRANSPOSE_B, SGB_TRANSPOSE_A};
    const SgbVariant *v = variant_of(slot);
    const int type = KERNELS[slot / LAYOUTS].type, layouts = slot % LAYOUTS;
    if (!is_filled(slot) || !has_variant(device, slot / LAYOUTS))
        return false;
    sgb_describe_dense(spec, v, type, (SgbLayouts)layouts, shared_bytes(slot));
    snprintf(spec->info.name, sizeof spec->info.name, "grouped%s_%s_%s", v->name + strlen("gemm"),
             type == SGB_TYPE_F32 ? "f32" : "16bit", NAMES[layouts]);
    spec->info.family = SGB_FAMILY_GROUPED;
    spec->info.layouts = 1U << FLAGS[layouts];
    spec->slot = slot;
    spec->file = FILES[v->backend];
    sgb_define(spec, "PLAIN_POINTERS", 1);
    return true;
}

static SgbVariantName name_variant(int index) {
    return index < (int)SGB_COUNT(KERNELS) ? sgb_variant_name(variant_of(index * LAYOUTS))
                                           : (SgbVariantName){0};
}

const SgbKernelTable sgb_grouped_kernels = {count_slots, describe, name_variant, has_variant};

static bool shares_rows(const SgbGemmProblem *p) {
    return p->a_layout == SGB_K_MAJOR;
}

static int64_t average_rows(const SgbGemmProblem *p) {
    return shares_rows(p) ? p->m / sgb_max(p->batch, 1) : p->m;
}

// Each group of rows starts a unit of its own, so these are the most units that there can be.
static SgbTiling tiling_of(const SgbGemmProblem *p, Choice choice) {
    const SgbVariant *v = variant_of(choice.slot);
    SgbTiling tiling = {choice.paired, sgb_ceil_div(p->m, v->tile_m << choice.paired),
                        sgb_ceil_div(p->n, v->tile_n), 1};
    tiling.down += shares_rows(p) ? sgb_min(p->batch, p->m - 1) : 0;
    tiling.units = sgb_times(sgb_times(tiling.down, tiling.across), shares_rows(p) ? 1 : p->batch);
    return tiling;
}

// The offsets are on the device, so it takes each group's last unit to be half full.
static double expected_time(const SgbDevice *device, const SgbGemmProblem *p, Choice choice) {
    const SgbTiling most = tiling_of(p, choice);
    const int64_t groups = sgb_min(p->batch, p->m);
    const int64_t units = shares_rows(p)
                              ? sgb_times(sgb_max(most.down - sgb_ceil_div(groups, 2), groups), most.across)
                              : most.units;
    return (double)sgb_ceil_div(units, sgb_max(device->multiprocessors >> choice.paired, 1)) *
           KERNELS[choice.slot / LAYOUTS].wave[choice.paired]; // NOLINT(bugprone-integer-division): an index
}

static bool is_better(const SgbDevice *device, const SgbGemmProblem *p, Choice later, Choice earlier) {
    if (variant_of(later.slot)->backend != SGB_WGMMA)
        return average_rows(p) >= KERNELS[later.slot / LAYOUTS].rows;
    return variant_of(earlier.slot)->backend != SGB_WGMMA ||
           expected_time(device, p, later) < expected_time(device, p, earlier);
}

// A ragged map's last stride is 2^34 less a row, so rows must be shorter than that.
static bool suits_tma(const SgbGemmProblem *p) {
    const SgbOperandArgs a = sgb_stored_a(p).args, b = sgb_stored_b(p).args;
    return a.base && b.base && a.alignment == 16 && b.alignment == 16 &&
           !((a.pitch | b.pitch | p->out.row) >> 32) && !(b.batch >> 40) && p->segment == p->k &&
           sgb_tma_store(p) == SGB_STORE_COPY;
}

int32_t sgb_choose_grouped_gemm(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbGemmProblem *p = &((const SgbGroupedProblem *)problem)->dense;
    const bool by_tma = suits_tma(p);
    Choice chosen = {-1};
    for (int slot = (int)sgb_dense_layouts(p); slot < count_slots(); slot += LAYOUTS) {
        const SgbVariant *v = variant_of(slot);
        const int index = slot / LAYOUTS;
        if (!is_filled(slot) || sgb_variant_tier(v) != p->tier || !sgb_force_allows(&planner->force, index) ||
            (KERNELS[index].type == SGB_TYPE_F32) != (p->b.type == SGB_TYPE_F32) ||
            (v->backend == SGB_WGMMA && !(by_tma && has_variant(planner->device, index))))
            continue;
        for (int paired = 0; paired <= (KERNELS[index].wave[1] > 0); paired++)
            if (chosen.slot < 0 || is_better(planner->device, p, (Choice){slot, paired}, chosen))
                chosen = (Choice){slot, paired};
    }
    if (chosen.slot < 0 || tiling_of(p, chosen).units > SGB_MAX_UNITS)
        return sgb_uncovered(&planner->force,
                             "%" PRId64 " groups with an output of %" PRId64 " x %" PRId64
                             " in this layout and type",
                             p->batch, p->m, p->n);
    *(Choice *)choice = chosen;
    return SGB_OK;
}

// kernels_src/arch/tma.cuh describes it.
static void make_ragged(SgbMapSpec *map) {
    map->rank = 4;
    map->sizes[3] = SGB_RAGGED_ROWS + 1;
    map->sizes[2] = map->sizes[1] + 1;
    map->sizes[1] = SGB_RAGGED_ROWS;
    map->strides[2] = UINT64_MAX / SGB_RAGGED_ROWS + 1 - map->strides[0];
    map->strides[1] = map->strides[0];
    map->box[3] = 1;
}

// The boxes are the atoms of Operand in kernels_src/dense/persistent.cuh.
static void start_wgmma(SgbStep *step, const SgbTiled *gemm, const SgbGroups *groups) {
    const SgbVariant *v = gemm->variant;
    const SgbGemmProblem *p = &gemm->problem;
    sgb_start_persistent(step, gemm, v->tile_m);
    memcpy(step->args + offsetof(SgbTmaGroupedArgs, groups), groups, sizeof *groups);
    sgb_add_map(step, offsetof(SgbTmaGemmArgs, a_maps), &gemm->a, 2, 64,
                shares_rows(p) ? v->tile_m : v->tile_k);
    sgb_add_map(step, offsetof(SgbTmaGemmArgs, b_maps), &gemm->b, 2, 64,
                (p->b_layout == SGB_K_MAJOR ? v->tile_n : v->tile_k) >> gemm->tiling.paired);
    sgb_add_output_map(step, gemm);
    if (shares_rows(p)) {
        make_ragged(&step->maps[2]);
    } else {
        make_ragged(&step->maps[0]);
        make_ragged(&step->maps[1]);
    }
}

void sgb_emit_grouped_gemm(SgbSink *sink, const void *problem, const void *choice) {
    const SgbGroupedProblem *grouped = problem;
    const SgbGemmProblem *p = &grouped->dense;
    const int slot = ((const Choice *)choice)->slot;
    const SgbTiled gemm = {sink->device,
                           variant_of(slot),
                           *p,
                           sgb_stored_a(p),
                           sgb_stored_b(p),
                           tiling_of(p, *(const Choice *)choice),
                           slot,
                           shared_bytes(slot)};
    SgbStep step;
    if (gemm.variant->backend == SGB_WGMMA)
        start_wgmma(&step, &gemm, &grouped->groups);
    else
        sgb_tiled_step(&step, &gemm, &grouped->groups, sizeof grouped->groups);
    sgb_emit(sink, SGB_FAMILY_GROUPED, &step);
}
