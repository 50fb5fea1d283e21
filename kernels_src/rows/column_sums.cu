// Sums, means and a norm's weight gradient down the middle dimension of x[rows, length, inner], in the rows'
// order. Threads lie side by side along the outputs. Those above one another share an output, with 8
// accumulators each. Accumulators that get no element would add nothing, so a short sum has fewer than 32
// threads.
#include "rows/folds.cuh"

constexpr int OWN = SGB_ROW_LANES / 32;

template <int OPERATION, int TYPE>
SGB_INLINE float sum_own(const SgbRowArgs &args, int64_t output) {
    constexpr int SIZE = TYPE == SGB_TYPE_F32 ? 4 : 2;
    const int64_t row = output / args.inner, start = output + row * (args.length - 1) * args.inner;
    float own[OWN] = {};
#pragma unroll 1
    for (int64_t first = threadIdx.y; first < args.length; first += OWN * blockDim.y) {
        SgbRowElement elements[OWN];
        SgbRowState states[OWN];
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const int64_t index = sgb_min<int64_t>(first + i * blockDim.y, args.length - 1),
                          byte = (start + index * args.inner) * SIZE;
            elements[i] = {sgb_load(TYPE, args.x + byte),
                           OPERATION == SGB_SUM ? 0.0F : sgb_load(TYPE, args.grad + byte), 1.0F};
            states[i] = sgb_row_start(OPERATION, &args, index);
        }
#pragma unroll
        for (int i = 0; i < OWN; i++)
            if (first + i * blockDim.y < args.length)
                own[i] = sgb_row_take(OPERATION, 0, &states[i], elements[i], own[i]);
    }
    return fold_own(own, Add());
}

extern "C" __global__ void __launch_bounds__(512, 1) SGB_KERNEL(const __grid_constant__ SgbRowArgs args) {
    float *const sum = &shared_at<float>(shared_start()) + threadIdx.y * blockDim.x + threadIdx.x;
    const int64_t outputs = args.rows * args.inner;
    pdl_wait();
#pragma unroll 1
    for (int64_t first = (int64_t)blockIdx.x * blockDim.x; first < outputs;
         first += (int64_t)gridDim.x * blockDim.x) {
        const int64_t output = sgb_min<int64_t>(first + threadIdx.x, outputs - 1);
        with_type(args.type, [&](auto type) {
            *sum = args.operation == SGB_WEIGHT_GRADIENT
                       ? sum_own<SGB_WEIGHT_GRADIENT, type.value>(args, output)
                       : sum_own<SGB_SUM, type.value>(args, output);
        });
        for (uint32_t half = blockDim.y / 2; half > 0; half /= 2) {
            __syncthreads();
            if (threadIdx.y < half)
                *sum += sum[half * blockDim.x];
        }
        if (threadIdx.y == 0 && first + threadIdx.x < outputs)
            sgb_row_store(&args, output, args.operation == SGB_MEAN ? *sum / (float)args.length : *sum);
        __syncthreads();
    }
}
