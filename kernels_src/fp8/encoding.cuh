// Quantises activations. A lane takes a run of eight, so each half of a warp has a block.
//
// A decoding step runs this once in each small kernel, so its code is kept short.
#pragma once

#include "fp8/args.h"
#include "quantized/encoding.cuh"

constexpr int RUN = 8, RUNS_IN_BLOCK = SGB_FP8_BLOCK / RUN;

struct CodedRun {
    Vector<uint32_t, 2> codes;
    float scale;

    // The whole warp calls it. Magnitudes are ordered as their bits are.
    template <class Run>
    SGB_METHOD explicit CodedRun(const Run &run) {
        float values[RUN];
#pragma unroll
        for (int i = 0; i < RUN; i++)
            values[i] = run[i];
        const uint32_t own = sgb_to_bits(largest_of(values, 0.0F)), is_upper = lane_index() / RUNS_IN_BLOCK;
        const uint32_t lower = __reduce_max_sync(~0U, is_upper ? 0 : own),
                       upper = __reduce_max_sync(~0U, is_upper ? own : 0);
        scale = sgb_scale_for(SGB_CODE_E4M3, sgb_from_bits(is_upper ? upper : lower));
        divide(values, scale);
        codes = encode_run(values);
    }

    SGB_METHOD void write(const SgbActivations &to, int64_t row, int column) const {
        // An infinite scale would make NaN of the zeros after the row.
        const int count = clamped((int64_t)to.k - column, RUN);
        const uint64_t kept = count == RUN ? ~0ULL : (1ULL << 8 * count) - 1;
        if (column < sgb_code_pitch(to.k))
            global_at<uint64_t>(sgb_activation_code(&to, row, column)) =
                (codes.at[0] | (uint64_t)codes.at[1] << 32) & kept;
        if (column % SGB_FP8_BLOCK == 0 && count)
            global_at<float>(sgb_activation_scale(&to, row, column >> SGB_BLOCK_SHIFT)) = scale;
    }
};
