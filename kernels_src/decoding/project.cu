// Linear layers on up to 64 rows, with wgmma and TMA or with mma.sync. A block takes tiles of SGB_TILE_N
// columns.
//
// Four warps multiply, with 16 rows each. One warp loads the weights, which it may start on before the last
// kernel has ended, and another x. A single row with a norm is resident instead: every block normalises it. A
// gated tile has the gate's columns and then as many of `up`.
#include "arch/mma.cuh"
#include "arch/ring.cuh"
#include "decoding/chosen.cuh"
#include "decoding/norm.cuh"
#include "dense/args.h"
#include "gated/args.h"
#if SGB_WGMMA_BACKEND
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"
#endif

constexpr int TILE = SGB_TILE_N, STEP = SGB_TILE_K, ATOMS = STEP / 64, FORMAT = SGB_TYPE,
              TEAM = SGB_NORM_THREADS;

struct Terms {
    static constexpr bool K_MAJOR = true;
};

struct Tile {
    int layer, column;
    int place, expert; // the first among those in use; both are 0 without experts
};

// A stage has atoms of 64 terms, which are swizzled: x's, and then those of the weights.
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
    SGB_METHOD Resident resident() const { return {args.norm, steps * STEP / 8}; }

    template <class Body>
    SGB_METHOD void for_each_tile(Body body) const {
        const int count = args.routing.indices ? args.tiles * Chosen::get().count : args.tiles;
#pragma unroll 1
        for (int number = (int)blockIdx.x; number < count; number += (int)gridDim.x) {
            const int place = args.routing.indices ? number / args.tiles : 0,
                      own = number - place * args.tiles;
            const int layer = (own >= args.layers[1].first_tile) + (own >= args.layers[2].first_tile);
            body(Tile{layer, (own - args.layers[layer].first_tile) * (gated ? TILE / 2 : TILE), place,
                      args.routing.indices ? Chosen::get().in_use[place] : 0});
        }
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
                const Box<2> box = {from.map, { term + 64 * atom, from.first }};
                if (from.map == &all.x)
                    box.load(to + atom * atom_bytes, ring.full());
                else
                    box.stream(to + atom * atom_bytes, ring.full());
            }
    }

    SGB_METHOD void begin(int count) const {
        ring.await_empty();
        if (elected())
            ring.full().expect(count * STEP * 2);
    }

    SGB_METHOD void end() {
        ring.advance();
    }
#else
    // Rows past the end are left as they are, since their results are not stored.
    SGB_METHOD void copy(const Source &from, int term, uint32_t to, int atom_bytes) const {
        const int across = (int)lane_index() % 8 * 8;
#pragma unroll 2
        for (int row = (int)lane_index() / 8; row < sgb_min(from.count, from.end - from.first); row += 4) {
            const uint64_t start = from.base + 2ULL * k * (from.first + row);
#pragma unroll
            for (int atom = 0; atom < ATOMS; atom++) {
                const int own = term + 64 * atom + across;
                copy_chunk_or_zeros(to + atom * atom_bytes + swizzled<128>(row, 2 * across),
                                    start + 2LL * (own < k ? own : 0), own < k);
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

    SGB_METHOD void load_weights() {
        if (!args.settled)
            pdl_wait_alone();
        for_each_tile([&](const Tile &tile) {
#pragma unroll 1
            for (int term = 0; term < k; term += STEP, end()) {
                begin(TILE);
                copy(weights_of(tile.layer, tile), term, weight_atom(0), TILE * 128);
                if (gated)
                    copy(weights_of(1, tile), term, weight_atom(0) + TILE / 2 * 128, TILE * 128);
            }
        });
        pdl_wait(); // so the next kernel's weights load while the memory would be idle
    }

    SGB_METHOD void load_x() {
        const int count = (int)sgb_min<int64_t>(args.norm.rows, SGB_PROJECTED_ROWS);
        pdl_wait_alone();
        for_each_tile([&](const Tile &tile) {
            const int first = gated ? top : top + tile.place * rows;
#pragma unroll 1
            for (int term = 0; term < k; term += STEP, end()) {
                begin(count);
                copy({&all.x, args.norm.x, first, count, first + rows}, term, x_atom(0), args.x_rows * 128);
            }
        });
    }
};

struct Multiplier : Block {
    const int row = (int)threadIdx.x / 32 * 16 + (int)lane_index() / 4; // and the one eight below
    int targets[2] = {};         // the rows of the results that those two go to, or -1
    float chains[TILE / 2] = {}; // as wgmma lays them out

    SGB_METHOD void make_resident() const {
        const Resident x = resident();
        if (!args.settled)
            pdl_wait_alone();
        x.load_weight();
        pdl_wait_alone();
        x.load_row(args.norm.x);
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
            read_matrices<Terms, 4>(a, args.x_rows ? x_atom(term / 64) + swizzled<128>(own, first % 64 * 2)
                                                   : resident().at((step * STEP + first) / 8));
#pragma unroll
            for (int j = 0; j < TILE / 16; j++) {
                read_matrices<Terms, 4>(b, weight_atom(term / 64) + (weights ^ term % 64 * 2) + j * 16 * 128);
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

    using Pair = Packed<FORMAT, 2>;

    // Of a row of the results, or of the bias as its first.
    SGB_METHOD uint64_t offset(const SgbLayerArgs &layer, int64_t own, int column) const {
        return 2 * (own * layer.n + column);
    }

    SGB_METHOD bool has(const SgbLayerArgs &layer, int half, int column) const {
        return targets[half] >= 0 && column < layer.n;
    }

    SGB_METHOD Pair fetch(uint64_t base, bool wanted, uint64_t offset) const {
        return base && wanted ? global_at<const Pair>(base + offset) : Pair{};
    }

    // A linear layer's own results, from two chains.
    SGB_INLINE Pair rounded(const float *two, Pair bias) {
        return {{{round_pair<FORMAT>(sgb_add_segment(1.0F, two[0], bias[0]),
                                     sgb_add_segment(1.0F, two[1], bias[1]))}}};
    }

    SGB_METHOD void store(const SgbLayerArgs &layer, int half, int column, Pair results,
                          Pair residual) const {
        if (args.residual && &layer == args.layers)
            results.words.at[0] = round_pair<FORMAT>(results[0] + residual[0], results[1] + residual[1]);
        if (has(layer, half, column))
            global_at<Pair>(layer.out + offset(layer, targets[half], column)) = results;
    }

    SGB_METHOD int target_of(const Tile &tile, int own) const {
        if (own >= rows || !args.routing.indices)
            return own < rows ? top + own : -1;
        const int found = Chosen::get().find(own, args.routing.top_k, tile.expert);
        return gated && found >= 0 ? tile.place * rows + own : found;
    }

    SGB_METHOD void work() {
        if (args.x_rows)
            pdl_wait_alone();
        else
            make_resident();
        for_each_tile([&](const Tile &tile) {
            const SgbLayerArgs &layer = args.layers[tile.layer];
            targets[0] = target_of(tile, row), targets[1] = target_of(tile, row + 8);
            const int column = tile.column + (int)lane_index() % 4 * 2;
            Pair biases[TILE / 8], residuals[TILE / 8][2]; // the main loop hides their loads
#pragma unroll
            for (int j = 0; j < TILE / 8; j++) {
                const bool of_up = gated && j >= TILE / 16;
                const int own = column + 8 * j - (of_up ? TILE / 2 : 0);
                biases[j] = fetch(of_up ? args.layers[1].bias : layer.bias, has(layer, 0, own), 2ULL * own);
#pragma unroll
                for (int half = 0; half < 2; half++)
                    residuals[j][half] = fetch(args.residual, !tile.layer && !of_up && has(layer, half, own),
                                               offset(layer, targets[half], own));
            }
            multiply();
            if (__all_sync(~0U, targets[0] < 0 && targets[1] < 0))
                return;
            Pair results[TILE / 8][2];
#pragma unroll
            for (int i = 0; i < TILE / 4; i++)
                results[i / 2][i % 2] = rounded(chains + 2 * i, biases[i / 2]);
            if (gated && rows == 1 && !args.residual)
                return store_only_row(layer, column, results);
            if (gated)
                apply_gate(results);
#pragma unroll
            for (int i = 0; i < TILE / 4; i++)
                if (!gated || i < TILE / 8)
                    store(layer, i % 2, column + i / 2 * 8, results[i / 2][i % 2], residuals[i / 2][i % 2]);
        });
    }

    SGB_METHOD Pair gate_of(Pair gate, Pair up) const {
        return {{{round_pair<FORMAT>(sgb_activated(args.activation, FORMAT, gate[0]) * up[0],
                                     sgb_activated(args.activation, FORMAT, gate[1]) * up[1])}}};
    }

    // Of a gate. Four lanes hold all of the row, and hand a pair to each of the others.
    SGB_METHOD void store_only_row(const SgbLayerArgs &layer, int column,
                                   const Pair (&results)[TILE / 8][2]) {
        Pair own[2] = {};
#pragma unroll
        for (int j = 0; j < TILE / 8; j++) {
            const uint32_t pair = __shfl_sync(~0U, results[j][0].words.at[0], (int)lane_index() % 4);
            if (j % (TILE / 16) == row)
                own[j / (TILE / 16)].words.at[0] = pair;
        }
        targets[0] = __shfl_sync(~0U, targets[0], 0);
        if (row < TILE / 16)
            store(layer, 0, column + 8 * row, gate_of(own[0], own[1]), {});
    }

    // This runs once, so its code is kept short: each turn takes the first pairs, and moves the rest up.
    SGB_METHOD void apply_gate(Pair (&results)[TILE / 8][2]) const {
        constexpr int HALF = TILE / 16;
#pragma unroll 1
        for (int turn = 0; turn < HALF; turn++) {
            Pair done[2];
#pragma unroll
            for (int half = 0; half < 2; half++)
                done[half] = gate_of(results[0][half], results[HALF][half]);
#pragma unroll
            for (int i = 0; i < 2 * (2 * HALF - 1); i++)
                results[i / 2][i % 2] = i / 2 == HALF - 1 ? done[i % 2] : results[i / 2 + 1][i % 2];
        }
    }
};

extern "C" __global__ void __launch_bounds__(TEAM + 64, 2)
    SGB_KERNEL(const __grid_constant__ SgbTmaProjectArgs all) {
    const int warp = warp_index(), loaders = all.args.x_rows ? 2 : 1;
    const Block block = {all};
#if SGB_WGMMA_BACKEND
    if (warp == 4 && lane_index() < SGB_MOST_LAYERS && all.args.layers[lane_index()].n)
        request_map(all.weights[lane_index()]);
    if (threadIdx.x == TEAM + 32 && all.args.x_rows)
        request_map(all.x);
    block.ring.init(loaders, TEAM / 32);
#else
    block.ring.init(32 * loaders, TEAM);
#endif
    if (all.args.routing.indices)
        Chosen::get().read(all.args);
    __syncthreads();
    if (warp < 4) {
        Multiplier{block}.work();
        return;
    }
    if (warp == 4)
        Loader{block}.load_weights();
    else if (all.args.x_rows)
        Loader{block}.load_x();
    commit_copies();
    await_copies<0>();
}
