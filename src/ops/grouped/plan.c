// The grouped kernels are some of the dense variants, compiled to find their group first.
#include "ops/grouped/grouped.h"

#include <stdio.h>

#include "ops/dense/kernels.h"
#include "ops/dense/tiled.h"
#include "sgemm_bi/dense.h"

// Of those that take a GEMM, the last that is for as many rows as an average group has runs it, or else the
// first. The wgmma kernels have not run on a GPU, so they wait to be forced.
enum { ONLY_FORCED = INT32_MAX };
static const struct {
    const char *variant;
    int type, rows;
} KERNELS[] = {{"gemm_fma_32x64", SGB_TYPE_F32},
               {"gemm_fma_widen_32x64", SGB_TYPE_16},
               {"gemm_mma_16x32", SGB_TYPE_16},
               {"gemm_mma_64x128", SGB_TYPE_16, 17},
               {"gemm_wgmma_64x128", SGB_TYPE_16, ONLY_FORCED},
               {"gemm_wgmma_128x128", SGB_TYPE_16, ONLY_FORCED},
               {"gemm_wgmma_128x192", SGB_TYPE_16, ONLY_FORCED},
               {"gemm_wgmma_128x256", SGB_TYPE_16, ONLY_FORCED}};

enum { PAIRED_ROWS = 1024 }; // in an average group, from which two blocks share their weights
enum { LAYOUTS = SGB_TN + 1 };

static const SgbVariant *variant_of(int slot) {
    const SgbVariant *v = sgb_variants;
    while (strcmp(v->name, KERNELS[slot / LAYOUTS].variant) != 0)
        v++;
    return v;
}

static bool is_filled(int slot) {
    return sgb_variant_takes(variant_of(slot), KERNELS[slot / LAYOUTS].type, (SgbLayouts)(slot % LAYOUTS));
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

// Each group of rows starts a unit of its own.
static SgbTiling tiling_of(const SgbGemmProblem *p, int slot) {
    const SgbVariant *v = variant_of(slot);
    SgbTiling tiling = sgb_tiling(p, v, false);
    if (shares_rows(p)) {
        tiling.paired = v->traits & SGB_PAIRS && average_rows(p) >= PAIRED_ROWS;
        tiling.down = sgb_ceil_div(p->m, v->tile_m << tiling.paired) + sgb_min(p->batch, p->m - 1);
        tiling.units = sgb_times(tiling.down, tiling.across);
    }
    return tiling;
}

// A ragged map starts some rows before its matrix, so those must be short.
static bool suits_tma(const SgbGemmProblem *p) {
    const SgbOperandArgs a = sgb_stored_a(p).args, b = sgb_stored_b(p).args;
    return a.base && b.base && a.alignment == 16 && b.alignment == 16 &&
           !((a.pitch | b.pitch | p->out.row) >> 32) && !(b.batch >> 40) && p->segment == p->k &&
           sgb_tma_store(p) == SGB_STORE_COPY;
}

// The choice is a slot.
int32_t sgb_choose_grouped_gemm(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbGemmProblem *p = &((const SgbGroupedProblem *)problem)->dense;
    const bool by_tma = suits_tma(p);
    int chosen = -1;
    for (int slot = (int)sgb_dense_layouts(p); slot < count_slots(); slot += LAYOUTS) {
        const SgbVariant *v = variant_of(slot);
        const int index = slot / LAYOUTS;
        if (is_filled(slot) && sgb_variant_tier(v) == p->tier && sgb_force_allows(&planner->force, index) &&
            (KERNELS[index].type == SGB_TYPE_F32) == (p->b.type == SGB_TYPE_F32) &&
            (v->backend != SGB_WGMMA || (by_tma && has_variant(planner->device, index))) &&
            (chosen < 0 || average_rows(p) >= KERNELS[index].rows))
            chosen = slot;
    }
    if (chosen < 0 || tiling_of(p, chosen).units > SGB_MAX_UNITS)
        return sgb_uncovered(&planner->force,
                             "%" PRId64 " groups with an output of %" PRId64 " x %" PRId64
                             " in this layout and type",
                             p->batch, p->m, p->n);
    *(int *)choice = chosen;
    return SGB_OK;
}

// kernels_src/arch/tma.cuh describes it.
static void make_ragged(SgbMapSpec *map, int rows) {
    map->base -= (uint64_t)rows * map->strides[0];
    map->sizes[2] = map->sizes[1] + 1;
    map->sizes[1] = (uint64_t)rows;
    map->strides[1] = map->strides[0];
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
        make_ragged(&step->maps[2], 16);
    } else {
        make_ragged(&step->maps[0], v->tile_k);
        make_ragged(&step->maps[1], v->tile_k);
    }
}

void sgb_emit_grouped_gemm(SgbSink *sink, const void *problem, const void *choice) {
    const SgbGroupedProblem *grouped = problem;
    const SgbGemmProblem *p = &grouped->dense;
    const int slot = *(const int *)choice;
    const SgbTiled gemm = {sink->device,    variant_of(slot),   *p,   sgb_stored_a(p),
                           sgb_stored_b(p), tiling_of(p, slot), slot, shared_bytes(slot)};
    SgbStep step;
    if (gemm.variant->backend == SGB_WGMMA)
        start_wgmma(&step, &gemm, &grouped->groups);
    else
        sgb_tiled_step(&step, &gemm, &grouped->groups, sizeof grouped->groups);
    sgb_emit(sink, SGB_FAMILY_GROUPED, &step);
}
