/* Direct convolutions (SGB_FAMILY_CONVOLUTION), in f32 and with no workspace. They suit
 * depthwise filters, since a GEMM is much faster on many channels. The bits are the same on every GPU and on
 * the CPU. */
#ifndef SGEMM_BI_CONVOLUTION_H
#define SGEMM_BI_CONVOLUTION_H

#include "plan.h"

#define SGB_FAMILY_CONVOLUTION 0x1000U
#define SGB_CONVOLUTION_RANK 3

/* What is written, from the other two arrays. The second is also the transposed convolution. */
#define SGB_CONVOLUTION_MAPS 0
#define SGB_CONVOLUTION_IMAGES 1
#define SGB_CONVOLUTION_WEIGHT 2

/* Position p of a map sees the image at p stride - padding + tap dilation, and 0 outside it. The arrays are
 * contiguous. With fewer dimensions, give the first ones sizes, taps, strides and dilations of 1. */
typedef struct SgbConvolution {
    uint64_t size;
    uint64_t images; /* [batch, groups, channels, image_sizes...], or their gradient */
    uint64_t maps;   /* [batch, groups, filters, map_sizes...], or their gradient */
    uint64_t weight; /* [groups, filters, channels, taps...], or its gradient */
    uint64_t bias;   /* optional: a number for each written channel of the maps or the images */
    int64_t batch, groups, channels, filters;
    int64_t image_sizes[SGB_CONVOLUTION_RANK], map_sizes[SGB_CONVOLUTION_RANK], taps[SGB_CONVOLUTION_RANK];
    int64_t stride[SGB_CONVOLUTION_RANK], padding[SGB_CONVOLUTION_RANK], dilation[SGB_CONVOLUTION_RANK];
    int32_t result, dtype;
    const char *force; /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
} SgbConvolution;

SGB_API int32_t sgb_convolution(const SgbEngine *engine, const SgbConvolution *call, const SgbLaunch *launch);
SGB_API int32_t sgb_convolution_plan(const SgbEngine *engine, const SgbConvolution *call, SgbPlan **plan);

#endif
