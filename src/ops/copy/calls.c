// Copies: the entry point, the CPU's loop and the launch.
#include "sgemm_bi/copy.h"

#include "copy/args.h"
#include "cpu/runs.h"
#include "runtime/operation.h"

static int32_t check(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbCopy *c = descriptor;
    SgbCopyArgs *args = problem;
    SGB_TRY(sgb_check_dtype("dtype", c->dtype));
    SGB_TRY(sgb_check_dtype("out_dtype", c->out_dtype));
    SGB_TRY(sgb_check_reserved(c->reserved));
    SGB_TRY(sgb_check_not_negative("rows", c->rows));
    SGB_TRY(sgb_check_not_negative("length", c->length));
    SGB_TRY(sgb_check_not_negative("x_rows", c->x_rows));
    if (c->indices && !c->x_rows)
        return sgb_fail(SGB_ERR_INVALID_ARG, "x_rows is 0, but indices need it");
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    *args = (SgbCopyArgs){
        c->out,   c->x,   c->indices, c->rows,      c->length, c->x && !c->x_rows ? c->rows : c->x_rows,
        c->ldout, c->ldx, c->dtype,   c->out_dtype, c->value};
    SGB_TRY(sgb_check_pitch("ldout", &args->ldout, c->length));
    SGB_TRY(sgb_check_pitch("ldx", &args->ldx, c->length));
    SGB_TRY(sgb_reads(
        outline, sgb_matrix_region("x", c->x, sgb_type_size(c->dtype), args->x_rows, c->length, args->ldx)));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("indices", c->indices, 8, c->rows)));
    return sgb_writes(outline, sgb_matrix_region("out", c->out, sgb_type_size(c->out_dtype), c->rows,
                                                 c->length, args->ldout));
}

static void copy_run(const void *problem, int64_t run) {
    const SgbCopyArgs *args = problem;
    const int64_t across = sgb_ceil_div(args->length, SGB_CPU_RUN), row = run / across,
                  column = run % across * SGB_CPU_RUN;
    const int count = (int)sgb_min(args->length - column, SGB_CPU_RUN);
    const uint64_t from = sgb_copied_from(args, row, column);
    SGB_CPU_ALIGNED float values[SGB_CPU_RUN];
    if (from)
        sgb_load_run(args->type, from, sgb_type_size(args->type), count, values);
    else
        sgb_fill_run(args->value, count, values);
    sgb_store_run(args->out_type, sgb_copied_to(args, row, column), sgb_type_size(args->out_type), count,
                  values);
}

SGB_FUSED_TASK(copy_run)

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    const SgbCopyArgs *args = problem;
    sgb_cpu_for(cpu, args->rows * sgb_ceil_div(args->length, SGB_CPU_RUN), sgb_min(args->length, SGB_CPU_RUN),
                copy_run_for(cpu), args);
    return SGB_OK;
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const SgbCopyArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, 0, args, sizeof *args);
    sgb_spread_over_cells(&step, 1, args->rows, sgb_ceil_div(args->length, 8));
    sgb_emit(sink, SGB_FAMILY_COPY, &step);
}

static int count_slots(void) {
    return 1;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_COPY, slot, "copy", "copy/copy.cu");
    return true;
}

SGB_DESCRIPTOR(SgbCopy, force, offsetof(SgbCopy, force), .out = 1, .x = 1, .indices = 1);
SGB_OPERATION(copy, SgbCopy, SgbCopyArgs, SGB_FAMILY_COPY, check, on_cpu, NULL, emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_copy_op = {"copy", SGB_FAMILY_COPY, &kernels,
                           (const SgbOperation *const[]){&copy_operation, NULL}};
