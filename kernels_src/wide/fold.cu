// One level of a sum or a product, or of their running values. A thread takes a group.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "wide/args.h"

SGB_INLINE void fold(const SgbWideFoldArgs &args, int64_t row, int64_t cell) {
    const int64_t group = cell / args.inner, total = row * sgb_fold_groups(args.length) * args.inner + cell;
    const int64_t first = (row * args.length + group * (SGB_FOLD_GROUP - 1)) * args.inner + cell;
    const int count = clamped(args.length - group * SGB_FOLD_GROUP, SGB_FOLD_GROUP);
    double own = sgb_fold_start(&args);
    const double before =
        args.running && group ? sgb_load_wide(SGB_TYPE_F64, args.before, total - args.inner) : own;
#pragma unroll 4
    for (int i = 0; i < count; i++) {
        own = sgb_folded(&args, own, sgb_load_wide(args.type, args.x, first + i * args.inner));
        if (args.running)
            sgb_store_wide(args.out_type, args.out, first + i * args.inner, sgb_folded(&args, before, own));
    }
    if (!args.running)
        sgb_store_wide(args.out_type, args.out, total, own);
}

extern "C" __global__ void __launch_bounds__(256, 2)
    SGB_KERNEL(const __grid_constant__ SgbWideFoldArgs args) {
    pdl_wait();
    for_each_cell(1, args.rows, sgb_fold_groups(args.length) * args.inner,
                  [&](int64_t, int64_t row, int64_t cell) { fold(args, row, cell); });
}
