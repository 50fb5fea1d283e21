// Draws a token. A block of 32 warps takes a row through all phases, or a part of one through a single phase.
// Its atomics add integers, so their order cannot show.
#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "tokens/args.h"

constexpr int WARPS = 32, THREADS = 32 * WARPS;
constexpr int COPIES = 16; // of each bin, so that lanes seldom meet

// A phase leaves its result in `sums`: a weight for each value of a byte, or else a number in the first.
struct Shared {
    uint32_t halves[2][SGB_RADIX][COPIES];
    uint64_t sums[SGB_RADIX], of_warps[WARPS];
    SgbSelection selection;
};
static_assert(sizeof(Shared) <= SGB_SHARED_BYTES && sizeof(SgbSampleState) <= SGB_SAMPLE_STATE_BYTES);

// Over the lanes up to this one.
SGB_INLINE uint64_t running_sum(uint64_t value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const uint64_t earlier = __shfl_up_sync(~0U, value, distance);
        value += (int)lane_index() >= distance ? earlier : 0;
    }
    return value;
}

SGB_INLINE uint64_t warp_sum(uint64_t value) {
    return __shfl_sync(~0U, running_sum(value), 31);
}

struct Columns {
    int first, end;

    // Long parts are whole runs, which load at once.
    SGB_METHOD Columns part(int number, int parts) const {
        const int least = ceil_div(end - first, parts), each = least > 8 ? 8 * ceil_div(least, 8) : least;
        return {first + number * each, sgb_min(first + (number + 1) * each, end)};
    }
};

SGB_INLINE int shift_of(int phase) {
    return 24 - 8 * ((phase - SGB_BY_COUNT) % 4);
}

SGB_INLINE bool selects(int phase) {
    return phase >= SGB_BY_COUNT && phase < SGB_WEIGH;
}

struct Row {
    const SgbSampleArgs &args;
    Shared &shared;
    const uint64_t start;
    const SgbSampling own;
    SgbSampleState state = {};

    SGB_METHOD bool has_phase(int phase) const {
        return phase == SGB_FIND_LARGEST ||
               (sgb_can_sample(&own, state.largest) &&
                sgb_has_phase(phase, args.logits.type, own.top_k != 0, own.top_p != 0.0F));
    }

    // Calls body(logit) for those of the columns that fall to one of so many threads.
    template <class Body>
    SGB_METHOD void for_each(Columns columns, int thread, int threads, Body body) const {
        const int size = sgb_type_size(args.logits.type);
#pragma unroll 1
        for (int first = columns.first + 8 * thread; first < columns.end; first += 8 * threads) {
            Floats logits;
            load_eight(args.logits.type, start + (int64_t)first * size, size, columns.end - first, logits);
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (first + i < columns.end)
                    body(logits[i]);
        }
    }

    // Gives each warp's value to the lane of its number, in every warp.
    SGB_METHOD uint64_t exchange(uint64_t value) const {
        __syncthreads();
        if (lane_index() == 0)
            shared.of_warps[threadIdx.x / 32] = value;
        __syncthreads();
        return shared.of_warps[lane_index()];
    }

    // A NaN counts as infinity.
    SGB_METHOD uint32_t highest_rank(Columns columns) const {
        uint32_t rank = 0;
        for_each(columns, (int)threadIdx.x, THREADS,
                 [&](float x) { rank = sgb_max(rank, sgb_rank_of(x != x ? SGB_INFINITY : x)); });
        return __reduce_max_sync(~0U, (uint32_t)exchange(__reduce_max_sync(~0U, rank)));
    }

    // Cuts the columns into a part for each warp, and gives each lane one part's weight.
    SGB_METHOD uint64_t weigh(Columns columns) const {
        uint64_t sum = 0;
        for_each(columns.part((int)threadIdx.x / 32, WARPS), (int)lane_index(), 32, [&](float x) {
            if (sgb_rank_of(x) >= state.least_rank)
                sum += sgb_token_weight(&own, state.largest, x);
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

    SGB_METHOD void fill_bins(int phase, Columns columns) const {
        const int shift = shift_of(phase);
        for (int i = (int)threadIdx.x; i < SGB_RADIX * COPIES; i += THREADS)
            shared.halves[0][i / COPIES][i % COPIES] = shared.halves[1][i / COPIES][i % COPIES] = 0;
        __syncthreads();
        for_each(columns, (int)threadIdx.x, THREADS, [&](float x) {
            const uint32_t rank = sgb_rank_of(x);
            if (rank >= state.least_rank && sgb_is_candidate(&state.selection, shift, rank))
                add_to_bin((rank >> shift) % SGB_RADIX,
                           phase >= SGB_BY_WEIGHT ? sgb_token_weight(&own, state.largest, x) : 1);
        });
        __syncthreads();
        if (threadIdx.x < SGB_RADIX) {
            uint64_t sum = 0;
#pragma unroll 4
            for (uint32_t i = 0; i < COPIES; i++) { // from another bank in each lane
                const uint32_t copy = (i + threadIdx.x / 2) % COPIES;
                sum += shared.halves[0][threadIdx.x][copy] +
                       ((uint64_t)shared.halves[1][threadIdx.x][copy] << 32);
            }
            shared.sums[threadIdx.x] = sum;
        }
    }

    SGB_METHOD void take(int phase, Columns columns) const {
        if (selects(phase)) {
            fill_bins(phase, columns);
        } else {
            const uint64_t result = phase == SGB_WEIGH ? warp_sum(weigh(columns)) : highest_rank(columns);
            if (threadIdx.x == 0)
                shared.sums[0] = result;
        }
        __syncthreads();
    }

    // One warp goes down the bins, with eight in each lane.
    SGB_METHOD void select_byte(int phase) const {
        uint32_t byte = SGB_RADIX - 1 - 8 * lane_index();
        uint64_t sum = 0;
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            sum += shared.sums[byte - (i + lane_index() / 2) % 8];
        const uint64_t running = running_sum(sum), total = __shfl_sync(~0U, running, 31);
        uint64_t wanted = phase == SGB_BY_COUNT    ? own.top_k
                          : phase == SGB_BY_WEIGHT ? sgb_kept_weight(&own, total)
                                                   : state.selection.wanted;
        if (running - sum < wanted && wanted <= running) {
#pragma unroll 1
            for (wanted -= running - sum; shared.sums[byte] < wanted; byte--)
                wanted -= shared.sums[byte];
            shared.selection = {state.selection.rank | byte << shift_of(phase), wanted};
        }
    }

    // From the whole row's result of that phase.
    SGB_METHOD void learn(int phase) {
        if (phase == SGB_FIND_LARGEST) {
            const uint32_t rank = (uint32_t)shared.sums[0];
            state.largest = sgb_from_bits(rank >> 31 ? rank ^ 1U << 31 : ~rank);
        } else if (selects(phase)) {
            if (threadIdx.x < 32)
                select_byte(phase);
            __syncthreads();
            state.selection = shared.selection;
            if (shift_of(phase) == 32 - 8 * sgb_rank_bytes(args.logits.type)) {
                state.least_rank = state.selection.rank;
                state.selection.rank = 0;
            }
        }
    }

    // Each lane has the weight of one of the row's parts.
    SGB_METHOD int draw(uint64_t weight, int parts) const {
        Columns columns = {0, args.vocabulary};
        uint64_t drawn = sgb_drawn_weight(&args, &own, blockIdx.x, warp_sum(weight));
#pragma unroll 1
        for (;; weight = weigh(columns), parts = WARPS) {
            const uint64_t running = running_sum(weight);
            const int part = __popc(__ballot_sync(~0U, running <= drawn));
            drawn -= __shfl_sync(~0U, running - weight, part);
            columns = columns.part(part, parts);
            if (columns.end - columns.first <= 1)
                return columns.first;
        }
    }

    SGB_METHOD uint64_t &left_sum(uint64_t base, int part, uint32_t i) const {
        return global_at<uint64_t>(base + blockIdx.x * sgb_left_bytes(args.parts) + sgb_left_bytes(part) +
                                   8ULL * i);
    }

    SGB_METHOD SgbSampleState &left_state(uint64_t base) const {
        return global_at<SgbSampleState>(base + blockIdx.x * sgb_left_bytes(args.parts));
    }

    // Joins the results that the parts have left.
    SGB_METHOD void collect(int phase) const {
        if (threadIdx.x < (selects(phase) ? SGB_RADIX : 1)) {
            uint64_t whole = 0;
#pragma unroll 8
            for (int part = 0; part < args.parts; part++) {
                const uint64_t each = left_sum(args.left, part, threadIdx.x);
                whole = selects(phase) ? whole + each : sgb_max(whole, each);
            }
            shared.sums[threadIdx.x] = whole;
        }
        __syncthreads();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    SGB_KERNEL(const __grid_constant__ SgbSampleArgs args) {
    const bool shares = args.parts > 1;
    const Columns columns = Columns{0, args.vocabulary}.part((int)blockIdx.y, args.parts);
    pdl_wait();
    Row row = {args, shared_at<Shared>(shared_start()), sgb_address(&args.logits, 0, blockIdx.x, 0),
               sgb_sampling_of(&args, blockIdx.x)};
    if (shares && args.phase != SGB_FIND_LARGEST) {
        row.state = row.left_state(args.left);
        if (args.last_phase != SGB_WEIGH && row.has_phase(args.last_phase)) {
            row.collect(args.last_phase);
            row.learn(args.last_phase);
        }
    }
#pragma unroll 1
    for (int phase = args.phase; phase < (shares ? sgb_min<int>(args.phase + 1, SGB_DRAW) : SGB_WEIGH);
         phase++) {
        if (!row.has_phase(phase))
            continue;
        row.take(phase, columns);
        if (!shares)
            row.learn(phase);
        else if (threadIdx.x < (selects(phase) ? SGB_RADIX : 1))
            row.left_sum(args.leaves, (int)blockIdx.y, threadIdx.x) = row.shared.sums[threadIdx.x];
    }
    if (shares && args.phase != SGB_DRAW) {
        if (threadIdx.x == 0 && blockIdx.y == 0)
            row.left_state(args.leaves) = row.state;
        return;
    }
    int token = -1;
    if (row.has_phase(SGB_DRAW)) {
        const uint64_t weight = !shares ? row.weigh(columns)
                                : (int)lane_index() < args.parts
                                    ? row.left_sum(args.left, (int)lane_index(), 0)
                                    : 0;
        token = row.draw(weight, shares ? args.parts : WARPS);
    }
    if (threadIdx.x == 0)
        global_at<int64_t>(args.tokens + 8ULL * blockIdx.x) = token;
}
