// Draws a token. A block of 32 warps takes a row. Its atomics add integers, so their order cannot show.
#include "arch/ptx.cuh"
#include "tokens/args.h"

constexpr int WARPS = 32, COPIES = 16; // of each bin, so that lanes seldom meet

struct Shared {
    uint32_t halves[2][SGB_RADIX][COPIES];
    uint64_t sums[SGB_RADIX];
    SgbSelection selection;
};
static_assert(sizeof(Shared) <= SGB_SHARED_BYTES);

SGB_INLINE uint64_t warp_sum(uint64_t value) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2)
        value += __shfl_xor_sync(~0U, value, distance);
    return value;
}

struct Row {
    const SgbSampleArgs &args;
    Shared &shared;
    uint64_t start;
    float largest = 0.0F;
    uint32_t least_rank = 0; // that is kept

    // Calls body(logit) for every `step`-th column from `first`, with several loads in flight.
    template <class Body>
    SGB_METHOD void for_each(int first, int end, int step, Body body) const {
        constexpr int AT_ONCE = 8;
#pragma unroll 1
        for (; first < end; first += AT_ONCE * step) {
            float logits[AT_ONCE];
            with_type(args.logits.type, [&](auto type) {
#pragma unroll
                for (int i = 0; i < AT_ONCE; i++)
                    logits[i] = sgb_load(type.value, start + (int64_t)sgb_min(first + i * step, end - 1) *
                                                                 sgb_type_size(type.value));
            });
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (first + i * step < end)
                    body(logits[i]);
        }
    }

    // Gives each warp's value to the lane of its number, in every warp.
    SGB_METHOD uint64_t exchange(uint64_t value) const {
        __syncthreads();
        if (lane_index() == 0)
            shared.sums[threadIdx.x / 32] = value;
        __syncthreads();
        return shared.sums[lane_index()];
    }

    // A NaN counts as infinity.
    SGB_METHOD void find_largest() {
        uint32_t rank = 0;
        for_each((int)threadIdx.x, args.vocabulary, 32 * WARPS,
                 [&](float x) { rank = sgb_max(rank, sgb_rank_of(x != x ? SGB_INFINITY : x)); });
        rank = __reduce_max_sync(~0U, (uint32_t)exchange(__reduce_max_sync(~0U, rank)));
        largest = sgb_from_bits(rank >> 31 ? rank ^ 1U << 31 : ~rank);
    }

    // Cuts the columns into a part for each warp, and gives each lane one part's weight.
    SGB_METHOD uint64_t weigh(int first, int end) const {
        const int each = ceil_div(end - first, WARPS), own = first + (int)threadIdx.x / 32 * each;
        uint64_t sum = 0;
        for_each(own + (int)lane_index(), sgb_min(own + each, end), 32, [&](float x) {
            if (sgb_rank_of(x) >= least_rank)
                sum += sgb_token_weight(&args, largest, x);
        });
        return exchange(warp_sum(sum));
    }

    SGB_METHOD void add_to_bin(uint32_t byte, uint64_t weight) const {
        const uint32_t copy = threadIdx.x % COPIES, low = (uint32_t)weight;
        const uint32_t high =
            (uint32_t)(weight >> 32) + (atomicAdd(&shared.halves[0][byte][copy], low) > ~low);
        if (high)
            atomicAdd(&shared.halves[1][byte][copy], high);
    }

    SGB_METHOD void keep(uint64_t wanted, bool by_weight) {
        SgbSelection selection = {0, wanted};
#pragma unroll 1
        for (int shift = 24; shift >= 0; shift -= 8) {
            for (int i = (int)threadIdx.x; i < SGB_RADIX * COPIES; i += 32 * WARPS)
                shared.halves[0][i / COPIES][i % COPIES] = shared.halves[1][i / COPIES][i % COPIES] = 0;
            __syncthreads();
            for_each((int)threadIdx.x, args.vocabulary, 32 * WARPS, [&](float x) {
                const uint32_t rank = sgb_rank_of(x);
                if (rank >= least_rank && sgb_is_candidate(&selection, shift, rank))
                    add_to_bin((rank >> shift) % SGB_RADIX,
                               by_weight ? sgb_token_weight(&args, largest, x) : 1);
            });
            __syncthreads();
            if (threadIdx.x < SGB_RADIX) {
                uint64_t sum = 0;
#pragma unroll 4
                for (int copy = 0; copy < COPIES; copy++)
                    sum += shared.halves[0][threadIdx.x][copy] +
                           ((uint64_t)shared.halves[1][threadIdx.x][copy] << 32);
                shared.sums[threadIdx.x] = sum;
            }
            __syncthreads();
            if (threadIdx.x == 0) {
                sgb_select_byte(&selection, shift, shared.sums);
                shared.selection = selection;
            }
            __syncthreads();
            selection = shared.selection;
        }
        least_rank = selection.rank;
    }

    SGB_METHOD int draw() const {
        int first = 0, end = args.vocabulary;
        uint64_t drawn = 0;
#pragma unroll 1
        for (bool whole = true; end - first > 1; whole = false) {
            const uint64_t own = weigh(first, end);
            uint64_t running = own;
#pragma unroll
            for (int distance = 1; distance < 32; distance *= 2) {
                const uint64_t earlier = __shfl_up_sync(~0U, running, distance);
                running += (int)lane_index() >= distance ? earlier : 0;
            }
            if (whole)
                drawn = sgb_drawn_weight(&args, blockIdx.x, __shfl_sync(~0U, running, 31));
            const int part = __popc(__ballot_sync(~0U, running <= drawn)),
                      each = ceil_div(end - first, WARPS);
            drawn -= __shfl_sync(~0U, running - own, part);
            first += part * each;
            end = sgb_min(first + each, end);
        }
        return first;
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, __CUDA_ARCH__ < 1000 ? 0 : 1)
    SGB_KERNEL(const __grid_constant__ SgbSampleArgs args) {
    Row row = {args, shared_at<Shared>(shared_start()), sgb_address(&args.logits, 0, blockIdx.x, 0)};
    int token = -1;
    pdl_wait();
    row.find_largest();
    if (sgb_can_sample(&args, row.largest)) {
#pragma unroll 1
        for (int by_weight = args.top_k == 0; by_weight < 1 + (args.top_p != 0.0F); by_weight++)
            row.keep(by_weight ? sgb_kept_weight(&args, warp_sum(row.weigh(0, args.vocabulary))) : args.top_k,
                     by_weight);
        token = row.draw();
    }
    if (threadIdx.x == 0)
        global_at<int64_t>(args.tokens + 8ULL * blockIdx.x) = token;
}
