// A whole row operation of contract 2. A team of blockDim.x threads takes a row, in runs of eight elements.
// With four runs for each thread the row stays in registers, and otherwise every pass reads it again.
// A whole run's elements are neighbours. Otherwise they lie a team apart, so that a warp's are.
#include "rows/tree.cuh"

constexpr int OPERATION = SGB_OPERATION;
constexpr bool BACKWARD = OPERATION >= SGB_SUM_BACK;

// Each lane keeps half of its sums and takes its partner's terms for those, until it has one.
SGB_INLINE float fold_lanes(Floats &sums) {
#pragma unroll
    for (int half = 4; half; half /= 2) {
        const bool upper = threadIdx.x & 4 * half;
#pragma unroll
        for (int i = 0; i < half; i++)
            sums[i] = (upper ? sums[i + half] : sums[i]) +
                      __shfl_xor_sync(~0U, upper ? sums[i] : sums[i + half], 4 * half);
    }
    constexpr int PARTNERS[] = {2, 1, 16, 8, 4}; // the last three have the other elements of a run
#pragma unroll
    for (int i = 0; i < 5; i++)
        sums[0] += __shfl_xor_sync(~0U, sums[0], PARTNERS[i]);
    return sums[0];
}

// Folds a team's first 32 threads, or fewer. The order of a maximum is free.
SGB_INLINE float fold_warp(bool maximum, Floats &sums) {
    const int lanes = (int)sgb_min(blockDim.x, 32U);
    if (!maximum && lanes == 32)
        return fold_lanes(sums);
#pragma unroll 1
    for (int half = lanes / 2; !maximum && half; half /= 2)
#pragma unroll
        for (float &sum : sums)
            sum += __shfl_xor_sync(~0U, sum, half);
#pragma unroll
    for (int half = 4; half; half /= 2)
#pragma unroll
        for (int i = 0; i < half; i++)
            sums[i] = sgb_tree_join(maximum, sums[i], sums[i + half]);
#pragma unroll 1
    for (int half = lanes / 2; maximum && half; half /= 2)
        sums[0] = sgb_fmax(sums[0], __shfl_xor_sync(~0U, sums[0], half));
    return sums[0];
}

// Gives every thread of the team the total. That lies after the levels in shared memory.
SGB_INLINE float fold_team(bool maximum, int depth, Floats &sums) {
#pragma unroll
    for (int half = 4; !WHOLE && half; half /= 2)
#pragma unroll
        for (int i = 0; i < half; i++)
            sums[i] = sgb_tree_join(maximum, sums[i], sums[i + half]),
            sums[i + half] = sgb_tree_padding(maximum);
    if (blockDim.x <= 32)
        return fold_warp(maximum, sums);
    const uint32_t own = own_thread();
    fold_threads(maximum, sums, threadIdx.x, blockDim.x, 128, 1);
    if (threadIdx.x >= 32 && threadIdx.x < 128)
#pragma unroll
        for (int i = 0; i < 8; i++)
            slot(0, i, own) = sums[i];
    __syncthreads();
    float &total = slot(sgb_max(depth, 1), 0, threadIdx.y);
    if (threadIdx.x < 32) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float odd = slot(0, i, own + 32);
            if (blockDim.x > 64) {
                sums[i] = sgb_tree_join(maximum, sums[i], slot(0, i, own + 64));
                odd = sgb_tree_join(maximum, odd, slot(0, i, own + 96));
            }
            sums[i] = sgb_tree_join(maximum, sums[i], odd);
        }
        const float folded = fold_warp(maximum, sums);
        if (threadIdx.x == 0)
            total = folded;
    }
    __syncthreads();
    return total;
}

struct Row {
    const SgbTreeArgs &tree;
    const SgbRowArgs &args;
    int64_t row;
    int length; // 0 for a team beyond the last row
    SgbRowState state;

    SGB_INLINE int step() { return WHOLE ? 1 : (int)blockDim.x; }
    SGB_INLINE int column_of(int run) {
        return 8 * run * (int)blockDim.x + (WHOLE ? 8 : 1) * (int)threadIdx.x;
    }
    SGB_METHOD int count_of(int run) const {
        return (length - column_of(run) + step() - 1) >> (WHOLE ? 0 : __popc(step() - 1));
    }

    SGB_METHOD Fetched fetch(int run) const {
        return Fetched(args, BACKWARD, row * args.length + column_of(run), step(), count_of(run));
    }

    SGB_METHOD Elements widen(int run, const Fetched &fetched, bool weighs) const {
        Elements elements(args, fetched, BACKWARD);
        if (weighs && sgb_row_is_norm(OPERATION))
            load_parameter(args, args.weight, column_of(run), step(), count_of(run), elements.weight);
        return elements;
    }

    SGB_METHOD void give(int pass, int run, const Fetched &fetched, Pair pair, Floats &terms) const {
#pragma unroll
        for (float &term : terms)
            term = 0.0F; // or the compiler would keep their registers from the kernel's start
        if (count_of(run) <= 0)
            return;
        const Elements elements = widen(run, fetched, BACKWARD);
#pragma unroll
        for (int i = 0; i < 8; i++)
            terms[i] = sgb_tree_term(OPERATION, pass, tree.squared, &state, elements[i]);
        pair.take(count_of(run), terms);
    }

    SGB_METHOD void end_pass(int pass, Floats &sums) {
        const int operation = OPERATION == SGB_SUM ? sgb_min<int>(args.operation, SGB_MEAN) : OPERATION;
        sgb_tree_end_pass(operation, pass, &args,
                          fold_team(sgb_row_finds_maximum(OPERATION, pass), tree.depth, sums), &state);
    }

    // A softmax may have kept its terms in `powers`.
    SGB_METHOD void write(int run, const Fetched &fetched, const float *powers) const {
        const int count = count_of(run), type = WHOLE ? SGB_TYPE : args.out_type, size = sgb_type_size(type);
        if (OPERATION == SGB_SUM || count <= 0)
            return;
        const Elements elements = widen(run, fetched, true);
        Floats results, bias = {};
        if (OPERATION == SGB_LAYER)
            load_parameter(args, args.bias, column_of(run), step(), count, bias);
#pragma unroll
        for (int i = 0; i < 8; i++)
            results[i] = powers ? powers[i] * state.scale
                                : sgb_row_result(OPERATION, &args, &state, elements[i], bias[i]);
        store_eight<LAYOUT>(type, args.out + (row * args.length + column_of(run)) * size, step() * size,
                            count, results);
    }

    SGB_METHOD void run_in_registers() {
        const Fetched fetched[] = {fetch(0), fetch(1), fetch(2), fetch(3)};
        Floats terms[4];
#pragma unroll
        for (int pass = 0; pass < sgb_tree_passes(OPERATION); pass++) {
            Floats sums;
            fold_four(sgb_row_finds_maximum(OPERATION, pass), sums,
                      [&](int run, Pair pair) { give(pass, run, fetched[run], pair, terms[run]); });
            end_pass(pass, sums);
        }
#pragma unroll
        for (int run = 0; run < 4; run++)
            write(run, fetched[run], OPERATION == SGB_SOFTMAX ? terms[run] : nullptr);
    }

    SGB_METHOD void run_from_memory() {
#pragma unroll
        for (int pass = 0; pass < sgb_tree_passes(OPERATION); pass++) {
            Floats sums;
            fold_own(
                sgb_row_finds_maximum(OPERATION, pass), tree.depth, sums, [&](int run) { return fetch(run); },
                [&](int run, const Fetched &fetched, Pair pair) {
                    Floats terms;
                    give(pass, run, fetched, pair, terms);
                });
            end_pass(pass, sums);
        }
#pragma unroll 1
        for (int first = 0; OPERATION != SGB_SUM && count_of(first) > 0; first += 4) {
            const Fetched fetched[] = {fetch(first), fetch(first + 1), fetch(first + 2), fetch(first + 3)};
#pragma unroll
            for (int i = 0; i < 4; i++)
                write(first + i, fetched[i], nullptr);
        }
    }
};

extern "C" __global__ void __launch_bounds__(SGB_THREADS, 1)
    SGB_KERNEL(const __grid_constant__ SgbTreeArgs tree) {
    const SgbRowArgs &args = tree.row;
    const int64_t wanted = (int64_t)blockIdx.x * blockDim.y + threadIdx.y,
                  index = sgb_min(wanted, args.rows - 1);
    pdl_wait();
    Row row = {tree, args, index, wanted == index ? (int)args.length : 0,
               sgb_row_start(OPERATION, &args, index)};
    if (tree.depth == 0 &&
        (WHOLE || SGB_THREADS < 1024)) // spread runs need more registers for their addresses
        row.run_in_registers();
    else
        row.run_from_memory();
    if (threadIdx.x == 0 && wanted == index)
        sgb_row_store_once(OPERATION, &args, index, &row.state);
}
