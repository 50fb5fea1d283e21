// The tensor-core tier on any GPU from sm_80: cp.async, ldmatrix and mma.sync.
//
// Operands: bf16 or f16, either layout, any alignment (rows on 16 bytes are fastest).
// A block owns one tile of the output, and its SGB_WARPS_M x SGB_WARPS_N warps share that evenly.
// Each element's accumulator takes its 16-term steps in ascending order.
#pragma once

#include "dense/warp_tile.cuh"

using TileA = RawTile<SGB_TYPE, SGB_LAYOUT_A, SGB_TILE_M, SGB_TILE_K, true>;
using TileB = RawTile<SGB_TYPE, SGB_LAYOUT_B, SGB_TILE_N, SGB_TILE_K, true>;

struct TensorMath {
    static constexpr int TYPE = SGB_TYPE, SLICES = SGB_TILE_K / 16;
    struct Fragment {
        uint32_t a[DOWN * 4], b[ACROSS * 2];
    };
    Chains chains = {};
    RowReader<TileA> a;
    ColumnReader<TileB> b;

    SGB_METHOD TensorMath(uint32_t a_tile, uint32_t b_tile) : a(a_tile), b(b_tile) {}

    template <int>
    SGB_METHOD void read(Fragment &fragment, uint32_t stage, int slice) const {
        a.read(fragment.a, stage, slice);
        b.read(fragment.b, stage, slice);
    }

    template <int FORMAT>
    SGB_METHOD void multiply(const Fragment &fragment) {
        multiply_step<FORMAT>(chains, fragment.a, fragment.b);
    }

    template <class Start>
    SGB_METHOD void resume(Start start) {
#pragma unroll
        for (int i = 0; i < DOWN * ACROSS * 4; i++)
            chains[i / 4 / ACROSS][i / 4 % ACROSS][i % 4] =
                start(warp_row() + i / 4 / ACROSS * 16 + i / 2 % 2 * 8 + (int)lane_index() / 4,
                      warp_column() + i / 4 % ACROSS * 8 + (int)lane_index() % 4 * 2 + i % 2);
    }

    SGB_METHOD void store(const Destination &tile) const {
        store_chains(chains, WarpPiece{piece_start()}, tile);
    }
};

template <class Args>
SGB_INLINE void run_mma_tile(const Args &args) {
    run_tile<TensorMath, AsyncLoader<TileA, THREADS>, AsyncLoader<TileB, THREADS>>(args);
}
