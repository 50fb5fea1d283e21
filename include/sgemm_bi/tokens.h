/* Scoring and sampling tokens (SGB_FAMILY_TOKENS). A row's result depends on no other row.
 */
#ifndef SGEMM_BI_TOKENS_H
#define SGEMM_BI_TOKENS_H

#include "plan.h"

#define SGB_FAMILY_TOKENS 0x8000U
#define SGB_MAX_VOCABULARY 16777216

/* The log-softmax of logits / temperature, in f32, at one token of each row. A negative token is ignored, so
 * its result and its row's gradient are 0. One beyond the vocabulary gives NaN. */
typedef struct SgbLogProbs {
    uint64_t size;
    uint64_t out;        /* f32 [batch, rows] */
    uint64_t logits;     /* [batch, rows, vocabulary] */
    uint64_t tokens;     /* int64 [batch, rows] */
    uint64_t statistics; /* f32 [batch, rows, 2], which only a backward pass needs */
    /* For the backward pass alone: the gradient of `out`, and that of the logits, which is contiguous. It
     * may overwrite contiguous logits. */
    uint64_t grad, dlogits;
    int64_t batch; /* by default 1 */
    int64_t rows, vocabulary;
    int64_t batch_stride, row_stride; /* of the logits, in elements; by default they are contiguous */
    int32_t dtype;
    float temperature; /* above 0 */
    const char *force; /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
} SgbLogProbs;

SGB_API int32_t sgb_log_probs(const SgbEngine *engine, const SgbLogProbs *call, const SgbLaunch *launch);
SGB_API int32_t sgb_log_probs_plan(const SgbEngine *engine, const SgbLogProbs *call, SgbPlan **plan);
SGB_API int32_t sgb_log_probs_backward(const SgbEngine *engine, const SgbLogProbs *call,
                                       const SgbLaunch *launch);
SGB_API int32_t sgb_log_probs_backward_plan(const SgbEngine *engine, const SgbLogProbs *call, SgbPlan **plan);

/* Draws a token for each row, from its logits, its seed and its position. A row that has a NaN, or whose
 * largest logit over the temperature is not finite, gives -1. */
typedef struct SgbSample {
    uint64_t size;
    uint64_t tokens;           /* out, int64 [rows] */
    uint64_t logits;           /* [rows, vocabulary] */
    uint64_t seeds, positions; /* int64 [rows] */
    int64_t rows, vocabulary;
    int64_t row_stride; /* in elements; by default the vocabulary */
    int64_t top_k;      /* unless 0: only logits that reach the top_k-th largest are drawn */
    int32_t dtype;
    float temperature; /* 0 takes the first of the largest logits */
    float top_p;      /* unless 0: only the largest of those, until they have this share of the probability */
    int32_t reserved; /* must be 0 */
    /* Optional arrays of [rows], in the place of those three numbers. A value out of range gives -1. */
    uint64_t temperatures, top_ps; /* f32 */
    uint64_t top_ks;               /* int64 */
    /* Optional; out, f32 [rows]: what sgb_log_probs gives for the tokens. A temperature of 0 counts as 1
     * there. */
    uint64_t log_probs;
} SgbSample;

SGB_API int32_t sgb_sample(const SgbEngine *engine, const SgbSample *sample, const SgbLaunch *launch);
SGB_API int32_t sgb_sample_plan(const SgbEngine *engine, const SgbSample *sample, SgbPlan **plan);

#endif
