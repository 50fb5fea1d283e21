// Either pass of a fused norm. A team takes a row, with two runs for each thread: one in each half of the
// padded row, so that RoPE's pairs lie within a thread.
//
// Backward, a team takes rows that are a subtree of the parameters' sums, in the order in which they meet. A
// block leaves one partial sum. The levels of that tree follow the two that fold_team() has in shared memory.
#include "fused_rows/args.h"
#include "rows/teams.cuh"

constexpr int OPERATION = SGB_OPERATION, FORWARD = OPERATION % SGB_SUM_BACK;
constexpr int PARAMETERS = FORWARD == SGB_LAYER ? 2 : 1;

using Halves = Floats[2];

// A thread's part of a row as it lies in memory.
struct Held {
    Eight<4> runs[2];

    SGB_METHOD void widen(Halves &values) const {
        runs[0].widen(SGB_TYPE, values[0]);
        runs[1].widen(SGB_TYPE, values[1]);
    }
};

template <class Body>
SGB_INLINE void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < 16; i++)
        body(i / 8, i % 8);
}

// One past the last has a length of 0.
struct Row : Runs {
    const SgbFusedNormArgs &args;
    int64_t number;
    SgbRowState state;

    SGB_METHOD Row(const SgbFusedNormArgs &given, int64_t wanted)
        : Runs{wanted < given.row.rows ? (int)given.row.length : 0}, args(given), number(length ? wanted : 0),
          state(sgb_row_start(length ? OPERATION : FORWARD, &given.row, number)) {}

    SGB_METHOD uint64_t start() const { return 2 * number * args.row.length; }

    // An array that is absent gives zeros.
    SGB_METHOD Held load(uint64_t array, uint64_t offset) const {
        Held held;
#pragma unroll
        for (int run = 0; run < 2; run++)
            held.runs[run].load<WHOLE_RUN>(SGB_TYPE, array + offset + 2 * column_of(run), 2,
                                           array ? count_of(run) : 0);
        return held;
    }

    SGB_METHOD void store(uint64_t array, const Halves &values) const {
#pragma unroll
        for (int run = 0; run < 2; run++)
            if (count_of(run) > 0)
                store_eight<WHOLE_RUN>(SGB_TYPE, array + start() + 2 * column_of(run), 2, 8, values[run]);
    }

    SGB_INLINE void add(Halves &sums, const Held &more) {
        Halves terms;
        more.widen(terms);
        for_each(
            [&](int run, int i) { sums[run][i] = sgb_rounded_to(SGB_TYPE, sums[run][i] + terms[run][i]); });
    }

    SGB_METHOD void rotate(Halves &values, const Held &cos, const Held &sin) const {
        constexpr int BACKWARD = OPERATION != FORWARD;
        Halves x, cosines, sines;
        cos.widen(cosines);
        sin.widen(sines);
        for_each([&](int run, int i) {
            x[run][i] = BACKWARD ? values[run][i] : sgb_rounded_to(SGB_TYPE, values[run][i]);
        });
        for_each([&](int run, int i) {
            const float rotated = sgb_rotated(SGB_TYPE, run, BACKWARD, x[run][i], x[!run][i], cosines[run][i],
                                              sines[run ^ BACKWARD][i]);
            values[run][i] = BACKWARD ? sgb_rounded_to(SGB_TYPE, rotated) : rotated;
        });
    }

    SGB_METHOD void make_passes(const Halves &x, const Halves &grad, const Halves &weight) {
#pragma unroll
        for (int pass = 0; pass < sgb_row_passes(OPERATION); pass++) {
            Floats sums = {};
            for_each([&](int run, int i) {
                const float term =
                    sgb_row_term(OPERATION, pass, 0, &state, {x[run][i], grad[run][i], weight[run][i]});
                sums[i] = count_of(run) <= 0 ? sums[i] : run ? sums[i] + term : term;
            });
            sgb_row_end_pass(OPERATION, pass, &args.row, fold_team(false, 0, sums), &state);
        }
    }

    SGB_METHOD void normalise(const Halves &x, const Halves &weight, Halves &results) const {
        Halves bias = {};
        if (FORWARD == SGB_LAYER)
            load(args.row.bias, 0).widen(bias);
        const auto find = [&](int type) {
            for_each([&](int run, int i) {
                results[run][i] = sgb_row_result(FORWARD, type, &args.row, &state,
                                                 {x[run][i], 0.0F, weight[run][i]}, bias[run][i]);
            });
        };
        if (FORWARD == SGB_RMS && args.row.normalised_type == SGB_TYPE)
            find(SGB_TYPE);
        else
            find(SGB_TYPE_F32);
    }

    SGB_METHOD void forward() {
        const uint64_t tables = SGB_ROTATES ? sgb_table_offset(&args, number) : 0;
        const Held given = load(args.row.x, start()), addend = load(args.addend, start()),
                   weights = load(args.row.weight, 0);
        const Held cos = load(SGB_ROTATES ? args.cos : 0, tables),
                   sin = load(SGB_ROTATES ? args.sin : 0, tables);
        Halves x, weight, results;
        given.widen(x);
        weights.widen(weight);
        if (args.addend) {
            add(x, addend);
            store(args.sum, x);
        }
        make_passes(x, x, weight);
        normalise(x, weight, results);
        if (SGB_ROTATES)
            rotate(results, cos, sin);
        store(args.row.out, results);
        if (threadIdx.x == 0 && length)
            sgb_row_store_once(OPERATION, &args.row, number, &state);
    }

    // Gives the row's terms of the parameters' gradients.
    SGB_METHOD void backward(Halves (&terms)[PARAMETERS]) {
        const uint64_t tables = SGB_ROTATES ? sgb_table_offset(&args, number) : 0;
        const Held given = load(args.row.x, start()), residual = load(args.residual_grad, start());
        const Held grads[] = {load(args.grads[0], start()), load(args.grads[1], start()),
                              load(args.grads[2], start())};
        const Held cos = load(SGB_ROTATES ? args.cos : 0, tables),
                   sin = load(SGB_ROTATES ? args.sin : 0, tables);
        Halves x, grad, weight, results;
        load(args.row.weight, 0).widen(weight);
        given.widen(x);
        grads[0].widen(grad);
#pragma unroll
        for (int i = 1; i < SGB_NORM_TERMS; i++)
            if (args.grads[i])
                add(grad, grads[i]);
        if (SGB_ROTATES)
            rotate(grad, cos, sin);
        if (args.row.out) {
            normalise(x, weight, results);
            store(args.row.out, results);
        }
        make_passes(x, grad, weight);
        for_each([&](int run, int i) {
            const SgbRowElement element = {x[run][i], grad[run][i], weight[run][i]};
            results[run][i] = sgb_row_result(OPERATION, SGB_TYPE_F32, &args.row, &state, element, 0.0F);
            terms[PARAMETERS - 1][run][i] = element.grad;
            terms[0][run][i] = length ? sgb_row_term(SGB_WEIGHT_GRADIENT, 0, 0, &state, element) : 0.0F;
        });
        if (args.residual_grad) {
            for_each([&](int run, int i) { results[run][i] = sgb_rounded_to(SGB_TYPE, results[run][i]); });
            add(results, residual);
        }
        store(args.dx, results);
    }
};

// Asks for a row that the team will take next. A thread has a line of one array.
SGB_INLINE void request_row(const SgbFusedNormArgs &args, int64_t row) {
    const uint64_t arrays[] = {args.row.x, args.grads[0], args.grads[1], args.grads[2], args.residual_grad};
    const int column = 64 * (int)(threadIdx.x / 4);
#pragma unroll
    for (int i = 0; i < 5; i++)
        if (arrays[i] && threadIdx.x % 4 == i % 4 && row < args.row.rows && column < args.row.length)
            request_line(arrays[i] + 2 * (row * args.row.length + column));
}

SGB_INLINE void backward(const SgbFusedNormArgs &args) {
    const auto first_row = [&](uint32_t step) {
        return blockIdx.x + (int64_t)gridDim.x * blockDim.y * (__brev(step) >> 1 >> (31 - args.depth));
    };
    const auto kept = [&](int level, int part) -> Four & {
        return shared_at<Four>(
            shared_start() +
            16 * ((4 + 4 * PARAMETERS * level + part) * blockDim.x * blockDim.y + own_thread()));
    };
    const int64_t own = (int64_t)gridDim.x * threadIdx.y;
    Halves sums[PARAMETERS];
    const auto sum = [&](int i) -> float & { return sums[i / 16][i / 8 % 2][i % 8]; };
#pragma unroll 1
    for (uint32_t step = 0; step >> args.depth == 0; step++) {
        if ((step + 1) >> args.depth == 0)
            request_row(args, first_row(step + 1) + own);
#pragma unroll
        for (int i = 0; i < 16 * PARAMETERS; i++)
            sum(i) = 0.0F;
        if (first_row(step) < args.row.rows)
            Row(args, first_row(step) + own).backward(sums);
        int level = 0;
#pragma unroll 1
        for (; step >> level & 1; level++)
#pragma unroll
            for (int part = 0; part < 4 * PARAMETERS; part++) {
                const Four earlier = kept(level, part);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    sum(4 * part + i) += earlier.at[i];
            }
        if (level < args.depth)
#pragma unroll
            for (int part = 0; part < 4 * PARAMETERS; part++)
                kept(level,
                     part) = {{sum(4 * part), sum(4 * part + 1), sum(4 * part + 2), sum(4 * part + 3)}};
    }
#pragma unroll
    for (int part = 0; part < 2 * PARAMETERS; part++) {
        const int column = Runs::column_of(part % 2);
        Floats &run = sums[part / 2][part % 2];
        if (!args.dparameters[part / 2])
            continue;
        __syncthreads();
        fold_threads(false, run, threadIdx.y, blockDim.y, 1, blockDim.x);
        if (threadIdx.y == 0 && column < args.row.length)
            store_eight<WHOLE_RUN>(SGB_TYPE_F32,
                                   args.dparameters[part / 2] + 4 * (blockIdx.x * args.row.length + column),
                                   4, 8, run);
    }
}

extern "C" __global__ void __launch_bounds__(SGB_THREADS, 1)
    SGB_KERNEL(const __grid_constant__ SgbFusedNormArgs args) {
    pdl_wait();
    if constexpr (OPERATION == FORWARD)
        Row(args, (int64_t)blockIdx.x * blockDim.y + threadIdx.y).forward();
    else
        backward(args);
}
