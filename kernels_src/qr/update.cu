// Applies a panel of reflectors together, in compact WY form: C -= V Y, where Y solves a triangle of V^T V
// against V^T C. A block owns some columns of one C, with any strides, and makes V^T V for itself.
//
// Where that leaves too few blocks, two launches share the rows out too. The first puts each chunk's products
// in the workspace. The second adds them up, and subtracts from its own rows.
#include "arch/ptx.cuh"
#include "qr/reflector.h"

constexpr int THREADS = SGB_QR_UPDATE_THREADS, PANEL = SGB_QR_PANEL, COLUMNS = SGB_QR_BLOCK_COLUMNS;
constexpr int WIDTH = PANEL + COLUMNS; // of V and C side by side
constexpr int RUN = 16 / sizeof(Real), STAGE_ROWS = 8 * RUN, SHARE = COLUMNS / 16;
using Run = Vector<Real, RUN>;
using Stage = Real[WIDTH][STAGE_ROWS + RUN];

struct Shared {
    Stage stages[2];
    // [V C]^T V, with the reflectors in the order in which they apply. Y then replaces C's part, in V's
    // order.
    Real products[WIDTH][PANEL + RUN];
};
static_assert(sizeof(Shared) <= SGB_SHARED_BYTES && THREADS == WIDTH);

SGB_INLINE Shared &shared() {
    return shared_at<Shared>(shared_start());
}

SGB_INLINE Run &run_at(Real &first) {
    return reinterpret_cast<Run &>(first);
}

// Every four lanes form a 2x2 square: shared memory then serves a 16-byte read in two passes, not four.
SGB_INLINE int lane_of_4() {
    return (int)(threadIdx.x / 16 % 2 * 2 + threadIdx.x % 2);
}
SGB_INLINE int lane_of_8() {
    return (int)(threadIdx.x / 2 % 8);
}

SGB_INLINE bool goes_by_runs(const SgbView &view) {
    return view.row == sizeof(Real) && (view.base | view.column | view.batch) % 16 == 0;
}

struct Update {
    const SgbQrArgs &args;
    int64_t matrix;
    int first, columns; // of C
    bool v_by_runs = goes_by_runs(args.v) && args.reflectors == PANEL, c_by_runs = goes_by_runs(args.c);

    SGB_METHOD int step_of(int j) const {
        return args.backwards && j < args.reflectors ? args.reflectors - 1 - j : j;
    }

    // Rows past the end are zeros, and so are the reflectors. Columns of C past the end are left as they are.
    template <bool OF_V>
    SGB_METHOD void copy(Stage &stage, int top) const {
        constexpr int COUNT = OF_V ? PANEL : COLUMNS;
        const SgbView &view = OF_V ? args.v : args.c;
        const auto to = [&](int row, int column) -> Real & {
            return stage[column + (OF_V ? 0 : PANEL)][row];
        };
        const auto address = [](Real &element) { return (uint32_t)__cvta_generic_to_shared(&element); };
        const uint64_t corner = sgb_address(&view, matrix, top, OF_V ? 0 : first);
        if ((OF_V ? v_by_runs && top >= PANEL : c_by_runs) && top + STAGE_ROWS <= args.rows) {
            const int row = (int)threadIdx.x % 8 * RUN, own = (int)threadIdx.x / 8;
            uint64_t from = corner + row * sizeof(Real) + own * view.column;
#pragma unroll
            for (int i = 0; i < COUNT; i += THREADS / 8, from += THREADS / 8 * view.column)
                copy_async_if(OF_V || own + i < columns, address(to(row, own + i)), from);
            return;
        }
        const int row = (int)threadIdx.x % STAGE_ROWS, own = (int)threadIdx.x / STAGE_ROWS;
        uint64_t from = corner + row * view.row + own * view.column;
#pragma unroll 4
        for (int j = own; j < (OF_V ? PANEL : columns);
             j += THREADS / STAGE_ROWS, from += THREADS / STAGE_ROWS * view.column)
            if (top + row < args.rows && (!OF_V || (top + row > j && j < args.reflectors)))
                copy_async_padded<sizeof(Real)>(address(to(row, j)), from, sizeof(Real));
            else
                to(row, j) = (Real)(OF_V && top + row == j && j < args.reflectors);
    }

    // Calls body(stage, its first row), while the next stage is on its way.
    template <class Body>
    SGB_METHOD void for_stages(int start, int end, Body body) const {
#pragma unroll 1
        for (int top = start - STAGE_ROWS, turn = 1; top < end; top += STAGE_ROWS, turn ^= 1) {
            if (top + STAGE_ROWS < end) {
                copy<true>(shared().stages[turn ^ 1], top + STAGE_ROWS);
                copy<false>(shared().stages[turn ^ 1], top + STAGE_ROWS);
                commit_copies();
            }
            if (top >= start)
                body(shared().stages[turn], top);
            await_copies<0>();
            __syncthreads();
        }
    }

    // Adds one chunk to the products. A thread has 8 reflectors against 4 columns.
    SGB_METHOD void multiply(int top, bool is_first) const {
        const int of_warp = (int)threadIdx.x / 32 * 32, own = of_warp + lane_of_8();
        Real chains[4][8] = {};
        for_stages(top, sgb_min(top + SGB_QR_CHUNK, args.rows), [&](Stage &stage, int) {
#pragma unroll 1
            for (int row = 0; row < (of_warp < PANEL + columns ? STAGE_ROWS : 0); row += RUN) {
                Run right[4];
#pragma unroll
                for (int c = 0; c < 4; c++)
                    right[c] = run_at(stage[own + 8 * c][row]);
#pragma unroll
                for (int j = 0; j < 8; j++) {
                    const Run left = run_at(stage[lane_of_4() + 4 * j][row]);
#pragma unroll
                    for (int i = 0; i < 4 * RUN; i++)
                        chains[i % 4][j] = sgb_fma(left.at[i / 4], right[i % 4].at[i / 4], chains[i % 4][j]);
                }
            }
        });
#pragma unroll
        for (int i = 0; i < 32; i++) {
            Real &total = shared().products[step_of(own + i / 8 * 8)][step_of(lane_of_4() + i % 8 * 4)];
            total = (is_first ? 0 : total) + chains[i / 8][i % 8];
        }
    }

    // Calls body(i, run in shared memory, its offset in a chunk's products) for this thread's share of them.
    template <class Body>
    SGB_METHOD void for_products(Body body) const {
#pragma unroll
        for (int i = 0; i < PANEL / RUN; i++)
            if (const int at = (i * THREADS + (int)threadIdx.x) * RUN; at / PANEL < PANEL + columns)
                body(i, run_at(shared().products[at / PANEL][at % PANEL]), at * sizeof(Real));
    }

    SGB_METHOD void add_products(uint64_t from) const {
        Run totals[PANEL / RUN] = {};
#pragma unroll 1
        for (int top = 0; top < args.rows; top += SGB_QR_CHUNK, from += SGB_QR_PRODUCTS * sizeof(Real))
            for_products([&](int i, Run &, uint64_t at) {
                const Run part = global_at<const Run>(from + at);
#pragma unroll
                for (int k = 0; k < RUN; k++)
                    totals[i].at[k] += part.at[k];
            });
        for_products([&](int i, Run &total, uint64_t) { total = totals[i]; });
    }

    // A thread takes one column. Y is zero past the last reflector.
    SGB_METHOD void solve(Real *column) const {
        Real y[PANEL];
#pragma unroll
        for (int step = 0; step < PANEL; step++) {
            const Real tau = *sgb_real_at(&args.tau, matrix, step < args.reflectors ? step_of(step) : 0, 0);
            Real rest = column[step];
#pragma unroll
            for (int earlier = 0; earlier < step; earlier++)
                rest = sgb_fma(-shared().products[step][earlier], y[earlier], rest);
            y[step] = step < args.reflectors ? tau * rest : 0;
        }
#pragma unroll
        for (int step = 0; step < PANEL; step++)
            column[step_of(step)] = y[step];
    }

    // Runs of the same rows, in every fourth column.
    SGB_METHOD void store(Run (&runs)[SHARE], int row, int column) const {
        uint64_t to = sgb_address(&args.c, matrix, row, first + column);
#pragma unroll
        for (int i = 0; i < SHARE * RUN; i++)
            runs[i / RUN].at[i % RUN] = sgb_settled(runs[i / RUN].at[i % RUN]);
        if (c_by_runs && row + RUN <= args.rows) {
#pragma unroll
            for (int c = 0; c < SHARE; c++, to += 4 * args.c.column)
                if (4 * c < columns - column)
                    global_at<Run>(to) = runs[c];
            return;
        }
#pragma unroll
        for (int c = 0; c < SHARE; c++, to += 4 * args.c.column)
#pragma unroll
            for (int i = 0; i < RUN; i++)
                if (4 * c < columns - column && row + i < args.rows)
                    global_at<Real>(to + i * args.c.row) = runs[c].at[i];
    }

    // A thread has a run of rows in SHARE columns.
    SGB_METHOD void subtract(int start, int end) const {
        const int of_warp = (int)threadIdx.x / 32 * 4 * SHARE, own = of_warp + lane_of_4();
        const int row = lane_of_8() * RUN;
        for_stages(start, end, [&](Stage &stage, int top) {
            if (of_warp >= columns)
                return;
            Run held[SHARE];
#pragma unroll
            for (int c = 0; c < SHARE; c++)
                held[c] = run_at(stage[PANEL + own + 4 * c][row]);
#pragma unroll 2
            for (int j = 0; j < args.reflectors; j += RUN) {
                Run v[RUN];
#pragma unroll
                for (int k = 0; k < RUN; k++)
                    v[k] = run_at(stage[j + k][row]);
#pragma unroll
                for (int c = 0; c < SHARE; c++) {
                    const Run y = run_at(shared().products[PANEL + own + 4 * c][j]);
#pragma unroll
                    for (int i = 0; i < RUN * RUN; i++)
                        held[c].at[i % RUN] =
                            sgb_fma(-v[i / RUN].at[i % RUN], y.at[i / RUN], held[c].at[i % RUN]);
                }
            }
            store(held, top + row, own);
        });
    }
};

// That share a multiprocessor. Before Hopper, its shared memory holds no more than two.
constexpr int BLOCKS = SGB_DOUBLE || __CUDA_ARCH__ < 900 ? 2 : 4;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbQrArgs args) {
    const int tiles = ceil_div(args.columns, COLUMNS), chunks = ceil_div(args.rows, SGB_QR_CHUNK);
    const int start = (int)blockIdx.y * args.part_rows,
              end = start + sgb_min(args.part_rows, args.rows - start);
    pdl_wait();
#pragma unroll 1
    for (int64_t unit = blockIdx.x; unit < args.batch * tiles; unit += gridDim.x) {
        const int first = (int)(unit % tiles) * COLUMNS;
        const Update update{args, unit / tiles, first, sgb_min(args.columns - first, COLUMNS)};
        const auto partials = [&](int chunk) {
            return args.partials + (unit * chunks + chunk) * (SGB_QR_PRODUCTS * sizeof(Real));
        };
        if (args.phase == SGB_QR_SUBTRACT)
            update.add_products(partials(0));
#pragma unroll 1
        for (int top = start; args.phase != SGB_QR_SUBTRACT && top < end; top += SGB_QR_CHUNK) {
            update.multiply(top, top == start || args.phase == SGB_QR_MULTIPLY);
            if (args.phase == SGB_QR_MULTIPLY) {
                __syncthreads();
                update.for_products([&](int, const Run &run, uint64_t at) {
                    global_at<Run>(partials(top / SGB_QR_CHUNK) + at) = run;
                });
            }
            __syncthreads();
        }
        if (args.phase == SGB_QR_MULTIPLY)
            continue;
        __syncthreads();
        if ((int)threadIdx.x < update.columns)
            update.solve(shared().products[PANEL + threadIdx.x]);
        update.subtract(start, end);
    }
}
