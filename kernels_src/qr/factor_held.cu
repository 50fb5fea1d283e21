// Factors a panel of up to 8 chunks in registers. A block takes a matrix.
//
// A warp holds one chunk of SLOTS columns, SGB_HELD rows to a lane. The warps with the same columns are a
// group, and the groups take columns in turn. If the block cannot hold all of them, it takes some at a time,
// and first applies the reflectors that it has made.
#include "qr/columns.cuh"

constexpr int HELD = SGB_HELD, SLOTS = 16 / sizeof(Real), WARPS = SGB_QR_HOLDING_WARPS;
using Values = Vector<Real, SLOTS>;
using Column = Real[HELD];

// With no registers to spare, it then finds its addresses afresh.
constexpr bool CROWDED = __CUDA_ARCH__ >= 1200 && SGB_DOUBLE && HELD > 16;

// A panel that is short for this kernel passes each reflector through shared memory, which has two places for
// it. Others read it from the matrix.
constexpr bool SHORT = 32 * HELD < SGB_QR_CHUNK;
struct Passed {
    Real v[HELD][32], tau;
};
static_assert((SHORT ? 2 * sizeof(Passed) : 2 * WARPS * sizeof(Values)) <= SGB_SHARED_BYTES);

SGB_INLINE Passed &passed(int j) {
    return (&shared_at<Passed>(shared_start()))[j % 2];
}

struct Holder {
    const SgbQrArgs &args;
    int64_t matrix;
    int chunks = SHORT ? 1 : ceil_div(args.rows, SGB_QR_CHUNK), warp = warp_index(), group = warp / chunks;
    int top = warp % chunks * SGB_QR_CHUNK + (int)lane_index(); // the lane's first row
    int count = ceil_div(args.rows - top, 32);                  // of its rows that exist; the rest are zeros
    int turn = 0;
    Column held[SLOTS] = {};

    SGB_METHOD Holder(const SgbQrArgs &arguments, int64_t index) : args(arguments), matrix(index) {}

    SGB_METHOD void load(Column &column, int j) const {
        const Real *from = sgb_real_at(&args.v, matrix, CROWDED ? (int)pinned(top) : top, j);
        const int present = j < args.reflectors ? count : 0;
#pragma unroll
        for (int i = 0; i < HELD; i++)
            column[i] = i < present ? from[32 * i] : 0;
    }

    // Gives each chunk's values, from the group's warps.
    SGB_METHOD const Values *share(const Values &own) {
        Values *all = &shared_at<Values>(shared_start()) + (turn ^= WARPS);
        if (lane_index() == 0)
            all[warp] = own;
        asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "r"(32 * chunks) : "memory");
        return all + group * chunks;
    }

    // Of the column sums whose accumulators these are, from FIRST on.
    template <int FIRST, int END>
    SGB_METHOD Values totals_of(Values chains) {
        Values totals = {};
#pragma unroll
        for (int slot = FIRST; slot < END; slot++)
            chains.at[slot] = fold_lanes(chains.at[slot]);
        const Values *parts = chunks > 1 ? share(chains) : nullptr;
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; chunk++) {
            const Values part = parts ? parts[chunk] : chains;
#pragma unroll
            for (int slot = FIRST; slot < END; slot++)
                totals.at[slot] += part.at[slot];
        }
        return totals;
    }

    // To the slots from FIRST on. Only a lane's first row can lie above the reflector's own.
    template <int FIRST, bool IS_PASSED>
    SGB_METHOD void apply(int j) {
        const Real tau = IS_PASSED ? passed(j).tau : *sgb_real_at(&args.tau, matrix, j, 0);
        Column v;
        Values chains = {};
        if constexpr (IS_PASSED) {
#pragma unroll
            for (int i = 0; i < HELD; i++)
                v[i] = passed(j).v[i][lane_index()];
        } else {
            load(v, j);
        }
        v[0] = top == j ? 1 : v[0];
#pragma unroll
        for (int i = 0; i < HELD; i++)
#pragma unroll
            for (int slot = FIRST; slot < SLOTS; slot++)
                if (i > 0 || top >= j)
                    chains.at[slot] = sgb_fma(v[i], held[slot][i], chains.at[slot]);
        const Values sums = totals_of<FIRST, SLOTS>(chains);
#pragma unroll
        for (int slot = FIRST; slot < SLOTS; slot++) {
            const Real weight = tau * sums.at[slot];
#pragma unroll
            for (int i = 0; i < HELD; i++) {
                const Real reflected = sgb_fma(-v[i], weight, held[slot][i]);
                held[slot][i] = i < count && (i > 0 || top >= j) ? reflected : held[slot][i];
            }
        }
    }

    // Makes column j its reflector, and gives tau.
    SGB_METHOD Real make(Column &column, int j) {
        const auto in_tail = [&](int i) { return i > 0 || top > j; };
        RealBits tail = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++)
            tail = in_tail(i) ? sgb_max(tail, sgb_size_bits(column[i])) : tail;
        tail = largest_of_lanes(tail);
        Real alpha = __shfl_sync(~0U, column[0], j);
        if (chunks > 1) {
            const Values *parts = share({{sgb_real_from(tail), alpha}});
            alpha = parts[0].at[1];
#pragma unroll 1
            for (int chunk = 0; chunk < chunks; chunk++)
                tail = sgb_max(tail, sgb_real_bits(parts[chunk].at[0]));
        }
        if (!tail)
            return 0;
        const Real scale = sgb_column_scale(sgb_max(tail, sgb_size_bits(alpha)));
        Values squares = {};
#pragma unroll
        for (int i = 0; i < HELD; i++)
            if (in_tail(i)) {
                column[i] *= scale;
                squares.at[0] = sgb_fma(column[i], column[i], squares.at[0]);
            }
        const SgbReflector made = sgb_reflector(alpha, scale, totals_of<0, 1>(squares).at[0]);
#pragma unroll
        for (int i = 0; i < HELD; i++)
            column[i] = i >= count   ? 0
                        : in_tail(i) ? column[i] * made.factor
                        : top == j   ? made.beta
                                     : column[i];
        return made.tau;
    }

    SGB_METHOD void store(const Column &column, int j, Real tau) const {
        Real *to = sgb_real_at(&args.v, matrix, top, j);
        const int stored = tau != 0 || j ? count : 0; // a NaN that nothing has touched keeps its bits
#pragma unroll
        for (int i = 0; i < HELD; i++)
            if (i < stored)
                to[32 * i] = sgb_settled(column[i]);
        if (top == j)
            *sgb_real_at(&args.tau, matrix, j, 0) = tau;
    }

    SGB_INLINE void pass(const Column &column, int j, Real tau) {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            passed(j).v[i][lane_index()] = column[i];
        if (lane_index() == 0)
            passed(j).tau = tau;
    }

    // A slot that has been stored is reflected on with the rest, which spares a second copy of the code.
    template <int SLOT = 0>
    SGB_METHOD void factor_slots(int first, int groups) {
#pragma unroll 1
        for (int j = first; j < sgb_min(first + groups, args.reflectors); j++) {
            const bool owns = j - first == group;
            const Real tau = owns ? make(held[SLOT], j) : 0;
            if (owns)
                SHORT ? pass(held[SLOT], j, tau) : store(held[SLOT], j, tau);
            __syncthreads();
            if (owns && SHORT)
                store(held[SLOT], j, tau);
            apply<SLOT, SHORT>(j);
        }
        if constexpr (SLOT + 1 < SLOTS)
            factor_slots<SLOT + 1>(first + groups, groups);
    }

    SGB_METHOD void factor() {
        const int groups = (int)blockDim.x / 32 / chunks;
#pragma unroll 1
        for (int first = 0; first < args.reflectors; first += groups * SLOTS) {
#pragma unroll
            for (int slot = 0; slot < SLOTS; slot++)
                load(held[slot], first + slot * groups + group);
#pragma unroll 1
            for (int j = 0; j < first; j++)
                apply<0, false>(j);
            factor_slots(first, groups);
            __syncthreads();
        }
    }
};

extern "C" __global__ void
__launch_bounds__(32 * WARPS, HELD > 16 || (__CUDA_ARCH__ >= 1200 && SGB_DOUBLE && HELD == 16) ? 1 : 2)
    SGB_KERNEL(const __grid_constant__ SgbQrArgs args) {
    pdl_wait();
#pragma unroll 1
    for (int64_t matrix = blockIdx.x; matrix < args.batch; matrix += gridDim.x)
        Holder(args, matrix).factor();
}
