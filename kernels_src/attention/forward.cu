// Attention's forward pass. A block keeps a tile of rows and goes through their keys twice: for each row's
// true maximum, and then for the weights and the values.
//
// Steps and segments start at a row's first unmasked key, so the block makes one sweep for each
// first key that they have. In the split-K phases it takes only segment blockIdx.y of each.
#include "attention/tiles.cuh"

constexpr uint32_t STAGES_START = KEPT_BYTES + ROWS * sizeof(SgbKeyRange);
static_assert(STAGES_START + SGB_STAGES * 2 * STREAMED_BYTES <= SGB_SHARED_BYTES &&
              SGB_KEY_SEGMENT % STEP == 0);
constexpr int NO_KEY = 0x7FFFFFFF;

SGB_INLINE SgbKeyRange &range_at(int row) {
    return shared_at<SgbKeyRange>(shared_start() + KEPT_BYTES + row * sizeof(SgbKeyRange));
}

SGB_INLINE uint32_t key_tile(int stage) {
    return shared_start() + STAGES_START + stage * 2 * STREAMED_BYTES;
}

// The rows whose first key is `origin`.
struct Sweep {
    const SgbAttentionArgs &args;
    const SgbAttentionUnit &unit;
    int top; // the tile's first row
    int origin = -1;
    int first, end; // the keys that the block goes through
    int warp_end;   // of those that this warp's rows have
    int plain_end;  // of those that all of its rows have, with nothing added

    // False when no row is left.
    SGB_METHOD bool advance() {
        int next = NO_KEY, last = 0;
        for (int row = (int)lane_index(); row < ROWS; row += 32)
            if (range_at(row).end && range_at(row).first > origin)
                next = sgb_min(next, range_at(row).first);
        origin = __reduce_min_sync(~0U, next);
        for (int row = (int)lane_index(); row < ROWS; row += 32)
            last = sgb_max(last, range_at(row).first == origin ? range_at(row).end : 0);
        end = __reduce_max_sync(~0U, last);
        const SgbKeyRange own = range_at((int)(threadIdx.x / 32 * 16 + lane_index() % 16));
        warp_end = __reduce_max_sync(~0U, takes(own) ? own.end : 0);
        plain_end = __reduce_min_sync(~0U, !takes(own) ? NO_KEY : own.plain ? own.end : 0);
        first = origin;
        if (args.phase != SGB_ALL_SEGMENTS && origin != NO_KEY) {
            first += sgb_min((int)blockIdx.y * SGB_KEY_SEGMENT, end - origin);
            end = sgb_min(end, first + SGB_KEY_SEGMENT);
        }
        return origin != NO_KEY;
    }

    SGB_METHOD bool takes(const SgbKeyRange &range) const { return range.end && range.first == origin; }
    // Opaque, so that what only masks need is not held in registers through the main loop.
    SGB_METHOD int row(int half) const { return opaque(top + lane_row()) + 8 * half; }
    SGB_METHOD SgbQuery query(int half) const { return sgb_query_of(&args, &unit, row(half)); }
    SGB_METHOD bool has(int half) const { return takes(range_at(lane_row() + 8 * half)); }

    template <int FORMAT>
    SGB_METHOD void score(Scores &scores, int stage, int key) const {
        multiply_rows<FORMAT>(scores, {shared_start()}, key_tile(stage));
        if (key + STEP <= plain_end) {
#pragma unroll
            for (int i = 0; i < STEP / 2; i++)
                scores[i / 4][i % 4] = fmaf(scores[i / 4][i % 4], args.scale, 0.0F);
            return;
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const SgbKeyRange range = range_at(lane_row() + 8 * half);
            const uint64_t mask = sgb_query_address(&args.mask, query(half));
            float added[STEP / 4];
            find_added(added, args, range, mask, key + lane_column());
#pragma unroll
            for (int i = 0; i < STEP / 4; i++) {
                float &chain = scores[i / 2][2 * half + i % 2];
                chain = sgb_score(chain, args.scale, added[i]);
            }
        }
    }

    template <int FORMAT>
    SGB_METHOD void find_maxima(float (&maxima)[2]) const {
        stream(
            first, end,
            [&](int stage, int key) {
                load_keys<STEP>(args, key_tile(stage), args.k, unit, key, end, args.head_dim);
            },
            [&](int stage, int key) {
                if (key >= warp_end)
                    return;
                Scores scores;
                score<FORMAT>(scores, stage, key);
#pragma unroll
                for (int i = 0; i < STEP / 2; i++)
                    maxima[i / 2 % 2] = sgb_fmax(maxima[i / 2 % 2], scores[i / 4][i % 4]);
            });
    }

    SGB_METHOD void gather_maxima(float (&maxima)[2]) const {
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll 4
            for (int i = (int)lane_index() % 4; has(half) && i < segments_in(range_at(lane_row() + 8 * half));
                 i += 4)
                maxima[half] = sgb_fmax(maxima[half], segment_maxima(args, unit, row(half))[i]);
    }

    // `sums` gets the two rows' sums of weights.
    template <int FORMAT>
    SGB_METHOD void weigh_values(Outputs &totals, float (&sums)[2], const float (&maxima)[2]) const {
        Outputs chains = {};
        float weights[4] = {};
        stream(
            first, end,
            [&](int stage, int key) {
                load_keys<STEP>(args, key_tile(stage), args.k, unit, key, end, args.head_dim);
                load_keys<STEP>(args, key_tile(stage) + STREAMED_BYTES, args.v, unit, key, end,
                                args.v_head_dim);
            },
            [&](int stage, int key) {
                if (key >= warp_end)
                    return;
                Scores scores;
                score<FORMAT>(scores, stage, key);
#pragma unroll
                for (int i = 0; i < STEP / 2; i++)
                    scores[i / 4][i % 4] = sgb_exp(scores[i / 4][i % 4] - maxima[i / 2 % 2]);
                add_weighted<FORMAT>(chains, scores, key_tile(stage) + STREAMED_BYTES, weights);
                if ((key + STEP - origin) % SGB_KEY_SEGMENT && key + STEP < sgb_min(warp_end, end))
                    return;
#pragma unroll
                for (int i = 0; i < SLICE / 2; i++) {
                    totals[i / 4][i % 4] += chains[i / 4][i % 4];
                    chains[i / 4][i % 4] = 0.0F;
                }
                sums[0] += weights[0];
                sums[1] += weights[2];
                weights[0] = weights[1] = weights[2] = weights[3] = 0.0F;
            });
    }

    SGB_METHOD void store(const Outputs &totals, int half, float maximum, float sum) const {
        const bool leads = lane_column() == 0 && slice_start() == 0, whole = args.phase == SGB_ALL_SEGMENTS;
        if (whole) {
            store_outputs(args.type, sgb_query_address(&args.out, query(half)), args.v_head_dim, totals, half,
                          1.0F / sum);
            if (leads)
                sgb_store_normaliser(&args, query(half), maximum, 1.0F / sum);
            return;
        }
        float *const chains = segment_chains(args, unit, row(half), (int)blockIdx.y);
#pragma unroll
        for (int i = 0; i < SLICE / 4; i++)
            if (const int column = slice_start() + i / 2 * 8 + lane_column() + i % 2;
                column < args.v_head_dim)
                chains[column] = totals[i / 2][2 * half + i % 2];
        if (leads)
            chains[args.v_head_dim] = sum;
    }

    SGB_METHOD void run() const {
        float maxima[2] = {-SGB_INFINITY, -SGB_INFINITY}, sums[2] = {};
        if (args.phase == SGB_SEGMENT_CHAINS)
            gather_maxima(maxima);
        else
            with_tile_format(args.type, [&](auto format) { find_maxima<format.value>(maxima); });
#pragma unroll
        for (int half = 0; half < 2; half++) {
            maxima[half] = sgb_fmax(maxima[half], __shfl_xor_sync(~0U, maxima[half], 1));
            maxima[half] = sgb_fmax(maxima[half], __shfl_xor_sync(~0U, maxima[half], 2)) + 0.0F;
            if (args.phase == SGB_SEGMENT_MAXIMA && has(half) && lane_column() == 0)
                segment_maxima(args, unit, row(half))[blockIdx.y] = maxima[half];
        }
        if (args.phase == SGB_SEGMENT_MAXIMA)
            return;
        Outputs totals = {};
        with_tile_format(args.type, [&](auto format) { weigh_values<format.value>(totals, sums, maxima); });
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (has(half))
                store(totals, half, maxima[half], sums[half]);
    }
};

// Of the rows that have no key.
SGB_INLINE void store_zeros(const SgbAttentionArgs &args, const SgbAttentionUnit &unit, int top) {
#pragma unroll 1
    for (int row = (int)threadIdx.x / 32; row < sgb_min(ROWS, unit.rows - top); row += SGB_WARPS) {
        if (range_at(row).end)
            continue;
        const SgbQuery at = sgb_query_of(&args, &unit, top + row);
        for (int column = (int)lane_index(); column < args.v_head_dim; column += 32)
            sgb_store(args.type, sgb_query_address(&args.out, at) + column * sgb_type_size(args.type), 0.0F);
        if (lane_index() == 0)
            sgb_store_normaliser(&args, at, 0.0F, 0.0F);
    }
}

// Causal tiles with the most keys come first.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    SGB_KERNEL(const __grid_constant__ SgbAttentionArgs args) {
    const uint32_t units = (uint32_t)args.batch * args.num_kv_heads;
    const SgbAttentionUnit unit = sgb_attention_unit(&args, blockIdx.x % units);
    const int top = (int)((gridDim.x - 1 - blockIdx.x) / units) * ROWS, row = top + (int)threadIdx.x;
    pdl_wait();
    load_queries<ROWS>(args, shared_start(), args.q, unit, top, args.head_dim);
    if (threadIdx.x < ROWS) {
        SgbKeyRange range = range_of(args, sgb_query_of(&args, &unit, sgb_min(row, unit.rows - 1)));
        range.end = row < unit.rows ? range.end : 0;
        range_at((int)threadIdx.x) = range;
    }
    __syncthreads();
    if (args.phase == SGB_ALL_SEGMENTS && slice_start() == 0)
        store_zeros(args, unit, top);
    for (Sweep sweep{args, unit, top}; sweep.advance();)
        sweep.run();
    commit_copies();
    await_copies<0>();
}
