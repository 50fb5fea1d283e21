// The second of two kernels for a few rows on a few short sequences. A block takes 16 columns of V, which it
// loads while the first still runs. All warps turn the scores into weights, and then one sums each segment.
#include "attention/checking.cuh"
#include "attention/softmax.cuh"
#include "attention/spread.h"

constexpr int COLUMNS = SGB_SUMMED_COLUMNS, PIECE = 4 * STEP; // the keys that a warp weighs at a time

struct Segment {
    SgbTotal total;
    float outputs[COLUMNS];
};

// Keys are counted from `base`. Those from `first` to before `end` are whole tiles.
struct Block {
    const SgbAttentionArgs &args;
    const Unit &unit;
    const Turn &turn;
    const int rows = sgb_min(unit.sequence.queries * (int)args.group.value - unit.top, ROWS);
    const int base = sgb_block_start(turn.first, turn.origin, SGB_KEY_SEGMENT);
    const int first = (turn.first - base) / STEP * STEP,
              end = ceil_div(sgb_max(turn.end - base, 0), STEP) * STEP;

    SGB_INLINE uint32_t value(int key, int column) {
        return shared_start() + SGB_VALUES_AT + swizzled<COLUMNS * SIZE>(key, column * SIZE);
    }
    SGB_METHOD uint32_t weight(int row, int key) const {
        return shared_start() + sgb_weights_of(args.span, row) + key * SIZE;
    }
    SGB_INLINE float &maximum(int row, int key) {
        return shared_at<float>(shared_start() + 4 * (key / BLOCK * ROWS + row));
    }
    SGB_INLINE Segment &segment(int number, int row) {
        return shared_at<Segment>(shared_start() + SGB_SEGMENTS_AT + sizeof(Segment) * (number * ROWS + row));
    }

    SGB_METHOD void load_values() const {
        const int across = (int)threadIdx.x % 2 * RUN, column = (int)blockIdx.y * COLUMNS + across;
#pragma unroll 2
        for (int key = first + (int)threadIdx.x / 2; key < end; key += SGB_SUMMING_THREADS / 2) {
            const int seen = sgb_between(base + key, turn.first, turn.end - 1);
            const bool copies = seen == base + key && column < args.v_head_dim;
            const uint64_t from = sgb_key_row(&args, &args.v, &unit.sequence, unit.kv_head, seen);
            copy_chunk_or_zeros(value(key, across), from + (copies ? column * SIZE : 0), copies);
        }
        commit_copies();
    }

    SGB_METHOD bool has(int key) const {
        return key >= first && key < end;
    }

    // A lane has four keys of each tile, and the top score of the lane-th 32 keys of the segment.
    SGB_METHOD void weigh(int row, int start) const {
        const int lane = (int)lane_index(), topped = start / SGB_KEY_SEGMENT * 32 + lane;
        const uint64_t from = sgb_scored_row(&args, blockIdx.x, row);
        const float scale = sgb_exponent_scale(&args);
        Four scores[PIECE / STEP] = {};
        float so_far = has(topped * SGB_SCORED_KEYS) ? global_at<const float>(from + 4 * (args.span + topped))
                                                     : -SGB_INFINITY;
#pragma unroll
        for (int i = 0; i < PIECE / STEP; i++)
            if (has(start + i * STEP))
                scores[i] = global_at<const Four>(from + 4 * (start + i * STEP + 4 * lane));
        so_far = sgb_raised_maximum(-SGB_INFINITY, so_far, scale);
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2)
            so_far = fmaxf(so_far, __shfl_up_sync(~0U, so_far, distance));
#pragma unroll
        for (int i = 0; i < PIECE / STEP; i++) {
            const int key = start + i * STEP + 4 * lane;
            const float top = __shfl_sync(~0U, so_far, (key | (BLOCK - 1)) / SGB_SCORED_KEYS % 32);
            turn_into_weights(scores[i].at, {top, top}, scale);
            if (!has(key))
                continue;
            const float *at = scores[i].at;
            shared_at<Vector<uint32_t, 2>>(weight(row, key)) = {round_pair<FORMAT>(at[0], at[1]),
                                                                round_pair<FORMAT>(at[2], at[3])};
            if (key % BLOCK == 0)
                maximum(row, key) = top;
        }
    }

    // The rows that the tile lacks repeat its last.
    SGB_METHOD void sum_segment(int number) const {
        const int lane = (int)lane_index(), last = sgb_min(end, (number + 1) * SGB_KEY_SEGMENT);
        const uint32_t ones[] = {round_pair<FORMAT>(1.0F, 1.0F), round_pair<FORMAT>(1.0F, 1.0F)};
        float chains[12] = {}, maxima[] = {-SGB_INFINITY, -SGB_INFINITY}; // the last four chains are the sums
#pragma unroll 2
        for (int key = sgb_max(first, number * SGB_KEY_SEGMENT); key < last; key += BLOCK) {
            const uint32_t weights = weight(sgb_min(lane % 16, rows - 1), key + (int)upper_eight());
            const uint32_t values = value(lane % 16, (int)upper_eight()) + key * COLUMNS * SIZE;
            uint32_t a[BLOCK / 16][4], b[BLOCK / 16][4];
            float by[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float raised = maximum(sgb_min(LaneRows::index(half), rows - 1), key);
                by[half] = rescaling(maxima[half], raised);
                maxima[half] = raised;
            }
#pragma unroll
            for (int step = 0; step < BLOCK / 16; step++) {
                read_matrices<Terms<true>, 4>(a[step], weights + 16 * step * SIZE);
                read_matrices<Terms<false>, 4>(b[step], values + 16 * step * COLUMNS * SIZE);
            }
#pragma unroll
            for (int i = 0; i < 12; i++)
                chains[i] *= by[i / 2 % 2];
#pragma unroll
            for (int step = 0; step < BLOCK / 16; step++) {
                mma_16x8x16<FORMAT>(chains, a[step], b[step]);
                mma_16x8x16<FORMAT>(chains + 4, a[step], b[step] + 2);
                mma_16x8x16<FORMAT>(chains + 8, a[step], ones);
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Segment &own = segment(number, LaneRows::index(half));
            if (lane_column() == 0)
                own.total = {maxima[half], chains[8 + 2 * half]};
#pragma unroll
            for (int i = 0; i < 4; i++)
                own.outputs[i / 2 * 8 + lane_column() + i % 2] = chains[i / 2 * 4 + 2 * half + i % 2];
        }
    }

    SGB_METHOD void run() const {
        const int warp = warp_index(), index = (int)threadIdx.x / COLUMNS;
        const int column = (int)(blockIdx.y * COLUMNS + threadIdx.x % COLUMNS);
        const SgbRow row = unit.row(args, sgb_min(index, rows - 1));
        const uint64_t to = sgb_row_address(&args.out, &unit.sequence, row) + column * SIZE;
        SgbTotal total = sgb_first_total(&args, row.head);
        load_values();
        pdl_wait();
#pragma unroll 1
        for (int item = warp; item < rows * ceil_div(end, PIECE); item += SGB_SUMMING_THREADS / 32)
            weigh(item % rows, item / rows * PIECE);
        await_copies<0>();
        __syncthreads();
        if (warp * SGB_KEY_SEGMENT < end)
            sum_segment(warp);
        __syncthreads();
        if (index >= rows || column >= args.v_head_dim)
            return;
        float output = 0.0F;
#pragma unroll 1
        for (int number = 0; number * SGB_KEY_SEGMENT < end; number++) {
            const Segment &own = segment(number, index);
            output = sgb_merged(sgb_merge(&total, own.total), output, own.outputs[column % COLUMNS]);
        }
        sgb_store(FORMAT, to, (output + 0.0F) * sgb_output_factor(&args, total));
        if (column == 0)
            sgb_store_total(&args, sgb_row_number(&args, &unit.sequence, row), total);
    }
};

// If lengths are checked, a further block for each tile does that meanwhile.
extern "C" __global__ void __launch_bounds__(SGB_SUMMING_THREADS)
    SGB_KERNEL(const __grid_constant__ SgbAttentionArgs args) {
    Unit unit;
    Turn turn;
    unit.locate(args, false, (int)blockIdx.x, (int)gridDim.x);
    see_earlier_kernels();
    const bool checks = (int)blockIdx.y * COLUMNS >= args.v_head_dim;
    if (checks && threadIdx.x < 32 && unit.kv_head == 0 && unit.top == 0)
        assert_fit(args, unit.sequence.number);
    unit.sequence = sgb_sequence(&args, unit.sequence.number);
    turn.advance(args, unit);
    if (checks || !unit.has_row(args, 0))
        pdl_wait();
    else
        Block{args, unit, turn}.run();
}
