// Sampling at a grid's points: the checks, the CPU's loops and the launch.
#include "gather/grids.h"

#include "cpu/runs.h"
#include "ops/gather/gather.h"

_Static_assert(SGB_NEAREST_TAP == SGB_SAMPLE_NEAREST && SGB_CUBIC_TAPS == SGB_SAMPLE_CUBIC &&
                   SGB_BORDER_OUTSIDE == SGB_OUTSIDE_BORDER &&
                   SGB_REFLECTION_OUTSIDE == SGB_OUTSIDE_REFLECTION,
               "kernels and callers number them alike");

enum { LONGEST_SIDE = 1 << 30 };

static int32_t check_side(const char *name, int64_t side, int64_t least) {
    return side >= least && side <= LONGEST_SIDE
               ? SGB_OK
               : sgb_fail(SGB_ERR_INVALID_ARG, "%s is %" PRId64 ", not %" PRId64 " to 2^30", name, side,
                          least);
}

static SgbRegion vector(const char *name, uint64_t base, int size, int64_t batch, int64_t rows,
                        int64_t length) {
    return sgb_matrix_region(name, base, size, 1, sgb_times(sgb_times(batch, rows), length), 0);
}

static int32_t check_inputs(const SgbGridSample *g, SgbGridArgs *args, SgbOutline *outline) {
    SGB_TRY(sgb_check_wide_dtype("dtype", g->dtype));
    SGB_TRY(sgb_check_choice("interpolation", g->interpolation, 0,
                             g->depth ? SGB_SAMPLE_NEAREST : SGB_SAMPLE_CUBIC,
                             g->depth ? "linear or nearest" : "an SGB_SAMPLE_"));
    SGB_TRY(sgb_check_choice("outside", g->outside, 0, SGB_OUTSIDE_REFLECTION, "an SGB_OUTSIDE_"));
    SGB_TRY(sgb_check_choice("align_corners", g->align_corners, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_not_negative("batch", g->batch));
    SGB_TRY(sgb_check_not_negative("channels", g->channels));
    SGB_TRY(sgb_check_not_negative("points", g->points));
    SGB_TRY(check_side("depth", g->depth, 0));
    SGB_TRY(check_side("height", g->height, 1));
    SGB_TRY(check_side("width", g->width, 1));
    const int size = sgb_wide_size(g->dtype), depth = (int)sgb_max(g->depth, 1);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F64);
    *args = (SgbGridArgs){.x = g->x,
                          .grid = g->grid,
                          .batch = g->batch,
                          .channels = g->channels,
                          .points = g->points,
                          .pixels = sgb_times(depth, g->height * g->width),
                          .sides = {(int32_t)g->width, (int32_t)g->height, depth},
                          .rank = g->depth ? 3 : 2,
                          .interpolation = g->interpolation,
                          .outside = g->outside,
                          .corners = g->align_corners,
                          .type = g->dtype};
    SGB_TRY(sgb_reads(outline, vector("x", g->x, size, g->batch, g->channels, args->pixels)));
    return sgb_reads(outline, vector("grid", g->grid, size, g->batch, g->points, args->rank));
}

int32_t sgb_check_grid(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbGridSample *g = descriptor;
    SgbGridArgs *args = problem;
    SGB_TRY(check_inputs(g, args, outline));
    args->out = g->out;
    return sgb_writes(outline,
                      vector("out", g->out, sgb_wide_size(g->dtype), g->batch, g->channels, g->points));
}

int32_t sgb_check_grid_backward(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbGridSample *g = descriptor;
    SgbGridArgs *args = problem;
    SGB_TRY(check_inputs(g, args, outline));
    const int size = sgb_wide_size(g->dtype), across = sgb_count_taps(g->interpolation),
              taps = across * across * (g->depth ? across : 1);
    const int64_t differentiated = g->dgrid ? g->batch : 0, listed = g->targets || g->weights ? g->batch : 0;
    if (sgb_times(g->batch, args->pixels) == INT64_MAX)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%" PRId64 " images have too many pixels to count", g->batch);
    args->grad = g->grad;
    args->dgrid = g->dgrid;
    args->targets = g->targets;
    args->weights = g->weights;
    SGB_TRY(sgb_reads(outline, vector("grad", g->grad, size, differentiated, g->channels, g->points)));
    SGB_TRY(sgb_writes(outline, vector("dgrid", g->dgrid, size, differentiated, g->points, args->rank)));
    SGB_TRY(sgb_writes(outline, vector("targets", g->targets, 8, listed, g->points, taps)));
    return sgb_writes(outline, vector("weights", g->weights, 8, listed, g->points, taps));
}

// Of channels. Only the forward pass has an `out`.
static int64_t count_groups(const SgbGridArgs *args) {
    return args->out ? sgb_ceil_div(args->channels, SGB_GRID_CHANNELS) : 1;
}

static inline void take_points(const SgbGridArgs *args, int64_t task) {
    const int64_t across = sgb_ceil_div(args->points, SGB_CPU_RUN), first = task % across * SGB_CPU_RUN;
    const int64_t group = task / across % count_groups(args), image = task / across / count_groups(args);
    for (int64_t number = first; number < sgb_min(first + SGB_CPU_RUN, args->points); number++)
        if (args->out)
            sgb_sample_point(args, image, group, number);
        else
            sgb_differentiate_point(args, image, number);
}

static void take_run(const void *problem, int64_t task) {
    const SgbGridArgs args = *(const SgbGridArgs *)problem;
    // NOLINTNEXTLINE(bugprone-branch-clone): the usual kind gets a copy in which these are constants
    if (args.type == SGB_TYPE_F32 && args.rank == 2 && args.interpolation == SGB_LINEAR_TAPS)
        take_points(&args, task);
    else
        take_points(problem, task);
}

SGB_FUSED_TASK(take_run)

int32_t sgb_cpu_grid(const SgbCpu *cpu, const void *problem) {
    const SgbGridArgs *args = problem;
    sgb_cpu_for(cpu, args->batch * count_groups(args) * sgb_ceil_div(args->points, SGB_CPU_RUN),
                sgb_times(sgb_min(args->points, SGB_CPU_RUN), 64 + (args->out ? 0 : args->channels)),
                take_run_for(cpu), args);
    return SGB_OK;
}

void sgb_emit_grid(SgbSink *sink, const void *problem, const void *choice) {
    const SgbGridArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, args->out ? SGB_GRID_SLOT : SGB_GRID_BACKWARD_SLOT, args, sizeof *args);
    sgb_spread_over_cells(&step, count_groups(args), args->batch, args->points);
    sgb_emit(sink, SGB_FAMILY_GATHER, &step);
}
