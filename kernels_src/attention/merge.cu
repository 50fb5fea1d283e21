// Merges the segments that split-K leaves. A warp takes 32 columns of one row. Only the outputs and their sum
// must go in order, so each lane first finds the factors for one of every 32 segments.
#include "arch/ptx.cuh"
#include "attention/checking.cuh"
#include "attention/order.h"

// Takes in the next 32 segments, of which `count` or more exist. The lane's column is `own` bytes into each.
SGB_INLINE void merge(SgbTotal &total, float &output, uint64_t from, uint32_t pitch, uint32_t own,
                      int count) {
    const int lane = (int)lane_index();
    const SgbTotal segment =
        lane < count ? global_at<const SgbTotal>(from + lane * pitch) : SgbTotal{-SGB_INFINITY, 0.0F};
    float values[32];
    from += own;
#pragma unroll
    for (int i = 0; i < 32; i++) {
        if (i % 4 == 0 && i >= count)
            break;
        values[i] = i < count ? global_at<const float>(from + (uint64_t)pitch * i) : 0.0F;
    }
    float so_far = sgb_fmax(total.maximum, segment.maximum);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
        so_far = sgb_fmax(so_far, __shfl_up_sync(~0U, so_far, distance));
    const float before = __shfl_up_sync(~0U, so_far, 1);
    SgbTotal earlier = {lane ? before : total.maximum, 0.0F};
    const SgbMerge factors = sgb_merge(&earlier, segment);
    total.maximum = __shfl_sync(~0U, so_far, 31);
#pragma unroll
    for (int i = 0; i < 32; i++) {
        if (i % 4 == 0 && i >= count)
            break;
        const SgbMerge by = {__shfl_sync(~0U, factors.old, i), __shfl_sync(~0U, factors.fresh, i)};
        total.sum = sgb_merged(by, total.sum, __shfl_sync(~0U, segment.sum, i));
        output = sgb_merged(by, output, values[i]);
    }
}

// A block takes one row, with a thread for each column. If lengths are checked, a further block for each
// sequence does that meanwhile.
extern "C" __global__ void __launch_bounds__(512, 2)
    SGB_KERNEL(const __grid_constant__ SgbAttentionArgs args) {
    const uint32_t heads = args.heads, queries = args.queries;
    const SgbRow row = {(int)pinned(blockIdx.x % heads), (int)pinned(blockIdx.x / heads % queries)};
    const int entry = (int)pinned(blockIdx.x / heads / queries), column = (int)threadIdx.x;
    pdl_wait();
    if (entry >= args.batch) {
        assert_fit(args, (int)(blockIdx.x - args.batch * heads * queries), blockDim.x);
        return;
    }
    const SgbSequence s = sgb_sequence(&args, entry);
    if (__any_sync(~0U, row.query >= s.queries))
        return;
    const int64_t number = sgb_row_number(&args, &s, row);
    const SgbVisible visible = sgb_visible(&args, &s, row);
    const uint32_t pitch = sgb_segment_bytes(&args),
                   own = sizeof(SgbTotal) + 4 * sgb_min(column, args.v_head_dim - 1);
    uint64_t from = sgb_first_segment(&args, number);
    SgbTotal total = sgb_first_total(&args, row.head);
    float output = 0.0F;
#pragma unroll 1
    for (int left = __shfl_sync(~0U, sgb_count_segments(&visible), 0); left > 0;
         left -= 32, from += 32 * pitch)
        merge(total, output, from, pitch, own, left);
    if (column < args.v_head_dim)
        sgb_store(args.type, sgb_row_address(&args.out, &s, row) + column * sgb_type_size(args.type),
                  (output + 0.0F) * sgb_output_factor(&args, total));
    if (column == 0)
        sgb_store_total(&args, number, total);
}
