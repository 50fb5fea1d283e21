// The forward pass of contract 2's attention, on any GPU from sm_80. A block keeps ROWS queries and makes one
// pass over their keys. Under split-K it takes one segment, and leaves the merge to the support kernel.
//
// A block of keys arrives as PARTS tiles of K and then PARTS tiles of V, through two stages.
#include "attention/online/softmax.cuh"

constexpr int PARTS = BLOCK / STEP;
constexpr int TOTALS_AT = KEPT_BYTES + 2 * STREAMED_BYTES;
static_assert(TOTALS_AT + ROWS * SLICE * 4 == SGB_SHARED_BYTES, "the planner must reserve the tiles");
// The scalar tier's code for one part is long enough already.
constexpr int PARTS_UNROLLED = SGB_SCALAR ? 1 : PARTS;

// Drops the first BY values, so that a rolled loop can always work at the same end of its registers.
template <int BY, int COUNT>
SGB_INLINE void shift_down(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i + BY < COUNT; i++)
        values[i] = values[i + BY];
}

struct Forward : Softmax<TOTALS_AT> {
    const SgbOnlineArgs &args;
    const Unit &unit;
    const Turn &turn;
    SgbVisible visible[2];
    bool taken[2], works; // the lane's rows; and whether the warp has any with keys
    int stage = 0;
    float scores[BLOCK / 2] = {};

    SGB_METHOD SgbRow row(int half) const { return unit.row(args, lane_row() + 8 * half); }

    SGB_METHOD Forward(const SgbOnlineArgs &arguments, const Unit &own, const Turn &now)
        : args(arguments), unit(own), turn(now) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            visible[half] = sgb_visible(&args, &unit.sequence, row(half));
            taken[half] = turn.takes(visible[half]) && unit.has_row(args, lane_row() + 8 * half);
            totals[half] = sgb_first_total(&args, row(half).head);
        }
        works = __any_sync(~0U, visible[0].end | visible[1].end);
    }

    SGB_METHOD void load(bool values, int key) const {
        load_keys<STEP>(args, shared_start() + KEPT_BYTES + stage * STREAMED_BYTES, values, unit, key);
        commit_copies();
    }

    // Gives the tile that was loaded last, and starts the next one if `wanted`.
    SGB_METHOD uint32_t take_tile(bool wanted, bool values, int key) {
        const uint32_t tile = shared_start() + KEPT_BYTES + stage * STREAMED_BYTES;
        await_copies<0>();
        __syncthreads();
        stage ^= 1;
        if (wanted)
            load(values, key);
        return tile;
    }

    SGB_METHOD void adjust(float (&part)[STEP / 2], int first) const {
        const int key = first + lane_column();
        if (__any_sync(~0U, sgb_changes_scores(&args) || !visible[0].plain || !visible[1].plain)) {
            const SgbScoring scoring = sgb_scoring(&args);
#pragma unroll 1
            for (int column = 0; column < STEP; column += 8) {
                float fresh[4];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    fresh[i] = sgb_online_score(&args, &scoring, &unit.sequence, row(i / 2), &visible[i / 2],
                                                key + column + i % 2, part[i])
                                   .value;
                shift_down<4>(part);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    part[STEP / 2 - 4 + i] = fresh[i];
            }
        } else {
            hide_unseen(part, visible, first);
        }
    }

    SGB_METHOD void score(int first) {
#pragma unroll PARTS_UNROLLED
        for (int part = 0; part < PARTS; part++) {
            const uint32_t tile = take_tile(true, part + 1 == PARTS, first + (part + 1) % PARTS * STEP);
            float flat[STEP / 2] = {};
            if (works) {
                Scores fresh;
                multiply_rows<FORMAT>(fresh, shared_start(), tile);
#pragma unroll
                for (int i = 0; i < STEP / 2; i++)
                    flat[i] = fresh[i / 4][i % 4];
                adjust(flat, first + part * STEP);
            }
            shift_down<STEP / 2>(scores);
#pragma unroll
            for (int i = 0; i < STEP / 2; i++)
                scores[(BLOCK - STEP) / 2 + i] = flat[i];
        }
    }

    SGB_METHOD void add_values(int first, bool goes_on) {
#pragma unroll PARTS_UNROLLED
        for (int part = 0; part < PARTS; part++) {
            const bool last = part + 1 == PARTS;
            const uint32_t tile = take_tile(!last || goes_on, !last, first + (part + 1) * STEP);
            if (works) {
                Scores weights;
#pragma unroll
                for (int i = 0; i < STEP / 2; i++)
                    weights[i / 4][i % 4] = scores[i];
                const uint64_t dropped =
                    dropped_bits<false>(args, [&](SgbDraws *draws, int half, int column) {
                        return sgb_is_dropped(&args, draws, &unit.sequence, row(half), turn.origin,
                                              first + part * STEP + column);
                    });
                if (SGB_SCALAR || args.dropout != 0.0F)
                    add_weighted<FORMAT>(outputs(), weights, tile, chains + SUMS, dropped);
                else
                    add_weighted<FORMAT>(outputs(), weights, tile, chains + SUMS);
            }
            shift_down<STEP / 2>(scores);
        }
    }

    // A segment is its maximum, its sum and its outputs, which are left out if the sum is 0.
    SGB_METHOD void store_segment(int half) const {
        const int64_t number = sgb_row_number(&args, &unit.sequence, row(half)) * args.splits + blockIdx.y;
        const uint64_t to = args.partials + 4 * number * (args.v_head_dim + 2);
        if (lane_column() == 0 && blockIdx.z == 0) {
            global_at<float>(to) = maxima[half];
            global_at<float>(to + 4) = chains[SUMS + 2 * half];
        }
#pragma unroll
        for (int i = 0; i < SLICE / 4; i++)
            if (const int column = slice_start() + i / 2 * 8 + lane_column() + i % 2;
                column < args.v_head_dim && chains[SUMS + 2 * half] != 0.0F)
                global_at<float>(to + 8 + 4 * column) = chains[i / 2 * 4 + 2 * half + i % 2];
    }

    SGB_METHOD void run() {
        int first = sgb_block_start(turn.first, turn.origin, BLOCK), end = turn.end;
        if (args.splits) {
            const int start = sgb_block_start(turn.first, turn.origin, SGB_ONLINE_SEGMENT) +
                              (int)blockIdx.y * SGB_ONLINE_SEGMENT;
            first = sgb_max(first, start);
            end = sgb_min(end, start + SGB_ONLINE_SEGMENT);
        }
        if (first < end)
            load(false, first);
#pragma unroll 1
        for (; first < end; first += BLOCK) {
            const bool goes_on = first + BLOCK < end;
            score(first);
            if (works) {
                const float old[] = {maxima[0], maxima[1]};
                weigh(scores, sgb_exponent_scale(&args));
                rescale(old);
            }
            add_values(first, goes_on);
            if (goes_on && (first + BLOCK - turn.origin) % SGB_ONLINE_SEGMENT == 0) {
                merge<false>(args, maxima);
                maxima[0] = maxima[1] = -SGB_INFINITY;
            }
        }
        if (!args.splits)
            merge<true>(args, maxima);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (taken[half] && args.splits)
                store_segment(half);
            else if (taken[half])
                store(args, unit.sequence, row(half), half);
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    SGB_KERNEL(const __grid_constant__ SgbOnlineArgs args) {
    pdl_wait();
    const Unit unit(args, true);
    if (!unit.has_row(args, 0))
        return;
    load_unit_rows(args, shared_start(), args.q, args.head_dim, unit);
    commit_copies();
    for (Turn turn; turn.advance(args, unit); __syncthreads())
        Forward(args, unit, turn).run();
    await_copies<0>();
}
