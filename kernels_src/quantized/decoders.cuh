// Decoders turn a warp's codes in shared memory into its tensor-core operands. A lane has terms
// 2 (lane % 4) + {0, 1, 8, 9} of each step of 16, in column lane / 4 of each of ACROSS fragments.
//
// fetch() reads a Raw of STEPS steps, from a term of a stage on. decode() then gives each step's two
// registers for every fragment, and is called in ascending order.
#pragma once

#include "dense/warp_tile.cuh"
#include "quantized/code_loaders.cuh"
#include "quantized/weights.cuh"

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

template <class Tile, int STEPS>
struct Decoder<SGB_CODE_E2M1, Tile, STEPS, true> {
    using Shape = typename Tile::Shape;
    static constexpr int GROUP = SGB_TILE_K / Tile::PER_ROW, AT_ONCE = sgb_min(STEPS, 2);
    struct Raw {
        Vector<uint32_t, 2 * AT_ONCE> words[ACROSS][STEPS / AT_ONCE];
        float scales[ACROSS];
    };
    Magnitudes tables[ACROSS];
    uint32_t start, scales, own_bytes;

    SGB_METHOD Decoder(uint32_t tile, const SgbCodes &, int64_t)
        : start(pinned(tile + Shape::at(lane_column(), 0))), scales(pinned(tile + 4 * lane_column())),
          own_bytes(Magnitudes::own_bytes()) {}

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
    SGB_METHOD void decode(uint32_t *to, const Raw &raw, int term, int step) {
#pragma unroll
        for (int j = 0; j < ACROSS; j++) {
            if (term % GROUP == 0 && step == 0)
                tables[j].template rescale<FORMAT>(raw.scales[j]);
            tables[j].decode(to[2 * j], to[2 * j + 1], raw.words[j][step / AT_ONCE].at + step % AT_ONCE * 2,
                             own_bytes);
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
