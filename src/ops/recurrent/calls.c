// The gates of recurrent cells: the entry points, the CPU's loop and the launch.
#include "sgemm_bi/recurrent.h"

#include "cpu/runs.h"
#include "recurrent/args.h"
#include "runtime/operation.h"

_Static_assert(SGB_GRU == SGB_CELL_GRU, "kernels and callers number the cells alike");

typedef struct {
    const char *name;
    uint64_t base;
    int first; // of its values in a unit
    bool used, written;
} Part;

static int32_t list_part(const Part *part, SgbCellArgs *args, SgbOutline *outline) {
    const int size = sgb_type_size(args->type),
              count = part->first < SGB_CELL_STATE ? sgb_count_gates(args->cell) : 1;
    const int64_t length = sgb_times(args->width, count);
    SGB_TRY((part->written ? sgb_writes : sgb_reads)(
        outline, sgb_matrix_region(part->name, part->base, size, args->rows, length, length)));
    for (int i = 0; i < count && args->rows; i++)
        (part->written ? args->targets : args->sources)[part->first + i] =
            part->base + (uint64_t)(i * args->width * size);
    return SGB_OK;
}

static int32_t check(const SgbCell *c, bool backward, SgbCellArgs *args, SgbOutline *outline) {
    SGB_TRY(sgb_check_choice("cell", c->cell, 0, SGB_CELLS - 1, "an SGB_CELL_"));
    SGB_TRY(sgb_check_dtype("dtype", c->dtype));
    SGB_TRY(sgb_check_not_negative("rows", c->rows));
    SGB_TRY(sgb_check_not_negative("width", c->width));
    const bool lstm = c->cell == SGB_CELL_LSTM;
    if (lstm ? c->dhidden != 0 : c->memory || c->dmemory)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", lstm ? "an LSTM has no dhidden" : "a GRU has no memory");
    const Part parts[] = {{"input", c->input, SGB_CELL_INPUT, true},
                          {"hidden", c->hidden, SGB_CELL_HIDDEN, true},
                          {"state", c->state, SGB_CELL_STATE, true},
                          {"dout", c->dout, SGB_CELL_DOUT, backward},
                          {"dmemory", c->dmemory, SGB_CELL_DMEMORY, backward && c->dmemory},
                          {"out", c->out, SGB_CELL_OUT, !backward, true},
                          {"memory", c->memory, SGB_CELL_MEMORY, !backward && lstm, true},
                          {"dinput", c->dinput, SGB_CELL_DINPUT, backward, true},
                          {"dhidden", c->dhidden, SGB_CELL_DHIDDEN, backward && !lstm, true},
                          {"dstate", c->dstate, SGB_CELL_DSTATE, backward, true}};
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    *args = (SgbCellArgs){.rows = c->rows, .width = c->width, .cell = c->cell, .type = c->dtype};
    for (const Part *part = parts; part < parts + SGB_COUNT(parts); part++)
        if (part->used)
            SGB_TRY(list_part(part, args, outline));
    return SGB_OK;
}

static int32_t check_forward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(descriptor, false, problem, outline);
}

static int32_t check_backward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(descriptor, true, problem, outline);
}

typedef float Run[SGB_CPU_RUN];

// The results take the place of the operands.
static inline void loop(int cell, int type, int count, Run *values) {
    for (int i = 0; i < count; i++) {
        SgbUnit in;
        SGB_UNROLL
        for (int j = 0; j < SGB_CELL_VALUES; j++)
            in.at[j] = values[j][i];
        const SgbUnit unit = sgb_cell_unit(cell, type, &in);
        SGB_UNROLL
        for (int j = 0; j < SGB_CELL_VALUES; j++)
            values[j][i] = unit.at[j];
    }
}

static void run_one(const void *problem, int64_t run) {
    const SgbCellArgs *args = problem;
    const int64_t across = sgb_ceil_div(args->width, SGB_CPU_RUN), row = run / across,
                  column = run % across * SGB_CPU_RUN;
    const int type = args->type, size = sgb_type_size(type),
              count = (int)sgb_min(args->width - column, SGB_CPU_RUN);
    SGB_CPU_ALIGNED Run values[SGB_CELL_VALUES];
    for (int i = 0; i < SGB_CELL_VALUES; i++)
        if (args->sources[i])
            sgb_load_run(type, args->sources[i] + sgb_unit_offset(args, i, row, column), size, count,
                         values[i]);
        else
            sgb_fill_run(-0.0F, count, values[i]);
    SGB_UNROLL // with constants, the loops can be vectorised
        for (int each = 0; each < 3 * SGB_CELLS; each++) if (each == 3 * args->cell + type)
            loop(each / 3, each % 3, count, values);
    for (int i = 0; i < SGB_CELL_VALUES; i++)
        if (args->targets[i])
            sgb_store_run(type, args->targets[i] + sgb_unit_offset(args, i, row, column), size, count,
                          values[i]);
}

SGB_FUSED_TASK(run_one)

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    const SgbCellArgs *args = problem;
    sgb_cpu_for(cpu, args->rows * sgb_ceil_div(args->width, SGB_CPU_RUN),
                64 + 16 * sgb_min(args->width, SGB_CPU_RUN), run_one_for(cpu), args);
    return SGB_OK;
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const SgbCellArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, 0, args, sizeof *args);
    sgb_spread_over_cells(&step, 1, args->rows, args->width);
    sgb_emit(sink, SGB_FAMILY_RECURRENT, &step);
}

static int count_slots(void) {
    return 1;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_RECURRENT, slot, "recurrent_cell", "recurrent/cell.cu");
    sgb_define(spec, "PLAIN_POINTERS", 1);
    return true;
}

SGB_DESCRIPTOR(SgbCell, dtype, 0, .out = 1, .memory = 1, .input = 1, .hidden = 1, .state = 1, .dout = 1,
               .dmemory = 1, .dinput = 1, .dhidden = 1, .dstate = 1);
SGB_OPERATION(cell, SgbCell, SgbCellArgs, SGB_FAMILY_RECURRENT, check_forward, on_cpu, NULL, emit);
SGB_OPERATION(cell_backward, SgbCell, SgbCellArgs, SGB_FAMILY_RECURRENT, check_backward, on_cpu, NULL, emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_recurrent_op = {
    "recurrent", SGB_FAMILY_RECURRENT, &kernels,
    (const SgbOperation *const[]){&cell_operation, &cell_backward_operation, NULL}};
