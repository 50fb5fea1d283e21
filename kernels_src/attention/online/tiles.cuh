// How the kernels of contract 2's attention find their rows and load their tiles.
#pragma once

#include "attention/online/order.h"
#include "attention/products.cuh"

constexpr int FORMAT = SGB_TILE_TYPE;
constexpr bool ON_GRID = FORMAT == SGB_TYPE_BF16;

// One KV head of one sequence, and a tile of its rows or keys.
struct Unit {
    SgbSequence sequence;
    int kv_head, top;

    // Blocks take the tiles in order, or with `backwards` from the last. Either way the longest come first.
    SGB_METHOD Unit(const SgbOnlineArgs &args, bool backwards, int index = (int)blockIdx.x,
                    int count = (int)gridDim.x) {
        const int units = args.batch * args.num_kv_heads, unit = index % units, tile = index / units;
        sequence = sgb_sequence(&args, unit / args.num_kv_heads);
        kv_head = unit % args.num_kv_heads;
        top = ROWS * (backwards ? count / units - 1 - tile : tile);
    }

    SGB_METHOD SgbRow row(const SgbOnlineArgs &args, int index) const {
        return sgb_row_of(&args, kv_head, top + index);
    }
    SGB_METHOD bool has_row(const SgbOnlineArgs &args, int index) const {
        return top + index < sequence.queries * (int)args.group.value;
    }
};

constexpr int CHUNKS_ACROSS = SGB_HEAD_DIM * SIZE / 16, RUN = 16 / SIZE;

SGB_INLINE bool copies_chunks(const SgbOnlineArgs &args) {
    return args.aligned && (!SGB_SCALAR || args.type == SGB_TYPE_F32);
}

// Starts to load COUNT rows of `width` elements, with zeros around them. address(row) is 0 for a row of
// zeros.
template <int COUNT, class Address>
SGB_INLINE void load_rows(const SgbOnlineArgs &args, uint32_t tile, int width, Address address) {
#pragma unroll 1
    for (int chunk = (int)thread_index(); chunk < COUNT * CHUNKS_ACROSS; chunk += THREADS) {
        const int row = chunk / CHUNKS_ACROSS, column = chunk % CHUNKS_ACROSS * RUN;
        const int size = SGB_SCALAR ? sgb_type_size(args.type) : SIZE;
        const uint64_t start = address(row), from = start + column * size;
        const uint32_t to = tile + row * PITCH + column * SIZE;
        const int present = start ? width - column : 0;
        if (copies_chunks(args)) {
            copy_chunk_or_zeros(to, present > 0 ? from : args.q.base, present > 0);
        } else {
#pragma unroll 1
            for (int i = 0; i < RUN; i++)
                if constexpr (SGB_SCALAR)
                    shared_at<float>(to + 4 * i) = i < present ? sgb_load(args.type, from + i * size) : 0.0F;
                else
                    shared_at<uint16_t>(to + 2 * i) =
                        i < present ? global_at<const uint16_t>(from + 2 * i) : 0;
        }
    }
}

// The same in few instructions, for COUNT rows that are `pitch` bytes apart. False if they are not aligned.
template <int COUNT>
SGB_INLINE bool load_spaced(const SgbOnlineArgs &args, uint32_t tile, int width, uint64_t start,
                            int64_t pitch) {
    constexpr int ACROSS = sgb_min(CHUNKS_ACROSS, THREADS), DOWN = THREADS / ACROSS;
    if (!copies_chunks(args))
        return false;
    const int row = (int)threadIdx.x / ACROSS;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS_ACROSS; chunk += ACROSS) {
        const int column = (chunk + (int)threadIdx.x % ACROSS) * RUN;
        uint64_t from = start + row * pitch + (column < width ? column * SIZE : 0);
#pragma unroll
        for (int down = 0; down < COUNT; down += DOWN, from += DOWN * pitch)
            copy_chunk_or_zeros(tile + (row + down) * PITCH + column * SIZE, from, column < width);
    }
    return true;
}

SGB_INLINE void load_unit_rows(const SgbOnlineArgs &args, uint32_t tile, const SgbHeadsView &view, int width,
                               const Unit &unit) {
    load_rows<ROWS>(args, tile, width, [&](int i) {
        return unit.has_row(args, i) ? sgb_row_address(&view, &unit.sequence, unit.row(args, i)) : 0;
    });
}

// Keys outside the sequence are never read.
template <int COUNT>
SGB_INLINE void load_keys(const SgbOnlineArgs &args, uint32_t tile, bool values, const Unit &unit,
                          int first) {
    const SgbSequence &s = unit.sequence;
    const SgbHeadsView &view = values ? args.v : args.k;
    const int width = values ? args.v_head_dim : args.head_dim;
    int slot = s.first_key + first, entry = s.number;
    bool spaced = first >= 0 && first + COUNT <= s.keys;
    if (spaced && args.block_table) {
        entry = sgb_between(sgb_page_entry(&args, s.number, &slot), 0, args.pages - 1);
        spaced = slot + COUNT <= (int)args.page_size.value;
    }
    if (!spaced ||
        !load_spaced<COUNT>(args, tile, width, sgb_element_of(&view, entry, unit.kv_head, slot), view.row))
        load_rows<COUNT>(args, tile, width, [&](int i) {
            return first + i >= 0 && first + i < s.keys
                       ? sgb_key_row(&args, &view, &s, unit.kv_head, first + i)
                       : 0;
        });
}

// The rows of a tile that share an origin run together, in ascending order of origins. Without a mask there
// is one turn. Rows with no keys belong to the first.
struct Turn {
    int origin = -SGB_NO_ORIGIN, first = 0, end = 0;
    bool is_first = false;

    // Every warp works it out for the whole tile. False after the last.
    SGB_METHOD bool advance(const SgbOnlineArgs &args, const Unit &unit) {
        SgbVisible rows[ceil_div(ROWS, 32)];
        int next = SGB_NO_ORIGIN;
#pragma unroll
        for (int i = 0; i < ceil_div(ROWS, 32); i++) {
            rows[i] = sgb_visible(&args, &unit.sequence, unit.row(args, (32 * i + (int)lane_index()) % ROWS));
            if (rows[i].first < rows[i].end && rows[i].origin > origin)
                next = sgb_min(next, rows[i].origin);
        }
        is_first = origin == -SGB_NO_ORIGIN;
        origin = __reduce_min_sync(~0U, next);
        first = SGB_NO_ORIGIN, end = 0;
#pragma unroll
        for (const SgbVisible &row : rows)
            if (row.first < row.end && row.origin == origin)
                first = sgb_min(first, row.first), end = sgb_max(end, row.end);
        first = __reduce_min_sync(~0U, first);
        end = __reduce_max_sync(~0U, end);
        return is_first || origin != SGB_NO_ORIGIN;
    }

    // Whether the row is in this turn. If not, it is left with no keys.
    SGB_METHOD bool takes(SgbVisible &row) const {
        const bool has_keys = row.first < row.end, taken = has_keys ? row.origin == origin : is_first;
        if (!has_keys || !taken)
            row.first = row.end = 0;
        return taken;
    }
};

// Bit 4j + i is for [j][i] of a lane's scores. is_dropped(draws, half, column) is asked for those of one
// query in a row, which are the lane's halves with ACROSS_HALVES.
template <bool ACROSS_HALVES, class IsDropped>
SGB_INLINE uint64_t dropped_bits(const SgbOnlineArgs &args, IsDropped is_dropped) {
    uint64_t bits = 0;
    if (args.dropout == 0.0F)
        return bits;
    SgbDraws draws = {1};
#pragma unroll 1
    for (int i = 0; i < STEP / 2; i++) {
        const int half = ACROSS_HALVES ? i % 2 : i / (STEP / 4),
                  pair = ACROSS_HALVES ? i / 2 : i % (STEP / 4);
        const int column = pair / 2 * 8 + lane_column() + pair % 2;
        bits |= (uint64_t)is_dropped(&draws, half, column) << (pair / 2 * 4 + 2 * half + pair % 2);
    }
    return bits;
}

// Calls load(stage, place) and then use(stage, place) for each place up to one that is not valid(). Loads
// that the block started earlier are complete by then too.
template <class Place, class Next, class Load, class Use>
SGB_INLINE void stream(Place place, Next next, Load load, Use use) {
    // Each is called from one place, so that the compiler inlines it.
    Place loaded = {};
#pragma unroll 1
    for (int stage = 0; place.valid() || loaded.valid(); stage = (stage + 1) % SGB_STAGES) {
        if (place.valid())
            load(stage, place);
        commit_copies();
        const Place ready = SGB_STAGES == 1 ? place : loaded;
        loaded = SGB_STAGES == 1 ? Place{} : place;
        if (place.valid())
            place = next(place);
        await_copies<SGB_STAGES - 1>();
        __syncthreads();
        if (ready.valid())
            use((stage + 1) % SGB_STAGES, ready);
        __syncthreads();
    }
    commit_copies();
    await_copies<0>();
    __syncthreads();
}
