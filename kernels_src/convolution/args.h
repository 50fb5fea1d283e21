// The arguments of a direct convolution. The host and the device both compile this file.
//
// A map's element is one chain of fmaf from +0 over channels and then taps. An image's element adds, in the
// order of the taps that reach it, a chain over the filters. The bias comes last. A weight's element has
// SGB_CONVOLUTION_LANES chains, which are folded by halves: position p of each map of the batch in turn goes
// to chain p mod their number.
#ifndef SGB_KERNELS_CONVOLUTION_ARGS_H
#define SGB_KERNELS_CONVOLUTION_ARGS_H

#include "common/views.h"

enum { SGB_TO_MAPS, SGB_TO_IMAGES, SGB_TO_WEIGHT };
enum { SGB_CONVOLUTION_LANES = 256 };

typedef struct {
    SgbDivisor image, map, taps, stride;
    int32_t padding, dilation;
} SgbAxis;

typedef struct {
    uint64_t images, maps, weight, bias;
    int64_t batch;
    SgbDivisor groups, channels, filters;
    SgbAxis axes[3];
    int32_t image_cells, map_cells, tap_cells;
    int32_t result, type;
    int32_t on_tensor_cores, channels_last; // the second has bit 1 << SGB_TO_ for each array
    int32_t piece;
} SgbConvolutionArgs;

// Takes the last digit off a number.
SGB_INLINE int sgb_take_digit(uint32_t *number, const SgbDivisor *base) {
    const uint32_t all = *number;
    *number = sgb_divide(all, base);
    return (int)(all - *number * base->value);
}

// The image's coordinate that a map's coordinate sees through a tap, which may lie outside it.
SGB_INLINE int sgb_seen(const SgbAxis *axis, int position, int tap) {
    return position * (int)axis->stride.value - axis->padding + tap * axis->dilation;
}

// The map's coordinate that sees an image's through a tap, or -1.
SGB_INLINE int sgb_seer(const SgbAxis *axis, int position, int tap) {
    const int moved = position + axis->padding - tap * axis->dilation;
    uint32_t seer = (uint32_t)moved;
    return moved >= 0 && sgb_take_digit(&seer, &axis->stride) == 0 && seer < axis->map.value ? (int)seer : -1;
}

SGB_INLINE int sgb_is_inside(const SgbAxis *axis, int position) {
    return (uint32_t)position < axis->image.value;
}

#endif
