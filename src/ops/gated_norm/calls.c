// The gated RMS norm: the entry points, the CPU's loops and the launch.
#include "sgemm_bi/gated_norm.h"

#include <stdio.h>

#include "cpu/runs.h"
#include "gated_norm/args.h"
#include "runtime/operation.h"

enum { MOST_COLUMNS = 1 << 24 };

static SgbView by_groups(uint64_t base, int type, int64_t pitch, int64_t width) {
    SgbView view = sgb_row_major(base, type, pitch);
    view.batch = width * view.column;
    return view;
}

static int32_t check_settings(SgbGatedNorm *n) {
    SGB_TRY(sgb_check_dtype("dtype", n->dtype));
    SGB_TRY(sgb_check_dtype("parameter_dtype", n->parameter_dtype));
    SGB_TRY(sgb_check_not_negative("rows", n->rows));
    SGB_TRY(sgb_check_range("width", n->width, 1, MOST_COLUMNS));
    SGB_TRY(sgb_check_range("groups", n->groups, 1, MOST_COLUMNS));
    SGB_TRY(sgb_check_range("gate_first", n->gate_first, 0, 1));
    SGB_TRY(sgb_check_range("shared_weight", n->shared_weight, 0, 1));
    SGB_TRY(sgb_check_reserved(n->reserved));
    return sgb_check_pitch("ld_gate", &n->ld_gate, n->groups * n->width);
}

static int32_t check(SgbGatedNorm n, bool backward, SgbGatedNormArgs *args, SgbOutline *outline) {
    SGB_TRY(check_settings(&n));
    const int size = sgb_type_size(n.dtype);
    const int64_t length = n.groups * n.width, pieces = sgb_ceil_div(n.rows, SGB_GATED_NORM_PIECE);
    *args = (SgbGatedNormArgs){by_groups(n.x, n.dtype, length, n.width),
                               by_groups(n.gate, n.dtype, n.rows > 1 ? n.ld_gate : 0, n.width),
                               by_groups(n.weight, n.parameter_dtype, 0, n.shared_weight ? 0 : n.width),
                               by_groups(backward ? n.dx : n.out, n.dtype, length, n.width),
                               by_groups(backward ? n.dout : 0, n.dtype, length, n.width),
                               by_groups(n.dgate, n.dtype, length, n.width),
                               by_groups(n.shares, SGB_F32, length, n.width),
                               n.rows,
                               (int32_t)n.groups,
                               (int32_t)n.width,
                               n.gate_first,
                               backward ? SGB_GATED_NORM_PIECE : 1,
                               sgb_lanes_for(n.width),
                               n.epsilon};
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("x", n.x, size, n.rows, length, length)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("gate", n.gate, size, n.rows, length, n.ld_gate)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("weight", n.weight, sgb_type_size(n.parameter_dtype), 1,
                                                 n.shared_weight ? n.width : length, 0)));
    SGB_TRY(sgb_writes(
        outline, sgb_matrix_region(backward ? "dx" : "out", args->out.base, size, n.rows, length, length)));
    if (!backward)
        return SGB_OK;
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("dout", n.dout, size, n.rows, length, length)));
    SGB_TRY(sgb_writes(outline, sgb_matrix_region("dgate", n.dgate, size, n.rows, length, length)));
    return sgb_writes(outline, sgb_matrix_region("shares", n.shares, 4, pieces, length, length));
}

static int32_t check_forward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(*(const SgbGatedNorm *)descriptor, false, problem, outline);
}

static int32_t check_backward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(*(const SgbGatedNorm *)descriptor, true, problem, outline);
}

typedef struct {
    const SgbGatedNormArgs *args;
    int64_t group, row;
    int column, count;
    SGB_CPU_ALIGNED float x[SGB_CPU_RUN], gate[SGB_CPU_RUN], weight[SGB_CPU_RUN], dout[SGB_CPU_RUN],
        results[3][SGB_CPU_RUN];
} Run;

static inline SgbNormInputs inputs_of(const Run *r, int i) {
    return (SgbNormInputs){r->x[i], r->gate[i], r->weight[i], r->dout[i]};
}

static inline void load(const Run *r, const SgbView *from, int64_t row, float *values) {
    sgb_load_run(from->type, sgb_address(from, r->group, row, r->column), from->column, r->count, values);
}

static inline void store(const Run *r, const SgbView *to, int64_t row, const float *values) {
    sgb_store_run(to->type, sgb_address(to, r->group, row, r->column), to->column, r->count, values);
}

static inline void move_to(Run *r, int column) {
    r->column = column;
    r->count = (int)sgb_min(r->args->width - column, SGB_CPU_RUN);
    load(r, &r->args->x, r->row, r->x);
    load(r, &r->args->gate, r->row, r->gate);
    load(r, &r->args->weight, r->row, r->weight);
    if (r->args->dout.base)
        load(r, &r->args->dout, r->row, r->dout);
}

static inline SgbNormStatistics statistics_of(Run *r, int gate_first) {
    SgbLaneSum squares = {0}, products = {0};
    for (int column = 0; column < r->args->width; column += SGB_CPU_RUN) {
        move_to(r, column);
        for (int i = 0; i < r->count; i++) {
            r->results[0][i] = sgb_norm_operand(gate_first, inputs_of(r, i));
            r->results[1][i] = r->dout[i] * sgb_norm_factor(gate_first, inputs_of(r, i));
        }
        sgb_add_to_lanes(&squares, r->results[0], r->results[0], r->count);
        sgb_add_to_lanes(&products, r->results[0], r->results[1], r->args->dout.base ? r->count : 0);
    }
    return sgb_norm_statistics(r->args, sgb_lane_total(squares), sgb_lane_total(products));
}

static inline void differentiate(Run *r, int gate_first, SgbNormStatistics statistics) {
    const int64_t piece = r->row / r->args->piece;
    if (r->row % r->args->piece)
        load(r, &r->args->shares, piece, r->results[2]);
    else
        sgb_fill_run(0.0F, r->count, r->results[2]);
    for (int i = 0; i < r->count; i++) {
        const SgbNormGradients gradients =
            sgb_norm_gradients(gate_first, inputs_of(r, i), statistics, r->results[2][i]);
        r->results[0][i] = gradients.dx, r->results[1][i] = gradients.dgate,
        r->results[2][i] = gradients.share;
    }
    store(r, &r->args->dgate, r->row, r->results[1]);
    store(r, &r->args->shares, piece, r->results[2]);
}

static inline void run_row(Run *r, int gate_first) {
    const SgbNormStatistics statistics = statistics_of(r, gate_first);
    for (int column = 0; column < r->args->width; column += SGB_CPU_RUN) {
        move_to(r, column);
        if (r->args->dout.base)
            differentiate(r, gate_first, statistics);
        else
            for (int i = 0; i < r->count; i++)
                r->results[0][i] = sgb_norm_result(gate_first, inputs_of(r, i), statistics);
        store(r, &r->args->out, r->row, r->results[0]);
    }
}

static void run_team(const void *problem, int64_t team) {
    const SgbGatedNormArgs *args = problem;
    Run r = {args, team % args->groups, team / args->groups * args->piece};
    for (const int64_t end = sgb_min(r.row + args->piece, args->rows); r.row < end; r.row++)
        if (args->gate_first) // with a constant, the loops can be vectorised
            run_row(&r, 1);
        else
            run_row(&r, 0);
}

SGB_FUSED_TASK(run_team)

static int64_t count_teams(const SgbGatedNormArgs *args) {
    return sgb_ceil_div(args->rows, args->piece) * args->groups;
}

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    const SgbGatedNormArgs *args = problem;
    sgb_cpu_for(cpu, count_teams(args), 8LL * args->piece * (args->width + 16), run_team_for(cpu), args);
    return SGB_OK;
}

static int32_t choose(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbGatedNormArgs *args = problem;
    (void)choice;
    return sgb_times(count_teams(args), args->lanes) > SGB_MAX_UNITS
               ? sgb_uncovered(&planner->force, "%" PRId64 " rows of %d groups", args->rows, args->groups)
               : SGB_OK;
}

static bool is_whole(const SgbGatedNormArgs *args) {
    const uint64_t inputs =
        args->x.base | args->gate.base | (uint64_t)args->gate.row | args->weight.base | args->dout.base;
    return (inputs | args->out.base | args->dgate.base | args->shares.base) % 16 == 0 && args->width % 8 == 0;
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const SgbGatedNormArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step,
                   4 * (is_whole(args) ? args->x.type : 0) + 2 * args->gate_first + (args->dout.base != 0),
                   args, sizeof *args);
    step.block[0] = SGB_NORM_THREADS;
    step.grid[0] = (uint32_t)sgb_ceil_div(count_teams(args) * args->lanes, SGB_NORM_THREADS);
    sgb_emit(sink, SGB_FAMILY_GATED_NORM, &step);
}

static int count_slots(void) {
    return 12;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const TYPES[] = {"", "_bf16", "_f16"};
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_GATED_NORM, slot, "", "gated_norm/gated_norm.cu");
    snprintf(spec->info.name, sizeof spec->info.name, "gated_norm%s%s%s", slot & 2 ? "_gate_first" : "",
             slot % 2 ? "_backward" : "", TYPES[slot / 4]);
    spec->info.threads = SGB_NORM_THREADS;
    sgb_define(spec, "PLAIN_POINTERS", 1);
    sgb_define(spec, "GATE_FIRST", slot / 2 % 2);
    sgb_define(spec, "TYPE", slot / 4);
    sgb_define(spec, "BACKWARD", slot % 2);
    return true;
}

SGB_DESCRIPTOR(SgbGatedNorm, force, offsetof(SgbGatedNorm, force), .out = 1, .x = 1, .gate = 1, .weight = 1,
               .dout = 1, .dx = 1, .dgate = 1, .shares = 1);
SGB_OPERATION(gated_norm, SgbGatedNorm, SgbGatedNormArgs, SGB_FAMILY_GATED_NORM, check_forward, on_cpu,
              choose, emit);
SGB_OPERATION(gated_norm_backward, SgbGatedNorm, SgbGatedNormArgs, SGB_FAMILY_GATED_NORM, check_backward,
              on_cpu, choose, emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_gated_norm_op = {
    "gated_norm", SGB_FAMILY_GATED_NORM, &kernels,
    (const SgbOperation *const[]){&gated_norm_operation, &gated_norm_backward_operation, NULL}};
