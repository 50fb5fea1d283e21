// The 1-bit GEMM on any GPU from sm_80, with mma.sync.
//
// Operands: K-major words of any number of bits, on 4 bytes. A step of 256 bits lies in memory and in
// registers as one of 16 16-bit terms does. A split of the reduction is whole tiles, and writes its own int32
// matrix.
#include "binary/popcount.cuh"
#include "dense/warp_tile.cuh"
#include "quantized/code_loaders.cuh"

using TileA = RawTile<SGB_TYPE_16, SGB_K_MAJOR, SGB_TILE_M, SGB_TILE_K / 16, true>;
using TileB = RawTile<SGB_TYPE_16, SGB_K_MAJOR, SGB_TILE_N, SGB_TILE_K / 16, true>;
using LoadA = CodeLoader<SGB_CODE_SIGN, TileA, THREADS>;

struct LoadB : CodeLoader<SGB_CODE_SIGN, TileB, THREADS> {
    SGB_METHOD LoadB(uint32_t tile, const SgbOperandArgs &args, uint32_t batch, int64_t first, int64_t size,
                     int64_t term, const SgbBinaryArgs &)
        : CodeLoader(tile, args, batch, first, size, term) {}
};

SGB_INLINE void count_shared_bits(uint32_t *d, const uint32_t *a, const uint32_t *b) {
    asm volatile("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Stores integers as they are.
struct SumPiece : WarpPiece {
    bool integer;

    SGB_METHOD void store(const Destination &to) const {
        if (!integer) {
            WarpPiece::store(to);
            return;
        }
        const int rows = clamped(to.args.m - to.row, ROWS), columns = clamped(to.args.n - to.column, COLUMNS);
#pragma unroll 4
        for (int i = (int)lane; i < ROWS * COLUMNS; i += 32)
            if (i / COLUMNS < rows && i % COLUMNS < columns)
                global_at<uint32_t>(
                    sgb_address(&to.args.out, to.matrix, to.row + i / COLUMNS, to.column + i % COLUMNS)) =
                    at<uint32_t>(i / COLUMNS, i % COLUMNS);
    }
};

// Besides its share of the tile, a thread counts the bits of one line. B's rows follow A's in a stage.
struct CountingMath {
    static constexpr int TYPE = SGB_TYPE_BF16, SLICES = SGB_TILE_K / 256;
    static_assert(Lines::COUNT <= THREADS && TileA::BYTES == SGB_TILE_M * TileA::PITCH);
    struct Fragment {
        uint32_t a[DOWN * 4], b[ACROSS * 2];
        Chunk line[2];
    };
    uint32_t counts[DOWN][ACROSS * 4] = {};
    RowReader<TileA> a;
    ColumnReader<TileB> b;
    uint32_t line;
    Popcount popcount;
    const SgbBinaryArgs &args;

    SGB_METHOD CountingMath(uint32_t a_tile, uint32_t b_tile, const SgbBinaryArgs &all)
        : a(a_tile), b(b_tile), line(pinned(a_tile + TileA::at((int)threadIdx.x % Lines::COUNT, 0))),
          args(all) {}

    template <int>
    SGB_METHOD void read(Fragment &fragment, uint32_t stage, int slice) const {
        a.read(fragment.a, stage, slice);
        b.read(fragment.b, stage, slice);
#pragma unroll
        for (uint32_t half = 0, byte = 32 * slice; half < 2; half++, byte += 16)
            fragment.line[half] = shared_at<Chunk>(((line + stage) ^ byte % 128) + byte / 128 * 128);
    }

    template <int>
    SGB_METHOD void multiply(const Fragment &fragment) {
#pragma unroll
        for (int j = 0; j < ACROSS; j++)
#pragma unroll
            for (int i = 0; i < DOWN; i++)
                count_shared_bits(counts[i] + 4 * j, fragment.a + 4 * i, fragment.b + 2 * j);
        popcount.add(fragment.line[0]);
        popcount.add(fragment.line[1]);
    }

    SGB_METHOD void store(const Destination &tile) const {
        static_assert(THREADS / 32 * WarpPiece::BYTES + Lines::BYTES <= SGB_SHARED_BYTES);
        const Lines lines{shared_start() + THREADS / 32 * WarpPiece::BYTES, args.form};
        const int64_t bits = sgb_min(args.gemm.k - tile.matrix * args.gemm.segment, args.gemm.segment);
        if (threadIdx.x < Lines::COUNT)
            lines.publish((int)threadIdx.x, popcount.total(), (uint32_t)bits, tile.args, tile.row,
                          tile.column);
        __syncthreads();
        Chains sums;
#pragma unroll
        for (int i = 0; i < DOWN; i++)
            lines.finish<ACROSS>(sums[i][0], counts[i], warp_row() + 16 * i, warp_column());
        store_chains(sums, SumPiece{{piece_start()}, args.form.integer != 0}, tile);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, SGB_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbBinaryArgs args) {
    run_tile<CountingMath, LoadA, LoadB>(args.gemm, args);
}
