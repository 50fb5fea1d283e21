// Folds one pass down to `classes` residue classes, for sums down columns and for rows that are
// too long for a block. A thread takes eight neighbouring cells of [classes, inner], and blockDim.y threads
// share them. Later launches go on from the partials. With an SGB_OPERATION below 0, the kernel takes any.
#include "rows/tree.cuh"

// For a weight's gradient, with the state of the first element's row.
struct Run {
    Fetched fetched;
    SgbRowState state;
};

SGB_INLINE void finish(const SgbRowLaunch &launch, int64_t output, float total) {
    const SgbRowArgs &args = launch.row;
    const int operation = args.operation == SGB_WEIGHT_GRADIENT ? SGB_SUM : args.operation;
    const uint64_t kept = launch.states + output * sizeof(SgbRowState);
    SgbRowState state = launch.pass ? global_at<SgbRowState>(kept) : sgb_row_start(operation, &args, output);
    sgb_row_end_pass(operation, launch.pass, &args, total, &state);
    if (operation > SGB_MEAN)
        global_at<SgbRowState>(kept) = state;
    if (launch.pass + 1 == sgb_row_passes(operation))
        sgb_row_store_once(operation, &args, output, &state);
}

extern "C" __global__ void __launch_bounds__(SGB_THREADS, 1)
    SGB_KERNEL(const __grid_constant__ SgbRowLaunch launch) {
    SgbRowArgs args = launch.row;
    const bool maximum = sgb_row_finds_maximum(args.operation, launch.pass);
    const int operation = SGB_OPERATION < 0 ? args.operation : SGB_OPERATION;
    if (launch.from)
        args.x = launch.from, args.length = launch.from_classes;
    const int64_t cells = launch.classes * args.inner, across = (cells + 7) / 8,
                  all = args.length * args.inner;
    const int64_t item = (int64_t)blockIdx.x * blockDim.x + threadIdx.x,
                  row = sgb_min(item / across, args.rows - 1);
    const int64_t cell = (item - row * across) * 8;
    const int own = clamped(cells - cell, 8);
    const auto lap_of = [](int run) { return (int64_t)run * blockDim.y + threadIdx.y; };
    const auto count_of = [&](int run) { return clamped(all - lap_of(run) * cells - cell, own); };
    const bool backward = operation >= SGB_SUM_BACK;
    pdl_wait();
    SgbRowState state = {};
    if (SGB_OPERATION < 0)
        state = launch.pass ? global_at<SgbRowState>(launch.states + row * sizeof state)
                            : sgb_row_start(operation, &args, row);
    // For a weight's gradient: the first cell's class, and how many cells that class has from there on.
    const int64_t first_class = cell / args.inner, rest = (first_class + 1) * args.inner - cell;
    Floats sums;
    fold_own(
        maximum, launch.depth, sums,
        [&](int run) {
            const int count = count_of(run);
            Run loaded = {Fetched(args, backward, row * all + lap_of(run) * cells + cell, 1, count), state};
            if (SGB_OPERATION == SGB_WEIGHT_GRADIENT && count > 0)
                loaded.state =
                    sgb_row_start(SGB_WEIGHT_GRADIENT, &args, lap_of(run) * launch.classes + first_class);
            return loaded;
        },
        [&](int run, Run loaded, Pair pair) {
            const int count = count_of(run);
            if (count <= 0)
                return;
            Floats terms;
            Elements elements(args, loaded.fetched, backward);
            if (SGB_OPERATION < 0)
                load_parameter(args, args.weight, lap_of(run) * cells + cell, 1, count, elements.weight);
            const auto find = [&](int i) {
                terms[i] = sgb_row_term(operation, launch.pass, launch.squared, &loaded.state, elements[i]);
            };
#pragma unroll
            for (int i = 0; i < 8; i++)
                find(i);
            int64_t position = lap_of(run) * launch.classes + first_class, next = rest;
            if (SGB_OPERATION == SGB_WEIGHT_GRADIENT && !WHOLE && rest < count)
#pragma unroll
                for (int i = 1; i < 8; i++) {
                    if (i < count && i == next) {
                        loaded.state = sgb_row_start(SGB_WEIGHT_GRADIENT, &args, ++position);
                        next += args.inner;
                    }
                    find(i);
                }
            pair.take(count, terms);
        });
    fold_threads(maximum, sums, threadIdx.y, blockDim.y, 1, blockDim.x);
    if (threadIdx.y != 0)
        return;
    if (launch.classes > 1)
        return store_eight(SGB_TYPE_F32, launch.partials + 4 * (row * cells + cell), 4, own, sums);
    // For plain sums, finish() would only add 0 and store, one at a time.
    if (SGB_OPERATION >= 0 && (args.operation == SGB_SUM || args.operation == SGB_WEIGHT_GRADIENT)) {
        const int size = sgb_type_size(args.out_type);
#pragma unroll
        for (float &sum : sums)
            sum += 0.0F;
        return store_eight(args.out_type, args.out + (row * cells + cell) * size, size, own, sums);
    }
#pragma unroll 1
    for (int i = 0; i < own; i++) {
        finish(launch, row * cells + cell + i, sums[0]);
#pragma unroll
        for (int later = 1; later < 8; later++)
            sums[later - 1] = sums[later];
    }
}
