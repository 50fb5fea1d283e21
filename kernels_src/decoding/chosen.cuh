// The experts that up to 64 rows have chosen, in shared memory.
#pragma once

#include "arch/ptx.cuh"
#include "decoding/project.h"

struct Chosen {
    uint16_t by_row[SGB_PROJECTED_ROWS * SGB_MOST_CHOSEN];
    uint16_t in_use[SGB_MOST_EXPERTS]; // in ascending order
    bool is_used[SGB_MOST_EXPERTS];
    int count;

    SGB_INLINE Chosen &get() { return shared_at<Chosen>(shared_start() + SGB_RESIDENT_AT); }

    // The whole block calls it, and then synchronises.
    SGB_METHOD void read(const SgbProjectArgs &args) {
#pragma unroll 1
        for (int i = (int)threadIdx.x; i < SGB_MOST_EXPERTS; i += (int)blockDim.x)
            is_used[i] = false;
        if (args.settled)
            see_earlier_kernels();
        else
            pdl_wait_alone();
        __syncthreads();
#pragma unroll 1
        for (int i = (int)threadIdx.x; i < args.norm.rows * args.routing.top_k; i += (int)blockDim.x) {
            const uint64_t expert = global_at<const uint64_t>(args.routing.indices + 8ULL * i);
            const bool exists = expert < (uint64_t)args.routing.experts;
            by_row[i] = (uint16_t)(exists ? expert : SGB_MOST_EXPERTS);
            if (exists)
                is_used[expert] = true;
        }
        __syncthreads();
        if (threadIdx.x >= 32)
            return;
        int found = 0;
#pragma unroll 1
        for (int first = 0; first < args.routing.experts; first += 32) {
            const uint32_t used = __ballot_sync(~0U, is_used[first + threadIdx.x]), own = 1U << threadIdx.x;
            if (used & own)
                in_use[found + __popc(used & (own - 1))] = (uint16_t)(first + threadIdx.x);
            found += __popc(used);
        }
        if (threadIdx.x == 0)
            count = found;
    }

    // Where among the choices of all rows this row first names the expert, or -1.
    SGB_METHOD int find(int row, int top_k, int expert) const {
        int found = -1;
#pragma unroll 4
        for (int i = (row + 1) * top_k - 1; i >= row * top_k; i--)
            found = by_row[i] == expert ? i : found;
        return found;
    }
};
static_assert(sizeof(Chosen) <= SGB_CHOSEN_BYTES);
