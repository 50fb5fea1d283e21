// How the kernels of contract 1's attention load their tiles and read their masks.
#pragma once

#include "attention/key_ranges.cuh"
#include "attention/products.cuh"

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
