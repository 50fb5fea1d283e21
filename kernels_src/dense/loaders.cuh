// Loaders bring one operand from global to shared memory, a tile of EXTENT x TILE_K at a time.
// EXTENT counts rows of A or columns of B, and TILE_K counts terms.
//
// Terms past a segment's end are written as zeros. Rows and columns past the output's edge may be
// left as they are, since they only reach chains that are never stored.
//
// For each tile the main loop calls begin(regular), copy_if_ragged() unless the tile is known to be
// regular (whole and aligned), copy() for each of its parts, and end().
#pragma once

#include "arch/ptx.cuh"
#include "dense/args.h"

// The operand as it lies in global memory. Swizzling suits ldmatrix; padding suits plain loads,
// whose addresses then differ by constants.
template <int ELEMENT, int LAYOUT, int SPAN, int TERMS, bool SWIZZLE>
struct RawTile {
    static constexpr int TYPE = ELEMENT, SIZE = TYPE == SGB_TYPE_F32 ? 4 : 2, EXTENT = SPAN, TILE_K = TERMS;
    static constexpr bool K_MAJOR = LAYOUT == SGB_K_MAJOR;
    static constexpr int ROWS = K_MAJOR ? EXTENT : TILE_K, ROW_BYTES = (K_MAJOR ? TILE_K : EXTENT) * SIZE;
    static constexpr int PITCH = ROW_BYTES + (K_MAJOR && !SWIZZLE ? 16 : 0);
    static constexpr int BYTES = ceil_div(ROWS * PITCH, 128) * 128;

    SGB_INLINE constexpr uint32_t at(int index, int term) {
        const int row = K_MAJOR ? index : term, byte = (K_MAJOR ? term : index) * SIZE;
        return SWIZZLE ? swizzled<ROW_BYTES>(row, byte) : row * PITCH + byte;
    }
};

// The operand widened to f32, with each term's values side by side. Every four terms start a few
// banks further on, so that a warp that transposes into it meets each bank once.
template <int SPAN, int TERMS>
struct WideTile {
    static constexpr int TYPE = SGB_TYPE_F32, EXTENT = SPAN, TILE_K = TERMS, SKEW = sgb_max(128 / TILE_K, 4);
    static constexpr bool K_MAJOR = false;
    static constexpr int BYTES = ceil_div(EXTENT * TILE_K + TILE_K / 4 * SKEW, 32) * 128;

    SGB_INLINE constexpr uint32_t at(int index, int term) {
        return (term * EXTENT + term / 4 * SKEW + index) * 4;
    }
};

// Shares a tile out among the threads in groups of GROUP consecutive elements, and follows it
// along the reduction. A thread has DOWN x ACROSS groups.
template <int SIZE, bool K_MAJOR, int EXTENT, int TILE_K, int GROUP, int THREADS>
struct Walk {
    // NOLINTNEXTLINE(bugprone-branch-clone): the two sizes are equal in some variants
    static constexpr int ROWS = K_MAJOR ? EXTENT : TILE_K, PER_ROW = (K_MAJOR ? TILE_K : EXTENT) / GROUP;
    static constexpr int LANES = power_of_two_in(PER_ROW, sgb_max(8, power_of_two_in(THREADS / ROWS, 32)));
    static constexpr int STEP = THREADS / LANES, DOWN = ceil_div(ROWS, STEP), ACROSS = PER_ROW / LANES;
    static constexpr int COUNT = DOWN * ACROSS;
    static_assert(K_MAJOR || DOWN == 1 || ROWS % STEP == 0, "a thread has all of its terms or none");

    const SgbOperandArgs &operand;
    uint64_t from; // this thread's first group
    int extent;    // of the tile, up to the output's edge
    int reach;     // the fast path copies group i if index_step(i) < reach

    SGB_METHOD Walk(const SgbOperandArgs &args, uint32_t batch, int64_t first, int64_t size, int64_t term)
        : operand(args), extent(opaque(clamped(size - first, EXTENT))), reach((int)pinned(inside())) {
        const int64_t row = (K_MAJOR ? first : term) + first_row(),
                      column = (K_MAJOR ? term : first) + first_column();
        from = opaque(operand.base + batch * operand.batch + row * operand.pitch + column * SIZE);
    }

    // Whether every group inside the edge is complete and aligned.
    SGB_METHOD bool whole() const {
        return operand.alignment >= GROUP * SIZE && (K_MAJOR || extent % GROUP == 0);
    }
    SGB_METHOD int inside() const { return STEP <= ROWS || first_row() < ROWS ? extent - index() : 0; }

    SGB_INLINE int first_row() { return (int)(thread_index() / LANES); }
    SGB_INLINE int first_column() { return (int)(thread_index() % LANES) * GROUP; }
    SGB_INLINE int index() { return K_MAJOR ? first_row() : first_column(); }
    SGB_INLINE int term() { return K_MAJOR ? first_column() : first_row(); }
    SGB_INLINE constexpr int first_of(int part, int parts) { return ceil_div(part * COUNT, parts); }
    SGB_INLINE constexpr int row_step(int i) { return i / ACROSS * STEP; }
    SGB_INLINE constexpr int column_step(int i) { return i % ACROSS * LANES * GROUP; }
    SGB_INLINE constexpr int index_step(int i) { return K_MAJOR ? row_step(i) : column_step(i); }
    SGB_INLINE constexpr int term_step(int i) { return K_MAJOR ? column_step(i) : row_step(i); }

    SGB_METHOD uint64_t address(int i) const {
        return from + row_step(i) * operand.pitch + column_step(i) * SIZE;
    }

    // Turns the fast path off for good, and calls body(i, elements that exist) for each group inside
    // the edge of a tile of `valid_k` terms.
    template <class Body>
    SGB_METHOD void for_each_ragged(int valid_k, Body body) {
        reach = 0;
#pragma unroll 1
        for (int i = 0; i < (valid_k > 0 ? COUNT : 0); i++) {
            const int terms = valid_k - term() - term_step(i), indices = inside() - index_step(i);
            if (indices > 0)
                body(i, sgb_max(0, sgb_min(GROUP, K_MAJOR ? terms : (terms > 0 ? indices : 0))));
        }
    }

    SGB_METHOD void advance() {
        from += K_MAJOR ? TILE_K * SIZE : TILE_K * operand.pitch;
    }
};

// Copies asynchronously, several stages ahead of the arithmetic.
template <class Shape, int THREADS>
struct AsyncLoader {
    using Tile = Shape;
    using Path = Walk<Tile::SIZE, Tile::K_MAJOR, Tile::EXTENT, Tile::TILE_K, 16 / Tile::SIZE, THREADS>;
    static_assert(Path::DOWN == 1 || Path::STEP % 8 == 0, "a thread's chunks share one swizzle");
    Path walk;
    uint32_t to;

    template <class... Place>
    SGB_METHOD explicit AsyncLoader(uint32_t tile, const Place &...place)
        : walk(place...), to(pinned(tile + Tile::at(Path::index(), Path::term()))) {}

    SGB_METHOD void begin(bool) {}

    SGB_METHOD void copy_if_ragged(uint32_t stage, int valid_k, int) {
        if (walk.whole() && valid_k == Tile::TILE_K)
            return;
        walk.for_each_ragged(valid_k, [&](int i, int present) {
            const int bytes = present * Tile::SIZE;
            const uint64_t from = walk.address(i);
            if (bytes == 0) {
                shared_at<Chunk>(target(stage, i)) = {};
            } else if (walk.operand.alignment == 16 && from + 16 <= walk.operand.end) {
                // This reads all 16 bytes, however few it keeps.
                copy_async_padded<16>(target(stage, i), from, bytes);
            } else if (Tile::SIZE == 4 || (walk.operand.alignment >= 4 && bytes % 4 == 0)) {
#pragma unroll
                for (int byte = 0; byte < 16; byte += 4)
                    copy_async_padded<4>(target(stage, i) + byte, byte < bytes ? from + byte : from,
                                         byte < bytes ? 4 : 0);
            } else {
                shared_at<Chunk>(target(stage, i)) = gather_chunk(from, bytes);
            }
        });
    }

    template <int PART, int PARTS>
    SGB_METHOD void copy(uint32_t stage, int) const {
        constexpr int FIRST = Path::first_of(PART, PARTS), END = Path::first_of(PART + 1, PARTS);
#pragma unroll
        for (int i = FIRST; i < END; i++)
            copy_async_if(Path::index_step(i) < walk.reach, target(stage, i), walk.address(i));
    }

    SGB_METHOD void end(uint32_t, int) {
        walk.advance();
    }

  protected:
    SGB_METHOD uint32_t target(uint32_t stage, int i) const {
        return to + stage + (Path::row_step(i) * Tile::PITCH + Path::column_step(i) * Tile::SIZE);
    }
};

// Passes the next tile through registers, to widen and transpose each element once rather than
// each time it is read. Needs exactly two stages. It stores a tile all at once, or with SGB_SPREAD among the
// last slices.
template <int TYPE, int LAYOUT, int EXTENT, int TILE_K, int THREADS>
struct WideningLoader {
    using Tile = WideTile<EXTENT, TILE_K>;
    static constexpr int SIZE = TYPE == SGB_TYPE_F32 ? 4 : 2;
    static constexpr bool K_MAJOR = LAYOUT == SGB_K_MAJOR;
    using Path = Walk<SIZE, K_MAJOR, EXTENT, TILE_K, 4, THREADS>;
    Path walk;
    Vector<uint32_t, SIZE> held[Path::COUNT] = {};
    uint32_t to;

    template <class... Place>
    SGB_METHOD explicit WideningLoader(uint32_t tile, const Place &...place)
        : walk(place...), to(pinned(tile + Tile::at(Path::index(), Path::term()))) {}

    // The branch that follows these loads keeps the compiler from sinking them towards their use.
    SGB_METHOD void begin(bool regular) {
#pragma unroll
        for (int i = 0; i < Path::COUNT; i++)
            load_if(regular && Path::index_step(i) < walk.reach, held[i], walk.address(i));
    }

    SGB_METHOD void copy_if_ragged(uint32_t stage, int valid_k, int type) {
        walk.for_each_ragged(valid_k, [&](int i, int present) {
            Vector<float, 4> values;
#pragma unroll
            for (int j = 0; j < 4; j++)
                values.at[j] = j < present
                                   ? sgb_load(TYPE == SGB_TYPE_F32 ? TYPE : type, walk.address(i) + j * SIZE)
                                   : 0.0F;
            put(stage, i, values);
        });
    }

    template <int PART, int PARTS>
    SGB_METHOD void copy(uint32_t stage, int type) const {
        constexpr int EARLY = PARTS * 3 / 5; // parts, in which the loads land
        if constexpr (SGB_SPREAD && PART >= EARLY)
            put_held<Path::first_of(PART - EARLY, PARTS - EARLY),
                     Path::first_of(PART - EARLY + 1, PARTS - EARLY)>(stage, type);
    }

    SGB_METHOD void end(uint32_t stage, int type) {
        if constexpr (!SGB_SPREAD)
            put_held<0, Path::COUNT>(stage, type);
        walk.advance();
    }

  private:
    template <int FIRST, int END>
    SGB_METHOD void put_held(uint32_t stage, int type) const {
        with_format<TYPE>(type, [&](auto format) {
#pragma unroll
            for (int i = FIRST; i < END; i++) {
                const Packed<format.value, 4> group{held[i]};
                if (Path::index_step(i) < walk.reach)
                    put(stage, i, {{group[0], group[1], group[2], group[3]}});
            }
        });
    }

    SGB_METHOD void put(uint32_t stage, int i, const Vector<float, 4> &values) const {
        const uint32_t first = to + stage + Tile::at(Path::index_step(i), Path::term_step(i));
        if constexpr (K_MAJOR) {
#pragma unroll
            for (int j = 0; j < 4; j++)
                shared_at<float>(first + Tile::at(0, j)) = values.at[j];
        } else {
            // Written in plain C++, this store is split into four.
            asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                         :
                         : "r"(first), "f"(values.at[0]), "f"(values.at[1]), "f"(values.at[2]),
                           "f"(values.at[3])
                         : "memory");
        }
    }
};

// Stands in for an A of ones. The padded terms of B are zeros, so ones need no padding.
struct OnesLoader {
    struct Tile {
        static constexpr int BYTES = 0;
    };
    struct Path {
        SGB_INLINE bool whole() { return true; }
    } walk;

    template <class... Place>
    SGB_METHOD explicit OnesLoader(const Place &...) {}
    SGB_METHOD void begin(bool) {}
    SGB_METHOD void copy_if_ragged(uint32_t, int, int) {}
    template <int PART, int PARTS>
    SGB_METHOD void copy(uint32_t, int) {}
    SGB_METHOD void end(uint32_t, int) {}
};
