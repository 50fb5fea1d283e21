// The fused projections in FP8. An atom is one block of terms, whose scales come with its stage. A resident
// row is quantised by every block, after its norm if it has one.
#include "decoding/results.cuh"
#include "fp8/row.cuh"
#include "fp8/totals.cuh"
#include "fp8/widen.cuh"

// Of columns that always lie in one block of the weights, in a gated tile too.
constexpr int SPAN = power_of_two_in(TILE / 2, SGB_FP8_BLOCK), SPANS = TILE / SPAN;

using OfAtoms = Vector<float, ATOMS>;

struct StagedScales {
    OfAtoms x[SGB_PROJECTED_ROWS], weights[SGB_STAGED_WEIGHT_SCALES];
};
static_assert(sizeof(StagedScales) == ATOMS * SGB_STAGED_SCALE_BYTES && SPANS <= SGB_STAGED_WEIGHT_SCALES);

// They lie after all stages.
SGB_INLINE uint32_t staged_scales(const SgbProjectArgs &args, int stage) {
    return shared_start() + args.stages_at + args.stages * STEP * (args.x_rows + TILE) +
           stage * sizeof(StagedScales);
}

constexpr uint32_t OF_WEIGHTS = sizeof(OfAtoms) * SGB_PROJECTED_ROWS; // among a stage's scales

// The row of weights that gives one of a tile's columns.
struct WeightRow {
    const SgbFp8Layer &layer;
    int matrix, row;
};

SGB_INLINE WeightRow row_for(const SgbProjectScales &scales, bool gated, const Tile &tile, int column) {
    const bool of_up = gated && column >= TILE / 2;
    return {scales.layers[of_up ? 1 : tile.layer], tile.expert * scales.matrices,
            tile.column + column - (of_up ? TILE / 2 : 0)};
}

// Scales of blocks past the last are zeros.
struct ScaleLoader : Loader {
    static constexpr int REQUESTED_BYTES = 48 << 10; // more would delay the last kernel's own loads
    const SgbProjectScales &scales;

    SGB_METHOD void copy_scale(uint32_t offset, uint64_t from, bool exists) const {
        copy_async_padded<4>(staged_scales(args, ring.stage) + offset, from, exists ? 4 : 0);
    }

    SGB_METHOD void arrive() const {
        if constexpr (SGB_WGMMA_BACKEND)
            ring.full().arrive_after_copies();
    }

    // Weights that must wait for the last kernel come into L2 meanwhile.
    SGB_METHOD void request_weights() const {
#if SGB_WGMMA_BACKEND
        const Tile tile = tile_at((int)blockIdx.x);
        for (int term = ATOM * (int)lane_index(); term < sgb_min(k, REQUESTED_BYTES / TILE);
             term += 32 * ATOM)
            for (int up = 0; up <= gated; up++)
                Box<2>{&all.weights[tile.layer + up], { term, tile.column }}.request();
#endif
    }

    SGB_METHOD void run_weights() {
        if (!args.settled && !args.routing.indices)
            request_weights();
        load_weights([&](const Tile &tile, int term) {
            const int span = (int)lane_index() / ATOMS, block = term / ATOM + (int)lane_index() % ATOMS;
            const WeightRow own = row_for(scales, gated, tile, SPAN * span);
            if (own.layer.format == SGB_BY_BLOCK && span < SPANS)
                copy_scale(OF_WEIGHTS + 4 * lane_index(),
                           sgb_weight_scale(&own.layer, own.matrix, sgb_min(own.row, own.layer.n - 1),
                                            sgb_min(block, own.layer.blocks - 1)),
                           block < own.layer.blocks);
            arrive();
        });
    }

    SGB_METHOD void run_x() {
        load_x([&](int first, int term) {
            const int row = (int)lane_index() / ATOMS, block = term / ATOM + (int)lane_index() % ATOMS;
            const uint64_t from = sgb_activation_scale(&scales.x, first + row, block * ATOM < k ? block : 0);
#pragma unroll
            for (int down = 0; down < SGB_PROJECTED_ROWS; down += 32 / ATOMS)
                if (row + down < rows)
                    copy_scale(4 * lane_index() + down * sizeof(OfAtoms), from + 4ULL * down,
                               block * ATOM < k);
            arrive();
        });
    }
};

// Its `chains` are the totals.
struct Multiplier : Results {
    using Chains = float[TILE / 2];
    const SgbProjectScales &scales;
    const uint32_t first_scales = pinned(staged_scales(args, 0));

    SGB_METHOD uint32_t resident_code(int term) const { return shared_start() + scales.codes_at + term; }
    SGB_METHOD uint32_t resident_scales() const { return resident_code(steps * STEP); }

    SGB_METHOD void make_resident() const {
        const Row<FORMAT, TEAM> x = {resident(), resident().end()};
        x.x.load(args.norm.x, args.settled);
        x.encode<2>([&](int chunk, Chunk, const CodedRun &coded) {
            shared_at<Vector<uint32_t, 2>>(resident_code(RUN * chunk)) = coded.codes;
            if (chunk % RUNS_IN_BLOCK == 0)
                shared_at<float>(resident_scales() + chunk / RUNS_IN_BLOCK * 4) = coded.scale;
        });
#if SGB_WGMMA_BACKEND
        fence_for_tma();
#endif
        NamedBarrier<TEAM>{1}.sync();
    }

    struct Scales {
        OfAtoms rows[2], weights[SPANS];
    };

    // Loaders write only the scales of blocks.
    SGB_METHOD void fill_weight_scales() const {
        if (scales.layers[0].format == SGB_BY_BLOCK)
            return;
#pragma unroll 1
        for (int stage = (int)threadIdx.x / 32; stage < args.stages; stage += TEAM / 32)
            if (lane_index() < SPANS * ATOMS)
                shared_at<float>(staged_scales(args, stage) + OF_WEIGHTS + 4 * lane_index()) = 1.0F;
        NamedBarrier<TEAM>{1}.sync();
    }

    SGB_METHOD Scales scales_of(int step) const {
        const uint32_t staged = first_scales + ring.stage * sizeof(StagedScales);
        const uint32_t of_row =
            args.x_rows ? staged + row * sizeof(OfAtoms) : resident_scales() + step * sizeof(OfAtoms);
        Scales own = {{shared_at<OfAtoms>(of_row), shared_at<OfAtoms>(of_row + 8 * sizeof(OfAtoms))}};
#pragma unroll
        for (int span = 0; span < SPANS; span++)
            own.weights[span] = shared_at<OfAtoms>(staged + OF_WEIGHTS + span * sizeof(OfAtoms));
        return own;
    }

    SGB_METHOD void add(const Chains &block, const Scales &own, int atom) {
#pragma unroll
        for (int j = 0; j < TILE; j += 8)
            add_block(chains + j / 2, block + j / 2, {own.rows[0].at[atom], own.rows[1].at[atom]},
                      own.weights[j / SPAN].at[atom]);
    }

#if SGB_WGMMA_BACKEND
    // One warp on each scheduler issues all of this, so every instruction counts. An atom is added while
    // the next one runs. It always reads 64 rows, and the results of those that x lacks are not stored.
    SGB_METHOD void add_stages() {
        const uint32_t first = shared_start() + args.stages_at, apart = 8 * sgb_max(args.x_rows, 1);
        const uint32_t stride = STEP / 16 * (args.x_rows + TILE);
        const uint64_t first_x =
            args.x_rows ? matrix_descriptor<128>(first, 16) : plain_descriptor(resident_code(0), 16);
        const uint64_t first_weights = matrix_descriptor<128>(first + STEP * args.x_rows, 16);
        Chains blocks[2] = {};
        Scales before = {};
#pragma unroll 1
        for (int step = 0; step < steps; step++, ring.advance()) {
            const uint64_t x =
                uniform_descriptor(first_x, args.x_rows ? ring.stage * stride : step * (STEP / 16));
            const uint64_t weights = uniform_descriptor(first_weights, ring.stage * stride);
            ring.await_full();
            const Scales own = scales_of(step);
#pragma unroll
            for (int atom = 0; atom < ATOMS; atom++) {
                begin_wgmma();
#pragma unroll
                for (int term = 0; term < ATOM; term += 32)
                    wgmma_e4m3(blocks[atom % 2],
                               (x & ~0xFFFFFFFFULL) | ((uint32_t)x + atom * apart + term / 16),
                               moved_descriptor(weights, atom * TILE * 128 + term), term);
                commit_wgmma();
                if (atom)
                    await_wgmma<1>();
                settle(blocks[1 - atom % 2]);
                add(blocks[1 - atom % 2], atom ? own : before, (atom + ATOMS - 1) % ATOMS);
            }
            before = own;
            await_wgmma<0>();
            ring.empty().arrive();
        }
        settle(blocks[1]);
        add(blocks[1], before, ATOMS - 1);
    }
#else
    SGB_INLINE uint32_t pair_at(uint32_t address) {
        return widened(shared_at<uint16_t>(address));
    }

    SGB_METHOD void add_atom(int step, int atom) {
        Chains block = {};
#pragma unroll 2
        for (int term = (int)lane_index() % 4 * 2; term < ATOM; term += 16) {
            uint32_t a[4], b[2];
#pragma unroll
            for (int i = 0; i < 4; i++)
                a[i] = pair_at(args.x_rows ? x_atom(atom) + swizzled<128>(sgb_min(row + i % 2 * 8, rows - 1),
                                                                          term + i / 2 * 8)
                                           : resident_code(step * STEP + atom * ATOM + term + i / 2 * 8));
#pragma unroll
            for (int j = 0; j < TILE / 8; j++) {
#pragma unroll
                for (int i = 0; i < 2; i++)
                    b[i] = pair_at(weight_atom(atom) + swizzled<128>((int)lane_index() / 4, term + 8 * i) +
                                   8 * 128 * j);
                mma_16x8x16<SGB_TYPE_F16>(block + 4 * j, a, b);
            }
        }
        add(block, scales_of(step), atom);
    }

    SGB_METHOD void add_stages() {
#pragma unroll 1
        for (int step = 0; step < steps; step++, ring.advance()) {
            ring.await_full();
#pragma unroll
            for (int atom = 0; atom < ATOMS; atom++)
                if ((int)threadIdx.x / 32 * 16 < rows)
                    add_atom(step, atom);
            ring.empty().arrive();
        }
    }
#endif

    SGB_METHOD void multiply(const Tile &tile) {
        const bool finishes =
            has_columns(scales.layers[tile.layer]) || (gated && has_columns(scales.layers[1]));
        Columns<TILE> columns = {};
        if (finishes) {
#pragma unroll
            for (int i = 0; i < columns.COUNT; i++) {
                const WeightRow own = row_for(scales, gated, tile, 32 * i + (int)lane_index());
                columns.fetch(i, own.layer, own.matrix, own.row);
            }
        }
#pragma unroll
        for (float &total : chains)
            total = 0.0F;
        add_stages();
        if (finishes)
            columns.finish(chains);
    }

    SGB_METHOD void run() {
        fill_weight_scales();
        work([&] { make_resident(); }, [&](const Tile &tile) { multiply(tile); });
    }
};

extern "C" __global__ void __launch_bounds__(TEAM + 64, 1)
    SGB_KERNEL(const __grid_constant__ SgbFp8ProjectArgs all) {
    const Block block = {all.project};
    run_roles(
        block, true,
        [&] {
            Multiplier{{block}, all.scales}.run();
        },
        [&] {
            ScaleLoader{{block}, all.scales}.run_weights();
        },
        [&] {
            ScaleLoader{{block}, all.scales}.run_x();
        });
}
