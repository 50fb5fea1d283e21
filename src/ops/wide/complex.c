// Products of complex numbers: the checks, the CPU's loop and the launch.
#include "cpu/wide_runs.h"
#include "ops/wide/wide.h"
#include "sgemm_bi/wide.h"

int32_t sgb_check_complex(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbComplexProduct *c = descriptor;
    SGB_TRY(sgb_check_wide_dtype("dtype", c->dtype));
    SGB_TRY(sgb_check_not_negative("count", c->count));
    SGB_TRY(sgb_check_reserved(c->reserved));
    const int size = sgb_wide_size(c->dtype);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F64);
    *(SgbComplexArgs *)problem = (SgbComplexArgs){c->out, c->a, c->b, c->count, c->dtype};
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("a", c->a, size, c->count, 2, 2)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("b", c->b, size, c->count, 2, 2)));
    return sgb_writes(outline, sgb_matrix_region("out", c->out, size, c->count, 2, 2));
}

static void multiply_run(const void *problem, int64_t run) {
    const SgbComplexArgs args = *(const SgbComplexArgs *)problem;
    const int64_t first = run * SGB_CPU_RUN, end = sgb_min(first + SGB_CPU_RUN, args.count);
    SGB_WITH_WIDE_TYPE(args.type,
                       for (int64_t i = first; i < end; i++) sgb_multiply_complex(&args, known, i);)
}

SGB_FUSED_TASK(multiply_run)

int32_t sgb_cpu_complex(const SgbCpu *cpu, const void *problem) {
    const int64_t count = ((const SgbComplexArgs *)problem)->count;
    sgb_cpu_for(cpu, sgb_ceil_div(count, SGB_CPU_RUN), 4 * sgb_min(count, SGB_CPU_RUN), multiply_run_for(cpu),
                problem);
    return SGB_OK;
}

void sgb_emit_complex(SgbSink *sink, const void *problem, const void *choice) {
    const SgbComplexArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, SGB_WIDE_COMPLEX_SLOT, args, sizeof *args);
    sgb_spread_over_cells(&step, 1, 1, args->count);
    sgb_emit(sink, SGB_FAMILY_WIDE, &step);
}
