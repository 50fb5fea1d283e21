// A convolution as an implicit GEMM, on any GPU from sm_80. A block takes 128 rows and SGB_COLUMNS columns,
// and a warp 16 of the rows. All threads fill the stages, through tables of places that they compute every
// four steps.
#include "arch/mma.cuh"
#include "convolution/places.cuh"
#if SGB_HAS_WGMMA
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"
#endif

constexpr int RESULT = SGB_RESULT, COLUMNS = SGB_COLUMNS, STAGES = SGB_STAGES, STEP = SGB_IMPLICIT_STEP;
constexpr int THREADS = SGB_IMPLICIT_THREADS, ROWS = SGB_IMPLICIT_ROWS, BATCHED = THREADS / STEP;
constexpr int A_BYTES = 2 * ATOM_BYTES, STAGE_BYTES = A_BYTES + COLUMNS / 64 * ATOM_BYTES;
constexpr int A_ARRAY = RESULT == SGB_TO_IMAGES ? SGB_TO_MAPS : SGB_TO_IMAGES;
constexpr int B_ARRAY = RESULT == SGB_TO_WEIGHT ? SGB_TO_MAPS : SGB_TO_WEIGHT;
constexpr bool A_K_MAJOR = RESULT != SGB_TO_WEIGHT, B_K_MAJOR = RESULT == SGB_TO_MAPS;
static_assert(STAGES * STAGE_BYTES + SGB_IMPLICIT_PLACE_BYTES == SGB_SHARED_BYTES,
              "the planner must reserve them");

using Chains = float[COLUMNS / 2];

// Tables of places. Operand 0 is A.
SGB_INLINE uint32_t own_places(int operand) {
    return shared_start() + STAGES * STAGE_BYTES + operand * 8 * ROWS;
}
SGB_INLINE uint32_t term_places(int operand, int step) {
    return own_places(2) + 8 * (operand * 2 * THREADS + step % (2 * BATCHED) * STEP);
}

SGB_INLINE int lane_row() {
    return (int)(threadIdx.x / 32 * 16 + lane_index() / 4);
}
SGB_INLINE int lane_column(int i) {
    return i / 4 * 8 + (int)lane_index() % 4 * 2 + i % 2;
}

#if SGB_HAS_WGMMA
SGB_INLINE void start_multiplying(Chains &chains, uint32_t stage, bool continues) {
    const uint64_t a = matrix_descriptor<128>(stage + warp_index() / 4 * ATOM_BYTES,
                                              A_K_MAJOR ? 16 : ATOM_BYTES),
                   b = matrix_descriptor<128>(stage + A_BYTES, B_K_MAJOR ? 16 : ATOM_BYTES);
    settle(chains);
    begin_wgmma();
#pragma unroll
    for (int term = 0; term < STEP; term += 16)
        wgmma<SGB_TYPE, A_K_MAJOR ? SGB_K_MAJOR : SGB_MN_MAJOR, B_K_MAJOR ? SGB_K_MAJOR : SGB_MN_MAJOR>(
            chains, moved_descriptor(a, term * (A_K_MAJOR ? 2 : 128)),
            moved_descriptor(b, term * (B_K_MAJOR ? 2 : 128)), continues || term);
    commit_wgmma();
}

SGB_INLINE void finish_multiplying(Chains &chains) {
    await_wgmma<0>();
    settle(chains);
}
#else
// A lane names a row of the 8 x 8 matrix whose corner is at this index and term.
template <bool K_MAJOR>
SGB_INLINE void read(uint32_t *words, uint32_t tile, int index, int term) {
    const int row = (int)lane_index() % 8;
    read_matrices<Terms<K_MAJOR>, 4>(
        words, tile + (K_MAJOR ? swizzled<128>(index + row, 2 * term)
                               : index / 64 * ATOM_BYTES + swizzled<128>(term + row, index % 64 * 2)));
}

SGB_INLINE void start_multiplying(Chains &chains, uint32_t stage, bool continues) {
#pragma unroll
    for (float &chain : chains)
        chain = continues ? chain : 0.0F;
#pragma unroll
    for (int term = 0; term < STEP; term += 16) {
        uint32_t a[4], b[4];
        read<A_K_MAJOR>(a, stage, (int)(threadIdx.x / 32 * 16 + odd_eight()), term + (int)upper_eight());
#pragma unroll
        for (int column = 0; column < COLUMNS; column += 16) {
            read<B_K_MAJOR>(b, stage + A_BYTES, column + (int)upper_eight(), term + (int)odd_eight());
            mma_16x8x16<SGB_TYPE>(chains + column / 2, a, b);
            mma_16x8x16<SGB_TYPE>(chains + column / 2 + 4, a, b + 2);
        }
    }
}

SGB_INLINE void finish_multiplying(Chains &) {}
#endif

// The taps of one axis that reach a phase.
struct Reach {
    int phase, first, count;
};

struct Tile {
    const SgbImplicitArgs &args;
    const SgbConvolutionArgs &convolution = args.convolution;
    int top, left, group, part; // the last is a phase or a segment
    int steps;
    Reach reaches[3];
    SgbSegment segment;

    SGB_METHOD explicit Tile(const SgbImplicitArgs &given) : args(given) {
        uint32_t number = blockIdx.x;
        left = COLUMNS * sgb_take_digit(&number, &args.column_tiles);
        top = ROWS * sgb_take_digit(&number, &args.row_tiles);
        group = sgb_take_digit(&number, &convolution.groups);
        part = (int)number;
        if constexpr (RESULT == SGB_TO_MAPS) {
            steps = ceil_div((int)(convolution.channels.value * args.taps.value), STEP);
        } else if constexpr (RESULT == SGB_TO_WEIGHT) {
            segment = sgb_weight_segment(&convolution, args.first_segment + part);
            steps = ceil_div(segment.count, STEP);
        } else {
            steps = (int)args.filter_steps.value;
#pragma unroll
            for (int i = 2; i >= 0; i--) {
                reaches[i] = reach_of(i, sgb_take_digit(&number, &convolution.axes[i].stride));
                steps *= reaches[i].count;
            }
        }
    }

    SGB_METHOD Reach reach_of(int i, int phase) const {
        const SgbAxis &axis = convolution.axes[i];
        const int taps = (int)axis.taps.value, period = args.axes[i].period;
        if (axis.stride.value == 1)
            return {0, 0, taps};
#pragma unroll 1
        for (int tap = 0; tap < sgb_min(taps, period); tap++)
            if ((phase + axis.padding - tap * axis.dilation) % (int)axis.stride.value == 0)
                return {phase, tap, ceil_div(taps - tap, period)};
        return {phase, 0, 0};
    }

    SGB_METHOD uint32_t count_columns() const {
        return (RESULT == SGB_TO_IMAGES ? convolution.channels : convolution.filters).value;
    }

    SGB_METHOD Place column_place(int index, uint32_t kind, int stride) const {
        return within((uint32_t)(left + index) < count_columns(), kind,
                      (int)((uint32_t)(left + index) * stride));
    }

    // Of a row of A, or with `of_result` of the result.
    SGB_METHOD Place row_place(int index, bool of_result) const {
        if constexpr (RESULT == SGB_TO_WEIGHT)
            return Element(args, top + index).in_window;
        const Point point = position_of(args, top + index);
        bool exists = top + index < args.positions;
        if constexpr (RESULT == SGB_TO_MAPS)
            return of_result ? within(exists, OF_ROW, offset_of<SGB_TO_MAPS>(args, point))
                             : window_of(args, exists, point);
        Point own = point;
        uint32_t missed = 0;
#pragma unroll
        for (int i = 0; i < 3; i++) {
            const SgbAxis &axis = convolution.axes[i];
            own.at[i] = point.at[i] * (int)axis.stride.value + reaches[i].phase;
            exists &= sgb_is_inside(&axis, own.at[i]);
            const int moved = own.at[i] + axis.padding;
            missed |= taps_outside(args, i, moved - (int)((axis.map.value - 1) * axis.stride.value), moved);
        }
        return of_result ? within(exists, OF_ROW, offset_of<SGB_TO_IMAGES>(args, own))
                         : within(exists, OF_ROW, offset_of<SGB_TO_MAPS>(args, point), missed);
    }

    // Of a filter under one of the taps that reach the phase.
    SGB_METHOD void place_filter(uint32_t term, Place &a, Place &b) const {
        uint32_t number = term / STEP, flags = 0;
        const uint32_t filter = STEP * sgb_take_digit(&number, &args.filter_steps) + term % STEP;
        Point tap = {(int)filter}, distance = {};
#pragma unroll
        for (int i = 2; i >= 0; i--) {
            const SgbAxis &axis = convolution.axes[i];
            tap.at[i] = reaches[i].first;
            if (reaches[i].count > 1) {
                tap.at[i] += (int)(number % reaches[i].count) * args.axes[i].period;
                number /= reaches[i].count;
            }
            const int moved = reaches[i].phase + axis.padding - tap.at[i] * axis.dilation;
            const int size = (int)sgb_divide(moved < 0 ? -moved : moved, &axis.stride);
            distance.at[i] = moved < 0 ? -size : size;
            flags |= flag_of(args, i, tap.at[i]);
        }
        const bool exists = filter < convolution.filters.value;
        a = within(exists, OF_COLUMN,
                   (int)(filter * args.arrays[SGB_TO_MAPS].channel + offset_of<SGB_TO_MAPS>(args, distance)),
                   flags);
        b = within(exists, OF_ROW, offset_of<SGB_TO_WEIGHT>(args, tap));
    }

    // For four steps, from this one.
    SGB_METHOD void place_terms(int step) const {
        const int term = step * STEP + (int)threadIdx.x;
        Place a, b;
        if (term >= steps * STEP)
            return;
        if constexpr (RESULT == SGB_TO_MAPS) {
            const Element element(args, term);
            a = element.in_window, b = element.in_filter;
        } else if constexpr (RESULT == SGB_TO_WEIGHT) {
            const Point point = position_of(args, segment.first + term);
            a = window_of(args, term < segment.count, point);
            b = within(term < segment.count, OF_ROW, offset_of<SGB_TO_MAPS>(args, point));
        } else {
            place_filter(term, a, b);
        }
        shared_at<Place>(term_places(0, step) + 8 * threadIdx.x) = a;
        shared_at<Place>(term_places(1, step) + 8 * threadIdx.x) = b;
    }

    SGB_METHOD uint64_t start_of(int array) const {
        return args.arrays[array].base + 2ULL * group * args.arrays[array].group;
    }

    template <bool K_MAJOR, int EXTENT>
    SGB_METHOD void load(int operand, int array, int step) const {
        const uint32_t own = own_places(operand), terms = term_places(operand, step);
        Atoms<K_MAJOR ? EXTENT / 64 : 1, K_MAJOR ? 1 : EXTENT / 64>{
            start_of(array), args.arrays[array],
            shared_start() + step % STAGES * STAGE_BYTES + operand * A_BYTES, K_MAJOR ? own : terms,
            K_MAJOR ? terms : own}
            .load();
    }

    SGB_METHOD void load_step(int step) const {
        if (step < steps) {
            load<A_K_MAJOR, ROWS>(0, A_ARRAY, step); // first, since single elements are waited for
            load<B_K_MAJOR, COLUMNS>(1, B_ARRAY, step);
        }
        commit_copies();
        if (step % BATCHED == BATCHED - 1)
            place_terms(step + 1);
    }

    // A tap that does not reach a position adds nothing to it, even if its weights are not finite.
    SGB_METHOD void add_tap(Chains &totals, const Chains &chains, int step) const {
        const uint32_t tap = shared_at<const Place>(term_places(0, step)).flags;
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (!(shared_at<const Place>(own_places(0) + 8 * (lane_row() + 8 * half)).flags & tap))
#pragma unroll
                for (int i = 0; i < COLUMNS / 4; i++)
                    totals[i / 2 * 4 + 2 * half + i % 2] += chains[i / 2 * 4 + 2 * half + i % 2];
    }

    SGB_METHOD void store_partials(const Chains &chains) const {
        const int64_t rows = (int64_t)convolution.channels.value * args.taps.value;
        const int64_t first = ((int64_t)part * convolution.groups.value + group) * count_columns() + left;
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; i++)
            if (const int row = top + lane_row() + i / 2 % 2 * 8;
                row < rows && (uint32_t)(left + lane_column(i)) < count_columns())
                global_at<float>(args.partials + 4 * ((first + lane_column(i)) * rows + row)) = chains[i];
    }

    // Through the stages, and with the result's places in the tables of the operands'.
    SGB_METHOD void store(Chains &sums) const {
        const int index = (int)threadIdx.x % ROWS;
        if (convolution.bias)
#pragma unroll
            for (int i = 0; i < COLUMNS / 2; i++) {
                const uint32_t column = sgb_min<uint32_t>(left + lane_column(i), count_columns() - 1);
                sums[i] += sgb_load(SGB_TYPE, convolution.bias + 2ULL * (group * count_columns() + column));
            }
        __syncthreads();
        shared_at<Place>(own_places(0) + 8 * threadIdx.x) =
            threadIdx.x < ROWS ? row_place(index, true)
                               : column_place(index, OF_COLUMN, args.arrays[RESULT].channel);
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; i += 2)
            shared_at<uint32_t>(shared_start() + i / 32 * A_BYTES +
                                swizzled<128>(lane_row() + i / 2 % 2 * 8, lane_column(i % 32) * 2)) =
                round_pair<SGB_TYPE>(sums[i], sums[i + 1]);
        __syncthreads();
#pragma unroll 1
        for (int across = 0; across < COLUMNS / 64; across++)
            Atoms<2, 1>{start_of(RESULT), args.arrays[RESULT], shared_start() + across * A_BYTES,
                        own_places(0), own_places(1) + across * 8 * 64}
                .store();
    }

    SGB_METHOD void run() const {
        const SgbArray &b = args.arrays[B_ARRAY];
        const int index = (int)threadIdx.x % ROWS;
        shared_at<Place>(own_places(0) + 8 * threadIdx.x) =
            threadIdx.x < ROWS
                ? row_place(index, false)
                : column_place(index, B_K_MAJOR ? OF_ROW : OF_COLUMN, B_K_MAJOR ? b.entry : b.channel);
        place_terms(0);
        __syncthreads();
        pdl_wait();
        Chains chains = {}, totals = {};
#pragma unroll 1
        for (int step = 0; step < STAGES - 1; step++)
            load_step(step);
#pragma unroll 1
        for (int step = 0, in_tap = 0; step < steps; step++) {
            await_copies<STAGES - 2>();
#if SGB_HAS_WGMMA
            fence_for_tma();
#endif
            __syncthreads();
            start_multiplying(chains, shared_start() + step % STAGES * STAGE_BYTES,
                              RESULT != SGB_TO_IMAGES || in_tap);
            load_step(step + STAGES - 1);
            finish_multiplying(chains);
            if (RESULT == SGB_TO_IMAGES && ++in_tap == (int)args.filter_steps.value) {
                add_tap(totals, chains, step);
                in_tap = 0;
            }
        }
        if constexpr (RESULT == SGB_TO_WEIGHT)
            store_partials(chains);
        else
            store(RESULT == SGB_TO_IMAGES ? totals : chains);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    SGB_KERNEL(const __grid_constant__ SgbImplicitArgs args) {
    Tile(args).run();
}
