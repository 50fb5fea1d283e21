// The online softmax of a lane's two rows, whose scores and chains lie as tensor cores leave them.
#pragma once

#include "attention/online/tiles.cuh"

constexpr int BLOCK = SGB_HEAD_DIM > 128 ? 64 : 128;

// The whole warp runs the body if any lane wants it. The assembler would turn a plain `if` into predicated
// instructions, which are issued every time. It cannot do that to a loop, and does not know that this one
// runs once. The body gets a 0 to compute with, which keeps its work from being hoisted.
template <class Body>
SGB_INLINE void rarely(bool wanted, Body body) {
#pragma unroll 1
    for (uint32_t left = __any_sync(~0U, wanted) ? blockDim.y : 0; left; left--)
        body((int)left - 1);
}

// `first` is the key of the first column.
template <int COUNT>
SGB_INLINE void hide_unseen(float (&scores)[COUNT], const SgbVisible (&visible)[2], int first) {
    const bool at_edge = first < sgb_max(visible[0].first, visible[1].first) ||
                         first + 2 * COUNT > sgb_min(visible[0].end, visible[1].end);
    rarely(at_edge, [&](int zero) {
        const int key = first + lane_column() + zero;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int column = i / 4 * 8 + i % 2;
            if (column < visible[i / 2 % 2].first - key || column >= visible[i / 2 % 2].end - key)
                scores[i] = -SGB_INFINITY;
        }
    });
}

// The totals of earlier segments are kept at TOTALS_AT in shared memory, or if that is negative in the
// workspace.
template <int TOTALS_AT>
struct Softmax {
    static constexpr int SUMS = SLICE / 2;
    float chains[SUMS + 4] = {}; // the outputs, and then a column of ones
    float maxima[2] = {-SGB_INFINITY, -SGB_INFINITY};
    SgbTotal totals[2];
    bool has_totals = false;

    SGB_METHOD Outputs &outputs() { return reinterpret_cast<Outputs &>(chains); }

    // Raises the maxima to cover the block, and turns its scores into weights.
    SGB_METHOD void weigh(float (&scores)[BLOCK / 2], float scale) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float top = scores[2 * half];
#pragma unroll
            for (int i = 1; i < BLOCK / 4; i++)
                top = fmaxf(top, scores[i / 2 * 4 + 2 * half + i % 2]);
            top = fmaxf(top, __shfl_xor_sync(~0U, top, 1));
            top = fmaxf(top, __shfl_xor_sync(~0U, top, 2));
            maxima[half] = sgb_raised_maximum(maxima[half], top, scale);
        }
        const int far[] = {sgb_is_far(maxima[0]), sgb_is_far(maxima[1])};
        const float c[] = {far[0] ? 1.0F : scale, far[1] ? 1.0F : scale};
        rarely(far[0] | far[1], [&](int) {
#pragma unroll
            for (int i = 0; i < BLOCK / 2; i++)
                scores[i] = sgb_far_score(scores[i], far[i / 2 % 2] ? scale : 1.0F,
                                          far[i / 2 % 2] ? maxima[i / 2 % 2] : 0.0F);
        });
#pragma unroll
        for (int i = 0; i < BLOCK / 2; i++)
            scores[i] = sgb_weight(ON_GRID, scores[i], c[i / 2 % 2], sgb_near_maximum(maxima[i / 2 % 2]));
    }

    // From the maxima before the last block.
    SGB_METHOD void rescale(const float (&old)[2]) {
        if (!__any_sync(~0U, old[0] != maxima[0] || old[1] != maxima[1]))
            return;
        const float by[] = {old[0] == maxima[0] ? 1.0F : sgb_rescaling(old[0], maxima[0]),
                            old[1] == maxima[1] ? 1.0F : sgb_rescaling(old[1], maxima[1])};
#pragma unroll
        for (int i = 0; i < SUMS + 4; i++)
            chains[i] *= by[i / 2 % 2];
    }

    // Merges the chains, which are a segment's with these maxima, into the totals. After the LAST, those are
    // in the chains.
    template <bool LAST>
    SGB_METHOD void merge(const SgbOnlineArgs &args, const float (&own)[2]) {
        const SgbMerge by[] = {sgb_merge(&totals[0], {own[0], chains[SUMS]}),
                               sgb_merge(&totals[1], {own[1], chains[SUMS + 2]})};
        const auto merge_slice = [&](int first, int count) {
            Four *const mine =
                TOTALS_AT >= 0 ? &shared_at<Four>(shared_start() + TOTALS_AT + 16 * threadIdx.x)
                               : &global_at<Four>(args.partials +
                                                  opaque(blockIdx.x * ROWS * SLICE * 4 + 16 * threadIdx.x));
#pragma unroll
            for (int j = first; j < first + count; j++) {
                Four &kept = mine[j * THREADS];
                Four total = has_totals ? kept : Four{};
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    total.at[i] = sgb_merged(by[i / 2], total.at[i], chains[4 * j + i]);
                    chains[4 * j + i] = LAST ? total.at[i] : 0.0F;
                }
                if (!LAST)
                    kept = total;
            }
        };
        if constexpr (TOTALS_AT >= 0) {
            merge_slice(0, SLICE / 8);
        } else { // the branch keeps the assembler from starting more loads than the registers hold
#pragma unroll
            for (int first = 0; first < SLICE / 8; first += 8)
                rarely(true, [&](int) { merge_slice(first, 8); });
        }
        has_totals = true;
#pragma unroll
        for (int i = 0; i < 4; i++)
            chains[SUMS + i] = 0.0F;
    }

    SGB_METHOD void store(const SgbOnlineArgs &args, const SgbSequence &s, SgbRow row, int half) {
        store_outputs(SGB_SCALAR ? args.type : FORMAT, sgb_row_address(&args.out, &s, row), args.v_head_dim,
                      outputs(), half, sgb_output_factor(&args, totals[half]));
        if (lane_column() == 0 && blockIdx.z == 0)
            sgb_store_total(&args, sgb_row_number(&args, &s, row), totals[half]);
    }
};
