// The gradients of the keys and the values. A block keeps a tile of keys with their values, and goes through
// the rows that have any of them, so each result has one writer. Steps start at multiples of their length,
// and a row that masks a key is a zero term.
#include "attention/tiles.cuh"

constexpr uint32_t STAGE_BYTES = 2 * STREAMED_BYTES + STEP * sizeof(SgbRowFacts);
static_assert(2 * KEPT_BYTES + SGB_STAGES * STAGE_BYTES <= SGB_SHARED_BYTES && 2 * STEP <= THREADS);

// The queries are followed by their output gradients, and then by their facts.
SGB_INLINE uint32_t query_tile(int stage) {
    return shared_start() + 2 * KEPT_BYTES + stage * STAGE_BYTES;
}

struct KeyTile {
    const SgbAttentionArgs &args;
    SgbAttentionUnit unit;
    int top; // its first key

    SGB_METHOD uint64_t facts(int row) const {
        return args.facts + (unit.number * unit.rows + row) * sizeof(SgbRowFacts);
    }

    // The first row that has a key of the tile, and the end of the last.
    SGB_METHOD void find_rows(int &first, int &end) const {
        int *const found = &shared_at<int>(query_tile(0));
        first = unit.rows, end = 0;
#pragma unroll 4
        for (int row = (int)threadIdx.x; row < unit.rows; row += THREADS) {
            const SgbKeyRange range = global_at<const SgbKeyRange>(facts(row));
            if (range.first < top + ROWS && range.end > top)
                first = sgb_min(first, row), end = row + 1;
        }
        first = __reduce_min_sync(~0U, first);
        end = __reduce_max_sync(~0U, end);
        if (lane_index() == 0)
            found[threadIdx.x / 32 * 2] = first, found[threadIdx.x / 32 * 2 + 1] = end;
        __syncthreads();
        for (int warp = 0; warp < SGB_WARPS; warp++)
            first = sgb_min(first, found[2 * warp]), end = sgb_max(end, found[2 * warp + 1]);
        __syncthreads();
    }

    SGB_METHOD void load(int stage, int row) const {
        load_queries<STEP>(args, query_tile(stage), args.q, unit, row, args.head_dim);
        load_queries<STEP>(args, query_tile(stage) + STREAMED_BYTES, args.dout, unit, row, args.v_head_dim);
        const bool exists = row + (int)threadIdx.x / 2 < unit.rows;
        if (threadIdx.x < 2 * STEP)
            copy_chunk_or_zeros(query_tile(stage) + 2 * STREAMED_BYTES + 16 * threadIdx.x,
                                facts(row) + (exists ? 16 * threadIdx.x : 0), exists);
    }

    template <int FORMAT>
    SGB_METHOD void add_rows(Outputs &dk, Outputs &dv, int stage, int row) const {
        const SgbRowFacts *const all = &shared_at<SgbRowFacts>(query_tile(stage) + 2 * STREAMED_BYTES);
        const SgbKeyRange own = all[lane_index() % STEP].keys;
        const bool plain = __all_sync(~0U, own.plain && own.first <= top && own.end >= top + ROWS);
        Scores scores, along;
        multiply_rows<FORMAT>(scores, {shared_start()}, query_tile(stage));
        multiply_rows<FORMAT>(along, {shared_start() + KEPT_BYTES}, query_tile(stage) + STREAMED_BYTES);
        const auto differentiate = [&](auto added_to) {
#pragma unroll
            for (int i = 0; i < STEP / 2; i++) {
                const int column = i / 4 * 8 + lane_column() + i % 2;
                const float added = added_to(column, top + lane_row() + i / 2 % 2 * 8);
                scores[i / 4][i % 4] = sgb_probability(all + column, scores[i / 4][i % 4], args.scale, added);
                along[i / 4][i % 4] =
                    sgb_score_gradient(all + column, scores[i / 4][i % 4], along[i / 4][i % 4], added);
            }
        };
        if (plain)
            differentiate([](int, int) { return 0.0F; });
        else
            differentiate([&](int column, int key) {
                return sgb_added_to(&args, &all[column].keys,
                                    sgb_query_address(&args.mask, sgb_query_of(&args, &unit, row + column)),
                                    key);
            });
        add_weighted<FORMAT>(dv, scores, query_tile(stage) + STREAMED_BYTES);
        add_weighted<FORMAT>(dk, along, query_tile(stage));
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    SGB_KERNEL(const __grid_constant__ SgbAttentionArgs args) {
    static_assert(STEP <= 32);
    const uint32_t units = (uint32_t)args.batch * args.num_kv_heads;
    const KeyTile tile{args, sgb_attention_unit(&args, blockIdx.x % units), (int)(blockIdx.x / units) * ROWS};
    pdl_wait();
    load_keys<ROWS>(args, shared_start(), args.k, tile.unit, tile.top, args.keys, args.head_dim);
    load_keys<ROWS>(args, shared_start() + KEPT_BYTES, args.v, tile.unit, tile.top, args.keys,
                    args.v_head_dim);
    int first, end;
    tile.find_rows(first, end);
    Outputs dk = {}, dv = {};
    with_tile_format(args.type, [&](auto format) {
        stream(
            first & -STEP, end, [&](int stage, int row) { tile.load(stage, row); },
            [&](int stage, int row) { tile.add_rows<decltype(format)::value>(dk, dv, stage, row); });
    });
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (const int key = tile.top + lane_row() + 8 * half; key < args.keys) {
            store_outputs(args.type, sgb_key_address(&args.dk, &tile.unit, key), args.head_dim, dk, half,
                          args.scale);
            store_outputs(args.type, sgb_key_address(&args.dv, &tile.unit, key), args.v_head_dim, dv, half,
                          1.0F);
        }
    commit_copies();
    await_copies<0>();
}
