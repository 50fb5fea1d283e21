// The jobs of attention in which a warp takes one row, or a few.
#include "arch/ptx.cuh"
#include "attention/checking.cuh"
#include "attention/order.h"

struct Place {
    int entry, head, row;
};

SGB_INLINE Place locate(int64_t index, int heads, int rows) {
    return {(int)(index / rows / heads), (int)(index / rows % heads), (int)(index % rows)};
}

SGB_INLINE void scan_mask(const SgbAttentionArgs &args, int64_t index) {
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

// Eight lanes fold a row of dout times out by halves. Each has eight of every 64 columns.
struct Delta {
    using Eight = Vector<float, 8>;
    const SgbAttentionArgs &args;
    uint64_t out, dout;

    SGB_METHOD Eight multiply(int first) const {
        const int column = first + (int)lane_index() % 8 * 8, size = sgb_type_size(args.type);
        Eight terms = {};
        if (size == 2 && (out | dout | 2 * args.v_head_dim) % 16 == 0) {
            if (column < args.v_head_dim)
                with_format<SGB_TYPE_16>(args.type, [&](auto format) {
                    const auto a = global_at<const Packed<format.value, 8>>(out + 2 * column),
                               b = global_at<const Packed<format.value, 8>>(dout + 2 * column);
#pragma unroll
                    for (int i = 0; i < 8; i++)
                        terms.at[i] = a[i] * b[i];
                });
            return terms;
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (const int byte = (column + i) * size; column + i < args.v_head_dim)
                terms.at[i] = sgb_load(args.type, out + byte) * sgb_load(args.type, dout + byte);
        return terms;
    }

    SGB_INLINE void add(Eight &sums, const Eight &more) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            sums.at[i] += more.at[i];
    }

    // The columns from `first` on that are a multiple of APART away. Zeros change only the sign of a zero.
    template <int APART>
    SGB_METHOD Eight fold(int first) const {
        if constexpr (APART == 512) {
            return multiply(first);
        } else {
            Eight sums = {};
#pragma unroll 1
            for (int i = 0; i < 2 && first + i * APART < args.v_head_dim; i++)
                add(sums, fold<2 * APART>(first + i * APART));
            return sums;
        }
    }

    // For whole chunks of up to 128 columns, which it loads at once.
    struct Narrow {
        Chunk outs[2] = {}, douts[2] = {};
    };

    SGB_METHOD Narrow load_narrow() const {
        Narrow narrow;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int column = 64 * i + (int)lane_index() % 8 * 8;
            load_if(column < args.v_head_dim, narrow.outs[i], out + 2 * column);
            load_if(column < args.v_head_dim, narrow.douts[i], dout + 2 * column);
        }
        return narrow;
    }

    template <int FORMAT>
    SGB_INLINE Eight fold_narrow(const Narrow &narrow) {
        using Run = Packed<FORMAT, 8>;
        Eight sums;
#pragma unroll
        for (int i = 0; i < 8; i++)
            sums.at[i] = Run{narrow.outs[0]}[i] * Run{narrow.douts[0]}[i] +
                         Run{narrow.outs[1]}[i] * Run{narrow.douts[1]}[i];
        return sums;
    }

    SGB_INLINE float sum(Eight sums) {
#pragma unroll
        for (int i = 0; i < 3 * 8; i++)
            sums.at[i % 8] += __shfl_xor_sync(~0U, sums.at[i % 8], 4 >> i / 8);
        const float *at = sums.at;
        return ((at[0] + at[4]) + (at[2] + at[6])) + ((at[1] + at[5]) + (at[3] + at[7])) + 0.0F;
    }
};

// A warp takes the queries of one head from `first` on, and then each lane one of them.
SGB_INLINE void prepare_backward(const SgbAttentionArgs &args, const SgbSequence &s, SgbRow first) {
    const int lane = (int)lane_index(), count = sgb_min<int>(s.queries - first.query, SGB_PREPARED_QUERIES);
    float delta = 0.0F;
    const auto terms_of = [&](int i) {
        const SgbRow row = {first.head, first.query + sgb_min(i + lane / 8, count - 1)};
        return Delta{args, sgb_row_address(&args.out, &s, row), sgb_row_address(&args.dout, &s, row)};
    };
    const auto take = [&](int i, const Delta::Eight &sums) {
        const float sum = __shfl_sync(~0U, Delta::sum(sums), lane % 4 * 8);
        delta = lane >= i ? sum : delta;
    };
    const SgbHeadsView &out = args.out, &dout = args.dout;
    const int64_t strides =
        out.batch | out.head | out.row | dout.batch | dout.head | dout.row | 2 * args.v_head_dim;
    const bool narrow =
        args.type == SGB_TYPE_BF16 && args.v_head_dim <= 128 && (out.base | dout.base | strides) % 16 == 0;
#pragma unroll 1
    for (int i = 0; narrow && i < count; i += 8) {
        const Delta::Narrow both[] = {terms_of(i).load_narrow(), terms_of(i + 4).load_narrow()};
        take(i, Delta::fold_narrow<SGB_TYPE_BF16>(both[0]));
        take(i + 4, Delta::fold_narrow<SGB_TYPE_BF16>(both[1]));
    }
#pragma unroll 1
    for (int i = 0; !narrow && i < count; i += 4)
        take(i, terms_of(i).fold<64>(0));
    if (const SgbRow row = {first.head, first.query + lane}; lane < count)
        (&global_at<SgbQueryFacts>(args.facts))[sgb_row_number(&args, &s, row)] =
            sgb_query_facts(&args, &s, row, delta);
    for (int i = 0; args.dmask.base && i < count; i++)
        for (int key = lane; key < s.keys; key += 32)
            global_at<float>(sgb_row_address(&args.dmask, &s, {first.head, first.query + i}) + 4LL * key) =
                0.0F;
}

extern "C" __global__ void __launch_bounds__(128, 6)
    SGB_KERNEL(const __grid_constant__ SgbAttentionArgs args) {
    const int64_t index = (int64_t)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    pdl_wait();
    if (args.job == SGB_SCAN_MASK) {
        scan_mask(args, index);
    } else if (args.job == SGB_CHECK_LENGTHS) {
        if (index < args.batch)
            assert_fit(args, (int)index);
    } else if (args.job == SGB_APPEND_KEYS) {
        const Place at = locate(index, args.num_kv_heads, args.new_keys);
        if (at.entry < args.batch && args.checked && at.head == 0 && at.row == 0)
            assert_fit(args, at.entry);
        if (at.entry < args.batch)
            sgb_append(&args, at.entry, at.head, at.row, (int)lane_index(), 32);
    } else { // heads usually lie side by side, so they change fastest
        const Place at = locate(index / args.heads, 1, ceil_div(args.queries, SGB_PREPARED_QUERIES));
        const SgbRow row = {(int)(index % args.heads), at.row * SGB_PREPARED_QUERIES};
        if (at.entry >= args.batch)
            return;
        if (const SgbSequence s = sgb_sequence(&args, at.entry); row.query < s.queries)
            prepare_backward(args, s, row);
    }
}
