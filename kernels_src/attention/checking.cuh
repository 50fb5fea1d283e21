// Stops a call whose lengths or pages do not fit its tensors.
#pragma once

#include "arch/ptx.cuh"
#include "attention/args.h"

// The block's first `threads` call it, or any one warp. One lane of a warp speaks.
SGB_INLINE void assert_fit(const SgbAttentionArgs &args, int sequence, uint32_t threads = 32) {
    const char *rule = sgb_misfit(&args, sequence, (int)(threadIdx.x % threads), (int)threads);
    if (__ffs((int)__ballot_sync(~0U, rule != nullptr)) == (int)lane_index() + 1) {
        __assertfail(rule, "sgemm-bi", 0, "attention", 1);
        __builtin_unreachable();
    }
}
