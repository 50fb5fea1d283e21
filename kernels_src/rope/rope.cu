// Either pass of a rotary embedding. A thread takes eight pairs, or copies eight elements. Unless SGB_TYPE is
// below 0, every tensor has that type.
#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "common/elementary.h"
#include "rope/args.h"

struct Tensor {
    int type;
    uint64_t start;

    SGB_METHOD Tensor(int given, uint64_t row) : type(SGB_TYPE < 0 ? given : SGB_TYPE), start(row) {}

    SGB_METHOD Eight<> load(int64_t column, int count) const {
        Eight<> run;
        run.load(type, start + column * sgb_type_size(type), sgb_type_size(type), count);
        return run;
    }

    SGB_METHOD void store(int64_t column, int count, const Floats &values) const {
        store_eight(type, start + column * sgb_type_size(type), sgb_type_size(type), count, values);
    }
};

// The thread's eight pairs are two runs, and `pair` is the first.
SGB_INLINE void rotate_neighbours(const SgbRopeArgs &args, const Tensor &x, const Tensor &out,
                                  const Tensor &cos, const Tensor &sin, int64_t pair) {
    const bool shared = args.pair_tables;
#pragma unroll 1
    for (int64_t column = 2 * pair; column < 2 * pair + 16; column += 8) {
        const int count = clamped(2LL * args.half - column, 8);
        const int64_t entry = shared ? pair : column;
        const int entries = shared ? clamped(args.half - pair, 8) : count;
        const Eight<> runs[] = {x.load(column, count), cos.load(entry, entries), sin.load(entry, entries)};
        Floats values, cosines, sines, results;
        runs[0].widen(x.type, values);
        runs[1].widen(cos.type, cosines);
        runs[2].widen(sin.type, sines);
        const auto of_pair = [&](const Floats &table, int i) {
            return column % 16 ? table[4 + i / 2] : table[i / 2];
        };
#pragma unroll
        for (int i = 0; i < 8; i++)
            results[i] = sgb_rotated(args.product_type, i % 2, args.backward, values[i], values[i ^ 1],
                                     shared ? of_pair(cosines, i) : cosines[i],
                                     shared          ? of_pair(sines, i)
                                     : args.backward ? sines[i ^ 1]
                                                     : sines[i]);
        out.store(column, count, results);
    }
}

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbRopeArgs args) {
    const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x, number = sgb_divide(index, &args.across);
    const int64_t half = args.half, column = 8LL * (index - number * args.across.value);
    const SgbRopeRow row = sgb_rope_row(&args, number);
    const Tensor x(args.type, row.x), out(args.out_type, row.out), cos(args.table_type, row.cos),
        sin(args.table_type, row.sin);
    Floats values[2], cosines, sines, results;
    pdl_wait();
    if (number >= args.batch * args.positions.value * args.heads.value)
        return;
    if (column >= half) {
        const int64_t first = column - (half + 7) / 8 * 8 + 2 * half;
        const int count = clamped(args.head_dim - first, 8);
        x.load(first, count).widen(x.type, results);
#pragma unroll
        for (float &result : results)
            result = result != result ? SGB_NAN : result;
        out.store(first, count, results);
        return;
    }
    if constexpr (SGB_INTERLEAVED) {
        rotate_neighbours(args, x, out, cos, sin, column);
        return;
    }
    const int count = clamped(half - column, 8);
    const Eight<> runs[2][3] = {
        {x.load(column, count), cos.load(column, count), sin.load(column + args.backward * half, count)},
        {x.load(column + half, count), cos.load(column + half, count),
         sin.load(column + !args.backward * half, count)}};
    runs[0][0].widen(x.type, values[0]);
    runs[1][0].widen(x.type, values[1]);
#pragma unroll
    for (int side = 0; side < 2; side++) {
        runs[side][1].widen(cos.type, cosines);
        runs[side][2].widen(sin.type, sines);
#pragma unroll
        for (int i = 0; i < 8; i++)
            results[i] = sgb_rotated(SGB_TYPE < 0 ? args.product_type : SGB_TYPE, side, args.backward,
                                     values[side][i], values[1 - side][i], cosines[i], sines[i]);
        out.store(column + side * half, count, results);
    }
}
