// Lays a choice out as kernel launches.
#include "ops/dense/plan.h"

#include "ops/dense/tiled.h"

static void emit_sum(SgbSink *sink, const SgbGemmProblem *p, SgbView partials) {
    const SgbSumArgs args = {sgb_epilogue_args(p), partials, p->batch, sgb_segment_count(p)};
    SgbStep step;
    sgb_start_step(&step, SGB_SLOT_SUM_SEGMENTS, &args, sizeof args);
    sgb_spread_over_cells(&step, p->batch, p->m, sgb_ceil_div(p->n, 4));
    sgb_emit(sink, SGB_FAMILY_DENSE, &step);
}

// Copies the operand to *workspace, and moves both on.
static void emit_copy(SgbSink *sink, SgbStored *operand, uint64_t *workspace) {
    const SgbStored copy = sgb_aligned_copy(operand, *workspace);
    const SgbAlignArgs args = {operand->args,  copy.args.base, copy.args.pitch,
                               copy.row_bytes, copy.rows,      copy.matrices};
    SgbStep step;
    sgb_start_step(&step, SGB_SLOT_ALIGN_ROWS, &args, sizeof args);
    sgb_spread_over_cells(&step, copy.matrices, copy.rows, sgb_ceil_div(copy.row_bytes, 16));
    sgb_emit(sink, SGB_FAMILY_DENSE, &step);
    *workspace += (uint64_t)sgb_aligned_copy_bytes(operand);
    *operand = copy;
}

static void emit_gemm(SgbSink *sink, const SgbGemmProblem *p, const SgbGemmChoice *choice) {
    const SgbVariant *v = choice->variant;
    uint64_t workspace = sink->workspace + choice->workspace_at;
    SgbTiled gemm = {sink->device,
                     v,
                     *p,
                     sgb_stored_a(p),
                     sgb_stored_b(p),
                     sgb_tiling(p, v, choice->split_k),
                     sgb_dense_slot(sink->device, v, p->b.type, sgb_dense_layouts(p)),
                     sgb_kernel_shared_bytes(v, p->b.type, sgb_dense_layouts(p))};
    if (p->continues)
        gemm.slot = sgb_continuing_slot(gemm.slot);
    if (choice->copies_a)
        emit_copy(sink, &gemm.a, &workspace);
    if (choice->copies_b)
        emit_copy(sink, &gemm.b, &workspace);
    if (choice->split_k) {
        gemm.problem.out = sgb_partials(p, workspace);
        gemm.problem.c = (SgbView){0};
        gemm.problem.alpha = 1.0F;
    }
    SgbStep step;
    sgb_tiled_step(&step, &gemm, NULL, 0);
    sgb_emit(sink, SGB_FAMILY_DENSE, &step);
    if (choice->split_k)
        emit_sum(sink, p, gemm.problem.out);
}

static SgbGemmProblem part_of_batch(const SgbGemmProblem *whole, int64_t first, int64_t count) {
    SgbGemmProblem part = *whole;
    SgbView *views[] = {&part.out, &part.a, &part.b, &part.c};
    for (size_t i = 0; i < SGB_COUNT(views); i++)
        views[i]->base = sgb_address(views[i], first, 0, 0);
    part.batch = count;
    return part;
}

// Warps, or on the scalar tier threads.
static int64_t tiny_units(const SgbGemmProblem *p) {
    return p->tier == SGB_TIER_TENSOR ? sgb_ceil_div(p->n, 8) : p->m * p->n;
}

static void emit_tiny(SgbSink *sink, const SgbGemmProblem *p) {
    const SgbTinyArgs args = {sgb_epilogue_args(p),
                              p->a,
                              p->b,
                              sgb_divisor(tiny_units(p)),
                              sgb_divisor(sgb_max(p->n, 1)),
                              (uint32_t)p->batch,
                              (int32_t)p->k,
                              p->tier == SGB_TIER_TENSOR};
    SgbStep step;
    sgb_start_step(&step, SGB_SLOT_TINY, &args, sizeof args);
    step.block[0] = SGB_SUPPORT_THREADS;
    step.grid[0] =
        (uint32_t)sgb_ceil_div(p->batch * tiny_units(p), SGB_SUPPORT_THREADS / (args.by_warps ? 32 : 1));
    sgb_emit(sink, SGB_FAMILY_DENSE, &step);
}

void sgb_dense_emit(SgbSink *sink, const void *problem, const void *choice) {
    const SgbGemmProblem *p = problem;
    const SgbGemmChoice *chosen = choice;
    if (p->k == 0) {
        emit_sum(sink, p, (SgbView){0});
        return;
    }
    const SgbTiling tiling =
        chosen->variant ? sgb_tiling(p, chosen->variant, chosen->split_k) : (SgbTiling){0};
    const int64_t units = chosen->variant ? tiling.down * tiling.across * tiling.splits : tiny_units(p);
    const int64_t limit = SGB_MAX_UNITS / units; // matrices in a grid
    for (int64_t first = 0; first < p->batch && sink->status == SGB_OK; first += limit) {
        const SgbGemmProblem part = part_of_batch(p, first, sgb_min(limit, p->batch - first));
        if (chosen->variant)
            emit_gemm(sink, &part, chosen);
        else
            emit_tiny(sink, &part);
    }
}
