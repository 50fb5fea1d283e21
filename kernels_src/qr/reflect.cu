// Applies reflectors of at most SGB_QR_SHORT rows one at a time. A warp keeps a few columns of C, with any
// strides, in registers.
#include "qr/columns.cuh"

constexpr int COLUMNS = SGB_QR_WARP_COLUMNS;

// A lane has HELD rows of each column.
template <int HELD>
SGB_INLINE void reflect_columns(const SgbQrArgs &args, int64_t matrix, int first) {
    const int lane = (int)lane_index(), rows = args.rows;
    const int count = args.triangular ? sgb_min(args.reflectors, first + COLUMNS) : args.reflectors;
    const auto for_elements = [&](auto body) {
#pragma unroll
        for (int c = 0; c < COLUMNS; c++)
#pragma unroll
            for (int i = 0; i < HELD; i++)
                if (first + c < args.columns && lane + 32 * i < rows)
                    body(c, i, *sgb_real_at(&args.c, matrix, lane + 32 * i, first + c));
    };
    Real held[COLUMNS][HELD] = {};
    for_elements([&](int c, int i, const Real &element) { held[c][i] = element; });
#pragma unroll 2
    for (int step = 0; step < count; step++) {
        const int j = args.backwards ? count - 1 - step : step;
        const ShortReflector<HELD> reflector(sgb_real_at(&args.v, matrix, 0, j), j, rows,
                                             *sgb_real_at(&args.tau, matrix, j, 0));
#pragma unroll
        for (int c = 0; c < COLUMNS; c++)
            reflector.apply(held[c], !args.triangular || first + c >= j);
    }
    for_elements([&](int c, int i, Real &element) { element = sgb_settled(held[c][i]); });
}

extern "C" __global__ void __launch_bounds__(128) SGB_KERNEL(const __grid_constant__ SgbQrArgs args) {
    const int64_t groups = ceil_div(args.columns, COLUMNS), warps = (int64_t)gridDim.x * blockDim.x / 32;
    pdl_wait();
#pragma unroll 1
    for (int64_t unit = ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) / 32; unit < args.batch * groups;
         unit += warps) {
        const int64_t matrix = unit / groups;
        const int first = (int)(unit - matrix * groups) * COLUMNS;
        with_rows_held(args.rows, [&](auto held) { reflect_columns<held.value>(args, matrix, first); });
    }
}
