// The first of two kernels for a few rows on a few short sequences. Only the outputs' chains must go in
// order, so each block is one warp that finds the scores of 32 keys. It takes no mask and no dropout.
#include "attention/softmax.cuh"
#include "attention/spread.h"

static_assert((ROWS + SGB_SCORED_KEYS) * PITCH == SGB_SHARED_BYTES, "the planner must reserve the tiles");

// Lane i has the address of row i, or 0 for zeros.
template <int COUNT>
SGB_INLINE void gather(const SgbAttentionArgs &args, uint32_t tile, uint64_t own) {
    const int column = (int)lane_index() % CHUNKS_ACROSS * RUN;
#pragma unroll 4
    for (int row = (int)lane_index() / CHUNKS_ACROSS; row < COUNT; row += 32 / CHUNKS_ACROSS) {
        const uint64_t from = __shfl_sync(~0U, own, row);
        const bool copies = from && column < args.head_dim;
        copy_chunk_or_zeros(tile + row * PITCH + column * SIZE, copies ? from + column * SIZE : args.q.base,
                            copies);
    }
}

SGB_INLINE void multiply(const SgbAttentionArgs &args, float (&scores)[16], uint32_t queries, uint32_t keys) {
    queries += lane_index() % 16 * PITCH + upper_eight() * SIZE;
    keys += (lane_index() % 8 + upper_eight()) * PITCH + odd_eight() * SIZE;
#pragma unroll 1
    for (int column = 0; column < args.head_dim; column += 64)
#pragma unroll
        for (int term = 0; term < 64; term += 16) {
            uint32_t a[4], b[8];
            read_matrices<Terms<true>, 4>(a, queries + (column + term) * SIZE);
            read_matrices<Terms<true>, 4>(b, keys + (column + term) * SIZE);
            read_matrices<Terms<true>, 4>(b + 4, keys + (column + term) * SIZE + 16 * PITCH);
#pragma unroll
            for (int j = 0; j < 4; j++)
                mma_16x8x16<FORMAT>(scores + 4 * j, a, b + 2 * j);
        }
}

extern "C" __global__ void __launch_bounds__(32) SGB_KERNEL(const __grid_constant__ SgbAttentionArgs args) {
    const int lane = (int)lane_index(), offset = (int)blockIdx.y * SGB_SCORED_KEYS;
    const uint32_t queries = shared_start(), keys = queries + ROWS * PITCH;
    Unit unit;
    Turn turn;
    unit.locate(args, false, (int)blockIdx.x, (int)gridDim.x);
    pdl_wait();
    unit.sequence = sgb_sequence(&args, unit.sequence.number);
    turn.advance(args, unit);
    const int first = sgb_block_start(turn.first, turn.origin, SGB_KEY_SEGMENT) + offset, key = first + lane;
    const int tile = first - offset % STEP; // of keys, which the second kernel takes whole or not at all
    if (tile >= turn.end || tile + STEP <= turn.first)
        return;
    const SgbSequence &s = unit.sequence;
    gather<SGB_SCORED_KEYS>(
        args, keys,
        key >= turn.first && key < turn.end ? sgb_key_row(&args, &args.k, &s, unit.kv_head, key) : 0);
    gather<ROWS>(args, queries,
                 unit.has_row(args, lane) ? sgb_row_address(&args.q, &s, unit.row(args, lane)) : 0);
    commit_copies();
    const LaneRows rows(args, unit, turn);
    float scores[16] = {};
    await_copies<0>();
    __syncwarp();
    multiply(args, scores, queries, keys);
    rows.adjust(scores, first);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float top = top_score(scores, half);
        const uint64_t to = sgb_scored_row(&args, blockIdx.x, LaneRows::index(half));
        if (!rows.taken[half])
            continue;
#pragma unroll
        for (int j = 0; j < 4; j++)
            global_at<Vector<float, 2>>(to + 4 * (offset + 8 * j + lane_column())) = {
                scores[4 * j + 2 * half], scores[4 * j + 2 * half + 1]};
        if (lane_column() == 0)
            global_at<float>(to + 4 * (args.span + blockIdx.y)) = top;
    }
}
