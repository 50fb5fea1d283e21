// The scalar tier on any GPU from sm_80: one ascending chain of fmaf per element.
//
// Operands: f32, bf16 or f16, either layout, any alignment (rows on 16 bytes are fastest).
// A block owns one tile of the output, its SGB_WARPS_M x SGB_WARPS_N warps share that evenly, and
// the lanes of a warp form 4 rows by 8 columns.
#pragma once

#include "dense/pipeline.cuh"

constexpr int THREADS = SGB_WARPS_M * SGB_WARPS_N * 32;
constexpr int WARP_ROWS = SGB_TILE_M / SGB_WARPS_M, WARP_COLUMNS = SGB_TILE_N / SGB_WARPS_N;
constexpr int ROWS = WARP_ROWS / 4, COLUMNS = WARP_COLUMNS / 8; // of one lane

#if SGB_WIDEN
template <int LAYOUT, int EXTENT>
using Loader = WideningLoader<SGB_TYPE, LAYOUT, EXTENT, SGB_TILE_K, THREADS>;
static_assert(SGB_STAGES == 2, "registers hold the tile in flight");
#else
template <int LAYOUT, int EXTENT>
using Loader = AsyncLoader<RawTile<SGB_TYPE, LAYOUT, EXTENT, SGB_TILE_K, false>, THREADS>;
#endif

// Terms in a slice: enough arithmetic to cover the latency of reading the next slice.
constexpr int TERMS = SGB_WIDEN ? (ROWS * COLUMNS >= 48 ? 1 : 2)
                                : (ROWS * COLUMNS >= 12  ? 4
                                   : ROWS * COLUMNS >= 4 ? 8
                                                         : 16);

// Reads a lane's COUNT rows of A or columns of B. LANES lanes lie side by side in that direction.
template <class Tile, int COUNT, int LANES>
struct Reader {
    static constexpr int RUN = Tile::K_MAJOR ? 1 : power_of_two_in(COUNT, 4);

    SGB_INLINE constexpr int index(int lane, int i) { return (i / RUN * LANES + lane) * RUN + i % RUN; }

    SGB_INLINE uint32_t offset(int first, int lane) { return Tile::at(first + index(lane, 0), 0); }

    template <int FORMAT>
    SGB_INLINE void read(float (&values)[TERMS][COUNT], uint32_t start, int term) {
        constexpr int ALONG = Tile::K_MAJOR ? 4 : 1;
        using Group = Packed<SGB_WIDEN ? SGB_TYPE_F32 : FORMAT, RUN * ALONG>;
#pragma unroll
        for (int t = 0; t < TERMS; t += ALONG)
#pragma unroll
            for (int i = 0; i < COUNT; i += RUN) {
                const Group group = shared_at<Group>(start + Tile::at(index(0, i), term + t));
#pragma unroll
                for (int j = 0; j < RUN * ALONG; j++)
                    values[t + j % ALONG][i + j / ALONG] = group[j];
            }
    }
};

template <int COUNT, int LANES>
struct Reader<OnesLoader::Tile, COUNT, LANES> {
    SGB_INLINE constexpr int index(int lane, int i) { return i * LANES + lane; }

    SGB_INLINE uint32_t offset(int, int) { return 0; }

    template <int FORMAT>
    SGB_INLINE void read(float (&values)[TERMS][COUNT], uint32_t, int) {
#pragma unroll
        for (int i = 0; i < TERMS * COUNT; i++)
            values[i / COUNT][i % COUNT] = 1.0F;
    }
};

template <class TileA, class TileB>
struct ScalarMath {
    using ReadA = Reader<TileA, ROWS, 4>;
    using ReadB = Reader<TileB, COLUMNS, 8>;
    // Stores among the slices need a main loop for each format.
    static constexpr int TYPE = SGB_SPREAD ? SGB_TYPE : TileB::TYPE, SLICES = SGB_TILE_K / TERMS;
    struct Fragment {
        float a[TERMS][ROWS], b[TERMS][COLUMNS];
    };
    float chains[ROWS][COLUMNS] = {};
    uint32_t a_start, b_start;

    SGB_INLINE int first_row() { return (int)(thread_index() / 32 / SGB_WARPS_N) * WARP_ROWS; }
    SGB_INLINE int first_column() { return (int)(thread_index() / 32 % SGB_WARPS_N) * WARP_COLUMNS; }
    // Every four lanes form a 2x2 square: shared memory then serves a 16-byte read in two passes, not four.
    SGB_INLINE int lane_row() { return (int)(thread_index() / 16 % 2 * 2 + thread_index() % 2); }
    SGB_INLINE int lane_column() { return (int)(thread_index() / 2 % 8); }

    SGB_METHOD ScalarMath(uint32_t a, uint32_t b)
        : a_start(pinned(a + ReadA::offset(first_row(), lane_row()))),
          b_start(pinned(b + ReadB::offset(first_column(), lane_column()))) {}

    template <int FORMAT>
    SGB_METHOD void read(Fragment &fragment, uint32_t stage, int slice) const {
        ReadA::template read<FORMAT>(fragment.a, a_start + stage, slice * TERMS);
        ReadB::template read<FORMAT>(fragment.b, b_start + stage, slice * TERMS);
    }

    template <int>
    SGB_METHOD void multiply(const Fragment &fragment) {
#pragma unroll
        for (int t = 0; t < TERMS; t++)
#pragma unroll
            for (int i = 0; i < ROWS; i++)
#pragma unroll
                for (int step = 0; step < COLUMNS; step++) {
                    const int j = i % 2 ? COLUMNS - 1 - step : step; // back and forth reuses one operand
                    chains[i][j] = fmaf(fragment.a[t][i], fragment.b[t][j], chains[i][j]);
                }
    }

    template <class Start>
    SGB_METHOD void resume(Start start) {
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; i++)
            chains[i / COLUMNS][i % COLUMNS] =
                start(first_row() + ReadA::index(lane_row(), i / COLUMNS),
                      first_column() + ReadB::index(lane_column(), i % COLUMNS));
    }

    // A piece takes HEIGHT x WIDTH chains from every lane.
    SGB_METHOD void store(const Destination &tile) const {
        constexpr int HEIGHT = power_of_two_in(ROWS, 4), WIDTH = power_of_two_in(COLUMNS, 4);
        using Part = Piece<4 * HEIGHT, 8 * WIDTH>;
        static_assert(THREADS / 32 * Part::BYTES <= SGB_SHARED_BYTES, "the pieces reuse the stages");
        const Part piece{shared_start() + thread_index() / 32 * Part::BYTES};
        const int row = lane_row(), column = lane_column();
        store_pieces<ROWS / HEIGHT, COLUMNS / WIDTH, Part::ROWS>(
            piece, tile.moved(first_row(), first_column()), [&](int down, int across) {
#pragma unroll
                for (int i = 0; i < HEIGHT; i++)
#pragma unroll
                    for (int j = 0; j < WIDTH; j++)
                        // Single stores leave the compiler free to spread the chains over register banks.
                        piece.template at<volatile float>(ReadA::index(row, i), ReadB::index(column, j)) =
                            chains[down * HEIGHT + i][across * WIDTH + j];
            });
    }
};

template <int LAYOUT>
struct LoaderOfA {
    using Type = Loader<LAYOUT, SGB_TILE_M>;
};

template <>
struct LoaderOfA<SGB_ONES> {
    using Type = OnesLoader;
};

template <class Args>
SGB_INLINE void run_fma_tile(const Args &args) {
    using LoadA = LoaderOfA<SGB_LAYOUT_A>::Type;
    using LoadB = Loader<SGB_LAYOUT_B, SGB_TILE_N>;
    run_tile<ScalarMath<LoadA::Tile, LoadB::Tile>, LoadA, LoadB>(args);
}
