// The backward pass of contract 2's attention on Hopper. A block keeps 128 rows of two tensors and streams
// the other two past them: with SGB_OF_KEYS, k and v against q and dout for dk and dv; otherwise the reverse,
// for dq.
// Wide dk and dv do not fit in registers together, and then get a block each.
#include "attention/online/hopper.cuh"

constexpr bool OF_KEYS = SGB_OF_KEYS;
constexpr int KEPT_GAP = ROWS * 128, KEPT_TILE = ATOMS * KEPT_GAP, GAP = STEP * 128, TILE = ATOMS * GAP;
constexpr int KEPT_AT = 1024, STAGES_AT = KEPT_AT + 2 * KEPT_TILE;
constexpr int STAGE_BYTES = 2 * TILE + OF_KEYS * STEP * sizeof(SgbQueryFacts);
static_assert(STAGES_AT + SGB_STAGES * STAGE_BYTES == SGB_SHARED_BYTES, "the planner must reserve the tiles");

struct Block {
    const SgbOnlineArgs &args;
    SgbSequence s;
    int head, top, first, end; // the kept rows' head and first row, and the streamed rows
    Ring<SGB_STAGES> ring{shared_start()};

    // The longest tiles come first.
    SGB_METHOD explicit Block(const SgbOnlineArgs &arguments) : args(arguments) {
        const int heads = OF_KEYS ? args.num_kv_heads : args.heads, units = args.batch * heads;
        const int unit = (int)blockIdx.x % units, tile = (int)blockIdx.x / units;
        s = sgb_sequence(&args, unit / heads);
        head = unit % heads;
        top = ROWS * (OF_KEYS ? tile : (int)gridDim.x / units - 1 - tile);
        first = sgb_max(OF_KEYS ? top - s.diagonal - args.lookahead : top + s.diagonal - args.window + 1, 0) /
                16 * 16;
        end = OF_KEYS ? sgb_min(top + ROWS - s.diagonal + args.window - 1, s.queries)
                      : sgb_min(top + ROWS + s.diagonal + args.lookahead, s.keys);
    }

    SGB_METHOD int kept_rows() const { return OF_KEYS ? s.keys : s.queries; }
    SGB_METHOD uint32_t stage() const { return shared_start() + STAGES_AT + ring.stage * STAGE_BYTES; }
    SGB_INLINE Barrier kept_full() { return {shared_start() + 256}; }
    SGB_INLINE Barrier landed() { return {shared_start() + 264}; }

    SGB_METHOD uint64_t facts_address(SgbRow row) const {
        return args.facts + sizeof(SgbQueryFacts) * sgb_row_number(&args, &s, row);
    }

    // Calls body(head, row) for each step of the streamed rows.
    template <class Body>
    SGB_METHOD void for_each_step(Body body) {
        const int group = (int)args.group.value;
#pragma unroll 1
        for (int pass = 0; pass < (OF_KEYS ? group : 1); pass++)
#pragma unroll 1
            for (int row = first; row < end; row += STEP, ring.advance())
                body(OF_KEYS ? head * group + pass : (int)sgb_divide(head, &args.group), row);
    }

    SGB_METHOD void produce(const SgbTmaOnlineArgs &all) {
        Feeder feeder(landed(), args);
        const auto source = [&](bool of_keys, int second, int of, int row) {
            return of_keys ? key_source(second ? all.v : all.k, args, s, of, row)
                           : query_source(second ? all.dout : all.q, args, s, {of, row});
        };
#pragma unroll 1
        for (int i = 0; i < 2; i++)
            feeder.feed<ROWS>(kept_full(), shared_start() + KEPT_AT + i * KEPT_TILE, KEPT_GAP,
                              source(OF_KEYS, i, head, top), ROWS);
        for_each_step([&](int of, int row) {
            const int count = (OF_KEYS ? s.queries : s.keys) - row;
            ring.await_empty();
            if constexpr (OF_KEYS) {
#pragma unroll
                for (int chunk = (int)lane_index(); chunk < 2 * STEP; chunk += 32)
                    copy_chunk_or_zeros(stage() + 2 * TILE + 16 * chunk,
                                        facts_address({of, row}) + (chunk / 2 < count ? 16 * chunk : 0),
                                        chunk / 2 < count);
                ring.full().arrive_after_copies();
            }
#pragma unroll 1
            for (int i = 0; i < 2; i++)
                feeder.feed<STEP>(ring.full(), stage() + i * TILE, GAP, source(!OF_KEYS, i, of, row), count);
        });
        commit_copies();
        await_copies<0>();
    }
};

// It sums ds's chains, which are dq or dk, and p's, which are dv.
template <bool WITH_DS, bool WITH_P>
struct Consumer : Block {
    using Block::Block;
    float ds_chains[SGB_HEAD_DIM / 2] = {}, p_chains[SGB_HEAD_DIM / 2] = {};
    float scores[STEP / 2] = {}, along[STEP / 2] = {};
    uint32_t p[STEP / 4], ds[STEP / 4];
    SgbQueryFacts own[2] = {}; // of the lane's kept queries

    SGB_METHOD void start_multiplying(float (&sums)[STEP / 2], int tensor) const {
        const uint32_t kept = shared_start() + KEPT_AT + tensor * KEPT_TILE + threadIdx.x / 128 * 64 * 128;
        const uint64_t a = matrix_descriptor<128>(opaque(kept), 16),
                       b = matrix_descriptor<128>(stage() + tensor * TILE, 16);
#pragma unroll
        for (int step = 0; step < SGB_HEAD_DIM / 16; step++)
            wgmma<FORMAT, SGB_K_MAJOR, SGB_K_MAJOR>(
                sums, moved_descriptor(a, step / 4 * KEPT_GAP + step % 4 * 32),
                moved_descriptor(b, step / 4 * GAP + step % 4 * 32), step);
    }

    SGB_METHOD const SgbQueryFacts &streamed_facts(int column) const {
        return shared_at<const SgbQueryFacts>(stage() + 2 * TILE + column * sizeof(SgbQueryFacts));
    }

    // Whether every query of the warp's step sees every key, and has a maximum that is near.
    SGB_METHOD bool is_plain(int row) const {
        const int key = OF_KEYS ? top + (int)threadIdx.x / 32 * 16 : row;
        bool plain = true;
#pragma unroll
        for (int i = 0; i < (OF_KEYS ? STEP / 32 : 2); i++) {
            const SgbQueryFacts &facts = OF_KEYS ? streamed_facts(32 * i + (int)lane_index()) : own[i];
            plain &= facts.visible.first <= key && facts.visible.end >= key + (OF_KEYS ? 16 : STEP) &&
                     sgb_near_maximum(facts.maximum) == facts.maximum;
        }
        return __all_sync(~0U, plain);
    }

    SGB_METHOD const SgbQueryFacts &facts_at(int i) const {
        return OF_KEYS ? streamed_facts(i / 4 * 8 + lane_column() + i % 2) : own[i / 2 % 2];
    }

    // `scores` becomes p while `along` is still being multiplied, and then that becomes ds.
    SGB_METHOD void differentiate_plain() {
        constexpr bool OVERLAPS = ON_GRID || OF_KEYS; // dq has too few registers beside our own exp2
        await_wgmma<OVERLAPS>();
        settle(scores);
        if constexpr (!OVERLAPS)
            settle(along);
#pragma unroll
        for (int i = 0; i < STEP / 2; i++)
            scores[i] = sgb_online_probability(ON_GRID, scores[i], sgb_exponent_scale(&args),
                                               facts_at(i).maximum, facts_at(i).normaliser);
        if constexpr (OVERLAPS) {
            settle(scores);
            await_wgmma<0>();
            if constexpr (!WITH_DS)
                return;
            settle(along);
        }
#pragma unroll
        for (int i = 0; i < STEP / 4; i++)
            ds[i] = opaque(round_pair<FORMAT>(
                sgb_score_term(&facts_at(2 * i), scores[2 * i], along[2 * i]),
                sgb_score_term(&facts_at(2 * i + 1), scores[2 * i + 1], along[2 * i + 1])));
    }

    SGB_METHOD void differentiate(int row) {
        await_wgmma<0>();
        settle(scores);
        settle(along);
#pragma unroll
        for (int i = 0; i < STEP / 4; i++) {
            float terms[2];
#pragma unroll
            for (int j = 2 * i; j < 2 * i + 2; j++) {
                const int key =
                    OF_KEYS ? top + lane_row() + i % 2 * 8 : row + i / 2 * 8 + lane_column() + j % 2;
                const SgbQueryFacts facts = facts_at(j);
                const bool hidden = key < facts.visible.first || key >= facts.visible.end;
                const SgbTerms both = sgb_terms(
                    &args, ON_GRID, &facts, {hidden ? -SGB_INFINITY : scores[j], 1.0F}, along[j], 0, 1.0F);
                scores[j] = both.p;
                terms[j % 2] = both.ds;
            }
            ds[i] = opaque(round_pair<FORMAT>(terms[0], terms[1]));
        }
    }

    SGB_METHOD void store(int half) {
        const int row = top + lane_row() + 8 * half;
        if (row >= kept_rows())
            return;
        const auto address = [&](const SgbHeadsView &view) {
            return sgb_element_of(&view, s.number, head, (OF_KEYS ? s.first_key : s.first_query) + row);
        };
        if constexpr (WITH_DS)
            store_outputs(FORMAT, address(OF_KEYS ? args.dk : args.dq), args.head_dim,
                          reinterpret_cast<Outputs &>(ds_chains), half, args.scale);
        if constexpr (WITH_P)
            store_outputs(FORMAT, address(args.dv), args.v_head_dim, reinterpret_cast<Outputs &>(p_chains),
                          half, 1.0F);
    }

    SGB_METHOD void work() {
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (const int query = top + lane_row() + 8 * half; !OF_KEYS && query < s.queries)
                own[half] = global_at<const SgbQueryFacts>(facts_address({head, query}));
        kept_full().await(0);
        for_each_step([&](int, int row) {
            ring.await_full();
            begin_wgmma();
            start_multiplying(scores, 0);
            commit_wgmma();
            if constexpr (WITH_DS)
                start_multiplying(along, 1);
            commit_wgmma();
            if (is_plain(row))
                differentiate_plain();
            else
                differentiate(row);
            if constexpr (WITH_P) {
                pack(p, scores);
                start_adding(p_chains, p, stage() + TILE, GAP);
            }
            if constexpr (WITH_DS)
                start_adding(ds_chains, ds, stage(), GAP);
            commit_wgmma();
            await_wgmma<0>();
            if constexpr (WITH_DS)
                settle(ds_chains);
            if constexpr (WITH_P)
                settle(p_chains);
            if (OF_KEYS || elected()) // every lane has read facts, which cp.async refills
                ring.empty().arrive();
        });
        store(0);
        store(1);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS + 128, 1)
    SGB_KERNEL(const __grid_constant__ SgbTmaOnlineArgs all) {
    const int warp = warp_index();
    if (threadIdx.x == 0) {
        Block::kept_full().init(2);
        Block::landed().init(1);
    }
    Ring<SGB_STAGES>{shared_start()}.init(OF_KEYS ? 34 : 2, OF_KEYS ? THREADS : SGB_WARPS);
    __syncthreads();
    pdl_wait();
    if (const Block block(all.args); block.top >= block.kept_rows())
        return;
    if (warp >= SGB_WARPS) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp == SGB_WARPS)
            Block(all.args).produce(all);
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        if constexpr (!OF_KEYS || ATOMS <= 2)
            Consumer<true, OF_KEYS>(all.args).work();
        else if (blockIdx.y == 0)
            Consumer<true, false>(all.args).work();
        else
            Consumer<false, true>(all.args).work();
    }
}
