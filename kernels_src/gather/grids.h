// The arithmetic and the arguments of sampling at a grid's points. The host and the device both compile this
// file.
#ifndef SGB_KERNELS_GATHER_GRIDS_H
#define SGB_KERNELS_GATHER_GRIDS_H

#include "wide/table.h"

// The public SGB_SAMPLE_ and SGB_OUTSIDE_ values.
enum { SGB_LINEAR_TAPS, SGB_NEAREST_TAP, SGB_CUBIC_TAPS };
enum { SGB_ZEROS_OUTSIDE, SGB_BORDER_OUTSIDE, SGB_REFLECTION_OUTSIDE };

enum { SGB_GRID_CHANNELS = 4 }; // that share a point's taps in the forward pass

typedef struct {
    uint64_t out, x, grid, grad, dgrid, targets, weights;
    int64_t batch, channels, points, pixels;
    int32_t sides[3]; // from the width
    int32_t rank, interpolation, outside, corners, type;
} SgbGridArgs;

// In pixels along one dimension, with its derivative by the grid's coordinate.
typedef struct {
    double at, slope;
    int32_t side;
} SgbPlace;

// A pixel of -1 lies outside.
typedef struct {
    int32_t pixel;
    double weight, slope;
} SgbTap;

// On the edge there is no slope, and a NaN goes to the first pixel.
SGB_INLINE SgbPlace sgb_brought_inside(const SgbGridArgs *args, SgbPlace place) {
    const double edge = args->corners ? 0.0 : 0.5, span = place.side - args->corners, last = place.side - 1;
    if (args->outside == SGB_ZEROS_OUTSIDE || (place.at > 0.0 && place.at < last))
        return place;
    if (args->outside == SGB_REFLECTION_OUTSIDE && span > 0.0) {
        const double folded = sgb_fmod(fabs(place.at + edge), 2.0 * span);
        place.slope = (place.at + edge < 0.0) == (folded < span) ? -place.slope : place.slope;
        place.at = (folded < span ? folded : 2.0 * span - folded) - edge;
    }
    if (!(place.at > 0.0 && place.at < last)) {
        place.at = place.at > 0.0 ? last : 0.0;
        place.slope = 0.0;
    }
    return place;
}

// `point` counts through the batch. Cubic taps are brought inside one by one.
SGB_INLINE SgbPlace sgb_place_of(const SgbGridArgs *args, int64_t point, int dimension) {
    const int32_t side = args->sides[dimension];
    const double given = sgb_load_wide(args->type, args->grid, point * args->rank + dimension);
    const double half = 0.5 * (side - args->corners);
    const SgbPlace place = {(given + 1.0) * half - (args->corners ? 0.0 : 0.5), half, side};
    return args->interpolation == SGB_CUBIC_TAPS ? place : sgb_brought_inside(args, place);
}

// Along each dimension.
SGB_INLINE int sgb_count_taps(int interpolation) {
    return interpolation == SGB_NEAREST_TAP ? 1 : interpolation == SGB_LINEAR_TAPS ? 2 : 4;
}

SGB_INLINE SgbTap sgb_tap(const SgbGridArgs *args, SgbPlace place, int which) {
    const double below = floor(place.at), past = place.at - below, before = 1.0 - past;
    SgbTap tap = {-1, 1.0, 0.0};
    if (args->interpolation == SGB_NEAREST_TAP) {
        place.at = rint(place.at);
    } else if (args->interpolation == SGB_LINEAR_TAPS) {
        tap.weight = which ? past : before;
        tap.slope = which ? place.slope : -place.slope;
        place.at = below + which;
    } else { // the cubic convolution kernel of Keys, with a = -0.75
        const double near = which < 2 ? past : before, far = which < 2 ? before : past;
        const int outer = which == 0 || which == 3;
        tap.weight = outer ? -0.75 * near * far * far : (1.25 * near - 2.25) * near * near + 1.0;
        tap.slope = (outer ? -0.75 * far * (far - 2.0 * near) : (3.75 * near - 4.5) * near) *
                    (which < 2 ? place.slope : -place.slope);
        place.at = below + (which - 1);
        place = sgb_brought_inside(args, place);
    }
    tap.pixel = place.at >= 0.0 && place.at < place.side ? (int32_t)place.at : -1;
    return tap;
}

typedef struct {
    SgbPlace x, y, z;
} SgbGridPoint;

SGB_INLINE SgbGridPoint sgb_grid_point(const SgbGridArgs *args, int64_t number) {
    SgbGridPoint point = {sgb_place_of(args, number, 0), sgb_place_of(args, number, 1), {0.0, 0.0, 1}};
    if (args->rank == 3)
        point.z = sgb_place_of(args, number, 2);
    return point;
}

// Runs a statement with the taps x, y and z of each corner in turn. An image's z is whole.
#define SGB_FOR_EACH_CORNER(args, point, ...)                                                                \
    for (int k = 0, taps = sgb_count_taps((args)->interpolation); k < ((args)->rank == 3 ? taps : 1); k++) { \
        const SgbTap whole = {0, 1.0, 0.0}, z = (args)->rank == 3 ? sgb_tap(args, (point).z, k) : whole;     \
        for (int j = 0; j < taps; j++) {                                                                     \
            const SgbTap y = sgb_tap(args, (point).y, j);                                                    \
            for (int i = 0; i < taps; i++) {                                                                 \
                const SgbTap x = sgb_tap(args, (point).x, i);                                                \
                __VA_ARGS__                                                                                  \
            }                                                                                                \
        }                                                                                                    \
    }

// Within one channel, or -1.
SGB_INLINE int64_t sgb_pixel_at(const SgbGridArgs *args, SgbTap x, SgbTap y, SgbTap z) {
    return (x.pixel | y.pixel | z.pixel) < 0
               ? -1
               : ((int64_t)z.pixel * args->sides[1] + y.pixel) * args->sides[0] + x.pixel;
}

// The channels of one group, at one point of one image.
SGB_INLINE void sgb_sample_point(const SgbGridArgs *args, int64_t image, int64_t group, int64_t number) {
    const SgbGridPoint point = sgb_grid_point(args, image * args->points + number);
    const int64_t first = image * args->channels + group * SGB_GRID_CHANNELS,
                  count = args->channels - group * SGB_GRID_CHANNELS;
    double sums[SGB_GRID_CHANNELS] = {0.0};
    SGB_FOR_EACH_CORNER(args, point, {
        const int64_t pixel = sgb_pixel_at(args, x, y, z);
        const double weight = z.weight * y.weight * x.weight;
        SGB_UNROLL
        for (int c = 0; c < SGB_GRID_CHANNELS; c++)
            if (pixel >= 0 && c < count)
                sums[c] = fma(weight, sgb_load_wide(args->type, args->x, (first + c) * args->pixels + pixel),
                              sums[c]);
    })
    SGB_UNROLL
    for (int c = 0; c < SGB_GRID_CHANNELS; c++)
        if (c < count)
            sgb_store_wide(args->type, args->out, (first + c) * args->points + number, sums[c]);
}

// The sum over the channels of a point's gradient times a pixel.
SGB_INLINE double sgb_pixel_pull(const SgbGridArgs *args, int64_t image, int64_t number, int64_t pixel) {
    double sum = 0.0;
    for (int64_t row = image * args->channels; row < (image + 1) * args->channels; row++)
        sum = fma(sgb_load_wide(args->type, args->grad, row * args->points + number),
                  sgb_load_wide(args->type, args->x, row * args->pixels + pixel), sum);
    return sum;
}

SGB_INLINE void sgb_differentiate_point(const SgbGridArgs *args, int64_t image, int64_t number) {
    const int64_t place = image * args->points + number;
    const int across = sgb_count_taps(args->interpolation);
    const SgbGridPoint point = sgb_grid_point(args, place);
    int64_t tap = place * across * across * (args->rank == 3 ? across : 1);
    double dx = 0.0, dy = 0.0, dz = 0.0;
    SGB_FOR_EACH_CORNER(args, point, {
        const int64_t pixel = sgb_pixel_at(args, x, y, z);
        if (args->targets) {
            ((int64_t *)sgb_pointer(args->targets))[tap] = pixel < 0 ? -1 : image * args->pixels + pixel;
            sgb_store_wide(SGB_TYPE_F64, args->weights, tap++, z.weight * y.weight * x.weight);
        }
        if (args->dgrid && pixel >= 0 && across > 1) {
            const double pull = sgb_pixel_pull(args, image, number, pixel);
            dx = fma(z.weight * y.weight * x.slope, pull, dx);
            dy = fma(z.weight * y.slope * x.weight, pull, dy);
            dz = fma(z.slope * y.weight * x.weight, pull, dz);
        }
    })
    for (int i = 0; args->dgrid && i < args->rank; i++)
        sgb_store_wide(args->type, args->dgrid, place * args->rank + i, i == 0 ? dx : i == 1 ? dy : dz);
}

#endif
