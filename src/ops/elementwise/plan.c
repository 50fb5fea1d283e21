// Each function has one kernel, in the slot of its number.
#include "sgemm_bi/elementwise.h"

#include <stdio.h>

#include "ops/elementwise/elementwise.h"

enum { RUN = 8, THREADS = 128 };

static int count_slots(void) {
    return SGB_FUNCTION_COUNT;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_ELEMENTWISE, slot, "", "elementwise/elementwise.cu");
    snprintf(spec->info.name, sizeof spec->info.name, "elementwise_%s", sgb_functions[slot].name);
    sgb_define(spec, "FUNCTION", slot);
    sgb_define(spec, "OPERANDS", sgb_functions[slot].operands);
    return true;
}

const SgbKernelTable sgb_elementwise_kernels = {count_slots, describe, sgb_no_variant};

int32_t sgb_choose_elementwise(SgbPlanner *planner, const void *problem, void *choice) {
    const int64_t runs = sgb_count_runs(problem, RUN);
    (void)choice;
    return runs > SGB_MAX_UNITS ? sgb_uncovered(&planner->force, "%" PRId64 " runs of eight elements", runs)
                                : SGB_OK;
}

static bool is_packed(const SgbElementwiseArgs *args) {
    const int type = args->tensors[0].type;
    bool packed =
        sgb_is_activation(args->function) && args->rank == 1 && args->sizes[0] % RUN == 0 && type != SGB_F32;
    for (const SgbStrided *t = args->tensors; t <= args->tensors + sgb_functions[args->function].operands;
         t++)
        packed = packed && t->base && t->base % 16 == 0 && t->type == type && t->strides[0] == 2;
    return packed;
}

void sgb_emit_elementwise(SgbSink *sink, const void *problem, const void *choice) {
    SgbElementwiseArgs args = *(const SgbElementwiseArgs *)problem;
    SgbStep step;
    (void)choice;
    args.runs = (uint32_t)sgb_count_runs(&args, RUN);
    args.packed = is_packed(&args);
    for (int i = 0; i < sgb_max(args.rank, 1); i++)
        args.extents[i] = sgb_divisor(sgb_ceil_div(args.sizes[i], i ? 1 : RUN));
    sgb_start_step(&step, args.function, &args, sizeof args);
    step.block[0] = THREADS;
    step.grid[0] = (uint32_t)sgb_ceil_div(args.runs, args.packed ? SGB_PACKED_RUNS * THREADS : THREADS);
    sgb_emit(sink, SGB_FAMILY_ELEMENTWISE, &step);
}
