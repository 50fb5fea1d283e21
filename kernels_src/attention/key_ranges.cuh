// Where the kernels of attention find a query's keys.
#pragma once

#include "arch/ptx.cuh"
#include "attention/args.h"

// With a `return` for each case, NVRTC 13.0 never finishes compiling this.
SGB_INLINE SgbKeyRange range_of(const SgbAttentionArgs &args, SgbQuery at) {
    SgbKeyRange range = {0, sgb_causal_end(&args, at.query), 1};
    if (args.mask.base)
        range = global_at<const SgbKeyRange>(sgb_query_address(&args.ranges, at));
    return range;
}

// A row's results for each segment, under split-K. The chains end with the sum of the
// weights.
SGB_INLINE float *segment_maxima(const SgbAttentionArgs &args, const SgbAttentionUnit &unit, int row) {
    return &global_at<float>(args.maxima) + (unit.number * unit.rows + row) * args.segments;
}

SGB_INLINE float *segment_chains(const SgbAttentionArgs &args, const SgbAttentionUnit &unit, int row,
                                 int segment) {
    return &global_at<float>(args.chains) +
           ((unit.number * unit.rows + row) * args.segments + segment) * (args.v_head_dim + 1);
}

SGB_INLINE int segments_in(const SgbKeyRange &range) {
    return ceil_div(range.end - range.first, SGB_KEY_SEGMENT);
}
