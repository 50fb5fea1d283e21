// Hopper's primitives outside any operation. SGB_RANK picks the copy of a box, and otherwise it is a small
// GEMM.
#include "arch/ring.cuh"
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"

// As in test_primitives.c.
struct Args {
    SgbTensorMap first, second;
    uint64_t a, out;
    int32_t steps;
};

constexpr uint32_t TILES = 1024; // the barriers come before them

#ifdef SGB_RANK

// Loads the box at (16, 1, 1, ...) of the first map, and stores it at the origin of the second.
extern "C" __global__ void SGB_KERNEL(const __grid_constant__ Args args) {
    const Ring<1> ring{shared_start()};
    Box<SGB_RANK> from{&args.first, {16}};
    for (int i = 1; i < SGB_RANK; i++)
        from.at[i] = 1;
    ring.init(1, 1);
    __syncthreads();
    pdl_wait();
    if (warp_index() == 0 && elected()) {
        from.request();
        ring.full().expect(SGB_BOX_BYTES);
        from.load(shared_start() + TILES, ring.full());
        ring.await_full();
        Box<SGB_RANK>{&args.second}.store(shared_start() + TILES);
        await_stores_written();
    }
}

#else

// out[64, SGB_N] = A[64, 64 steps] B, with both operands through a ring of two stages. A stage has A, and
// then B in atoms of 64 x 64. With SGB_REGISTERS, A comes from global memory instead.
constexpr uint32_t ATOM = 64 * 128, ATOMS = ceil_div(SGB_N, 64), STAGE = (1 + ATOMS) * ATOM;
constexpr bool K_MAJOR = SGB_LAYOUT_B == SGB_K_MAJOR;

SGB_INLINE void produce(const Args &args, Ring<2> ring) {
    for (int term = 0; term < 64 * args.steps; term += 64, ring.advance()) {
        const uint32_t to = shared_start() + TILES + ring.stage * STAGE;
        ring.await_empty();
        if (!elected())
            continue;
        ring.full().expect(STAGE);
        Box<2>{&args.first, {term, 0}}.load(to, ring.full());
        for (int atom = 0; atom < (int)ATOMS; atom++)
            Box<2>{&args.second, {K_MAJOR ? term : 64 * atom, K_MAJOR ? 64 * atom : term}}.load(
                to + (1 + atom) * ATOM, ring.full());
    }
}

SGB_INLINE void consume(const Args &args, Ring<2> ring) {
    const int row = (int)(threadIdx.x / 32 * 16 + lane_index() / 4), pair = (int)lane_index() % 4 * 2;
    float sums[SGB_N / 2] = {};
    for (int step = 0; step < args.steps; step++, ring.advance()) {
        const uint32_t stage = shared_start() + TILES + ring.stage * STAGE;
        // NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): A comes from registers in some builds
        const uint64_t a = matrix_descriptor<128>(stage, 16),
                       b = matrix_descriptor<128>(stage + ATOM, K_MAJOR ? 16 : ATOM);
        uint32_t held[16];
#pragma unroll
        for (int i = 0; i < 16; i++)
            held[i] = opaque(global_at<const uint32_t>(
                args.a + 2 * ((row + i % 2 * 8) * 64 * args.steps + 64 * step + i / 2 * 8 + pair)));
        ring.await_full();
        begin_wgmma();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint64_t terms = moved_descriptor(b, K_MAJOR ? 32 * i : 16 * 128 * i);
            if constexpr (SGB_REGISTERS)
                wgmma_from_registers<SGB_TYPE, SGB_LAYOUT_B>(sums, held + 4 * i, terms, step | i);
            else
                wgmma<SGB_TYPE, SGB_K_MAJOR, SGB_LAYOUT_B>(sums, moved_descriptor(a, 32 * i), terms,
                                                           step | i);
        }
        commit_wgmma();
        await_wgmma<0>();
        settle(sums);
        if (elected())
            ring.empty().arrive();
    }
#pragma unroll
    for (int i = 0; i < SGB_N / 2; i++)
        global_at<float>(args.out + 4 * ((row + i / 2 % 2 * 8) * SGB_N + i / 4 * 8 + pair + i % 2)) = sums[i];
}

extern "C" __global__ void __launch_bounds__(160) SGB_KERNEL(const __grid_constant__ Args args) {
    const Ring<2> ring{shared_start()};
    ring.init(1, 4);
    __syncthreads();
    pdl_wait();
    if (warp_index() == 4)
        produce(args, ring);
    else
        consume(args, ring);
}

#endif
