// Adds gradients to their sums, or with SGB_FINISHES rounds the sums. A block takes a piece. Its atomics take
// the maximum of integers, so their order cannot show.
#include "accumulate/args.h"
#include "arch/ptx.cuh"

constexpr int THREADS = 256, EACH = SGB_SUMMED_PIECE / THREADS;

using Sums = uint64_t[EACH];

SGB_INLINE int place(int turn) {
    return turn * THREADS + (int)threadIdx.x;
}

SGB_INLINE void raise_peak(uint32_t &peak, uint32_t mine) {
    uint32_t *warps = &shared_at<uint32_t>(shared_start());
    mine = __reduce_max_sync(~0U, mine);
    if (threadIdx.x % 32 == 0)
        warps[threadIdx.x / 32] = mine;
    __syncthreads();
    mine = __reduce_max_sync(~0U, warps[threadIdx.x % (THREADS / 32)]);
    if (threadIdx.x == 0)
        atomicMax(&peak, mine);
}

template <class Word>
SGB_INLINE void add(const SgbSummedPiece &piece, const Sums &sums, float scale) {
    Word words[EACH];
    uint32_t peak = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++)
        words[i] = place(i) < piece.count ? global_at<const Word>(piece.grad + sizeof(Word) * place(i)) : 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const float value = sizeof(Word) == 4 ? sgb_from_bits(words[i]) : sgb_widen(piece.type, words[i]);
        peak = sgb_max(peak, sgb_magnitude_bits(value));
        if (place(i) < piece.count)
            piece.sums[place(i)] = sums[i] + sgb_to_fixed(value, scale);
    }
    raise_peak(piece.bound->peak, peak);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    SGB_KERNEL(const __grid_constant__ SgbAccumulateArgs args) {
    const SgbSummedPiece piece = sgb_summed_piece(&args, (int)blockIdx.x);
    Sums sums;
    pdl_wait();
#pragma unroll
    for (int i = 0; i < EACH; i++)
        sums[i] = place(i) < piece.count ? piece.sums[place(i)] : 0;
    if constexpr (SGB_FINISHES) {
        const bool overflowed = piece.bound->bound >= SGB_OVERFLOWED;
#pragma unroll
        for (int i = 0; i < EACH; i++)
            if (place(i) < piece.count)
                sgb_finish_one(&piece, place(i), sums[i], overflowed, args.resolution);
    } else if (piece.type == SGB_TYPE_F32) {
        add<uint32_t>(piece, sums, args.scale);
    } else {
        add<uint16_t>(piece, sums, args.scale);
    }
}
