// Applies a panel of reflectors together, in compact WY form: C -= V Y, where Y solves a triangle of V^T V
// against V^T C. A block owns some columns of one C, with any strides, and makes V^T V for itself.
#include "arch/ptx.cuh"
#include "qr/reflector.h"

constexpr int THREADS = 256, WARPS = THREADS / 32, PANEL = SGB_QR_PANEL, COLUMNS = SGB_QR_BLOCK_COLUMNS;
constexpr int WIDTH = PANEL + COLUMNS; // of V and C side by side
constexpr int RUN = 16 / sizeof(Real), STAGE_ROWS = 32, PITCH = STAGE_ROWS + RUN;
using Run = Vector<Real, RUN>;

// First a stage of rows, column by column, and then V^T [V C], whose last columns become Y.
using Staged = Real[WIDTH][PITCH];
using Products = Real[PANEL][WIDTH];

struct Update {
    const SgbQrArgs &args;
    int64_t matrix;
    int first;

    SGB_METHOD int columns() const { return sgb_min(args.columns - first, COLUMNS); }

    // 0 outside the panel.
    SGB_METHOD Real v(int row, int j) const {
        return row < args.rows && j < args.reflectors
                   ? sgb_reflector_row(sgb_real_at(&args.v, matrix, 0, j), j, row)
                   : 0;
    }

    SGB_METHOD void fetch(Real (&next)[WIDTH / WARPS], int top) const {
        const int row = top + (int)lane_index();
        const uint64_t corner =
            opaque(sgb_address(&args.c, matrix, row, first + (int)threadIdx.x / 32 - PANEL));
#pragma unroll
        for (int i = 0; i < WIDTH / WARPS; i++) {
            const int j = (int)threadIdx.x / 32 + i * WARPS, c = j - PANEL;
            next[i] = i < PANEL / WARPS                  ? v(row, j)
                      : row < args.rows && c < columns() ? global_at<Real>(corner + i * WARPS * args.c.column)
                                                         : 0;
        }
    }

    // A thread has 4 x 4 chains: reflectors lane % 8 + 8i against columns 16 warp + lane / 8 + 4k.
    SGB_INLINE int own_reflector() {
        return (int)lane_index() % 8;
    }
    SGB_INLINE int own_column() {
        return (int)(threadIdx.x / 32 * 16 + lane_index() / 8);
    }

    SGB_INLINE void add_stage(Real (&chains)[4][4], const Staged &staged) {
#pragma unroll 1
        for (int row = 0; row < STAGE_ROWS; row += RUN) {
            Run left[4], right[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                left[i] = reinterpret_cast<const Run &>(staged[own_reflector() + 8 * i][row]);
                right[i] = reinterpret_cast<const Run &>(staged[own_column() + 4 * i][row]);
            }
#pragma unroll
            for (int i = 0; i < RUN * 16; i++)
                chains[i / 4 % 4][i % 4] =
                    sgb_fma(left[i / 4 % 4].at[i / 16], right[i % 4].at[i / 16], chains[i / 4 % 4][i % 4]);
        }
    }

    SGB_METHOD void multiply(Products &products) const {
        Staged &staged = shared_at<Staged>(shared_start());
        Real totals[4][4] = {}, chains[4][4] = {}, next[WIDTH / WARPS];
        fetch(next, 0);
#pragma unroll 1
        for (int end = STAGE_ROWS; end < args.rows + STAGE_ROWS; end += STAGE_ROWS) {
#pragma unroll
            for (int i = 0; i < WIDTH / WARPS; i++)
                staged[threadIdx.x / 32 + i * WARPS][lane_index()] = next[i];
            __syncthreads();
            fetch(next, end);
            if ((int)threadIdx.x / 32 * 16 < PANEL + columns())
                add_stage(chains, staged);
            if (end % SGB_QR_CHUNK == 0 || end >= args.rows)
#pragma unroll
                for (int i = 0; i < 16; i++) {
                    totals[i / 4][i % 4] += chains[i / 4][i % 4];
                    chains[i / 4][i % 4] = 0;
                }
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < 16; i++)
            products[own_reflector() + i / 4 * 8][own_column() + i % 4 * 4] = totals[i / 4][i % 4];
    }

    // A thread takes one column, and the reflectors in the order in which they apply.
    SGB_METHOD void solve(Products &products, int column) const {
        const auto reflector = [&](int step) { return args.backwards ? args.reflectors - 1 - step : step; };
        Real y[PANEL];
#pragma unroll
        for (int step = 0; step < PANEL; step++)
            if (step < args.reflectors) {
                const int j = reflector(step);
                Real rest = products[j][column];
#pragma unroll
                for (int earlier = 0; earlier < step; earlier++)
                    rest = sgb_fma(-products[j][reflector(earlier)], y[earlier], rest);
                products[j][column] = y[step] = *sgb_real_at(&args.tau, matrix, j, 0) * rest;
            }
    }

    // A thread takes HELD rows of SHARE columns at a time.
    SGB_METHOD void subtract(const Products &products) const {
        constexpr int SHARE = COLUMNS / WARPS, HELD = 2;
        const int own = (int)threadIdx.x / 32 * SHARE;
#pragma unroll 1
        for (int top = (int)lane_index(); own < columns() && top < args.rows; top += 32 * HELD) {
            const auto for_elements = [&](auto body) {
                uint64_t column = opaque(sgb_address(&args.c, matrix, top, first + own));
#pragma unroll
                for (int c = 0; c < SHARE; c++, column += args.c.column)
#pragma unroll
                    for (int i = 0; i < HELD; i++)
                        if (top + 32 * i < args.rows && own + c < columns())
                            body(i, c, global_at<Real>(column + 32 * i * args.c.row));
            };
            Real held[HELD][SHARE] = {};
            for_elements([&](int i, int c, const Real &element) { held[i][c] = element; });
#pragma unroll 8
            for (int j = 0; j < args.reflectors; j++)
#pragma unroll
                for (int i = 0; i < HELD; i++) {
                    const Real factor = -v(top + 32 * i, j);
#pragma unroll
                    for (int c = 0; c < SHARE; c += RUN) {
                        const Run y = reinterpret_cast<const Run &>(products[j][PANEL + own + c]);
#pragma unroll
                        for (int k = 0; k < RUN; k++)
                            held[i][c + k] = sgb_fma(factor, y.at[k], held[i][c + k]);
                    }
                }
            for_elements([&](int i, int c, Real &element) { element = sgb_settled(held[i][c]); });
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, SGB_DOUBLE ? 1 : 2)
    SGB_KERNEL(const __grid_constant__ SgbQrArgs args) {
    static_assert(sizeof(Products) <= sizeof(Staged) && sizeof(Staged) <= SGB_SHARED_BYTES);
    Products &products = shared_at<Products>(shared_start());
    const int64_t tiles = ceil_div(args.columns, COLUMNS);
    pdl_wait();
#pragma unroll 1
    for (int64_t unit = blockIdx.x; unit < args.batch * tiles; unit += gridDim.x) {
        const Update update{args, unit / tiles, (int)(unit % tiles) * COLUMNS};
        update.multiply(products);
        __syncthreads();
        if (threadIdx.x < COLUMNS)
            update.solve(products, PANEL + (int)threadIdx.x);
        __syncthreads();
        update.subtract(products);
        __syncthreads();
    }
}
