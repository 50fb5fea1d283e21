// Either pass of mixing experts' results. Forward, a thread takes a run of one token. Backward, a block is
// the team for one of a token's choices.
#include "fused_rows/args.h"
#include "rows/teams.cuh"

SGB_INLINE Eight<4> load_result(const SgbMixingArgs &args, int64_t offset, int column) {
    Eight<4> run;
    run.load<WHOLE_RUN>(SGB_TYPE, args.results + offset + 2 * column, 2,
                        offset < 0 ? 0 : args.length - column);
    return run;
}

SGB_INLINE float product(const SgbMixingArgs &args, float a, float b) {
    return args.weight_type == SGB_TYPE ? sgb_rounded_to(SGB_TYPE, a * b) : a * b;
}

// Lane i has the offset of the token's row i.
SGB_INLINE void add_in_turn(const SgbMixingArgs &args, int64_t own, int column, Floats &sums) {
#pragma unroll 1
    for (int first = 0; first < args.top_k; first += 8) {
        Eight<4> runs[8];
#pragma unroll
        for (int j = 0; j < 8; j++)
            runs[j] = load_result(args, __shfl_sync(~0U, own, first + j), column);
#pragma unroll
        for (const Eight<4> &run : runs) {
            Floats terms;
            run.widen(SGB_TYPE, terms);
#pragma unroll
            for (int i = 0; i < 8; i++)
                sums[i] += terms[i];
        }
    }
}

SGB_INLINE void forward(const SgbMixingArgs &args) {
    const int column = 8 * (int)(blockIdx.y * blockDim.x + threadIdx.x);
    const int64_t choice = (int64_t)blockIdx.x * args.top_k + lane_index();
    const bool chooses = (int)lane_index() < args.top_k;
    const int64_t own = chooses ? sgb_mixed_offset(&args, choice) : -1;
    const float own_weight = sgb_row_value(args.weight_type, chooses ? args.weights : 0, choice, 0.0F);
    Floats halves[2] = {};
    if (!args.weights)
        add_in_turn(args, own, column, halves[0]);
#pragma unroll
    for (int parity = 0; parity < 2 && args.weights; parity++) { // the two branches of the tree
        Eight<4> runs[SGB_MOST_MIXED / 2];
        Floats terms[SGB_MOST_MIXED / 2];
#pragma unroll
        for (int j = 0; j < SGB_MOST_MIXED / 2; j++)
            runs[j] = load_result(args, __shfl_sync(~0U, own, 2 * j + parity), column);
#pragma unroll
        for (int j = 0; j < SGB_MOST_MIXED / 2; j++) {
            const float weight = __shfl_sync(~0U, own_weight, 2 * j + parity);
            runs[j].widen(SGB_TYPE, terms[j]);
#pragma unroll
            for (float &term : terms[j])
                term = product(args, term, weight);
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            halves[parity][i] = ((terms[0][i] + terms[4][i]) + (terms[2][i] + terms[6][i])) +
                                ((terms[1][i] + terms[5][i]) + (terms[3][i] + terms[7][i]));
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        halves[0][i] = halves[0][i] + halves[1][i] + 0.0F;
    if (column < args.length)
        store_eight<WHOLE_RUN>(SGB_TYPE, args.out + 2 * ((int64_t)blockIdx.x * args.length + column), 2, 8,
                               halves[0]);
}

struct Both {
    Eight<4> grad, result;
};

SGB_INLINE void backward(const SgbMixingArgs &args) {
    const Runs row = {args.length};
    const int64_t offset = sgb_mixed_offset(&args, blockIdx.x);
    const uint64_t grads = args.grad + 2ULL * (blockIdx.x / args.top_k) * args.length;
    const float weight = sgb_row_value(args.weight_type, args.weights, blockIdx.x, 0.0F);
    Floats sums;
    fold_own(
        false, args.depth, sums,
        [&](int run) {
            Both both;
            both.grad.load<WHOLE_RUN>(SGB_TYPE, grads + 2 * Runs::column_of(run), 2, row.count_of(run));
            both.result = load_result(args, offset, Runs::column_of(run));
            return both;
        },
        [&](int run, const Both &both, Pair pair) {
            if (row.count_of(run) <= 0)
                return;
            Floats grad, terms;
            both.grad.widen(SGB_TYPE, grad);
            both.result.widen(SGB_TYPE, terms);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                terms[i] = product(args, terms[i], grad[i]);
                grad[i] *= weight;
            }
            pair.take(8, terms);
            if (offset >= 0)
                store_eight<WHOLE_RUN>(SGB_TYPE, args.out + offset + 2 * Runs::column_of(run), 2, 8, grad);
        });
    const float total = fold_team(false, args.depth, sums);
    if (threadIdx.x == 0)
        sgb_store(args.weight_type, args.dweights + (uint64_t)blockIdx.x * sgb_type_size(args.weight_type),
                  total + 0.0F);
}

extern "C" __global__ void __launch_bounds__(SGB_THREADS)
    SGB_KERNEL(const __grid_constant__ SgbMixingArgs args) {
    pdl_wait();
    if constexpr (SGB_BACKWARD)
        backward(args);
    else
        forward(args);
}
