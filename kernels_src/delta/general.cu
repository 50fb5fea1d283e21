// One phase of the delta op, for any type, tier, dimensions and alignment. A block is a team.
#include "arch/mma.cuh"
#include "delta/backward.h"

constexpr int PITCH = SGB_PANEL_DEPTH + 4;
using Panel = float[SGB_SIDE][PITCH]; // by row of A or column of B, and then by term

// `operand` has terms along its rows. What lies beyond `count` x `terms` becomes zeros.
SGB_INLINE void fill(Panel &panel, SgbOperand operand, int count, int terms) {
    float values[SGB_SIDE * SGB_PANEL_DEPTH / SGB_TEAM_THREADS];
    const bool along = operand.column == 1;
    const int first = (int)(along ? threadIdx.x / 32 : threadIdx.x % SGB_SIDE);
    const int term = (int)(along ? threadIdx.x % 32 : threadIdx.x / SGB_SIDE), down = along ? 8 : 0,
              across = along ? 0 : 4;
#pragma unroll
    for (int n = 0; n < 8; n++) {
        const int i = first + n * down, j = term + n * across;
        values[n] = i < count && j < terms ? operand.at[i * operand.row + j * operand.column] : 0.0F;
    }
#pragma unroll
    for (int n = 0; n < 8; n++)
        panel[first + n * down][term + n * across] = values[n];
}

template <int FORMAT>
SGB_INLINE uint32_t pair_at(const Panel &panel, int i, int term) {
    return round_pair<FORMAT>(panel[i][term], panel[i][term + 1]);
}

// A warp has 16 rows and 32 columns of a square, laid out as mma has them.
struct Chains {
    int row = (int)(threadIdx.x / 32 % 4 * 16 + lane_index() / 4), left = (int)(threadIdx.x / 128 * 32);
    float at[4][4];

    SGB_METHOD int row_of(int e) const { return row + e / 2 * 8; }
    SGB_METHOD int column_of(int n, int e) const { return left + 8 * n + (int)lane_index() % 4 * 2 + e % 2; }

    template <int FORMAT>
    SGB_METHOD void add_on_tensor_cores(const Panel &a, const Panel &b) {
#pragma unroll
        for (int step = 0; step < SGB_PANEL_DEPTH / 16; step++) {
            const int term = 16 * step + (int)lane_index() % 4 * 2;
            const uint32_t rows[] = {pair_at<FORMAT>(a, row, term), pair_at<FORMAT>(a, row + 8, term),
                                     pair_at<FORMAT>(a, row, term + 8),
                                     pair_at<FORMAT>(a, row + 8, term + 8)};
#pragma unroll
            for (int n = 0; n < 4; n++) {
                const int column = left + 8 * n + (int)lane_index() / 4;
                const uint32_t columns[] = {pair_at<FORMAT>(b, column, term),
                                            pair_at<FORMAT>(b, column, term + 8)};
                mma_16x8x16<FORMAT>(at[n], rows, columns);
            }
        }
    }

    SGB_METHOD void add(const Panel &a, const Panel &b) {
#pragma unroll 1
        for (int term = 0; term < SGB_PANEL_DEPTH; term += 4)
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const Four x = reinterpret_cast<const Four &>(a[row_of(i % 4)][term]);
                const Four y = reinterpret_cast<const Four &>(b[column_of(i / 4, i % 4)][term]);
#pragma unroll
                for (int j = 0; j < 4; j++)
                    at[i / 4][i % 4] = fmaf(x.at[j], y.at[j], at[i / 4][i % 4]);
            }
    }
};

SGB_SHARED_STEP void sgb_multiply(SgbTeam team, float *out, int pitch, SgbOperand a, SgbOperand b, int m,
                                  int n, int k, int start) {
    Panel &rows = shared_at<Panel>(shared_start()),
          &columns = shared_at<Panel>(shared_start() + sizeof(Panel));
    __syncthreads();
#pragma unroll 1
    for (int corner = 0; corner < n; corner += SGB_SIDE) {
        Chains chains;
        const auto for_each = [&](auto body) {
#pragma unroll
            for (int i = 0; i < 16; i++)
                if (const int row = chains.row_of(i % 4), column = corner + chains.column_of(i / 4, i % 4);
                    row < m && column < n)
                    body(chains.at[i / 4][i % 4], out[row * pitch + column]);
        };
#pragma unroll
        for (int i = 0; i < 16; i++)
            chains.at[i / 4][i % 4] = 0.0F;
        if (start == SGB_CONTINUED)
            for_each([](float &chain, const float &element) { chain = element; });
#pragma unroll 1
        for (int term = 0; term < k; term += SGB_PANEL_DEPTH) {
            fill(rows, {a.at + term * a.column, a.row, a.column}, m, k - term);
            fill(columns, {b.at + term * b.row + corner * b.column, b.column, b.row}, n - corner, k - term);
            __syncthreads();
            if (team.args->on_tensor_cores)
                with_format<SGB_TYPE_16>(team.args->type, [&](auto format) {
                    chains.add_on_tensor_cores<format.value>(rows, columns);
                });
            else
                chains.add(rows, columns);
            __syncthreads();
        }
        for_each([](const float &chain, float &element) { element = chain + 0.0F; });
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(SGB_TEAM_THREADS, 1)
    SGB_KERNEL(const __grid_constant__ SgbDeltaArgs args) {
    pdl_wait();
    if (SGB_PHASE == SGB_PREPARING && blockIdx.x == 0)
        sgb_assert_spans(&args.sequences, (int)threadIdx.x, SGB_TEAM_THREADS, "delta");
    const SgbTeam team = {&args, &global_at<float>(args.rooms + 4 * sgb_room_floats(&args) * blockIdx.x),
                          nullptr};
#pragma unroll 1
    for (int64_t task = blockIdx.x; task < sgb_count_delta_tasks(&args); task += gridDim.x) {
        sgb_run_delta_task(team, SGB_PHASE, task);
        __syncthreads();
    }
}
