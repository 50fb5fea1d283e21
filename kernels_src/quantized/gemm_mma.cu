// The tensor-core tier on any GPU from sm_80, with weights that are decoded in registers.
//
// A is bf16 or f16, or E4M3 with SGB_CODED_A, and K-major. B is codes of SGB_CODE in their stored order, with
// a scale for every SGB_GROUP columns (0: for a row). It is K-major in the forward GEMM. Any alignment
// works. There is one segment and one matrix. Tiles and chains are as in gemm_mma.cu.
#include "quantized/decoders.cuh"
#include "quantized/epilogue.cuh"

using TileB = ScaledTile<ByteTile<SGB_CODE, SGB_LAYOUT_B, SGB_TILE_N, SGB_TILE_K>, SGB_GROUP>;
using LoadB = WeightLoader<SGB_CODE, TileB, THREADS>;
#if SGB_CODED_A
using TileA = ByteTile<SGB_CODE_E4M3, SGB_K_MAJOR, SGB_TILE_M, SGB_TILE_K>;
using LoadA = CodeLoader<SGB_CODE_E4M3, TileA, THREADS>;
using ReadA = E4m3RowReader<TileA>;
#else
using TileA = RawTile<SGB_TYPE_16, SGB_K_MAJOR, SGB_TILE_M, SGB_TILE_K, true>;
using LoadA = AsyncLoader<TileA, THREADS>;
using ReadA = RowReader<TileA>;
#endif

struct DecodingMath {
    // With few chains, one step is too short to hide the decoding of the next.
    static constexpr int STEPS = sgb_min(DOWN * ACROSS <= 2   ? 4
                                         : DOWN * ACROSS <= 8 ? 2
                                                              : 1,
                                         SGB_TILE_K / 32);
    static constexpr int TYPE = SGB_CODED_A ? SGB_TYPE_BF16 : SGB_TYPE_16, SLICES = SGB_TILE_K / 16 / STEPS;
    struct Fragment {
        uint32_t a[STEPS][DOWN * 4], b[STEPS][ACROSS * 2];
    };
    Chains chains = {};
    ReadA a;
    Decoder<SGB_CODE, TileB, STEPS> b;

    SGB_METHOD DecodingMath(uint32_t a_tile, uint32_t b_tile, const SgbQuantizedArgs &args)
        : a(a_tile),
          b(b_tile, args.weights, (int64_t)sgb_locate(&args.gemm.order, blockIdx.x).column * SGB_TILE_N) {}

    template <int FORMAT>
    SGB_METHOD void read(Fragment &fragment, uint32_t stage, int slice) {
        decltype(b)::Raw raw;
        b.fetch(raw, stage, slice * STEPS * 16);
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            b.decode<FORMAT>(fragment.b[step], raw, slice * STEPS * 16, step);
            a.read(fragment.a[step], stage, slice * STEPS + step);
        }
    }

    template <int FORMAT>
    SGB_METHOD void multiply(const Fragment &fragment) {
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            multiply_step<FORMAT>(chains, fragment.a[step], fragment.b[step]);
    }

    SGB_METHOD void store(const Destination &tile) const {
        store_chains(chains, WarpPiece{piece_start()}, tile);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, SGB_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbQuantizedArgs args) {
    run_tile<DecodingMath, LoadA, LoadB>(args.gemm, args);
    redo_infinite_columns(args);
}
