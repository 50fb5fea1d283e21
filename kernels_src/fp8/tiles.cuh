// What the two GEMM kernels share: finding a block's tiles of SGB_TILE_M x SGB_TILE_N, and storing their
// results.
#pragma once

#include "arch/mma.cuh"
#include "fp8/totals.cuh"
#include "grouped/bands.cuh"

struct Tile {
    int row, end; // of the rows that it stores
    int top; // of those that it loads. TMA is slow to fill in past an edge, so the last tiles start early.
    int matrix, column; // in the matrix
    int first;          // the matrix's first column among the results
    int steps;          // 0 for rows after the last group, whose matrix is -1
};

struct Schedule {
    const SgbFp8GemmArgs &args;
    Bands<SGB_TILE_M> bands;

    SGB_METHOD bool find(uint32_t unit, Tile &tile) {
        const int across = ceil_div(args.layer.n, SGB_TILE_N);
        if (!bands.reach(unit, args.groups, args.a.rows, across * args.parts, 0))
            return false;
        const Place place = bands.place(unit, 0);
        const int part = place.column / across;
        const bool left_over = args.groups.offsets && bands.group == args.groups.count;
        tile = {place.row,
                bands.end,
                sgb_between(args.a.rows - SGB_TILE_M, 0, place.row),
                left_over ? -1 : bands.group * args.parts + part,
                (place.column - part * across) * SGB_TILE_N,
                part * args.layer.n,
                left_over ? 0 : args.layer.blocks};
        return true;
    }
};

// A warp's 16 rows and COLUMNS columns, which go out through its buffer of SGB_FP8_BUFFER_BYTES.
template <int COLUMNS>
struct Epilogue {
    using Totals = float[COLUMNS / 2];
    const SgbFp8GemmArgs &args;
    const Tile &tile;
    int row, column;
    uint32_t buffer;

    SGB_METHOD bool has(int down, int across) const {
        return row + down >= tile.row && row + down < tile.end && column + across < args.layer.n;
    }

    SGB_METHOD uint64_t address(int down, int across) const {
        return sgb_address(&args.out, 0, row + down, (int64_t)tile.first + column + across);
    }

    template <int FORMAT>
    SGB_METHOD void store_eights(const Totals &totals) const {
        const int lane = (int)lane_index();
#pragma unroll
        for (int first = 0; first < COLUMNS; first += 64) {
            __syncwarp();
#pragma unroll
            for (int j = 0; j < 64; j += 16) {
                uint32_t pairs[4];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    pairs[i] = round_pair<FORMAT>(totals[(first + j) / 2 + 2 * i],
                                                  totals[(first + j) / 2 + 2 * i + 1]);
                write_matrices<false>(buffer + swizzled<128>(lane % 16, 2 * j + lane / 16 * 16), pairs);
            }
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int down = 4 * i + lane / 8, across = first + lane % 8 * 8;
                const Chunk results = shared_at<Chunk>(buffer + swizzled<128>(down, lane % 8 * 16));
                if (has(down, across))
                    global_at<Chunk>(address(down, across)) = results;
            }
        }
    }

    SGB_METHOD void store_singly(const Totals &totals) const {
        const int lane = (int)lane_index();
#pragma unroll
        for (int first = 0; first < COLUMNS; first += 32) {
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 8; i++)
                shared_at<Vector<float, 2>>(
                    buffer + swizzled<128>(lane / 4 + i % 2 * 8, i / 2 * 32 + lane % 4 * 8)) = {
                    {totals[first / 2 + 2 * i], totals[first / 2 + 2 * i + 1]}};
            __syncwarp();
#pragma unroll 1
            for (int down = 0; down < 16; down++)
                if (has(down, first + lane))
                    sgb_store(args.out.type, address(down, first + lane),
                              shared_at<float>(buffer + swizzled<128>(down, 4 * lane)));
        }
    }

    SGB_METHOD void store(Totals &totals) const {
        if (has_columns(args.layer) && tile.matrix >= 0) {
            Columns<COLUMNS> columns;
#pragma unroll
            for (int i = 0; i < columns.COUNT; i++)
                columns.fetch(i, args.layer, tile.matrix, column + 32 * i + (int)lane_index());
            columns.finish(totals);
        } else {
#pragma unroll
            for (float &total : totals)
                total += 0.0F;
        }
        if (args.by_eights)
            with_format<SGB_TYPE_16>(args.out.type, [&](auto format) { store_eights<format.value>(totals); });
        else
            store_singly(totals);
    }
};
