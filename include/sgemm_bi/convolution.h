/* Convolutions (SGB_FAMILY_CONVOLUTION). The scalar tier's are direct, which suits depthwise filters, and
 * have the same bits on every GPU and on the CPU. Those on tensor cores are implicit GEMMs, for many
 * channels. */
#ifndef SGEMM_BI_CONVOLUTION_H
#define SGEMM_BI_CONVOLUTION_H

#include "plan.h"

#define SGB_FAMILY_CONVOLUTION 0x1000U
#define SGB_CONVOLUTION_RANK 3

/* What is written, from the other two arrays. The second is also the transposed convolution. */
#define SGB_CONVOLUTION_MAPS 0
#define SGB_CONVOLUTION_IMAGES 1
#define SGB_CONVOLUTION_WEIGHT 2

/* Bits of `channels_last`. Such images are [batch, image_sizes..., groups, channels], and maps likewise. Such
 * a weight is [groups, filters, taps..., channels]. */
#define SGB_CHANNELS_LAST_MAPS 0x1U
#define SGB_CHANNELS_LAST_IMAGES 0x2U
#define SGB_CHANNELS_LAST_WEIGHT 0x4U

/* On tensor cores, the most elements of an array, and the most taps in all of the dimensions in which a
 * window can leave the image (for the images, in which a tap can miss the map). */
#define SGB_CONVOLUTION_MOST_ELEMENTS 0x40000000
#define SGB_CONVOLUTION_MOST_EDGE_TAPS 30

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
    const char *force;      /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
    int32_t tier;           /* SGB_TIER_TENSOR takes bf16 and f16, and alone takes the next two */
    uint32_t channels_last; /* SGB_CHANNELS_LAST_ bits */
    /* The weight's gradient starts a new segment after each piece of this many positions. It is a number of
     * whole maps, or else pieces start afresh with each map. By default the batch is one piece. */
    int64_t piece;
} SgbConvolution;

SGB_API int32_t sgb_convolution(const SgbEngine *engine, const SgbConvolution *call, const SgbLaunch *launch);
SGB_API int32_t sgb_convolution_plan(const SgbEngine *engine, const SgbConvolution *call, SgbPlan **plan);

#endif
