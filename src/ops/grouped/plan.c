// The grouped kernels are some of the dense variants, compiled to find their group first.
#include "ops/grouped/grouped.h"

#include <stdio.h>

#include "ops/dense/kernels.h"
#include "ops/dense/tiled.h"

// Of those that take a GEMM, the first whose tile is as tall as an average group runs it, or else the
// last.
static const struct {
    const char *variant;
    int type;
} KERNELS[] = {{"gemm_fma_32x64", SGB_TYPE_F32},
               {"gemm_fma_widen_32x64", SGB_TYPE_16},
               {"gemm_mma_16x32", SGB_TYPE_16},
               {"gemm_mma_64x128", SGB_TYPE_16}};

enum { LAYOUTS = SGB_TN + 1 };

static const SgbVariant *variant_of(int slot) {
    const SgbVariant *v = sgb_variants;
    while (strcmp(v->name, KERNELS[slot / LAYOUTS].variant) != 0)
        v++;
    return sgb_variant_takes(v, KERNELS[slot / LAYOUTS].type, (SgbLayouts)(slot % LAYOUTS)) ? v : NULL;
}

static int shared_bytes(int slot) {
    return sgb_kernel_shared_bytes(variant_of(slot), KERNELS[slot / LAYOUTS].type,
                                   (SgbLayouts)(slot % LAYOUTS)) +
           (int)sizeof(SgbGemmArgs);
}

static int count_slots(void) {
    return SGB_COUNT(KERNELS) * LAYOUTS;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    const SgbVariant *v = variant_of(slot);
    char dense[sizeof spec->info.name];
    (void)device;
    if (!v)
        return false;
    sgb_describe_dense(spec, v, KERNELS[slot / LAYOUTS].type, (SgbLayouts)(slot % LAYOUTS),
                       shared_bytes(slot));
    memcpy(dense, spec->info.name, sizeof dense);
    snprintf(spec->info.name, sizeof spec->info.name, "grouped%.80s", dense + strlen("gemm"));
    spec->info.family = SGB_FAMILY_GROUPED;
    spec->slot = slot;
    spec->file = v->backend == SGB_FMA ? "grouped/gemm_fma.cu" : "grouped/gemm_mma.cu";
    sgb_define(spec, "PLAIN_POINTERS", 1);
    return true;
}

// Every one has the first layout.
static SgbVariantName name_variant(int index) {
    return index < (int)SGB_COUNT(KERNELS) ? sgb_variant_name(variant_of(index * LAYOUTS))
                                           : (SgbVariantName){0};
}

const SgbKernelTable sgb_grouped_kernels = {count_slots, describe, name_variant};

static bool shares_rows(const SgbGemmProblem *p) {
    return p->a_layout == SGB_K_MAJOR;
}

// Each group of rows starts a tile of its own.
static SgbTiling tiling_of(const SgbGemmProblem *p, int slot) {
    SgbTiling tiling = sgb_tiling(p, variant_of(slot), false);
    if (shares_rows(p)) {
        tiling.down += sgb_min(p->batch, p->m - 1);
        tiling.units = sgb_times(tiling.down, tiling.across);
    }
    return tiling;
}

// The choice is a slot.
int32_t sgb_choose_grouped_gemm(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbGemmProblem *p = &((const SgbGroupedProblem *)problem)->dense;
    const int64_t rows = shares_rows(p) ? p->m / sgb_max(p->batch, 1) : p->m;
    int chosen = -1;
    for (int slot = (int)sgb_dense_layouts(p); slot < count_slots(); slot += LAYOUTS) {
        const SgbVariant *v = variant_of(slot);
        if (v && sgb_variant_tier(v) == p->tier && sgb_force_allows(&planner->force, slot / LAYOUTS) &&
            (KERNELS[slot / LAYOUTS].type == SGB_TYPE_F32) == (p->b.type == SGB_TYPE_F32) &&
            (chosen < 0 || variant_of(chosen)->tile_m < rows))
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

void sgb_emit_grouped_gemm(SgbSink *sink, const void *problem, const void *choice) {
    const SgbGroupedProblem *grouped = problem;
    const SgbGemmProblem *p = &grouped->dense;
    const int slot = *(const int *)choice;
    const SgbTiled gemm = {sink->device,    variant_of(slot),   *p,   sgb_stored_a(p),
                           sgb_stored_b(p), tiling_of(p, slot), slot, shared_bytes(slot)};
    SgbStep step;
    sgb_tiled_step(&step, &gemm, &grouped->groups, sizeof grouped->groups);
    sgb_emit(sink, SGB_FAMILY_GROUPED, &step);
}
