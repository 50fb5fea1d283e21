// The entry points of attention, and their checks.
#include "sgemm_bi/attention.h"

#include "ops/attention/attention.h"

_Static_assert(SGB_ATTENTION_MAX_DEPTH <= SGB_ROW_LANES, "a row of dout fits the accumulators");

static int32_t check_numbers(SgbAttention *a) {
    const struct {
        const char *name;
        int64_t value;
    } sizes[] = {{"batch", a->batch},     {"heads", a->heads}, {"key_heads", a->key_heads},
                 {"queries", a->queries}, {"keys", a->keys},   {"value_depth", a->value_depth}};
    for (size_t i = 0; i < SGB_COUNT(sizes); i++)
        SGB_TRY(sgb_check_not_negative(sizes[i].name, sizes[i].value));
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
    if (a->depth < 1 || sgb_max(a->depth, a->value_depth) > SGB_ATTENTION_MAX_DEPTH)
        return sgb_fail(a->depth < 1 ? SGB_ERR_INVALID_ARG : SGB_ERR_UNCOVERED,
                        "the depths are %" PRId64 " and %" PRId64 ", and attention covers 1 to %d", a->depth,
                        a->value_depth, SGB_ATTENTION_MAX_DEPTH);
    const int64_t heads = sgb_times(sgb_max(a->batch, 1), sgb_max(a->heads, 1));
    if (sgb_times(heads, sgb_max(sgb_max(a->queries, a->keys / 16 + 1), 1)) > SGB_MAX_UNITS ||
        sgb_plus(a->queries, a->keys) > SGB_MAX_UNITS)
        return sgb_fail(SGB_ERR_UNCOVERED,
                        "%" PRId64 " x %" PRId64 " heads of %" PRId64 " queries and %" PRId64
                        " keys are more than one call covers",
                        a->batch, a->heads, a->queries, a->keys);
    return SGB_OK;
}

typedef struct {
    const char *name;
    const SgbHeads *given;
    SgbHeadsView *view;
    int64_t heads, rows, width;
    int size;
    bool written;
} Tensor;

typedef struct {
    int64_t count, stride;
} Axis;

// A region has two strided axes, so the axis with the least stride counts as part of a row.
static int32_t place(const Tensor *t, int64_t batch, SgbOutline *outline) {
    Axis axes[] = {
        {batch, t->given->batch_stride}, {t->heads, t->given->head_stride}, {t->rows, t->given->row_stride}};
    if (batch == 0 || t->heads == 0 || t->rows == 0 || t->width == 0)
        return SGB_OK;
    for (int i = 0; i < 3; i++) {
        if (axes[i].stride < 0)
            return sgb_fail(SGB_ERR_INVALID_ARG, "%s has a stride of %" PRId64 ", below 0", t->name,
                            axes[i].stride);
        axes[i].stride *= axes[i].count > 1;
    }
    *t->view = (SgbHeadsView){t->given->base, sgb_times(axes[0].stride, t->size),
                              sgb_times(axes[1].stride, t->size), sgb_times(axes[2].stride, t->size)};
    for (int i = 0; i < 3; i++) {
        const Axis left = axes[i % 2], right = axes[i % 2 + 1];
        axes[i % 2 + (left.stride > right.stride)] = left;
        axes[i % 2 + (left.stride <= right.stride)] = right;
    }
    int64_t span = t->width;
    for (int i = 0; i < 3; i++) {
        if (t->written && axes[i].count > 1 && axes[i].stride < span)
            return sgb_fail(SGB_ERR_INVALID_ARG,
                            "%s has a stride of %" PRId64 " over %" PRId64 " elements, so it overlaps itself",
                            t->name, axes[i].stride, span);
        span = sgb_plus(span, sgb_times(axes[i].count - 1, axes[i].stride));
    }
    const int64_t run = sgb_plus(t->width, sgb_times(axes[0].count - 1, axes[0].stride));
    const SgbRegion region = {
        t->name, t->given->base, t->size,       axes[2].count, axes[1].stride ? axes[1].count : 1,
        run,     axes[2].stride, axes[1].stride};
    return (t->written ? sgb_writes : sgb_reads)(outline, region);
}

static bool is_aligned(const SgbHeadsView *view) {
    return (view->base | (uint64_t)(view->batch | view->head | view->row)) % 16 == 0;
}

static int32_t check(const void *given, bool backward, SgbAttentionProblem *p, SgbOutline *outline) {
    SgbAttention a = *(const SgbAttention *)given;
    SgbAttentionArgs *args = &p->args;
    SGB_TRY(check_numbers(&a));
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
    const Tensor tensors[] = {{"q", &a.q, &args->q, a.heads, a.queries, a.depth, size},
                              {"k", &a.k, &args->k, a.key_heads, a.keys, a.depth, size},
                              {"v", &a.v, &args->v, a.key_heads, a.keys, a.value_depth, size},
                              {"the mask", &a.mask, &args->mask, a.heads, a.queries, a.mask_kind ? a.keys : 0,
                               mask_type == SGB_BOOLEAN ? 1 : sgb_type_size(mask_type)},
                              {"out", &a.out, &args->out, a.heads, a.queries, a.value_depth, size, !backward},
                              {"dout", &a.dout, &args->dout, a.heads, a.queries, a.value_depth, size},
                              {"dq", &a.dq, &args->dq, a.heads, a.queries, a.depth, size, true},
                              {"dk", &a.dk, &args->dk, a.key_heads, a.keys, a.depth, size, true},
                              {"dv", &a.dv, &args->dv, a.key_heads, a.keys, a.value_depth, size, true}};
    for (size_t i = 0; i < SGB_COUNT(tensors) && (backward || tensors[i].given != &a.dout); i++)
        SGB_TRY(place(&tensors[i], a.batch, outline));
    args->aligned = args->q.base && is_aligned(&args->q) && is_aligned(&args->k) && is_aligned(&args->v) &&
                    is_aligned(&args->dout) && (a.depth | a.value_depth) * size % 16 == 0;
    outline->guarantee = sgb_fixed_order(a.tier, a.dtype);
    const SgbRegion statistics = sgb_matrix_region("statistics", a.statistics, 4, backward || a.statistics,
                                                   2 * a.batch * a.heads * a.queries, 0);
    return (backward ? sgb_reads : sgb_writes)(outline, statistics);
}

static int32_t check_forward(const void *given, void *problem, SgbOutline *outline) {
    return check(given, false, problem, outline);
}

static int32_t check_backward(const void *given, void *problem, SgbOutline *outline) {
    return check(given, true, problem, outline);
}

SGB_DESCRIPTOR(SgbAttention, scale, offsetof(SgbAttention, force), .out.base = 1, .q.base = 1, .k.base = 1,
               .v.base = 1, .mask.base = 1, .statistics = 1, .dout.base = 1, .dq.base = 1, .dk.base = 1,
               .dv.base = 1);
SGB_OPERATION(attention, SgbAttention, SgbAttentionProblem, SGB_FAMILY_ATTENTION, check_forward,
              sgb_cpu_attention, sgb_choose_attention, sgb_emit_attention);
SGB_OPERATION(attention_backward, SgbAttention, SgbAttentionProblem, SGB_FAMILY_ATTENTION, check_backward,
              sgb_cpu_attention_backward, sgb_choose_attention_backward, sgb_emit_attention_backward);

const SgbOp sgb_attention_op = {
    "attention", SGB_FAMILY_ATTENTION, &sgb_attention_kernels,
    (const SgbOperation *const[]){&attention_operation, &attention_backward_operation, NULL}};
