// The 1-bit GEMM on Hopper, with wgmma.
//
// Operands: K-major rows of whole words, on 16 bytes. The output's rows are whole chunks of 16 bytes.
// Two warpgroups take 64 rows of a tile each. While their wgmma runs, they count the bits of the stage's
// lines.
#include "binary/popcount.cuh"
#include "dense/persistent.cuh"

constexpr int CONSUMERS = GROUPS * 128;
static_assert(SGB_TILE_M == 64 * GROUPS && SGB_TILE_K == 64, "a stage is one atom of 128-byte lines");

// Two neighbouring threads share each line.
struct CountingConsumer : Block {
    static constexpr int POPCOUNTS = ceil_div(2 * Lines::COUNT, CONSUMERS);
    const SgbTmaBinaryArgs &binary;
    uint32_t counts[SGB_TILE_N / 2] = {};

    SGB_METHOD explicit CountingConsumer(const SgbTmaBinaryArgs &all) : Block(all.tma), binary(all) {}

    SGB_INLINE int line(int i) { return (int)(threadIdx.x + i * CONSUMERS) / 2; }
    SGB_INLINE bool has_line(int i) {
        return (i + 1) * CONSUMERS <= 2 * Lines::COUNT || line(i) < Lines::COUNT;
    }

    // A count does not depend on the order of the chunks, so lines take theirs in orders that avoid
    // conflicts.
    SGB_METHOD void count_stage(Popcount (&popcounts)[POPCOUNTS]) const {
        const uint32_t first = start(ring.stage) + threadIdx.x * 64 + threadIdx.x / 2 % 4 * 16;
#pragma unroll
        for (int i = 0; i < POPCOUNTS; i++)
            if (has_line(i))
#pragma unroll
                for (uint32_t byte = 0; byte < 64; byte += 16)
                    popcounts[i].add(shared_at<Chunk>((first ^ byte) + i * CONSUMERS * 64));
    }

    SGB_METHOD void multiply(int steps, int first_row, Popcount (&popcounts)[POPCOUNTS]) {
        const Operand<SGB_K_MAJOR, SGB_TILE_M> a{SGB_TILE_M};
        const Operand<SGB_K_MAJOR, SGB_TILE_N> b{SGB_TILE_N};
        int previous = 0, step = 0;
#pragma unroll 1
        do {
            const uint64_t a_tile = a.descriptor(start(ring.stage), first_row),
                           b_tile = b.descriptor(start(ring.stage) + a_bytes(), 0);
            ring.await_full();
            begin_wgmma();
#pragma unroll
            for (int term = 0; term < SGB_TILE_K; term += 16)
                wgmma_and(counts, a.moved(a_tile, 0, term), b.moved(b_tile, 0, term), step | term);
            commit_wgmma();
            await_wgmma<1>();
            release(previous, step > 0);
            if (binary.form.signs) {
                count_stage(popcounts);
                fence_for_tma();
            }
            previous = ring.stage;
            ring.advance();
        } while (++step < steps);
        await_wgmma<0>();
        settle(counts);
        release(previous, true);
    }

    SGB_METHOD void work(int warp) {
        TmaEpilogue<1, SGB_TILE_N, SGB_BUFFERS, false> epilogue{args, buffers(warp)};
        uint32_t odd_tile = 0; // tiles take two sets of lines in turn, so one barrier for each is enough
        pdl_wait();
        for_each_run([&](const Run &run, int) {
            const Destination to{args.gemm.epilogue, 0, run.row + warp * 16, run.column, true};
            const Lines lines{buffers(SGB_WARPS_M) + odd_tile * Lines::BYTES, binary.form};
            Popcount popcounts[POPCOUNTS];
            epilogue.fetch_bias(to);
            multiply(run.steps, warp / 4 * 64, popcounts);
#pragma unroll
            for (int i = 0; i < POPCOUNTS; i++) {
                const uint32_t half = popcounts[i].total(), count = half + __shfl_xor_sync(~0U, half, 1);
                if (has_line(i) && threadIdx.x % 2 == 0)
                    lines.publish(line(i), count, binary.bits, to.args, run.row, run.column);
            }
            NamedBarrier<CONSUMERS>{1}.sync();
            odd_tile ^= 1;
            if (to.row >= to.args.m)
                return;
            float sums[1][SGB_TILE_N / 2];
            lines.finish<SGB_TILE_N / 8>(sums[0], counts, warp * 16, 0);
            epilogue.store(sums, to);
        });
        epilogue.finish();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, SGB_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbTmaBinaryArgs args) {
    run_block(args.tma, [&](int warp) { CountingConsumer(args).work(warp); });
}
