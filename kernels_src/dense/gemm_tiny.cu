// Very many GEMMs with no side above SGB_TINY_SIDE, straight from global memory with any strides. On the
// scalar tier a thread owns an element. On tensor cores a warp owns eight columns of a matrix, which are one
// step.
#include "arch/mma.cuh"
#include "dense/args.h"

SGB_INLINE void finish(const SgbEpilogueArgs &e, int64_t matrix, int row, int column, float chain) {
    const float start = e.c.base ? e.beta * sgb_load(e.c.type, sgb_address(&e.c, matrix, row, column)) : 0.0F;
    sgb_store(e.out.type, sgb_address(&e.out, matrix, row, column), sgb_add_segment(e.alpha, chain, start));
}

SGB_INLINE void by_thread(const SgbTinyArgs &args, int64_t matrix, uint32_t element) {
    const int row = (int)sgb_divide(element, &args.columns),
              column = (int)(element - row * args.columns.value);
    uint64_t a = sgb_address(&args.a, matrix, row, 0), b = sgb_address(&args.b, matrix, 0, column);
    float chain = 0.0F;
#pragma unroll 1
    for (int term = 0; term < args.k; term++, a += args.a.column, b += args.b.row)
        chain = fmaf(sgb_load(args.b.type, a), sgb_load(args.b.type, b), chain);
    finish(args.epilogue, matrix, row, column, chain);
}

SGB_INLINE void by_warp(const SgbTinyArgs &args, int64_t matrix, int first_column) {
    const SgbEpilogueArgs &e = args.epilogue;
    const int index = (int)lane_index() / 4, own = (int)lane_index() % 4 * 2;
    // Two terms of a line, or zeros.
    const auto pair = [&](bool exists, uint64_t line, int64_t stride, int term) {
        const auto half = [&](int at) -> uint32_t {
            return exists && at < args.k ? global_at<const uint16_t>(line + at * stride) : 0;
        };
        return half(term) | half(term + 1) << 16;
    };
    uint32_t a[4], b[2];
    float chains[4] = {};
#pragma unroll
    for (int i = 0, row = index; i < 4; i++, row ^= 8)
        a[i] = pair(row < e.m, sgb_address(&args.a, matrix, row, 0), args.a.column, own + i / 2 * 8);
#pragma unroll
    for (int i = 0, column = first_column + index; i < 2; i++)
        b[i] = pair(column < e.n, sgb_address(&args.b, matrix, 0, column), args.b.row, own + i * 8);
    with_format<SGB_TYPE_16>(args.b.type, [&](auto format) { mma_16x8x16<format.value>(chains, a, b); });
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (const int row = index + i / 2 * 8, column = first_column + own + i % 2; row < e.m && column < e.n)
            finish(e, matrix, row, column, chains[i]);
}

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbTinyArgs args) {
    const uint32_t unit = args.by_warps ? blockIdx.x * 8 + threadIdx.x / 32 : blockIdx.x * 256 + threadIdx.x;
    const uint32_t matrix = sgb_divide(unit, &args.per_matrix),
                   within = unit - matrix * args.per_matrix.value;
    pdl_wait();
    if (matrix >= args.batch)
        return;
    if (args.by_warps)
        by_warp(args, matrix, 8 * (int)within);
    else
        by_thread(args, matrix, within);
}
