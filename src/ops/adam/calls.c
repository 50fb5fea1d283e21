// Adam's step: the entry point, the CPU's loop and the launch.
#include "sgemm_bi/adam.h"

#include "adam/step.h"
#include "cpu/runs.h"
#include "runtime/operation.h"

static int32_t check(const void *descriptor, void *problem, SgbOutline *outline) {
    static const char *const NAMES[SGB_ADAM_ARRAYS] = {"grad", "parameter", "mean", "square", "peak"};
    const SgbAdam *a = descriptor;
    SgbAdamArgs *args = problem;
    SGB_TRY(sgb_check_dtype("dtype", a->dtype));
    SGB_TRY(sgb_check_not_negative("count", a->count));
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    *args = (SgbAdamArgs){{a->grad, a->parameter, a->mean, a->square, a->peak},
                          a->count,
                          a->dtype,
                          a->grad_factor,
                          a->weight_decay,
                          a->shrink,
                          a->mean_weight,
                          a->beta2,
                          a->square_weight,
                          a->correction,
                          a->epsilon,
                          a->step_size};
    for (int i = 0; i < SGB_ADAM_PEAK + (a->peak != 0); i++)
        SGB_TRY((i == SGB_ADAM_GRAD ? sgb_reads : sgb_writes)(
            outline,
            sgb_matrix_region(NAMES[i], args->arrays[i], sgb_type_size(a->dtype), 1, a->count, a->count)));
    return SGB_OK;
}

static inline void step_loop(const SgbAdamArgs *args, int count, const float *restrict grads,
                             float *restrict parameters, float *restrict means, float *restrict squares,
                             float *restrict peaks) {
    for (int i = 0; i < count; i++) {
        float parameter = parameters[i], mean = means[i], square = squares[i], peak = peaks[i];
        sgb_adam_step(args, grads[i], &parameter, &mean, &square, &peak);
        parameters[i] = sgb_from_bits(sgb_round_f32(parameter));
        means[i] = sgb_from_bits(sgb_round_f32(mean));
        squares[i] = sgb_from_bits(sgb_round_f32(square));
        peaks[i] = sgb_from_bits(sgb_round_f32(peak));
    }
}

// An array of f32 is changed where it lies, so that its loads overlap the arithmetic.
static void step_run(const void *problem, int64_t run) {
    const SgbAdamArgs args = *(const SgbAdamArgs *)problem;
    const int count = (int)sgb_min(args.count - run * SGB_CPU_RUN, SGB_CPU_RUN),
              size = sgb_type_size(args.type);
    const uint64_t offset = (uint64_t)(run * SGB_CPU_RUN * size);
    SGB_CPU_ALIGNED float copies[SGB_ADAM_ARRAYS][SGB_CPU_RUN];
    float *values[SGB_ADAM_ARRAYS];
    for (int j = 0; j < SGB_ADAM_ARRAYS; j++) {
        values[j] = copies[j];
        if (!args.arrays[j])
            sgb_fill_run(0.0F, count, copies[j]);
        else if (args.type == SGB_TYPE_F32)
            values[j] = sgb_pointer(args.arrays[j] + offset);
        else
            sgb_load_run(args.type, args.arrays[j] + offset, size, count, copies[j]);
    }
    step_loop(&args, count, values[SGB_ADAM_GRAD], values[SGB_ADAM_PARAMETER], values[SGB_ADAM_MEAN],
              values[SGB_ADAM_SQUARE], values[SGB_ADAM_PEAK]);
    for (int j = SGB_ADAM_PARAMETER; j < SGB_ADAM_ARRAYS; j++)
        if (args.arrays[j] && args.type != SGB_TYPE_F32)
            sgb_store_run(args.type, args.arrays[j] + offset, size, count, copies[j]);
}

SGB_FUSED_TASK(step_run)

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    sgb_cpu_for(cpu, sgb_ceil_div(((const SgbAdamArgs *)problem)->count, SGB_CPU_RUN), 4L * SGB_CPU_RUN,
                step_run_for(cpu), problem);
    return SGB_OK;
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const SgbAdamArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, 0, args, sizeof *args);
    sgb_spread_over_cells(&step, 1, 1, sgb_ceil_div(args->count, 8));
    sgb_emit(sink, SGB_FAMILY_ADAM, &step);
}

static int count_slots(void) {
    return 1;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_ADAM, slot, "adam_step", "adam/adam.cu");
    return true;
}

SGB_DESCRIPTOR(SgbAdam, force, offsetof(SgbAdam, force), .parameter = 1, .grad = 1, .mean = 1, .square = 1,
               .peak = 1);
SGB_OPERATION(adam, SgbAdam, SgbAdamArgs, SGB_FAMILY_ADAM, check, on_cpu, NULL, emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_adam_op = {"adam", SGB_FAMILY_ADAM, &kernels,
                           (const SgbOperation *const[]){&adam_operation, NULL}};
