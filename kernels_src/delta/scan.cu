// Takes a head's state through a sequence's chunks. Each of GROUPS warpgroups has one slice of the values,
// and one more fills the stages and stores the results.
//
// Everything is transposed, with a value in each row. Each product's result is then the next one's left
// operand, so the state and the chunk's r and u never leave the registers.
#include "arch/ring.cuh"
#include "delta/squares.cuh"

constexpr int ATOMS = SGB_ATOMS, GROUPS = SGB_GROUPS;
constexpr bool IS_DELTA = SGB_IS_DELTA;

// The backward pass runs the forward one again to save its states, beside its own scan.
enum Direction { FORWARD, SAVING, REVERSE };

struct Stage {
    static constexpr int BYTES = (2 * ATOMS + GROUPS + 1 + IS_DELTA) * SQUARE + FACTOR_BYTES;
    uint32_t k;

    SGB_METHOD uint32_t q() const { return k + ATOMS * SQUARE; }
    SGB_METHOD uint32_t values(int group) const { return q() + (ATOMS + group) * SQUARE; } // and then results
    SGB_METHOD Saved p() const { return {values(GROUPS)}; }
    SGB_METHOD Saved t() const { return {values(GROUPS + 1)}; }
    SGB_METHOD uint32_t factors() const { return k + BYTES - FACTOR_BYTES; }
};
static_assert(Stage::BYTES == SGB_SHARED_BYTES);

SGB_INLINE bool is_whole(SgbChunk chunk) {
    return chunk.first == 0 && chunk.end == SGB_SIDE;
}

using State = Sums[ATOMS];

template <Direction DIRECTION>
struct Scan {
    const SgbScanArgs &maps;
    const SgbDeltaArgs &args;
    Ring<> ring;
    SgbSpan span;
    int head, first_slice, first_tile, count;

    SGB_METHOD Stage stage() const { return {shared_start() + ring.stage * Stage::BYTES}; }
    SGB_METHOD SgbChunk chunk(int turn) const {
        return sgb_chunk(span, first_tile, DIRECTION == REVERSE ? count - 1 - turn : turn);
    }

    SGB_METHOD void fetch_prepared(Stage to, SgbChunk c) const {
        const uint64_t prepared = sgb_prepared_at(&args, c.tile, head);
        fetch_saved<FACTOR_BYTES>(to.factors(), prepared, ring.full());
        if (DIRECTION != SAVING)
            fetch_saved<SQUARE>(to.p().start, prepared + FACTOR_BYTES, ring.full());
        if (IS_DELTA)
            fetch_saved<SQUARE>(to.t().start, prepared + FACTOR_BYTES + SQUARE, ring.full());
    }

    // TMA takes the keys and queries of a whole chunk.
    SGB_METHOD void fetch_all_but_values(Stage to, SgbChunk c) const {
        constexpr bool HAS_Q = DIRECTION != SAVING;
#if SGB_ON_WGMMA
        if (warp_index() % 4 == 0) {
            fence_for_async();
            if (elected()) {
                ring.full().expect(FACTOR_BYTES +
                                   (HAS_Q + IS_DELTA + is_whole(c) * (1 + HAS_Q) * ATOMS) * SQUARE);
#pragma unroll
                for (int i = 0; i < (1 + HAS_Q) * ATOMS; i++)
                    if (is_whole(c))
                        Box<3>{i < ATOMS ? &maps.k : &maps.q,
                               {i % ATOMS * SGB_SIDE, head / args.group, c.token}}
                            .load(to.k + i * SQUARE, ring.full());
                fetch_prepared(to, c);
            }
            __syncwarp();
        }
        if (is_whole(c))
            return;
#else
        fetch_prepared(to, c);
#endif
        fetch<ATOMS>(to.k, sgb_key_rows(&args, c, head), 0, args.key_dim, args.k.base);
        if (HAS_Q)
            fetch<ATOMS>(to.q(), sgb_chunk_rows(&args.q, c, head / args.group, 0), 0, args.key_dim,
                         args.k.base);
    }

    SGB_METHOD void produce() {
        const int first = first_slice * SGB_SIDE;
#pragma unroll 1
        for (int turn = 0; turn < count + ring.stages(); turn++, ring.advance()) {
            ring.await_empty();
            if (turn < count)
                fetch_all_but_values(stage(), chunk(turn));
            if (DIRECTION != SAVING && turn >= ring.stages())
#pragma unroll
                for (int group = 0; group < GROUPS; group++)
                    deliver(stage().values(group),
                            sgb_chunk_rows(&args.out, chunk(turn - ring.stages()), head, 0),
                            first + group * SGB_SIDE, args.value_dim);
            if (turn < count) {
                fetch<GROUPS>(stage().values(0),
                              DIRECTION == REVERSE ? sgb_chunk_rows(&args.dout, chunk(turn), head, 0)
                                                   : sgb_value_rows(&args, chunk(turn), head),
                              first, args.value_dim, args.prepared);
                ring.full().arrive_after_copies();
            }
        }
    }

    // Starts the rounded state's products with the keys and then the queries, saves it if that is wanted, and
    // decays the state. A state of four atoms leaves registers for only one rounded atom.
    template <bool WITH_KEYS, bool WITH_QUERIES>
    SGB_METHOD void recall(State &state, Sums &by_keys, Sums &by_queries, uint64_t saved) const {
        constexpr int AT_ONCE = ATOMS == 2 ? 2 : 1;
        const Stage from = stage();
        const float decay = sgb_state_decay(&shared_at<SgbFactors>(from.factors()));
#pragma unroll
        for (int first = 0; first < ATOMS; first += AT_ONCE) {
            Pairs copy[AT_ONCE];
            const auto project = [&](Sums &sums, uint32_t squares) {
                start(
                    [&] {
#pragma unroll
                        for (int i = 0; i < AT_ONCE; i++)
                            multiply<FLIPPED>(sums, copy[i], squares + (first + i) * SQUARE, first + i);
                    },
                    sums);
            };
            if (first)
                finish(by_keys, by_queries);
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                round_all(copy[i], state[first + i]);
                scale_all(state[first + i], decay);
                hold(copy[i], state[first + i]);
            }
            if (WITH_KEYS)
                project(by_keys, from.k);
            if (WITH_QUERIES)
                project(by_queries, from.q());
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                if (DIRECTION != FORWARD)
                    save(saved + (1 + first + i) * SQUARE, copy[i]);
            }
        }
    }

    // state += weights times the squares' rows.
    SGB_INLINE void absorb(State &state, Pairs &weights, uint32_t squares) {
#pragma unroll
        for (int atom = 0; atom < ATOMS; atom++)
            multiply<AS_IT_LIES>(state[atom], weights, squares + atom * SQUARE, true);
    }

    SGB_INLINE void hold_all(State &state) {
#pragma unroll
        for (Sums &each : state)
            hold(each);
    }

    // Leaves the call's rows of r or u in the open chunk. A warp turns its own values, where v has lain.
    SGB_METHOD void keep_open(const Pairs &pairs, SgbChunk c, int group, int offset) const {
        const uint32_t square = stage().values(group), id = thread_index() % 128;
        const int column = (int)(id / 32 * 16 + id % 2 * 8),
                  value = (first_slice + group) * SGB_SIDE + column;
        write<FLIPPED>(square, pairs);
        __syncwarp();
#pragma unroll 1
        for (int i = c.first + (int)(id % 32 / 2); i < c.end && value < args.value_dim; i += 16)
            global_at<Chunk>(sgb_head_state(&args, c.state, head) + offset +
                             2 * (i * args.value_dim + value)) = shared_at<Chunk>(square + place(i, column));
        __syncwarp();
    }

    SGB_METHOD void go_forward(State &state, SgbChunk c, int group, uint64_t saved) const {
        constexpr bool HAS_OUT = DIRECTION == FORWARD;
        const Stage from = stage();
        const SgbFactors &f = shared_at<SgbFactors>(from.factors());
        const bool stays_open = HAS_OUT && c.state && c.end < SGB_SIDE;
        Sums sums = {}, out = {};
        Pairs r, u, w;
        recall<IS_DELTA, HAS_OUT>(state, sums, out, saved);
        read<FLIPPED>(r, from.values(group));
        if constexpr (IS_DELTA) {
            finish<HAS_OUT>(sums);
            for_each_pair([&](int m) {
                const Two v = widened(r[m]), beta = across(f.betas, m), decay = across(f.decays, m);
                r[m] = rounded(sgb_residual(beta.low, v.low, decay.low, sums[2 * m]),
                               sgb_residual(beta.high, v.high, decay.high, sums[2 * m + 1]));
            });
            start<AS_IT_LIES>(sums, r, from.t(), false);
        } else {
            scale_columns(u, r, f.betas);
        }
        if constexpr (HAS_OUT) {
            finish<IS_DELTA>(out);
            scale_columns(out, f.decays);
        }
        if constexpr (IS_DELTA) {
            finish(sums, r);
            round_all(u, sums);
            if (stays_open)
                keep_open(r, c, group, args.layout.r);
        }
        if (stays_open)
            keep_open(u, c, group, args.layout.u);
        if constexpr (HAS_OUT)
            start<FLIPPED>(out, u, from.p(), true);
        else
            save(saved, u);
        scale_columns(w, u, f.tails);
        hold_all(state);
        start([&] { absorb(state, w, from.k); }, w);
        if constexpr (HAS_OUT) {
            finish<1>(out, u);
            round_results(u, out, args.scale);
            write<FLIPPED>(from.values(group), u);
        }
        finish(w);
        hold_all(state);
    }

    SGB_METHOD void go_back(State &state, int group, uint64_t saved) const {
        const Stage from = stage();
        const SgbFactors &f = shared_at<SgbFactors>(from.factors());
        Sums sums = {}, unused = {};
        Pairs dout, dr;
        recall<true, false>(state, sums, unused, saved);
        read<FLIPPED>(dout, from.values(group));
        finish(sums);
        scale_columns(sums, f.tails);
        start<AS_IT_LIES>(sums, dout, from.p(), true);
        finish(sums, dout);
        if constexpr (IS_DELTA) {
            round_all(dr, sums);
            start<FLIPPED>(sums, dr, from.t(), false);
        }
        scale_columns(dout, dout, f.decays);
        hold_all(state);
        start([&] { absorb(state, dout, from.q()); }, dout);
        if constexpr (IS_DELTA)
            finish<1>(sums, dr);
        Pairs results;
        round_all(results, sums);
        scale_columns(sums, f.betas);
        if constexpr (IS_DELTA) {
            for_each_pair([&](int m) {
                dr[m] = rounded(sums[2 * m] * -across(f.decays, m).low,
                                sums[2 * m + 1] * -across(f.decays, m).high);
            });
            start([&] { absorb(state, dr, from.k); }, dr);
        }
        save(saved, results);
        round_results(results, sums, args.scale);
        write<FLIPPED>(from.values(group), results);
        finish(dout);
        hold_all(state);
    }

    SGB_METHOD void consume(int group) {
        const int slice = first_slice + group;
        State state = {};
#pragma unroll
        for (int atom = 0; atom < ATOMS; atom++)
            if (DIRECTION == FORWARD && span.position >= SGB_SIDE)
                load_state(state[atom], args, sgb_head_state(&args, span.state, head), slice, atom);
#pragma unroll 1
        for (int turn = 0; turn < count; turn++, ring.advance()) {
            const uint64_t saved = sgb_saved_at(&args, chunk(turn).tile, head, slice, DIRECTION == REVERSE);
            ring.await_full();
            if (!is_whole(chunk(turn)))
                fence_for_async();
            if constexpr (DIRECTION == REVERSE)
                go_back(state, group, saved);
            else
                go_forward(state, chunk(turn), group, saved);
            __syncwarp();
            if (lane_index() == 0)
                ring.empty().arrive();
        }
#pragma unroll
        for (int atom = 0; atom < ATOMS; atom++)
            if (DIRECTION == FORWARD && span.state && sgb_closes_a_chunk(span))
                store_state(state[atom], args, sgb_head_state(&args, span.state, head), slice, atom);
    }
};

template <Direction DIRECTION>
SGB_INLINE void run(const SgbScanArgs &given, Ring<> ring, uint32_t unit) {
    const SgbDeltaArgs &args = given.delta;
    const uint32_t across = args.slices / GROUPS, sequence = unit / across / args.heads;
    const SgbSpan span = sgb_span(&args.sequences, (int)sequence);
    Scan<DIRECTION> scan = {given,
                            args,
                            ring,
                            span,
                            (int)(unit / across % args.heads),
                            (int)(unit % across) * GROUPS,
                            sgb_first_tile(&args, (int)sequence),
                            sgb_count_chunks(&args, span)};
    if (!scan.count)
        return;
    if (const int group = warp_index() / 4; group == GROUPS) {
        if constexpr (GROUPS > 1)
            shrink_registers<72>();
        scan.produce();
    } else {
        if constexpr (GROUPS > 1)
            grow_registers<216>();
        scan.consume(group);
    }
}

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), 1)
    SGB_KERNEL(const __grid_constant__ SgbScanArgs args) {
    const Ring<> ring = {shared_start() + args.delta.stages * Stage::BYTES, args.delta.stages};
    ring.init(128 + SGB_ON_WGMMA, 4 * GROUPS);
    __syncthreads();
    pdl_wait();
    if constexpr (!SGB_BACKWARD)
        run<FORWARD>(args, ring, blockIdx.x);
    else if (blockIdx.y == 0)
        run<REVERSE>(args, ring, blockIdx.x);
    else
        run<SAVING>(args, ring, blockIdx.x);
}
