// What the files of the attention op share. Its softmax is online: it makes one pass over the keys.
#ifndef SGB_OPS_ATTENTION_ATTENTION_H
#define SGB_OPS_ATTENTION_ATTENTION_H

#include "attention/order.h"
#include "runtime/operation.h"
#include "sgemm_bi/attention.h"

typedef struct {
    SgbAttentionArgs args; // without the workspace
    bool backward;
} SgbAttentionProblem;

extern const SgbKernelTable sgb_attention_kernels;

int32_t sgb_check_attention(SgbAttention given, bool backward, SgbAttentionProblem *problem,
                            SgbOutline *outline);

int32_t sgb_cpu_attention(const SgbCpu *cpu, const SgbAttentionArgs *args);
int32_t sgb_cpu_attention_backward(const SgbCpu *cpu, const SgbAttentionArgs *args);

int32_t sgb_choose_attention(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_attention(SgbSink *sink, const void *problem, const void *choice);

// Of the arrays with an entry for each query of each head.
static inline int64_t sgb_attention_rows(const SgbAttentionArgs *args) {
    return (int64_t)args->heads *
           (args->cu_seqlens_q ? args->total_queries : (int64_t)args->batch * args->queries);
}

// Sets the strides of `ranges`, and gives the number of the mask's distinct rows.
int64_t sgb_lay_out_mask_ranges(const SgbAttentionArgs *args, SgbHeadsView *ranges);

#endif
