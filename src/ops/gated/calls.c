// Gated activations: the entry points, the CPU's loop and the launch.
#include "sgemm_bi/gated.h"

#include <stdio.h>

#include "cpu/runs.h"
#include "ops/gated/gated.h"
#include "runtime/operation.h"

_Static_assert(SGB_GELU_NEW == SGB_ACTIVATION_GELU_NEW, "kernels and callers number the activations alike");

enum { RUN = 8, THREADS = 128 };

static int32_t check(SgbGated g, bool backward, SgbGatedArgs *args, SgbOutline *outline) {
    SGB_TRY(sgb_check_choice("activation", g.activation, 0, SGB_ACTIVATIONS - 1, "an SGB_ACTIVATION_"));
    SGB_TRY(sgb_check_dtype("dtype", g.dtype));
    SGB_TRY(sgb_check_not_negative("rows", g.rows));
    SGB_TRY(sgb_check_not_negative("length", g.length));
    SGB_TRY(sgb_check_pitch("ld", &g.ld, g.length));
    if (backward && g.dup && !g.up)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", "dup needs up");
    const int size = sgb_type_size(g.dtype);
    const int64_t ups = g.up ? g.rows : 0, ld = g.rows > 1 ? g.ld : g.length;
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    *args = (SgbGatedArgs){
        backward ? g.dgate : g.out, g.gate,       g.up,   backward ? g.grad : 0, g.dup, g.rows, g.length, ld,
        backward ? ld : g.length,   g.activation, g.dtype};
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("gate", g.gate, size, g.rows, g.length, ld)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("up", g.up, size, ups, g.length, ld)));
    if (!backward)
        return sgb_writes(outline, sgb_matrix_region("out", g.out, size, g.rows, g.length, g.length));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("grad", g.grad, size, g.rows, g.length, g.length)));
    SGB_TRY(sgb_writes(outline, sgb_matrix_region("dgate", g.dgate, size, g.rows, g.length, ld)));
    args->activated = g.activated;
    SGB_TRY(sgb_writes(outline, sgb_matrix_region("activated", g.activated, size, g.activated ? g.rows : 0,
                                                  g.length, g.length)));
    return sgb_writes(outline, sgb_matrix_region("dup", g.dup, size, ups, g.length, ld));
}

static int32_t check_forward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(*(const SgbGated *)descriptor, false, problem, outline);
}

static int32_t check_backward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(*(const SgbGated *)descriptor, true, problem, outline);
}

// Without a `grad` it is the activation times `factor`, and with one the gate's gradient.
static inline void loop(int activation, int type, int count, const float *gate, const float *factor,
                        const float *grad, float *restrict results) {
    for (int i = 0; !grad && i < count; i++)
        results[i] = sgb_activated(activation, type, gate[i]) * factor[i];
    for (int i = 0; grad && i < count; i++)
        results[i] = sgb_gate_gradient(activation, type, gate[i], factor[i], grad[i]);
}

static void run_one(const void *problem, int64_t run) {
    const SgbGatedArgs *args = problem;
    const int64_t across = sgb_ceil_div(args->length, SGB_CPU_RUN), row = run / across,
                  column = run % across * SGB_CPU_RUN;
    const int type = args->type, size = sgb_type_size(type),
              count = (int)sgb_min(args->length - column, SGB_CPU_RUN);
    const uint64_t from = (uint64_t)((row * args->pitch + column) * size),
                   to = (uint64_t)((row * args->out_pitch + column) * size),
                   dense = (uint64_t)((row * args->length + column) * size);
    SGB_CPU_ALIGNED float gate[SGB_CPU_RUN], up[SGB_CPU_RUN], grad[SGB_CPU_RUN], results[SGB_CPU_RUN];
    sgb_load_run(type, args->gate + from, size, count, gate);
    if (args->up)
        sgb_load_run(type, args->up + from, size, count, up);
    else
        sgb_fill_run(1.0F, count, up);
    if (args->grad)
        sgb_load_run(type, args->grad + dense, size, count, grad);
    const uint64_t places[] = {args->out + to, args->grad && args->up ? args->dup + to : 0,
                               args->activated ? args->activated + dense : 0};
#pragma GCC unroll 1
    for (int place = 0; place < 3; place++) {
        const float *factor = place == 1 ? grad : up, *slopes = args->grad && !place ? grad : NULL;
        if (!places[place])
            continue;
        SGB_UNROLL // with constants, the loops can be vectorised
            for (int each = 0; each < 3 * SGB_ACTIVATIONS; each++) if (each == 3 * args->activation + type)
                loop(each / 3, each % 3, count, gate, factor, slopes, results);
        sgb_store_run(type, places[place], size, count, results);
    }
}

SGB_FUSED_TASK(run_one)

int32_t sgb_cpu_gated(const SgbCpu *cpu, const void *problem) {
    const SgbGatedArgs *args = problem;
    sgb_cpu_for(cpu, args->rows * sgb_ceil_div(args->length, SGB_CPU_RUN),
                16 + 2 * sgb_min(args->length, SGB_CPU_RUN), run_one_for(cpu), args);
    return SGB_OK;
}

static int32_t choose(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbGatedArgs *args = problem;
    (void)choice;
    return args->rows * sgb_ceil_div(args->length, RUN) > SGB_MAX_UNITS
               ? sgb_uncovered(&planner->force, "%" PRId64 " rows of %" PRId64, args->rows, args->length)
               : SGB_OK;
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    SgbGatedArgs args = *(const SgbGatedArgs *)problem;
    SgbStep step;
    (void)choice;
    args.across = sgb_divisor(sgb_ceil_div(args.length, RUN));
    sgb_start_step(&step, 2 * args.activation + (args.grad != 0), &args, sizeof args);
    step.block[0] = THREADS;
    step.grid[0] = (uint32_t)sgb_ceil_div(args.rows * args.across.value, (int64_t)SGB_GATED_RUNS * THREADS);
    sgb_emit(sink, SGB_FAMILY_GATED, &step);
}

static int count_slots(void) {
    return 2 * SGB_ACTIVATIONS;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const NAMES[SGB_ACTIVATIONS] = {"silu", "gelu", "gelu_tanh", "gelu_new"};
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_GATED, slot, "", "gated/gated.cu");
    snprintf(spec->info.name, sizeof spec->info.name, "gated_%s%s", NAMES[slot / 2],
             slot % 2 ? "_backward" : "");
    sgb_define(spec, "ACTIVATION", slot / 2);
    sgb_define(spec, "BACKWARD", slot % 2);
    return true;
}

SGB_DESCRIPTOR(SgbGated, force, offsetof(SgbGated, force), .out = 1, .gate = 1, .up = 1, .grad = 1,
               .dgate = 1, .dup = 1, .activated = 1);
SGB_OPERATION(gated, SgbGated, SgbGatedArgs, SGB_FAMILY_GATED, check_forward, sgb_cpu_gated, choose, emit);
SGB_OPERATION(gated_backward, SgbGated, SgbGatedArgs, SGB_FAMILY_GATED, check_backward, sgb_cpu_gated, choose,
              emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_gated_op = {"gated", SGB_FAMILY_GATED, &kernels,
                            (const SgbOperation *const[]){&gated_operation, &gated_backward_operation, NULL}};
