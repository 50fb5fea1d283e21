// Either pass of a token's log-probability. Forward, a block is the team for one row, which it reads twice.
// Backward, it takes four runs for each thread.
#include "rows/teams.cuh"
#include "tokens/args.h"

struct Row : Runs {
    const SgbLogProbArgs &args;
    uint64_t start;

    SGB_METHOD int type() const { return SGB_TYPE == SGB_TYPE_16 ? args.logits.type : SGB_TYPE; }

    SGB_METHOD Eight<2 * SIZE> fetch(int run) const {
        Eight<2 * SIZE> fetched;
        fetched.template load<LAYOUT>(type(), start + (int64_t)column_of(run) * SIZE, step() * SIZE,
                                      count_of(run));
        return fetched;
    }

    // Its order is free, so many loads can be in flight.
    SGB_METHOD float maximum() const {
        constexpr int AT_ONCE = WHOLE && SIZE == 2 ? 8 : 4;
        Floats largest, values;
#pragma unroll
        for (float &each : largest)
            each = -SGB_INFINITY;
#pragma unroll 1
        for (int first = 0; count_of(first) > 0; first += AT_ONCE) {
            Eight<2 * SIZE> fetched[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                fetched[i] = fetch(first + i);
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                fetched[i].widen(type(), values);
                if (count_of(first + i) > 0)
                    Pair{largest, true, true}.take(count_of(first + i), values);
            }
        }
        return fold_team(true, args.depth, largest);
    }

    // change(values) turns a run's logits into its terms.
    template <class Change>
    SGB_METHOD float sum(Change change) const {
        Floats sums;
        fold_own(
            false, args.depth, sums, [&](int run) { return fetch(run); },
            [&](int run, const Eight<2 * SIZE> &fetched, Pair pair) {
                if (count_of(run) <= 0)
                    return;
                Floats terms;
                fetched.widen(type(), terms);
                change(terms);
                pair.take(count_of(run), terms);
            });
        return fold_team(false, args.depth, sums);
    }

    SGB_METHOD void score(uint32_t row) const {
        const float temperature = sgb_temperature_of(&args, row), largest = maximum();
        const float centre = sgb_fmax(-SGB_INFINITY, largest) / temperature + 0.0F;
        const float total = sum([&](Floats &terms) {
            sgb_divide_all(terms, 8, temperature);
#pragma unroll
            for (float &term : terms)
                term = sgb_exp(term - centre);
        });
        if (threadIdx.x == 0)
            sgb_store_log_prob(&args, row, centre, total);
    }

    SGB_METHOD void differentiate(uint32_t row, int first) const {
        const Eight<2 * SIZE> fetched[] = {fetch(first), fetch(first + 1), fetch(first + 2),
                                           fetch(first + 3)};
        const SgbScored scored = sgb_scored(&args, row);
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const int column = column_of(first + j), count = count_of(first + j);
            Floats values;
            if (count <= 0)
                return;
            fetched[j].widen(type(), values);
            sgb_divide_all(values, 8, args.temperature);
#pragma unroll
            for (int i = 0; i < 8; i++)
                values[i] =
                    scored.token < 0 ? 0.0F : sgb_logit_gradient(&scored, column + i * step(), values[i]);
            sgb_divide_all(values, 8, args.temperature);
            store_eight<LAYOUT>(type(), args.out + ((int64_t)row * length + column) * SIZE, step() * SIZE,
                                count, values);
        }
    }
};

extern "C" __global__ void __launch_bounds__(SGB_THREADS)
    SGB_KERNEL(const __grid_constant__ SgbLogProbArgs args) {
    const Row row = {{args.vocabulary}, args, sgb_logits_of(&args, blockIdx.x)};
    pdl_wait();
    if (SGB_BACKWARD)
        row.differentiate(blockIdx.x, 4 * (int)blockIdx.y);
    else
        row.score(blockIdx.x);
}
