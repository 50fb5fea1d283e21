// The pairwise sum of terms that one thread holds. The host and the device both compile this file.
#ifndef SGB_KERNELS_DECODING_SUMS_H
#define SGB_KERNELS_DECODING_SUMS_H

#include "rows/formulas.h"

// Of up to 16 terms, which it spoils.
SGB_INLINE float sgb_sum_few(float *terms, int count) {
    SGB_UNROLL
    for (int i = count - 1; i > 0; i--)
        terms[i - (i >= 8 ? 8 : i >= 4 ? 4 : i >= 2 ? 2 : 1)] += terms[i];
    return terms[0] + 0.0F;
}

#endif
