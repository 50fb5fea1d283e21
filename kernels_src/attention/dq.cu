// The gradients of the queries and of the bias. A block keeps ROWS rows of q and dout, and
// streams their keys and values past them.
#include "attention/tiles.cuh"

constexpr int STAGES_AT = 2 * KEPT_BYTES, STAGE_BYTES = 2 * STREAMED_BYTES;
static_assert(STAGES_AT + SGB_STAGES * STAGE_BYTES == SGB_SHARED_BYTES, "the planner must reserve the tiles");

constexpr bool HOLDS = !SGB_SCALAR && SGB_HEAD_DIM <= 128;

struct Keys {
    int first, end;
    SGB_METHOD bool valid() const { return first < end; }
};

struct QueryGradient {
    const SgbAttentionArgs &args;
    const Unit &unit;
    const Turn &turn;
    SgbQueryFacts facts[2] = {};
    bool taken[2], plain = true;
    Outputs chains = {};
    Kept<HOLDS> q = {shared_start()}, dout = {shared_start() + KEPT_BYTES};

    SGB_METHOD SgbRow row(int half) const { return unit.row(args, lane_row() + 8 * half); }

    SGB_METHOD QueryGradient(const SgbAttentionArgs &arguments, const Unit &own, const Turn &now)
        : args(arguments), unit(own), turn(now) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const bool exists = unit.has_row(args, lane_row() + 8 * half);
            if (exists)
                facts[half] = (&global_at<const SgbQueryFacts>(
                    args.facts))[sgb_row_number(&args, &unit.sequence, row(half))];
            taken[half] = turn.takes(facts[half].visible) && exists;
            plain = plain && facts[half].visible.plain && !sgb_is_far(facts[half].maximum);
        }
        plain = plain && !sgb_changes_scores(&args) && args.dropout == 0.0F && !args.dmask.base;
    }

    // `along` becomes ds.
    SGB_METHOD void differentiate(Scores &scores, Scores &along, int first) const {
        if (__all_sync(~0U, plain && first >= sgb_max(facts[0].visible.first, facts[1].visible.first) &&
                                first + STEP <= sgb_min(facts[0].visible.end, facts[1].visible.end))) {
#pragma unroll
            for (int i = 0; i < STEP / 2; i++)
                along[i / 4][i % 4] = sgb_plain_terms(ON_GRID, &facts[i / 2 % 2], sgb_exponent_scale(&args),
                                                      scores[i / 4][i % 4], along[i / 4][i % 4])
                                          .ds;
            return;
        }
        const SgbScoring scoring = sgb_scoring(&args);
        const float dropout_scale = sgb_dropout_scale(&args);
        const uint64_t dropped = dropped_bits<false>(args, [&](SgbDraws *draws, int half, int column) {
            return sgb_is_dropped(&args, draws, &unit.sequence, row(half), turn.origin, first + column);
        });
        differentiate_each(scores, along, [&](int bit, int half, int column, float chain, float product) {
            const int key = first + column;
            const SgbScore score =
                sgb_score(&args, &scoring, &unit.sequence, row(half), &facts[half].visible, key, chain);
            const SgbTerms terms = sgb_terms(&args, ON_GRID, &facts[half], score, product,
                                             (int)(dropped >> bit & 1), dropout_scale);
            if (args.dmask.base && blockIdx.z == 0 && !score.masked)
                global_at<float>(sgb_row_address(&args.dmask, &unit.sequence, row(half)) + 4LL * key) =
                    terms.dbias;
            return terms;
        });
    }

    SGB_METHOD void run() {
        const auto tile = [](int stage) { return shared_start() + STAGES_AT + stage * STAGE_BYTES; };
        const KeyLoader<STEP> loader(args, unit);
        q.hold();
        dout.hold();
        stream(
            Keys{sgb_block_start(turn.first, turn.origin, STEP), turn.end},
            [](Keys keys) {
                return Keys{keys.first + STEP, keys.end};
            },
            [&](int stage, Keys keys) {
                loader.load(tile(stage), false, keys.first);
                loader.load(tile(stage) + STREAMED_BYTES, true, keys.first);
            },
            [&](int stage, Keys keys) {
                Scores scores, along;
                multiply_rows<FORMAT>(scores, q, tile(stage));
                multiply_rows<FORMAT>(along, dout, tile(stage) + STREAMED_BYTES);
                differentiate(scores, along, keys.first);
                add_weighted<FORMAT>(chains, along, tile(stage));
            });
        store(0);
        store(1);
    }

    SGB_METHOD void store(int half) const {
        if (taken[half])
            store_outputs(SGB_SCALAR ? args.type : FORMAT,
                          sgb_row_address(&args.dq, &unit.sequence, row(half)), args.head_dim, chains, half,
                          args.scale);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbAttentionArgs args) {
    pdl_wait();
    const Unit unit(args, true);
    if (!unit.has_row(args, 0))
        return;
    load_unit_rows(args, shared_start(), args.q, args.head_dim, unit);
    load_unit_rows(args, shared_start() + KEPT_BYTES, args.dout, args.v_head_dim, unit);
    await_tiles();
    for (Turn turn; turn.advance(args, unit);)
        QueryGradient(args, unit, turn).run();
}
