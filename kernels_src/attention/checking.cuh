// Stops a call whose lengths or pages do not fit its tensors.
#pragma once

#include "arch/ptx.cuh"
#include "attention/args.h"

// A whole warp calls it, and one of its lanes speaks.
SGB_INLINE void assert_fit(const SgbAttentionArgs &args, int sequence) {
    const char *rule = sgb_misfit(&args, sequence, (int)lane_index(), 32);
    if (__ffs((int)__ballot_sync(~0U, rule != nullptr)) == (int)lane_index() + 1) {
        __assertfail(rule, "sgemm-bi", 0, "attention", 1);
        __builtin_unreachable();
    }
}
