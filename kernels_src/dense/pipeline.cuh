// The body of every sm_80 GEMM: one block per tile, two loaders, a main loop and an epilogue.
//
// `Math` owns the chains, and is built from the addresses of the first stage's A and B. It gives the TYPE
// that it reads, SLICES (of a tile, an even number), a Fragment type, read<format>(fragment, stage, slice),
// multiply<format>(fragment) and store(destination). Under SGB_CONTINUES, resume(start) sets each chain to
// start(row, column). A stage is named by its distance from the first.
#pragma once

#include "dense/epilogue.cuh"
#include "dense/loaders.cuh"

template <class Math, class LoadA, class LoadB>
struct Pipeline {
    static constexpr int TILE_K = SGB_TILE_K, STAGES = SGB_STAGES, SLICES = Math::SLICES;
    static constexpr uint32_t A_BYTES = LoadA::Tile::BYTES, STAGE_BYTES = A_BYTES + LoadB::Tile::BYTES;
    static_assert(SLICES % 2 == 0, "fragments alternate between two sets of registers");
    static_assert(STAGES * STAGE_BYTES <= SGB_SHARED_BYTES, "the planner must reserve the stages");

    LoadA a;
    LoadB b;
    int unloaded;     // tiles; it goes below zero while the pipeline drains
    int last_valid_k; // terms in the last tile
    int ragged;       // how many of the last tiles may be ragged
    int type;
    uint32_t written = 0;

    template <class... Extra>
    SGB_METHOD Pipeline(const SgbGemmArgs &args, uint32_t batch, int64_t row, int64_t column, int64_t term,
                        int64_t length, const Extra &...extra)
        : a(shared_start(), args.a, batch, row, args.epilogue.m, term),
          b(shared_start() + A_BYTES, args.b, batch, column, args.epilogue.n, term, extra...),
          unloaded((int)((length + TILE_K - 1) / TILE_K)),
          last_valid_k(opaque((int)((length - 1) & (TILE_K - 1)) + 1)),
          ragged(opaque(a.walk.whole() && b.walk.whole() ? (int)(last_valid_k < TILE_K) : unloaded)),
          type(args.type) {}

    SGB_INLINE uint32_t after(uint32_t stage) {
        return stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
    }

    SGB_METHOD void begin_tile() {
        a.begin(unloaded > ragged);
        b.begin(unloaded > ragged);
        if (__builtin_expect(unloaded <= ragged, 0)) {
            const int valid_k = unloaded > 1 ? TILE_K : unloaded == 1 ? last_valid_k : 0;
            a.copy_if_ragged(written, valid_k, type);
            b.copy_if_ragged(written, valid_k, type);
        }
    }

    template <int PART, int PARTS>
    SGB_METHOD void copy(int format) {
        a.template copy<PART, PARTS>(written, format);
        b.template copy<PART, PARTS>(written, format);
    }

    SGB_METHOD void end_tile() {
        a.end(written, type);
        b.end(written, type);
        commit_copies();
        written = after(written);
        unloaded--;
    }

    SGB_INLINE void await_tile() {
        await_copies<STAGES - 2>();
        __syncthreads();
    }

    // All but the last. A template, because the compiler declines to unroll a loop of many slices.
    template <int FORMAT, int SLICE>
    SGB_METHOD void run_slices(Math &math, typename Math::Fragment (&fragments)[2], uint32_t stage) {
        math.template read<FORMAT>(fragments[(SLICE + 1) % 2], stage, SLICE + 1);
        copy<SLICE, SLICES - 1>(FORMAT);
        math.template multiply<FORMAT>(fragments[SLICE % 2]);
        if constexpr (SLICE + 2 < SLICES)
            run_slices<FORMAT, SLICE + 1>(math, fragments, stage);
    }

    // Each slice is read while the one before it is multiplied. A tile's last slice is in registers
    // before the barrier, so its stage can be overwritten straight after.
    SGB_METHOD void run(Math &math) {
#pragma unroll 1
        for (int stage = 0; stage < STAGES - 1; stage++) {
            begin_tile();
            copy<0, 1>(type);
            end_tile();
        }
        await_tile();
        typename Math::Fragment fragments[2];
        uint32_t stage = 0;
        with_format<Math::TYPE>(type, [&](auto format) {
            math.template read<format.value>(fragments[0], stage, 0);
#pragma unroll 1
            do {
                begin_tile();
                run_slices<format.value, 0>(math, fragments, stage);
                end_tile();
                await_tile();
                stage = after(stage);
                math.template read<format.value>(fragments[0], stage, 0);
                math.template multiply<format.value>(fragments[1]);
            } while (unloaded > 1 - STAGES);
        });
        // The epilogue reuses the stages, into which a loader may still be copying zeros for tiles past the
        // end.
        await_copies<0>();
        __syncthreads();
    }
};

// B's loader and the Math are also given `extra`.
template <class Math, class LoadA, class LoadB, class... Extra>
SGB_INLINE void run_tile(const SgbGemmArgs &args, const Extra &...extra) {
#pragma unroll 1
    for (int segment = 0; segment < args.sequence; segment++) {
        const SgbUnit unit = sgb_locate(&args.order, opaque(blockIdx.x));
        const int64_t row = (int64_t)unit.row * SGB_TILE_M, column = (int64_t)unit.column * SGB_TILE_N;
        const int64_t term = (int64_t)(unit.split + segment) * args.segment;
        const int64_t length = sgb_min(args.k - term, args.segment);
        Pipeline<Math, LoadA, LoadB> pipeline(args, unit.batch, row, column, term, length, extra...);
        if (segment == 0)
            pdl_wait();
        else
            __syncthreads(); // the last epilogue has left shared memory
        Math math(shared_start(), shared_start() + LoadA::Tile::BYTES, extra...);
        if constexpr (SGB_CONTINUES)
            math.resume([&](int down, int across) {
                return chain_start(args, unit.matrix, row + down, column + across);
            });
        pipeline.run(math);
        // Locating the tile again is cheaper than holding its place in registers through the main loop.
        const SgbUnit again = sgb_locate(&args.order, opaque(blockIdx.x));
        math.store(Destination{args.epilogue, again.matrix, (int64_t)again.row * SGB_TILE_M,
                               (int64_t)again.column * SGB_TILE_N, segment == 0});
    }
}
