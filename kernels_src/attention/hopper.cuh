// What the wgmma kernels of attention share. Warpgroups take 64 kept rows each, and one more
// has TMA fill the stages. They take no mask or bias, and all rows are on 16 bytes. Only with SGB_OPTIONS do
// they take dropout and a soft cap.
//
// A tile is atoms of 64 columns, `gap` bytes apart, whose rows are 128 swizzled bytes.
#pragma once

#include "arch/ring.cuh"
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"
#include "attention/tiles.cuh"

constexpr int WARPGROUPS = SGB_WARPS / 4, BOX = SGB_BOX, ATOMS = SGB_HEAD_DIM / 64;
constexpr int PRODUCER_REGISTERS = WARPGROUPS == 2 ? 24 : 32, CONSUMER_REGISTERS = 480 / WARPGROUPS;
static_assert((WARPGROUPS == 2 || WARPGROUPS == 3) && SGB_HEAD_DIM <= 256);

struct Source {
    const SgbTensorMap &map;
    int row, head, entry;
};

SGB_INLINE Source query_source(const SgbTensorMap &map, const SgbAttentionArgs &args, const SgbSequence &s,
                               SgbRow row) {
    return {map, s.first_query + row.query, row.head, args.cu_seqlens_q ? 0 : s.number};
}

SGB_INLINE Source key_source(const SgbTensorMap &map, const SgbAttentionArgs &args, const SgbSequence &s,
                             int kv_head, int key) {
    int slot = s.first_key + key, entry = args.cu_seqlens_k ? 0 : s.number;
    if (args.block_table)
        entry = sgb_between(sgb_page_entry(&args, s.number, &slot), 0, args.pages - 1);
    return {map, slot, kv_head, entry};
}

// A producer warp. `landed` is a barrier of its own, for one arrival.
struct Feeder {
    Barrier landed;
    bool shares_tensors; // with other sequences, or with memory that is not filled
    uint32_t parity = 0;

    SGB_METHOD Feeder(Barrier own, const SgbAttentionArgs &args)
        : landed(own),
          shares_tensors(args.cu_seqlens_q || args.cu_seqlens_k || args.key_lengths || args.block_table) {}

    // Arrives once at `full`. Rows from `count` on become zeros, which TMA itself gives past a tensor's end.
    template <int COUNT>
    SGB_METHOD void feed(Barrier full, uint32_t tile, uint32_t gap, const Source &from, int count) {
        const bool clears = shares_tensors && count < COUNT;
        if (elected()) {
            const Barrier barrier = clears ? landed : full;
            barrier.expect(ATOMS * COUNT * 128);
#pragma unroll 4
            for (int i = 0; i < ATOMS * COUNT / BOX; i++)
                Box<4>{&from.map, {i % ATOMS * 64, from.row + i / ATOMS * BOX, from.head, from.entry}}.load(
                    tile + i % ATOMS * gap + i / ATOMS * BOX * 128, barrier);
        }
        if (clears)
            clear<COUNT>(full, tile, gap, count);
    }

    // The row of a tile at which a lane's box starts, in feed_pages().
    SGB_INLINE int lane_box_row() {
        return (int)lane_index() / ATOMS * SGB_PAGE_BOX;
    }

    // Likewise from small pages, where each lane has a box and a source of its own.
    template <int COUNT>
    SGB_METHOD void feed_pages(Barrier full, uint32_t tile, uint32_t gap, const Source &from, int count) {
        static_assert(ATOMS * COUNT <= 32 * SGB_PAGE_BOX);
        const Barrier barrier = count < COUNT ? landed : full;
        const int atom = (int)lane_index() % ATOMS;
        if (elected())
            barrier.expect(ATOMS * COUNT * 128);
        __syncwarp();
        if (lane_box_row() < COUNT)
            Box<4>{&from.map, {atom * 64, from.row, from.head, from.entry}}.load(
                tile + atom * gap + lane_box_row() * 128, barrier);
        __syncwarp();
        if (count < COUNT)
            clear<COUNT>(full, tile, gap, count);
    }

    template <int COUNT>
    SGB_METHOD void clear(Barrier full, uint32_t tile, uint32_t gap, int count) {
        landed.await(parity);
        parity ^= 1;
#pragma unroll 1
        for (int byte = count * 128 + 16 * (int)lane_index(); byte < COUNT * 128; byte += 16 * 32)
#pragma unroll
            for (int atom = 0; atom < ATOMS; atom++)
                shared_at<Chunk>(tile + atom * gap + byte) = {};
        fence_for_tma();
        if (elected())
            full.arrive();
    }
};

// For a threshold above 0 and a probability below 1. A drawn word decides on two neighbouring keys.
struct Dropout {
    uint64_t seed;
    uint32_t rests; // what the threshold lacks to 2^16, in both halves

    SGB_METHOD explicit Dropout(const SgbAttentionArgs &args)
        : seed(global_at<const uint64_t>(args.dropout_seed)),
          rests((0x10000U - sgb_dropout_threshold(&args)) * 0x10001U) {}

    SGB_METHOD SgbWords draw(const SgbSequence &s, SgbRow row, int key) const {
        return sgb_philox(seed, sgb_dropout_counter(&s, row, 0, key));
    }

    // Each half's sign is set if its key is kept, which is when adding the rest would carry.
    SGB_METHOD uint32_t keeps(uint32_t word) const {
        const uint32_t sum = (word & ~PAIR_SIGNS) + (rests & ~PAIR_SIGNS);
        return (word & rests) | (sum & (word | rests));
    }
};

// Where the tile of ds for these queries and keys lies. It has two halves of 64 keys, each of which has four
// atoms of 32 queries, with 64 swizzled bytes for each key. `head` counts from the launch's first.
SGB_INLINE uint64_t stored_tile(const SgbTmaAttentionArgs &all, uint32_t head, uint32_t query, uint32_t key) {
    const uint32_t row = query / 128, before = row * (all.triangular ? row + 1 : 2 * all.row_tiles) / 2;
    return all.stored + (uint64_t)(head * all.head_tiles + before + key / 128) * SGB_STORED_TILE_BYTES;
}
constexpr int STORED_HALF = SGB_STORED_TILE_BYTES / 2, STORED_ATOM = STORED_HALF / 4;

template <int COUNT>
SGB_INLINE void pack(uint32_t (&pairs)[COUNT], const float (&values)[2 * COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        pairs[i] = opaque(round_pair<FORMAT>(values[2 * i], values[2 * i + 1]));
}

// The four lanes of a row swap words, so that word i of lane j becomes word j of lane i.
SGB_INLINE void transpose(Chunk &words) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit++)
#pragma unroll
        for (int pair = 0; pair < 2; pair++) {
            uint32_t &low = words.at[pair * (3 - bit)], &high = words.at[pair * (3 - bit) + bit];
            const bool upper = lane_index() & bit;
            const uint32_t taken = __shfl_xor_sync(~0U, upper ? low : high, bit);
            low = upper ? taken : low;
            high = upper ? high : taken;
        }
}

// Like store_outputs(), 16 bytes at a time. The whole warp calls it, with a width of 0 for no row.
template <int COUNT>
SGB_INLINE void store_row(uint64_t row, int width, const float (&totals)[COUNT], int half, float factor) {
#pragma unroll
    for (int first = 0; first < SGB_HEAD_DIM; first += 32) {
        Chunk words;
#pragma unroll
        for (int j = 0; j < 4; j++)
            words.at[j] = round_pair<FORMAT>((totals[first / 2 + 4 * j + 2 * half] + 0.0F) * factor,
                                             (totals[first / 2 + 4 * j + 2 * half + 1] + 0.0F) * factor);
        transpose(words);
        if (const int column = first + 4 * lane_column(); column < width)
            global_at<Chunk>(row + column * SIZE) = words;
    }
}

// Starts to add weights times the tile's rows to the chains, which may be wider than its ATOMS. Commit it.
template <int CHAINS, int COUNT>
SGB_INLINE void start_adding(float (&chains)[CHAINS], const uint32_t (&weights)[COUNT], uint32_t tile,
                             uint32_t gap) {
    const uint64_t first = matrix_descriptor<128>(tile, gap);
    settle(chains);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < COUNT / 4; step++)
        wgmma_from_registers<FORMAT, SGB_MN_MAJOR>(chains, weights + 4 * step,
                                                   moved_descriptor(first, step * 16 * 128), 1);
}
