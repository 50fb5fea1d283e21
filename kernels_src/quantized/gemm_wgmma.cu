// The forward quantised GEMM on Hopper, where wgmma runs while the next weights are decoded. Only its
// first operand can come from registers, so a warpgroup computes out^T = W A^T.
//
// Operands: as in gemm_mma.cu, but with 16-bit activations and all rows on 16 bytes.
// A block owns one tile. Each of its SGB_WARPS_N warps decodes 16 rows of weights, or only 8, which makes
// narrow tiles for few columns. One more warp fills the stages.
#include "arch/ring.cuh"
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"
#include "quantized/decoders.cuh"
#include "quantized/epilogue.cuh"

// TMA's rows of codes run on into the tile's padding.
using Weights = ScaledTile<ByteTile<SGB_CODE, SGB_K_MAJOR, SGB_TILE_N, SGB_TILE_K>, SGB_GROUP>;
constexpr uint32_t ATOM_BYTES = SGB_TILE_M * 128, ATOMS = SGB_TILE_K / 64, A_BYTES = ATOMS * ATOM_BYTES;
constexpr uint32_t STAGE_BYTES = ceil_div(A_BYTES + Weights::BYTES, 1024) * 1024;
static_assert(ACROSS <= 2 && SGB_TMA_BARRIER_BYTES + SGB_STAGES * STAGE_BYTES <= SGB_SHARED_BYTES);

using Stage = Ring<SGB_STAGES>;
// Where cp.async refills the scales, each lane releases its own reads, which racecheck can then follow.
constexpr int RELEASING_LANES = SGB_GROUP ? 32 : 1;

SGB_INLINE uint32_t offset_of(const Stage &place) {
    return SGB_TMA_BARRIER_BYTES + place.stage * STAGE_BYTES;
}

SGB_INLINE void produce(const SgbTmaQuantizedArgs &args, int row, int column) {
    const SgbGemmArgs &gemm = args.quantized.gemm;
    const int rows = clamped(gemm.epilogue.m, SGB_TILE_M),
              extent = clamped(gemm.epilogue.n - column, SGB_TILE_N);
    ScaleLoader<SGB_CODE, Weights, 32> scales(shared_start() + A_BYTES, args.quantized.weights, column);
    Stage stage{shared_start()};
    pdl_wait();
#pragma unroll 1
    for (int term = 0; term < (int)gemm.k; term += SGB_TILE_K, stage.advance()) {
        const uint32_t to = shared_start() + offset_of(stage);
        stage.await_empty();
        if (elected()) {
            stage.full().expect(ATOMS * rows * 128 + SGB_TILE_N * Weights::Shape::PITCH);
            Box<3>{&args.codes_map, {term / (16 / SGB_CODE), column, 0}}.load(to + A_BYTES, stage.full());
#pragma unroll
            for (uint32_t atom = 0; atom < ATOMS; atom++)
                Box<3>{&args.a_map, {term + 64 * (int)atom, row, 0}}.load(to + atom * ATOM_BYTES,
                                                                          stage.full());
        }
        if constexpr (SGB_GROUP != 0) {
            scales.copy(offset_of(stage), extent, (int)gemm.k - term);
            stage.full().arrive_after_copies();
        }
    }
    commit_copies();
    await_copies<0>();
}

// A slice is one atom of the activations. Its codes are fetched while the slice before it is decoded.
struct Consumer {
    static constexpr int STEPS = 4,
                         BATCH = 2; // steps that are committed together; 1 and 4 are no faster on an H200
    using Codes = Decoder<SGB_CODE, Weights, STEPS>;
    float chains[SGB_TILE_M / 2] = {};
    Codes codes;
    Codes::Raw raw[2];

    SGB_METHOD Consumer(const SgbCodes &weights, int column)
        : codes(shared_start() + A_BYTES, weights, column) {}

    template <int FORMAT>
    SGB_METHOD void multiply_slice(uint64_t activations, int slice) {
#pragma unroll
        for (int first = 0; first < STEPS; first += BATCH) {
            uint32_t w[BATCH][4];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                codes.decode<FORMAT>(w[i], raw[slice % 2], 64 * slice, first + i);
                if (ACROSS == 1) // rows that are never stored may hold anything
                    asm volatile("" : "=r"(w[i][2]), "=r"(w[i][3]));
#pragma unroll
                for (uint32_t &pair : w[i])
                    pair = opaque(pair); // before the fence
            }
            begin_wgmma();
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const uint32_t a[] = {w[i][0], w[i][2], w[i][1], w[i][3]};
                wgmma_from_registers<FORMAT, SGB_K_MAJOR>(
                    chains, a, moved_descriptor(activations, slice * ATOM_BYTES + 32 * (first + i)), 1);
            }
            commit_wgmma();
            await_wgmma<1>();
        }
    }

    template <int FORMAT>
    SGB_METHOD void multiply(int k) {
        Stage stage{shared_start()}, previous = stage;
        stage.await_full();
        codes.fetch(raw[0], offset_of(stage), 0);
#pragma unroll 1
        for (int term = 0; term < k; term += SGB_TILE_K) {
            const uint64_t activations = matrix_descriptor<128>(shared_start() + offset_of(stage), 16);
            const Stage next = term + SGB_TILE_K < k ? stage.next() : stage;
#pragma unroll
            for (int slice = 0; slice < (int)ATOMS; slice++) {
                const bool last = slice + 1 == ATOMS;
                if (last)
                    next.await_full();
                codes.fetch(raw[(slice + 1) % 2], offset_of(last ? next : stage), last ? 0 : 64 * slice + 64);
                multiply_slice<FORMAT>(activations, slice);
                if (slice == 0 && term > 0) {
                    fence_for_tma();
                    if (RELEASING_LANES == 32 || elected())
                        previous.empty().arrive();
                }
            }
            previous = stage;
            stage = next;
        }
        await_wgmma<0>();
        settle(chains);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS + 32, SGB_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbTmaQuantizedArgs args) {
    const SgbGemmArgs &gemm = args.quantized.gemm;
    const SgbUnit unit = sgb_locate(&gemm.order, blockIdx.x);
    const int row = (int)unit.row * SGB_TILE_M, column = (int)unit.column * SGB_TILE_N;
    if (threadIdx.x == THREADS) {
        request_map(args.codes_map);
        request_map(args.a_map);
    }
    Stage{shared_start()}.init(SGB_GROUP ? 33 : 1, RELEASING_LANES * SGB_WARPS_N);
    __syncthreads();
    if (warp_index() == SGB_WARPS_N) {
        produce(args, row, column);
    } else {
        pdl_wait();
        Consumer consumer(args.quantized.weights, column);
        with_format<SGB_TYPE_16>(gemm.type,
                                 [&](auto format) { consumer.multiply<format.value>((int)gemm.k); });
        store_transposed<ACROSS>(gemm.epilogue, consumer.chains, row, column + lane_column());
    }
    redo_infinite_columns(args.quantized);
}
