// The tiles of attention and the two GEMMs on them, on tensor cores or, with SGB_SCALAR, as chains of
// fmaf.
//
// A block keeps ROWS rows, 16 for each warp, and streams the other side past them SGB_STEP rows at a time.
// Rows are padded with zeros to SGB_HEAD_DIM. A lane's sums lie as mma.sync leaves them: at [j][i] is row
// lane / 4 + 8 (i / 2) and column 8j + 2 (lane % 4) + i % 2. A block owns SLICE columns of its outputs.
#pragma once

#include "arch/mma.cuh"
#include "attention/key_ranges.cuh"

constexpr int THREADS = SGB_WARPS * 32, ROWS = SGB_WARPS * 16, STEP = SGB_STEP,
              SLICE = sgb_min(SGB_HEAD_DIM, 128);
constexpr int SIZE = SGB_SCALAR ? 4 : 2, PITCH = SGB_HEAD_DIM * SIZE + 16;
constexpr int KEPT_BYTES = ROWS * PITCH, STREAMED_BYTES = STEP * PITCH;
using Scores = float[STEP / 8][4];
using Outputs = float[SLICE / 8][4];

SGB_INLINE int lane_row() {
    return (int)(threadIdx.x / 32 * 16 + lane_index() / 4);
}
SGB_INLINE int lane_column() {
    return (int)lane_index() % 4 * 2;
}
SGB_INLINE int slice_start() {
    return (int)blockIdx.z * SLICE;
}

// Calls body(Constant<format>()). The scalar tier's tiles are f32.
template <class Body>
SGB_INLINE void with_tile_format(int type, Body body) {
    with_format<SGB_TILE_TYPE>(type, body);
}

// The chunks of 16 bytes that the block's threads load at once.
constexpr int CHUNKS_ACROSS = SGB_HEAD_DIM * SIZE / 16, CHUNKS_DOWN = THREADS / CHUNKS_ACROSS;

// Starts to load `count` of COUNT rows, of `width` elements each, and zeros for the rest. address(round) is
// that of the thread's row in each round.
template <int COUNT, class Address>
SGB_INLINE void load_tile(const SgbAttentionArgs &args, uint32_t tile, int count, int width,
                          Address address) {
    constexpr int RUN = 16 / SIZE, ACROSS = CHUNKS_ACROSS, DOWN = CHUNKS_DOWN;
    const int column = (int)threadIdx.x % ACROSS * RUN, top = (int)threadIdx.x / ACROSS;
    const uint32_t to = tile + top * PITCH + column * SIZE;
    if (args.aligned && (!SGB_SCALAR || args.type == SGB_TYPE_F32)) {
#pragma unroll 4
        for (int down = 0; down < COUNT; down += DOWN) {
            const bool exists = top + down < count && column < width;
            copy_chunk_or_zeros(to + down * PITCH,
                                exists ? address(down / DOWN) + column * SIZE : args.q.base, exists);
        }
        return;
    }
#pragma unroll 1
    for (int down = 0; down < COUNT; down += DOWN) {
        const int present = top + down < count ? width - column : 0, size = sgb_type_size(args.type);
        const uint64_t from = address(down / DOWN) + column * size;
        if constexpr (SGB_SCALAR) {
#pragma unroll
            for (int i = 0; i < RUN; i++)
                shared_at<float>(to + down * PITCH + 4 * i) =
                    i < present ? sgb_load(args.type, from + i * size) : 0.0F;
        } else {
            shared_at<Chunk>(to + down * PITCH) = gather_chunk(from, 2 * present);
        }
    }
}

template <int COUNT>
SGB_INLINE void load_queries(const SgbAttentionArgs &args, uint32_t tile, const SgbHeadsView &view,
                             const SgbAttentionUnit &unit, int first, int width) {
    const auto address = [&](int i) {
        return sgb_query_address(&view, sgb_query_of(&args, &unit, first + i));
    };
    // A thread's rows are evenly spaced if they belong to one head.
    const int top = (int)threadIdx.x / CHUNKS_ACROSS, queries = (int)sgb_divide(CHUNKS_DOWN, &args.group);
    if (queries * args.group.value == CHUNKS_DOWN) {
        const uint64_t start = address(top), step = queries * view.row;
        load_tile<COUNT>(args, tile, unit.rows - first, width,
                         [&](int round) { return start + round * step; });
    } else {
        load_tile<COUNT>(args, tile, unit.rows - first, width,
                         [&](int round) { return address(top + round * CHUNKS_DOWN); });
    }
}

template <int COUNT>
SGB_INLINE void load_keys(const SgbAttentionArgs &args, uint32_t tile, const SgbHeadsView &view,
                          const SgbAttentionUnit &unit, int first, int end, int width) {
    const uint64_t start = sgb_key_address(&view, &unit, first + (int)threadIdx.x / CHUNKS_ACROSS),
                   step = CHUNKS_DOWN * view.row;
    load_tile<COUNT>(args, tile, end - first, width, [&](int round) { return start + round * step; });
}

// Calls load(stage, row) and then use(stage, row) for each step from `first` to before `end`. Loads that the
// block started earlier are complete by then too.
template <class Load, class Use>
SGB_INLINE void stream(int first, int end, Load load, Use use) {
    int stage = 0;
#pragma unroll 1
    for (int row = first - (SGB_STAGES - 1) * STEP; row < end;
         row += STEP, stage = (stage + 1) % SGB_STAGES) {
        if (row + (SGB_STAGES - 1) * STEP < end)
            load(stage, row + (SGB_STAGES - 1) * STEP);
        commit_copies();
        if (row < first)
            continue;
        await_copies<SGB_STAGES - 1>();
        __syncthreads();
        use((stage + 1) % SGB_STAGES, row);
        __syncthreads();
    }
}

// What one row adds to the scores of a lane's keys of a step, the first of which is `key`.
SGB_INLINE void find_added(float (&added)[STEP / 4], const SgbAttentionArgs &args, const SgbKeyRange &range,
                           uint64_t mask, int key) {
    const auto key_of = [&](int i) { return key + i / 2 * 8 + i % 2; };
#pragma unroll
    for (int i = 0; i < STEP / 4; i++)
        added[i] = key_of(i) < range.first || key_of(i) >= range.end ? -SGB_INFINITY : 0.0F;
    if (range.plain || !range.end)
        return;
    const auto read = [&](auto type) {
#pragma unroll
        for (int i = 0; i < STEP / 4; i++) {
            const float value = sgb_mask_value(type.value, mask, sgb_min(key_of(i), range.end - 1));
            added[i] = added[i] == 0.0F ? value : added[i];
        }
    };
    if (args.mask_type == SGB_BOOLEAN)
        read(Constant<SGB_BOOLEAN>());
    else
        with_type(args.mask_type, read);
}

// For read_matrices().
template <bool ALONG_ROWS>
struct Terms {
    static constexpr bool K_MAJOR = ALONG_ROWS;
};

// The warp's kept rows times the streamed rows, along head_dim.
template <int FORMAT>
SGB_INLINE void multiply_rows(Scores &scores, uint32_t kept, uint32_t streamed) {
#pragma unroll
    for (int i = 0; i < STEP / 2; i++)
        scores[i / 4][i % 4] = 0.0F;
    if constexpr (SGB_SCALAR) {
#pragma unroll 2
        for (int byte = 0; byte < SGB_HEAD_DIM * SIZE; byte += 16)
#pragma unroll
            for (int i = 0; i < STEP / 2; i++) {
                const Four a = shared_at<Four>(kept + (lane_row() + i / 2 % 2 * 8) * PITCH + byte);
                const Four b = shared_at<Four>(streamed + (i / 4 * 8 + lane_column() + i % 2) * PITCH + byte);
#pragma unroll
                for (int term = 0; term < 4; term++)
                    scores[i / 4][i % 4] = fmaf(a.at[term], b.at[term], scores[i / 4][i % 4]);
            }
    } else {
        kept += (threadIdx.x / 32 * 16 + lane_index() % 16) * PITCH + upper_eight() * SIZE;
        streamed += (lane_index() % 8 + upper_eight()) * PITCH + odd_eight() * SIZE;
#pragma unroll
        for (int term = 0; term < SGB_HEAD_DIM; term += 16) {
            uint32_t a[4], b[4];
            read_matrices<Terms<true>, 4>(a, kept + term * SIZE);
#pragma unroll
            for (int j = 0; j < STEP / 8; j += 2) {
                read_matrices<Terms<true>, 4>(b, streamed + j * 8 * PITCH + term * SIZE);
                mma_16x8x16<FORMAT>(scores[j], a, b);
                mma_16x8x16<FORMAT>(scores[j + 1], a, b + 2);
            }
        }
    }
}

// Adds weights times the streamed rows to the chains, and the weights alone to `sums` if it is given.
// Tensor cores first round the weights.
template <int FORMAT>
SGB_INLINE void add_weighted(Outputs &chains, const Scores &weights, uint32_t streamed,
                             float *sums = nullptr) {
    streamed += slice_start() * SIZE;
    if constexpr (SGB_SCALAR) {
#pragma unroll
        for (int row = 0; row < STEP; row++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float weight = __shfl_sync(~0U, weights[row / 8][2 * half + row % 2], row % 8 / 2, 4);
#pragma unroll
                for (int j = 0; j < SLICE / 8; j++) {
                    const auto pair =
                        shared_at<Vector<float, 2>>(streamed + row * PITCH + (8 * j + lane_column()) * SIZE);
                    chains[j][2 * half] = fmaf(weight, pair.at[0], chains[j][2 * half]);
                    chains[j][2 * half + 1] = fmaf(weight, pair.at[1], chains[j][2 * half + 1]);
                }
                if (sums)
                    sums[2 * half] += weight;
            }
    } else {
        streamed += lane_index() % 16 * PITCH + upper_eight() * SIZE;
#pragma unroll
        for (int row = 0; row < STEP; row += 16) {
            constexpr uint32_t ONES = FORMAT == SGB_TYPE_BF16 ? 0x3F803F80 : 0x3C003C00;
            uint32_t a[4], b[4] = {ONES, ONES};
#pragma unroll
            for (int i = 0; i < 4; i++)
                a[i] = round_pair<FORMAT>(weights[row / 8 + i / 2][i % 2 * 2],
                                          weights[row / 8 + i / 2][i % 2 * 2 + 1]);
            if (sums)
                mma_16x8x16<FORMAT>(sums, a, b);
#pragma unroll
            for (int j = 0; j < SLICE / 8; j += 2) {
                read_matrices<Terms<false>, 4>(b, streamed + row * PITCH + 8 * j * SIZE);
                mma_16x8x16<FORMAT>(chains[j], a, b);
                mma_16x8x16<FORMAT>(chains[j + 1], a, b + 2);
            }
        }
    }
}

// Writes (total + 0) factor for one of a lane's two rows, which starts at `row` and has `width` elements.
SGB_INLINE void store_outputs(int type, uint64_t row, int width, const Outputs &totals, int half,
                              float factor) {
    const int first = slice_start() + lane_column();
    with_type(SGB_SCALAR || type != SGB_TYPE_F32 ? type : SGB_TYPE_F16, [&](auto format) {
        constexpr int STORED = format.value == SGB_TYPE_F32 ? 4 : 2;
#pragma unroll
        for (int j = 0; j < SLICE / 8; j++) {
            const float low = (totals[j][2 * half] + 0.0F) * factor,
                        high = (totals[j][2 * half + 1] + 0.0F) * factor;
            const uint64_t to = row + (first + 8 * j) * STORED;
            if (STORED == 2 && (row | 2 * width) % 4 == 0) {
                if (first + 8 * j < width)
                    global_at<uint32_t>(to) = round_pair<format.value>(low, high);
                continue;
            }
            if (first + 8 * j < width)
                sgb_store(format.value, to, low);
            if (first + 8 * j + 1 < width)
                sgb_store(format.value, to + STORED, high);
        }
    });
}
