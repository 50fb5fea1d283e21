// The online softmax of a lane's two rows, whose scores and chains lie as tensor cores leave them.
#pragma once

#include "attention/tiles.cuh"

constexpr int BLOCK = SGB_HEAD_DIM > 128 ? 64 : 128;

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

// Drops the first BY values, so that a rolled loop can always work at the same end of its registers.
template <int BY, int COUNT>
SGB_INLINE void shift_down(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i + BY < COUNT; i++)
        values[i] = values[i + BY];
}

// The greatest score of one of a lane's rows, over the warp.
template <int COUNT>
SGB_INLINE float top_score(const float (&scores)[COUNT], int half) {
    float top = scores[2 * half];
#pragma unroll
    for (int i = 1; i < COUNT / 2; i++)
        top = fmaxf(top, scores[i / 2 * 4 + 2 * half + i % 2]);
    top = fmaxf(top, __shfl_xor_sync(~0U, top, 1));
    return fmaxf(top, __shfl_xor_sync(~0U, top, 2));
}

template <int COUNT>
SGB_INLINE void turn_into_weights(float (&scores)[COUNT], const float (&maxima)[2], float scale) {
    const int far[] = {sgb_is_far(maxima[0]), sgb_is_far(maxima[1])};
    const float c[] = {far[0] ? 1.0F : scale, far[1] ? 1.0F : scale};
    rarely(far[0] | far[1], [&](int) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            scores[i] = sgb_far_score(scores[i], far[i / 2 % 2] ? scale : 1.0F,
                                      far[i / 2 % 2] ? maxima[i / 2 % 2] : 0.0F);
    });
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        scores[i] = sgb_weight(ON_GRID, scores[i], c[i / 2 % 2], sgb_near_maximum(maxima[i / 2 % 2]));
}

SGB_INLINE float rescaling(float from, float to) {
    return from == to ? 1.0F : sgb_rescaling(from, to);
}

// A lane's two rows during one turn of the mma.sync kernels.
struct LaneRows {
    const SgbAttentionArgs &args;
    const Unit &unit;
    const Turn &turn;
    SgbVisible visible[2];
    bool taken[2];

    SGB_INLINE int index(int half) { return lane_row() % ROWS + 8 * half; }
    SGB_METHOD SgbRow row(int half) const { return unit.row(args, index(half)); }

    SGB_METHOD LaneRows(const SgbAttentionArgs &arguments, const Unit &own, const Turn &now)
        : args(arguments), unit(own), turn(now) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            visible[half] = sgb_visible(&args, &unit.sequence, row(half));
            taken[half] = turn.takes(visible[half]) && unit.has_row(args, index(half));
        }
    }

    // In a rolled loop, which always works at the same end of its registers.
    template <int COUNT>
    SGB_METHOD void adjust_row(float (&chains)[COUNT], int half, int first) const {
        const SgbScoring scoring = sgb_scoring(&args);
        const SgbRow own = unit.row(args, (int)pinned(index(half))); // so that nothing is hoisted
#pragma unroll 1
        for (int column = 0; column < 2 * COUNT; column += 8)
#pragma unroll
            for (int i = 2 * half; i < 2 * half + 2; i++) {
                const SgbScore score = sgb_score(&args, &scoring, &unit.sequence, own, &visible[half],
                                                 first + column + lane_column() + i % 2, chains[i]);
#pragma unroll
                for (int later = i + 4; later < COUNT; later += 4)
                    chains[later - 4] = chains[later];
                chains[COUNT - 4 + i] = score.value;
            }
    }

    // Turns chains into scores. `first` is the key of the first column.
    template <int COUNT>
    SGB_METHOD void adjust(float (&chains)[COUNT], int first) const {
        if (__any_sync(~0U, sgb_changes_scores(&args) || !visible[0].plain || !visible[1].plain)) {
            adjust_row(chains, 0, first);
            adjust_row(chains, 1, first);
        } else {
            hide_unseen(chains, visible, first);
        }
    }
};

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
        for (int half = 0; half < 2; half++)
            maxima[half] = sgb_raised_maximum(maxima[half], top_score(scores, half), scale);
        turn_into_weights(scores, maxima, scale);
    }

    // From the maxima before the last block.
    SGB_METHOD void rescale(const float (&old)[2]) {
        if (!__any_sync(~0U, old[0] != maxima[0] || old[1] != maxima[1]))
            return;
        const float by[] = {rescaling(old[0], maxima[0]), rescaling(old[1], maxima[1])};
#pragma unroll
        for (int i = 0; i < SUMS + 4; i++)
            chains[i] *= by[i / 2 % 2];
    }

    // Merges the chains, which are a segment's with these maxima, into the totals. After the LAST, those are
    // in the chains.
    template <bool LAST>
    SGB_METHOD void merge(const SgbAttentionArgs &args, const float (&own)[2]) {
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

    SGB_METHOD void store_total(const SgbAttentionArgs &args, const SgbSequence &s, SgbRow row,
                                int half) const {
        if (lane_column() == 0 && blockIdx.z == 0)
            sgb_store_total(&args, sgb_row_number(&args, &s, row), totals[half]);
    }
};
