// The forward pass of attention on Hopper, in persistent blocks. The warpgroups take turns at
// the tensor cores, and in each, a block's softmax runs beside the GEMM with the values of the block before.
#include "arch/mma.cuh"
#include "attention/hopper.cuh"
#include "attention/softmax.cuh"

// Shared memory in atoms. An atom of ones lies as far after each V stage's last atom as that does after the
// one before, so one wgmma gives the outputs and the sum of the weights. WIDE outputs leave no room for that
// in the instruction, or for the totals in shared memory. The queries stay in registers if those suffice.
constexpr bool WIDE = ATOMS > 2, SHARES_QUERIES = WIDE || WARPGROUPS == 3;
constexpr int ATOM = BLOCK * 128, QUERY_GAP = ROWS * 128;
constexpr int ONES_AT = (WIDE ? 16 : ATOMS == 2 ? 6 : 2) * ATOM, QUERIES_AT = (4 * ATOMS + 1) * ATOM;
constexpr int QUERIES_END = QUERIES_AT + SHARES_QUERIES * ATOMS * QUERY_GAP,
              TOTALS_AT = WIDE ? -1 : QUERIES_END;
constexpr int BARRIERS_AT = QUERIES_END + (WIDE ? 0 : ROWS * SLICE * 4);
static_assert(BARRIERS_AT + 256 == SGB_SHARED_BYTES, "the planner must reserve the tiles");

SGB_INLINE uint32_t keys_at(int stage) {
    return shared_start() + (WIDE ? 8 + 4 * stage : ATOMS == 2 ? 1 + 6 * stage : 3 + stage) * ATOM;
}
SGB_INLINE uint32_t values_at(int stage) {
    return shared_start() + (ATOMS > 1 ? 4 : 1) * stage * ATOM;
}
SGB_INLINE uint32_t values_gap(int stage) {
    return (stage || WIDE ? 1 : ATOMS + 1) * ATOM;
}
SGB_INLINE Ring<2> ring_of(bool values) {
    return {shared_start() + BARRIERS_AT + 16 + 32 * values};
}

// The block's tiles, and the keys of each.
struct Tiles {
    Unit unit;
    int round = -1, first = 0, end = 0;

    // False after the last.
    SGB_METHOD bool advance(const SgbAttentionArgs &args) {
        const int tiles = count_row_tiles(args);
#pragma unroll 1
        do {
            const int index = dealt_tile(++round);
            if (index >= tiles)
                return false;
            unit = Unit(args, true, index, tiles);
        } while (!unit.has_row(args, 0));
        const SgbSequence &s = unit.sequence;
        const int last = sgb_min(unit.row(args, ROWS - 1).query, s.queries - 1) + s.diagonal;
        first = sgb_max(unit.row(args, 0).query + s.diagonal - args.window + 1, 0) / BLOCK * BLOCK;
        end = sgb_min(last + args.lookahead + 1, s.keys);
        return true;
    }
};

template <bool SMALL_PAGES>
SGB_INLINE void produce(const SgbTmaAttentionArgs &all, bool values) {
    Feeder feeder({shared_start() + BARRIERS_AT}, all.args);
    Ring<2> ring = ring_of(values);
#pragma unroll 1
    for (Tiles tiles; tiles.advance(all.args);) {
        const Unit &unit = tiles.unit;
#pragma unroll 1
        for (int key = tiles.first; key < tiles.end; key += BLOCK, ring.advance()) {
            const int own =
                SMALL_PAGES ? sgb_min(key + Feeder::lane_box_row(), (unit.sequence.keys - 1) & -SGB_PAGE_BOX)
                            : key;
            const Source from =
                key_source(values ? all.v : all.k, all.args, unit.sequence, unit.kv_head, own);
            ring.await_empty();
            const uint32_t tile = values ? values_at(ring.stage) : keys_at(ring.stage);
            const uint32_t gap = values ? values_gap(ring.stage) : ATOM;
            // The scores of keys past the end are replaced, so those may be anything.
            const int count = values ? unit.sequence.keys - key : BLOCK;
            if constexpr (SMALL_PAGES)
                feeder.feed_pages<BLOCK>(ring.full(), tile, gap, from, count);
            else
                feeder.feed<BLOCK>(ring.full(), tile, gap, from, count);
        }
    }
}

// Fills each half with its sign.
SGB_INLINE uint32_t spread_signs(uint32_t pair) {
    return permuted(pair, 0, 0xBB99);
}

struct Consumer {
    const SgbAttentionArgs &args;
    int side;
    Ring<2> keys = ring_of(false); // the values' ring is in step with it
    Chunk arriving[2][SGB_HEAD_DIM / 32];
    uint32_t queries[SGB_HEAD_DIM / 4], weights[BLOCK / 4];
    float scores[BLOCK / 2] = {};
    SgbVisible visible[2];

    SGB_METHOD void await_turn() const { NamedBarrier<256>{1 + side}.sync(); }
    SGB_METHOD void yield_turn() const { NamedBarrier<256>{side == WARPGROUPS - 1 ? 1 : side + 2}.arrive(); }

    SGB_METHOD Ring<2> values() const { return {ring_of(true).barriers, 2, keys.stage, keys.parity}; }

    SGB_INLINE void release(const Ring<2> &ring) {
        if (elected())
            ring.empty().arrive();
    }

    SGB_METHOD void request_queries(const Unit &unit, bool wanted) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const SgbRow row = unit.row(args, lane_row() + 8 * half);
            const uint64_t from = sgb_row_address(&args.q, &unit.sequence, row);
            const int width = wanted && row.query < unit.sequence.queries ? args.head_dim : 0;
#pragma unroll
            for (int i = 0; i < SGB_HEAD_DIM / 32; i++) {
                const int column = 32 * i + 4 * lane_column();
                if constexpr (SHARES_QUERIES) {
                    copy_chunk_or_zeros(shared_start() + QUERIES_AT + i / 2 * QUERY_GAP +
                                            swizzled<128>(lane_row() + 8 * half, column % 64 * 2),
                                        column < width ? from + 2 * column : args.q.base, column < width);
                } else {
                    arriving[half][i] = {};
                    load_if(column < width, arriving[half][i], from + 2 * column);
                }
            }
        }
    }

    SGB_METHOD void await_queries() {
        if constexpr (SHARES_QUERIES) { // await_turn() then joins the warpgroup
            commit_copies();
            await_copies<0>();
            fence_for_tma();
        } else {
#pragma unroll
            for (int i = 0; i < SGB_HEAD_DIM / 16; i++) {
                transpose(arriving[i % 2][i / 2]);
#pragma unroll
                for (int j = 0; j < 4; j++)
                    queries[i / 2 * 8 + 2 * j + i % 2] = arriving[i % 2][i / 2].at[j];
            }
        }
    }

    SGB_METHOD void start_scores() {
        const uint64_t first = matrix_descriptor<128>(keys_at(keys.stage), 16);
        const uint64_t own =
            matrix_descriptor<128>(opaque(shared_start() + QUERIES_AT + side * 64 * 128), 16);
        keys.await_full();
        await_turn();
        begin_wgmma();
#pragma unroll
        for (int step = 0; step < SGB_HEAD_DIM / 16; step++) {
            const uint64_t b = moved_descriptor(first, step / 4 * ATOM + step % 4 * 32);
            if constexpr (SHARES_QUERIES)
                wgmma<FORMAT, SGB_K_MAJOR, SGB_K_MAJOR>(
                    scores, moved_descriptor(own, step / 4 * QUERY_GAP + step % 4 * 32), b, step);
            else
                wgmma_from_registers<FORMAT, SGB_K_MAJOR>(scores, queries + 4 * step, b, step);
        }
        commit_wgmma();
    }

    SGB_METHOD void start_values(Softmax<TOTALS_AT> &softmax, const Ring<2> &ring) const {
        ring.await_full();
        settle(softmax.chains);
        start_adding(reinterpret_cast<float(&)[SLICE / 2 + (WIDE || SGB_OPTIONS ? 0 : 4)]>(softmax.chains),
                     weights, values_at(ring.stage), values_gap(ring.stage));
#pragma unroll
        for (int step = 0; step < (WIDE && !SGB_OPTIONS ? BLOCK / 16 : 0); step++)
            wgmma_from_registers<FORMAT, SGB_K_MAJOR>(
                reinterpret_cast<float(&)[4]>(softmax.chains[SLICE / 2]), weights + 4 * step,
                matrix_descriptor<128>(shared_start() + ONES_AT, 16), 1);
        commit_wgmma();
    }

    SGB_METHOD void weigh(Softmax<TOTALS_AT> &softmax, int key) {
        settle(scores);
        release(keys);
        if (SGB_OPTIONS && args.softcap != 0.0F) {
            const SgbScoring scoring = sgb_scoring(&args);
#pragma unroll
            for (float &score : scores)
                score = sgb_capped(&scoring, {score}).value;
        }
        hide_unseen(scores, visible, key);
        softmax.weigh(scores, sgb_exponent_scale(&args));
    }

    // The sum of the weights has the dropped ones too, so it cannot come from the wgmma with the values.
    SGB_METHOD void sum_and_drop(Softmax<TOTALS_AT> &softmax, const Unit &unit, int key) {
        const uint32_t ones[] = {round_pair<FORMAT>(1.0F, 1.0F), round_pair<FORMAT>(1.0F, 1.0F)};
#pragma unroll
        for (int step = 0; step < BLOCK / 16; step++)
            mma_16x8x16<FORMAT>(softmax.chains + SLICE / 2, weights + 4 * step, ones);
        if (!sgb_dropout_threshold(&args))
            return;
        const Dropout dropout(args);
#pragma unroll
        for (int i = 0; i < BLOCK / 16; i++) {
            const SgbWords drawn = dropout.draw(unit.sequence, unit.row(args, lane_row() + i % 2 * 8),
                                                key + i / 2 * 32 + lane_column());
#pragma unroll
            for (int j = 0; j < 4; j++)
                weights[i / 2 * 8 + 2 * j + i % 2] &= spread_signs(dropout.keeps(drawn.at[j]));
        }
    }

    SGB_METHOD void attend(Softmax<TOTALS_AT> &softmax, const Unit &unit, int first, int end) {
        start_scores();
        yield_turn();
        await_wgmma<0>();
        weigh(softmax, first);
        pack(weights, scores);
        if constexpr (SGB_OPTIONS)
            sum_and_drop(softmax, unit, first);
#pragma unroll 1
        for (int key = first + BLOCK; key < end; key += BLOCK) {
            const Ring<2> before = values();
            const bool starts_segment = key % SGB_KEY_SEGMENT == 0;
            const float old[] = {softmax.maxima[0], softmax.maxima[1]};
            keys.advance();
            start_scores();
            start_values(softmax, before);
            yield_turn();
            await_wgmma<1>();
            if (starts_segment)
                softmax.maxima[0] = softmax.maxima[1] = -SGB_INFINITY;
            weigh(softmax, key);
            settle(scores);
            before.await_full(); // without a branch here, the assembler moves the next wait above the powers
            await_wgmma<0>();
            settle(softmax.chains);
            release(before);
            pack(weights, scores);
            if (starts_segment)
                softmax.merge<false>(args, old);
            else
                softmax.rescale(old);
            if constexpr (SGB_OPTIONS)
                sum_and_drop(softmax, unit, key);
        }
        start_values(softmax, values());
        await_wgmma<0>();
        settle(softmax.chains);
        release(values());
        keys.advance();
    }

    // The next tile's queries arrive while this one's outputs leave.
    SGB_METHOD void work() {
        Tiles tiles;
        bool goes_on = tiles.advance(args);
        if (side == WARPGROUPS - 1)
            yield_turn();
        request_queries(tiles.unit, goes_on);
#pragma unroll 1
        while (goes_on) {
            const Unit unit = tiles.unit;
            const auto row = [&](int half) { return unit.row(args, lane_row() + 8 * half); };
            Softmax<TOTALS_AT> softmax;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                visible[half] = sgb_visible(&args, &unit.sequence, row(half));
                softmax.totals[half] = sgb_first_total(&args, row(half).head);
            }
            await_queries();
            if (tiles.first < tiles.end)
                attend(softmax, unit, tiles.first, tiles.end);
            goes_on = tiles.advance(args);
            request_queries(tiles.unit, goes_on);
            softmax.merge<true>(args, softmax.maxima);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const bool exists = unit.has_row(args, lane_row() + 8 * half);
                store_row(sgb_row_address(&args.out, &unit.sequence, row(half)), exists ? args.v_head_dim : 0,
                          softmax.chains, half, sgb_output_factor(&args, softmax.totals[half]));
                if (exists)
                    softmax.store_total(args, unit.sequence, row(half), half);
            }
        }
        if constexpr (SHARES_QUERIES)
            await_queries();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS + 128, 1)
    SGB_KERNEL(const __grid_constant__ SgbTmaAttentionArgs all) {
    const int warp = warp_index();
    if (threadIdx.x == 0)
        Barrier{shared_start() + BARRIERS_AT}.init(1);
    ring_of(false).init(1, SGB_WARPS);
    ring_of(true).init(1, SGB_WARPS);
    for (int byte = 4 * (int)threadIdx.x; byte < ATOM; byte += 4 * (THREADS + 128))
        shared_at<uint32_t>(shared_start() + ONES_AT + byte) = round_pair<FORMAT>(1.0F, 1.0F);
    fence_for_tma();
    __syncthreads();
    pdl_wait();
    if (warp >= SGB_WARPS) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp < SGB_WARPS + 2 && sgb_has_small_pages(&all.args))
            produce<true>(all, warp > SGB_WARPS);
        else if (warp < SGB_WARPS + 2)
            produce<false>(all, warp > SGB_WARPS);
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        Consumer{all.args, warp / 4}.work();
    }
}
