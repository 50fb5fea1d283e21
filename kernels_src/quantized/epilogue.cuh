// What the fused kernels do after their main loops.
#pragma once

#include "arch/ptx.cuh"
#include "quantized/codes.h"

// Stores a lane's chains of out^T, as wgmma leaves them. It has ACROSS columns of `out`, eight apart.
template <int ACROSS>
SGB_INLINE void store_transposed(const SgbEpilogueArgs &e, const float (&chains)[SGB_TILE_M / 2],
                                 int tile_row, int first_column) {
    const int first_row = tile_row + (int)lane_index() % 4 * 2, rows = clamped(e.m - first_row, SGB_TILE_M);
#pragma unroll
    for (int j = 0; j < 2; j++) {
        const int column = first_column + 8 * j;
        // If the assembler can tell that some chains are never used, it serialises wgmma.
        if (column >= (j < ACROSS ? e.n : -e.n))
            continue;
        const float bias = e.c.base ? sgb_load(SGB_TYPE_F32, sgb_address(&e.c, 0, 0, column)) : 0.0F;
        const uint64_t to = sgb_address(&e.out, 0, first_row, column);
        with_type(e.out.type, [&](auto type) {
#pragma unroll
            for (int i = 0; i < SGB_TILE_M / 4; i++)
                if (const int row = i / 2 * 8 + i % 2; row < rows)
                    sgb_store(type.value, to + row * e.out.row,
                              sgb_add_segment(1.0F, chains[i / 2 * 4 + 2 * j + i % 2], bias));
        });
    }
}

// Padding a row whose scale is infinite adds NaNs. All of its weights are infinite or NaN, so a plain sum
// gives what tensor cores would without the padding. The whole block calls it, after its stores.
SGB_INLINE void redo_infinite_columns(const SgbQuantizedArgs &args) {
    const SgbGemmArgs &gemm = args.gemm;
    if (SGB_LAYOUT_B != SGB_K_MAJOR || SGB_GROUP || gemm.k % SGB_TILE_K == 0)
        return;
    const SgbEpilogueArgs &e = gemm.epilogue;
    const SgbUnit unit = sgb_locate(&gemm.order, blockIdx.x);
    const int64_t column = (int64_t)unit.column * SGB_TILE_N + threadIdx.x,
                  first = (int64_t)unit.row * SGB_TILE_M;
    const auto rounded = [&](float value) {
        return sgb_widen(gemm.type,
                         gemm.type == SGB_TYPE_BF16 ? sgb_round_bf16(value) : sgb_round_f16(value));
    };
    static_assert(32 * SGB_WARPS_M * SGB_WARPS_N >= SGB_TILE_N);
    __syncthreads();
    if (threadIdx.x >= SGB_TILE_N || column >= e.n)
        return;
    const float scale = sgb_scale_at(&args.weights, column, 0);
    if (sgb_to_bits(fabsf(SGB_CODE == SGB_CODE_SIGN ? rounded(scale) : scale)) != 0x7F800000U)
        return;
#pragma unroll 1
    for (int64_t row = first; row < sgb_min(first + SGB_TILE_M, e.m); row++) {
        const uint64_t a = gemm.a.base + row * gemm.a.pitch;
        float chain = 0.0F;
#pragma unroll 1
        for (int64_t term = 0; term < gemm.k; term++)
            chain = fmaf(SGB_CODED_A ? sgb_decode(SGB_CODE_E4M3, global_at<const unsigned char>(a + term))
                                     : sgb_load(gemm.type, a + 2 * term),
                         rounded(sgb_weight_at(&args.weights, column, term)), chain);
        const float start = e.c.base ? sgb_load(e.c.type, sgb_address(&e.c, 0, row, column)) : 0.0F;
        sgb_store(e.out.type, sgb_address(&e.out, 0, row, column), sgb_add_segment(1.0F, chain, start));
    }
}
