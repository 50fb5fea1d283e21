// Adds a launch's segments of a weight's gradient, in order. A thread takes one element. The last launch
// rounds the totals into the weight.
#include "convolution/places.cuh"

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbImplicitArgs args) {
    const SgbConvolutionArgs &convolution = args.convolution;
    const SgbArray &weight = args.arrays[SGB_TO_WEIGHT];
    const uint32_t rows = convolution.channels.value * args.taps.value,
                   index = blockIdx.x * blockDim.x + threadIdx.x;
    const uint64_t count = (uint64_t)convolution.groups.value * convolution.filters.value * rows;
    pdl_wait();
    if (index >= count)
        return;
    float total = args.first_segment ? global_at<const float>(args.totals + 4ULL * index) : 0.0F;
#pragma unroll 8
    for (int segment = 0; segment < args.segments; segment++)
        total += global_at<const float>(args.partials + 4 * (segment * count + index));
    if (!args.is_last)
        global_at<float>(args.totals + 4ULL * index) = total;
    else if (args.taps_outermost == (weight.channel == 1) || args.taps.value == 1) // in the partials' order
        sgb_store(convolution.type, weight.base + 2ULL * index, total);
    else
        sgb_store(convolution.type,
                  weight.base +
                      2ULL * (index / rows * weight.entry + Element(args, index % rows).in_filter.offset),
                  total);
}
