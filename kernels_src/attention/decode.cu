// The forward pass of attention for a few rows on many keys, on any GPU from sm_80. A block
// keeps 16 rows. It takes no dropout, and all rows are on 16 bytes.
//
// K and V arrive in tiles of STEP keys and one atom of 64 columns. The warps form a pipeline: two load,
// a team of four shares out a K tile by keys, and another a V tile by columns. So each chain stays in one
// warp. Under split-K a block takes every gridDim.y-th segment. gridDim.z blocks share out the atoms of V.
#include "arch/ring.cuh"
#include "attention/softmax.cuh"

constexpr int TEAM = 128, TILE = STEP * 128, QUERY_ATOM = ROWS * 128, OWN_ATOMS = SLICE / 64;
constexpr int BLOCKS = STEP / BLOCK; // in a tile
// A stage of weights ends with each row's top score in each warp.
constexpr int TOPS_AT = ROWS * STEP * SIZE, WEIGHT_BYTES = TOPS_AT + ROWS * sizeof(Four);
constexpr int QUERIES_AT = 512, WEIGHTS_AT = QUERIES_AT + ROWS * SGB_HEAD_DIM * SIZE;
constexpr int TOTALS_AT = WEIGHTS_AT + 2 * WEIGHT_BYTES, OUTPUTS_AT = TOTALS_AT + 2 * TEAM * sizeof(SgbTotal);
constexpr int TILES_AT = OUTPUTS_AT + ROWS * SLICE * 4;
static_assert(ROWS == 16 && STEP == 128);
static_assert(TILES_AT + SGB_STAGES * TILE == SGB_SHARED_BYTES, "the planner must reserve the tiles");

// The stages of K or of V. The planner may add to SGB_STAGES, up to 12.
struct TileRing : Ring<> {
    uint32_t tiles;

    SGB_METHOD TileRing(const SgbAttentionArgs &args, bool values) {
        const int value_stages = (args.stages + 2) / 3, key_stages = args.stages - value_stages;
        barriers = shared_start() + (2 + values * key_stages) * BARRIER_BYTES;
        given_stages = values ? value_stages : key_stages;
        tiles = shared_start() + TILES_AT + values * key_stages * TILE;
    }
    SGB_METHOD uint32_t tile() const { return tiles + stage * TILE; }
};

struct WeightRing : Ring<2> {
    SGB_METHOD WeightRing() { barriers = shared_start(); }
    SGB_METHOD uint32_t start() const { return shared_start() + WEIGHTS_AT + stage * WEIGHT_BYTES; }
    // For 16 keys, as mma.sync takes them.
    SGB_METHOD Chunk &pairs(int step) const {
        return shared_at<Chunk>(start() + (32 * step + lane_index()) * sizeof(Chunk));
    }
    SGB_METHOD Four &tops(int half) const {
        return shared_at<Four>(start() + TOPS_AT + LaneRows::index(half) * sizeof(Four));
    }
};

template <class AnyRing>
SGB_INLINE void release(AnyRing &ring) {
    ring.empty().arrive();
    ring.advance();
}

// The first key of each of the block's tiles in a turn.
struct Steps {
    const Turn &turn;
    int key = sgb_max(sgb_block_start(turn.first, turn.origin, STEP), turn.own_segment());

    SGB_METHOD bool valid() const { return key < turn.end; }
    SGB_METHOD bool ends_segment() const {
        return (key + STEP - turn.origin) % SGB_KEY_SEGMENT == 0 || key + STEP >= turn.end;
    }
    SGB_METHOD void advance() { key += STEP + (ends_segment() ? ((int)gridDim.y - 1) * SGB_KEY_SEGMENT : 0); }
};

// The block's columns of K or V.
struct Columns {
    int first, end;

    SGB_METHOD Columns(const SgbAttentionArgs &args, bool values)
        : first(values ? (int)blockIdx.z * args.own_columns : 0),
          end(values ? sgb_min(first + args.own_columns, args.v_head_dim) : args.head_dim) {}
};

// They land with the first tile of K.
SGB_INLINE void load_queries(const SgbAttentionArgs &args, const Unit &unit) {
    const int row = (int)lane_index() / 2;
    const uint64_t from = sgb_row_address(&args.q, &unit.sequence, unit.row(args, row));
    const int width = unit.has_row(args, row) ? args.head_dim : 0;
#pragma unroll 1
    for (int atom = 0; 64 * atom < args.head_dim; atom++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int across = (2 * i + (int)lane_index() % 2) * RUN, column = 64 * atom + across;
            copy_chunk_or_zeros(shared_start() + QUERIES_AT + atom * QUERY_ATOM +
                                    swizzled<128>(row, across * SIZE),
                                column < width ? from + column * SIZE : args.q.base, column < width);
        }
}

// The address of the first of 16 keys, or 0 if they cross a page.
SGB_INLINE uint64_t find_spaced(const SgbAttentionArgs &args, const SgbHeadsView &view, const Unit &unit,
                                int first) {
    int slot = unit.sequence.first_key + first, entry = unit.sequence.number;
    if (args.block_table)
        entry = sgb_between(sgb_page_entry(&args, entry, &slot), 0, args.pages - 1);
    return args.block_table && slot + 16 > (int)args.page_size.value
               ? 0
               : sgb_element_of(&view, entry, unit.kv_head, slot);
}

// A lane copies a chunk of every fourth key. Keys that no row of the turn sees become zeros, and are never
// read.
SGB_INLINE void load_tiles(const SgbAttentionArgs &args, const Unit &unit, const Turn &turn, bool values,
                           TileRing &ring) {
    const SgbHeadsView view = values ? args.v : args.k;
    const SgbSequence &s = unit.sequence;
    const int down = (int)lane_index() / 8, across = (int)lane_index() % 8 * RUN;
    const uint32_t places[] = {pinned(swizzled<128>(down, across * SIZE)),
                               pinned(swizzled<128>(down + 4, across * SIZE))};
    const Columns columns(args, values);
#pragma unroll 1
    for (Steps step{turn}; step.valid(); step.advance()) {
        const uint64_t start = step.key >= turn.first && step.key + STEP <= turn.end
                                   ? find_spaced(args, view, unit, step.key + (int)lane_index() % 8 * 16)
                                   : 0;
        const bool spaced = __all_sync(~0U, start != 0);
#pragma unroll 1
        for (int column = columns.first; column < columns.end; column += 64, ring.advance()) {
            const bool within = column + across < columns.end;
            const uint32_t offset = within ? (column + across) * SIZE : 0;
            const auto copy = [&](uint32_t top, int i, uint64_t from, bool copies) {
                copy_chunk_or_zeros(ring.tile() + places[i % 2] + (top + i / 2 * 8) * 128, from, copies);
            };
            ring.await_empty();
            if (spaced) {
#pragma unroll
                for (int top = 0; top < STEP; top += 16) {
                    uint64_t from = __shfl_sync(~0U, start, top / 16) + down * view.row + offset;
#pragma unroll
                    for (int i = 0; i < 4; i++, from += 4 * view.row)
                        copy(top, i, from, within);
                }
            } else {
#pragma unroll 1
                for (uint32_t top = 0; top < STEP; top += 32) {
                    const int wanted = step.key + (int)(top + lane_index());
                    const int key = sgb_between(wanted, turn.first, turn.end - 1);
                    const uint64_t own = sgb_key_row(&args, &view, &s, unit.kv_head, key);
                    const uint32_t copies = __ballot_sync(~0U, key == wanted) >> down & (within ? ~0U : 0);
#pragma unroll
                    for (int i = 0; i < 8; i++)
                        copy(top, i, __shfl_sync(~0U, own, 4 * i + down) + offset, copies & 1U << 4 * i);
                }
            }
            ring.full().arrive_after_copies();
        }
    }
}

// The rows' maximum before and after each block of a tile.
struct Maxima {
    float at[BLOCKS + 1][2];

    SGB_METHOD Maxima() { restart(); }
    SGB_METHOD void restart() { at[BLOCKS][0] = at[BLOCKS][1] = -SGB_INFINITY; }

    SGB_METHOD void raise(const WeightRing &weights, float scale) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const Four tops = weights.tops(half);
            const float pairs[] = {fmaxf(tops.at[0], tops.at[1]), fmaxf(tops.at[2], tops.at[3])};
            at[0][half] = at[BLOCKS][half];
#pragma unroll
            for (int block = 0; block < BLOCKS; block++)
                at[block + 1][half] = sgb_raised_maximum(
                    at[block][half], BLOCKS == 1 ? fmaxf(pairs[0], pairs[1]) : pairs[block], scale);
        }
    }
};

// A warp finds the weights of 32 keys of each tile.
struct Scorer : LaneRows {
    using LaneRows::LaneRows;
    const int warp = (int)threadIdx.x / 32 % 4;
    Maxima maxima;

    SGB_METHOD void multiply(float (&scores)[16], TileRing &keys) const {
        uint32_t own = shared_start() + QUERIES_AT + swizzled<128>(lane_index() % 16, upper_eight() * SIZE);
        const uint32_t other =
            swizzled<128>(32 * warp + lane_index() % 8 + upper_eight(), odd_eight() * SIZE);
#pragma unroll 1
        for (int column = 0; column < args.head_dim; column += 64, own += QUERY_ATOM) {
            uint32_t a[4], b[8];
            keys.await_full();
#pragma unroll
            for (int step = 0; step < 4; step++) {
                read_matrices<Terms<true>, 4>(a, own ^ 16 * step * SIZE);
                read_matrices<Terms<true>, 4>(b, keys.tile() + (other ^ 16 * step * SIZE));
                read_matrices<Terms<true>, 4>(b + 4, keys.tile() + (other ^ 16 * step * SIZE) + 16 * 128);
#pragma unroll
                for (int j = 0; j < 4; j++)
                    mma_16x8x16<FORMAT>(scores + 4 * j, a, b + 2 * j);
            }
            release(keys);
        }
    }

    SGB_METHOD void weigh(float (&scores)[16], WeightRing &weights) {
        const float tops[] = {top_score(scores, 0), top_score(scores, 1)};
        weights.await_empty();
        if (lane_column() < 4)
            weights.tops(lane_column() / 2).at[warp] = lane_column() ? tops[1] : tops[0];
        NamedBarrier<TEAM>{1}.sync();
        maxima.raise(weights, sgb_exponent_scale(&args));
        const bool early = 32 * warp < BLOCK;
        turn_into_weights(scores,
                          {fmaxf(maxima.at[1][0], early ? -SGB_INFINITY : maxima.at[BLOCKS][0]),
                           fmaxf(maxima.at[1][1], early ? -SGB_INFINITY : maxima.at[BLOCKS][1])},
                          sgb_exponent_scale(&args));
#pragma unroll
        for (int step = 0; step < 2; step++) {
            Chunk pairs;
#pragma unroll
            for (int i = 0; i < 4; i++)
                pairs.at[i] = round_pair<FORMAT>(scores[8 * step + 2 * i], scores[8 * step + 2 * i + 1]);
            weights.pairs(2 * warp + step) = pairs;
        }
        weights.full().arrive();
        weights.advance();
    }

    SGB_METHOD void run(TileRing &keys, WeightRing &weights) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (!taken[half]) // so that it never asks for the work of masking
                visible[half] = {-SGB_NO_ORIGIN, SGB_NO_ORIGIN, 0, 1};
#pragma unroll 1
        for (Steps step{turn}; step.valid(); step.advance()) {
            float scores[16] = {};
            multiply(scores, keys);
            adjust(scores, step.key + 32 * warp);
            weigh(scores, weights);
            if (step.ends_segment())
                maxima.restart();
        }
    }
};

// A warp sums 16 columns of each atom.
struct Summer {
    const SgbAttentionArgs &args;
    const Unit &unit;
    const Turn &turn;
    const Columns columns{args, true};
    float chains[OWN_ATOMS][8] = {}, sums[4] = {};
    Maxima maxima;

    // Of the segments so far, without split-K.
    SGB_INLINE SgbTotal &total(int half) {
        return shared_at<SgbTotal>(shared_start() + TOTALS_AT +
                                   sizeof(SgbTotal) * (half * TEAM + threadIdx.x));
    }

    // Their outputs.
    SGB_INLINE float &output(int atom, int i) {
        return shared_at<float>(shared_start() + OUTPUTS_AT + 4 * ((8 * atom + i) * TEAM + threadIdx.x));
    }

    // Found afresh, since the main loop has no registers for them.
    SGB_METHOD SgbRow row(int half) const { return unit.row(args, (int)pinned(LaneRows::index(half))); }

    // From this atom on.
    template <int ATOM>
    SGB_METHOD void add_values(TileRing &values, const WeightRing &weights,
                               const float (&factors)[BLOCKS][2]) {
        const uint32_t from =
            values.tile() + swizzled<128>(lane_index() % 16, (threadIdx.x / 32 * 16 + upper_eight()) * SIZE);
        const uint32_t ones[] = {round_pair<FORMAT>(1.0F, 1.0F), round_pair<FORMAT>(1.0F, 1.0F)};
        values.await_full();
        constexpr int TOGETHER = SLICE > 128 ? 4 : 8; // more would spill registers
#pragma unroll TOGETHER
        for (int step = 0; step < STEP / 16; step++) {
            const Chunk a = weights.pairs(step);
            const float by[] = {step ? factors[BLOCKS - 1][0] : factors[0][0],
                                step ? factors[BLOCKS - 1][1] : factors[0][1]};
            uint32_t b[4];
            read_matrices<Terms<false>, 4>(b, from + step * 16 * 128);
#pragma unroll
            for (int i = 0; i < (16 * step % BLOCK ? 0 : 8); i++) {
                chains[ATOM][i] *= by[i / 2 % 2];
                if (ATOM == 0 && i < 4)
                    sums[i] *= by[i / 2];
            }
            mma_16x8x16<FORMAT>(chains[ATOM], a.at, b);
            mma_16x8x16<FORMAT>(chains[ATOM] + 4, a.at, b + 2);
            if (ATOM == 0)
                mma_16x8x16<FORMAT>(sums, a.at, ones);
        }
        release(values);
        if constexpr (ATOM + 1 < OWN_ATOMS)
            if (columns.first + 64 * (ATOM + 1) < columns.end)
                add_values<ATOM + 1>(values, weights, factors);
    }

    // Calls body(atom, i, column) for the lane's pairs of columns in one row. `i` counts within the atom.
    template <class Body>
    SGB_METHOD void for_each_pair(int half, Body body) const {
        const uint32_t thread = thread_index();
        const int first = columns.first + (int)(thread / 32 * 16 + thread % 4 * 2);
#pragma unroll
        for (int atom = 0; atom < OWN_ATOMS; atom++)
#pragma unroll
            for (int j = 0; j < 2; j++)
                if (const int column = first + 64 * atom + 8 * j; column < columns.end)
                    body(atom, 4 * j + 2 * half, column);
    }

    SGB_INLINE bool keeps_total() {
        return threadIdx.x < 32 && lane_column() == 0 && blockIdx.z == 0;
    }

    SGB_METHOD void end_segment(int half, int first) {
        const SgbTotal segment = {maxima.at[BLOCKS][half], sums[2 * half]};
        if (!args.splits) {
            const SgbMerge by = sgb_merge(&total(half), segment);
#pragma unroll
            for (int j = 0; j < 4 * OWN_ATOMS; j++) {
                const int i = j / 2 % 2 * 4 + 2 * half + j % 2;
                output(j / 4, i) = sgb_merged(by, output(j / 4, i), chains[j / 4][i]);
            }
        } else if (const uint64_t to = turn.segment_address(args, unit, row(half), first)) {
            if (keeps_total())
                global_at<SgbTotal>(to) = segment;
            for_each_pair(half, [&](int atom, int i, int column) {
                global_at<Vector<float, 2>>(to + sizeof segment + 4 * column) = {chains[atom][i],
                                                                                 chains[atom][i + 1]};
            });
        }
    }

    SGB_METHOD void store(int half) const {
        const int index = (int)pinned(LaneRows::index(half));
        const SgbRow own = unit.row(args, index);
        SgbVisible visible = sgb_visible(&args, &unit.sequence, own);
        if (!turn.takes(visible) || !unit.has_row(args, index))
            return;
        const uint64_t to = sgb_row_address(&args.out, &unit.sequence, own);
        const float factor = sgb_output_factor(&args, total(half));
        for_each_pair(half, [&](int atom, int i, int column) {
            const uint32_t pair =
                round_pair<FORMAT>((output(atom, i) + 0.0F) * factor, (output(atom, i + 1) + 0.0F) * factor);
            global_at<uint16_t>(to + column * SIZE) = (uint16_t)pair;
            global_at<uint16_t>(to + (column + 1) * SIZE) = (uint16_t)(pair >> 16);
        });
        if (keeps_total())
            sgb_store_total(&args, sgb_row_number(&args, &unit.sequence, own), total(half));
    }

    SGB_METHOD void sum_segment(Steps &step, TileRing &values, WeightRing &weights) {
        const int first = step.key;
        maxima.restart();
#pragma unroll
        for (int i = 0; i < 8 * OWN_ATOMS; i++)
            chains[i / 8][i % 8] = 0.0F;
        sums[0] = sums[1] = sums[2] = sums[3] = 0.0F;
#pragma unroll 1
        for (bool ends = false; !ends; step.advance()) {
            float factors[BLOCKS][2];
            weights.await_full();
            maxima.raise(weights, sgb_exponent_scale(&args));
#pragma unroll
            for (int i = 0; i < 2 * BLOCKS; i++)
                factors[i / 2][i % 2] = rescaling(maxima.at[i / 2][i % 2], maxima.at[i / 2 + 1][i % 2]);
            add_values<0>(values, weights, factors);
            release(weights);
            ends = step.ends_segment();
        }
        end_segment(0, first);
        end_segment(1, first);
    }

    SGB_METHOD void run(TileRing &values, WeightRing &weights) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            total(half) = sgb_first_total(&args, row(half).head);
#pragma unroll
        for (int i = 0; i < 8 * OWN_ATOMS; i++)
            output(i / 8, i % 8) = 0.0F;
#pragma unroll 1
        for (Steps step{turn}; step.valid();)
            sum_segment(step, values, weights);
        if (!args.splits) {
            store(0);
            store(1);
        }
    }
};

// Two blocks share a multiprocessor, unless that would spill registers.
constexpr int BLOCKS_TOGETHER = __CUDA_ARCH__ == 900 || SLICE <= 128 ? 2 : 1;

extern "C" __global__ void __launch_bounds__(2 * TEAM + 64, BLOCKS_TOGETHER)
    SGB_KERNEL(const __grid_constant__ SgbAttentionArgs args) {
    const int warp = warp_index();
    WeightRing weights;
    weights.init(TEAM, TEAM);
    TileRing(args, false).init(32, TEAM);
    TileRing(args, true).init(32, TEAM);
    Unit unit;
    unit.locate(args, true, (int)blockIdx.x, (int)gridDim.x);
    __syncthreads();
    pdl_wait();
    unit.sequence = sgb_sequence(&args, unit.sequence.number);
    if (!unit.has_row(args, 0))
        return;
    TileRing ring(args, warp < 4 || warp == 9);
    if (warp < 4) {
        for (Turn turn; turn.advance(args, unit);)
            Summer{args, unit, turn}.run(ring, weights);
    } else if (warp < 8) {
        for (Turn turn; turn.advance(args, unit);)
            Scorer(args, unit, turn).run(ring, weights);
    } else {
        if (warp == 8)
            load_queries(args, unit);
        for (Turn turn; turn.advance(args, unit);) {
            load_tiles(args, unit, turn, warp == 9, ring);
        }
        commit_copies();
        await_copies<0>();
    }
}
