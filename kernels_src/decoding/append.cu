// Normalises, rotates and caches. A warp takes one head of one token.
#include "arch/ptx.cuh"
#include "decoding/append.h"

// On the pairwise tree. A lane has every 32nd column.
template <int COUNT>
SGB_INLINE SgbRowState state_of(const SgbAppendArgs &args, const SgbAppendRow &row, float (&x)[COUNT]) {
    float squares[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        squares[i] = x[i] * x[i];
    float sum = sgb_sum_few(squares, COUNT);
#pragma unroll
    for (int distance = 16; distance; distance /= 2)
        sum += __shfl_xor_sync(~0U, sum, distance);
    return sgb_append_state(&args, &row, sum);
}

SGB_INLINE uint64_t at(uint64_t start, int i) {
    return start + (32 * i + lane_index()) * sgb_type_size(SGB_TYPE);
}

// For a head that is rotated whole, with any weights in its own type. A lane then has both columns of each
// pair, and nothing branches between its loads.
template <int COUNT>
SGB_INLINE void append_whole(const SgbAppendArgs &args, const SgbAppendRow &row) {
    const uint64_t weight = sgb_is_normalised(&args, &row) ? args.norms[row.tensor].weight : row.x;
    float x[COUNT], weights[COUNT], cosines[COUNT], sines[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        x[i] = sgb_load(SGB_TYPE, at(row.x, i)), weights[i] = sgb_load(SGB_TYPE, at(weight, i));
        cosines[i] = sgb_load(SGB_TYPE, at(row.cos, i)), sines[i] = sgb_load(SGB_TYPE, at(row.sin, i));
    }
    const uint64_t to = sgb_append_target(&args, &row);
    if (sgb_is_normalised(&args, &row)) {
        const SgbRowState state = state_of(args, row, x);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            x[i] = sgb_append_normalised(&args, SGB_TYPE, &row, &state, x[i], weights[i]);
    }
#pragma unroll
    for (int i = 0; to && i < COUNT; i++)
        sgb_store(SGB_TYPE, at(to, i),
                  row.tensor == SGB_OF_V ? sgb_append_copy(x[i])
                                         : sgb_rotated(SGB_TYPE, i >= COUNT / 2, 0, x[i], x[i ^ COUNT / 2],
                                                       cosines[i], sines[i]));
}

SGB_INLINE void append_any(const SgbAppendArgs &args, const SgbAppendRow &row) {
    float x[SGB_WIDEST_APPENDED / 32];
#pragma unroll
    for (int i = 0; i < SGB_WIDEST_APPENDED / 32; i++)
        x[i] = 32 * i + (int)lane_index() < args.head_dim ? sgb_load(SGB_TYPE, at(row.x, i)) : 0.0F;
    const uint64_t to = sgb_append_target(&args, &row);
    const SgbRowState state = state_of(args, row, x);
#pragma unroll 1
    for (int column = (int)lane_index(); to && column < args.head_dim; column += 32)
        sgb_store(SGB_TYPE, at(to, column / 32),
                  sgb_append_result(&args, SGB_TYPE, &row, &state, column,
                                    sgb_append_column(&args, SGB_TYPE, &row, column)));
}

extern "C" __global__ void __launch_bounds__(32 * SGB_APPENDING_WARPS)
    SGB_KERNEL(const __grid_constant__ SgbAppendArgs args) {
    const uint32_t number = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    const SgbAppendRow row = sgb_append_row(&args, number);
    const bool is_whole =
        2 * args.half == args.head_dim &&
        (!sgb_is_normalised(&args, &row) || args.norms[row.tensor].parameter_type == SGB_TYPE);
    pdl_wait();
    if (number >= args.rows)
        return;
    if (is_whole && args.head_dim == 128)
        append_whole<4>(args, row);
    else if (is_whole && args.head_dim == 64)
        append_whole<2>(args, row);
    else
        append_any(args, row);
}
