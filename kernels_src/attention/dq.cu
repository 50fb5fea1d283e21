// The queries' gradient. A block keeps a tile of rows with their output gradients, and goes through the keys
// that any of them has. Steps start at multiples of their length, and a masked key is a zero term.
#include "attention/tiles.cuh"

static_assert(2 * KEPT_BYTES + SGB_STAGES * 2 * STREAMED_BYTES <= SGB_SHARED_BYTES);

SGB_INLINE uint32_t key_tile(int stage) {
    return shared_start() + 2 * KEPT_BYTES + stage * 2 * STREAMED_BYTES;
}

template <int FORMAT>
SGB_INLINE void add_keys(Outputs &chains, const SgbAttentionArgs &args, const SgbRowFacts (&facts)[2],
                         const uint64_t (&masks)[2], int stage, int key) {
    Scores scores, along;
    multiply_rows<FORMAT>(scores, {shared_start()}, key_tile(stage));
    multiply_rows<FORMAT>(along, {shared_start() + KEPT_BYTES}, key_tile(stage) + STREAMED_BYTES);
    const auto differentiate = [&](int half, const float(&added)[STEP / 4]) {
#pragma unroll
        for (int i = 0; i < STEP / 4; i++) {
            float &chain = scores[i / 2][2 * half + i % 2];
            chain =
                sgb_score_gradient(&facts[half], sgb_probability(&facts[half], chain, args.scale, added[i]),
                                   along[i / 2][2 * half + i % 2], added[i]);
        }
    };
    const auto is_plain = [&](const SgbKeyRange &range) {
        return range.plain && range.first <= key && range.end >= key + STEP;
    };
    if (__all_sync(~0U, is_plain(facts[0].keys) && is_plain(facts[1].keys))) {
        differentiate(0, {});
        differentiate(1, {});
    } else {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float added[STEP / 4];
            find_added(added, args, facts[half].keys, masks[half], key + lane_column());
            differentiate(half, added);
        }
    }
    add_weighted<FORMAT>(chains, scores, key_tile(stage));
}

// Causal tiles with the most keys come first.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    SGB_KERNEL(const __grid_constant__ SgbAttentionArgs args) {
    const uint32_t units = (uint32_t)args.batch * args.num_kv_heads;
    const SgbAttentionUnit unit = sgb_attention_unit(&args, blockIdx.x % units);
    const int top = (int)((gridDim.x - 1 - blockIdx.x) / units) * ROWS;
    const SgbRowFacts *const all = &global_at<const SgbRowFacts>(args.facts) + unit.number * unit.rows;
    pdl_wait();
    load_queries<ROWS>(args, shared_start(), args.q, unit, top, args.head_dim);
    load_queries<ROWS>(args, shared_start() + KEPT_BYTES, args.dout, unit, top, args.v_head_dim);
    int first = args.keys, end = 0;
    for (int row = top + (int)lane_index(); row < sgb_min(top + ROWS, unit.rows); row += 32) {
        first = sgb_min(first, all[row].keys.end ? all[row].keys.first : first);
        end = sgb_max(end, all[row].keys.end);
    }
    first = __reduce_min_sync(~0U, first) & -STEP;
    end = __reduce_max_sync(~0U, end);
    const auto query = [&](int half) { return sgb_query_of(&args, &unit, top + lane_row() + 8 * half); };
    const auto facts_of = [&](int row) { return row < unit.rows ? all[row] : SgbRowFacts{}; };
    const SgbRowFacts facts[2] = {facts_of(top + lane_row()), facts_of(top + lane_row() + 8)};
    const uint64_t masks[2] = {sgb_query_address(&args.mask, query(0)),
                               sgb_query_address(&args.mask, query(1))};
    Outputs chains = {};
    with_tile_format(args.type, [&](auto format) {
        stream(
            first, end,
            [&](int stage, int key) {
                load_keys<STEP>(args, key_tile(stage), args.k, unit, key, end, args.head_dim);
                load_keys<STEP>(args, key_tile(stage) + STREAMED_BYTES, args.v, unit, key, end,
                                args.v_head_dim);
            },
            [&](int stage, int key) {
                add_keys<decltype(format)::value>(chains, args, facts, masks, stage, key);
            });
    });
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (top + lane_row() + 8 * half < unit.rows)
            store_outputs(args.type, sgb_query_address(&args.dq, query(half)), args.head_dim, chains, half,
                          args.scale);
    commit_copies();
    await_copies<0>();
}
