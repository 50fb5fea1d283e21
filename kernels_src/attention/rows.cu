// Attention's work on single rows, a warp for each. `phase` names the job.
#include "attention/key_ranges.cuh"
#include "rows/folds.cuh"

// Heads and batch entries that share a row of the mask share its range, which the first of them finds.
SGB_INLINE void find_range(const SgbAttentionArgs &args, SgbQuery at) {
    if ((at.batch && !args.ranges.batch) || (at.head && !args.ranges.head) || (at.query && !args.ranges.row))
        return;
    const uint64_t mask = sgb_query_address(&args.mask, at);
    int first = args.keys, end = 0, zeros = 0;
#pragma unroll 16
    for (int key = (int)lane_index(); key < sgb_causal_end(&args, at.query); key += 32) {
        const float added = sgb_mask_value(args.mask_type, mask, key);
        if (added != -SGB_INFINITY)
            first = sgb_min(first, key), end = key + 1;
        zeros += added == 0.0F;
    }
    end = __reduce_max_sync(~0U, end);
    first = sgb_min(__reduce_min_sync(~0U, first), end);
    zeros = __reduce_add_sync(~0U, zeros);
    if (lane_index() == 0)
        global_at<SgbKeyRange>(sgb_query_address(&args.ranges, at)) = {first, end, zeros == end - first};
}

SGB_INLINE void add_segments(const SgbAttentionArgs &args, const SgbAttentionUnit &unit, int row,
                             SgbQuery at) {
    constexpr int OWN = 256 / 32;
    const int segments = segments_in(range_of(args, at));
    float totals[OWN] = {}, sum = 0.0F, maximum = -SGB_INFINITY;
#pragma unroll 4
    for (int segment = 0; segment < segments; segment++) {
        const float *const chains = segment_chains(args, unit, row, segment);
#pragma unroll
        for (int i = 0; i < OWN; i++)
            totals[i] += chains[sgb_min(32 * i + (int)lane_index(), args.v_head_dim)];
        sum += chains[args.v_head_dim];
        maximum = sgb_fmax(maximum, segment_maxima(args, unit, row)[segment]);
    }
    const float reciprocal = segments ? 1.0F / sum : 0.0F;
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (const int column = 32 * i + (int)lane_index(); column < args.v_head_dim)
            sgb_store(args.type, sgb_query_address(&args.out, at) + column * sgb_type_size(args.type),
                      totals[i] * reciprocal);
    if (lane_index() == 0)
        sgb_store_normaliser(&args, at, segments ? maximum : 0.0F, reciprocal);
}

SGB_INLINE void gather_facts(const SgbAttentionArgs &args, const SgbAttentionUnit &unit, int row,
                             SgbQuery at) {
    float own[SGB_ROW_LANES / 32] = {};
#pragma unroll
    for (int i = 0; i < SGB_ROW_LANES / 32; i++)
        if (const int column = 32 * i + (int)lane_index(); column < args.v_head_dim)
            own[i] = fmaf(sgb_row_value(args.type, sgb_query_address(&args.dout, at), column, 0.0F),
                          sgb_row_value(args.type, sgb_query_address(&args.out, at), column, 0.0F), 0.0F);
    const float delta = fold_warp(own, Add()), *const normaliser =
                                                   &global_at<const float>(sgb_normaliser_address(&args, at));
    if (lane_index() == 0)
        (&global_at<SgbRowFacts>(args.facts))[unit.number * unit.rows + row] = {
            range_of(args, at), normaliser[0], normaliser[1], delta};
}

extern "C" __global__ void __launch_bounds__(128) SGB_KERNEL(const __grid_constant__ SgbAttentionArgs args) {
    const int64_t rows = args.queries * args.group.value, index = (int64_t)blockIdx.x * 4 + threadIdx.x / 32;
    const SgbAttentionUnit unit = sgb_attention_unit(&args, index / rows);
    const int row = (int)(index - unit.number * rows);
    const SgbQuery at = sgb_query_of(&args, &unit, row);
    pdl_wait();
    if (unit.batch >= args.batch)
        return;
    if (args.phase == SGB_FIND_RANGES)
        find_range(args, at);
    else if (args.phase == SGB_ADD_SEGMENTS)
        add_segments(args, unit, row, at);
    else
        gather_facts(args, unit, row, at);
}
