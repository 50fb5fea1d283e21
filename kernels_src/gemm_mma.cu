// The tensor-core tier on any GPU from sm_80: cp.async, ldmatrix and mma.sync.
//
// Operands: bf16 or f16, either layout, any alignment (rows on 16 bytes are fastest).
// A block owns one tile of the output, and its SGB_WARPS_M x SGB_WARPS_N warps share that evenly.
// Each element's accumulator takes its 16-term steps in ascending order.
#include "common/pipeline.cuh"

constexpr int THREADS = SGB_WARPS_M * SGB_WARPS_N * 32;
constexpr int WARP_ROWS = SGB_TILE_M / SGB_WARPS_M, WARP_COLUMNS = SGB_TILE_N / SGB_WARPS_N;
using TileA = RawTile<SGB_TYPE, SGB_LAYOUT_A, SGB_TILE_M, SGB_TILE_K, true>;
using TileB = RawTile<SGB_TYPE, SGB_LAYOUT_B, SGB_TILE_N, SGB_TILE_K, true>;

template <class Tile, int COUNT>
SGB_INLINE void read_matrices(uint32_t *to, uint32_t from) {
    if constexpr (COUNT == 4 && Tile::K_MAJOR)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(from));
    else if constexpr (COUNT == 4)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(from));
    else if constexpr (Tile::K_MAJOR)
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1])
                     : "r"(from));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1])
                     : "r"(from));
}

// Reads a warp's EXTENT rows of A or columns of B, 16 at a time as four 8x8 matrices (or 8 as two).
template <class Tile, int EXTENT>
struct Reader {
    static constexpr int BLOCKS = ceil_div(EXTENT, 16), SPAN = power_of_two_in(Tile::ROW_BYTES, 128);
    // Within the swizzle's span, moving along a row is an exclusive or, provided that the move and the
    // start share no bit. Where they might, each block has a start of its own.
    static constexpr bool ONE_START = Tile::K_MAJOR || (EXTENT & (EXTENT - 1)) == 0;
    uint32_t starts[ONE_START ? 1 : BLOCKS];

    // Lanes 8i to 8i + 7 each name one row of matrix i, whose corner is at (index, term).
    SGB_METHOD Reader(uint32_t tile, uint32_t index, uint32_t term) {
        const uint32_t row = lane_index() % 8;
#pragma unroll
        for (int i = 0; i < (ONE_START ? 1 : BLOCKS); i++)
            starts[i] = pinned(
                tile + (Tile::K_MAJOR ? Tile::at(index + row, term) : Tile::at(index + 16 * i, term + row)));
    }

    SGB_METHOD void read(uint32_t *to, uint32_t stage, int slice) const {
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            const uint32_t distance = Tile::at(ONE_START ? 16 * i : 0, 16 * slice), within = distance % SPAN;
            const uint32_t from = ((starts[ONE_START ? 0 : i] + stage) ^ within) + (distance - within);
            read_matrices<Tile, (EXTENT > 8 ? 4 : 2)>(to + 4 * i, from);
        }
    }
};

template <int FORMAT>
SGB_INLINE void mma_16x8x16(float *d, const uint32_t *a, const uint32_t *b) {
    if constexpr (FORMAT == SGB_TYPE_BF16)
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
                     " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    else
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
                     " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

struct TensorMath {
    static constexpr int TYPE = SGB_TYPE, SLICES = SGB_TILE_K / 16, DOWN = WARP_ROWS / 16,
                         ACROSS = WARP_COLUMNS / 8;
    struct Fragment {
        uint32_t a[DOWN * 4], b[ACROSS * 2];
    };
    float chains[DOWN][ACROSS][4] = {};
    Reader<TileA, WARP_ROWS> a;
    Reader<TileB, WARP_COLUMNS> b;

    SGB_INLINE int first_row() { return (int)(thread_index() / 32 / SGB_WARPS_N) * WARP_ROWS; }
    SGB_INLINE int first_column() { return (int)(thread_index() / 32 % SGB_WARPS_N) * WARP_COLUMNS; }

    SGB_INLINE uint32_t odd_eight() { return lane_index() / 8 % 2 * 8; }
    SGB_INLINE uint32_t upper_eight() { return lane_index() / 16 * 8; }

    SGB_METHOD TensorMath(uint32_t a_tile, uint32_t b_tile)
        : a(a_tile, first_row() + odd_eight(), upper_eight()),
          b(b_tile, first_column() + (ACROSS > 1 ? upper_eight() : 0), odd_eight()) {}

    template <int>
    SGB_METHOD void read(Fragment &fragment, uint32_t stage, int slice) const {
        a.read(fragment.a, stage, slice);
        b.read(fragment.b, stage, slice);
    }

    template <int FORMAT>
    SGB_METHOD void multiply(const Fragment &fragment) {
#pragma unroll
        for (int j = 0; j < ACROSS; j++)
#pragma unroll
            for (int step = 0; step < DOWN; step++) {
                const int i = j % 2 ? DOWN - 1 - step : step; // back and forth reuses one operand
                mma_16x8x16<FORMAT>(chains[i][j], fragment.a + 4 * i, fragment.b + 2 * j);
            }
    }

    SGB_METHOD void store(const Destination &tile) const {
        using Part = Piece<16, power_of_two_in(WARP_COLUMNS, 64)>;
        static_assert(THREADS / 32 * Part::BYTES <= SGB_SHARED_BYTES, "the pieces reuse the stages");
        const Part piece{shared_start() + thread_index() / 32 * Part::BYTES};
        store_pieces<DOWN, WARP_COLUMNS / Part::COLUMNS, 16>(
            piece, tile.moved(first_row(), first_column()), [&](int down, int across) {
#pragma unroll
                for (int j = 0; j < Part::COLUMNS / 8; j++)
                    piece.put_fragment(8 * j, chains[down][across * Part::COLUMNS / 8 + j]);
            });
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, SGB_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbGemmArgs args) {
    run_tile<TensorMath, AsyncLoader<TileA, THREADS>, AsyncLoader<TileB, THREADS>>(args);
}
