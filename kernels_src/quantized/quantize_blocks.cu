// Turns values of any type and alignment into E4M3 codes, with a scale for each block of 128 x 128. The
// threads of a block hold one of those, with a run of eight from each of several rows.
#include "common/runs.cuh"
#include "quantized/encoding.cuh"

constexpr int RUN = 8, THREADS = 512, ACROSS = SGB_FP8_BLOCK / RUN, DOWN = THREADS / ACROSS,
              RUNS = SGB_FP8_BLOCK / DOWN;

template <int TYPE>
SGB_INLINE void quantize_block(const SgbCodingArgs &args, int64_t row, int64_t column) {
    const SgbCodes &matrix = args.matrix;
    const auto count = [&](int i) {
        return row + DOWN * i < matrix.rows ? clamped(matrix.columns - column, RUN) : 0;
    };
    ElementRun<TYPE, RUN> runs[RUNS];
    float values[RUNS * RUN];
#pragma unroll
    for (int i = 0; i < RUNS; i++)
        runs[i].load(sgb_address(&args.values, 0, row + DOWN * i, column), count(i));
#pragma unroll
    for (int i = 0; i < RUNS * RUN; i++)
        values[i] = runs[i / RUN][i % RUN];
    const float scale = sgb_scale_for(SGB_CODE_E4M3, largest_of_block(largest_of(values, 0.0F)));
    if (threadIdx.x == 0)
        global_at<float>(sgb_scale_address(&matrix, row, column)) = scale;
    divide(values, scale);
#pragma unroll
    for (int i = 0; i < RUNS; i++)
        store_bytes(matrix.codes + (row + DOWN * i) * matrix.pitch + column, encode_run(values + RUN * i),
                    count(i));
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    SGB_KERNEL(const __grid_constant__ SgbCodingArgs args) {
    pdl_wait();
#pragma unroll 1
    for (int64_t band = blockIdx.y; band * SGB_FP8_BLOCK < args.matrix.rows; band += gridDim.y)
#pragma unroll 1
        for (int64_t group = blockIdx.x; group < args.matrix.groups; group += gridDim.x)
            with_type(args.values.type, [&](auto type) {
                quantize_block<type.value>(args, band * SGB_FP8_BLOCK + threadIdx.x / ACROSS,
                                           group * SGB_FP8_BLOCK + threadIdx.x % ACROSS * RUN);
            });
}
