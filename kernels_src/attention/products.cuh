// The tiles of attention and the two GEMMs on them, on tensor cores or, with SGB_SCALAR, as chains of
// fmaf.
//
// A block keeps ROWS rows, 16 for each warp, and streams the other side past them SGB_STEP rows at a time.
// Rows are padded with zeros to SGB_HEAD_DIM. A lane's sums lie as mma.sync leaves them: at [j][i] is row
// lane / 4 + 8 (i / 2) and column 8j + 2 (lane % 4) + i % 2. A block owns SLICE columns of its outputs.
#pragma once

#include "arch/mma.cuh"
#include "common/functions.h"

constexpr int THREADS = SGB_WARPS * 32, ROWS = SGB_WARPS * 16, STEP = SGB_STEP,
              SLICE = sgb_min(SGB_HEAD_DIM, SGB_SLICE);
constexpr int SIZE = SGB_SCALAR ? 4 : 2, PITCH = SGB_HEAD_DIM * SIZE + 16;
constexpr int KEPT_BYTES = ROWS * PITCH, STREAMED_BYTES = STEP * PITCH;
using Scores = float[STEP / 8][4];
using Outputs = float[SLICE / 8][4];

SGB_INLINE int lane_row() {
    return (int)(threadIdx.x / 32 * 16 + lane_index() / 4);
}
SGB_INLINE int lane_column() {
    return (int)lane_index() % 4 * 2;
}
SGB_INLINE int slice_start() {
    return (int)blockIdx.z * SLICE;
}

// The warp's rows of a kept tile. With HELD they are read once, into registers.
template <bool HELD = false>
struct Kept {
    uint32_t tile, held[HELD ? SGB_HEAD_DIM / 4 : 1] = {};

    SGB_METHOD uint32_t address(int term) const {
        return tile + (threadIdx.x / 32 * 16 + lane_index() % 16) * PITCH + (upper_eight() + term) * SIZE;
    }

    // Once the tile has landed.
    SGB_METHOD void hold() {
#pragma unroll
        for (int term = 0; term < (HELD ? SGB_HEAD_DIM : 0); term += 16)
            read_matrices<Terms<true>, 4>(held + term / 4, address(term));
    }

    SGB_METHOD void read(uint32_t (&a)[4], int term) const {
        if constexpr (HELD) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                a[i] = held[term / 4 + i];
        } else {
            read_matrices<Terms<true>, 4>(a, address(term));
        }
    }
};

// The warp's kept rows times the streamed rows, along head_dim.
template <int FORMAT, bool HELD = false>
SGB_INLINE void multiply_rows(Scores &scores, const Kept<HELD> &kept, uint32_t streamed) {
#pragma unroll
    for (int i = 0; i < STEP / 2; i++)
        scores[i / 4][i % 4] = 0.0F;
    if constexpr (SGB_SCALAR) {
#pragma unroll 2
        for (int byte = 0; byte < SGB_HEAD_DIM * SIZE; byte += 16)
#pragma unroll
            for (int i = 0; i < STEP / 2; i++) {
                const Four a = shared_at<Four>(kept.tile + (lane_row() + i / 2 % 2 * 8) * PITCH + byte);
                const Four b = shared_at<Four>(streamed + (i / 4 * 8 + lane_column() + i % 2) * PITCH + byte);
#pragma unroll
                for (int term = 0; term < 4; term++)
                    scores[i / 4][i % 4] = fmaf(a.at[term], b.at[term], scores[i / 4][i % 4]);
            }
    } else {
        streamed += (lane_index() % 8 + upper_eight()) * PITCH + odd_eight() * SIZE;
#pragma unroll
        for (int term = 0; term < SGB_HEAD_DIM; term += 16) {
            uint32_t a[4], b[4];
            kept.read(a, term);
#pragma unroll
            for (int j = 0; j < STEP / 8; j += 2) {
                read_matrices<Terms<true>, 4>(b, streamed + j * 8 * PITCH + term * SIZE);
                mma_16x8x16<FORMAT>(scores[j], a, b);
                mma_16x8x16<FORMAT>(scores[j + 1], a, b + 2);
            }
        }
    }
}

// Adds weights times the streamed rows to the chains, and the weights alone to `sums` if it is given.
// Tensor cores first round the weights. Bit 4j + i of `dropped` keeps weights[j][i] out of the chains.
template <int FORMAT>
SGB_INLINE void add_weighted(Outputs &chains, const Scores &weights, uint32_t streamed, float *sums = nullptr,
                             uint64_t dropped = 0) {
    streamed += slice_start() * SIZE;
    if constexpr (SGB_SCALAR) {
#pragma unroll
        for (int row = 0; row < STEP; row++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int i = 2 * half + row % 2;
                const float own = weights[row / 8][i];
                const float weight =
                    __shfl_sync(~0U, dropped >> (row / 8 * 4 + i) & 1 ? 0.0F : own, row % 8 / 2, 4);
#pragma unroll
                for (int j = 0; j < SLICE / 8; j++) {
                    const auto pair =
                        shared_at<Vector<float, 2>>(streamed + row * PITCH + (8 * j + lane_column()) * SIZE);
                    chains[j][2 * half] = fmaf(weight, pair.at[0], chains[j][2 * half]);
                    chains[j][2 * half + 1] = fmaf(weight, pair.at[1], chains[j][2 * half + 1]);
                }
                if (sums)
                    sums[2 * half] += __shfl_sync(~0U, own, row % 8 / 2, 4);
            }
    } else {
        streamed += lane_index() % 16 * PITCH + upper_eight() * SIZE;
#pragma unroll
        for (int row = 0; row < STEP; row += 16) {
            constexpr uint32_t ONES = FORMAT == SGB_TYPE_BF16 ? 0x3F803F80 : 0x3C003C00;
            uint32_t a[4], b[4] = {ONES, ONES};
#pragma unroll
            for (int i = 0; i < 4; i++)
                a[i] = round_pair<FORMAT>(weights[row / 8 + i / 2][i % 2 * 2],
                                          weights[row / 8 + i / 2][i % 2 * 2 + 1]);
            if (sums)
                mma_16x8x16<FORMAT>(sums, a, b);
            if (__builtin_expect(dropped != 0, 0)) {
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const uint32_t pair = (uint32_t)(dropped >> (row / 2 + 2 * i));
                    a[i] &= (pair & 1 ? 0 : 0xFFFFU) | (pair & 2 ? 0 : 0xFFFF0000U);
                }
            }
#pragma unroll
            for (int j = 0; j < SLICE / 8; j += 2) {
                read_matrices<Terms<false>, 4>(b, streamed + row * PITCH + 8 * j * SIZE);
                mma_16x8x16<FORMAT>(chains[j], a, b);
                mma_16x8x16<FORMAT>(chains[j + 1], a, b + 2);
            }
        }
    }
}

// Writes (total + 0) factor for one of a lane's two rows, which starts at `row` and has `width` elements.
SGB_INLINE void store_outputs(int type, uint64_t row, int width, const Outputs &totals, int half,
                              float factor) {
    const int first = slice_start() + lane_column();
    with_type(SGB_SCALAR || type != SGB_TYPE_F32 ? type : SGB_TYPE_F16, [&](auto format) {
        constexpr int STORED = format.value == SGB_TYPE_F32 ? 4 : 2;
#pragma unroll
        for (int j = 0; j < SLICE / 8; j++) {
            const float low = (totals[j][2 * half] + 0.0F) * factor,
                        high = (totals[j][2 * half + 1] + 0.0F) * factor;
            const uint64_t to = row + (first + 8 * j) * STORED;
            if (STORED == 2 && (row | 2 * width) % 4 == 0) {
                if (first + 8 * j < width)
                    global_at<uint32_t>(to) = round_pair<format.value>(low, high);
                continue;
            }
            if (first + 8 * j < width)
                sgb_store(format.value, to, low);
            if (first + 8 * j + 1 < width)
                sgb_store(format.value, to + STORED, high);
        }
    });
}
