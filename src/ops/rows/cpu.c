#include "ops/rows/rows.h"

#include "sgemm_bi/core.h"

float sgb_fold_lanes(float *lanes) {
    for (int half = SGB_ROW_LANES / 2; half > 0; half /= 2)
        for (int i = 0; i < half; i++)
            lanes[i] += lanes[i + half];
    return lanes[0];
}

// `output` numbers the rows, and within each the inner positions.
static int64_t index_of(const SgbRowArgs *args, int64_t output, int64_t column) {
    return args->inner == 1
               ? output * args->length + column
               : (output / args->inner * args->length + column) * args->inner + output % args->inner;
}

static SgbRowElement element_at(const SgbRowArgs *args, int64_t index, int64_t column) {
    const bool spreads = sgb_row_passes(args->operation) == 0;
    return (SgbRowElement){sgb_row_value(args->type, args->x, index, 0),
                           sgb_row_value(args->type, spreads ? 0 : args->grad, index, 0),
                           sgb_row_value(args->parameter_type, args->weight, column, 1)};
}

static float reduce(const SgbRowArgs *args, int pass, int64_t output, const SgbRowState *state) {
    const int operation = args->operation;
    const bool maximum = sgb_row_finds_maximum(operation, pass);
    float lanes[SGB_ROW_LANES] = {maximum ? -INFINITY : 0};
    for (int64_t column = 0; column < args->length; column++) {
        const SgbRowState own =
            operation == SGB_WEIGHT_GRADIENT ? sgb_row_start(operation, args, column) : *state;
        float *lane = &lanes[maximum ? 0 : column % SGB_ROW_LANES];
        *lane = sgb_row_take(operation, pass, &own, element_at(args, index_of(args, output, column), column),
                             *lane);
    }
    return maximum ? lanes[0] : sgb_fold_lanes(lanes);
}

static void run_row(const void *problem, int64_t row) {
    const SgbRowArgs *args = problem;
    const int operation = args->operation == SGB_WEIGHT_GRADIENT ? SGB_SUM : args->operation;
    SgbRowState state = sgb_row_start(operation, args, row);
    for (int pass = 0; pass < sgb_row_passes(operation); pass++)
        sgb_row_end_pass(operation, pass, args, reduce(args, pass, row, &state), &state);
    sgb_row_store_once(operation, args, row, &state);
    for (int64_t column = 0; operation > SGB_MEAN && column < args->length; column++) {
        const int64_t index = row * args->length + column;
        sgb_row_store(args, index,
                      sgb_row_result(operation, args, &state, element_at(args, index, column),
                                     sgb_row_value(args->parameter_type, args->bias, column, 0)));
    }
}

SGB_FUSED_TASK(run_row)

int32_t sgb_cpu_rows(const SgbCpu *cpu, const void *problem) {
    const SgbRowProblem *p = problem;
    if (p->on_tree) {
        sgb_cpu_tree(cpu, p);
        return SGB_OK;
    }
    for (const SgbRowArgs *args = p->parts; args < p->parts + p->count; args++)
        sgb_cpu_for(cpu, args->rows * args->inner, SGB_ROW_LANES + 4 * args->length, run_row_for(cpu), args);
    return SGB_OK;
}
