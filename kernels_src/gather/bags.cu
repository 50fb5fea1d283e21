// Bags of embeddings. A thread takes one column of a bag.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "gather/bags.h"

SGB_INLINE void reduce(const SgbBagsArgs &args, int64_t number, int64_t column) {
    if (const char *rule = sgb_bag_misfit(&args, number)) {
        if (column == 0)
            __assertfail(rule, "sgemm-bi", 0, "embedding_bag", 1);
        return;
    }
    const SgbBag bag = sgb_bag(&args, number);
    SgbBagTotal total = {0.0, -1};
    int64_t count = 0;
#pragma unroll 1
    for (int64_t term = bag.first; term < bag.end; term++) {
        const int64_t row = sgb_bag_row(&args, term);
        if (row == args.padding)
            continue;
        const double value = sgb_load_wide(args.type, args.table, row * args.width + column);
        if (args.reduction == SGB_MAX_OF_BAG)
            total = sgb_bag_max(total, term, value);
        else
            total.value = fma(sgb_bag_weight(&args, term), value, total.value);
        count++;
    }
    const int64_t place = number * args.width + column;
    sgb_store_wide(args.type, args.out, place, total.value / sgb_bag_divisor(&args, count));
    if (args.winners)
        global_at<int64_t>(args.winners + 8 * place) = total.winner;
}

extern "C" __global__ void __launch_bounds__(256, 2) SGB_KERNEL(const __grid_constant__ SgbBagsArgs args) {
    pdl_wait();
    for_each_cell(1, args.bags, args.width,
                  [&](int64_t, int64_t number, int64_t column) { reduce(args, number, column); });
}
