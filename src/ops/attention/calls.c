// The entry points of attention, and their checks.
#include "sgemm_bi/attention.h"

#include "ops/attention/attention.h"
#include "ops/attention/online.h"
#include "ops/attention/tensors.h"

_Static_assert(SGB_ATTENTION_MAX_DEPTH <= SGB_ROW_LANES, "a row of dout fits the accumulators");

static int32_t check_numbers(SgbAttention *a) {
    const struct {
        const char *name;
        int64_t value;
    } sizes[] = {{"batch", a->batch},     {"heads", a->heads}, {"key_heads", a->key_heads},
                 {"queries", a->queries}, {"keys", a->keys},   {"value_depth", a->value_depth}};
    for (size_t i = 0; i < SGB_COUNT(sizes); i++)
        SGB_TRY(sgb_check_not_negative(sizes[i].name, sizes[i].value));
    SGB_TRY(sgb_check_choice("contract", a->contract, 0, 2, "0, 1 or 2"));
    SGB_TRY(sgb_check_dtype("dtype", a->dtype));
    SGB_TRY(sgb_check_dtype("mask_dtype", a->mask_dtype));
    SGB_TRY(sgb_check_tier(a->tier, a->dtype));
    SGB_TRY(sgb_check_choice("causal", a->causal, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_choice("mask_kind", a->mask_kind, SGB_MASK_NONE, SGB_MASK_ADDITIVE, "an SGB_MASK_"));
    a->key_heads = a->key_heads ? a->key_heads : a->heads;
    a->value_depth = a->value_depth ? a->value_depth : a->depth;
    if (a->mask.base && a->mask_kind == SGB_MASK_NONE)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "the mask is at 0x%" PRIx64 ", but mask_kind is SGB_MASK_NONE (0)", a->mask.base);
    if (a->key_heads && (a->heads == 0 || a->heads % a->key_heads))
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "heads is %" PRId64 ", not a positive multiple of key_heads, %" PRId64, a->heads,
                        a->key_heads);
    const int deepest = a->contract == 2 ? SGB_ATTENTION_2_MAX_DEPTH : SGB_ATTENTION_MAX_DEPTH;
    if (a->depth < 1 || sgb_max(a->depth, a->value_depth) > deepest)
        return sgb_fail(a->depth < 1 ? SGB_ERR_INVALID_ARG : SGB_ERR_UNCOVERED,
                        "the depths are %" PRId64 " and %" PRId64 ", and attention covers 1 to %d", a->depth,
                        a->value_depth, deepest);
    const int64_t heads = sgb_times(sgb_max(a->batch, 1), sgb_max(a->heads, 1));
    if (sgb_times(heads, sgb_max(sgb_max(a->queries, a->keys / 16 + 1), 1)) > SGB_MAX_UNITS ||
        sgb_plus(a->queries, a->keys) > SGB_MAX_UNITS)
        return sgb_fail(SGB_ERR_UNCOVERED,
                        "%" PRId64 " x %" PRId64 " heads of %" PRId64 " queries and %" PRId64
                        " keys are more than one call covers",
                        a->batch, a->heads, a->queries, a->keys);
    return SGB_OK;
}

static int32_t check_contract_1(SgbAttention a, bool backward, SgbAttentionProblem *p, SgbOutline *outline) {
    SgbAttentionArgs *args = &p->args;
    for (size_t at = offsetof(SgbAttention, end_aligned); at < sizeof a; at++)
        if (((const char *)&a)[at])
            return sgb_fail(SGB_ERR_INVALID_ARG,
                            "contract is %" PRId32 ", but a field that needs contract 2 is set (byte %zu)",
                            a.contract, at);
    const int size = sgb_type_size(a.dtype),
              mask_type = a.mask_kind == SGB_MASK_BOOLEAN ? SGB_BOOLEAN : a.mask_dtype;
    const int64_t offset = a.causal ? sgb_min(sgb_max(a.causal_offset, -a.queries), a.keys) : a.keys;
    *p = (SgbAttentionProblem){{.normalisers = a.statistics,
                                .batch = a.batch,
                                (int32_t)offset,
                                (int32_t)a.key_heads,
                                (int32_t)a.queries,
                                (int32_t)a.keys,
                                (int32_t)a.depth,
                                (int32_t)a.value_depth,
                                sgb_divisor(a.heads ? a.heads / a.key_heads : 1),
                                a.dtype,
                                mask_type,
                                .scale = a.scale},
                               a.tier};
    const SgbHeadsShape queries = {a.batch, a.heads, a.queries}, keys = {a.batch, a.key_heads, a.keys};
    const SgbHeadsTensor tensors[] = {{"q", &a.q, &args->q, queries, a.depth, size},
                                      {"k", &a.k, &args->k, keys, a.depth, size},
                                      {"v", &a.v, &args->v, keys, a.value_depth, size},
                                      {"the mask", &a.mask, &args->mask, queries, a.mask_kind ? a.keys : 0,
                                       mask_type == SGB_BOOLEAN ? 1 : sgb_type_size(mask_type)},
                                      {"out", &a.out, &args->out, queries, a.value_depth, size, !backward},
                                      {"dout", &a.dout, &args->dout, queries, a.value_depth, size},
                                      {"dq", &a.dq, &args->dq, queries, a.depth, size, true},
                                      {"dk", &a.dk, &args->dk, keys, a.depth, size, true},
                                      {"dv", &a.dv, &args->dv, keys, a.value_depth, size, true}};
    for (size_t i = 0; i < SGB_COUNT(tensors) && (backward || tensors[i].given != &a.dout); i++)
        SGB_TRY(sgb_place_heads(&tensors[i], outline));
    args->aligned = args->q.base && sgb_heads_are_aligned(&args->q) && sgb_heads_are_aligned(&args->k) &&
                    sgb_heads_are_aligned(&args->v) && sgb_heads_are_aligned(&args->dout) &&
                    (a.depth | a.value_depth) * size % 16 == 0;
    const SgbRegion statistics = sgb_matrix_region("statistics", a.statistics, 4, backward || a.statistics,
                                                   2 * a.batch * a.heads * a.queries, 0);
    return (backward ? sgb_reads : sgb_writes)(outline, statistics);
}

typedef struct {
    bool backward, online;
    union {
        SgbAttentionProblem first;
        SgbOnlineArgs second;
    } contract;
} Problem;

static int32_t check(const void *given, bool backward, Problem *p, SgbOutline *outline) {
    SgbAttention a = *(const SgbAttention *)given;
    SGB_TRY(check_numbers(&a));
    p->backward = backward;
    p->online = a.contract == 2;
    outline->guarantee = sgb_fixed_order(a.tier, a.dtype);
    outline->guarantee.contract = a.contract;
    return p->online ? sgb_check_online(&a, backward, &p->contract.second, outline)
                     : check_contract_1(a, backward, &p->contract.first, outline);
}

static int32_t check_forward(const void *given, void *problem, SgbOutline *outline) {
    return check(given, false, problem, outline);
}

static int32_t check_backward(const void *given, void *problem, SgbOutline *outline) {
    return check(given, true, problem, outline);
}

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    const Problem *p = problem;
    if (p->online)
        return (p->backward ? sgb_cpu_online_backward : sgb_cpu_online)(cpu, &p->contract.second);
    return (p->backward ? sgb_cpu_attention_backward : sgb_cpu_attention)(cpu, &p->contract.first);
}

static int32_t choose(SgbPlanner *planner, const void *problem, void *choice) {
    const Problem *p = problem;
    if (p->online)
        return sgb_choose_online(planner, &p->contract.second, p->backward, choice);
    return (p->backward ? sgb_choose_attention_backward : sgb_choose_attention)(planner, &p->contract.first,
                                                                                choice);
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const Problem *p = problem;
    if (p->online)
        sgb_emit_online(sink, &p->contract.second, p->backward, choice);
    else
        (p->backward ? sgb_emit_attention_backward : sgb_emit_attention)(sink, &p->contract.first, choice);
}

SGB_DESCRIPTOR(SgbAttention, scale, offsetof(SgbAttention, force), .out.base = 1, .q.base = 1, .k.base = 1,
               .v.base = 1, .mask.base = 1, .statistics = 1, .dout.base = 1, .dq.base = 1, .dk.base = 1,
               .dv.base = 1, .dropout_seed = 1, .alibi_slopes = 1, .sinks = 1, .lse = 1, .dsinks = 1,
               .dmask.base = 1, .cu_seqlens_q = 1, .cu_seqlens_k = 1, .key_lengths = 1, .key_starts = 1,
               .first_positions = 1, .block_table = 1, .new_k.base = 1, .new_v.base = 1);
SGB_OPERATION(attention, SgbAttention, Problem, SGB_FAMILY_ATTENTION, check_forward, on_cpu, choose, emit);
SGB_OPERATION(attention_backward, SgbAttention, Problem, SGB_FAMILY_ATTENTION, check_backward, on_cpu, choose,
              emit);

static int count_slots(void) {
    return SGB_FIRST_ONLINE_SLOT + sgb_online_kernels.slots();
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    return slot < SGB_FIRST_ONLINE_SLOT
               ? sgb_attention_kernels.describe(device, slot, spec)
               : sgb_online_kernels.describe(device, slot - SGB_FIRST_ONLINE_SLOT, spec);
}

static SgbVariantName name_variant(int index) {
    return index < SGB_FIRST_ONLINE_VARIANT ? sgb_attention_kernels.variant(index)
                                            : sgb_online_kernels.variant(index - SGB_FIRST_ONLINE_VARIANT);
}

static bool has_variant(const SgbDevice *device, int index) {
    return index < SGB_FIRST_ONLINE_VARIANT ||
           sgb_online_kernels.has_variant(device, index - SGB_FIRST_ONLINE_VARIANT);
}

static const SgbKernelTable KERNELS = {count_slots, describe, name_variant, has_variant};

const SgbOp sgb_attention_op = {
    "attention", SGB_FAMILY_ATTENTION, &KERNELS,
    (const SgbOperation *const[]){&attention_operation, &attention_backward_operation, NULL}};
