// The gradients of the keys and values. A block keeps ROWS keys and values, and streams q
// and dout past them, one head after another. A step never crosses the start of a run.
#include "attention/tiles.cuh"

constexpr int STAGES_AT = 2 * KEPT_BYTES, STAGE_BYTES = 2 * STREAMED_BYTES;
static_assert(STAGES_AT + SGB_STAGES * STAGE_BYTES == SGB_SHARED_BYTES, "the planner must reserve the tiles");
static_assert(STEP <= 32 && 2 * STEP <= THREADS, "a lane looks at a query, and two threads load its facts");

// The two halves of a query's facts lie in the padding after its rows of q and dout.
SGB_INLINE uint32_t facts_at(uint32_t stage, int column, int half) {
    return stage + half * STREAMED_BYTES + (column + 1) * PITCH - sizeof(Chunk);
}

SGB_INLINE SgbQueryFacts read_facts(uint32_t stage, int column) {
    const Four rest = shared_at<Four>(facts_at(stage, column, 1));
    return {shared_at<SgbVisible>(facts_at(stage, column, 0)), rest.at[0], rest.at[1], rest.at[2]};
}

struct Queries {
    SgbRow first;
    int count;
    SGB_METHOD bool valid() const { return count > 0; }
};

struct KeyGradients {
    const SgbAttentionArgs &args;
    const Unit unit;
    int least, end; // of the queries that may see the tile
    Outputs dk = {}, dv = {};

    SGB_METHOD explicit KeyGradients(const SgbAttentionArgs &arguments) : args(arguments), unit(args, false) {
        const SgbSequence &s = unit.sequence;
        least = args.mask.base ? 0 : sgb_max(unit.top - s.diagonal - args.lookahead, 0) / 16 * 16;
        end = sgb_min(unit.top + ROWS - s.diagonal + args.window - 1, s.queries);
    }

    SGB_METHOD uint64_t facts_address(SgbRow row) const {
        return args.facts + sizeof(SgbQueryFacts) * sgb_row_number(&args, &unit.sequence, row);
    }

    // The next step from `row` on that has a term for the tile.
    SGB_METHOD Queries find(SgbRow row) const {
        Queries found = {row, 0};
#pragma unroll 1
        while (least < end && found.count == 0) {
            if (row.query >= end)
                row = {row.head + 1, least};
            if (row.head == (unit.kv_head + 1) * (int)args.group.value)
                break;
            int count = sgb_min(end - row.query, STEP);
            bool sees = true;
            if (args.mask.base) {
                const int lane = (int)lane_index();
                const auto facts = global_at<const SgbQueryFacts>(
                    facts_address({row.head, row.query + sgb_min(lane, count - 1)}));
                const uint32_t starts = __ballot_sync(~0U, lane > 0 && facts.starts_run);
                count = starts ? sgb_min(count, __ffs((int)starts) - 1) : count;
                sees = __any_sync(~0U, lane < count && facts.visible.first < unit.top + ROWS &&
                                           facts.visible.end > unit.top);
            }
            found = {row, sees ? count : 0};
            row.query += count;
        }
        return found;
    }

    SGB_METHOD void load(uint32_t stage, Queries step) const {
        const auto load_tile = [&](uint32_t tile, const SgbHeadsView &view, int width) {
            const uint64_t start = sgb_row_address(&view, &unit.sequence, step.first);
            if (__builtin_expect(step.count == STEP && copies_chunks(args), 1))
                SpacedRows(start, view.row, width).load<STEP>(tile, 0, view.row, width);
            else
                load_rows<STEP>(args, tile, width,
                                [&](int i) { return i < step.count ? start + i * view.row : 0; });
        };
        load_tile(stage, args.q, args.head_dim);
        load_tile(stage + STREAMED_BYTES, args.dout, args.v_head_dim);
        const bool exists = (int)threadIdx.x < 2 * step.count;
        if (threadIdx.x < 2 * STEP)
            copy_chunk_or_zeros(facts_at(stage, (int)threadIdx.x / 2, (int)threadIdx.x % 2),
                                facts_address(step.first) + (exists ? 16 * threadIdx.x : 0), exists);
    }

    // `scores` becomes p, and `along` ds.
    SGB_METHOD void differentiate(Scores &scores, Scores &along, uint32_t stage, Queries step) const {
        const int top = unit.top + (int)threadIdx.x / 32 * 16, key = unit.top + lane_row();
        const SgbQueryFacts sample = read_facts(stage, (int)lane_index() % STEP);
        if (__all_sync(~0U, !sgb_changes_scores(&args) && args.dropout == 0.0F && sample.visible.plain &&
                                sample.visible.first <= top && sample.visible.end >= top + 16 &&
                                !sgb_is_far(sample.maximum))) {
#pragma unroll
            for (int i = 0; i < STEP / 2; i++) {
                const SgbQueryFacts facts = read_facts(stage, i / 4 * 8 + lane_column() + i % 2);
                const SgbTerms terms = sgb_plain_terms(ON_GRID, &facts, sgb_exponent_scale(&args),
                                                       scores[i / 4][i % 4], along[i / 4][i % 4]);
                scores[i / 4][i % 4] = terms.p;
                along[i / 4][i % 4] = terms.ds;
            }
            return;
        }
        const SgbScoring scoring = sgb_scoring(&args);
        const float dropout_scale = sgb_dropout_scale(&args);
        const auto row_of = [&](int column) { return SgbRow{step.first.head, step.first.query + column}; };
        const uint64_t dropped = dropped_bits<true>(args, [&](SgbDraws *draws, int half, int column) {
            return sgb_is_dropped(&args, draws, &unit.sequence, row_of(column),
                                  read_facts(stage, column).visible.origin, key + 8 * half);
        });
        differentiate_each(scores, along, [&](int bit, int half, int column, float chain, float product) {
            const SgbQueryFacts facts = read_facts(stage, column);
            const SgbScore score = sgb_score(&args, &scoring, &unit.sequence, row_of(column), &facts.visible,
                                             key + 8 * half, chain);
            return sgb_terms(&args, ON_GRID, &facts, score, product, (int)(dropped >> bit & 1),
                             dropout_scale);
        });
    }

    SGB_METHOD void run() {
        const SgbSequence &s = unit.sequence;
        const auto tile = [](int stage) { return shared_start() + STAGES_AT + stage * STAGE_BYTES; };
        if (unit.top >= s.keys)
            return;
        const KeyLoader<ROWS> loader(args, unit);
        loader.load(shared_start(), false, unit.top);
        loader.load(shared_start() + KEPT_BYTES, true, unit.top);
        stream(
            find({unit.kv_head * (int)args.group.value, least}),
            [&](Queries step) {
                return find({step.first.head, step.first.query + step.count});
            },
            [&](int stage, Queries step) { load(tile(stage), step); },
            [&](int stage, Queries step) {
                Scores scores, along;
                multiply_rows<FORMAT>(scores, {shared_start()}, tile(stage));
                multiply_rows<FORMAT>(along, {shared_start() + KEPT_BYTES}, tile(stage) + STREAMED_BYTES);
                differentiate(scores, along, tile(stage), step);
                add_weighted<FORMAT>(dv, scores, tile(stage) + STREAMED_BYTES);
                add_weighted<FORMAT>(dk, along, tile(stage));
            });
        const int type = SGB_SCALAR ? args.type : FORMAT;
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (const int key = unit.top + lane_row() + 8 * half; key < s.keys) {
                store_outputs(type, sgb_element_of(&args.dk, s.number, unit.kv_head, s.first_key + key),
                              args.head_dim, dk, half, args.scale);
                store_outputs(type, sgb_element_of(&args.dv, s.number, unit.kv_head, s.first_key + key),
                              args.v_head_dim, dv, half, sgb_dropout_scale(&args));
            }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbAttentionArgs args) {
    pdl_wait();
    KeyGradients(args).run();
}
