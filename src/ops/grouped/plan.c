// The grouped kernels are some of the dense variants, compiled to find their group first.
#include "ops/grouped/plan.h"

#include <stdio.h>

#include "base/error.h"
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

const SgbFamily sgb_grouped_family = {"grouped", "SGB_FAMILY_GROUPED", count_slots, describe};

static int choose(const SgbGemmProblem *p, int64_t rows) {
    int chosen = -1;
    for (int slot = (int)sgb_dense_layouts(p); slot < count_slots(); slot += LAYOUTS) {
        const SgbVariant *v = variant_of(slot);
        if (v && sgb_variant_tier(v) == p->tier &&
            (KERNELS[slot / LAYOUTS].type == SGB_TYPE_F32) == (p->b.type == SGB_TYPE_F32) &&
            (chosen < 0 || variant_of(chosen)->tile_m < rows))
            chosen = slot;
    }
    return chosen;
}

void sgb_plan_grouped_gemm(SgbSink *sink, const void *problem) {
    const SgbGroupedProblem *grouped = problem;
    const SgbGemmProblem *p = &grouped->dense;
    const bool by_rows = p->a_layout == SGB_K_MAJOR;
    const int slot = choose(p, by_rows ? p->m / sgb_max(p->batch, 1) : p->m);
    const SgbVariant *v = variant_of(slot);
    SgbTiled gemm = {
        sink->device,      v, *p, sgb_stored_a(p), sgb_stored_b(p), sgb_tiling(p, v, false), slot,
        shared_bytes(slot)};
    if (by_rows) {
        gemm.tiling.down += sgb_min(p->batch, p->m - 1);
        gemm.tiling.units = sgb_times(gemm.tiling.down, gemm.tiling.across);
    }
    if (gemm.tiling.units > SGB_MAX_UNITS) {
        sink->status = sgb_fail(
            SGB_ERR_UNCOVERED, "no kernel covers %" PRId64 " groups with an output of %" PRId64 " x %" PRId64,
            p->batch, p->m, p->n);
        return;
    }
    SgbStep step;
    sgb_tiled_step(&step, &gemm, &grouped->groups, sizeof grouped->groups);
    sgb_emit(sink, SGB_FAMILY_GROUPED, &step);
}
