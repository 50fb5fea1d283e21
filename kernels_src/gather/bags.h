// The arithmetic and the arguments of bags of embeddings. The host and the device both compile this file.
#ifndef SGB_KERNELS_GATHER_BAGS_H
#define SGB_KERNELS_GATHER_BAGS_H

#include "common/doubles.h"

// The public SGB_BAG_ values.
enum { SGB_SUM_OF_BAG, SGB_MEAN_OF_BAG, SGB_MAX_OF_BAG };

typedef struct {
    uint64_t out, winners, table, index, offsets, weights;
    int64_t bags, terms, rows, width, offset_count, padding; // which is -1 if there is none
    int32_t reduction, type;
} SgbBagsArgs;

typedef struct {
    int64_t first, end;
} SgbBag;

SGB_INLINE SgbBag sgb_bag(const SgbBagsArgs *args, int64_t number) {
    const int64_t *offsets = (const int64_t *)sgb_pointer(args->offsets);
    const SgbBag bag = {offsets[number], number + 1 < args->offset_count ? offsets[number + 1] : args->terms};
    return bag;
}

SGB_INLINE int64_t sgb_bag_row(const SgbBagsArgs *args, int64_t term) {
    return ((const int64_t *)sgb_pointer(args->index))[term];
}

// The rule that a bag breaks, or 0.
SGB_INLINE const char *sgb_bag_misfit(const SgbBagsArgs *args, int64_t number) {
    const SgbBag bag = sgb_bag(args, number);
    int fits = 1;
    if ((number ? bag.first < 0 : bag.first != 0) || bag.first > bag.end || bag.end > args->terms)
        return "offsets must ascend from 0, within the index";
    for (int64_t term = bag.first; term < bag.end; term++)
        fits &= (uint64_t)sgb_bag_row(args, term) < (uint64_t)args->rows;
    return fits ? 0 : "the index must name rows of the table";
}

// Of one column of a bag, so far.
typedef struct {
    double value;
    int64_t winner;
} SgbBagTotal;

// The first of the largest values wins, and a NaN is the largest.
SGB_INLINE SgbBagTotal sgb_bag_max(SgbBagTotal total, int64_t term, double value) {
    const SgbBagTotal own = {value, term};
    return total.winner < 0 || (total.value == total.value && !(value <= total.value)) ? own : total;
}

SGB_INLINE double sgb_bag_weight(const SgbBagsArgs *args, int64_t term) {
    return args->weights ? sgb_load_wide(args->type, args->weights, term) : 1.0;
}

// What the sum of `count` terms is divided by.
SGB_INLINE double sgb_bag_divisor(const SgbBagsArgs *args, int64_t count) {
    return args->reduction == SGB_MEAN_OF_BAG && count ? (double)count : 1.0;
}

#endif
