// The jobs of contract 2's attention in which a warp takes one row.
#include "arch/ptx.cuh"
#include "attention/online/order.h"

constexpr int COLUMNS = 16; // of a row of up to 512, for each lane

struct Place {
    int entry, head, row;
};

SGB_INLINE Place locate(int64_t index, int heads, int rows) {
    return {(int)(index / rows / heads), (int)(index / rows % heads), (int)(index % rows)};
}

SGB_INLINE void scan_mask(const SgbOnlineArgs &args, int64_t index) {
    const SgbHeadsView &ranges = args.mask_ranges;
    const Place at = locate(index, ranges.head ? args.heads : 1, ranges.row ? args.queries : 1);
    if (at.entry >= (ranges.batch ? args.batch : 1))
        return;
    SgbVisible seen =
        sgb_scan_mask(&args, sgb_element_of(&args.mask, at.entry, at.head, at.row), (int)lane_index(), 32);
    seen = {__reduce_min_sync(~0U, seen.first), __reduce_max_sync(~0U, seen.end),
            __reduce_min_sync(~0U, seen.origin), __reduce_add_sync(~0U, seen.plain)};
    if (lane_index() == 0)
        global_at<SgbVisible>(sgb_element_of(&ranges, at.entry, at.head, at.row)) = sgb_finish_scan(seen);
}

SGB_INLINE void merge_segments(const SgbOnlineArgs &args, const SgbSequence &s, SgbRow row) {
    const int64_t number = sgb_row_number(&args, &s, row);
    const int pitch = args.v_head_dim + 2, size = sgb_type_size(args.type);
    const float *segments = &global_at<const float>(args.partials) + number * args.splits * pitch;
#pragma unroll 1
    for (int first = (int)lane_index(); first < args.v_head_dim; first += 128) {
        SgbTotal total = sgb_first_total(&args, row.head);
        float outputs[4] = {};
#pragma unroll 4
        for (int i = 0; i < args.splits; i++) {
            const float *segment = segments + (int64_t)i * pitch;
            const SgbMerge by = sgb_merge(&total, {segment[0], segment[1]});
#pragma unroll
            for (int j = 0; j < 4; j++)
                outputs[j] = sgb_merged(by, outputs[j],
                                        first + 32 * j < args.v_head_dim && segment[1] != 0.0F
                                            ? segment[2 + first + 32 * j]
                                            : 0.0F);
        }
#pragma unroll
        for (int j = 0; j < 4; j++)
            if (first + 32 * j < args.v_head_dim)
                sgb_store(args.type, sgb_row_address(&args.out, &s, row) + (first + 32 * j) * size,
                          (outputs[j] + 0.0F) * sgb_output_factor(&args, total));
        if (first == 0)
            sgb_store_total(&args, number, total);
    }
}

SGB_INLINE void prepare_backward(const SgbOnlineArgs &args, const SgbSequence &s, SgbRow row) {
    const uint64_t out = sgb_row_address(&args.out, &s, row), dout = sgb_row_address(&args.dout, &s, row);
    float terms[COLUMNS];
    with_type(args.type, [&](auto type) {
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) {
            const int column = 32 * i + (int)lane_index(), byte = column * sgb_type_size(type.value);
            terms[i] = column < args.v_head_dim
                           ? sgb_load(type.value, out + byte) * sgb_load(type.value, dout + byte)
                           : 0.0F;
        }
    });
#pragma unroll
    for (int level = 1; level <= 4; level++)
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; i++)
            if (i < COLUMNS >> level)
                terms[i] += terms[i + (COLUMNS >> level)];
#pragma unroll
    for (int half = 16; half; half /= 2)
        terms[0] += __shfl_xor_sync(~0U, terms[0], half);
    if (lane_index() == 0)
        (&global_at<SgbQueryFacts>(args.facts))[sgb_row_number(&args, &s, row)] =
            sgb_query_facts(&args, &s, row, terms[0] + 0.0F);
    for (int key = (int)lane_index(); args.dmask.base && key < s.keys; key += 32)
        global_at<float>(sgb_row_address(&args.dmask, &s, row) + 4LL * key) = 0.0F;
}

extern "C" __global__ void SGB_KERNEL(const __grid_constant__ SgbOnlineArgs args) {
    const int64_t index = (int64_t)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    pdl_wait();
    if (args.job == SGB_SCAN_MASK) {
        scan_mask(args, index);
    } else if (args.job == SGB_APPEND_KEYS) {
        const Place at = locate(index, args.num_kv_heads, args.new_keys);
        if (at.entry < args.batch)
            sgb_append(&args, at.entry, at.head, at.row, (int)lane_index(), 32);
    } else if (const Place at = locate(index, args.heads, args.queries); at.entry < args.batch) {
        const SgbSequence s = sgb_sequence(&args, at.entry);
        if (at.row < s.queries && args.job == SGB_MERGE_SEGMENTS)
            merge_segments(args, s, {at.head, at.row});
        else if (at.row < s.queries)
            prepare_backward(args, s, {at.head, at.row});
    }
}
