// Loaders, as in loaders.cuh, of operands whose elements are codes of a few bits, and of their scales.
#pragma once

#include "common/runs.cuh"
#include "dense/loaders.cuh"
#include "quantized/codes.h"

// Codes as they lie in global memory, counted in bytes. The padding spreads eight rows over all banks.
template <int CODE, int LAYOUT, int SPAN, int TERMS>
struct ByteTile {
    static constexpr bool K_MAJOR = LAYOUT == SGB_K_MAJOR;
    static constexpr int SIZE = 1, EXTENT = K_MAJOR ? SPAN : SPAN * CODE / 8,
                         TILE_K = K_MAJOR ? TERMS * CODE / 8 : TERMS;
    static constexpr int PITCH = (K_MAJOR ? TILE_K : EXTENT) + 16;
    static constexpr int BYTES = ceil_div((K_MAJOR ? EXTENT : TILE_K) * PITCH, 128) * 128;

    SGB_INLINE constexpr uint32_t at(int index, int term) {
        return K_MAJOR ? index * PITCH + term : term * PITCH + index;
    }
};

// Fills a Shape, whose own elements are wider than the codes. Bits past the reduction's end become zeros.
template <int CODE, class Shape, int THREADS>
struct CodeLoader : AsyncLoader<Shape, THREADS> {
    using Base = AsyncLoader<Shape, THREADS>;
    using Path = typename Base::Path;
    static constexpr int PER_ELEMENT = 8 * Shape::SIZE / CODE;

    SGB_METHOD CodeLoader(uint32_t tile, const SgbOperandArgs &args, uint32_t batch, int64_t first,
                          int64_t size, int64_t term)
        : Base(tile, args, batch, Shape::K_MAJOR ? first : first / PER_ELEMENT,
               Shape::K_MAJOR ? size : sgb_code_bytes(CODE, size),
               Shape::K_MAJOR ? term / PER_ELEMENT : term) {}

    SGB_METHOD void copy_if_ragged(uint32_t stage, int valid_k, int) {
        Path &walk = this->walk;
        if (walk.whole() && valid_k == SGB_TILE_K)
            return;
        walk.for_each_ragged(valid_k, [&](int i, int present) {
            const int bits = Shape::K_MAJOR
                                 ? (valid_k - (Path::term() + Path::term_step(i)) * PER_ELEMENT) * CODE
                                 : 8 * present;
#pragma unroll 1
            for (int byte = 0; byte < 16; byte += 4)
                copy_word(this->target(stage, i) + byte, walk.address(i) + byte, bits - 8 * byte);
        });
    }

  private:
    SGB_METHOD void copy_word(uint32_t to, uint64_t from, int bits) const {
        if (bits >= 32 && this->walk.operand.alignment >= 4)
            copy_async_padded<4>(to, from, 4);
        else if (CODE == SGB_CODE_SIGN)
            shared_at<uint32_t>(to) = bits > 0 ? global_at<const uint32_t>(from) & ~(~0U >> bits) : 0;
        else
            shared_at<uint32_t>(to) = load_bytes<uint32_t>(from, bits / 8);
    }
};

// The scales that change along the reduction, which follow a Shape's codes in a stage. K-major weights have
// one for every GROUP terms of each row. Others have one for every term, in a tile that lies within one
// group.
template <class Codes, int GROUP>
struct ScaledTile {
    using Shape = Codes;
    static constexpr int ROWS = Shape::K_MAJOR ? Shape::EXTENT : Shape::TILE_K;
    static constexpr int PER_ROW = !Shape::K_MAJOR ? 1 : GROUP ? SGB_TILE_K / sgb_max(GROUP, 1) : 0;
    static constexpr int BYTES = Shape::BYTES + ceil_div(ROWS * PER_ROW, 32) * 128;

    SGB_INLINE constexpr uint32_t scale_at(int row, int group) {
        return Shape::BYTES + 4 * (group * ROWS + row);
    }
};

// Copies the scales of one stage after another. Those past the end are 0.
template <int CODE, class Tile, int THREADS>
struct ScaleLoader {
    static constexpr bool K_MAJOR = Tile::Shape::K_MAJOR;
    static constexpr int LANES = sgb_max(Tile::PER_ROW, 1), STEP = THREADS / LANES,
                         GROUP = SGB_TILE_K / LANES;
    const SgbCodes &weights;
    uint64_t from;
    uint32_t to;

    SGB_INLINE int first_row() { return (int)threadIdx.x % THREADS / LANES; }
    SGB_INLINE int group() { return (int)threadIdx.x % LANES; }

    SGB_METHOD ScaleLoader(uint32_t tile, const SgbCodes &matrix, int64_t first)
        : weights(matrix), from(K_MAJOR ? sgb_scale_address(&matrix, first + first_row(), group() * GROUP)
                                        : sgb_scale_address(&matrix, first_row(), first)),
          to(tile + Tile::scale_at(first_row(), group())) {}

    // For a tile of `extent` columns of the output and `terms` terms.
    SGB_METHOD void copy(uint32_t stage, int extent, int terms) {
#pragma unroll
        for (int down = 0; down < (Tile::PER_ROW ? Tile::ROWS : 0); down += STEP) {
            const int row = first_row() + down;
            const bool exists = K_MAJOR ? row < extent && group() * GROUP < terms : row < terms;
            if (down + STEP > Tile::ROWS && row >= Tile::ROWS)
                break;
            if (CODE == SGB_CODE_SIGN && !weights.scales)
                shared_at<float>(to + stage + 4 * down) = 1.0F;
            else
                copy_async_padded<4>(to + stage + 4 * down,
                                     exists ? from + 4 * down * weights.groups : weights.scales,
                                     exists ? 4 : 0);
        }
        from += K_MAJOR ? 4 * Tile::PER_ROW : 4 * Tile::ROWS * weights.groups;
    }
};

// Both, for a GEMM of one segment.
template <int CODE, class Scaled, int THREADS>
struct WeightLoader : CodeLoader<CODE, typename Scaled::Shape, THREADS> {
    using Base = CodeLoader<CODE, typename Scaled::Shape, THREADS>;
    using Tile = Scaled;
    ScaleLoader<CODE, Tile, THREADS> scales;
    int terms = SGB_TILE_K;

    SGB_METHOD WeightLoader(uint32_t tile, const SgbOperandArgs &args, uint32_t batch, int64_t first,
                            int64_t size, int64_t term, const SgbQuantizedArgs &all)
        : Base(tile, args, batch, first, size, term), scales(tile, all.weights, first) {}

    SGB_METHOD void copy_if_ragged(uint32_t stage, int valid_k, int type) {
        terms = valid_k;
        Base::copy_if_ragged(stage, valid_k, type);
    }

    SGB_METHOD void end(uint32_t stage, int type) {
        scales.copy(stage, this->walk.extent, terms);
        Base::end(stage, type);
    }
};
