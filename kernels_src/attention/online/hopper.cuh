// What the wgmma kernels of contract 2's attention share. Two warpgroups take 64 kept rows each, and a third
// has TMA fill the stages. They take no mask, dropout or change to the scores, and all rows are on 16 bytes.
//
// A tile is atoms of 64 columns, `gap` bytes apart, whose rows are 128 swizzled bytes.
#pragma once

#define SGB_SLICE 256

#include "arch/ring.cuh"
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"
#include "attention/online/tiles.cuh"

static_assert(THREADS == 256 && SGB_HEAD_DIM <= 256);
constexpr int BOX = sgb_min(STEP, 64), ATOMS = SGB_HEAD_DIM / 64, PRODUCER_REGISTERS = 24,
              CONSUMER_REGISTERS = 240;

struct Source {
    const SgbTensorMap &map;
    int row, head, entry;
};

SGB_INLINE Source query_source(const SgbTensorMap &map, const SgbOnlineArgs &args, const SgbSequence &s,
                               SgbRow row) {
    return {map, s.first_query + row.query, row.head, args.cu_seqlens_q ? 0 : s.number};
}

// Pages hold whole tiles.
SGB_INLINE Source key_source(const SgbTensorMap &map, const SgbOnlineArgs &args, const SgbSequence &s,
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

    SGB_METHOD Feeder(Barrier own, const SgbOnlineArgs &args)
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
        if (!clears)
            return;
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

template <int COUNT>
SGB_INLINE void pack(uint32_t (&pairs)[COUNT], const float (&values)[2 * COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        pairs[i] = opaque(round_pair<FORMAT>(values[2 * i], values[2 * i + 1]));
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
