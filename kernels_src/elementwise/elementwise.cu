// One function of the table, on tensors of any types and strides. A thread takes a run of eight elements.
#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "elementwise/args.h"

// A number or a truth value arrives as f32.
struct Operand {
    Eight<> run;
    int type;

    SGB_METHOD void load(const SgbStrided &tensor, uint64_t from, int count) {
        type = tensor.base && tensor.type != SGB_TYPE_BOOL ? tensor.type : SGB_TYPE_F32;
        if (!tensor.base) {
#pragma unroll
            for (uint32_t &word : run.words)
                word = sgb_to_bits(tensor.value);
        } else if (tensor.type == SGB_TYPE_BOOL) {
#pragma unroll
            for (int i = 0; i < 8; i++, from += tensor.strides[0])
                run.words[i] = sgb_to_bits(i < count && global_at<const unsigned char>(from) ? 1.0F : 0.0F);
        } else {
            run.load(type, from, tensor.strides[0], count);
        }
    }
};

SGB_INLINE float apply(const SgbElementwiseArgs &args, float a, float b, float c) {
#define SGB_APPLY(NAME, operands, value)                                                                     \
    if constexpr (SGB_FUNCTION == SGB_F_##NAME)                                                              \
        result = sgb_function_##NAME(a, b, c, args.p, args.q, args.r);
    float result = 0.0F;
    SGB_FUNCTIONS(SGB_APPLY)
    return result;
}

// These are bound by arithmetic, so the general path's addresses and branches would show.
template <int TYPE>
SGB_INLINE void run_packed(const SgbElementwiseArgs &args) {
    const uint32_t first = blockIdx.x * blockDim.x * SGB_PACKED_RUNS + threadIdx.x;
    Packed<TYPE, 8> runs[SGB_PACKED_RUNS][2] = {};
    pdl_wait();
#pragma unroll
    for (int j = 0; j < SGB_PACKED_RUNS; j++)
#pragma unroll
        for (int i = 0; i < sgb_min(SGB_OPERANDS, 2); i++)
            if (first + j * blockDim.x < args.runs)
                runs[j][i].words =
                    global_at<const Chunk>(args.tensors[1 + i].base + 16ULL * (first + j * blockDim.x));
#pragma unroll
    for (int j = 0; j < SGB_PACKED_RUNS; j++) {
        const auto result = [&](int i) { return apply(args, runs[j][0][i], runs[j][1][i], 0.0F); };
        Chunk pairs;
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs.at[i] = round_pair<TYPE>(result(2 * i), result(2 * i + 1));
        if (first + j * blockDim.x < args.runs)
            global_at<Chunk>(args.tensors[0].base + 16ULL * (first + j * blockDim.x)) = pairs;
    }
}

extern "C" __global__ void __launch_bounds__(256)
    SGB_KERNEL(const __grid_constant__ SgbElementwiseArgs args) {
    if (sgb_is_activation(SGB_FUNCTION) && args.packed)
        return with_format<SGB_TYPE_16>(args.tensors[0].type,
                                        [&](auto format) { run_packed<format.value>(args); });
    uint32_t rest = blockIdx.x * blockDim.x + threadIdx.x;
    if (rest >= args.runs)
        return;
    const auto take = [&](int dimension) {
        const uint32_t all = rest;
        rest = sgb_divide(all, &args.extents[dimension]);
        return all - rest * args.extents[dimension].value;
    };
    const int64_t first = 8LL * take(0);
    const int count = clamped(args.sizes[0] - first, 8);
    uint64_t at[1 + SGB_OPERANDS];
#pragma unroll
    for (int i = 0; i <= SGB_OPERANDS; i++)
        at[i] = args.tensors[i].base + first * args.tensors[i].strides[0];
#pragma unroll 1
    for (int dimension = 1; dimension < args.rank; dimension++) {
        const uint32_t index = take(dimension);
#pragma unroll
        for (int i = 0; i <= SGB_OPERANDS; i++)
            at[i] += index * args.tensors[i].strides[dimension];
    }
    pdl_wait();
    Operand operands[SGB_OPERANDS];
    Floats values[3] = {}, results;
#pragma unroll
    for (int i = 0; i < SGB_OPERANDS; i++)
        operands[i].load(args.tensors[1 + i], at[1 + i], count);
#pragma unroll
    for (int i = 0; i < SGB_OPERANDS; i++)
        operands[i].run.widen(operands[i].type, values[i]);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float result = apply(args, values[0][i], values[1][i], values[2][i]);
        results[i] = result != result ? SGB_NAN : result; // some functions pass a NaN on as it is
    }
    store_eight(args.tensors[0].type, at[0], args.tensors[0].strides[0], count, results);
}
