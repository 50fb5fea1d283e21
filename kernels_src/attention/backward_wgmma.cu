// The backward pass of attention on Hopper. A block keeps 128 rows of two tensors and streams
// the other two past them. The first blocks are OF_KEYS: they keep k and v against q and dout, for dk and dv.
// They also store ds, if dq_wgmma.cu follows. Otherwise the rest do the reverse, for dq.
// Wide dk and dv do not fit in registers together, and get a block each.
#include "attention/hopper.cuh"

constexpr int KEPT_GAP = ROWS * 128, KEPT_TILE = ATOMS * KEPT_GAP, STAGES_AT = 2 * KEPT_TILE;
constexpr int BARRIERS_AT = SGB_SHARED_BYTES - 256, KEY_SIDES = ATOMS > 2 ? 2 : 1;
// Dropout's bits, in 16 for each thread. Steps take two such arrays in turn.
constexpr int SWAPPED_AT = BARRIERS_AT - SGB_OPTIONS * 4 * THREADS;
static_assert(!SGB_OPTIONS || (SGB_DKV_STAGES % 2 == 0 && SGB_DKV_STEP <= 64 && STEP <= 64));

// The facts of streamed queries that a stage holds, each as an array. They are adjacent in SgbQueryFacts too.
enum { MAXIMUM, NORMALISER, DELTA, FACTS };

template <bool OF_KEYS>
struct Block {
    static constexpr int COUNT = OF_KEYS ? SGB_DKV_STEP : STEP;
    // NOLINTNEXTLINE(bugprone-branch-clone): some variants have as many of each
    static constexpr int STAGES = OF_KEYS ? SGB_DKV_STAGES : SGB_STAGES;
    static constexpr int GAP = COUNT * 128, TILE = ATOMS * GAP, FACTS_AT = STAGES_AT + STAGES * 2 * TILE;
    static_assert(FACTS_AT + OF_KEYS * STAGES * FACTS * COUNT * 4 <= SWAPPED_AT,
                  "the planner must reserve them");

    const SgbTmaAttentionArgs &all;
    const SgbAttentionArgs &args = all.args;
    SgbSequence s;
    int first_head, heads, top; // the heads of the queries, which it takes in turn; and the first kept row
    int low, high;              // kept row i meets the streamed rows from low + i to before high + i
    Ring<STAGES> ring = first_ring();

    // The longest tiles come first.
    SGB_METHOD explicit Block(const SgbTmaAttentionArgs &given)
        : all(given), heads(OF_KEYS ? (int)args.group.value : 1) {
        const int index = OF_KEYS ? (int)blockIdx.x / KEY_SIDES : (int)blockIdx.x - all.key_blocks;
        const int across = args.heads / heads, units = OF_KEYS ? all.units : args.batch * across,
                  unit = all.first_unit + index % units;
        s = sgb_sequence(&args, unit / across);
        first_head = unit % across * heads;
        top = ROWS * (OF_KEYS ? index / units : ceil_div(args.queries, ROWS) - 1 - index / units);
        low = OF_KEYS ? top - s.diagonal - args.lookahead : top + s.diagonal - args.window + 1;
        high = OF_KEYS ? top - s.diagonal + args.window : top + s.diagonal + args.lookahead + 1;
    }

    SGB_METHOD bool stores() const { return OF_KEYS && SGB_MAY_STORE && all.stored; }
    SGB_METHOD int kept_rows() const { return OF_KEYS ? s.keys : s.queries; }
    SGB_METHOD int streamed_rows() const { return OF_KEYS ? s.queries : s.keys; }
    SGB_METHOD int kv_head(int head) const { return (int)sgb_divide(head, &args.group); }
    SGB_METHOD uint32_t stage() const { return shared_start() + STAGES_AT + ring.stage * 2 * TILE; }
    SGB_METHOD uint32_t facts(int kind, int column) const {
        return shared_start() + FACTS_AT + ((ring.stage * FACTS + kind) * COUNT + column) * 4;
    }
    SGB_INLINE Barrier landed() { return {shared_start() + BARRIERS_AT}; }
    SGB_INLINE Barrier kept_full() { return {shared_start() + BARRIERS_AT + 8}; }
    SGB_INLINE Ring<STAGES> first_ring() { return {shared_start() + BARRIERS_AT + 16}; }

    SGB_METHOD const SgbQueryFacts &facts_of(SgbRow row) const {
        return (&global_at<const SgbQueryFacts>(args.facts))[sgb_row_number(&args, &s, row)];
    }

    SGB_INLINE void init() {
        if (threadIdx.x == 0) {
            landed().init(1);
            kept_full().init(2);
        }
        first_ring().init(OF_KEYS ? 34 : 2, OF_KEYS ? THREADS : SGB_WARPS);
    }

    // Calls body(head, row) for each step of the streamed rows. Stored tiles are written whole.
    template <class Body>
    SGB_METHOD void for_each_step(Body body) {
        const int whole = stores() ? 128 : 16,
                  end = sgb_min((high + ROWS + whole - 2) & -whole, streamed_rows());
#pragma unroll 1
        for (int head = first_head; head < first_head + heads; head++)
#pragma unroll 1
            for (int row = sgb_max(low, 0) & -whole; row < end; row += COUNT, ring.advance())
                body(head, row);
    }

    SGB_METHOD Source source(bool of_keys, int second, int head, int row) const {
        return of_keys ? key_source(second ? all.v : all.k, args, s, kv_head(head), row)
                       : query_source(second ? all.dout : all.q, args, s, {head, row});
    }

    SGB_METHOD void produce_tiles() {
        Feeder feeder(landed(), args);
#pragma unroll 1
        for (int i = 0; i < 2; i++)
            feeder.feed<ROWS>(kept_full(), shared_start() + i * KEPT_TILE, KEPT_GAP,
                              source(OF_KEYS, i, first_head, top), ROWS);
        for_each_step([&](int head, int row) {
            ring.await_empty();
#pragma unroll 1
            for (int i = 0; i < 2; i++)
                feeder.feed<COUNT>(ring.full(), stage() + i * TILE, GAP, source(!OF_KEYS, i, head, row),
                                   streamed_rows() - row);
        });
    }

    // Queries past the end repeat the last.
    SGB_METHOD void produce_facts() {
        for_each_step([&](int head, int row) {
            ring.await_empty();
#pragma unroll 1
            for (int column = (int)lane_index(); column < COUNT; column += 32) {
                const float *from = &facts_of({head, sgb_min(row + column, s.queries - 1)}).maximum;
#pragma unroll
                for (int kind = 0; kind < FACTS; kind++)
                    copy_async_padded<4>(facts(kind, column), (uint64_t)(from + kind), 4);
            }
            ring.full().arrive_after_copies();
        });
        commit_copies();
        await_copies<0>();
    }
};

// It sums ds's chains, which are dq or dk, and p's, which are dv.
template <bool OF_KEYS, bool WITH_DS, bool WITH_P>
struct Consumer : Block<OF_KEYS> {
    using Base = Block<OF_KEYS>;
    using Base::all, Base::args, Base::s, Base::top, Base::ring, Base::stage, Base::COUNT, Base::GAP,
        Base::TILE;
    float ds_chains[SGB_HEAD_DIM / 2] = {}, p_chains[SGB_HEAD_DIM / 2] = {};
    float scores[COUNT / 2] = {}, along[COUNT / 2] = {};
    uint32_t p[COUNT / 4], ds[COUNT / 4];
    SgbQueryFacts own[2] = {}; // of the lane's kept queries

    SGB_METHOD explicit Consumer(const Base &block) : Base(block) {}

    // The kept rows stay in shared memory. Held in registers, CUDA 13.0's assembler let p and ds overwrite
    // them.
    SGB_METHOD void start_multiplying(float (&sums)[COUNT / 2], int tensor) const {
        const uint32_t rows = shared_start() + tensor * KEPT_TILE + warp_index() / 4 * 64 * 128;
        const uint64_t a = matrix_descriptor<128>(rows, 16),
                       b = matrix_descriptor<128>(stage() + tensor * TILE, 16);
#pragma unroll
        for (int step = 0; step < SGB_HEAD_DIM / 16; step++)
            wgmma<FORMAT, SGB_K_MAJOR, SGB_K_MAJOR>(
                sums, moved_descriptor(a, step / 4 * KEPT_GAP + step % 4 * 32),
                moved_descriptor(b, step / 4 * GAP + step % 4 * 32), step);
        commit_wgmma();
    }

    // Of the query of scores[i]. What is not used is not loaded.
    SGB_METHOD SgbQueryFacts facts_at(int i) const {
        const auto fact = [&](int kind) {
            const uint32_t first = opaque(this->facts(0, lane_column())); // or each address takes a register
            return shared_at<const Vector<float, 2>>(first + 4 * (kind * COUNT + i / 4 * 8)).at[i % 2];
        };
        return OF_KEYS ? SgbQueryFacts{{}, fact(MAXIMUM), fact(NORMALISER), fact(DELTA)} : own[i / 2 % 2];
    }

    SGB_METHOD bool maxima_are_near() const {
        bool near = true;
#pragma unroll
        for (int i = 0; i < (OF_KEYS ? ceil_div(COUNT, 32) : 2); i++) {
            const float maximum =
                OF_KEYS ? shared_at<float>(this->facts(MAXIMUM, (32 * i + (int)lane_index()) % COUNT))
                        : own[i].maximum;
            near &= sgb_near_maximum(maximum) == maximum;
        }
        return __all_sync(~0U, near);
    }

    // Zeros the terms of queries and keys that do not meet, or that lie past their sequence's end.
    SGB_METHOD void hide(float (&terms)[COUNT / 2], int row) const {
        const int warp_top = (int)(SGB_OPTIONS ? thread_index() : threadIdx.x) / 32 * 16;
        rarely(row < this->low + warp_top + 15 || (this->stores() && top + warp_top + 16 > s.keys) ||
                   row + COUNT > sgb_min(this->high + warp_top, this->streamed_rows()),
               [&](int zero) {
                   const int first = row + lane_column() + zero;
#pragma unroll
                   for (int i = 0; i < COUNT / 2; i++) {
                       const int index = lane_row() + i / 2 % 2 * 8, column = i / 4 * 8 + i % 2;
                       if (column < this->low + index - first || (OF_KEYS && top + index >= s.keys) ||
                           column >= sgb_min(this->high + index, this->streamed_rows()) - first)
                           terms[i] = 0.0F;
                   }
               });
    }

    SGB_METHOD void find_probabilities(bool near) {
        const float c = sgb_exponent_scale(&args);
        if (near) {
#pragma unroll
            for (int i = 0; i < COUNT / 2; i++)
                scores[i] =
                    sgb_probability(ON_GRID, scores[i], c, facts_at(i).maximum, facts_at(i).normaliser);
        } else {
#pragma unroll
            for (int i = 0; i < COUNT / 2; i++) {
                const SgbQueryFacts facts = facts_at(i);
                scores[i] = sgb_far_probability(ON_GRID, &facts, c, scores[i]);
            }
        }
    }

    // Bit 16 (i % 2) + place_of(i) of a mask is set if scores[i] is kept.
    SGB_INLINE int place_of(int i) {
        return OF_KEYS ? i / (COUNT / 4) * 8 + i % (COUNT / 4) / 2 : i / 2;
    }

    // Half of each draw is for keys of another step or place.
    SGB_METHOD uint32_t draw_for_queries(const Dropout &dropout, int head, int row) const {
        const int own = (int)pinned(lane_row()); // so that nothing is hoisted
        uint32_t mask = 0;
#pragma unroll(SGB_HEAD_DIM > 64 ? 2 : 4)
        for (int i = 0; i < COUNT / 8; i++) {
            const int key = row + i / 2 * 16 + lane_column();
            const SgbWords drawn = dropout.draw(s, {head, top + own + i % 2 * 8}, key);
#pragma unroll
            for (int j = 0; j < 2; j++)
                mask |= (dropout.keeps(key & 16 ? drawn.at[2 + j] : drawn.at[j]) & PAIR_SIGNS) >>
                        (15 - (i / 2 * 4 + 2 * j + i % 2));
        }
        return mask;
    }

    // A draw's eight keys lie in two neighbouring rows of two neighbouring warps. Each of those four lanes
    // draws for a quarter of their queries. The warps swap through shared memory, and then the rows swap.
    SGB_METHOD uint32_t draw_for_keys(const Dropout &dropout, int head, int row) const {
        const uint32_t thread = thread_index(), second = thread / 32 % 2, odd = thread / 4 % 2;
        const int key = top + (int)(thread / 32 * 16 + thread % 32 / 4);
        const int first = row + (int)(second * COUNT / 2 + thread % 4 * 2 + odd);
        uint32_t bits = 0; // in bytes: for the even row of each warp, and then for the odd one
#pragma unroll(SGB_HEAD_DIM > 64 ? 2 : 4)
        for (int i = 0; i < COUNT / 16; i++) {
            const SgbWords drawn = dropout.draw(s, {head, first + 8 * i}, key);
#pragma unroll
            for (int j = 0; j < 4; j++)
                bits |= (dropout.keeps(drawn.at[j]) & PAIR_SIGNS) >> (15 - (j / 2 * 8 + 2 * i + j % 2));
        }
        const uint32_t swapped = shared_start() + SWAPPED_AT + ring.stage % 2 * 2 * THREADS;
        shared_at<uint16_t>(swapped + 2 * thread) = (uint16_t)permuted(bits, 0, second ? 0x20 : 0x31);
        NamedBarrier<64>{1 + (int)thread / 64}.sync();
        bits = permuted(bits, shared_at<uint16_t>(swapped + 2 * (thread ^ 32)), second ? 0x3514 : 0x5240);
        return permuted(bits, __shfl_xor_sync(~0U, bits, 4), odd ? 0x3276 : 0x5410);
    }

    // `scores` becomes p and `along` becomes ds, with dropout and a soft cap.
    SGB_METHOD void find_terms(int head, int row, bool near) {
        uint32_t mask = ~0U;
        if (sgb_dropout_threshold(&args))
            mask = OF_KEYS ? draw_for_keys(Dropout(args), head, row)
                           : draw_for_queries(Dropout(args), head, row);
        const float scale = sgb_dropout_scale(&args);
        const auto is_dropped = [&](int i) { return (mask & 1U << (i % 2 * 16 + place_of(i))) == 0; };
        await_wgmma<0>();
        settle(scores);
        settle(along);
        if (args.softcap != 0.0F) {
            const SgbScoring scoring = sgb_scoring(&args);
#pragma unroll
            for (int first = 0; first < COUNT / 2; first += 8)
                rarely(true,
                       [&](int) { // without branches, the assembler starts on so many at once that they spill
#pragma unroll
                           for (int i = first; i < first + 8; i++) {
                               const SgbQueryFacts facts = facts_at(i);
                               const SgbTerms terms =
                                   sgb_terms(&args, ON_GRID, &facts, sgb_capped(&scoring, {scores[i]}),
                                             along[i], is_dropped(i), scale);
                               scores[i] = terms.p;
                               along[i] = WITH_DS ? terms.ds : 0.0F;
                           }
                       });
            return;
        }
        find_probabilities(near);
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            const SgbQueryFacts facts = facts_at(i);
            along[i] =
                WITH_DS ? sgb_score_term(&facts, scores[i], is_dropped(i) ? 0.0F : along[i] * scale) : 0.0F;
            scores[i] = is_dropped(i) ? 0.0F : scores[i];
        }
    }

    // A lane's eight queries of an atom go side by side, which only permutes the rows of dq.
    SGB_METHOD void store_ds(int head, int row) const {
        const int number = s.number * args.heads + head - all.first_unit * this->heads;
        const uint32_t thread = thread_index(), key = thread / 32 * 16 + thread % 32 / 4;
        const uint32_t own = key / 64 * STORED_HALF + swizzled<64>((int)key % 64, (int)thread % 4 * 16);
        const uint64_t to = stored_tile(all, number, row, top) + ((uint32_t)row / 32 % 4 * STORED_ATOM + own);
        static_assert(!SGB_MAY_STORE || !OF_KEYS || 128 % COUNT == 0, "a step lies in one tile");
#pragma unroll
        for (int atom = 0; atom < COUNT / 32; atom++) {
            const uint32_t *words = ds + 8 * atom;
#pragma unroll
            for (int half = 0; half < 2; half++)
                if (atom == 0 || row + 32 * atom < s.queries)
                    global_at<Chunk>(to + atom * STORED_ATOM + half * 8 * 64) = {
                        {words[half], words[2 + half], words[4 + half], words[6 + half]}};
        }
    }

    // Without options, `scores` becomes p while `along` is being multiplied, and that becomes ds while p's
    // chains are.
    SGB_METHOD void step(int head, int row) {
        ring.await_full();
        begin_wgmma();
        start_multiplying(scores, 0);
        if constexpr (WITH_DS)
            start_multiplying(along, 1);
        const bool near = maxima_are_near();
        if constexpr (SGB_OPTIONS) {
            find_terms(head, row, near);
        } else {
            await_wgmma<WITH_DS>();
            settle(scores);
            find_probabilities(near);
        }
        if constexpr (WITH_P) {
            hide(scores, row);
            pack(p, scores);
            start_adding(p_chains, p, stage() + TILE, GAP);
            commit_wgmma();
        }
        if constexpr (WITH_DS && !SGB_OPTIONS) {
            settle(scores);
            await_wgmma<WITH_P>();
            settle(along);
#pragma unroll
            for (int i = 0; i < COUNT / 2; i++) {
                const SgbQueryFacts facts = facts_at(i);
                along[i] = sgb_score_term(&facts, scores[i], along[i]);
            }
        }
        if constexpr (WITH_DS) {
            hide(along, row);
            pack(ds, along);
            start_adding(ds_chains, ds, stage(), GAP);
            commit_wgmma();
            if (this->stores())
                store_ds(head, row);
        }
        await_wgmma<0>();
        if constexpr (WITH_DS)
            settle(ds_chains);
        if constexpr (WITH_P)
            settle(p_chains);
        if (OF_KEYS || elected()) // every lane has read facts, which cp.async refills
            ring.empty().arrive();
    }

    SGB_METHOD void store(int head) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = top + lane_row() + 8 * half;
            const auto write = [&](const SgbHeadsView &view, int width, const auto &chains, float factor) {
                store_row(
                    sgb_element_of(&view, s.number, head, (OF_KEYS ? s.first_key : s.first_query) + row),
                    row < this->kept_rows() ? width : 0, chains, half, factor);
            };
            if constexpr (WITH_DS)
                write(OF_KEYS ? args.dk : args.dq, args.head_dim, ds_chains, args.scale);
            if constexpr (WITH_P)
                write(args.dv, args.v_head_dim, p_chains, SGB_OPTIONS ? sgb_dropout_scale(&args) : 1.0F);
        }
    }

    SGB_METHOD void work() {
#pragma unroll
        for (int half = 0; half < (OF_KEYS ? 0 : 2); half++)
            own[half] =
                this->facts_of({this->first_head, sgb_min(top + lane_row() + 8 * half, s.queries - 1)});
        Base::kept_full().await(0);
        this->for_each_step([&](int head, int row) { step(head, row); });
        store(OF_KEYS ? this->kv_head(this->first_head) : this->first_head);
    }
};

template <bool OF_KEYS>
SGB_INLINE void produce(const SgbTmaAttentionArgs &all, int warp) {
    Block<OF_KEYS> block(all);
    if (block.top >= block.kept_rows())
        return;
    if (warp == 0)
        block.produce_tiles();
    else if (OF_KEYS && warp == 1)
        block.produce_facts();
}

template <bool OF_KEYS, bool WITH_DS, bool WITH_P>
SGB_INLINE void consume(const SgbTmaAttentionArgs &all) {
    if (const Block<OF_KEYS> block(all); block.top < block.kept_rows())
        Consumer<OF_KEYS, WITH_DS, WITH_P>(block).work();
}

extern "C" __global__ void __launch_bounds__(THREADS + 128, 1)
    SGB_KERNEL(const __grid_constant__ SgbTmaAttentionArgs all) {
    const int warp = warp_index();
    const bool of_keys = (int)blockIdx.x < all.key_blocks;
    if (of_keys)
        Block<true>::init();
    else
        Block<false>::init();
    __syncthreads();
    pdl_wait();
    if (warp >= SGB_WARPS) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (of_keys)
            produce<true>(all, warp - SGB_WARPS);
        else
            produce<false>(all, warp - SGB_WARPS);
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        if (!of_keys)
            consume<false, true, false>(all);
        else if (KEY_SIDES == 1 || blockIdx.x % 2 == 0)
            consume<true, true, KEY_SIDES == 1>(all);
        else if constexpr (KEY_SIDES == 2)
            consume<true, false, true>(all);
    }
}
