// What the fused projections make of their chains: the bias, the gate, the residual, and the rows of experts.
#pragma once

#include "decoding/loading.cuh"
#include "dense/args.h"
#include "gated/args.h"

struct Results : Block {
    const int row = (int)threadIdx.x / 32 * 16 + (int)lane_index() / 4; // and the one eight below
    int targets[2] = {};         // the rows of the results that those two go to, or -1
    float chains[TILE / 2] = {}; // as wgmma lays them out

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

    // multiply(tile) fills the chains.
    template <class MakeResident, class Multiply>
    SGB_METHOD void work(MakeResident make_resident, Multiply multiply) {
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
            multiply(tile);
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
