// The forward pass of contract 2's attention on Hopper, in persistent blocks. Narrow queries stay in
// registers. The two warpgroups ping-pong, and in each, a block's softmax runs beside the GEMM with the
// values of the block before.
#include "attention/online/hopper.cuh"
#include "attention/online/softmax.cuh"

// Shared memory in atoms. An atom of ones lies as far after each V stage's last atom as that does after the
// one before, so one wgmma gives the outputs and the sum of the weights. WIDE outputs leave no room for that
// in the instruction, for the queries in registers, or for the totals in shared memory.
constexpr bool WIDE = ATOMS > 2;
constexpr int ATOM = BLOCK * 128, ONES_AT = (WIDE ? 16 : ATOMS == 2 ? 6 : 2) * ATOM, QUERY_GAP = ROWS * 128;
constexpr int QUERIES_AT = (4 * ATOMS + 1) * ATOM, TOTALS_AT = WIDE ? -1 : QUERIES_AT;
constexpr int BARRIERS_AT = QUERIES_AT + ROWS * SLICE * (WIDE ? 2 : 4);
static_assert(BARRIERS_AT + 128 == SGB_SHARED_BYTES, "the planner must reserve the tiles");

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
    return {shared_start() + BARRIERS_AT + 32 * values};
}

// Calls body(unit, first, end) with the keys of each of the block's tiles. Every other round runs backwards,
// which balances the blocks.
template <class Body>
SGB_INLINE void for_each_tile(const SgbOnlineArgs &args, Body body) {
    const int tiles = args.batch * args.num_kv_heads * ceil_div(args.queries * (int)args.group.value, ROWS);
#pragma unroll 1
    for (int round = 0;; round++) {
        const int index = round * (int)gridDim.x + (int)(round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (index >= tiles)
            return;
        const Unit unit(args, true, index, tiles);
        if (!unit.has_row(args, 0))
            continue;
        const int last =
            sgb_min(unit.row(args, ROWS - 1).query, unit.sequence.queries - 1) + unit.sequence.diagonal;
        const int first = sgb_max(unit.row(args, 0).query + unit.sequence.diagonal - args.window + 1, 0);
        body(unit, first / BLOCK * BLOCK, sgb_min(last + args.lookahead + 1, unit.sequence.keys));
    }
}

SGB_INLINE void produce(const SgbTmaOnlineArgs &all, bool values) {
    Feeder feeder({shared_start() + BARRIERS_AT + 64}, all.args);
    Ring<2> ring = ring_of(values);
    for_each_tile(all.args, [&](const Unit &unit, int first, int end) {
#pragma unroll 1
        for (int key = first; key < end; key += BLOCK, ring.advance()) {
            const Source from =
                key_source(values ? all.v : all.k, all.args, unit.sequence, unit.kv_head, key);
            ring.await_empty();
            // The scores of keys past the end are replaced, so those may be anything.
            feeder.feed<BLOCK>(ring.full(), values ? values_at(ring.stage) : keys_at(ring.stage),
                               values ? values_gap(ring.stage) : ATOM, from,
                               values ? unit.sequence.keys - key : BLOCK);
        }
    });
}

struct Consumer {
    const SgbOnlineArgs &args;
    int side;
    Ring<2> keys = ring_of(false); // the values' ring is in step with it
    uint32_t queries[SGB_HEAD_DIM / 4], weights[BLOCK / 4];
    float scores[BLOCK / 2] = {};
    SgbVisible visible[2];

    SGB_METHOD void await_turn() const { NamedBarrier<256>{1 + side}.sync(); }
    SGB_METHOD void yield_turn() const { NamedBarrier<256>{2 - side}.arrive(); }

    SGB_METHOD Ring<2> values() const { return {ring_of(true).barriers, 2, keys.stage, keys.parity}; }

    SGB_INLINE void release(const Ring<2> &ring) {
        if (elected())
            ring.empty().arrive();
    }

    SGB_METHOD void load_queries(const Unit &unit) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const SgbRow row = unit.row(args, lane_row() + 8 * half);
            const uint64_t from = sgb_row_address(&args.q, &unit.sequence, row);
            const int width = row.query < unit.sequence.queries ? args.head_dim : 0;
            visible[half] = sgb_visible(&args, &unit.sequence, row);
#pragma unroll
            for (int i = 0; i < SGB_HEAD_DIM / (WIDE ? 32 : 8); i++) {
                const int column = 32 * i + 4 * lane_column();
                if constexpr (WIDE)
                    copy_chunk_or_zeros(shared_start() + QUERIES_AT + i / 2 * QUERY_GAP +
                                            swizzled<128>(lane_row() + 8 * half, column % 64 * 2),
                                        column < width ? from + 2 * column : args.q.base, column < width);
                else
                    queries[2 * i + half] =
                        8 * i < width ? global_at<const uint32_t>(from + 16 * i + 2 * lane_column()) : 0;
            }
        }
        if constexpr (WIDE) { // await_turn() then joins the warpgroup
            commit_copies();
            await_copies<0>();
            fence_for_tma();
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
            if constexpr (WIDE)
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
        start_adding(reinterpret_cast<float(&)[SLICE / 2 + (WIDE ? 0 : 4)]>(softmax.chains), weights,
                     values_at(ring.stage), values_gap(ring.stage));
#pragma unroll
        for (int step = 0; step < (WIDE ? BLOCK / 16 : 0); step++)
            wgmma_from_registers<FORMAT, SGB_K_MAJOR>(
                reinterpret_cast<float(&)[4]>(softmax.chains[SLICE / 2]), weights + 4 * step,
                matrix_descriptor<128>(shared_start() + ONES_AT, 16), 1);
        commit_wgmma();
    }

    SGB_METHOD void weigh(Softmax<TOTALS_AT> &softmax, int key) {
        settle(scores);
        release(keys);
        hide_unseen(scores, visible, key);
        softmax.weigh(scores, sgb_exponent_scale(&args));
    }

    SGB_METHOD void attend(Softmax<TOTALS_AT> &softmax, int first, int end) {
        start_scores();
        yield_turn();
        await_wgmma<0>();
        weigh(softmax, first);
        pack(weights, scores);
#pragma unroll 1
        for (int key = first + BLOCK; key < end; key += BLOCK) {
            const Ring<2> before = values();
            const bool starts_segment = key % SGB_ONLINE_SEGMENT == 0;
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
        }
        start_values(softmax, values());
        await_wgmma<0>();
        settle(softmax.chains);
        release(values());
        keys.advance();
    }

    SGB_METHOD void work() {
        if (side == 1)
            yield_turn();
        for_each_tile(args, [&](const Unit &unit, int first, int end) {
            Softmax<TOTALS_AT> softmax;
            load_queries(unit);
#pragma unroll
            for (int half = 0; half < 2; half++)
                softmax.totals[half] = sgb_first_total(&args, unit.row(args, lane_row() + 8 * half).head);
            if (first < end)
                attend(softmax, first, end);
            softmax.merge<true>(args, softmax.maxima);
#pragma unroll
            for (int half = 0; half < 2; half++)
                if (unit.has_row(args, lane_row() + 8 * half))
                    softmax.store(args, unit.sequence, unit.row(args, lane_row() + 8 * half), half);
        });
    }
};

extern "C" __global__ void __launch_bounds__(THREADS + 128, 1)
    SGB_KERNEL(const __grid_constant__ SgbTmaOnlineArgs all) {
    const int warp = warp_index();
    if (threadIdx.x == 0)
        Barrier{shared_start() + BARRIERS_AT + 64}.init(1);
    ring_of(false).init(1, SGB_WARPS);
    ring_of(true).init(1, SGB_WARPS);
    for (int byte = 4 * (int)threadIdx.x; byte < ATOM; byte += 4 * (THREADS + 128))
        shared_at<uint32_t>(shared_start() + ONES_AT + byte) = round_pair<FORMAT>(1.0F, 1.0F);
    fence_for_tma();
    __syncthreads();
    pdl_wait();
    if (warp >= SGB_WARPS) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp < SGB_WARPS + 2)
            produce(all, warp > SGB_WARPS);
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        Consumer{all.args, warp / 4}.work();
    }
}
