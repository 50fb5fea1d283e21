// The FP8 GEMM on other GPUs, dense or grouped. A block takes one tile. It widens each 128 terms on their way
// to shared memory, and loads the next ones meanwhile. A warp has 16 rows and 64 columns.
#include "fp8/tiles.cuh"
#include "fp8/widen.cuh"

constexpr int THREADS = 256, COLUMNS = 64, APART = THREADS / 8, CHUNKS = (SGB_TILE_M + SGB_TILE_N) / APART;
static_assert(SGB_TILE_M == 64 && SGB_TILE_N == SGB_FP8_BLOCK);

// The rows of the activations come first, and then those of the weights.
struct Block {
    const SgbFp8GemmArgs &args;
    const Tile &tile;
    const int first_row = (int)threadIdx.x / 32 % 4 * 16, first_column = (int)threadIdx.x / 128 * COLUMNS;
    Chunk codes[CHUNKS];
    float totals[COLUMNS / 2];

    SGB_INLINE uint32_t at(int row, int term) { return shared_start() + swizzled<256>(row, 2 * term); }

    SGB_METHOD void load(int step) {
        const int thread = (int)thread_index();
        const int term = 128 * step + thread % 8 * 16, pitch = sgb_code_pitch(args.a.k);
        const int row = tile.top + thread / 8, column = tile.column + thread / 8;
        const uint64_t a = sgb_activation_code(&args.a, row, term),
                       weights = args.weights + ((int64_t)tile.matrix * args.layer.n + column) * pitch + term;
#pragma unroll
        for (int i = 0; i < CHUNKS; i++) {
            const bool of_a = APART * i < SGB_TILE_M;
            const int down = APART * i - (of_a ? 0 : SGB_TILE_M);
            codes[i] = {};
            load_if(term < pitch && (of_a ? row + down < tile.end : column + down < args.layer.n), codes[i],
                    (of_a ? a : weights) + (int64_t)down * pitch);
        }
    }

    SGB_METHOD void widen() const {
        const int thread = (int)thread_index();
#pragma unroll
        for (int i = 0; i < 2 * CHUNKS; i++) {
            const uint32_t *two = codes[i / 2].at + i % 2 * 2;
            shared_at<Chunk>(at(thread / 8 + i / 2 * APART, thread % 8 * 16 + i % 2 * 8)) = {
                {widened(two[0]), widened(two[0] >> 16), widened(two[1]), widened(two[1] >> 16)}};
        }
    }

    SGB_METHOD void add_stage(int step) {
        const int lane = (int)lane_index();
        float scales[2], chains[COLUMNS / 2] = {};
#pragma unroll
        for (int half = 0; half < 2; half++)
            scales[half] = global_at<const float>(sgb_activation_scale(
                &args.a, sgb_min(tile.top + first_row + lane / 4 + 8 * half, tile.end - 1), step));
        const float weight_scale =
            args.layer.format == SGB_BY_BLOCK
                ? global_at<const float>(sgb_weight_scale(&args.layer, tile.matrix, tile.column, step))
                : 1.0F;
#pragma unroll 2
        for (int term = 0; term < 128; term += 16) {
            uint32_t a[4], b[4];
            read_matrices<Terms<true>, 4>(a, at(first_row + lane % 16, term + (int)upper_eight()));
#pragma unroll
            for (int j = 0; j < COLUMNS; j += 16) {
                read_matrices<Terms<true>, 4>(b, at(SGB_TILE_M + first_column + lane % 8 + (int)upper_eight(),
                                                    term + (int)odd_eight()) +
                                                     256 * j);
                mma_16x8x16<SGB_TYPE_F16>(chains + j / 2, a, b);
                mma_16x8x16<SGB_TYPE_F16>(chains + j / 2 + 4, a, b + 2);
            }
        }
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; i += 4)
            add_block(totals + i, chains + i, scales, weight_scale);
    }

    SGB_METHOD void work() {
        if (tile.steps)
            load(0);
#pragma unroll 1
        for (int step = 0; step < tile.steps; step++) {
            widen();
            __syncthreads();
            load(step + 1);
            add_stage(step);
            __syncthreads();
        }
        Epilogue<COLUMNS>{args, tile, tile.top + first_row, tile.column + first_column,
                          shared_start() + threadIdx.x / 32 * SGB_FP8_BUFFER_BYTES}
            .store(totals);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    SGB_KERNEL(const __grid_constant__ SgbFp8GemmArgs args) {
    Tile tile;
    pdl_wait();
    if (Schedule{args}.find(blockIdx.x, tile))
        Block{args, tile}.work();
}
