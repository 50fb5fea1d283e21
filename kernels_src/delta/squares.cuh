// Squares of 64 x 64, and what a warpgroup does with them, on wgmma or on mma.
//
// In shared memory a square has 16-bit elements, in swizzled rows or as it was saved. In registers a warp has
// 16 of its rows, and a lane has the columns 8j + 2 (lane % 4) and the next, of the rows lane / 4 and 8
// further.
#pragma once

#include "arch/barriers.cuh"
#include "arch/mma.cuh"
#include "delta/formulas.h"
#if SGB_ON_WGMMA
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"
#endif

constexpr int FORMAT = SGB_FORMAT, SQUARE = 2 * SGB_SQUARE, FACTOR_BYTES = sizeof(SgbFactors);

using Sums = float[32];     // elements 2m and 2m + 1 are pair m
using Pairs = uint32_t[16]; // the same, rounded, as the left operand of a product

SGB_INLINE int member() {
    return (int)(threadIdx.x % 128);
}
SGB_INLINE int row_of(int pair) {
    return member() / 32 * 16 + member() % 32 / 4 + pair % 2 * 8;
}
SGB_INLINE int column_of(int pair) {
    return pair / 2 * 8 + member() % 4 * 2;
}
SGB_INLINE uint32_t place(int row, int column) {
    return swizzled<128>(row, 2 * column);
}

// In the workspace a square is 8 x 8 matrices, row by row, so that a warp writes whole lines from its
// registers.
SGB_INLINE constexpr int saved_place(int row, int column) {
    return (row / 8 * 8 + column / 8) * 128 + row % 8 * 16 + column % 8 * 2;
}

// The address of a copy of such a square. A plain address is that of swizzled rows.
struct Saved {
    uint32_t start;
};

// Of the element that is so many sixteens down and across from (row, column), which has no bit in common with
// that.
SGB_INLINE uint32_t address_in(uint32_t square, int row, int column, int down, int across) {
    return square + (place(row, column) ^ across * 32) + down * 16 * 128;
}
SGB_INLINE uint32_t address_in(Saved square, int row, int column, int down, int across) {
    return square.start + saved_place(row, column) + saved_place(16 * down, 16 * across);
}

struct Two {
    float low, high;
};

SGB_INLINE Two widened(uint32_t pair) {
    const Packed<FORMAT, 2> packed = {{{pair}}};
    return {packed[0], packed[1]};
}

SGB_INLINE uint32_t rounded(float low, float high) {
    return round_pair<FORMAT>(low, high);
}

// A vector's elements for the columns of a pair.
SGB_INLINE Two across(const float *vector, int pair) {
    const auto two = *reinterpret_cast<const Vector<float, 2> *>(vector + column_of(pair));
    return {two.at[0], two.at[1]};
}

template <class Body>
SGB_INLINE void for_each_pair(Body body) {
#pragma unroll
    for (int m = 0; m < 16; m++)
        body(m);
}

SGB_INLINE void round_all(Pairs &pairs, const Sums &sums) {
    for_each_pair([&](int m) { pairs[m] = rounded(sums[2 * m], sums[2 * m + 1]); });
}

SGB_INLINE void round_results(Pairs &pairs, const Sums &sums, float scale) {
    for_each_pair([&](int m) {
        pairs[m] = rounded(sgb_scaled_result(sums[2 * m], scale), sgb_scaled_result(sums[2 * m + 1], scale));
    });
}

SGB_INLINE void scale_all(Sums &sums, float factor) {
#pragma unroll
    for (float &each : sums)
        each *= factor;
}

SGB_INLINE void scale_columns(Sums &sums, const float *factors) {
    for_each_pair(
        [&](int m) { sums[2 * m] *= across(factors, m).low, sums[2 * m + 1] *= across(factors, m).high; });
}

SGB_INLINE void scale_columns(Pairs &to, const Pairs &from, const float *factors) {
    for_each_pair([&](int m) {
        const Two x = widened(from[m]), by = across(factors, m);
        to[m] = rounded(x.low * by.low, x.high * by.high);
    });
}

// ---- Between shared memory and registers

enum Turn { AS_IT_LIES, FLIPPED };

template <bool PLAIN>
struct Lying {
    static constexpr bool K_MAJOR = PLAIN;
};

// The row that this lane names, of the four 8 x 8 matrices in a warp's 16 columns from 16 step on.
template <Turn TURN, class Square>
SGB_INLINE uint32_t named_row(Square square, int step) {
    const int top = member() / 32 * 16 + (int)odd_eight(), left = (int)upper_eight(), row = member() % 8;
    return TURN == FLIPPED ? address_in(square, left + row, top, step, 0)
                           : address_in(square, top + row, left, 0, step);
}

template <Turn TURN, class Square>
SGB_INLINE void read(Pairs &pairs, Square square) {
#pragma unroll
    for (int step = 0; step < 4; step++)
        read_matrices<Lying<TURN == AS_IT_LIES>, 4>(pairs + 4 * step, named_row<TURN>(square, step));
}

template <Turn TURN>
SGB_INLINE void write(uint32_t square, const Pairs &pairs) {
#pragma unroll
    for (int step = 0; step < 4; step++)
        write_matrices<TURN == FLIPPED>(named_row<TURN>(square, step), pairs + 4 * step);
}

// ---- Products. On wgmma they only start, and their operands must stay as they are until they have ended.

#if SGB_ON_WGMMA
// Of the terms from 16 step on.
template <Turn TURN>
SGB_INLINE uint64_t descriptor(uint32_t square, int step) {
    return moved_descriptor(matrix_descriptor<128>(square, SQUARE), step * (TURN == FLIPPED ? 32 : 16 * 128));
}
template <Turn TURN>
SGB_INLINE uint64_t descriptor(Saved square, int step) {
    constexpr int DOWN = saved_place(8, 0), ACROSS = saved_place(0, 8),
                  TERMS = TURN == FLIPPED ? ACROSS : DOWN;
    return moved_descriptor(tiled_descriptor(square.start, TERMS, DOWN + ACROSS - TERMS), 2 * step * TERMS);
}
#endif

// sums (+)= a b, where b is the square or its transpose.
template <Turn TURN, class Square>
SGB_INLINE void multiply(Sums &sums, const Pairs &a, Square square, bool keep) {
#if SGB_ON_WGMMA
#pragma unroll
    for (int step = 0; step < 4; step++)
        wgmma_from_registers<FORMAT, TURN == FLIPPED ? SGB_K_MAJOR : SGB_MN_MAJOR>(
            sums, a + 4 * step, descriptor<TURN>(square, step), keep || step);
#else
    const int row = member() % 8, terms = (int)odd_eight(), columns = (int)upper_eight();
#pragma unroll
    for (float &each : sums)
        each = keep ? each : 0.0F;
    Pairs rest;
    for_each_pair([&](int m) { rest[m] = a[m]; });
    // If it were unrolled, the assembler would load so far ahead that the widest state spilled.
    constexpr int UNROLLED = SGB_ATOMS > 2 ? 1 : 4;
#pragma unroll UNROLLED
    for (int step = 0; step < 4; step++) {
#pragma unroll
        for (int part = 0; part < 4; part++) {
            uint32_t b[4];
            read_matrices<Lying<TURN == FLIPPED>, 4>(
                b, TURN == FLIPPED ? address_in(square, columns + row, terms, part, step)
                                   : address_in(square, terms + row, columns, step, part));
            mma_16x8x16<FORMAT>(sums + 8 * part, rest, b);
            mma_16x8x16<FORMAT>(sums + 8 * part + 4, rest, b + 2);
        }
        for_each_pair([&](int m) { rest[m] = rest[sgb_min(m + 4, 15)]; });
    }
#endif
}

// Keeps the compiler from moving work on these registers past this point.
template <class... Registers>
SGB_INLINE void hold([[maybe_unused]] Registers &...registers) {
#if SGB_ON_WGMMA
    (settle(registers), ...);
#endif
}

// Runs `body`, which multiplies with these registers, as one group of products.
template <class Body, class... Registers>
SGB_INLINE void start(Body body, Registers &...registers) {
    hold(registers...);
#if SGB_ON_WGMMA
    begin_wgmma();
    body();
    commit_wgmma();
#else
    body();
#endif
}

template <Turn TURN, class Square>
SGB_INLINE void start(Sums &sums, Pairs &a, Square square, bool keep) {
    start([&] { multiply<TURN>(sums, a, square, keep); }, sums, a);
}

// Waits for all but the last PENDING groups, whose registers these are not.
template <int PENDING = 0, class... Registers>
SGB_INLINE void finish(Registers &...registers) {
#if SGB_ON_WGMMA
    await_wgmma<PENDING>();
#endif
    hold(registers...);
}

// Between cp.async and wgmma, or between a thread's use of a stage and TMA's.
SGB_INLINE void fence_for_async() {
#if SGB_ON_WGMMA
    fence_for_tma();
#endif
}

// ---- Global memory. A warpgroup's thread always moves the same 16 bytes of every 16th row.

// Starts to copy COUNT squares of a chunk's rows, from column `first` on. Those from `width` on are zeros.
// `any_row` is an address with room for a row, and is not read.
template <int COUNT>
SGB_INLINE void fetch(uint32_t squares, const SgbChunkRows &rows, int first, int width, uint64_t any_row) {
    const int top = member() / 8, left = member() % 8 * 8;
    const auto copy = [&](int n, uint64_t row, bool exists) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int column = first + left + SGB_SIDE * i;
            copy_chunk_or_zeros(squares + i * SQUARE + place(top, left) + n * 16 * 128,
                                row + (column < width ? 2 * column : 0), exists && column < width);
        }
    };
    if (rows.first == 0 && rows.end == SGB_SIDE) {
#pragma unroll
        for (int n = 0; n < 4; n++)
            copy(n, rows.base + (top + 16 * n) * rows.pitch, true);
        return;
    }
#pragma unroll 1
    for (int n = 0; n < 4; n++) {
        const uint64_t row = sgb_chunk_row(&rows, top + 16 * n);
        copy(n, row ? row : any_row, row != 0);
    }
}

// The reverse, for one square and the call's own rows.
SGB_INLINE void deliver(uint32_t square, const SgbChunkRows &rows, int first, int width) {
    const int top = member() / 8, left = member() % 8 * 8;
#pragma unroll
    for (int n = 0; n < 4; n++)
        if (const int row = top + 16 * n; row >= rows.first && row < rows.end && first + left < width)
            global_at<Chunk>(rows.base + row * rows.pitch + 2 * (first + left)) =
                shared_at<Chunk>(square + place(top, left) + n * 16 * 128);
}

SGB_INLINE void save(uint64_t to, const Pairs &pairs) {
    to += saved_place(row_of(0), column_of(0));
    for_each_pair([&](int m) { global_at<uint32_t>(to + saved_place(m % 2 * 8, m / 2 * 8)) = pairs[m]; });
}

// Starts to copy from the workspace. With wgmma one thread calls it, once `full` expects the bytes. Otherwise
// a warpgroup does.
template <int BYTES>
SGB_INLINE void fetch_saved(uint32_t to, uint64_t from, [[maybe_unused]] Barrier full) {
#if SGB_ON_WGMMA
    load_bytes(to, from, BYTES, full);
#else
#pragma unroll
    for (int byte = 0; byte < BYTES; byte += 16 * 128)
        copy_async_if(16 * member() < BYTES, to + 16 * member() + byte, from + 16 * member() + byte);
#endif
}

// ---- A head's state. A square of it has a slice's values as its rows, and an atom's keys as its columns.

template <class Body>
SGB_INLINE void for_each_stored_pair(const SgbDeltaArgs &args, uint64_t state, int slice, int atom,
                                     Body body) {
    for_each_pair([&](int m) {
        const int value = slice * SGB_SIDE + row_of(m), key = atom * SGB_SIDE + column_of(m);
        if (value < args.value_dim && key < args.key_dim)
            body(m, global_at<Vector<float, 2>>(state + 4 * (value * args.key_dim + key)));
    });
}

SGB_INLINE void load_state(Sums &sums, const SgbDeltaArgs &args, uint64_t state, int slice, int atom) {
    for_each_stored_pair(args, state, slice, atom, [&](int m, Vector<float, 2> two) {
        sums[2 * m] = two.at[0], sums[2 * m + 1] = two.at[1];
    });
}

// Where this thread's pairs 4 step to 4 step + 3 of the rounded state lie.
SGB_INLINE uint64_t rounded_at(const SgbDeltaArgs &args, uint64_t state, int slice, int atom, int step) {
    return state + args.layout.rounded + (slice * sgb_atoms_in(args.key_dim) + atom) * SQUARE +
           (128 * step + member()) * 16;
}

SGB_INLINE void store_state(const Sums &sums, const SgbDeltaArgs &args, uint64_t state, int slice, int atom) {
    Pairs pairs;
    round_all(pairs, sums);
    for_each_stored_pair(args, state, slice, atom, [&](int m, Vector<float, 2> &two) {
        two = {sums[2 * m], sums[2 * m + 1]};
    });
#pragma unroll
    for (int step = 0; step < 4; step++)
        if (slice < args.slices && atom * SGB_SIDE < args.key_dim)
            global_at<Chunk>(rounded_at(args, state, slice, atom, step)) = {
                pairs[4 * step], pairs[4 * step + 1], pairs[4 * step + 2], pairs[4 * step + 3]};
}
