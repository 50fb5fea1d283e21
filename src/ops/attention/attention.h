// What the files of the attention op share. A problem has passed validation, and both the planner and the CPU
// take it.
#ifndef SGB_OPS_ATTENTION_ATTENTION_H
#define SGB_OPS_ATTENTION_ATTENTION_H

#include "attention/args.h"
#include "runtime/operation.h"

typedef struct {
    SgbAttentionArgs args; // without the workspace
    int32_t tier;
} SgbAttentionProblem;

extern const SgbKernelTable sgb_attention_kernels;

int32_t sgb_cpu_attention(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_attention(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_attention(SgbSink *sink, const void *problem, const void *choice);

int32_t sgb_cpu_attention_backward(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_attention_backward(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_attention_backward(SgbSink *sink, const void *problem, const void *choice);

#endif
