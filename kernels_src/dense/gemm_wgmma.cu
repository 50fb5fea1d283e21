// The tensor-core tier on Hopper: TMA feeds wgmma, in persistent blocks.
//
// Operands: bf16 or f16, either layout, rows on 16 bytes, sizes below 2^31. A segment is a whole
// number of stages, unless there is only one.
// One warp produces stages. SGB_WARPS_M / 4 warpgroups consume them: they share a tile's rows, or
// with SGB_PING_PONG two ping-pong on whole tiles, so that one's epilogue hides behind the other's
// main loop. All segments of a tile that run in sequence belong to the same warps.
#include "dense/wgmma_tile.cuh"

struct Consumer : Multiplier {
    using Multiplier::Multiplier;

    // With few rows, B comes from memory. Each thread asks for one of the block's first lines, which then
    // arrive while the producer waits for its maps.
    SGB_METHOD void request_start() const {
        const SgbGemmArgs &gemm = args.gemm;
        const Run first = run(blockIdx.x >> paired(), 0);
        const bool k_major = args.layouts == SGB_NT;
        constexpr int LINES = ceil_div(SGB_TILE_N, 64); // of one term
        const int thread = (int)threadIdx.x;
        const int64_t term = (int64_t)first.term + (k_major ? thread / SGB_TILE_N * 64 : thread / LINES);
        const int64_t column = (int64_t)first.column + (k_major ? thread % SGB_TILE_N : thread % LINES * 64);
        if (term < gemm.k && column < gemm.epilogue.n)
            request_line(gemm.b.base + first.batch * gemm.b.batch + (k_major ? column : term) * gemm.b.pitch +
                         2 * (k_major ? term : column));
    }

    // It also asks for those of the block's next tile, which then arrive during the main loop.
    SGB_METHOD void resume(const Destination &to, uint32_t next_number) {
        const SgbGemmArgs &gemm = args.gemm;
#pragma unroll
        for (int i = 0; i < SGB_TILE_N / 2; i++)
            chains[0][i] = chain_start(gemm, to.matrix, to.row + lane_index() / 4 + i / 2 % 2 * 8,
                                       to.column + lane_index() % 4 * 2 + (i / 4 * 8 + i % 2));
        settle(chains[0]);
        const Run next = run(next_number, 0);
        const int row = next.row + (int)threadIdx.x / 2, first = next.column + (int)threadIdx.x % 2 * 32;
#pragma unroll 1
        for (int column = first; column < first + SGB_TILE_N; column += 64)
            if (next.steps && row < gemm.epilogue.m && column < gemm.epilogue.n)
                request_line(sgb_address(&gemm.start, next.matrix, row, column));
    }

    SGB_METHOD void work(int warp) {
        static_assert(!SGB_CONTINUES || (SIDES == 1 && SLABS == 1));
        uint32_t number = blockIdx.x >> paired();
        const int my_side = warp / 4 / SHARERS, first_row = warp / 4 % SHARERS * SLABS * 64;
        TmaEpilogue<SLABS, SGB_TILE_N, SGB_BUFFERS, SGB_ANY_STORE> epilogue{args, buffers(warp)};
        if constexpr (SGB_TILE_M == 64)
            request_start();
        pdl_wait();
        for_each_run([&](const Run &run, int side) {
            if (SIDES > 1 && side != my_side) {
                ring.skip(run.steps);
                NamedBarrier<256>{1 + side}.sync();
                return;
            }
            if (SIDES > 1 && run.steps == 0) {
                yield_tensor_cores(side);
                return;
            }
            const Destination to{args.gemm.epilogue, run.matrix, run.row + first_row + warp % 4 * 16,
                                 run.column, run.first_segment};
            if (SIDES == 1) // the main loop hides these loads
                epilogue.fetch_bias(to);
            if constexpr (SGB_CONTINUES)
                resume(to, number += gridDim.x >> paired());
            with_operands([&](const auto &a, const auto &b) {
                with_format<SGB_TYPE>(args.gemm.type, [&](auto format) {
                    multiply<format.value>(a, b, run.steps, first_row, side);
                });
            });
            if (to.row >= to.args.m || (SGB_TILE_M % 64 && 16 * warp >= SGB_TILE_M))
                return;
            if (SIDES > 1) // the other warpgroup's main loop does, which spares the registers
                epilogue.fetch_bias(to);
            epilogue.store(chains, to);
        });
        epilogue.finish();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, SGB_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbTmaGemmArgs args) {
    run_block(args, [&](int warp) { Consumer(args).work(warp); });
}
