// Turns an array's channels from first to last, or back. A block takes a square, through shared memory.
#include "arch/ptx.cuh"
#include "convolution/implicit.h"

constexpr int SIDE = SGB_TRANSPOSED_SIDE, THREADS = SGB_IMPLICIT_THREADS, PITCH = SGB_TRANSPOSED_BYTES / SIDE;

// Calls body(i, row, column) for the thread's runs of WIDTH elements that lie within the sizes.
template <int WIDTH, class Body>
SGB_INLINE void for_each_run(int rows, int columns, Body body) {
    constexpr int ACROSS = SIDE / WIDTH;
#pragma unroll
    for (int i = 0; i < SIDE * ACROSS / THREADS; i++) {
        const int row = (int)threadIdx.x / ACROSS + i * (THREADS / ACROSS),
                  column = (int)threadIdx.x % ACROSS * WIDTH;
        if (row < rows && column < columns)
            body(i, row, column);
    }
}

// Calls body(Constant<width>()) with the longest runs that are aligned in such rows.
template <class Body>
SGB_INLINE void with_width(uint64_t base, int length, Body body) {
    if ((base | 2ULL * length) % 16 == 0)
        body(Constant<8>());
    else if ((base | 2ULL * length) % 8 == 0)
        body(Constant<4>());
    else
        body(Constant<1>());
}

extern "C" __global__ void __launch_bounds__(THREADS)
    SGB_KERNEL(const __grid_constant__ SgbTransposeArgs args) {
    uint32_t matrix = blockIdx.x;
    const int left = SIDE * sgb_take_digit(&matrix, &args.across),
              top = SIDE * sgb_take_digit(&matrix, &args.down);
    const int64_t first = (int64_t)matrix * args.rows * args.columns;
    const auto at = [](int row, int column) -> uint16_t & {
        return shared_at<uint16_t>(shared_start() + row * PITCH + 2 * column);
    };
    pdl_wait();
    with_width(args.from, args.columns, [&](auto width) {
        using Run = Vector<uint16_t, width.value>;
        Run runs[SIDE * SIDE / THREADS / width.value];
        for_each_run<width.value>(args.rows - top, args.columns - left, [&](int i, int row, int column) {
            runs[i] = global_at<const Run>(args.from +
                                           2 * (first + (int64_t)(top + row) * args.columns + left + column));
        });
        for_each_run<width.value>(args.rows - top, args.columns - left, [&](int i, int row, int column) {
#pragma unroll
            for (int j = 0; j < width.value; j++)
                at(row, column + j) = runs[i].at[j];
        });
    });
    __syncthreads();
    with_width(args.to, args.rows, [&](auto width) {
        using Run = Vector<uint16_t, width.value>;
        for_each_run<width.value>(args.columns - left, args.rows - top, [&](int, int column, int row) {
            Run run;
#pragma unroll
            for (int j = 0; j < width.value; j++)
                run.at[j] = at(row + j, column);
            global_at<Run>(args.to + 2 * (first + (int64_t)(left + column) * args.rows + top + row)) = run;
        });
    });
}
