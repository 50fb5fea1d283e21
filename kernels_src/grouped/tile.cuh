// Runs a tile of a grouped GEMM as a tile of a dense one, on its group's part of the operands.
//
// Where groups share out rows, each starts a tile of its own, and the grid has the most tiles that can take.
#pragma once

#include "dense/pipeline.cuh"
#include "grouped/args.h"

// Of a tile whose reduction is empty.
SGB_INLINE void store_zeros(const SgbEpilogueArgs &e, const SgbUnit &unit) {
#pragma unroll 1
    for (int i = (int)threadIdx.x; i < SGB_TILE_M * SGB_TILE_N; i += (int)blockDim.x) {
        const int64_t row = (int64_t)unit.row * SGB_TILE_M + i / SGB_TILE_N,
                      column = (int64_t)unit.column * SGB_TILE_N + i % SGB_TILE_N;
        if (row < e.m && column < e.n)
            sgb_store(e.out.type, sgb_address(&e.out, unit.matrix, row, column), 0.0F);
    }
}

// Makes the dense GEMM whose tile this block has.
SGB_INLINE void select_group(SgbGemmArgs &args, const SgbGroups &groups, const SgbUnit &unit) {
    constexpr bool BY_ROWS = SGB_LAYOUT_A == SGB_K_MAJOR;
    const int size = (int)(BY_ROWS ? args.epilogue.m : args.k);
    int group = 0, start = 0, end = 0;
    int64_t tiles = 0; // of the groups before
#pragma unroll 1
    for (;; group++, start = end) {
        end = sgb_group_end(&groups, group, start, size);
        if (BY_ROWS ? group == groups.count || tiles + ceil_div(end - start, SGB_TILE_M) > unit.row
                    : group == (int)unit.matrix)
            break;
        tiles += ceil_div(end - start, SGB_TILE_M);
    }
    if constexpr (BY_ROWS) {
        const int64_t shift = start - tiles * SGB_TILE_M;
        args.a.base += shift * args.a.pitch;
        args.b.base += group * args.b.batch;
        args.epilogue.out.base += shift * args.epilogue.out.row;
        args.epilogue.m = end - shift;
        args.k = group == groups.count ? 0 : args.k;
    } else {
        args.a.base += start * args.a.pitch;
        args.b.base += start * args.b.pitch;
        args.k = end - start;
        args.sequence = (int)((args.k + args.segment - 1) / args.segment);
    }
}

// The block's own arguments lie after the stages.
template <class Math, class LoadA, class LoadB>
SGB_INLINE void run_tile(const SgbGroupedArgs &all) {
    const uint32_t own = shared_start() + SGB_SHARED_BYTES - sizeof(SgbGemmArgs);
    SgbGemmArgs &args = shared_at<SgbGemmArgs>(own);
    const SgbUnit unit = sgb_locate(&all.gemm.order, blockIdx.x);
    if (threadIdx.x < sizeof args / 4)
        shared_at<uint32_t>(own + 4 * threadIdx.x) =
            reinterpret_cast<const uint32_t *>(&all.gemm)[threadIdx.x];
    __syncthreads();
    pdl_wait();
    if (threadIdx.x == 0)
        select_group(args, all.groups, unit);
    __syncthreads();
    if ((int64_t)unit.row * SGB_TILE_M >= args.epilogue.m)
        return;
    if (args.k == 0)
        store_zeros(args.epilogue, unit);
    else
        run_tile<Math, LoadA, LoadB>(args);
}
