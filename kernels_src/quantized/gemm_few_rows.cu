// The forward GEMM of FP8 or FP4 weights on Hopper, for tiles of 16 rows. Its operands are gemm_wgmma.cu's,
// and like that one it computes out^T = W A^T.
//
// Decoding sets its pace, and a warp cannot decode while it issues wgmma. So each warpgroup decodes a whole
// stage, and they take turns to multiply. They have rows of weights of their own, or with SGB_PING_PONG they
// share out the same rows' stages and pass the chains on. One more warp fills the stages.
#include "arch/ring.cuh"
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"
#include "quantized/epilogue.cuh"
#include "quantized/stage_decoders.cuh"

constexpr uint32_t ATOM_BYTES = SGB_TILE_M * 128, ATOMS = SGB_TILE_K / 64, A_BYTES = ATOMS * ATOM_BYTES;
constexpr uint32_t CODE_ATOMS = SGB_TILE_K * SGB_CODE / 1024,
                   STAGE_BYTES = A_BYTES + CODE_ATOMS * CODE_ATOM_BYTES;
constexpr uint32_t PASSED = SGB_TMA_BARRIER_BYTES, TABLE = PASSED + SGB_PASSED_CHAINS_BYTES;
constexpr uint32_t FIRST_STAGE = TABLE + (SGB_GROUP ? SGB_PAIR_TABLE_BYTES : 0);
static_assert(SGB_TILE_M == 16 && SIDES <= SGB_STAGES &&
              FIRST_STAGE + SGB_STAGES * STAGE_BYTES <= SGB_SHARED_BYTES);

using Stage = Ring<SGB_STAGES>;
using Chains = float[SGB_TILE_M / 2];

SGB_INLINE uint32_t start_of(const Stage &place) {
    return shared_start() + FIRST_STAGE + place.stage * STAGE_BYTES;
}

SGB_INLINE void produce(const SgbTmaQuantizedArgs &args, int row, int column) {
    const SgbGemmArgs &gemm = args.quantized.gemm;
    const int rows = clamped(gemm.epilogue.m, SGB_TILE_M);
    Stage stage{shared_start()};
    pdl_wait();
#pragma unroll 1
    for (int term = 0; term < (int)gemm.k; term += SGB_TILE_K, stage.advance()) {
        const uint32_t to = start_of(stage);
        stage.await_empty();
        fence_for_tma(); // in a consumer it would wait for the scales that are on their way
        if (elected()) {
            stage.full().expect(ATOMS * rows * 128 + CODE_ATOMS * CODE_ATOM_BYTES);
#pragma unroll
            for (uint32_t atom = 0; atom < CODE_ATOMS; atom++)
                Box<3>{&args.codes_map, {term / (16 / SGB_CODE) + 64 * (int)atom, column, 0}}.stream(
                    to + A_BYTES + atom * CODE_ATOM_BYTES, stage.full());
#pragma unroll
            for (uint32_t atom = 0; atom < ATOMS; atom++)
                Box<3>{&args.a_map, {term + 64 * (int)atom, row, 0}}.load(to + atom * ATOM_BYTES,
                                                                          stage.full());
        }
    }
}

// The first lines of each row of weights then arrive while the producer waits for its maps.
SGB_INLINE void request_start(const SgbQuantizedArgs &args, int column) {
    constexpr int LINES = 4;
    const SgbGemmArgs &gemm = args.gemm;
#pragma unroll
    for (int first = 0; first < SGB_TILE_N * LINES; first += THREADS) {
        const int i = first + (int)threadIdx.x, line = i / SGB_TILE_N;
        const int64_t row = (int64_t)column + i % SGB_TILE_N;
        if (row < gemm.epilogue.n && line < LINES && line * (1024 / SGB_CODE) < gemm.k) {
            request_line(gemm.b.base + row * gemm.b.pitch + 128 * line);
            if (line == 0)
                request_line(sgb_scale_address(&args.weights, row, 0));
        }
    }
}

// Passes the turn from a warp to the same one of the next warpgroup. Between sides, the chains go with it,
// and then it takes an mbarrier: racecheck reports what only an arrival at a named barrier orders.
struct Relay {
    int warp;
    uint32_t parity = 0;

    SGB_INLINE Ring<SGB_WARPS_N> turns() { return {shared_start() + SGB_STAGES * Stage::BARRIER_BYTES}; }

    SGB_INLINE Four &slot(int j) {
        return shared_at<Four>(shared_start() + PASSED + 2048 * j + threadIdx.x % 128 * 16);
    }

    // Of the lane's row j.
    SGB_INLINE float &chain(Chains &chains, int j, int i) { return chains[i / 2 * 4 + 2 * j + i % 2]; }

    SGB_METHOD void give(Chains &chains) const {
#pragma unroll
        for (int j = 0; j < (SIDES > 1 ? ACROSS : 0); j++)
            slot(j) = {{chain(chains, j, 0), chain(chains, j, 1), chain(chains, j, 2), chain(chains, j, 3)}};
        const int next = (warp + 4) % SGB_WARPS_N;
        if constexpr (SIDES > 1)
            turns().full(next).arrive();
        else
            NamedBarrier<64>{1 + next}.arrive();
    }

    SGB_METHOD void take(Chains &chains) {
        if constexpr (SIDES > 1)
            turns().full(warp).await(parity);
        else
            NamedBarrier<64>{1 + warp}.sync();
        parity ^= 1;
#pragma unroll
        for (int j = 0; j < (SIDES > 1 ? ACROSS : 0); j++) {
            const Four given = slot(j);
#pragma unroll
            for (int i = 0; i < 4; i++)
                chain(chains, j, i) = given.at[i];
        }
    }
};

SGB_INLINE void multiply(Chains &chains, Operands &w, uint32_t activations, int type) {
    const uint64_t descriptor = matrix_descriptor<128>(activations, 16);
    with_format<SGB_TYPE_16>(type, [&](auto format) {
        begin_wgmma();
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            wgmma_from_registers<format.value, SGB_K_MAJOR>(
                chains, w[step], moved_descriptor(descriptor, step / 4 * ATOM_BYTES + step % 4 * 32), 1);
        commit_wgmma();
        await_wgmma<0>();
        settle(chains);
    });
}

SGB_INLINE void consume(const SgbQuantizedArgs &args, int warp, int row, int column) {
    const SgbGemmArgs &gemm = args.gemm;
    const int side = warp / SIDE_WARPS, stages = ceil_div((int)gemm.k, SGB_TILE_K);
    const uint32_t own = pinned(A_BYTES + swizzled<128>(lane_row(), 0));
    Relay relay{warp};
    Stage stage{shared_start()};
    Chains chains = {};
    stage.skip(side);
    pdl_wait();
    StageDecoder<SGB_GROUP> decoder(args.weights, column, side, shared_start() + TABLE);
#pragma unroll 1
    for (int index = side; index < stages;) {
        decoder.start_round(gemm.type);
#pragma unroll 1
        for (int turn = 0; turn < ROUND && index < stages; turn++, index += SIDES) {
            Operands w;
            stage.await_full();
            decoder.decode(w, start_of(stage) + own, turn, gemm.type);
#pragma unroll
            for (uint32_t(&step)[4] : w) {
                if (ACROSS == 1) // rows that are never stored may hold anything
                    asm volatile("" : "=r"(step[1]), "=r"(step[3]));
                settle(step); // before the wait and the fence
            }
            if (index > 0 || warp >= 4)
                relay.take(chains);
            multiply(chains, w, start_of(stage), gemm.type);
            if (index + 1 < stages || (SIDES == 1 && warp < 4))
                relay.give(chains);
            __syncwarp();
            if (elected())
                stage.empty().arrive();
#pragma unroll
            for (int i = 0; i < SIDES; i++)
                stage.advance();
        }
    }
    if ((stages - 1) % SIDES == side)
        store_transposed<ACROSS>(gemm.epilogue, chains, row, column + lane_row());
}

extern "C" __global__ void __launch_bounds__(THREADS + 32, SGB_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbTmaQuantizedArgs args) {
    const SgbUnit unit = sgb_locate(&args.quantized.gemm.order, blockIdx.x);
    const int row = (int)unit.row * SGB_TILE_M, column = (int)unit.column * SGB_TILE_N, warp = warp_index();
    if (threadIdx.x == THREADS) {
        request_map(args.codes_map);
        request_map(args.a_map);
    }
    Stage{shared_start()}.init(1, SIDE_WARPS);
    if constexpr (SIDES > 1)
        Relay::turns().init(32, 1);
    __syncthreads();
    if (warp == SGB_WARPS_N) {
        produce(args, row, column);
    } else {
        request_start(args.quantized, column);
        StageDecoder<SGB_GROUP>::fill(shared_start() + TABLE);
        NamedBarrier<THREADS>{1 + SGB_WARPS_N}.sync();
        consume(args.quantized, warp, row, column);
    }
    redo_infinite_columns(args.quantized);
}
