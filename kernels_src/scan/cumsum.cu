// One level of a running sum, on the way up or down. A thread takes a group.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "scan/args.h"

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbScanArgs args) {
    const int64_t groups = (args.length + SGB_SCAN_GROUP - 1) / SGB_SCAN_GROUP;
    pdl_wait();
    for_each_cell(1, args.rows, groups * args.inner, [&](int64_t, int64_t row, int64_t cell) {
        const int64_t group = cell / args.inner;
        const int64_t first = (row * args.length + group * (SGB_SCAN_GROUP - 1)) * args.inner + cell;
        const int count = clamped(args.length - group * SGB_SCAN_GROUP, SGB_SCAN_GROUP);
        const uint64_t total = args.totals + 4 * (row * groups * args.inner + cell);
        const float before = args.out && group ? global_at<const float>(total - 4 * args.inner) : 0.0F;
        float sums[SGB_SCAN_GROUP], sum = 0.0F;
        with_type(args.type, [&](auto type) {
#pragma unroll
            for (int i = 0; i < SGB_SCAN_GROUP; i++)
                sums[i] = i < count ? sgb_load(type.value,
                                               args.x + (first + i * args.inner) * sgb_type_size(type.value))
                                    : 0.0F;
        });
#pragma unroll
        for (int i = 0; i < SGB_SCAN_GROUP; i++) {
            sum += sums[i];
            if (args.out && i < count)
                sgb_store(args.out_type, args.out + (first + i * args.inner) * sgb_type_size(args.out_type),
                          before + sum);
        }
        if (!args.out)
            global_at<float>(total) = sum;
    });
}
