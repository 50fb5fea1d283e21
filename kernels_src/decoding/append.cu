// Normalises, rotates and caches. A warp takes one head of one token.
#include "arch/ptx.cuh"
#include "decoding/append.h"

// A lane has every 32nd column, from `first` on.
template <int COUNT>
SGB_INLINE void append(const SgbAppendArgs &args, const SgbAppendRow &row, int first) {
    SgbAppendColumn own[COUNT];
    float squares[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        own[i] = sgb_append_column(&args, SGB_TYPE, &row, sgb_min(first + 32 * i, args.head_dim - 1));
    const uint64_t to = sgb_append_target(&args, &row);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        squares[i] = first + 32 * i < args.head_dim ? own[i].x[0] * own[i].x[0] : 0.0F;
#pragma unroll
    for (int half = COUNT / 2; half; half /= 2) // the pairwise tree
#pragma unroll
        for (int i = 0; i < half; i++)
            squares[i] += squares[i + half];
#pragma unroll
    for (int distance = 16; distance; distance /= 2)
        squares[0] += __shfl_xor_sync(~0U, squares[0], distance);
    const SgbRowState state = sgb_append_state(&args, &row, squares[0]);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (const int column = first + 32 * i; to && column < args.head_dim)
            sgb_store(SGB_TYPE, to + column * sgb_type_size(SGB_TYPE),
                      sgb_append_result(&args, SGB_TYPE, &row, &state, column, own[i]));
}

extern "C" __global__ void __launch_bounds__(32 * SGB_APPENDING_WARPS)
    SGB_KERNEL(const __grid_constant__ SgbAppendArgs args) {
    const uint32_t number = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    const SgbAppendRow row = sgb_append_row(&args, number);
    pdl_wait();
    if (number >= args.rows)
        return;
    if (args.head_dim <= 128)
        append<4>(args, row, (int)lane_index());
    else
        append<SGB_WIDEST_APPENDED / 32>(args, row, (int)lane_index());
}
