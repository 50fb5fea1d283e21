// The cases of the fused layers, which the fp8 op makes too.
#ifndef SGB_CASES_DECODING_H
#define SGB_CASES_DECODING_H

#include "harness/table.h"

// With a `format`, the weights are codes.
bool projections_case(Case *c, Draw *draw, int format);
bool experts_case(Case *c, Draw *draw, int format);

void add_norm(Case *c, SgbNorm *norm, int64_t length, int dtype, uint64_t *random);

// Matrices [n, k] of E4M3 codes and their scales, `skew` bytes past an aligned address.
typedef struct {
    const uint64_t *codes, *scales;
    int format;
    int64_t matrices, n, k;
    Values values;
    int skew;
} Fp8Weights;

void add_fp8_weights(Case *c, Fp8Weights w);

#endif
