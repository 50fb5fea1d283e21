// The decoders of gemm_few_rows.cu, which turn a warp's whole stage of codes into wgmma's first operands. The
// codes lie in swizzled atoms of 128 bytes a row.
#pragma once

#include "quantized/weights.cuh"

constexpr int SIDES = SGB_PING_PONG ? SGB_WARPS_N / 4 : 1, SIDE_WARPS = SGB_WARPS_N / SIDES,
              THREADS = 32 * SGB_WARPS_N;
constexpr int ACROSS = SGB_TILE_N / SIDE_WARPS / 8; // a lane's rows of weights, which are eight apart
constexpr int STEPS = SGB_TILE_K / 16, ROUND = 4;   // stages whose scales a warp loads together
constexpr uint32_t CODE_ATOM_BYTES = SGB_TILE_N * 128;

// Row j's pair i of a step is at 2 i + j.
using Operands = uint32_t[STEPS][4];

// In the tile.
SGB_INLINE int lane_row() {
    return (int)(threadIdx.x / 32 % SIDE_WARPS * 8 * ACROSS + lane_index() / 4);
}

// `start` is where the first 16 bytes of the lane's first row lie.
SGB_INLINE uint32_t chunk_at(uint32_t start, int j, int chunk) {
    return (start ^ chunk % 8 * 16) + chunk / 8 * CODE_ATOM_BYTES + j * 8 * 128;
}

SGB_INLINE uint64_t scale_address(const SgbCodes &weights, int first_row, int j, int term) {
    return sgb_scale_address(&weights, sgb_min<int64_t>(first_row + lane_row() + 8 * j, weights.rows - 1),
                             term);
}

template <int GROUP>
struct StageDecoder {
    static constexpr int PER_STAGE = SGB_TILE_K / GROUP;
    uint32_t table;
    uint32_t bank = pinned(4 * lane_index()), own_byte = pinned(0x7604 + lane_index() % 4 * 0x10);
    // Of the four lanes that share some rows, each has their scales for one stage of a round.
    uint64_t from[ACROSS];
    int left; // groups, from there on
    float next[ACROSS][PER_STAGE];
    uint32_t held[ACROSS][PER_STAGE]; // with `splits`, as two bf16
    bool splits;

    // The table has the values of each byte's two codes in bf16, with a copy for each lane in a bank of its
    // own. Entries are 256 bytes apart, so one instruction makes an address.
    SGB_INLINE void fill(uint32_t table) {
#pragma unroll 2
        for (uint32_t byte = threadIdx.x / 8; byte < 256; byte += THREADS / 8) {
            const uint32_t pair = round_pair<SGB_TYPE_BF16>(sgb_decode(SGB_CODE_E2M1, byte),
                                                            sgb_decode(SGB_CODE_E2M1, byte >> 4));
            shared_at<Chunk>(table + 256 * byte + threadIdx.x % 8 * 16) = {{pair, pair, pair, pair}};
        }
    }

    SGB_METHOD StageDecoder(const SgbCodes &weights, int first_row, int side, uint32_t filled)
        : table(filled) {
        const int stage = (int)lane_index() % ROUND * SIDES + side;
        left = (int)weights.groups - stage * PER_STAGE;
#pragma unroll
        for (int j = 0; j < ACROSS; j++)
            from[j] = scale_address(weights, first_row, j, stage * SGB_TILE_K);
        load();
    }

    SGB_METHOD void start_round(int type) {
        bool all = type == SGB_TYPE_BF16;
        for_groups([&](int j, int i) { all &= sgb_scale_splits(next[j][i]); });
        splits = __all_sync(~0U, all);
        for_groups([&](int j, int i) { held[j][i] = sgb_to_bits(next[j][i]); });
        if (splits)
            for_groups([&](int j, int i) {
                const SgbSplitScale split = sgb_split_scale(next[j][i]);
                held[j][i] = round_pair<SGB_TYPE_BF16>(split.low, split.high);
            });
        load();
    }

    // Stage `turn` of the round.
    SGB_METHOD void decode(Operands &w, uint32_t start, int turn, int type) const {
        if (splits) {
            for_steps(start, turn, [&](int j, int step, const uint32_t *words, uint32_t scale) {
#pragma unroll
                for (int i = 0; i < 2; i++)
                    w[step][2 * i + j] =
                        scaled(shared_at<uint32_t>(table + permuted(words[i], bank, own_byte)), scale);
            });
            return;
        }
        with_format<SGB_TYPE_16>(type, [&](auto format) {
            const uint32_t own = Magnitudes::own_bytes();
            Magnitudes magnitudes;
            for_steps(start, turn, [&](int j, int step, const uint32_t *words, uint32_t scale) {
                if (16 * step % GROUP == 0)
                    magnitudes.rescale<decltype(format)::value>(sgb_from_bits(scale));
                magnitudes.decode(w[step][j], w[step][2 + j], words, own);
            });
        });
    }

  private:
    template <class Body>
    SGB_INLINE void for_groups(Body body) {
#pragma unroll
        for (int i = 0; i < ACROSS * PER_STAGE; i++)
            body(i % ACROSS, i / ACROSS);
    }

    // Calls body(j, step, its two words, its scale), one group after another.
    template <class Body>
    SGB_METHOD void for_steps(uint32_t start, int turn, Body body) const {
        for_groups([&](int j, int i) {
            const uint32_t scale = __shfl_sync(~0U, held[j][i], turn, ROUND);
#pragma unroll
            for (int within = 0; within < GROUP / 32; within++) {
                const int chunk = i * GROUP / 32 + within;
                const Chunk words = shared_at<Chunk>(chunk_at(start, j, chunk));
                body(j, 2 * chunk, words.at, scale);
                body(j, 2 * chunk + 1, words.at + 2, scale);
            }
        });
    }

    // See SgbSplitScale.
    SGB_INLINE uint32_t scaled(uint32_t codes, uint32_t split) {
        uint32_t weights;
        asm("{.reg .b16 low, high; .reg .b32 lows, highs; mov.b32 {low, high}, %2; mov.b32 lows, {low, low};"
            "mov.b32 highs, {high, high}; mul.rn.bf16x2 lows, %1, lows; fma.rn.bf16x2 %0, %1, highs, lows;}"
            : "=r"(weights)
            : "r"(codes), "r"(split));
        return weights;
    }

    // The next round's. Codes past the end are zeros, so any finite scale serves them.
    SGB_METHOD void load() {
        for_groups(
            [&](int j, int i) { next[j][i] = i < left ? global_at<const float>(from[j] + 4 * i) : 1.0F; });
#pragma unroll
        for (uint64_t &address : from)
            address += 4 * ROUND * SIDES * PER_STAGE;
        left -= ROUND * SIDES * PER_STAGE;
    }
};

// E4M3, with one scale for each row.
template <>
struct StageDecoder<0> {
    float scales[ACROSS];

    SGB_INLINE void fill(uint32_t) {}

    SGB_METHOD StageDecoder(const SgbCodes &weights, int first_row, int, uint32_t) {
#pragma unroll
        for (int j = 0; j < ACROSS; j++)
            scales[j] = global_at<const float>(scale_address(weights, first_row, j, 0));
    }

    SGB_METHOD void start_round(int) {}

    SGB_METHOD void decode(Operands &w, uint32_t start, int, int type) const {
        start += lane_index() % 4 * 2;
        with_format<SGB_TYPE_16>(type, [&](auto format) {
#pragma unroll
            for (int step = 0; step < STEPS; step++)
#pragma unroll
                for (int i = 0; i < 2 * ACROSS; i++)
                    w[step][i % 2 * 2 + i / 2] = scaled_e4m3_pair<format.value>(
                        shared_at<uint16_t>(chunk_at(start, i / 2, step) + i % 2 * 8), scales[i / 2]);
        });
    }
};
