/* What a trainer logs about the distribution of each row of logits (SGB_FAMILY_ENTROPY). A row's result
 * depends on no other row. */
#ifndef SGEMM_BI_ENTROPY_H
#define SGEMM_BI_ENTROPY_H

#include "tokens.h"

#define SGB_FAMILY_ENTROPY 0x800000U

typedef struct SgbEntropy {
    uint64_t size;
    /* f32 [rows, 3]: the entropy, the sum of the squared probabilities, and the mean of logits / temperature
     */
    uint64_t out;
    uint64_t
        likeliest;   /* out, int64 [rows]: the first of the likeliest tokens, or -1 if no logit is a number */
    uint64_t logits; /* [rows, vocabulary] */
    uint64_t statistics; /* f32 [rows, 2], from sgb_log_probs at the same temperature */
    int64_t rows, vocabulary;
    int32_t dtype;
    float temperature; /* above 0 */
    const char *force; /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
} SgbEntropy;

SGB_API int32_t sgb_entropy(const SgbEngine *engine, const SgbEntropy *call, const SgbLaunch *launch);
SGB_API int32_t sgb_entropy_plan(const SgbEngine *engine, const SgbEntropy *call, SgbPlan **plan);

#endif
