// The gradients of a chunk's gates, and its heads' shares of those of q and k, from what the two scans saved.
//
// Each of two warpgroups has one atom of the keys, so wider keys take two passes. A pass has a stage for each
// slice of the values, and then one for q and k.
#include "delta/squares.cuh"

constexpr int STAGES = SGB_STAGES, STAGE_BYTES = 8 * SQUARE + FACTOR_BYTES;
static_assert(STAGES * STAGE_BYTES + sizeof(SgbGateSums) + 8 * STAGES == SGB_SHARED_BYTES);

// The places of a stage's squares. Those that go by atom or by warpgroup come in twos.
enum { STATE = 0, DSTATE = 2, U = 4, DR, V, DOUT };
enum { Q = 0, K = 2, DQK = 4, DKK, RESULTS };

struct Stage {
    uint32_t start;

    SGB_METHOD uint32_t operator[](int square) const { return start + square * SQUARE; }
    SGB_METHOD Saved saved(int square) const { return {(*this)[square]}; }
};

struct Item {
    int head, pass = 0, slice = 0, stage = 0;
    uint32_t parity = 0;

    SGB_METHOD Barrier full() const {
        return {shared_start() + SGB_SHARED_BYTES - 8 * (stage + 1)};
    } // for TMA
    SGB_METHOD Stage in_shared() const { return {shared_start() + stage * STAGE_BYTES}; }
    SGB_METHOD void advance(const SgbDeltaArgs &args) {
        stage = stage + 1 == STAGES ? 0 : stage + 1;
        parity ^= stage == 0;
        if (++slice <= args.slices)
            return;
        slice = 0;
        if (2 * ++pass == args.atoms)
            pass = 0, head++;
    }
};

// Of this thread's two rows.
struct Dots {
    float at[2];
};

// Lanes end with the same sums.
template <class Terms>
SGB_INLINE Dots dots(Terms terms, const Sums &y) {
    Dots sums = {};
    for_each_pair([&](int m) {
        sums.at[m % 2] = fmaf(terms(m).high, y[2 * m + 1], fmaf(terms(m).low, y[2 * m], sums.at[m % 2]));
    });
#pragma unroll
    for (float &sum : sums.at) {
        sum += __shfl_xor_sync(~0U, sum, 1);
        sum += __shfl_xor_sync(~0U, sum, 2);
    }
    return sums;
}

SGB_INLINE Dots dots_with(const Pairs &x, const Sums &y) {
    return dots([&](int m) { return widened(x[m]); }, y);
}

template <class Square>
SGB_INLINE void add_dots(Dots &totals, const Pairs &x, Square square) {
    Pairs pairs;
    Sums y;
    read<AS_IT_LIES>(pairs, square);
    for_each_pair([&](int m) { y[2 * m] = widened(pairs[m]).low, y[2 * m + 1] = widened(pairs[m]).high; });
    const Dots more = dots_with(x, y);
    totals.at[0] += more.at[0], totals.at[1] += more.at[1];
}

SGB_INLINE void put(float *vector, Dots sums) {
    if (lane_index() % 4 == 0)
        vector[row_of(0)] = sums.at[0], vector[row_of(1)] = sums.at[1];
}

SGB_INLINE void scale_rows(Sums &sums, float upper, float lower) {
#pragma unroll
    for (int e = 0; e < 32; e++)
        sums[e] *= e / 2 % 2 ? lower : upper;
}

struct Block {
    const SgbDeltaArgs &args;
    SgbChunk chunk;
    int group, end_head;
    Item now, ahead;
    SgbGateSums &sums = shared_at<SgbGateSums>(shared_start() + STAGES * STAGE_BYTES);

    // Whether this thread fetches its warpgroup's part of the workspace.
    SGB_METHOD bool expects([[maybe_unused]] uint32_t bytes) const {
#if SGB_ON_WGMMA
        if (warp_index() % 4 != 0 || !elected())
            return false;
        ahead.full().expect(bytes);
#endif
        return true;
    }

    SGB_METHOD void fetch_ahead() {
        const Stage to = ahead.in_shared();
        const int head = ahead.head, atom = 2 * ahead.pass;
        if (head < end_head && ahead.slice < args.slices) {
            if (expects(3 * SQUARE)) {
                const uint64_t saved = sgb_saved_at(&args, chunk.tile, head, ahead.slice, group);
                fetch_saved<SQUARE>(to[U + group], saved, ahead.full());
                fetch_saved<2 * SQUARE>(to[2 * group], saved + (1 + atom) * SQUARE, ahead.full());
            }
            fetch<1>(to[V + group], sgb_chunk_rows(group ? &args.dout : &args.v, chunk, head, 0),
                     ahead.slice * SGB_SIDE, args.value_dim, args.saved);
        } else if (head < end_head) {
            if (expects(group * FACTOR_BYTES) && group)
                fetch_saved<FACTOR_BYTES>(to[8], sgb_prepared_at(&args, chunk.tile, head), ahead.full());
            fetch<2>(to[2 * group], sgb_chunk_rows(group ? &args.k : &args.q, chunk, head / args.group, 0),
                     atom * SGB_SIDE, args.key_dim, args.saved);
        }
        __syncwarp();
        commit_copies();
        ahead.advance(args);
    }

    // Once the block has done with the last one.
    SGB_METHOD Stage next_stage() {
        const Item item = now;
        if constexpr (STAGES == 1) {
            __syncthreads();
            fetch_ahead();
        }
        await_copies<sgb_max(STAGES - 2, 0)>();
        fence_for_async();
        __syncthreads();
        if constexpr (STAGES > 1)
            fetch_ahead();
        if (SGB_ON_WGMMA)
            item.full().await(item.parity);
        now.advance(args);
        return item.in_shared();
    }

    // The first warpgroup has dout u, and the second has dr u. They become the gradients of q k and of k k.
    SGB_METHOD void share_pairs(Stage s, Sums &pairs, int pass) const {
        const SgbFactors &f = shared_at<SgbFactors>(s[8]);
        const float logs[] = {f.logs[row_of(0)], f.logs[row_of(1)]}, sign = group ? -1.0F : 1.0F;
        Pairs operand;
#pragma unroll
        for (int part = 0; part < 4; part++) {
            if (part > warp_index() % 4) {
#pragma unroll
                for (int e = 8 * part; e < 8 * part + 8; e++)
                    pairs[e] = 0.0F;
                continue;
            }
#pragma unroll
            for (int m = 4 * part; m < 4 * part + 4; m++) {
                const int i = row_of(m), j = column_of(m);
                if (!group && i / 2 == j / 2)
                    sums.diagonal[i] = i == j ? pairs[2 * m] : pairs[2 * m + 1];
                const Two earlier = across(f.logs, m);
                pairs[2 * m] = j < i ? sign * pairs[2 * m] * sgb_exp2(logs[m % 2] - earlier.low) : 0.0F;
                pairs[2 * m + 1] =
                    j + 1 < i ? sign * pairs[2 * m + 1] * sgb_exp2(logs[m % 2] - earlier.high) : 0.0F;
            }
        }
        if (group) {
            Sums kk = {};
#pragma unroll
            for (int atom = 0; atom < 2; atom++) {
                read<AS_IT_LIES>(operand, s[K + atom]);
                start<FLIPPED>(kk, operand, s[K + atom], atom);
                finish(kk, operand);
            }
            put(sums.pairs[pass], dots([&](int m) { return Two{pairs[2 * m], pairs[2 * m + 1]}; }, kk));
            scale_rows(pairs, f.betas[row_of(0)], f.betas[row_of(1)]);
        }
        round_all(operand, pairs);
        write<AS_IT_LIES>(s[DQK + group], operand);
    }

    SGB_METHOD void add_diagonal(Sums &to, const Pairs &rows) const {
        const float own[] = {sums.diagonal[row_of(0)], sums.diagonal[row_of(1)]};
        for_each_pair([&](int m) {
            to[2 * m] = fmaf(own[m % 2], widened(rows[m]).low, to[2 * m]);
            to[2 * m + 1] = fmaf(own[m % 2], widened(rows[m]).high, to[2 * m + 1]);
        });
    }

    // A warp stores its own rows, through shared memory.
    SGB_METHOD void store(Stage s, const Sums &results, int of_k, int head, int atom) const {
        const SgbView to = sgb_partials(&args, of_k);
        const int top = member() / 32 * 16 + (int)lane_index() / 8, left = (int)lane_index() % 8 * 8,
                  column = atom * SGB_SIDE + left;
        Pairs pairs;
        round_results(pairs, results, args.scale);
        __syncwarp();
        write<AS_IT_LIES>(s[RESULTS + group], pairs);
        __syncwarp();
#pragma unroll
        for (int n = 0; n < 4; n++)
            if (const int row = top + 4 * n; row < chunk.end && column < args.key_dim)
                global_at<Chunk>(sgb_address(&to, 0, chunk.token + row, head) + 2 * column) =
                    shared_at<Chunk>(s[RESULTS + group] + place(row, left));
    }

    SGB_METHOD void request_gates(int token, int head) const {
        request_line(sgb_address(&args.g, 0, token, head));
        if (args.beta.base)
            request_line(sgb_address(&args.beta, 0, token, head));
    }

    SGB_METHOD void run_pass(int head, int pass) {
        constexpr bool IS_DELTA = SGB_IS_DELTA;
        const int atom = 2 * pass + group;
        Sums dq = {}, by_row = {}, by_state = {}, pairs = {};
        Pairs a, b, c;
        Dots states = {}, values = {};
        if ((int)threadIdx.x < chunk.end)
            request_gates(chunk.token + (int)threadIdx.x, head);
#pragma unroll 1
        for (int slice = 0; slice < args.slices; slice++) {
            const Stage s = next_stage();
            read<AS_IT_LIES>(a, s.saved(STATE + group));
            add_dots(states, a, s.saved(DSTATE + group));
            read<FLIPPED>(b, s.saved(DR));
            if (!group)
                add_dots(values, b, s[V]);
            read<AS_IT_LIES>(a, s[DOUT]);
            for_each_pair([&](int m) { c[m] = group ? b[m] : a[m]; });
            start(
                [&] {
                    multiply<AS_IT_LIES>(dq, a, s.saved(STATE + group), true);
                    multiply<AS_IT_LIES>(pairs, c, s.saved(U), true);
                },
                dq, pairs, a, c);
            if constexpr (IS_DELTA)
                start<AS_IT_LIES>(by_row, b, s.saved(STATE + group), true);
            finish<IS_DELTA>(dq, pairs, a, c);
            read<FLIPPED>(a, s.saved(U));
            start<AS_IT_LIES>(by_state, a, s.saved(DSTATE + group), true);
            finish(by_state, by_row, a, b);
        }
        const Stage s = next_stage();
        const SgbFactors &f = shared_at<SgbFactors>(s[8]);
        const int upper = row_of(0), lower = row_of(1);
        put(sums.states[atom], states);
        if (!group)
            put(sums.values, values);
        if (IS_DELTA || !group)
            share_pairs(s, pairs, pass);
        read<AS_IT_LIES>(c, s[K + group]);
        put(sums.tails[atom], dots_with(c, by_state));
        scale_rows(dq, f.decays[upper], f.decays[lower]);
        if constexpr (IS_DELTA) {
            put(sums.recalled[atom], dots_with(c, by_row));
            scale_rows(by_row, -f.decays[upper] * f.betas[upper], -f.decays[lower] * f.betas[lower]);
        }
        __syncthreads();

        read<AS_IT_LIES>(a, s[DQK]);
        read<FLIPPED>(b, s[DQK]);
        start(
            [&] {
                multiply<AS_IT_LIES>(dq, a, s[K + group], true);
                multiply<AS_IT_LIES>(pairs, b, s[Q + group], false);
            },
            dq, pairs, a, b);
        finish(dq, pairs, a, b);
        if constexpr (IS_DELTA) {
            read<AS_IT_LIES>(a, s[DKK]);
            read<FLIPPED>(b, s[DKK]);
            start(
                [&] {
                    multiply<AS_IT_LIES>(by_row, a, s[K + group], true);
                    multiply<AS_IT_LIES>(pairs, b, s[K + group], true);
                },
                by_row, pairs, a, b);
        }
        read<AS_IT_LIES>(c, s[Q + group]);
        const Dots of_q = dots_with(c, dq);
        read<AS_IT_LIES>(c, s[K + group]);
        add_diagonal(dq, c);
        store(s, dq, 0, head, atom);
        finish(by_row, pairs, a, b);
        const Dots of_row = IS_DELTA ? dots_with(c, by_row) : Dots{}, of_column = dots_with(c, pairs);
        put(sums.logs[atom],
            {(of_q.at[0] + of_row.at[0]) - of_column.at[0], (of_q.at[1] + of_row.at[1]) - of_column.at[1]});
        const float tails[] = {f.tails[upper], f.tails[lower]};
#pragma unroll
        for (int e = 0; e < 32; e++)
            pairs[e] = fmaf(tails[e / 2 % 2], by_state[e], by_row[e] + pairs[e]);
        read<AS_IT_LIES>(c, s[Q + group]);
        add_diagonal(pairs, c);
        store(s, pairs, 1, head, atom);
        if (2 * pass + 2 == args.atoms)
            finish_gates(f, head);
    }

    SGB_METHOD void finish_gates(const SgbFactors &f, int head) const {
        const int i = (int)threadIdx.x;
        const SgbGates gates = sgb_row_gates(&args, chunk, head, i);
        __syncthreads();
        if (i < SGB_SIDE)
            sgb_total_row(&args, &sums, &f, i);
        __syncthreads();
        if (i < chunk.end)
            sgb_store_gate_gradients(&args, &sums, &f, gates, chunk.token + i, head, i);
    }
};

extern "C" __global__ void __launch_bounds__(256, 1) SGB_KERNEL(const __grid_constant__ SgbDeltaArgs args) {
    const uint32_t per_tile = ceil_div(args.heads, args.heads_per_block);
    const int first = (int)(blockIdx.x % per_tile) * args.heads_per_block;
#if SGB_ON_WGMMA
    if (threadIdx.x < STAGES)
        Item{0, 0, 0, (int)threadIdx.x}.full().init(2);
    publish_barriers();
    __syncthreads();
#endif
    pdl_wait();
    Block block = {args,
                   sgb_find_chunk(&args, (int)(blockIdx.x / per_tile)),
                   warp_index() / 4,
                   sgb_min(first + args.heads_per_block, args.heads),
                   {first},
                   {first}};
    if (!block.chunk.end)
        return;
#pragma unroll 1
    for (int stage = 1; stage < STAGES; stage++)
        block.fetch_ahead();
#pragma unroll 1
    while (block.now.head < block.end_head)
        block.run_pass(block.now.head, block.now.pass);
}
