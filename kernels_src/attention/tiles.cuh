// How the kernels of attention find their rows and load their tiles.
#pragma once

#include "attention/order.h"
#include "attention/products.cuh"

constexpr int FORMAT = SGB_TILE_TYPE;
constexpr bool ON_GRID = FORMAT == SGB_TYPE_BF16;
// On a multiprocessor, which caps the registers. On Hopper the least demanding kernels gain from a third.
constexpr int RESIDENT_BLOCKS = __CUDA_ARCH__ == 900 && ON_GRID && SGB_HEAD_DIM == 64 ? 3 : 1;

// The whole warp runs the body if any lane wants it. The assembler would turn a plain `if` into predicated
// instructions, which are issued every time. It cannot do that to a loop, and does not know that this one
// runs once. The body gets a 0 to compute with, which keeps its work from being hoisted.
template <class Body>
SGB_INLINE void rarely(bool wanted, Body body) {
#pragma unroll 1
    for (uint32_t left = __any_sync(~0U, wanted) ? blockDim.y : 0; left; left--)
        body((int)left - 1);
}

// One KV head of one sequence, and a tile of its rows or keys.
struct Unit {
    SgbSequence sequence = {};
    int kv_head = 0, top = 0;

    Unit() = default;
    SGB_METHOD Unit(const SgbAttentionArgs &args, bool backwards, int index = (int)blockIdx.x,
                    int count = (int)gridDim.x) {
        locate(args, backwards, index, count);
        sequence = sgb_sequence(&args, sequence.number);
    }

    // The part that reads no memory. Blocks take the tiles in order, or with `backwards` from the last.
    // Either way the longest come first.
    SGB_METHOD void locate(const SgbAttentionArgs &args, bool backwards, int index, int count) {
        const int units = args.batch * args.num_kv_heads, unit = index % units, tile = index / units;
        sequence.number = unit / args.num_kv_heads;
        kv_head = unit % args.num_kv_heads;
        top = ROWS * (backwards ? count / units - 1 - tile : tile);
    }

    SGB_METHOD SgbRow row(const SgbAttentionArgs &args, int index) const {
        return sgb_row_of(&args, kv_head, top + index);
    }
    SGB_METHOD bool has_row(const SgbAttentionArgs &args, int index) const {
        return top + index < sequence.queries * (int)args.group.value;
    }
};

SGB_INLINE int count_row_tiles(const SgbAttentionArgs &args) {
    return args.batch * args.num_kv_heads * ceil_div(args.queries * (int)args.group.value, ROWS);
}

// For blocks that take several tiles. Every other round runs backwards, which balances them.
SGB_INLINE int dealt_tile(int round) {
    return round * (int)gridDim.x + (int)(round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

constexpr int CHUNKS_ACROSS = SGB_HEAD_DIM * SIZE / 16, RUN = 16 / SIZE;

SGB_INLINE bool copies_chunks(const SgbAttentionArgs &args) {
    return args.aligned && (!SGB_SCALAR || args.type == SGB_TYPE_F32);
}

// Starts to load COUNT rows of `width` elements, with zeros around them. address(row) is 0 for a row of
// zeros.
template <int COUNT, class Address>
SGB_INLINE void load_rows(const SgbAttentionArgs &args, uint32_t tile, int width, Address address) {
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

// Does the same in few instructions, for rows that are evenly spaced and copies_chunks().
struct SpacedRows {
    static constexpr int ACROSS = sgb_min(CHUNKS_ACROSS, THREADS), DOWN = THREADS / ACROSS;
    uint64_t own; // the thread's first chunk

    SGB_INLINE int row() { return (int)threadIdx.x / ACROSS; }
    SGB_INLINE int column() { return (int)threadIdx.x % ACROSS * RUN; }

    SGB_METHOD SpacedRows(uint64_t start, int64_t pitch, int width)
        : own(__shfl_sync(~0U, start + row() * pitch + (column() < width ? column() * SIZE : 0),
                          (int)lane_index())) {}

    template <int COUNT>
    SGB_METHOD void load(uint32_t tile, int64_t offset, int64_t pitch, int width) const {
        static_assert(COUNT % DOWN == 0);
#pragma unroll
        for (int more = 0; more < SGB_HEAD_DIM; more += ACROSS * RUN) {
            const bool within = column() + more < width;
            uint64_t from = own + offset + (within ? more * SIZE : 0);
#pragma unroll
            for (int down = 0; down < COUNT; down += DOWN, from += DOWN * pitch)
                copy_chunk_or_zeros(tile + (row() + down) * PITCH + (column() + more) * SIZE, from, within);
        }
    }
};

SGB_INLINE void load_unit_rows(const SgbAttentionArgs &args, uint32_t tile, const SgbHeadsView &view,
                               int width, const Unit &unit) {
    load_rows<ROWS>(args, tile, width, [&](int i) {
        return unit.has_row(args, i) ? sgb_row_address(&view, &unit.sequence, unit.row(args, i)) : 0;
    });
}

// Loads COUNT of a unit's keys or values at a time. Those outside the sequence are never read.
template <int COUNT>
struct KeyLoader {
    const SgbAttentionArgs &args;
    const Unit &unit;
    SpacedRows k, v;
    uint32_t whole; // how many keys can start a tile that lies inside the sequence

    SGB_METHOD uint64_t start(const SgbHeadsView &view) const {
        const SgbSequence &s = unit.sequence;
        return sgb_element_of(&view, args.block_table ? 0 : s.number, unit.kv_head, s.first_key);
    }

    SGB_METHOD KeyLoader(const SgbAttentionArgs &arguments, const Unit &own)
        : args(arguments), unit(own), k(start(args.k), args.k.row, args.head_dim),
          v(start(args.v), args.v.row, args.v_head_dim),
          whole(copies_chunks(args) ? sgb_max(unit.sequence.keys - COUNT + 1, 0) : 0) {}

    SGB_METHOD void load(uint32_t tile, bool values, int first) const {
        const SgbSequence &s = unit.sequence;
        const SgbHeadsView &view = values ? args.v : args.k;
        const int width = values ? args.v_head_dim : args.head_dim;
        int64_t offset = (uint32_t)first * view.row;
        bool spaced = (uint32_t)first < whole;
        if (__builtin_expect(spaced && args.block_table, 0)) {
            int slot = s.first_key + first;
            const int page = sgb_between(sgb_page_entry(&args, s.number, &slot), 0, args.pages - 1);
            offset = page * view.batch + (slot - s.first_key) * view.row;
            spaced = slot + COUNT <= (int)args.page_size.value;
        }
        if (__builtin_expect(spaced, 1))
            (values ? v : k).template load<COUNT>(tile, offset, view.row, width);
        else
            load_apart(tile, view, width, first);
    }

    // Nothing of it is worth a register between calls.
    SGB_METHOD void load_apart(uint32_t tile, const SgbHeadsView &view, int width, int first) const {
        SgbSequence s = unit.sequence;
        s.number = (int)pinned(s.number);
        const int kv_head = (int)pinned(unit.kv_head);
        load_rows<COUNT>(args, tile, width, [&](int i) {
            return first + i >= 0 && first + i < s.keys ? sgb_key_row(&args, &view, &s, kv_head, first + i)
                                                        : 0;
        });
    }
};

SGB_INLINE void await_tiles() {
    commit_copies();
    await_copies<0>();
    __syncthreads();
}

// The rows of a tile that share an origin run together, in ascending order of origins. Without a mask there
// is one turn. Rows with no keys belong to the first.
struct Turn {
    int origin = -SGB_NO_ORIGIN, first = 0, end = 0;
    bool is_first = false;

    // Every warp works it out for the whole tile. False after the last.
    SGB_METHOD bool advance(const SgbAttentionArgs &args, const Unit &unit) {
        if (!args.mask.base && origin != -SGB_NO_ORIGIN)
            return false;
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

    // The first key of the segment that split-K gives to this block.
    SGB_METHOD int own_segment() const {
        return sgb_block_start(first, origin, SGB_KEY_SEGMENT) + (int)blockIdx.y * SGB_KEY_SEGMENT;
    }

    // Where a row's segment that holds `key` goes, or 0 if it has none in this turn.
    SGB_METHOD uint64_t segment_address(const SgbAttentionArgs &args, const Unit &unit, SgbRow row,
                                        int key) const {
        const SgbVisible visible = sgb_visible(&args, &unit.sequence, row);
        const int segment = sgb_segment_of(&visible, key);
        return visible.origin == origin && segment >= 0 && segment < sgb_count_segments(&visible)
                   ? sgb_first_segment(&args, sgb_row_number(&args, &unit.sequence, row)) +
                         (uint32_t)(segment * sgb_segment_bytes(&args))
                   : 0;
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
SGB_INLINE uint64_t dropped_bits(const SgbAttentionArgs &args, IsDropped is_dropped) {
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

// Turns `scores` into p and `along` into ds, in little code and few registers. terms(bit, half, column,
// score, along) gives both for one element, whose bit is that of dropped_bits().
template <class Terms>
SGB_INLINE void differentiate_each(Scores &scores, Scores &along, Terms terms) {
#pragma unroll 1
    for (int j = 0; j < STEP / 8; j++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const SgbTerms fresh =
                terms(4 * j + i, i / 2, 8 * j + lane_column() + i % 2, scores[0][i], along[0][i]);
#pragma unroll
            for (int later = 1; later < STEP / 8; later++)
                scores[later - 1][i] = scores[later][i], along[later - 1][i] = along[later][i];
            scores[STEP / 8 - 1][i] = fresh.p, along[STEP / 8 - 1][i] = fresh.ds;
        }
}

// Calls load(stage, place) and then use(stage, place) for each place up to one that is not valid().
template <class Place, class Next, class Load, class Use>
SGB_INLINE void stream(Place place, Next next, Load load, Use use) {
    // Each is called from one place, so that the compiler inlines it.
    Place loaded = {};
#pragma unroll 1
    for (int stage = 0; place.valid() || loaded.valid(); stage = (stage + 1) % SGB_STAGES) {
        const Place ready = SGB_STAGES == 1 ? place : loaded;
        loaded = SGB_STAGES == 1 ? Place{} : place;
        if (place.valid()) {
            load(stage, place);
            place = next(place);
        }
        if (SGB_STAGES == 1)
            await_tiles();
        if (ready.valid())
            use((stage + 1) % SGB_STAGES, ready);
        await_tiles();
    }
}
