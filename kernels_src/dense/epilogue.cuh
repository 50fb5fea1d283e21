// The general epilogue: any output type, addend, scaling, stride and alignment.
//
// A warp puts its finished chains into shared memory one piece at a time, and one loop, the same
// for every piece, applies the contract's formula and stores whole rows. The same lane writes an
// element in every segment, which keeps the segments in order.
#pragma once

#include "arch/ptx.cuh"
#include "dense/args.h"

#ifndef SGB_CONTINUES
#define SGB_CONTINUES 0
#endif

// Where a chain starts under SGB_CONTINUES. Those outside the output are never stored.
SGB_INLINE float chain_start(const SgbGemmArgs &args, uint32_t matrix, int64_t row, int64_t column) {
    return row < args.epilogue.m && column < args.epilogue.n
               ? global_at<const float>(sgb_address(&args.start, matrix, row, 0) + 4 * column)
               : 0.0F;
}

// Where a warp's chains go. After the first segment, the output itself is the addend.
struct Destination {
    const SgbEpilogueArgs &args;
    uint32_t matrix;
    int64_t row, column;
    bool first_segment;

    SGB_METHOD SgbView addend() const { return first_segment ? args.c : args.out; }
    SGB_METHOD float beta() const { return first_segment ? args.beta : 1.0F; }
    SGB_METHOD Destination moved(int down, int across) const {
        return {args, matrix, row + down, column + across, first_segment};
    }
};

template <int TYPE>
SGB_INLINE void store_four(uint64_t address, const Four &values) {
    if constexpr (TYPE == SGB_TYPE_F32)
        global_at<Four>(address) = values;
    else
        global_at<Vector<uint32_t, 2>>(address) = {
            {round_pair<TYPE>(values.at[0], values.at[1]), round_pair<TYPE>(values.at[2], values.at[3])}};
}

// HEIGHT x WIDTH f32 chains in shared memory, owned by one warp.
template <int HEIGHT, int WIDTH>
struct Piece {
    static constexpr int ROWS = HEIGHT, COLUMNS = WIDTH, BYTES = ROWS * COLUMNS * 4;
    uint32_t start, lane = thread_index() % 32;

    template <class T = float>
    SGB_METHOD T &at(int row, int column) const {
        return shared_at<T>(start + swizzled<COLUMNS * 4>(row, column * 4));
    }

    // Takes the four accumulators that tensor cores give a lane for 16 rows and 8 columns.
    SGB_METHOD void put_fragment(int column, const float *chains) const {
        at<Vector<float, 2>>(lane / 4, column + lane % 4 * 2) = {{chains[0], chains[1]}};
        at<Vector<float, 2>>(lane / 4 + 8, column + lane % 4 * 2) = {{chains[2], chains[3]}};
    }

    SGB_METHOD void store(const Destination &to) const {
        const int rows = clamped(to.args.m - to.row, ROWS), columns = clamped(to.args.n - to.column, COLUMNS);
        if (to.args.by_fours && columns % 4 == 0)
            store_by_fours(to, rows, columns);
        else
            store_singly(to, rows, columns);
    }

  private:
    // Gives `totals` beta C for N columns of every STEP-th row from `from` on, up to `rows` further down.
    // All of the loads are issued before the first is used.
    template <int STEP, int N, int PASSES>
    SGB_INLINE void start_totals(Vector<float, N> (&totals)[PASSES], const Destination &to, uint64_t from,
                                 int rows) {
        const SgbView c = to.addend();
        if (c.type == SGB_TYPE_F32) {
#pragma unroll
            for (int i = 0; i < PASSES; i++, from += STEP * c.row)
                if (i * STEP < rows)
                    totals[i] = global_at<const Vector<float, N>>(from);
        } else {
            Vector<uint16_t, N> raw[PASSES] = {};
#pragma unroll
            for (int i = 0; i < PASSES; i++, from += STEP * c.row)
                if (i * STEP < rows)
                    raw[i] = global_at<const Vector<uint16_t, N>>(from);
#pragma unroll
            for (int i = 0; i < PASSES * N; i++)
                totals[i / N].at[i % N] = sgb_widen(c.type, raw[i / N].at[i % N]);
        }
#pragma unroll
        for (int i = 0; i < PASSES * N; i++)
            totals[i / N].at[i % N] *= to.beta();
    }

    // Finishes N columns of PASSES rows, STEP apart, as far as `rows` reaches.
    template <int STEP, int N, int PASSES>
    SGB_METHOD void store_rows(const Destination &to, int row, int column, int rows) const {
        const SgbView c = to.addend(), &out = to.args.out;
        Vector<float, N> totals[PASSES] = {};
        if (c.base)
            start_totals<STEP>(totals, to, sgb_address(&c, to.matrix, to.row + row, to.column + column),
                               rows - row);
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            const Vector<float, N> chains = at<Vector<float, N>>((row + i * STEP) & (ROWS - 1), column);
#pragma unroll
            for (int j = 0; j < N; j++)
                totals[i].at[j] = sgb_add_segment(to.args.alpha, chains.at[j], totals[i].at[j]);
        }
        uint64_t address = sgb_address(&out, to.matrix, to.row + row, to.column + column);
        with_type(out.type, [&](auto type) {
#pragma unroll
            for (int i = 0; i < PASSES; i++, address += STEP * out.row)
                if (i * STEP < rows - row) {
                    if constexpr (N == 4)
                        store_four<type.value>(address, totals[i]);
                    else
                        sgb_store(type.value, address, totals[i].at[0]);
                }
        });
    }

    SGB_METHOD void store_by_fours(const Destination &to, int rows, int columns) const {
        constexpr int LANES = COLUMNS / 4, STEP = 32 / LANES;
        const int column = (int)(lane % LANES * 4);
        store_rows<STEP, 4, ceil_div(ROWS, STEP)>(to, (int)(lane / LANES), column,
                                                  column < columns ? rows : 0);
    }

    SGB_METHOD void store_singly(const Destination &to, int rows, int columns) const {
        constexpr int LANES = sgb_min(COLUMNS, 32), STEP = 32 / LANES,
                      PASSES = sgb_min(ceil_div(ROWS, STEP), 4);
#pragma unroll 1
        for (int column = (int)(thread_index() % LANES); column < columns; column += LANES)
#pragma unroll 1
            for (int row = (int)(thread_index() % 32 / LANES); row < rows; row += PASSES * STEP)
                store_rows<STEP, 1, PASSES>(to, row, column, rows);
    }
};

// Stores a warp's DOWN x ACROSS pieces, which are ROW_STEP rows apart. `put(down, across)` fills the
// piece from registers; it is called with constants, so that the accumulators stay in registers.
template <int DOWN, int ACROSS, int ROW_STEP, class P, class Put>
SGB_INLINE void store_pieces(const P &piece, const Destination &to, Put put) {
#pragma unroll 1
    for (int current = 0; current < DOWN * ACROSS; current++) {
#pragma unroll
        for (int i = 0; i < DOWN * ACROSS; i++)
            if (i == current) {
                put(i / ACROSS, i % ACROSS);
                asm volatile("// piece %0" ::"r"(i) : "memory"); // keeps the branches from being merged
            }
        __syncwarp();
        piece.store(to.moved(current / ACROSS * ROW_STEP, current % ACROSS * P::COLUMNS));
        __syncwarp();
    }
}
