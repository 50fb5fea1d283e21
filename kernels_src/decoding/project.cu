// Linear layers on up to 64 rows in 16 bits, with wgmma or mma.sync. A single row with a norm is resident.
#include "decoding/results.cuh"

struct Multiplier : Results {
    SGB_METHOD void make_resident() const {
        const Resident<> x = resident();
        x.load(args.norm.x, args.settled);
        x.normalise<FORMAT>([&](int chunk, Chunk results) { shared_at<Chunk>(x.at(chunk)) = results; });
#if SGB_WGMMA_BACKEND
        fence_for_tma();
#endif
        NamedBarrier<TEAM>{1}.sync();
    }

#if SGB_WGMMA_BACKEND
    // It always reads 64 rows. The results of those that x lacks are not stored.
    SGB_METHOD void multiply() {
        const uint32_t atom_bytes = 128 * sgb_max(args.x_rows, 1);
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            const uint64_t x = args.x_rows ? matrix_descriptor<128>(x_atom(0), 16)
                                           : plain_descriptor(resident().at(step * STEP / 8), 16);
            const uint64_t weights = matrix_descriptor<128>(weight_atom(0), 16);
            ring.await_full();
            begin_wgmma();
#pragma unroll
            for (int term = 0; term < STEP; term += 16)
                wgmma<FORMAT, SGB_K_MAJOR, SGB_K_MAJOR>(
                    chains, moved_descriptor(x, term / 64 * atom_bytes + term % 64 * 2),
                    moved_descriptor(weights, term / 64 * TILE * 128 + term % 64 * 2), step | term);
            commit_wgmma();
            await_wgmma<1>();
            if (args.refills) { // the memory is slower, so the stage goes back at once
                await_wgmma<0>();
                if (elected())
                    ring.empty().arrive();
            }
            ring.advance();
        }
        await_wgmma<0>();
        settle(chains);
    }
#else
    SGB_METHOD void multiply_stage(int step) {
        const int own = sgb_min((int)(threadIdx.x / 32 * 16 + lane_index() % 16), rows - 1);
        const uint32_t weights = swizzled<128>(lane_index() % 8 + upper_eight(), 2 * odd_eight());
#pragma unroll
        for (int term = 0; term < STEP; term += 16) {
            const int first = term + (int)upper_eight();
            uint32_t a[4], b[4];
            read_matrices<Terms<true>, 4>(a, args.x_rows
                                                 ? x_atom(term / 64) + swizzled<128>(own, first % 64 * 2)
                                                 : resident().at((step * STEP + first) / 8));
#pragma unroll
            for (int j = 0; j < TILE / 16; j++) {
                read_matrices<Terms<true>, 4>(b, weight_atom(term / 64) + (weights ^ term % 64 * 2) +
                                                     j * 16 * 128);
                mma_16x8x16<FORMAT>(chains + 8 * j, a, b);
                mma_16x8x16<FORMAT>(chains + 8 * j + 4, a, b + 2);
            }
        }
    }

    SGB_METHOD void multiply() {
#pragma unroll
        for (float &chain : chains)
            chain = 0.0F;
#pragma unroll 1
        for (int step = 0; step < steps; step++, ring.advance()) {
            ring.await_full();
            if ((int)threadIdx.x / 32 * 16 < rows)
                multiply_stage(step);
            ring.empty().arrive();
        }
    }
#endif

    SGB_METHOD void run() {
        work([&] { make_resident(); }, [&](const Tile &) { multiply(); });
    }
};

extern "C" __global__ void __launch_bounds__(TEAM + 64, 2)
    SGB_KERNEL(const __grid_constant__ SgbTmaProjectArgs all) {
    const Block block = {all};
    const auto nothing = [](auto, int) {};
    run_roles(
        block, false, [&] { Multiplier{{block}}.run(); }, [&] { Loader{block}.load_weights(nothing); },
        [&] { Loader{block}.load_x(nothing); });
}
