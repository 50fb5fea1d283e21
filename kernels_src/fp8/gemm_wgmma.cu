// The FP8 GEMM on Hopper, dense or grouped, in persistent blocks. A stage is one block of 128 terms.
//
// One warp loads codes by TMA, and another scales by cp.async. Each warpgroup has 64 rows. It waits for
// chains of up to 128 columns and adds them to its totals, while the tensor cores run another one's. Where
// registers allow, it also runs its own next chains meanwhile.
#include "arch/ring.cuh"
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"
#include "fp8/tiles.cuh"

constexpr int DOWN = SGB_TILE_M / 64, GROUPS = DOWN * SGB_ACROSS, COLUMNS = SGB_TILE_N / SGB_ACROSS;
constexpr int WIDTH = sgb_min(COLUMNS, 128), BANDS = COLUMNS / WIDTH, HALF = SGB_TILE_N / 2;
constexpr bool OVERLAPS = COLUMNS == 128 && GROUPS == 2;
constexpr int A_BYTES = 128 * SGB_TILE_M, STAGE_BYTES = A_BYTES + 128 * SGB_TILE_N;

// What comes with a stage. A tile's first one names it, and one with steps below 0 ends the work.
struct Note {
    Tile tile;
    float weight_scales[SGB_FP8_NOTE_BYTES / 4 - sizeof(Tile) / 4];
    float scales[SGB_TILE_M];
};
static_assert(sizeof(Note) == SGB_FP8_NOTE_BYTES + 4 * SGB_TILE_M && sizeof(Tile) <= SGB_FP8_TILE_BYTES);

struct Block {
    const SgbTmaFp8GemmArgs &all;
    const SgbFp8GemmArgs &args = all.gemm;
    Ring<SGB_STAGES> ring{shared_start()};

    SGB_METHOD Note &note(int stage) const {
        return shared_at<Note>(shared_start() + SGB_FP8_BARRIER_BYTES + stage * sizeof(Note));
    }
    SGB_INLINE uint32_t start(int stage) {
        return shared_start() + sgb_fp8_stages_at(SGB_STAGES, SGB_TILE_M) + stage * STAGE_BYTES;
    }
};

struct Producer : Block {
    SGB_INLINE void copy_scale(const float &to, uint64_t from) {
        copy_async_padded<4>((uint32_t)__cvta_generic_to_shared(&to), from, 4);
    }

    SGB_METHOD void load_stage(const Tile &tile, int step) const {
        const int halves = 1 + (tile.column + HALF < args.layer.n);
        ring.full().expect(128 * (sgb_min(args.a.rows, SGB_TILE_M) + halves * HALF));
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (half < halves)
                Box<3>{&all.weights, {128 * step, tile.column + half * HALF, tile.matrix}}.load(
                    start(ring.stage) + A_BYTES + half * HALF * 128, ring.full());
        Box<2>{&all.a, {128 * step, tile.top}}.load(start(ring.stage), ring.full());
    }

    // Without steps it fills one stage, with the tile alone.
    SGB_METHOD void load_codes(const Tile &tile) {
#pragma unroll 1
        for (int step = 0; step < sgb_max(tile.steps, 1); step++, ring.advance()) {
            ring.await_empty();
            if (elected()) {
                if (step == 0)
                    note(ring.stage).tile = tile;
                if (tile.steps > 0)
                    load_stage(tile, step);
                else
                    ring.full().arrive();
            }
        }
    }

    SGB_METHOD void load_scales(const Tile &tile) {
        const int lane = (int)lane_index(), column = sgb_min(tile.column + 128 * lane, args.layer.n - 1);
        const int rows = tile.steps > 0 ? args.a.rows : 0;
        const bool has_weight_scale = rows && args.layer.format == SGB_BY_BLOCK && lane < SGB_TILE_N / 128;
        uint64_t scale = sgb_activation_scale(&args.a, tile.top + lane, 0);
        uint64_t weight_scale = sgb_weight_scale(&args.layer, tile.matrix, column, 0);
#pragma unroll 1
        for (int step = 0; step < sgb_max(tile.steps, 1); step++, ring.advance()) {
            ring.await_empty();
#pragma unroll
            for (int row = 0; row < SGB_TILE_M; row += 32)
                if (row + lane < rows)
                    copy_scale(note(ring.stage).scales[row + lane], scale + 4ULL * row);
            if (has_weight_scale)
                copy_scale(note(ring.stage).weight_scales[lane], weight_scale);
            ring.full().arrive_after_copies();
            scale += 4LL * args.a.rows, weight_scale += 4;
        }
    }

    SGB_METHOD void work(bool of_scales) {
        Schedule schedule = {args};
        Tile tile = {};
        pdl_wait();
#pragma unroll 1
        for (uint32_t unit = blockIdx.x; tile.steps >= 0; unit += gridDim.x) {
            if (!schedule.find(unit, tile))
                tile.steps = -1;
            if (of_scales)
                load_scales(tile);
            else
                load_codes(tile);
        }
        commit_copies();
        await_copies<0>();
    }
};

struct Consumer : Block {
    using Chains = float[WIDTH / 2];
    int warp;
    const int first_row = warp / 4 % DOWN * 64, first_column = warp / 4 / DOWN * COLUMNS;
    const int own_row = (int)pinned(first_row + warp % 4 * 16 + lane_index() / 4);
    const uint64_t a = matrix_descriptor<128>(start(0) + 128 * first_row, 16),
                   b = matrix_descriptor<128>(start(0) + A_BYTES + 128 * first_column, 16);
    float totals[COLUMNS / 2];

    struct Scales {
        float rows[2], weights[BANDS];
    };

    SGB_METHOD Scales scales_of(int stage) const {
        Scales own = {{note(stage).scales[own_row], note(stage).scales[own_row + 8]}};
#pragma unroll
        for (int i = 0; i < BANDS; i++)
            own.weights[i] =
                args.layer.format == SGB_BY_BLOCK ? note(stage).weight_scales[first_column / 128 + i] : 1.0F;
        return own;
    }

    // Each lane releases its own reads of the note, which racecheck can then follow.
    SGB_METHOD void release(int stage) const {
        ring.empty(stage).arrive();
    }

    SGB_METHOD void issue(Chains &chains, int column) const {
        const uint64_t own_a = uniform_descriptor(a, ring.stage * (STAGE_BYTES / 16)),
                       own_b = uniform_descriptor(b, ring.stage * (STAGE_BYTES / 16));
        begin_wgmma();
#pragma unroll
        for (int term = 0; term < 128; term += 32)
            wgmma_e4m3(chains, moved_descriptor(own_a, term), moved_descriptor(own_b, 128 * column + term),
                       term);
        commit_wgmma();
    }

    SGB_METHOD void add(Chains &chains, int column, const Scales &scales) {
        settle(chains);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i += 4)
            add_block(totals + column / 2 + i, chains + i, scales.rows, scales.weights[column / 128]);
    }

    // While this one's last chains run.
    SGB_METHOD Scales go_on(bool has_next) {
        const int stage = ring.stage;
        ring.advance();
        if (has_next)
            ring.await_full();
        const Scales next = scales_of(has_next ? ring.stage : stage);
        await_wgmma<0>();
        release(stage);
        return next;
    }

    // The first stage is full. No wgmma is in flight when a loop turns, or the compiler would serialise them.
    SGB_METHOD void multiply(int steps) {
        Scales scales = scales_of(ring.stage), before = {};
        Chains chains[2] = {};
        if constexpr (OVERLAPS) {
            const auto step = [&](Chains &own, Chains &earlier) {
                issue(own, 0);
                add(earlier, 0, before);
                before = scales;
                scales = go_on(--steps > 0);
            };
#pragma unroll 1
            while (steps > 1) {
                step(chains[0], chains[1]);
                step(chains[1], chains[0]);
            }
            if (steps) {
                step(chains[0], chains[1]);
                add(chains[0], 0, before);
            } else {
                add(chains[1], 0, before);
            }
        } else {
#pragma unroll 1
            while (steps > 0) {
                before = scales;
#pragma unroll
                for (int i = 0; i < BANDS; i++) {
                    issue(chains[0], i * WIDTH);
                    if (i + 1 == BANDS)
                        scales = go_on(--steps > 0);
                    else
                        await_wgmma<0>();
                    add(chains[0], i * WIDTH, before);
                }
            }
        }
    }

    SGB_METHOD void work() {
        pdl_wait_alone();
        for (;;) {
            ring.await_full();
            // It waits there, since the main loop needs every register.
            Tile &tile = shared_at<Tile>(start(SGB_STAGES) + 4 * GROUPS * SGB_FP8_BUFFER_BYTES +
                                         warp * SGB_FP8_TILE_BYTES);
            const Tile given = note(ring.stage).tile;
            const int steps = __shfl_sync(~0U, given.steps, 0), row = given.top + first_row;
            const bool has_work = __shfl_sync(
                ~0U, row < given.end && row + 64 > given.row && given.column + first_column < args.layer.n,
                0);
            __syncwarp();
            if (elected())
                tile = given;
            __syncwarp();
#pragma unroll
            for (float &total : totals)
                total = 0.0F;
            if (has_work && steps > 0) {
                multiply(steps);
            } else {
#pragma unroll 1
                for (int step = 0; step < sgb_max(steps, 1); step++, ring.advance()) {
                    ring.await_full();
                    release(ring.stage);
                }
            }
            if (steps < 0)
                return;
            if (has_work) {
                const Tile own = tile;
                Epilogue<COLUMNS>{args, own, own.top + first_row + warp % 4 * 16, own.column + first_column,
                                  start(SGB_STAGES) + warp * SGB_FP8_BUFFER_BYTES}
                    .store(totals);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), 1)
    SGB_KERNEL(const __grid_constant__ SgbTmaFp8GemmArgs all) {
    const Block block = {all};
    const int warp = warp_index();
    if (threadIdx.x == 128 * GROUPS && all.gemm.a.k) {
        request_map(all.a);
        request_map(all.weights);
    }
    block.ring.init(1 + 32, 128 * GROUPS);
    __syncthreads();
    if (warp >= 4 * GROUPS) {
        shrink_registers<GROUPS == 2 ? 40 : 32>();
        if (warp < 4 * GROUPS + 2)
            Producer{block}.work(warp % 2);
    } else {
        grow_registers<GROUPS == 2 ? 232 : 160>();
        Consumer{block, warp}.work();
    }
}
