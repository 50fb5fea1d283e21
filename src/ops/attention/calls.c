// The entry points of attention.
#include "sgemm_bi/attention.h"

#include "ops/attention/attention.h"

static int32_t check_forward(const void *given, void *problem, SgbOutline *outline) {
    return sgb_check_attention(*(const SgbAttention *)given, false, problem, outline);
}

static int32_t check_backward(const void *given, void *problem, SgbOutline *outline) {
    return sgb_check_attention(*(const SgbAttention *)given, true, problem, outline);
}

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    const SgbAttentionProblem *p = problem;
    for (int i = 0; p->args.checked && i < p->args.batch; i++) {
        const char *rule = sgb_misfit(&p->args, i, 0, 1);
        if (rule)
            return sgb_fail(SGB_ERR_INVALID_ARG, "in sequence %d, %s", i, rule);
    }
    return (p->backward ? sgb_cpu_attention_backward : sgb_cpu_attention)(cpu, &p->args);
}

SGB_DESCRIPTOR(SgbAttention, scale, offsetof(SgbAttention, force), .out.base = 1, .q.base = 1, .k.base = 1,
               .v.base = 1, .mask.base = 1, .statistics = 1, .dout.base = 1, .dq.base = 1, .dk.base = 1,
               .dv.base = 1, .dropout_seed = 1, .alibi_slopes = 1, .sinks = 1, .lse = 1, .dsinks = 1,
               .dmask.base = 1, .cu_seqlens_q = 1, .cu_seqlens_k = 1, .key_lengths = 1, .key_starts = 1,
               .first_positions = 1, .block_table = 1, .new_k.base = 1, .new_v.base = 1);
SGB_OPERATION(attention, SgbAttention, SgbAttentionProblem, SGB_FAMILY_ATTENTION, check_forward, on_cpu,
              sgb_choose_attention, sgb_emit_attention);
SGB_OPERATION(attention_backward, SgbAttention, SgbAttentionProblem, SGB_FAMILY_ATTENTION, check_backward,
              on_cpu, sgb_choose_attention, sgb_emit_attention);

const SgbOp sgb_attention_op = {
    "attention", SGB_FAMILY_ATTENTION, &sgb_attention_kernels,
    (const SgbOperation *const[]){&attention_operation, &attention_backward_operation, NULL}};
