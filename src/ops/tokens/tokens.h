// What the files of the tokens op share. Its problems are the kernels' arguments.
#ifndef SGB_OPS_TOKENS_TOKENS_H
#define SGB_OPS_TOKENS_TOKENS_H

#include "runtime/operation.h"
#include "sgemm_bi/tokens.h"
#include "tokens/args.h"

extern const SgbKernelTable sgb_tokens_kernels;

int32_t sgb_cpu_log_probs(const SgbCpu *cpu, const void *problem);
int32_t sgb_cpu_sample(const SgbCpu *cpu, const void *problem);
void sgb_emit_log_probs(SgbSink *sink, const void *problem, const void *choice);
void sgb_emit_sample(SgbSink *sink, const void *problem, const void *choice);

#endif
