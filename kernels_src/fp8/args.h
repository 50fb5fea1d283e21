// The order of an FP8 product, and the arguments of its kernels. The host and the device both compile this
// file.
#ifndef SGB_KERNELS_FP8_ARGS_H
#define SGB_KERNELS_FP8_ARGS_H

#include "decoding/project.h"
#include "grouped/args.h"
#include "quantized/codes.h"

// The public SGB_FORMAT_ values.
enum { SGB_BY_ROW = 1, SGB_BY_TENSOR = 2, SGB_BY_BLOCK = 5 };

SGB_INLINE int32_t sgb_blocks_in(int32_t count) {
    return (count + SGB_FP8_BLOCK - 1) / SGB_FP8_BLOCK;
}

// Of a row of codes that TMA can load.
SGB_INLINE int32_t sgb_code_pitch(int32_t k) {
    return (k + 15) / 16 * 16;
}

typedef struct {
    uint64_t codes, scales;
    int32_t rows, k;
} SgbActivations;

SGB_INLINE uint64_t sgb_activation_code(const SgbActivations *a, int64_t row, int64_t column) {
    return a->codes + (uint64_t)(row * sgb_code_pitch(a->k) + column);
}

SGB_INLINE uint64_t sgb_activation_scale(const SgbActivations *a, int64_t row, int64_t block) {
    return a->scales + 4 * (uint64_t)(block * a->rows + row);
}

// What matrices of weights have besides their codes. A row of one gives a column of the results.
typedef struct {
    uint64_t scales, bias;
    int32_t format, bias_type;
    int32_t n, blocks; // the second are those of a row
} SgbFp8Layer;

SGB_INLINE int64_t sgb_scales_of_matrix(const SgbFp8Layer *layer) {
    return layer->format == SGB_BY_BLOCK ? (int64_t)sgb_blocks_in(layer->n) * layer->blocks
           : layer->format == SGB_BY_ROW ? layer->n
                                         : 1;
}

// With SGB_BY_BLOCK. A block's scale is otherwise 1.
SGB_INLINE uint64_t sgb_weight_scale(const SgbFp8Layer *layer, int64_t matrix, int32_t row, int32_t block) {
    const int64_t band = matrix * sgb_blocks_in(layer->n) + (row >> SGB_BLOCK_SHIFT);
    return layer->scales + 4 * (uint64_t)(band * layer->blocks + block);
}

SGB_INLINE float sgb_column_scale(const SgbFp8Layer *layer, int64_t matrix, int32_t row) {
    return sgb_row_value(SGB_TYPE_F32, layer->format == SGB_BY_BLOCK ? 0 : layer->scales,
                         layer->format == SGB_BY_ROW ? matrix * layer->n + row : matrix, 1.0F);
}

SGB_INLINE float sgb_column_bias(const SgbFp8Layer *layer, int64_t matrix, int32_t row) {
    return sgb_row_value(layer->bias_type, layer->bias, matrix * layer->n + row, 0.0F);
}

// The contract's two formulas. Adding +0 hides the sign of a zero, and so any blocks of zeros after the last.
SGB_INLINE float sgb_add_block(float chain, float activation_scale, float weight_scale, float total) {
    return fmaf(chain, activation_scale * weight_scale, total);
}

SGB_INLINE float sgb_fp8_result(float total, float column_scale, float bias) {
    return fmaf(total, column_scale, bias) + 0.0F;
}

enum { SGB_FP8_NORM_THREADS = 256 };

typedef struct {
    SgbActivations to;
    SgbRowArgs from; // which has x, its type and the optional results, whether or not it is a norm
    uint64_t up;
    int64_t pitch; // of x and `up`, in elements
    int32_t activation;
    int32_t settled;
    int32_t leads;    // the call's next kernel may start at once
    SgbDivisor warps; // of a row, on a GPU
} SgbEncodingArgs;

// Copies rows of codes to an aligned address, with zeros up to their pitch.
typedef struct {
    uint64_t to, from;
    int64_t rows;
    int32_t k;
} SgbPaddingArgs;

typedef struct {
    SgbView out;
    SgbActivations a;
    uint64_t weights; // on a GPU their rows have the pitch of the activations'
    SgbFp8Layer layer;
    SgbGroups groups; // without offsets, all rows are one
    int32_t parts;
    int32_t by_eights; // the results are 16-bit, and can be stored eight at a time
} SgbFp8GemmArgs;

typedef struct {
    SgbTensorMap a, weights;
    SgbFp8GemmArgs gemm;
} SgbTmaFp8GemmArgs;

// Shared memory of the GEMM on wgmma: barriers, each stage's tile and scales, the stages, a buffer for
// each warp, and each warp's tile.
enum {
    SGB_FP8_BARRIER_BYTES = 256,
    SGB_FP8_NOTE_BYTES = 48,
    SGB_FP8_BUFFER_BYTES = 2048,
    SGB_FP8_TILE_BYTES = 32
};

SGB_INLINE int32_t sgb_fp8_stages_at(int32_t stages, int32_t tile_m) {
    return (SGB_FP8_BARRIER_BYTES + stages * (SGB_FP8_NOTE_BYTES + 4 * tile_m) + 1023) / 1024 * 1024;
}

// What fused projections have besides the arguments of 16-bit ones, whose layers then have no bias.
typedef struct {
    SgbActivations x; // unless it is resident
    SgbFp8Layer layers[SGB_MOST_LAYERS];
    int32_t matrices; // of an expert
    int32_t codes_at; // in shared memory, of a resident x. Its scales follow them.
} SgbProjectScales;

// For each block of terms in a stage: a scale for each row of x, and one for each span of columns.
enum {
    SGB_STAGED_WEIGHT_SCALES = 8,
    SGB_STAGED_SCALE_BYTES = 4 * (SGB_PROJECTED_ROWS + SGB_STAGED_WEIGHT_SCALES)
};

typedef struct {
    SgbTmaProjectArgs project;
    SgbProjectScales scales;
} SgbFp8ProjectArgs;

#endif
