// The forward pass of attention, on any GPU from sm_80. A block keeps ROWS queries and makes one
// pass over their keys. Under split-K it takes one segment, and leaves the merge to the support kernel.
//
// A block of keys arrives as PARTS tiles of K and then PARTS tiles of V, through two stages.
#include "attention/softmax.cuh"

constexpr int PARTS = BLOCK / STEP;
// WIDE outputs have their totals in the workspace, so a block may then take several tiles in turn.
constexpr bool WIDE = SLICE > 128;
constexpr int STAGES_END = KEPT_BYTES + 2 * STREAMED_BYTES, TOTALS_AT = WIDE ? -1 : STAGES_END;
static_assert(STAGES_END + !WIDE * ROWS * SLICE * 4 == SGB_SHARED_BYTES,
              "the planner must reserve the tiles");
// The scalar tier's code for one part is long enough already.
constexpr int PARTS_UNROLLED = SGB_SCALAR ? 1 : PARTS;

struct Forward : LaneRows, Softmax<TOTALS_AT> {
    bool works; // the warp has rows with keys
    const KeyLoader<STEP> loader{args, unit};
    int stage = 0;
    float scores[BLOCK / 2] = {};

    SGB_METHOD Forward(const SgbAttentionArgs &arguments, const Unit &own, const Turn &now)
        : LaneRows(arguments, own, now), works(__any_sync(~0U, visible[0].end | visible[1].end)) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            totals[half] = sgb_first_total(&args, row(half).head);
    }

    SGB_METHOD void load(bool values, int key) const {
        const uint32_t tile = shared_start() + KEPT_BYTES + stage * STREAMED_BYTES;
        if constexpr (WIDE) { // with no registers to spare, it finds its addresses afresh
            Unit own = unit;
            own.kv_head = (int)pinned(unit.kv_head);
            own.sequence.number = (int)pinned(unit.sequence.number);
            KeyLoader<STEP>(args, own).load(tile, values, key);
        } else {
            loader.load(tile, values, key);
        }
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

    SGB_METHOD void score(int first) {
#pragma unroll PARTS_UNROLLED
        for (int part = 0; part < PARTS; part++) {
            const uint32_t tile = take_tile(true, part + 1 == PARTS, first + (part + 1) % PARTS * STEP);
            float flat[STEP / 2] = {};
            if (works) {
                Scores fresh;
                multiply_rows<FORMAT>(fresh, {shared_start()}, tile);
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

    SGB_METHOD void store_segment(int half, int key) const {
        const uint64_t to = turn.segment_address(args, unit, row(half), key);
        if (!to)
            return;
        if (lane_column() == 0 && blockIdx.z == 0) {
            global_at<float>(to) = maxima[half];
            global_at<float>(to + 4) = chains[SUMS + 2 * half];
        }
#pragma unroll
        for (int i = 0; i < SLICE / 4; i++)
            if (const int column = slice_start() + i / 2 * 8 + lane_column() + i % 2;
                column < args.v_head_dim)
                global_at<float>(to + 8 + 4 * column) = chains[i / 2 * 4 + 2 * half + i % 2];
    }

    SGB_METHOD void run() {
        int first = sgb_block_start(turn.first, turn.origin, BLOCK), end = turn.end;
        const int start = turn.own_segment();
        if (args.splits) {
            first = sgb_max(first, start);
            end = sgb_min(end, start + SGB_KEY_SEGMENT);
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
            if (goes_on && (first + BLOCK - turn.origin) % SGB_KEY_SEGMENT == 0) {
                merge<false>(args, maxima);
                maxima[0] = maxima[1] = -SGB_INFINITY;
            }
        }
        if (!args.splits)
            merge<true>(args, maxima);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (args.splits) {
                // Keeping `start` would spill a register there.
                store_segment(half, __CUDA_ARCH__ >= 1000 ? turn.own_segment() : start);
            } else if (taken[half]) {
                store_outputs(SGB_SCALAR ? args.type : FORMAT,
                              sgb_row_address(&args.out, &unit.sequence, row(half)), args.v_head_dim,
                              outputs(), half, sgb_output_factor(&args, totals[half]));
                store_total(args, unit.sequence, row(half), half);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbAttentionArgs args) {
    pdl_wait();
    const int tiles = count_row_tiles(args);
#pragma unroll 1
    for (int round = 0; WIDE ? dealt_tile(round) < tiles : round == 0; round++) {
        const Unit unit(args, true, dealt_tile(round), tiles);
        if (!unit.has_row(args, 0))
            continue;
        load_unit_rows(args, shared_start(), args.q, args.head_dim, unit);
        for (Turn turn; turn.advance(args, unit); await_tiles())
            Forward(args, unit, turn).run();
    }
}
