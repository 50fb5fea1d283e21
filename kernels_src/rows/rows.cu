// The row operations from SGB_FIRST_OPERATION to SGB_LAST_OPERATION, on contiguous rows of SGB_TYPE.
// SGB_TEAM threads take a row: a warp, with 8 accumulators in each lane, or a block, with one in each thread.
// Later passes read the row again from the cache.
#include "rows/folds.cuh"

constexpr int OWN = SGB_ROW_LANES / SGB_TEAM, BATCH = 8, SIZE = SGB_TYPE == SGB_TYPE_F32 ? 4 : 2;

template <int OPERATION>
struct Row {
    static constexpr bool NORM = OPERATION % SGB_SUM_BACK == SGB_RMS || OPERATION % SGB_SUM_BACK == SGB_LAYER;
    static constexpr bool HAS_X = OPERATION != SGB_SUM_BACK && OPERATION != SGB_MEAN_BACK,
                          HAS_GRAD = HAS_X && OPERATION >= SGB_SUM_BACK;
    const SgbRowArgs &args;
    int64_t row;

    // Calls body(first column, columns from there on, elements) for each batch of a thread's columns, in
    // order.
    template <class Body>
    SGB_METHOD void for_elements(Body body) const {
#pragma unroll 1
        for (int64_t first = threadIdx.x % SGB_TEAM; first < args.length; first += BATCH * SGB_TEAM) {
            const int left = clamped(args.length - first, BATCH * SGB_TEAM);
            const int64_t byte = (row * args.length + first) * SIZE;
            Packed<SGB_TYPE, 1> x[BATCH] = {}, grad[BATCH] = {};
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (HAS_X && i * SGB_TEAM < left)
                    x[i] = global_at<const Packed<SGB_TYPE, 1>>(args.x + byte + i * SGB_TEAM * SIZE);
                if (HAS_GRAD && i * SGB_TEAM < left)
                    grad[i] = global_at<const Packed<SGB_TYPE, 1>>(args.grad + byte + i * SGB_TEAM * SIZE);
            }
            float weights[BATCH];
            load_parameters(weights, NORM ? args.weight : 0, first, left, 1.0F);
            SgbRowElement elements[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                elements[i] = {x[i][0], grad[i][0], weights[i]};
            body(first, left, elements);
        }
    }

    SGB_METHOD void load_parameters(float (&to)[BATCH], uint64_t base, int64_t first, int left,
                                    float otherwise) const {
#pragma unroll
        for (float &value : to)
            value = otherwise;
        if (base)
            with_type(args.parameter_type, [&](auto type) {
#pragma unroll
                for (int i = 0; i < BATCH; i++)
                    to[i] = sgb_load(type.value, base + (first + (i * SGB_TEAM < left ? i * SGB_TEAM : 0)) *
                                                            sgb_type_size(type.value));
            });
    }

    template <int PASS>
    SGB_METHOD void reduce(SgbRowState &state) const {
        const bool maximum = sgb_row_finds_maximum(OPERATION, PASS);
        float own[SGB_ROW_LANES / 32];
#pragma unroll
        for (float &accumulator : own)
            accumulator = maximum ? -SGB_INFINITY : 0.0F;
        for_elements([&](int64_t, int left, const SgbRowElement *elements) {
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const float taken = sgb_row_take(OPERATION, PASS, &state, elements[i], own[i % OWN]);
                own[i % OWN] = i * SGB_TEAM < left ? taken : own[i % OWN];
            }
        });
        if constexpr (OWN == 1) {
            float *all = &shared_at<float>(shared_start());
            __syncthreads();
            all[threadIdx.x] = own[0];
            __syncthreads();
#pragma unroll
            for (int i = 0; i < SGB_ROW_LANES / 32; i++)
                own[i] = all[lane_index() + 32 * i];
        }
        sgb_row_end_pass(OPERATION, PASS, &args,
                         fold_warp(own, [&](float a, float b) { return maximum ? sgb_fmax(a, b) : a + b; }),
                         &state);
    }

    SGB_METHOD void run() const {
        SgbRowState state = sgb_row_start(OPERATION, &args, row);
        if (sgb_row_passes(OPERATION) > 0)
            reduce<0>(state);
        if (sgb_row_passes(OPERATION) > 1)
            reduce<1>(state);
        if (threadIdx.x % SGB_TEAM == 0)
            sgb_row_store_once(OPERATION, &args, row, &state);
        if (OPERATION > SGB_MEAN)
            for_elements([&](int64_t first, int left, const SgbRowElement *elements) {
                float values[BATCH];
                load_parameters(values, OPERATION == SGB_LAYER ? args.bias : 0, first, left, 0.0F);
#pragma unroll
                for (int i = 0; i < BATCH; i++)
                    values[i] = sgb_row_result(OPERATION, &args, &state, elements[i], values[i]);
                with_type(args.out_type, [&](auto type) {
                    const uint64_t to = args.out + (row * args.length + first) * sgb_type_size(type.value);
#pragma unroll
                    for (int i = 0; i < BATCH; i++)
                        if (i * SGB_TEAM < left)
                            sgb_store(type.value, to + i * SGB_TEAM * sgb_type_size(type.value), values[i]);
                });
            });
    }
};

template <int OPERATION>
SGB_INLINE void run_rows(const SgbRowArgs &args) {
    constexpr int TEAMS = SGB_ROW_LANES / SGB_TEAM;
    if (args.operation == OPERATION) {
#pragma unroll 1
        for (int64_t row = (int64_t)blockIdx.x * TEAMS + threadIdx.x / SGB_TEAM; row < args.rows;
             row += (int64_t)gridDim.x * TEAMS)
            Row<OPERATION>{args, row}.run();
    } else if constexpr (OPERATION != SGB_LAST_OPERATION) {
        run_rows<OPERATION + 1>(args);
    }
}

extern "C" __global__ void __launch_bounds__(SGB_ROW_LANES, 3)
    SGB_KERNEL(const __grid_constant__ SgbRowArgs args) {
    pdl_wait();
    run_rows<SGB_FIRST_OPERATION>(args);
}
