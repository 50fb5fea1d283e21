// How the SGB_WARPS_M x SGB_WARPS_N warps of an mma.sync kernel share its tile: evenly, each with
// DOWN x ACROSS fragments of 16 rows and 8 columns.
#pragma once

#include "arch/mma.cuh"
#include "dense/pipeline.cuh"

constexpr int THREADS = SGB_WARPS_M * SGB_WARPS_N * 32;
constexpr int WARP_ROWS = SGB_TILE_M / SGB_WARPS_M, WARP_COLUMNS = SGB_TILE_N / SGB_WARPS_N;
constexpr int DOWN = WARP_ROWS / 16, ACROSS = WARP_COLUMNS / 8;
using Chains = float[DOWN][ACROSS][4];
using WarpPiece = Piece<16, power_of_two_in(WARP_COLUMNS, 64)>;

SGB_INLINE int warp_row() {
    return (int)(thread_index() / 32 / SGB_WARPS_N) * WARP_ROWS;
}
SGB_INLINE int warp_column() {
    return (int)(thread_index() / 32 % SGB_WARPS_N) * WARP_COLUMNS;
}

template <class Tile>
struct RowReader : Reader<Tile, WARP_ROWS> {
    SGB_METHOD explicit RowReader(uint32_t tile)
        : Reader<Tile, WARP_ROWS>(tile, warp_row() + odd_eight(), upper_eight()) {}
};

template <class Tile>
struct ColumnReader : Reader<Tile, WARP_COLUMNS> {
    SGB_METHOD explicit ColumnReader(uint32_t tile)
        : Reader<Tile, WARP_COLUMNS>(tile, warp_column() + (ACROSS > 1 ? upper_eight() : 0), odd_eight()) {}
};

// Advances every chain by 16 terms.
template <int FORMAT>
SGB_INLINE void multiply_step(Chains &chains, const uint32_t *a, const uint32_t *b) {
#pragma unroll
    for (int j = 0; j < ACROSS; j++)
#pragma unroll
        for (int step = 0; step < DOWN; step++) {
            const int i = j % 2 ? DOWN - 1 - step : step; // back and forth reuses one operand
            mma_16x8x16<FORMAT>(chains[i][j], a + 4 * i, b + 2 * j);
        }
}

// Of the calling warp. The pieces reuse the stages.
SGB_INLINE uint32_t piece_start() {
    static_assert(THREADS / 32 * WarpPiece::BYTES <= SGB_SHARED_BYTES);
    return shared_start() + thread_index() / 32 * WarpPiece::BYTES;
}

template <class Part>
SGB_INLINE void store_chains(const Chains &chains, const Part &piece, const Destination &tile) {
    store_pieces<DOWN, WARP_COLUMNS / Part::COLUMNS, 16>(
        piece, tile.moved(warp_row(), warp_column()), [&](int down, int across) {
#pragma unroll
            for (int j = 0; j < Part::COLUMNS / 8; j++)
                piece.put_fragment(8 * j, chains[down][across * Part::COLUMNS / 8 + j]);
        });
}
