// The argument structs of the dense kernels, defined once for the host and the device.
// Every stride is in bytes.
#ifndef SGB_KERNELS_DENSE_ARGS_H
#define SGB_KERNELS_DENSE_ARGS_H

#include "arch/tensor_map.h"
#include "common/views.h"

// A third layout of an operand: an A of ones that is stored nowhere.
enum { SGB_ONES = SGB_MN_MAJOR + 1 };

// Layouts of A and B, in BLAS's letters for row-major matrices. TT runs as a transposed NN.
typedef enum { SGB_NN, SGB_NT, SGB_TN, SGB_ONES_N, SGB_LAYOUTS } SgbLayouts;

// The contract's formula. Adding +0 turns a chain of -0 into +0, so padding a chain with zero terms cannot
// show.
SGB_INLINE float sgb_add_segment(float alpha, float chain, float total) {
    return fmaf(alpha, chain + 0.0F, total);
}

// Numbers the units of work. A unit is one tile of one output matrix, or two neighbouring tiles
// for a pair of blocks. Tiles are walked in bands of rows, so blocks that run together share
// operands in L2.
typedef struct {
    SgbDivisor per_matrix, per_band, band, last_band;
    SgbDivisor splits; // split-K segments, each into a matrix of its own
    uint32_t full_bands, units;
} SgbTileOrder;

typedef struct {
    uint32_t row, column; // in units
    uint32_t matrix;      // of the output
    uint32_t batch;       // of the operands
    uint32_t split;
} SgbUnit;

SGB_INLINE SgbUnit sgb_locate(const SgbTileOrder *order, uint32_t number) {
    SgbUnit unit;
    unit.matrix = sgb_divide(number, &order->per_matrix);
    unit.batch = sgb_divide(unit.matrix, &order->splits);
    unit.split = unit.matrix - unit.batch * order->splits.value;
    const uint32_t tile = number - unit.matrix * order->per_matrix.value;
    const uint32_t band = sgb_divide(tile, &order->per_band), within = tile - band * order->per_band.value;
    const SgbDivisor height = band < order->full_bands ? order->band : order->last_band;
    unit.column = sgb_divide(within, &height);
    unit.row = band * order->band.value + within - unit.column * height.value;
    return unit;
}

typedef struct {
    uint64_t base;
    int64_t pitch, batch;
    int32_t alignment; // a power of two up to 16: what the start of every row is a multiple of
    uint64_t end;      // of the last row
} SgbOperandArgs;

typedef struct {
    SgbView out, c;
    int64_t m, n;
    float alpha, beta;
    int32_t by_fours; // out and c can be accessed four aligned columns at a time
} SgbEpilogueArgs;

typedef struct {
    SgbOperandArgs a, b;
    SgbEpilogueArgs epilogue;
    SgbTileOrder order;
    int64_t k, segment;
    int32_t sequence; // segments that each unit runs, one after another
    int32_t type;     // of the operands
    SgbView start;    // f32: the chains so far, for a kernel that continues them
} SgbGemmArgs;

// A K-major operand's last tile, if it is short, has a map of its own whose boxes end at the edge.
// A map that no tile needs is left unset.
typedef struct {
    SgbTensorMap tile, edge;
} SgbOperandMaps;

// How the wgmma backend writes a tile's first segment.
enum {
    SGB_STORE_GENERAL, // ordinary loads and stores: any addend, scaling and alignment
    SGB_STORE_COPY,    // TMA stores it, after a bias row and scaling
    SGB_STORE_ADD      // TMA adds it to the output
};

// Shared memory of the wgmma backend, besides its stages: barriers before them, output pieces after.
enum { SGB_TMA_MAX_STAGES = 32, SGB_TMA_BARRIER_BYTES = 1024, SGB_TMA_PIECE_BYTES = 2048 };

typedef struct {
    SgbOperandMaps a_maps, b_maps;
    SgbTensorMap out_map;
    SgbGemmArgs gemm;
    int32_t
        paired; // two blocks in a cluster take a tile and the one below it, and each copies half of their B
    int32_t layouts, store;
    int32_t a_rows; // rows of A in a stage: fewer than the tile's when m is small
    int32_t stages;
    int32_t streams;      // B is large and is read once
    int32_t output_steps; // the last steps of a tile, over which the output is requested into L2
} SgbTmaGemmArgs;

// Adds split-K segments. Those of matrix i are matrices i * segments onwards of `partials`.
typedef struct {
    SgbEpilogueArgs epilogue;
    SgbView partials;
    int64_t batch, segments;
} SgbSumArgs;

// One step of a tensor core.
enum { SGB_TINY_SIDE = 16 };

typedef struct {
    SgbEpilogueArgs epilogue;
    SgbView a, b;
    SgbDivisor per_matrix, columns; // the first counts threads or warps
    uint32_t batch;
    int32_t k, by_warps;
} SgbTinyArgs;

// Copies `batch` matrices of `rows` rows to an address and a pitch that are multiples of 16.
typedef struct {
    SgbOperandArgs from;
    uint64_t to;
    int64_t to_pitch, row_bytes, rows, batch;
} SgbAlignArgs;

#endif
