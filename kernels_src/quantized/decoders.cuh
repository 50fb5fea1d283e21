// Decoders turn a warp's codes in shared memory into its tensor-core operands. A weight is its code times its
// scale in f32, rounded to FORMAT. A lane has terms 2 (lane % 4) + {0, 1, 8, 9} of each step of 16, in column
// lane / 4 of each of ACROSS fragments.
//
// fetch() reads a Raw of STEPS steps, from a term of a stage on. decode() then gives each step's two
// registers for every fragment, and is called in ascending order.
#pragma once

#include "dense/warp_tile.cuh"
#include "quantized/code_loaders.cuh"

// Byte i of the result is byte (selector >> 4i) % 8 of the pair, for selectors whose bits 4i + 3 are clear.
SGB_INLINE uint32_t permuted(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}

template <int FORMAT>
SGB_INLINE uint32_t scaled_e4m3_pair(uint16_t codes, float scale) {
    uint32_t halves;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
    constexpr float UNIT = 1.0F;
#else
    // A code's bits, placed as an f16's, give its value over 256. The NaN code carries into the exponent's
    // top bit.
    const uint32_t spread = permuted(codes, 0, 0x1404), sizes = spread >> 1 & 0x3F803F80;
    halves = (spread & 0x80008000) | sizes | ((sizes + 0x00800080) & 0x40004000);
    constexpr float UNIT = 256.0F;
#endif
    const Packed<SGB_TYPE_F16, 2> values{{{halves}}};
    return round_pair<FORMAT>(values[0] * UNIT * scale, values[1] * UNIT * scale);
}

SGB_INLINE int lane_column() {
    return warp_column() + (int)lane_index() / 4;
}
SGB_INLINE int lane_term() {
    return (int)lane_index() % 4 * 2;
}

// The scales of a lane's rows of K-major weights, from row `first` on.
SGB_INLINE void load_row_scales(float (&scales)[ACROSS], const SgbCodes &weights, int64_t first) {
#pragma unroll
    for (int j = 0; j < ACROSS; j++)
        scales[j] = sgb_scale_at(&weights, sgb_min(first + lane_column() + 8 * j, weights.rows - 1), 0);
}

template <int CODE, class Tile, int STEPS, bool K_MAJOR = Tile::Shape::K_MAJOR>
struct Decoder;

template <class Tile, int STEPS>
struct Decoder<SGB_CODE_E4M3, Tile, STEPS, true> {
    using Shape = typename Tile::Shape;
    using Raw = uint16_t[STEPS][ACROSS * 2];
    uint32_t start;
    float scales[ACROSS];

    SGB_METHOD Decoder(uint32_t tile, const SgbCodes &weights, int64_t first)
        : start(pinned(tile + Shape::at(lane_column(), lane_term()))) {
        load_row_scales(scales, weights, first);
    }

    SGB_METHOD void fetch(Raw &raw, uint32_t stage, int term) const {
#pragma unroll
        for (int step = 0; step < STEPS; step++)
#pragma unroll
            for (int i = 0; i < ACROSS * 2; i++)
                raw[step][i] =
                    shared_at<uint16_t>(start + stage + Shape::at(i / 2 * 8, term + 16 * step + i % 2 * 8));
    }

    template <int FORMAT>
    SGB_METHOD void decode(uint32_t *to, const Raw &raw, int, int step) const {
#pragma unroll
        for (int i = 0; i < ACROSS * 2; i++)
            to[i] = scaled_e4m3_pair<FORMAT>(raw[step][i], scales[i / 2]);
    }
};

// A group has only eight magnitudes. They are rounded once, and each code picks its two bytes from them.
template <class Tile, int STEPS>
struct Decoder<SGB_CODE_E2M1, Tile, STEPS, true> {
    using Shape = typename Tile::Shape;
    static constexpr int GROUP = SGB_TILE_K / Tile::PER_ROW, AT_ONCE = sgb_min(STEPS, 2);
    struct Raw {
        Vector<uint32_t, 2 * AT_ONCE> words[ACROSS][STEPS / AT_ONCE];
        float scales[ACROSS];
    };
    struct Table {
        uint32_t low[2], high[2];
    } tables[ACROSS];
    uint32_t start, scales, own_bytes;

    SGB_METHOD Decoder(uint32_t tile, const SgbCodes &, int64_t)
        : start(pinned(tile + Shape::at(lane_column(), 0))), scales(pinned(tile + 4 * lane_column())),
          own_bytes(pinned(0x40 + lane_index() % 4 * 0x11)) {}

    SGB_METHOD void fetch(Raw &raw, uint32_t stage, int term) const {
#pragma unroll
        for (int j = 0; j < ACROSS; j++) {
            if (term % GROUP == 0)
                raw.scales[j] = shared_at<float>(scales + stage + Tile::scale_at(8 * j, term / GROUP));
#pragma unroll
            for (int i = 0; i < STEPS / AT_ONCE; i++)
                raw.words[j][i] = shared_at<Vector<uint32_t, 2 * AT_ONCE>>(
                    start + stage + Shape::at(8 * j, term / 2 + 8 * AT_ONCE * i));
        }
    }

    template <int FORMAT>
    SGB_INLINE Table table_for(float scale) {
        Table table;
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            const auto weight = [&](uint32_t i) { return sgb_decode(SGB_CODE_E2M1, 4 * half + i) * scale; };
            const uint32_t first = round_pair<FORMAT>(weight(0), weight(1)),
                           second = round_pair<FORMAT>(weight(2), weight(3));
            table.low[half] = permuted(first, second, 0x6420);
            table.high[half] = permuted(first, second, 0x7531);
        }
        return table;
    }

    template <int FORMAT>
    SGB_METHOD void decode(uint32_t *to, const Raw &raw, int term, int step) {
#pragma unroll
        for (int j = 0; j < ACROSS; j++) {
            if (term % GROUP == 0 && step == 0)
                tables[j] = table_for<FORMAT>(raw.scales[j]);
            const Table &table = tables[j];
            const uint32_t *words = raw.words[j][step / AT_ONCE].at + step % AT_ONCE * 2;
            const uint32_t codes =
                permuted(words[0], words[1], own_bytes); // the lane's four, in the low half
            const uint32_t sizes = codes & 0x7777, signs = permuted(codes << 4, codes, 0x5140) & 0x80808080;
            const uint32_t low = permuted(table.low[0], table.low[1], sizes),
                           high = permuted(table.high[0], table.high[1], sizes) ^ signs;
            to[2 * j] = permuted(low, high, 0x5140);
            to[2 * j + 1] = permuted(low, high, 0x7362);
        }
    }
};

// Each bit flips the sign of the rounded scale.
template <class Tile, int STEPS>
struct Decoder<SGB_CODE_SIGN, Tile, STEPS, true> {
    using Shape = typename Tile::Shape;
    using Raw = uint32_t[ACROSS][ceil_div(STEPS, 2)];
    uint32_t start, shift;
    float scales[ACROSS];

    SGB_METHOD Decoder(uint32_t tile, const SgbCodes &weights, int64_t first)
        : start(pinned(tile + Shape::at(lane_column(), 0))), shift(pinned(lane_term())) {
        load_row_scales(scales, weights, first);
    }

    SGB_METHOD void fetch(Raw &raw, uint32_t stage, int term) const {
#pragma unroll
        for (int j = 0; j < ACROSS; j++)
#pragma unroll
            for (int i = 0; i < ceil_div(STEPS, 2); i++)
                raw[j][i] = shared_at<uint32_t>(start + stage + Shape::at(8 * j, term / 32 * 4 + 4 * i));
    }

    template <int FORMAT>
    SGB_METHOD void decode(uint32_t *to, const Raw &raw, int term, int step) const {
#pragma unroll
        for (int i = 0; i < ACROSS * 2; i++) {
            const uint32_t word = raw[i / 2][step / 2] << shift, byte = 3 - (term / 8 + 2 * step + i % 2) % 4;
            to[i] = round_pair<FORMAT>(scales[i / 2], scales[i / 2]) ^
                    (permuted(word, word << 1, 0x4000 + byte * 0x1010) & 0x80008000);
        }
    }
};

// For dX, where each term is a row of the weights with a scale of its own.
template <int CODE, class Tile, int STEPS>
struct Decoder<CODE, Tile, STEPS, false> {
    using Raw = float[STEPS][ACROSS * 4];
    uint32_t tile;

    SGB_METHOD Decoder(uint32_t start, const SgbCodes &, int64_t) : tile(start) {}

    SGB_METHOD void fetch(Raw &raw, uint32_t stage, int term) const {
        const int first_column = (int)(threadIdx.x / 32 % SGB_WARPS_N * WARP_COLUMNS + lane_index() / 4);
#pragma unroll
        for (int step = 0; step < STEPS; step++)
#pragma unroll
            for (int i = 0; i < ACROSS * 4; i++) {
                const int column = first_column + i / 4 * 8,
                          row = term + 16 * step + i / 2 % 2 * 8 + i % 2 + lane_term();
                const unsigned char byte = shared_at<unsigned char>(
                    tile + stage + Tile::Shape::at((int)sgb_code_byte(CODE, column), row));
                raw[step][i] = sgb_decode(CODE, sgb_code_of(CODE, byte, column % (8 / CODE))) *
                               shared_at<float>(tile + stage + Tile::scale_at(row, 0));
            }
    }

    template <int FORMAT>
    SGB_METHOD void decode(uint32_t *to, const Raw &raw, int, int step) const {
#pragma unroll
        for (int i = 0; i < ACROSS * 2; i++)
            to[i] = round_pair<FORMAT>(raw[step][2 * i], raw[step][2 * i + 1]);
    }
};

// Stands in for a RowReader where the activations are E4M3, which widens exactly to bf16.
template <class Shape>
struct E4m3RowReader {
    uint32_t start;

    SGB_METHOD explicit E4m3RowReader(uint32_t tile)
        : start(pinned(tile + Shape::at(warp_row() + (int)lane_index() / 4, lane_term()))) {}

    SGB_METHOD void read(uint32_t *to, uint32_t stage, int step) const {
#pragma unroll
        for (int i = 0; i < DOWN * 4; i++)
            to[i] = scaled_e4m3_pair<SGB_TYPE_BF16>(
                shared_at<uint16_t>(start + stage +
                                    Shape::at(i / 4 * 16 + i % 2 * 8, 16 * step + i / 2 % 2 * 8)),
                1.0F);
    }
};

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
    static_assert(THREADS >= SGB_TILE_N);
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
