// A block takes a row, and a thread takes eight neighbouring chains.
#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "entropy/args.h"

constexpr int THREADS = SGB_ENTROPY_CHAINS / 8;

using Chains = float[SGB_ENTROPY_SUMS][SGB_ENTROPY_CHAINS];

extern "C" __global__ void __launch_bounds__(THREADS)
    SGB_KERNEL(const __grid_constant__ SgbEntropyArgs args) {
    Chains &chains = shared_at<Chains>(shared_start());
    uint32_t *warps = &shared_at<uint32_t>(shared_start() + sizeof chains); // their likeliest tokens
    const int size = sgb_type_size(args.type), first = 8 * (int)threadIdx.x;
    const uint64_t row = args.logits + (uint64_t)blockIdx.x * args.vocabulary * size;
    Floats sums[SGB_ENTROPY_SUMS] = {};
    uint32_t likeliest = ~0U;
    pdl_wait();
    const SgbRowScale scale = sgb_row_scale(&args, blockIdx.x);
    for (int column = first; column < args.vocabulary; column += SGB_ENTROPY_CHAINS) {
        const int count = args.vocabulary - column;
        Floats x;
        load_eight(args.type, row + (uint64_t)column * size, size, count, x);
        if (args.temperature != 1.0F) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                x[i] /= args.temperature;
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (i < count) {
                sgb_add_to_entropy(scale, x[i], &sums[0][i], &sums[1][i], &sums[2][i]);
                likeliest = x[i] == scale.centre ? sgb_min(likeliest, (uint32_t)(column + i)) : likeliest;
            }
    }
#pragma unroll
    for (int i = 0; i < 8 * SGB_ENTROPY_SUMS; i++)
        chains[i / 8][first + i % 8] = sums[i / 8][i % 8];
    likeliest = __reduce_min_sync(~0U, likeliest);
    if (threadIdx.x % 32 == 0)
        warps[threadIdx.x / 32] = likeliest;
    __syncthreads();
    likeliest = __reduce_min_sync(~0U, warps[threadIdx.x % (THREADS / 32)]);
    for (int half = SGB_ENTROPY_CHAINS / 2; half; half /= 2) {
        for (int i = (int)threadIdx.x; i < half; i += THREADS)
            for (int sum = 0; sum < SGB_ENTROPY_SUMS; sum++)
                chains[sum][i] += chains[sum][i + half];
        __syncthreads();
    }
    if (threadIdx.x == 0)
        sgb_store_entropy(&args, blockIdx.x, chains[0][0], chains[1][0], chains[2][0], likeliest);
}
