// A whole row operation. A team takes a row.
// With four runs for each thread the row stays in registers, and otherwise every pass reads it again.
#include "rows/teams.cuh"

constexpr int OPERATION = SGB_OPERATION;
constexpr bool BACKWARD = OPERATION >= SGB_SUM_BACK;

// A team beyond the last row has a length of 0.
struct Row : Runs {
    const SgbRowLaunch &launch;
    const SgbRowArgs &args;
    int64_t row;
    SgbRowState state;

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
            terms[i] = sgb_row_term(OPERATION, pass, launch.squared, &state, elements[i]);
        pair.take(count_of(run), terms);
    }

    SGB_METHOD void end_pass(int pass, Floats &sums) {
        const int operation = OPERATION == SGB_SUM ? sgb_min<int>(args.operation, SGB_MEAN) : OPERATION;
        sgb_row_end_pass(operation, pass, &args,
                         fold_team(sgb_row_finds_maximum(OPERATION, pass), launch.depth, sums), &state);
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
        with_type(OPERATION == SGB_RMS ? args.normalised_type : SGB_TYPE_F32, [&](auto normalised) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                results[i] =
                    powers ? powers[i] * state.scale
                           : sgb_row_result(OPERATION, normalised.value, &args, &state, elements[i], bias[i]);
        });
        store_eight<LAYOUT>(type, args.out + (row * args.length + column_of(run)) * size, step() * size,
                            count, results);
    }

    SGB_METHOD void run_in_registers() {
        const Fetched fetched[] = {fetch(0), fetch(1), fetch(2), fetch(3)};
        Floats terms[4];
#pragma unroll
        for (int pass = 0; pass < sgb_row_passes(OPERATION); pass++) {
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
        for (int pass = 0; pass < sgb_row_passes(OPERATION); pass++) {
            Floats sums;
            fold_own(
                sgb_row_finds_maximum(OPERATION, pass), launch.depth, sums,
                [&](int run) { return fetch(run); },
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
    SGB_KERNEL(const __grid_constant__ SgbRowLaunch launch) {
    const SgbRowArgs &args = launch.row;
    const int64_t wanted = (int64_t)blockIdx.x * blockDim.y + threadIdx.y,
                  index = sgb_min(wanted, args.rows - 1);
    pdl_wait();
    Row row = {{wanted == index ? (int)args.length : 0},
               launch,
               args,
               index,
               sgb_row_start(OPERATION, &args, index)};
    if (launch.depth == 0 &&
        (WHOLE || SGB_THREADS < 1024)) // spread runs need more registers for their addresses
        row.run_in_registers();
    else
        row.run_from_memory();
    if (threadIdx.x == 0 && wanted == index)
        sgb_row_store_once(OPERATION, &args, index, &row.state);
}
