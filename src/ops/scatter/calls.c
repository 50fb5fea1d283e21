// Scatters: the entry point, the CPU's loops and the launches.
#include "sgemm_bi/scatter.h"

#include "cpu/runs.h"
#include "runtime/operation.h"
#include "scatter/args.h"

enum { MOST_LEVELS = 7 }; // for SGB_MAX_UNITS terms

static int32_t check(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbScatter *s = descriptor;
    SGB_TRY(sgb_check_dtype("dtype", s->dtype));
    SGB_TRY(sgb_check_dtype("out_dtype", s->out_dtype));
    SGB_TRY(sgb_check_reserved(s->reserved));
    SGB_TRY(sgb_check_not_negative("out_rows", s->out_rows));
    SGB_TRY(sgb_check_not_negative("count", s->count));
    SGB_TRY(sgb_check_not_negative("width", s->width));
    if (s->count > SGB_MAX_UNITS)
        return sgb_fail(SGB_ERR_INVALID_ARG, "count is %" PRId64 ", but at most %d", s->count, SGB_MAX_UNITS);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    *(SgbScatterArgs *)problem = (SgbScatterArgs){s->out,   s->x,     s->targets, s->sources,   s->out_rows,
                                                  s->count, s->width, s->dtype,   s->out_dtype, s->alpha};
    SGB_TRY(sgb_reads(outline,
                      sgb_matrix_region("x", s->x, sgb_type_size(s->dtype), s->count, s->width, s->width)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("targets", s->targets, 8, 1, s->count, 0)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("sources", s->sources, 8, 1, s->count, 0)));
    return sgb_writes(outline, sgb_matrix_region("out", s->out, sgb_type_size(s->out_dtype),
                                                 s->count ? s->out_rows : 0, s->width, s->width));
}

// Adds `terms` to `sums`, which are first cleared if the group is `fresh`.
static inline void add_run(bool fresh, const float *terms, int count, float *restrict sums) {
    for (int i = 0; i < count; i++)
        sums[i] = (fresh ? 0.0F : sums[i]) + terms[i];
}

// Does nothing unless the position is its target's first.
static void add_target(const void *problem, int64_t first) {
    const SgbScatterArgs *args = problem;
    const int64_t target = sgb_target(args, first), size = sgb_type_size(args->type),
                  out_size = sgb_type_size(args->out_type);
    if (target < 0 || target >= args->out_rows || (first && sgb_target(args, first - 1) == target))
        return;
    int64_t terms = 1;
    int top = 0;
    while (first + terms < args->count && sgb_target(args, first + terms) == target)
        terms++;
    while ((terms - 1) >> SGB_SCATTER_BITS * (top + 1))
        top++;
    float sums[MOST_LEVELS][SGB_CPU_RUN], values[SGB_CPU_RUN];
    for (int64_t column = 0; column < args->width; column += SGB_CPU_RUN) {
        const int count = (int)sgb_min(args->width - column, SGB_CPU_RUN);
        for (int64_t i = 0; i < terms; i++) {
            sgb_load_run(args->type, sgb_source_row(args, first + i) + (uint64_t)(column * size), size, count,
                         values);
            for (int level = 0; level <= top; level++) {
                const int64_t place = (i >> SGB_SCATTER_BITS * level) % SGB_SCATTER_GROUP;
                add_run(place == 0, level ? sums[level - 1] : values, count, sums[level]);
                if (place + 1 < SGB_SCATTER_GROUP && i + 1 < terms)
                    break;
            }
        }
        const uint64_t to = args->out + (uint64_t)((target * args->width + column) * out_size);
        sgb_load_run(args->out_type, to, out_size, count, values);
        for (int i = 0; i < count; i++)
            values[i] = fmaf(args->alpha, sums[top][i], values[i]);
        sgb_store_run(args->out_type, to, out_size, count, values);
    }
}

SGB_FUSED_TASK(add_target)

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    const SgbScatterArgs *args = problem;
    sgb_cpu_for(cpu, args->count, 8 + args->width, add_target_for(cpu), args);
    return SGB_OK;
}

// Each level's sums, as offsets in the workspace.
typedef struct {
    uint64_t sums[MOST_LEVELS];
    int levels;
} Choice;
SGB_CHOICE(Choice);

static int32_t choose(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbScatterArgs *args = problem;
    Choice *chosen = choice;
    *chosen = (Choice){.levels = 1};
    for (int64_t span = SGB_SCATTER_GROUP; span < args->count; span *= SGB_SCATTER_GROUP)
        chosen->sums[chosen->levels++ - 1] =
            sgb_reserve(planner, sgb_times(8 * sgb_ceil_div(args->count, span), args->width));
    return SGB_OK;
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const Choice *chosen = choice;
    SgbScatterArgs args = *(const SgbScatterArgs *)problem;
    for (int level = 0; level < chosen->levels; level++, args.shift += SGB_SCATTER_BITS) {
        SgbStep step;
        args.below = args.sums;
        args.sums = sink->workspace + chosen->sums[level];
        sgb_start_step(&step, 0, &args, sizeof args);
        step.block[0] =
            (uint32_t)sgb_min(sgb_power_of_two_from(sgb_ceil_div(args.width, 8)), SGB_SUPPORT_THREADS);
        step.block[1] = SGB_SUPPORT_THREADS / step.block[0];
        step.grid[0] = (uint32_t)sgb_ceil_div(args.count, step.block[1]);
        sgb_emit(sink, SGB_FAMILY_SCATTER, &step);
    }
}

static int count_slots(void) {
    return 1;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_SCATTER, slot, "scatter_add", "scatter/scatter.cu");
    return true;
}

SGB_DESCRIPTOR(SgbScatter, force, offsetof(SgbScatter, force), .out = 1, .x = 1, .targets = 1, .sources = 1);
SGB_OPERATION(scatter_add, SgbScatter, SgbScatterArgs, SGB_FAMILY_SCATTER, check, on_cpu, choose, emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_scatter_op = {"scatter", SGB_FAMILY_SCATTER, &kernels,
                              (const SgbOperation *const[]){&scatter_add_operation, NULL}};
