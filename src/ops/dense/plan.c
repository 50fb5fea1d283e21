// Lays a choice out as kernel launches.
#include "ops/dense/tiled.h"

static SgbStep *add_step(SgbSteps *steps, int slot, const void *args, size_t size) {
    sgb_start_step(&steps->at[steps->count], slot, args, size);
    return &steps->at[steps->count++];
}

static void add_sum(SgbSteps *steps, const SgbGemmProblem *p, SgbView partials) {
    const SgbSumArgs args = {sgb_epilogue_args(p), partials, p->batch, sgb_segment_count(p)};
    sgb_spread_over_cells(add_step(steps, SGB_SLOT_SUM_SEGMENTS, &args, sizeof args), p->batch, p->m,
                          sgb_ceil_div(p->n, 4));
}

// Copies the operand to *workspace, and moves both on.
static void add_copy(SgbSteps *steps, SgbStored *operand, uint64_t *workspace) {
    const SgbStored copy = sgb_aligned_copy(operand, *workspace);
    const SgbAlignArgs args = {operand->args,  copy.args.base, copy.args.pitch,
                               copy.row_bytes, copy.rows,      copy.matrices};
    sgb_spread_over_cells(add_step(steps, SGB_SLOT_ALIGN_ROWS, &args, sizeof args), copy.matrices, copy.rows,
                          sgb_ceil_div(copy.row_bytes, 16));
    *workspace += (uint64_t)sgb_aligned_copy_bytes(operand);
    *operand = copy;
}

void sgb_dense_steps(const SgbDevice *device, const SgbGemmProblem *p, const SgbChoice *choice,
                     uint64_t workspace, SgbSteps *steps) {
    const SgbVariant *v = choice->variant;
    steps->count = 0;
    if (!v) {
        if (!sgb_writes_nothing(p))
            add_sum(steps, p, (SgbView){0});
        return;
    }
    SgbTiled gemm = {device,
                     v,
                     *p,
                     sgb_stored_a(p),
                     sgb_stored_b(p),
                     sgb_tiling(p, v, choice->split_k),
                     sgb_dense_slot(v, p->b.type, sgb_dense_layouts(p)),
                     sgb_kernel_shared_bytes(v, p->b.type, sgb_dense_layouts(p))};
    workspace += -workspace % SGB_WORKSPACE_ALIGNMENT;
    if (choice->copies_a)
        add_copy(steps, &gemm.a, &workspace);
    if (choice->copies_b)
        add_copy(steps, &gemm.b, &workspace);
    if (choice->split_k) {
        gemm.problem.out = sgb_partials(p, workspace);
        gemm.problem.c = (SgbView){0};
        gemm.problem.alpha = 1.0F;
    }
    sgb_tiled_step(&steps->at[steps->count++], &gemm, NULL, 0);
    if (choice->split_k)
        add_sum(steps, p, gemm.problem.out);
}

SgbGemmProblem sgb_part_of_batch(const SgbGemmProblem *whole, int64_t first, int64_t count) {
    SgbGemmProblem part = *whole;
    SgbView *views[] = {&part.out, &part.a, &part.b, &part.c};
    for (size_t i = 0; i < SGB_COUNT(views); i++)
        views[i]->base = sgb_address(views[i], first, 0, 0);
    part.batch = count;
    return part;
}

void sgb_dense_emit(SgbSink *sink, const SgbGemmProblem *p, const SgbChoice *choice) {
    const uint64_t workspace = sgb_reserve(sink, (int64_t)choice->workspace_bytes);
    const int64_t limit = sgb_dense_batch_limit(p, choice);
    for (int64_t first = 0; first < p->batch; first += limit) {
        const SgbGemmProblem part = sgb_part_of_batch(p, first, sgb_min(limit, p->batch - first));
        SgbSteps steps;
        sgb_dense_steps(sink->device, &part, choice, workspace, &steps);
        for (int i = 0; i < steps.count; i++)
            sgb_emit(sink, SGB_FAMILY_DENSE, &steps.at[i]);
    }
}
