// How a block of the fused projections takes tiles of SGB_TILE_N columns, and loads their operands by TMA or
// cp.async.
//
// Four warps multiply, with 16 rows each. One warp loads the weights, which it may start on before the last
// kernel has ended, and another x. A single row may be resident instead: every block then prepares it. A
// gated tile has the gate's columns and then as many of `up`.
#pragma once

#include "arch/mma.cuh"
#include "arch/ring.cuh"
#include "decoding/chosen.cuh"
#include "decoding/norm.cuh"
#if SGB_WGMMA_BACKEND
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"
#endif

constexpr int TILE = SGB_TILE_N, STEP = SGB_TILE_K, SIZE = SGB_TERM_BYTES, ATOM = 128 / SIZE,
              ATOMS = STEP / ATOM, FORMAT = SGB_TYPE, TEAM = SGB_NORM_THREADS;

struct Tile {
    int layer, column;
    int place, expert; // the first among those in use; both are 0 without experts
};

// A stage has atoms with 128 bytes of each row, which are swizzled: x's, and then those of the weights.
struct Block {
    const SgbTmaProjectArgs &all;
    const SgbProjectArgs &args = all.args;
    Ring<> ring{shared_start(), args.stages};
    const int k = (int)args.norm.length, steps = ceil_div(k, STEP),
              top = (int)blockIdx.y * SGB_PROJECTED_ROWS;
    const int rows = sgb_min<int>((int)args.norm.rows - top, SGB_PROJECTED_ROWS);
    const bool gated = args.activation != SGB_NOT_GATED;

    SGB_METHOD uint32_t x_atom(int atom) const {
        return shared_start() + args.stages_at +
               128 * (ring.stage * ATOMS * (args.x_rows + TILE) + atom * args.x_rows);
    }
    SGB_METHOD uint32_t weight_atom(int atom) const { return x_atom(ATOMS) + atom * TILE * 128; }
    SGB_METHOD Resident<> resident() const { return {args.norm, steps * STEP / 8}; }

    SGB_METHOD Tile tile_at(int number) const {
        const int place = args.routing.indices ? number / args.tiles : 0, own = number - place * args.tiles;
        const int layer = (own >= args.layers[1].first_tile) + (own >= args.layers[2].first_tile);
        return {layer, (own - args.layers[layer].first_tile) * (gated ? TILE / 2 : TILE), place,
                args.routing.indices ? Chosen::get().in_use[place] : 0};
    }

    template <class Body>
    SGB_METHOD void for_each_tile(Body body) const {
        const int count = args.routing.indices ? args.tiles * Chosen::get().count : args.tiles;
#pragma unroll 1
        for (int number = (int)blockIdx.x; number < count; number += (int)gridDim.x)
            body(tile_at(number));
    }
};

// `count` rows of a matrix from `first` on, which has `end`.
struct Source {
    const SgbTensorMap *map;
    uint64_t base;
    int first, count, end;
};

struct Loader : Block {
#if SGB_WGMMA_BACKEND
    SGB_METHOD void copy(const Source &from, int term, uint32_t to, int atom_bytes) const {
        if (elected())
#pragma unroll
            for (int atom = 0; atom < ATOMS; atom++) {
                const Box<2> box = {from.map, { term + ATOM * atom, from.first }};
                if (from.map == &all.x)
                    box.load(to + atom * atom_bytes, ring.full());
                else
                    box.stream(to + atom * atom_bytes, ring.full());
            }
    }

    SGB_METHOD void begin(int count) const {
        ring.await_empty();
        if (elected())
            ring.full().expect(count * STEP * SIZE);
    }

    SGB_METHOD void end() {
        ring.advance();
    }
#else
    // Rows past the end are left as they are, since their results are not stored.
    SGB_METHOD void copy(const Source &from, int term, uint32_t to, int atom_bytes) const {
        const int across = (int)lane_index() % 8 * (16 / SIZE);
#pragma unroll 2
        for (int row = (int)lane_index() / 8; row < sgb_min(from.count, from.end - from.first); row += 4) {
            const uint64_t start = from.base + (uint64_t)SIZE * k * (from.first + row);
#pragma unroll
            for (int atom = 0; atom < ATOMS; atom++) {
                const int own = term + ATOM * atom + across;
                copy_chunk_or_zeros(to + atom * atom_bytes + swizzled<128>(row, SIZE * across),
                                    start + (int64_t)SIZE * (own < k ? own : 0), own < k);
            }
        }
    }

    SGB_METHOD void begin(int) const {
        ring.await_empty();
    }

    SGB_METHOD void end() {
        ring.full().arrive_after_copies();
        ring.advance();
    }
#endif

    SGB_METHOD Source weights_of(int layer, const Tile &tile) const {
        const int first = tile.expert * args.routing.pitch;
        return {&all.weights[layer], args.layers[layer].weight, first + tile.column, gated ? TILE / 2 : TILE,
                first + args.layers[layer].n};
    }

    // Both call beside(tile, or the first row of x; the first term) for each stage, which may copy more.
    template <class Beside>
    SGB_METHOD void load_weights(Beside beside) {
        if (!args.settled)
            pdl_wait_alone();
        for_each_tile([&](const Tile &tile) {
#pragma unroll 1
            for (int term = 0; term < k; term += STEP, end()) {
                begin(TILE);
                copy(weights_of(tile.layer, tile), term, weight_atom(0), TILE * 128);
                if (gated)
                    copy(weights_of(1, tile), term, weight_atom(0) + TILE / 2 * 128, TILE * 128);
                beside(tile, term);
            }
        });
        pdl_wait(); // so the next kernel's weights load while the memory would be idle
    }

    template <class Beside>
    SGB_METHOD void load_x(Beside beside) {
        const int count = (int)sgb_min<int64_t>(args.norm.rows, SGB_PROJECTED_ROWS);
        pdl_wait_alone();
        for_each_tile([&](const Tile &tile) {
            const int first = gated ? top : top + tile.place * rows;
#pragma unroll 1
            for (int term = 0; term < k; term += STEP, end()) {
                begin(count);
                copy({&all.x, args.norm.x, first, count, first + rows}, term, x_atom(0), args.x_rows * 128);
                beside(first, term);
            }
        });
    }
};

// The kernel's body. Where scales come beside TMA's copies, every lane arrives for its own copies and reads.
template <class Multiply, class LoadWeights, class LoadX>
SGB_INLINE void run_roles(const Block &block, [[maybe_unused]] bool has_scales, Multiply multiply,
                          LoadWeights load_weights, LoadX load_x) {
    const SgbTmaProjectArgs &all = block.all;
    const int warp = warp_index(), loaders = all.args.x_rows ? 2 : 1;
#if SGB_WGMMA_BACKEND
    if (warp == 4 && lane_index() < SGB_MOST_LAYERS && all.args.layers[lane_index()].n)
        request_map(all.weights[lane_index()]);
    if (threadIdx.x == TEAM + 32 && all.args.x_rows)
        request_map(all.x);
    block.ring.init((has_scales ? 1 + 32 : 1) * loaders, has_scales ? TEAM : TEAM / 32);
#else
    block.ring.init(32 * loaders, TEAM);
#endif
    if (all.args.routing.indices)
        Chosen::get().read(all.args);
    __syncthreads();
    if (warp < 4) {
        multiply();
        return;
    }
    if (warp == 4)
        load_weights();
    else if (all.args.x_rows)
        load_x();
    commit_copies();
    await_copies<0>();
}
