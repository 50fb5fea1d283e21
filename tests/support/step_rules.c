#include "support/step_rules.h"

#include "ops/dense/plan.h"
#include "sgemm_bi/dense.h"

// A plan may have millions of steps.
enum { MOST_STEPS = 40 };
static const uint64_t WORKSPACE = UINT64_C(5) << 58;

#define RULE(condition)                                                                                      \
    do {                                                                                                     \
        if (!(condition))                                                                                    \
            return #condition;                                                                               \
    } while (0)

static bool inside(SgbWorkspace workspace, uint64_t base, int64_t bytes) {
    return base % 16 == 0 && base >= workspace.base &&
           base + (uint64_t)bytes <= workspace.base + workspace.bytes;
}

static const char *check_map(const SgbMapSpec *map) {
    const uint32_t row_bytes = map->box[0] * (uint32_t)map->element_bytes;
    RULE(map->offset % 64 == 0 && map->base % 16 == 0);
    RULE(row_bytes % 16 == 0 && map->rank >= 1 && map->rank <= SGB_MAX_MAP_RANK);
    for (int i = 0; i < map->rank; i++)
        RULE(map->sizes[i] >= 1 && map->sizes[i] <= INT32_MAX && map->box[i] >= 1 && map->box[i] <= 256);
    for (int i = 0; i + 1 < map->rank; i++)
        RULE(map->strides[i] % 16 == 0 && map->strides[i] >= 16 && map->strides[i] >> 40 == 0);
    return NULL;
}

static const char *check_launch(const SgbDevice *device, const SgbStep *step, const SgbKernelInfo *kernel) {
    RULE(step->grid[0] >= 1 && step->grid[0] <= INT32_MAX && step->grid[0] % step->cluster == 0);
    RULE(step->grid[1] >= 1 && step->grid[1] <= 65535 && step->grid[2] >= 1 && step->grid[2] <= 65535);
    const uint32_t threads = step->block[0] * step->block[1], most = (uint32_t)kernel->threads;
    RULE(threads >= 1 && (kernel->role == SGB_KERNEL_SUPPORT ? threads <= most : threads == most));
    RULE(step->shared_bytes >= (uint32_t)kernel->shared_bytes &&
         step->shared_bytes <= (uint32_t)device->shared_bytes);
    RULE(step->map_count <= SGB_MAX_MAPS &&
         (sgb_has_wgmma(device) || (step->cluster == 1 && !step->map_count)));
    const char *broken = NULL;
    for (int i = 0; i < step->map_count && !broken; i++)
        broken = check_map(&step->maps[i]);
    return broken;
}

// The order must number every tile of every matrix and segment exactly once. It is a bijection if each
// unit's place leads back to its number.
static const char *check_order(const SgbTileOrder *order, int64_t down, int64_t across, int64_t batch) {
    const int64_t splits = order->splits.value, band = order->band.value, units = order->units;
    RULE(units == down * across * splits * batch);
    for (int64_t i = 0; i < sgb_min(units, 200); i++) {
        const int64_t number = units <= 200 ? i : i % 2 ? units - 1 - i : units / 200 * i;
        const SgbUnit unit = sgb_locate(order, (uint32_t)number);
        RULE(unit.row < down && unit.column < across && unit.split < splits && unit.batch < batch);
        const int64_t top = unit.row / band * band, height = sgb_min(band, down - top);
        RULE(unit.matrix == unit.batch * splits + unit.split);
        RULE(number == unit.matrix * down * across + top * across + unit.column * height + unit.row - top);
    }
    return NULL;
}

static const char *check_gemm(const SgbGemmProblem *p, const SgbStep *step, const SgbKernelSpec *spec,
                              int64_t *matrices) {
    const SgbKernelInfo *kernel = &spec->info;
    SgbTmaGemmArgs tma = {0};
    if (step->map_count)
        memcpy(&tma, step->args, sizeof tma);
    else
        memcpy(&tma.gemm, step->args, sizeof tma.gemm);
    const SgbGemmArgs *args = &tma.gemm;
    RULE(kernel->tier == p->tier && (kernel->dtypes >> p->b.type & 1) && args->type == p->b.type);
    RULE(kernel->layouts >> ((p->a_layout == SGB_MN_MAJOR) * SGB_TRANSPOSE_A +
                             (p->b_layout == SGB_K_MAJOR) * SGB_TRANSPOSE_B) &
         1);
    RULE(args->k == p->k && args->segment == p->segment);
    RULE(args->sequence * (int64_t)args->order.splits.value == sgb_segment_count(p));
    if (step->map_count) {
        for (int i = 0; i < step->map_count; i++) {
            const uint32_t row_bytes = step->maps[i].box[0] * (uint32_t)step->maps[i].element_bytes;
            RULE(row_bytes == 32 || row_bytes == 64 || row_bytes == 128);
        }
        RULE(tma.layouts == (int32_t)sgb_dense_layouts(p));
        RULE(tma.a_rows % 8 == 0 && tma.a_rows >= sgb_min(p->m, kernel->tile_m));
        RULE(tma.store != SGB_STORE_GENERAL || strstr(spec->defines, "ANY_STORE 1"));
        RULE(tma.stages >= 2 && tma.stages <= SGB_TMA_MAX_STAGES);
        RULE(tma.stages * (tma.a_rows + kernel->tile_n) <=
             kernel->stages * (kernel->tile_m + kernel->tile_n));
        RULE(p->segment == p->k || p->segment % kernel->tile_k == 0);
    }
    const int64_t batch = args->order.units / args->order.per_matrix.value / args->order.splits.value;
    RULE(batch >= 1);
    *matrices += batch;
    return check_order(&args->order, sgb_ceil_div(p->m, (int64_t)kernel->tile_m * step->cluster),
                       sgb_ceil_div(p->n, kernel->tile_n), batch);
}

static const char *check_tiny(const SgbGemmProblem *p, const SgbStep *step, int64_t *matrices) {
    SgbTinyArgs args;
    memcpy(&args, step->args, sizeof args);
    const int64_t units = (int64_t)args.batch * args.per_matrix.value;
    RULE(sgb_max(sgb_max(p->m, p->n), p->k) <= SGB_TINY_SIDE && p->segment == p->k && args.a.base);
    RULE(units <= SGB_MAX_UNITS &&
         units * (args.by_warps ? 32 : 1) <= (int64_t)step->grid[0] * step->block[0]);
    RULE(args.epilogue.out.base == sgb_address(&p->out, *matrices, 0, 0));
    *matrices += args.batch;
    return NULL;
}

// Copies and partial results lie in the workspace, one after another.
static const char *check_support(const SgbGemmProblem *p, const SgbStep *step, SgbWorkspace *left) {
    uint64_t base = 0;
    int64_t bytes = 0;
    if (step->slot == SGB_SLOT_ALIGN_ROWS) {
        SgbAlignArgs args;
        memcpy(&args, step->args, sizeof args);
        RULE(args.to_pitch % 16 == 0 && args.to_pitch >= args.row_bytes);
        base = args.to;
        bytes = args.batch * args.rows * args.to_pitch;
    } else if (p->k > 0) {
        SgbSumArgs args;
        memcpy(&args, step->args, sizeof args);
        RULE(args.segments == sgb_segment_count(p) && args.partials.row >= 4 * sgb_round_up(p->n, 4));
        base = args.partials.base;
        bytes = args.batch * args.segments * args.partials.batch;
    } else {
        return NULL;
    }
    RULE(inside(*left, base, bytes));
    *left = (SgbWorkspace){base + (uint64_t)bytes, left->base + left->bytes - base - (uint64_t)bytes};
    return NULL;
}

typedef struct {
    SgbSink sink;
    const SgbGemmProblem *gemm; // of a dense operation
    SgbWorkspace workspace, left;
    int64_t steps, matrices;
    const char *broken;
} Examiner;

static const char *check_step(Examiner *e, uint32_t family, const SgbStep *step) {
    const SgbKernelTable *kernels = sgb_ops[sgb_op_index(family)]->kernels;
    SgbKernelSpec spec;
    RULE(step->slot < kernels->slots() && kernels->describe(e->sink.device, step->slot, &spec));
    const char *broken = check_launch(e->sink.device, step, &spec.info);
    if (broken || !e->gemm)
        return broken;
    if (step->slot == SGB_SLOT_TINY)
        broken = check_tiny(e->gemm, step, &e->matrices);
    else if (step->slot < SGB_SUPPORT_SLOTS)
        broken = check_support(e->gemm, step, &e->left);
    else
        broken = check_gemm(e->gemm, step, &spec, &e->matrices);
    // The next part of a long batch uses the workspace again.
    if (step->slot == SGB_SLOT_SUM_SEGMENTS || e->matrices < e->gemm->batch)
        e->left = step->slot == SGB_SLOT_ALIGN_ROWS ? e->left : e->workspace;
    return broken;
}

static int32_t examine(SgbSink *sink, uint32_t family, SgbStep *step) {
    Examiner *e = (Examiner *)sink;
    e->broken = check_step(e, family, step);
    return e->broken || ++e->steps == MOST_STEPS ? SGB_ERR_PANIC : SGB_OK;
}

static const char *check_steps(const SgbDevice *device, const SgbOperation *operation, const void *problem,
                               const SgbChoice *choice) {
    const SgbWorkspace workspace = {WORKSPACE, (uint64_t)choice->workspace_bytes};
    Examiner e = {{device, WORKSPACE, examine},
                  operation->family == SGB_FAMILY_DENSE ? problem : NULL,
                  workspace,
                  workspace};
    operation->emit(&e.sink, problem, choice->own);
    if (e.sink.status != SGB_OK)
        return e.broken;
    RULE(e.steps > 0);
    RULE(!e.gemm || e.gemm->k == 0 || e.matrices == e.gemm->batch);
    return NULL;
}

Verdict examine_plan(const SgbDevice *device, const SgbOperation *operation, const void *descriptor,
                     SgbForce force, int64_t workspace_bytes) {
    static const SgbForce UNFORCED[SGB_OP_COUNT];
    max_align_t problem[SGB_MOST_PROBLEM_BYTES / sizeof(max_align_t)] = {0};
    SgbOutline outline = {0};
    sgb_set_error("%s", "");
    Verdict verdict = {operation->check(descriptor, problem, &outline)};
    SgbPlanner planner = {device, sgb_force_on_tier(&force, outline.guarantee.tier), UNFORCED,
                          workspace_bytes};
    if (verdict.status == SGB_OK && outline.has_work && operation->choose)
        verdict.status = operation->choose(&planner, problem, verdict.choice.own);
    verdict.choice.workspace_bytes = planner.reserved;
    if (verdict.status != SGB_OK)
        verdict.broken = !*sgb_last_error()                ? "a refusal has no message"
                         : verdict.status == SGB_ERR_PANIC ? sgb_last_error()
                                                           : NULL;
    else if (!outline.guarantee.run_to_run)
        verdict.broken = "there is no guarantee";
    else if (outline.has_work && planner.reserved <= workspace_bytes)
        verdict.broken = check_steps(device, operation, problem, &verdict.choice);
    return verdict;
}
