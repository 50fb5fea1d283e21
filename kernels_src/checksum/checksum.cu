// A block takes a piece. Its atomics add integers, so their order cannot show.
#include "arch/ptx.cuh"
#include "checksum/args.h"

constexpr int THREADS = 256, EACH = SGB_CHECKED_PIECE / THREADS;

extern "C" __global__ void __launch_bounds__(THREADS)
    SGB_KERNEL(const __grid_constant__ SgbChecksumArgs args) {
    const SgbCheckedPiece piece = sgb_checked_piece(&args, blockIdx.x);
    uint64_t *warps = &shared_at<uint64_t>(shared_start()), sum = 0;
    uint32_t words[EACH];
    pdl_wait();
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const int place = i * THREADS + (int)threadIdx.x;
        words[i] = place < piece.count ? global_at<const uint32_t>(piece.words + 4ULL * place) : 0;
    }
#pragma unroll
    for (int i = 0; i < EACH; i++)
        sum += sgb_checksum_term(piece.first + threadIdx.x + (uint64_t)i * THREADS, words[i]);
    for (int half = 16; half; half /= 2)
        sum += __shfl_xor_sync(~0U, sum, half);
    if (threadIdx.x % 32 == 0)
        warps[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < THREADS / 32; warp++)
            sum += warps[warp];
        atomicAdd(&global_at<unsigned long long>(piece.sum), sum);
    }
}
