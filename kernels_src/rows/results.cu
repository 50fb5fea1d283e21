// The elements of rows whose passes folds.cu has made, and of the gradient of a sum, which has none.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "rows/args.h"

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbRowLaunch launch) {
    const SgbRowArgs &args = launch.row;
    pdl_wait();
    for_each_cell(1, args.rows, args.length, [&](int64_t, int64_t row, int64_t column) {
        const bool spreads = sgb_row_spreads(args.operation);
        const SgbRowState state =
            spreads ? sgb_row_start(SGB_SUM_BACK, &args, row)
                    : global_at<const SgbRowState>(launch.states + row * sizeof(SgbRowState));
        const int64_t index = row * args.length + column;
        const SgbRowElement element = {sgb_row_value(args.type, args.x, index, 0.0F),
                                       sgb_row_value(args.type, spreads ? 0 : args.grad, index, 0.0F),
                                       sgb_row_value(args.parameter_type, args.weight, column, 1.0F)};
        sgb_row_store(&args, index,
                      sgb_row_result(args.operation, args.normalised_type, &args, &state, element,
                                     sgb_row_value(args.parameter_type, args.bias, column, 0.0F)));
    });
}
