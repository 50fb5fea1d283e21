// Factors a panel, one reflector at a time, in shared memory if it fits and otherwise in place.
//
// `warps` warps share a matrix by columns, and a block takes as many matrices as it has such teams. The warp
// that finishes the next column makes its reflector while the others go on. With SGB_TALL a whole block works
// on one column at a time.
#include "qr/columns.cuh"

using Pair = Vector<Real, 2>;
using Columns = Team<SGB_TALL>;

// Gives tau.
SGB_INLINE Real make_reflector(const Columns &team, Real *column, int j) {
    const RealBits tail = team.largest(column, j + 1);
    if (tail == 0)
        return 0;
    team.sync();
    const Real alpha = column[j], scale = sgb_column_scale(sgb_max(tail, sgb_size_bits(alpha)));
    const SgbReflector made = sgb_reflector(alpha, scale, team.sum(j + 1, [&](int row) {
        const Real scaled = column[row] * scale;
        return Pair{{scaled, scaled}};
    }));
    team.assign(column, j + 1, [&](int row) { return column[row] * scale * made.factor; });
    team.sync();
    if (team.leads())
        column[j] = made.beta;
    return made.tau;
}

SGB_INLINE void reflect(const Columns &team, Real *column, const Real *v, int j, Real tau) {
    const auto v_row = [&](int row) {
        const Real packed = v[row];
        return row == j ? 1 : packed;
    };
    const Real weight = tau * team.sum(j, [&](int row) { return Pair{{v_row(row), column[row]}}; });
    team.assign(column, j, [&](int row) { return sgb_fma(-v_row(row), weight, column[row]); });
}

// Applies a reflector to `count` columns that are `distance` values apart, two at a time.
template <int HELD>
SGB_INLINE void reflect_short(const ShortReflector<HELD> &reflector, Real *column, int distance, int count) {
#pragma unroll 1
    for (column += lane_index(); count > 0; count -= 2, column += 2 * distance) {
        const auto for_elements = [&](auto body) {
#pragma unroll
            for (int i = 0; i < 2 * HELD; i++)
                if (reflector.takes_part[i % HELD] && i / HELD < count)
                    body(i / HELD, i % HELD, column[i / HELD * distance + i % HELD * 32]);
        };
        Real held[2][HELD] = {};
        for_elements([&](int c, int i, const Real &element) { held[c][i] = element; });
        reflector.apply(held[0]);
        reflector.apply(held[1]);
        for_elements([&](int c, int i, Real &element) { element = sgb_settled(held[c][i]); });
    }
}

// Shared memory has 64 values for the teams to exchange, and then their panels.
template <bool IN_SHARED>
SGB_INLINE void factor(const SgbQrArgs &args, int64_t matrix) {
    const int team_index = (int)threadIdx.x / 32 / args.warps, rows = args.rows;
    const int warps = SGB_TALL ? 1 : args.warps, warp = (int)threadIdx.x / 32 % warps;
    const int columns =
        matrix < args.batch ? args.reflectors : 0; // a team without a matrix only joins the barriers
    Real *const shared = &shared_at<Real>(shared_start()), *const taus = shared + 32 + 2 * team_index;
    Real *const panel =
        IN_SHARED ? shared + 64 + team_index * rows * args.reflectors : sgb_real_at(&args.v, matrix, 0, 0);
    const auto column = [&](int j) {
        return IN_SHARED ? panel + j * rows : panel + j * (args.v.column / (int)sizeof(Real));
    };
    const Columns team{rows, shared};

    for (int j = warp; IN_SHARED && j < columns; j += warps)
        for (int row = (int)lane_index(); row < rows; row += 32)
            copy_async_padded<sizeof(Real)>((uint32_t)__cvta_generic_to_shared(column(j) + row),
                                            sgb_address(&args.v, matrix, row, j), sizeof(Real));
    commit_copies();
    await_copies<0>();
#pragma unroll 1
    for (int j = -1; j + 1 < args.reflectors; j++) {
        const int first = j + 1 + ((warp - j - 1) & (warps - 1));
        const bool all_at_once = IN_SHARED && rows <= SGB_QR_SHORT;
        if (all_at_once && j >= 0 && first < columns)
            with_rows_held(rows, [&](auto held) {
                reflect_short(ShortReflector<held.value>(column(j), j, rows, taus[j % 2]), column(first),
                              warps * rows, (columns - first + warps - 1) >> (__ffs(warps) - 1));
            });
#pragma unroll 1
        for (int later = first; later < (j < 0 || all_at_once ? sgb_min(columns, j + 2) : columns);
             later += warps) {
            if (j >= 0 && !all_at_once)
                reflect(team, column(later), column(j), j, taus[j % 2]);
            if (later == j + 1) {
                const Real tau = make_reflector(team, column(later), later);
                if (team.leads())
                    *sgb_real_at(&args.tau, matrix, later, 0) = taus[later % 2] = tau;
            }
        }
        __syncthreads();
    }
    for (int j = warp; IN_SHARED && j < columns; j += warps)
        for (int row = (int)lane_index(); row < rows; row += 32)
            *sgb_real_at(&args.v, matrix, row, j) = column(j)[row];
}

extern "C" __global__ void __launch_bounds__(SGB_DOUBLE ? 512 : 1024, 1)
    SGB_KERNEL(const __grid_constant__ SgbQrArgs args) {
    const int teams = (int)blockDim.x / 32 / args.warps;
    pdl_wait();
#pragma unroll 1
    for (int64_t first = (int64_t)blockIdx.x * teams; first < args.batch;
         first += (int64_t)gridDim.x * teams) {
        const int64_t matrix = first + threadIdx.x / 32 / args.warps;
        if (!SGB_TALL && args.in_shared)
            factor<true>(args, matrix);
        else
            factor<false>(args, matrix);
    }
}
