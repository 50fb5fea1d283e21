// A warp's totals, for 16 rows, as wgmma lays them out: adding a block's chains to them, and finishing them.
#pragma once

#include "arch/ptx.cuh"
#include "fp8/args.h"

// Of eight columns. The scales are those of a lane's two rows.
SGB_INLINE void add_block(float *totals, const float *chains, const float (&scales)[2], float weight_scale) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        totals[i] = sgb_add_block(chains[i], scales[i / 2], weight_scale, totals[i]);
}

// The scales and biases of columns lane, lane + 32 and so on.
template <int COLUMNS>
struct Columns {
    static constexpr int COUNT = ceil_div(COLUMNS, 32);
    float scales[COUNT], biases[COUNT];

    // Of this lane's column i, which is that row of that matrix.
    SGB_METHOD void fetch(int i, const SgbFp8Layer &layer, int matrix, int row) {
        scales[i] = sgb_column_scale(&layer, matrix, sgb_min(row, layer.n - 1));
        biases[i] = sgb_column_bias(&layer, matrix, sgb_min(row, layer.n - 1));
    }

    SGB_METHOD void finish(float (&totals)[COLUMNS / 2]) const {
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; i++) {
            const int j = i / 2, odd = i % 2, owner = j % 4 * 8 + (int)lane_index() % 4 * 2 + odd;
            const float scale = __shfl_sync(~0U, scales[j / 4], owner),
                        bias = __shfl_sync(~0U, biases[j / 4], owner);
#pragma unroll
            for (int half = 0; half < 2; half++)
                totals[4 * j + 2 * half + odd] = sgb_fp8_result(totals[4 * j + 2 * half + odd], scale, bias);
        }
    }
};

SGB_INLINE bool has_columns(const SgbFp8Layer &layer) {
    return layer.bias || layer.format != SGB_BY_BLOCK;
}
