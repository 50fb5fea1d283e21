/* Weighted sums of rows that an index picks (SGB_FAMILY_GATHER), computed in f64. They resize, pool and
 * sample images, and sum bags of embeddings. The bits are the same on every GPU and on the CPU. */
#ifndef SGEMM_BI_GATHER_H
#define SGEMM_BI_GATHER_H

#include "plan.h"

#define SGB_FAMILY_GATHER 0x80000U

/* out[r, j, i] is the sum of weights[t] x[r, sources[t], i], for t from starts[j] to before starts[j + 1].
 * A term whose source lies outside x is left out. */
typedef struct SgbGather {
    uint64_t size;
    uint64_t out;     /* [rows, out_length, inner] */
    uint64_t x;       /* [rows, length, inner] */
    uint64_t starts;  /* int64 [out_length + 1] */
    uint64_t sources; /* int64 [terms] */
    uint64_t weights; /* f64 [terms]; by default all are 1 */
    int64_t rows, length, out_length, terms;
    int64_t inner;            /* by default 1 */
    int32_t dtype, out_dtype; /* these may also be SGB_F64 and SGB_U8 */
} SgbGather;

SGB_API int32_t sgb_gather_sum(const SgbEngine *engine, const SgbGather *call, const SgbLaunch *launch);
SGB_API int32_t sgb_gather_sum_plan(const SgbEngine *engine, const SgbGather *call, SgbPlan **plan);

#define SGB_BAG_SUM 0
#define SGB_BAG_MEAN 1
#define SGB_BAG_MAX 2

/* Bag j has the rows of the table that index[t] names, for t from offsets[j] to before the next offset. An
 * index outside the table, or offsets that do not ascend from 0, fail a device-side assertion on a GPU. */
typedef struct SgbBags {
    uint64_t size;
    uint64_t out;     /* [bags, width] */
    uint64_t winners; /* optional, for SGB_BAG_MAX; int64, like out: the t of each result, or -1 */
    uint64_t table;   /* [rows, width] */
    uint64_t index;   /* int64 [terms] */
    uint64_t offsets; /* int64 [bags + has_last_offset]; without a last one, the last bag ends at `terms` */
    uint64_t weights; /* optional, for SGB_BAG_SUM: [terms] */
    int64_t bags, terms, rows, width;
    int64_t padding; /* the row that is left out, if `has_padding` */
    int32_t has_padding, has_last_offset;
    int32_t reduction;
    int32_t dtype; /* it may also be SGB_F64 */
} SgbBags;

SGB_API int32_t sgb_embedding_bag(const SgbEngine *engine, const SgbBags *call, const SgbLaunch *launch);
SGB_API int32_t sgb_embedding_bag_plan(const SgbEngine *engine, const SgbBags *call, SgbPlan **plan);

#define SGB_SAMPLE_LINEAR 0
#define SGB_SAMPLE_NEAREST 1
#define SGB_SAMPLE_CUBIC 2 /* not of volumes */

#define SGB_OUTSIDE_ZEROS 0
#define SGB_OUTSIDE_BORDER 1
#define SGB_OUTSIDE_REFLECTION 2

/* Samples images or volumes at points whose coordinates run from -1 to 1, as PyTorch's grid_sample does. */
typedef struct SgbGridSample {
    uint64_t size;
    uint64_t out;  /* [batch, channels, points] */
    uint64_t x;    /* [batch, channels, depth, height, width], with at most 2^30 on a side */
    uint64_t grid; /* [batch, points, 2 or 3]; the coordinate along the width is first */
    /* For the backward pass alone, which has `grad` and `dgrid`, or `targets` and `weights`, or all four. */
    uint64_t grad, dgrid; /* like out, and like grid */
    uint64_t targets; /* int64 [batch, points, taps]: each tap's pixel, counted through the batch, or -1 */
    uint64_t weights; /* f64, like targets. A point has 1, 2 or 4 taps along each dimension. */
    int64_t batch, channels, points;
    int64_t depth; /* 0 for images */
    int64_t height, width;
    int32_t interpolation, outside;
    int32_t align_corners; /* with 1, -1 and 1 are the centres of the corner pixels */
    int32_t dtype;         /* it may also be SGB_F64 */
} SgbGridSample;

SGB_API int32_t sgb_grid_sample(const SgbEngine *engine, const SgbGridSample *call, const SgbLaunch *launch);
SGB_API int32_t sgb_grid_sample_plan(const SgbEngine *engine, const SgbGridSample *call, SgbPlan **plan);

/* For x's gradient, sort the taps by their targets and give them to sgb_gather_sum. */
SGB_API int32_t sgb_grid_sample_backward(const SgbEngine *engine, const SgbGridSample *call,
                                         const SgbLaunch *launch);
SGB_API int32_t sgb_grid_sample_backward_plan(const SgbEngine *engine, const SgbGridSample *call,
                                              SgbPlan **plan);

#endif
