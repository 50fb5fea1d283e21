// Tensor cores count the bits that two rows share. A sum of signs also needs each row's own count:
// it is k - 2 (popc(x) + popc(w)) + 4 popc(x and w).
#pragma once

#include "arch/ptx.cuh"
#include "binary/args.h"

// Counts set bits. Carry-save adders leave one slow population count for every four words.
struct Popcount {
    uint32_t ones = 0, twos = 0, fours = 0;

    // Adds a and b to `sum`, bit by bit, and gives the carries.
    SGB_INLINE uint32_t carry(uint32_t &sum, uint32_t a, uint32_t b) {
        const uint32_t carries = (sum & a) | (sum & b) | (a & b);
        sum ^= a ^ b;
        return carries;
    }

    SGB_METHOD void add(const Chunk &words) {
        const uint32_t first = carry(ones, words.at[0], words.at[1]),
                       second = carry(ones, words.at[2], words.at[3]);
        fours += __popc(carry(twos, first, second));
    }

    SGB_METHOD uint32_t total() const { return 4 * fours + 2 * __popc(twos) + __popc(ones); }
};

// What one row of A or of B gives to its results. Sums wrap round, and end within an int32.
struct alignas(8) Line {
    uint32_t offset;
    float scale;
};

// A tile's lines in shared memory: SGB_TILE_M rows, and then SGB_TILE_N columns.
struct Lines {
    static constexpr int COUNT = SGB_TILE_M + SGB_TILE_N, BYTES = COUNT * sizeof(Line);
    uint32_t start;
    const SgbBinaryForm &form;

    SGB_METHOD Line &operator[](int i) const { return shared_at<Line>(start + i * sizeof(Line)); }

    // Line i has `count` of its `bits` set, in the tile whose corner is at (row, column).
    SGB_METHOD void publish(int i, uint32_t count, uint32_t bits, const SgbEpilogueArgs &out, int64_t row,
                            int64_t column) const {
        const bool is_row = i < SGB_TILE_M;
        const int64_t index =
            is_row ? sgb_min(row + i, out.m - 1) : sgb_min(column + i - SGB_TILE_M, out.n - 1);
        (*this)[i] = {form.signs ? (is_row ? bits : 0) - 2 * count : 0,
                      sgb_optional_scale(is_row ? form.row_scales : form.column_scales, index)};
    }

    // Turns a lane's counts for fragments of 16 x 8, side by side from (row, column) of the tile, into what
    // the epilogue takes: scaled sums, or the bits of integers.
    template <int FRAGMENTS>
    SGB_METHOD void finish(float *to, const uint32_t *counts, int row, int column) const {
        const Line rows[2] = {(*this)[row + (int)lane_index() / 4], (*this)[row + (int)lane_index() / 4 + 8]};
        const uint32_t weight = form.signs ? 4 : 1;
#pragma unroll
        for (int j = 0; j < FRAGMENTS; j++) {
            const auto columns = shared_at<Vector<Line, 2>>(
                start + (SGB_TILE_M + column + 8 * j + lane_index() % 4 * 2) * sizeof(Line));
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const Line &down = rows[i / 2], &across = columns.at[i % 2];
                const uint32_t sum = weight * counts[4 * j + i] + down.offset + across.offset;
                to[4 * j + i] = form.integer ? sgb_from_bits(sum)
                                             : sgb_scaled_sum((int32_t)sum, down.scale, across.scale);
            }
        }
    }
};
