// What the files of the tokens op share.
#ifndef SGB_OPS_TOKENS_TOKENS_H
#define SGB_OPS_TOKENS_TOKENS_H

#include "runtime/operation.h"
#include "sgemm_bi/tokens.h"
#include "tokens/args.h"

// The tokens are scored if `scores` has an `out`.
typedef struct {
    SgbSampleArgs draws;
    SgbLogProbArgs scores;
} SgbSampleProblem;

extern const SgbKernelTable sgb_tokens_kernels;

int32_t sgb_cpu_log_probs(const SgbCpu *cpu, const void *problem);
int32_t sgb_cpu_sample(const SgbCpu *cpu, const void *problem);
void sgb_emit_log_probs(SgbSink *sink, const void *problem, const void *choice);
int32_t sgb_choose_sample(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_sample(SgbSink *sink, const void *problem, const void *choice);

#endif
