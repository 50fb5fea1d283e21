// The arguments of the fused projections, and their shared memory. The host and the device both compile this
// file.
#ifndef SGB_KERNELS_DECODING_PROJECT_H
#define SGB_KERNELS_DECODING_PROJECT_H

#include "arch/tensor_map.h"
#include "rows/formulas.h"

enum { SGB_MOST_LAYERS = 3, SGB_PROJECTED_ROWS = 64, SGB_NOT_GATED = -1 };
enum { SGB_NORM_THREADS = 128 };

// Barriers come first in shared memory. x is either resident after those, or has a part of every stage.
enum { SGB_RESIDENT_AT = 1024, SGB_MOST_PROJECT_STAGES = 48 };

typedef struct {
    uint64_t out, weight, bias;
    int32_t n, first_tile;
} SgbLayerArgs;

typedef struct {
    SgbRowArgs norm; // which has x, the rows, k and the type, whether or not it has a weight
    SgbLayerArgs layers[SGB_MOST_LAYERS];
    uint64_t residual;
    int32_t activation, settled;
    int32_t tiles, stages, stages_at;
    int32_t x_rows; // in a stage; 0 if x is resident
} SgbProjectArgs;

// Boxes have 64 terms.
typedef struct {
    SgbTensorMap x, weights[SGB_MOST_LAYERS];
    SgbProjectArgs args;
} SgbTmaProjectArgs;

#endif
