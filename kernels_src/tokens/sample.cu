// Draws a token. A block of 32 warps takes a row through all phases, or a part of one through a single phase.
// Its atomics add integers, so their order cannot show.
#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "tokens/args.h"

constexpr int WARPS = 32, THREADS = 32 * WARPS;
constexpr int COPIES = 16; // of each bin, so that lanes seldom meet

// A phase leaves its results in `sums`: a weight for each value of a byte or for each warp, or else a rank.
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

SGB_INLINE uint32_t count_results(int phase) {
    return selects(phase) ? SGB_RADIX : phase == SGB_WEIGH ? WARPS : 1;
}

// The number whose rank that is, apart from the bits below `shift`. Those are zeros in the number.
SGB_INLINE float logit_of(uint32_t rank, int shift) {
    return sgb_from_bits((rank >> 31 ? rank ^ 1U << 31 : ~rank) >> shift << shift);
}

struct Ranks {
    uint32_t least, most;

    SGB_METHOD bool has(uint32_t rank) const { return rank - least <= most - least; }
};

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

    SGB_METHOD bool is_last_byte(int phase) const {
        return shift_of(phase) == 32 - 8 * sgb_rank_bytes(args.logits.type);
    }

    // Calls body(logits) for the runs of the columns that fall to one of so many threads. A short run is
    // filled up with minus infinity, which weighs nothing and outranks nothing.
    template <class Body>
    SGB_METHOD void for_each_run(Columns columns, int thread, int threads, Body body) const {
        const int size = sgb_type_size(args.logits.type);
#pragma unroll 1
        for (int first = columns.first + 8 * thread; first < columns.end; first += 8 * threads) {
            const int count = columns.end - first;
            Floats logits;
            load_eight(args.logits.type, start + (int64_t)first * size, size, count, logits);
            if (count < 8) {
#pragma unroll
                for (int i = 1; i < 8; i++)
                    logits[i] = i < count ? logits[i] : -SGB_INFINITY;
            }
            body(logits);
        }
    }

    // Calls body(rank, weight) for a run's logits, four at a time, unless none of them has a rank in the
    // range. Those outside it weigh nothing.
    template <class Body>
    SGB_METHOD void for_each_weight(const Floats &logits, Ranks range, Body body) const {
#pragma unroll
        for (int first = 0; first < 8; first += 4) {
            uint32_t ranks[4];
            float logs[4];
            bool has_any = false;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                ranks[i] = sgb_rank_of(logits[first + i]);
                has_any |= range.has(ranks[i]);
            }
            const auto take_logs = [&](float temperature) {
#pragma unroll
                for (int i = 0; i < 4; i++)
                    logs[i] = sgb_log_weight(temperature, state.largest, logits[first + i]);
            };
            if (!has_any)
                continue;
            if (own.temperature == 1.0F)
                take_logs(1.0F); // which needs no division
            else
                take_logs(own.temperature);
#pragma unroll
            for (int i = 0; i < 4; i++)
                body(ranks[i], sgb_weight_from(range.has(ranks[i]) ? logs[i] : -SGB_INFINITY));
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
        float largest = -SGB_INFINITY;
        for_each_run(columns, (int)threadIdx.x, THREADS, [&](const Floats &logits) {
#pragma unroll
            for (const float x : logits)
                largest = fmaxf(largest, fminf(x, SGB_INFINITY));
        });
        const uint32_t rank = sgb_rank_of(largest);
        return __reduce_max_sync(~0U, (uint32_t)exchange(__reduce_max_sync(~0U, rank)));
    }

    // Cuts the columns into a part for each warp, and gives each lane one part's weight.
    SGB_METHOD uint64_t weigh(Columns columns) const {
        uint64_t sum = 0;
        for_each_run(columns.part((int)threadIdx.x / 32, WARPS), (int)lane_index(), 32,
                     [&](const Floats &logits) {
                         for_each_weight(logits, {state.least_rank, ~0U},
                                         [&](uint32_t, uint64_t weight) { sum += weight; });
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
        const Ranks candidates = {sgb_max(state.selection.rank, state.least_rank),
                                  state.selection.rank | ~0U >> (24 - shift)};
        // The logits in a bin of the last byte are equal, so they are counted and then weighed once.
        const bool weighs_each = phase >= SGB_BY_WEIGHT && !is_last_byte(phase);
        for_each_run(columns, (int)threadIdx.x, THREADS, [&](const Floats &logits) {
            if (weighs_each) {
                for_each_weight(logits, candidates, [&](uint32_t rank, uint64_t weight) {
                    add_to_bin((rank >> shift) % SGB_RADIX, weight);
                });
                return;
            }
#pragma unroll
            for (const float x : logits)
                if (const uint32_t rank = sgb_rank_of(x); candidates.has(rank))
                    atomicAdd(&shared.halves[0][(rank >> shift) % SGB_RADIX][threadIdx.x % COPIES], 1U);
        });
        __syncthreads();
        if (threadIdx.x < SGB_RADIX) {
            uint64_t sum = 0;
#pragma unroll 4
            for (uint32_t i = 0; i < COPIES; i++) { // from another bank in each lane
                const uint32_t copy = (i + threadIdx.x * COPIES / 32) % COPIES;
                sum += shared.halves[0][threadIdx.x][copy] +
                       ((uint64_t)shared.halves[1][threadIdx.x][copy] << 32);
            }
            if (sum && phase >= SGB_BY_WEIGHT && !weighs_each)
                sum *= sgb_token_weight(&own, state.largest,
                                        logit_of(state.selection.rank | threadIdx.x << shift, shift));
            shared.sums[threadIdx.x] = sum;
        }
    }

    SGB_METHOD void take(int phase, Columns columns) const {
        if (selects(phase)) {
            fill_bins(phase, columns);
        } else {
            const uint64_t result = phase == SGB_WEIGH ? weigh(columns) : highest_rank(columns);
            if (threadIdx.x < WARPS)
                shared.sums[threadIdx.x] = result;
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
            state.largest = logit_of((uint32_t)shared.sums[0], 0);
        } else if (selects(phase)) {
            if (threadIdx.x < 32)
                select_byte(phase);
            __syncthreads();
            state.selection = shared.selection;
            if (is_last_byte(phase)) {
                state.least_rank = state.selection.rank;
                state.selection.rank = 0;
            }
        }
    }

    // Narrows the columns down to one. At each level, a lane has the weight of one of their parts. Blocks
    // that shared the row have left those of two levels: their own, and their warps'.
    SGB_METHOD int draw() const {
        Columns columns = {0, args.vocabulary};
        const int warp = (int)threadIdx.x / 32;
        bool is_left = args.parts > 1;
        uint64_t weight =
            is_left ? exchange(warp_sum(warp < args.parts ? left_sum(args.left, warp, lane_index()) : 0))
                    : weigh(columns);
        uint64_t drawn = sgb_drawn_weight(&args, &own, blockIdx.x, warp_sum(weight));
#pragma unroll 1
        for (;; is_left = false) {
            const uint64_t running = running_sum(weight);
            const int part = __popc(__ballot_sync(~0U, running <= drawn));
            drawn -= __shfl_sync(~0U, running - weight, part);
            columns = columns.part(part, is_left ? args.parts : WARPS);
            if (columns.end - columns.first <= 1)
                return columns.first;
            weight = is_left ? left_sum(args.left, part, lane_index()) : weigh(columns);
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
        if (threadIdx.x < count_results(phase)) {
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
        else if (threadIdx.x < count_results(phase))
            row.left_sum(args.leaves, (int)blockIdx.y, threadIdx.x) = row.shared.sums[threadIdx.x];
    }
    if (shares && args.phase != SGB_DRAW) {
        if (threadIdx.x == 0 && blockIdx.y == 0)
            row.left_state(args.leaves) = row.state;
        return;
    }
    const int token = row.has_phase(SGB_DRAW) ? row.draw() : -1;
    if (threadIdx.x == 0)
        global_at<int64_t>(args.tokens + 8ULL * blockIdx.x) = token;
}
