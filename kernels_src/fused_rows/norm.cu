// Either pass of a fused norm. A team takes several rows in turn. A thread has one run in each half of the
// padded row, so that RoPE's pairs lie within it. With more SGB_RUNS, the team is a warp and needs no
// barrier.
//
// It loads each row while it works on the one before. But a forward kernel that is compiled for SGB_LENGTH
// needs so few registers that more blocks hide the loads better.
//
// A team's rows are a subtree of the parameters' sums, and come in the order in which they meet. The levels
// of that tree follow the two that fold_team() has in shared memory. Teams that share a warp take
// neighbouring rows, and a block leaves a partial sum for each of those.
#include "fused_rows/args.h"
#include "rows/teams.cuh"

constexpr int OPERATION = SGB_OPERATION, FORWARD = OPERATION % SGB_SUM_BACK, BACKWARD = OPERATION != FORWARD;
constexpr int PARAMETERS = FORWARD == SGB_LAYER ? 2 : 1;
constexpr int EARLY_TERMS =
    SGB_ROTATES || FORWARD == SGB_LAYER ? 1 : SGB_NORM_TERMS; // that registers can await
constexpr int RUNS = SGB_RUNS, ELEMENTS = 8 * RUNS, TEAM = RUNS > 2 ? 32 : SGB_LENGTH / 16;
static_assert(RUNS == 2 || (SGB_LENGTH == TEAM * ELEMENTS && !SGB_ROTATES));
constexpr bool LOADS_AHEAD = !SGB_LENGTH || BACKWARD;
constexpr int BLOCKS = RUNS > 2                               ? (BACKWARD   ? 1
                                                                 : RUNS > 3 ? 2
                                                                            : 3)
                       : SGB_LENGTH                           ? (BACKWARD ? 2 : 5 - SGB_ROTATES)
                       : OPERATION == SGB_RMS && !SGB_ROTATES ? 2
                                                              : 1;

template <class Body>
SGB_INLINE void for_each(int count, Body body) {
#pragma unroll
    for (int i = 0; i < count; i++)
        body(i);
}

// A thread's elements of a row, as they lie in memory.
struct Held {
    alignas(16) uint32_t pairs[4 * RUNS];

    // Those past the length are zeros.
    SGB_INLINE Held at(uint64_t row, int length) {
        Held held = {};
        for_each(RUNS, [&](int run) {
            load_if(Runs::column_of(run) < length, reinterpret_cast<Chunk &>(held.pairs[4 * run]),
                    row + 2 * Runs::column_of(run));
        });
        return held;
    }

    // Rounds value(i).
    template <class Value>
    SGB_INLINE Held of(Value value) {
        Held held;
        for_each(4 * RUNS,
                 [&](int i) { held.pairs[i] = round_pair<SGB_TYPE>(value(2 * i), value(2 * i + 1)); });
        return held;
    }

    SGB_METHOD void store(uint64_t row, int length) const {
        for_each(RUNS, [&](int run) {
            if (Runs::column_of(run) < length)
                global_at<Chunk>(row + 2 * Runs::column_of(run)) =
                    reinterpret_cast<const Chunk &>(pairs[4 * run]);
        });
    }

    SGB_METHOD float operator[](int i) const { return Packed<SGB_TYPE, 2>{{{pairs[i / 2]}}}[i % 2]; }

    SGB_METHOD void add(const Held &more) {
        for_each(4 * RUNS, [&](int i) { pairs[i] = add_pairs<SGB_TYPE>(pairs[i], more.pairs[i]); });
    }

    // As sgb_rotated() does.
    SGB_METHOD Held rotated(const Held &cos, const Held &sin) const {
        Held held;
        for_each(8, [&](int i) {
            const uint32_t other = pairs[i ^ 4] ^ (i / 4 == BACKWARD ? PAIR_SIGNS : 0);
            held.pairs[i] = add_pairs<SGB_TYPE>(multiply_pairs<SGB_TYPE>(pairs[i], cos.pairs[i]),
                                                multiply_pairs<SGB_TYPE>(other, sin.pairs[i ^ 4 * BACKWARD]));
        });
        return held;
    }
};

// One past the last has a length of 0. Kernels that rotate take no sums of rows.
struct Place {
    const SgbFusedNormArgs *args;
    int number, length;

    SGB_METHOD Place(const SgbFusedNormArgs &given, int wanted)
        : args(&given), number(wanted), length(wanted < given.row.rows ? (int)given.row.length : 0) {}

    SGB_METHOD uint64_t in(uint64_t array) const { return array + (int64_t)number * (2 * length); }
    SGB_METHOD Held load(uint64_t array) const { return Held::at(in(array), array ? length : 0); }
    SGB_METHOD Held load_table(uint64_t table) const {
        return SGB_ROTATES ? Held::at(table + sgb_table_offset(args, number), length) : Held{};
    }
    SGB_METHOD uint64_t added_array() const {
        return SGB_ROTATES ? 0 : BACKWARD ? args->residual_grad : args->addend;
    }
};

// A row whose loads are in flight.
struct Arriving : Place {
    SgbRowState state = sgb_row_start(length ? OPERATION : FORWARD, &args->row, number);
    Held x = load(args->row.x), addend = !BACKWARD && added_array() ? load(added_array()) : Held{},
         grads[SGB_NORM_TERMS], cos, sin;

    SGB_METHOD Arriving(const SgbFusedNormArgs &given, int wanted) : Place(given, wanted) {
        for_each(BACKWARD * EARLY_TERMS, [&](int i) { grads[i] = load(given.grads[i]); });
        if (BACKWARD)
            cos = load_table(given.cos), sin = load_table(given.sin);
    }
};

// It takes fewer registers, which leaves room for the next one's loads.
struct Row : Place {
    SgbRowState state;
    Held x, grad, residual_grad, weight;

    SGB_METHOD explicit Row(const Arriving &arrived) : Place(arrived), state(arrived.state), x(arrived.x) {
        weight = Held::at(args->row.weight, length);
        if (FORWARD == SGB_RMS)
            state.centre = 0.0F; // as it is, but now a constant
        if constexpr (BACKWARD) {
            grad = SGB_ROTATES ? arrived.grads[0].rotated(arrived.cos, arrived.sin) : arrived.grads[0];
            for (int i = 1; !SGB_ROTATES && i < SGB_NORM_TERMS; i++)
                if (args->grads[i])
                    grad.add(i < EARLY_TERMS ? arrived.grads[i] : load(args->grads[i]));
            residual_grad = added_array() ? load(added_array()) : Held{};
        } else {
            if (added_array())
                x.add(arrived.addend);
            grad = x; // which is not used
        }
    }

    SGB_METHOD void make_passes() {
#pragma unroll
        for (int pass = 0; pass < sgb_row_passes(OPERATION); pass++) {
            Floats sums = {};
            const auto term = [&](int i) {
                return sgb_row_term(OPERATION, pass, 0, &state, {x[i], grad[i], weight[i]});
            };
            for_each(16, [&](int i) { // runs 0 and 1 first take in runs 2 and 3
                const float own = i + 16 < ELEMENTS ? term(i) + term(i + 16) : term(i);
                if (Runs::column_of(i / 8) < length)
                    sums[i % 8] = i < 8 ? own : sums[i % 8] + own;
            });
            sgb_row_end_pass(OPERATION, pass, &args->row, fold_team(false, 0, sums), &state);
        }
    }

    SGB_METHOD Held normalised() const {
        if (FORWARD == SGB_RMS && args->row.normalised_type == SGB_TYPE) {
            Held unit = Held::of([&](int i) { return sgb_normalised(&state, x[i]); });
            for_each(4 * RUNS, [&](int i) {
                unit.pairs[i] = multiply_pairs<SGB_TYPE>(unit.pairs[i], weight.pairs[i]);
            });
            return unit;
        }
        const Held bias =
            FORWARD == SGB_LAYER ? Held::at(args->row.bias, args->row.bias ? length : 0) : Held{};
        return Held::of([&](int i) {
            return sgb_row_result(FORWARD, SGB_TYPE_F32, &args->row, &state, {x[i], 0.0F, weight[i]},
                                  bias[i]);
        });
    }

    SGB_METHOD void forward() {
        [[maybe_unused]] const Held cos = load_table(args->cos), sin = load_table(args->sin);
        if (added_array())
            x.store(in(args->sum), length);
        make_passes();
        (SGB_ROTATES ? normalised().rotated(cos, sin) : normalised()).store(in(args->row.out), length);
        if (threadIdx.x == 0 && length)
            sgb_row_store_once(OPERATION, &args->row, number, &state);
    }

    // Gives the row's terms of the parameters' gradients.
    SGB_METHOD void backward(float (&terms)[ELEMENTS * PARAMETERS]) {
        if (!SGB_ROTATES && args->row.out)
            normalised().store(in(args->row.out), length);
        make_passes();
        Held dx = Held::of([&](int i) {
            return sgb_row_result(OPERATION, SGB_TYPE_F32, &args->row, &state, {x[i], grad[i], weight[i]},
                                  0.0F);
        });
        if (added_array())
            dx.add(residual_grad);
        dx.store(in(args->dx), length);
        for_each(ELEMENTS, [&](int i) {
            terms[ELEMENTS * (PARAMETERS - 1) + i] = grad[i];
            terms[i] = sgb_row_term(SGB_WEIGHT_GRADIENT, 0, 0, &state, {x[i], grad[i], 1.0F});
        });
    }
};

// Takes a row's terms in, like the carries of a counter. After the last row, `sums` has the team's.
SGB_INLINE void carry(uint32_t step, int depth, float (&sums)[ELEMENTS * PARAMETERS]) {
    constexpr int PARTS = ELEMENTS * PARAMETERS / 4;
    const auto kept = [&](int level, int part) -> Four & {
        return shared_at<Four>(shared_start() +
                               16 * ((4 + PARTS * level + part) * blockDim.x * blockDim.y + own_thread()));
    };
    int level = 0;
#pragma unroll 1
    for (; step >> level & 1; level++)
        for_each(PARTS, [&](int part) {
            const Four earlier = kept(level, part);
            for_each(4, [&](int i) { sums[4 * part + i] += earlier.at[i]; });
        });
    if (level < depth)
        for_each(PARTS, [&](int part) {
            kept(level,
                 part) = {{sums[4 * part], sums[4 * part + 1], sums[4 * part + 2], sums[4 * part + 3]}};
        });
}

extern "C" __global__ void __launch_bounds__(SGB_THREADS, BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbFusedNormArgs args) {
#if SGB_LENGTH
    __builtin_assume(args.row.length == SGB_LENGTH);
    __builtin_assume(blockDim.x == TEAM);
    __builtin_assume(blockDim.y == SGB_THREADS / TEAM);
    __builtin_assume(threadIdx.x < TEAM);
#endif
    const int sharing = ceil_div(32, (int)blockDim.x), classes = (int)gridDim.x * sharing,
              length = (int)args.row.length;
    const int own_class = (int)(blockIdx.x * sharing + threadIdx.y % sharing),
              place = (int)threadIdx.y / sharing;
    const int lap = (int)(gridDim.x * blockDim.y), first = own_class + classes * place;
    const bool sums_rows = BACKWARD && (args.dparameters[0] || args.dparameters[1]);
    float sums[ELEMENTS * PARAMETERS];
    const auto row_at = [&](uint32_t step) {
        return step >> args.depth ? (int)args.row.rows
                                  : first + lap * (int)(__brev(step) >> 1 >> (31 - args.depth));
    };
    pdl_wait();
    Arriving next(args, LOADS_AHEAD ? first : (int)args.row.rows);
#pragma unroll 1
    for (uint32_t step = 0; step >> args.depth == 0; step++) {
        Row row(LOADS_AHEAD ? next : Arriving(args, row_at(step)));
        if (LOADS_AHEAD)
            next = Arriving(args, row_at(step + 1));
        if constexpr (BACKWARD)
            row.backward(sums);
        else
            row.forward();
        if (sums_rows)
            carry(step, args.depth, sums);
    }
    for_each(BACKWARD * RUNS * PARAMETERS, [&](int part) {
        const int column = Runs::column_of(part % RUNS);
        Floats &run = reinterpret_cast<Floats &>(sums[8 * part]);
        if (!args.dparameters[part / RUNS])
            return;
        __syncthreads();
        fold_threads(false, run, place, blockDim.y / sharing, 1, blockDim.x * sharing);
        if (place == 0 && column < length)
            store_eight<WHOLE_RUN>(SGB_TYPE_F32,
                                   args.dparameters[part / RUNS] + 4 * ((int64_t)own_class * length + column),
                                   4, 8, run);
    });
}
