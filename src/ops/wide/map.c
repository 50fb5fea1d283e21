// Element-wise functions in f64: the checks, the CPU's loops and the launch.
#include "cpu/wide_runs.h"
#include "ops/wide/wide.h"
#include "sgemm_bi/wide.h"
#include "wide/table.h"

#define SAME_NUMBER(NAME, operands, value) &&SGB_W_##NAME == SGB_WIDE_##NAME
_Static_assert(SGB_F64 == SGB_TYPE_F64 SGB_WIDE_FUNCTIONS(SAME_NUMBER),
               "kernels and callers have the same numbers");

#define DESCRIBE(NAME, operands, value) {#NAME, operands},
const SgbWideFunction sgb_wide_functions[] = {SGB_WIDE_FUNCTIONS(DESCRIBE)};

int32_t sgb_check_map(const void *descriptor, void *problem, SgbOutline *outline) {
    static const char *const NAMES[] = {"a", "b", "c"};
    const SgbWideMap *m = descriptor;
    const SgbWideOperand *const operands[] = {&m->a, &m->b, &m->c};
    SgbMapArgs *args = problem;
    SGB_TRY(sgb_check_choice("function", m->function, 0, SGB_WIDE_COUNT - 1, "an SGB_WIDE_"));
    SGB_TRY(sgb_check_wide_dtype("out_dtype", m->out_dtype));
    SGB_TRY(sgb_check_not_negative("count", m->count));
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F64);
    *args = (SgbMapArgs){m->out, .count = m->count, .function = m->function, .out_type = m->out_dtype};
    for (int i = 0; i < 3; i++) {
        const SgbWideOperand *o = operands[i];
        if (i >= sgb_wide_functions[m->function].operands && o->base)
            return sgb_fail(SGB_ERR_INVALID_ARG, "%s is given, but SGB_WIDE_%s does not take it", NAMES[i],
                            sgb_wide_functions[m->function].name);
        SGB_TRY(sgb_check_wide_dtype("an operand's dtype", o->dtype));
        SGB_TRY(sgb_check_choice("repeats", o->repeats, 0, 1, "a truth value"));
        SGB_TRY(sgb_reads(outline, sgb_optional_vector(NAMES[i], o->base, sgb_wide_size(o->dtype),
                                                       o->repeats ? m->count > 0 : m->count)));
        args->inputs[i] = (SgbWideInput){o->base, o->value, o->dtype, !o->repeats};
    }
    return sgb_writes(outline, sgb_matrix_region("out", m->out, sgb_wide_size(m->out_dtype), 1, m->count, 0));
}

static void run_one(const void *problem, int64_t run) {
    const SgbMapArgs args = *(const SgbMapArgs *)problem;
    const int64_t first = run * SGB_CPU_RUN;
    const int count = (int)sgb_min(args.count - first, SGB_CPU_RUN);
    SGB_CPU_ALIGNED double in[3][SGB_CPU_RUN];
    for (int which = 0; which < sgb_wide_functions[args.function].operands; which++) {
        const SgbWideInput *input = &args.inputs[which];
        const double only = sgb_wide_input(input, 0);
        if (input->base && input->step)
            sgb_load_wide_run(input->type, input->base, first, count, in[which]);
        else
            for (int i = 0; i < count; i++)
                in[which][i] = only;
    }
#define LOOP(NAME, operands, value)                                                                          \
    case SGB_W_##NAME:                                                                                       \
        for (int i = 0; i < count; i++)                                                                      \
            in[0][i] = sgb_wide_##NAME(in[0][i], in[(operands) > 1][i], in[(operands)-1][i]);                \
        break;
    // NOLINTBEGIN(clang-analyzer-core.CallAndMessage): the function's operands are loaded above
    switch (args.function) { SGB_WIDE_FUNCTIONS(LOOP) }
    sgb_store_wide_run(args.out_type, args.out, first, count, in[0]);
    // NOLINTEND(clang-analyzer-core.CallAndMessage)
}

SGB_FUSED_TASK(run_one)

int32_t sgb_cpu_map(const SgbCpu *cpu, const void *problem) {
    const int64_t count = ((const SgbMapArgs *)problem)->count;
    sgb_cpu_for(cpu, sgb_ceil_div(count, SGB_CPU_RUN), 8 * sgb_min(count, SGB_CPU_RUN), run_one_for(cpu),
                problem);
    return SGB_OK;
}

void sgb_emit_map(SgbSink *sink, const void *problem, const void *choice) {
    const SgbMapArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, SGB_WIDE_MAP_SLOT, args, sizeof *args);
    sgb_spread_over_cells(&step, 1, 1, args->count);
    sgb_emit(sink, SGB_FAMILY_WIDE, &step);
}
