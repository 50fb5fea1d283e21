// Turns values of any type and alignment into codes of SGB_CODE and scales. A thread takes runs of 16.
// E2M1: neighbouring lanes share a group. E4M3: a block takes a row, and reads it again from the cache.
#include "common/cells.cuh"
#include "common/runs.cuh"
#include "quantized/encoding.cuh"

constexpr int RUN = 16, THREADS = 256;

// Gives what sgb_encode_e2m1() does, for a word of codes. Cut down to f32's least exponents, a magnitude has
// its code in bits 22 to 24. Adding 0 clears the sign of -0 and of NaN.
SGB_INLINE uint32_t encode_eight(const float *values) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 7; i >= 0; i--) {
        const uint32_t size = (sgb_to_bits(__fmul_rz(fminf(fabsf(values[i]), 6.0F), 0x1p-126F)) + 0x200000)
                              << 6;
        word = __funnelshift_l(size | (sgb_to_bits(values[i] + 0.0F) & 0x80000000), word, 4);
    }
    return word;
}

// A run of one row, widened.
struct Values {
    const SgbCodes &matrix;
    int64_t row, column;
    int count;
    float at[RUN];

    SGB_METHOD Values(const SgbCodingArgs &args, int64_t of_row, int64_t first)
        : matrix(args.matrix), row(of_row), column(first), count(clamped(matrix.columns - first, RUN)) {
        with_type(args.values.type, [&](auto type) {
            ElementRun<type.value, RUN> run;
            run.load(sgb_address(&args.values, 0, row, column), count);
#pragma unroll
            for (int i = 0; i < RUN; i++)
                at[i] = run[i];
        });
    }

    SGB_METHOD float largest(float so_far) const {
        return largest_of(at, so_far);
    }

    SGB_METHOD void encode(float scale) {
        divide(at, scale);
        Vector<uint32_t, RUN * SGB_CODE / 32> words;
#pragma unroll
        for (int i = 0; i < RUN * SGB_CODE / 32; i++)
            words.at[i] = SGB_CODE == SGB_CODE_E4M3 ? encode_four(at + 4 * i) : encode_eight(at + 8 * i);
        store_bytes(matrix.codes + row * matrix.pitch + column * SGB_CODE / 8, words, count * SGB_CODE / 8);
    }
};

SGB_INLINE void quantize_groups(const SgbCodingArgs &args) {
    const SgbCodes &matrix = args.matrix;
    const int lanes = (1 << matrix.group_shift) / RUN;
    for_each_cell(1, matrix.rows, matrix.columns / RUN, [&](int64_t, int64_t row, int64_t cell) {
        Values values(args, row, cell * RUN);
        const float scale = sgb_scale_for(SGB_CODE, largest_of_lanes(values.largest(0.0F), lanes));
        if ((cell & (lanes - 1)) == 0)
            global_at<float>(sgb_scale_address(&matrix, row, cell * RUN)) = scale;
        values.encode(scale);
    });
}

SGB_INLINE void quantize_row(const SgbCodingArgs &args, int64_t row) {
    float &stored = global_at<float>(sgb_scale_address(&args.matrix, row, 0));
    float scale = 0.0F;
    // The loops below have one run in flight for each thread, so the rest of the row is requested now.
    const int64_t row_bytes = args.matrix.columns * args.values.column;
#pragma unroll 1
    for (int64_t byte = threadIdx.x * 128; byte < row_bytes; byte += blockDim.x * 128)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(sgb_address(&args.values, 0, row, 0) + byte));
    if (args.pass == SGB_PASS_ENCODE) {
        scale = stored;
    } else {
#pragma unroll 1
        for (int64_t column = threadIdx.x * RUN; column < args.matrix.columns; column += blockDim.x * RUN)
            scale = Values(args, row, column).largest(scale);
        scale = largest_of_block(scale);
        scale = args.pass == SGB_PASS_ALL ? sgb_scale_for(SGB_CODE, scale) : scale;
        if (threadIdx.x == 0)
            stored = scale;
    }
    if (args.pass != SGB_PASS_MEASURE)
#pragma unroll 1
        for (int64_t column = threadIdx.x * RUN; column < args.matrix.columns; column += blockDim.x * RUN)
            Values(args, row, column).encode(scale);
}

// One block does it.
SGB_INLINE void share_scale(const SgbCodes &matrix) {
    float *scales = &global_at<float>(matrix.scales), largest = 0.0F;
#pragma unroll 16
    for (int64_t row = threadIdx.x; row < matrix.rows; row += THREADS)
        largest = sgb_absmax(largest, scales[row]);
    const float scale = sgb_scale_for(SGB_CODE, largest_of_block(largest));
    for (int64_t row = threadIdx.x; row < matrix.rows; row += THREADS)
        scales[row] = scale;
}

extern "C" __global__ void __launch_bounds__(THREADS, 5)
    SGB_KERNEL(const __grid_constant__ SgbCodingArgs args) {
    pdl_wait();
    if constexpr (SGB_CODE == SGB_CODE_E2M1)
        quantize_groups(args);
    else if (args.pass == SGB_PASS_SHARE)
        share_scale(args.matrix);
    else // encoding starts with the rows that were measured last, which L2 may still hold
        for (int64_t row = blockIdx.x; row < args.matrix.rows; row += gridDim.x)
            quantize_row(args, args.pass == SGB_PASS_ENCODE ? args.matrix.rows - 1 - row : row);
}
