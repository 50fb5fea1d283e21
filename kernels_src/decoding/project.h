// The arguments of the fused projections, and their shared memory. The host and the device both compile this
// file.
#ifndef SGB_KERNELS_DECODING_PROJECT_H
#define SGB_KERNELS_DECODING_PROJECT_H

#include "arch/tensor_map.h"
#include "decoding/experts.h"

enum { SGB_MOST_LAYERS = 3, SGB_PROJECTED_ROWS = 64, SGB_NOT_GATED = -1 };
enum { SGB_NORM_THREADS = 128 };

// Barriers come first in shared memory. After those may come a resident x, or the experts in use.
enum { SGB_RESIDENT_AT = 1024, SGB_CHOSEN_BYTES = 4096, SGB_MOST_PROJECT_STAGES = 48 };

typedef struct {
    uint64_t out, weight, bias;
    int32_t n, first_tile;
} SgbLayerArgs;

// With `indices`, each expert in use runs the layers on all rows, and stores the results of those that chose
// it. A gate takes one x, and writes [experts in use, rows, n]. A plain layer takes that, and writes [rows,
// top_k, n].
typedef struct {
    uint64_t indices;
    int32_t experts, top_k;
    int32_t pitch; // rows of weights from one expert to the next
} SgbRoutingArgs;

typedef struct {
    SgbRowArgs norm; // which has x, the rows, k and the type, whether or not it has a weight
    SgbLayerArgs layers[SGB_MOST_LAYERS];
    uint64_t residual;
    int32_t activation, settled;
    SgbRoutingArgs routing;
    int32_t tiles; // of one expert, if there are any
    int32_t stages, stages_at;
    int32_t refills; // whether a block goes round its ring
    int32_t x_rows;  // in a stage; 0 if x is resident
} SgbProjectArgs;

// Boxes have 128 bytes of each row.
typedef struct {
    SgbTensorMap x, weights[SGB_MOST_LAYERS];
    SgbProjectArgs args;
} SgbTmaProjectArgs;

#endif
