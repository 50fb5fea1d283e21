// Checks a descriptor of attention, and turns it into the kernels' arguments.
#include "ops/attention/attention.h"
#include "ops/attention/tensors.h"

// It also fills in their defaults.
static int32_t check_shapes(SgbAttention *a) {
    const struct {
        const char *name;
        int64_t value;
    } sizes[] = {{"batch", a->batch},     {"heads", a->heads}, {"key_heads", a->key_heads},
                 {"queries", a->queries}, {"keys", a->keys},   {"value_depth", a->value_depth}};
    for (size_t i = 0; i < SGB_COUNT(sizes); i++)
        SGB_TRY(sgb_check_not_negative(sizes[i].name, sizes[i].value));
    SGB_TRY(sgb_check_contract(a->contract));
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

static int32_t check_options(const SgbAttention *a) {
    const struct {
        const char *name;
        int64_t value;
    } sizes[] = {{"queries", a->queries},
                 {"keys", a->keys},
                 {"total_queries", a->total_queries},
                 {"total_keys", a->total_keys},
                 {"new_keys", a->new_keys},
                 {"pages", a->pages},
                 {"page_size", a->page_size},
                 {"alibi_stride", a->alibi_stride},
                 {"block_table_stride", a->block_table_stride}};
    for (size_t i = 0; i < SGB_COUNT(sizes); i++) {
        SGB_TRY(sgb_check_not_negative(sizes[i].name, sizes[i].value));
        if (sizes[i].value > SGB_LONGEST_SEQUENCE)
            return sgb_fail(SGB_ERR_UNCOVERED, "%s is %" PRId64 ", and attention covers up to %d",
                            sizes[i].name, sizes[i].value, SGB_LONGEST_SEQUENCE);
    }
    SGB_TRY(sgb_check_not_negative("window", a->window));
    SGB_TRY(sgb_check_not_negative("lookahead", a->lookahead));
    SGB_TRY(sgb_check_choice("end_aligned", a->end_aligned, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_choice("checked", a->checked, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_reserved(a->reserved));
    if (!(a->dropout >= 0 && a->dropout <= 1))
        return sgb_fail(SGB_ERR_INVALID_ARG, "dropout is %g, outside 0 to 1", a->dropout);
    if (sgb_to_bits(a->softcap) << 1 && !(a->softcap >= 0x1p-40F && a->softcap <= 0x1p40F))
        return sgb_fail(SGB_ERR_INVALID_ARG, "softcap is %g, neither 0 nor from 2^-40 to 2^40", a->softcap);
    if (sgb_times(sgb_times(a->batch, a->key_heads), a->new_keys) > SGB_MAX_UNITS)
        return sgb_fail(SGB_ERR_UNCOVERED, "%" PRId64 " new keys of each head are more than one call covers",
                        a->new_keys);
    return SGB_OK;
}

static int32_t check_combination(const SgbAttention *a, bool backward) {
    const bool cached = a->key_lengths || a->key_starts || a->first_positions || a->block_table;
    const struct {
        bool broken;
        const char *rule;
    } rules[] = {
        {a->lookahead && !a->causal, "lookahead needs causal"},
        {sgb_to_bits(a->dropout) << 1 && !a->dropout_seed, "dropout needs dropout_seed"},
        {a->mask_kind && (cached || a->cu_seqlens_q || a->cu_seqlens_k),
         "a mask cannot go with packed sequences or a cache"},
        {a->total_queries && !a->cu_seqlens_q, "total_queries needs cu_seqlens_q"},
        {a->total_keys && (!a->cu_seqlens_k || a->block_table),
         "total_keys needs cu_seqlens_k, and no block_table"},
        {(a->pages || a->page_size) && !a->block_table && a->batch && a->keys,
         "pages and page_size need block_table"},
        {a->block_table && a->keys && !(a->pages && a->page_size), "block_table needs pages and page_size"},
        {a->new_keys && (!a->key_lengths || a->cu_seqlens_k) && a->batch,
         "new_keys needs key_lengths, and no cu_seqlens_k"},
        {(a->new_k.base || a->new_v.base) && !a->new_keys, "new_k and new_v need new_keys"},
        {backward && cached,
         "the backward pass takes no key_lengths, key_starts, first_positions or block_table"},
        {backward && a->dmask.base && a->mask_kind != SGB_MASK_ADDITIVE, "dmask needs an additive mask"},
        {backward && a->dsinks && !a->sinks, "dsinks needs sinks"}};
    for (size_t i = 0; i < SGB_COUNT(rules); i++)
        if (rules[i].broken)
            return sgb_fail(SGB_ERR_INVALID_ARG, "%s", rules[i].rule);
    return SGB_OK;
}

static int32_t place_tensors(const SgbAttention *a, bool backward, SgbAttentionArgs *args,
                             SgbOutline *outline) {
    const bool packs_keys = a->cu_seqlens_k && !a->block_table, appends = a->new_keys > 0;
    const int size = sgb_type_size(a->dtype);
    const SgbHeadsShape queries = {a->cu_seqlens_q ? 1 : a->batch, a->heads,
                                   a->cu_seqlens_q ? a->total_queries : a->queries};
    const SgbHeadsShape keys = {a->block_table ? a->pages
                                : packs_keys   ? 1
                                               : a->batch,
                                a->key_heads,
                                a->block_table ? a->page_size
                                : packs_keys   ? a->total_keys
                                               : a->keys};
    const SgbHeadsShape fresh = {a->batch, a->key_heads, a->new_keys};
    const SgbHeadsTensor tensors[] = {
        {"q", &a->q, &args->q, queries, a->depth, size},
        {"k", &a->k, &args->k, keys, a->depth, size, appends},
        {"v", &a->v, &args->v, keys, a->value_depth, size, appends},
        {"new_k", &a->new_k, &args->new_k, fresh, a->depth, size},
        {"new_v", &a->new_v, &args->new_v, fresh, a->value_depth, size},
        {"the mask", &a->mask, &args->mask, queries, a->mask_kind ? a->keys : 0,
         args->mask_type == SGB_BOOLEAN ? 1 : sgb_type_size(args->mask_type)},
        {"out", &a->out, &args->out, queries, a->value_depth, size, !backward},
        {"dout", &a->dout, &args->dout, queries, a->value_depth, size},
        {"dq", &a->dq, &args->dq, queries, a->depth, size, true},
        {"dk", &a->dk, &args->dk, keys, a->depth, size, true},
        {"dv", &a->dv, &args->dv, keys, a->value_depth, size, true},
        {"dmask", &a->dmask, &args->dmask, queries, a->dmask.base ? a->keys : 0, 4, true}};
    for (size_t i = 0; i < SGB_COUNT(tensors) && (backward || tensors[i].given != &a->dout); i++)
        SGB_TRY(sgb_place_heads(&tensors[i], outline));
    args->aligned = args->q.base && sgb_heads_are_aligned(&args->q) && sgb_heads_are_aligned(&args->k) &&
                    sgb_heads_are_aligned(&args->v) && sgb_heads_are_aligned(&args->dout) &&
                    (a->depth | a->value_depth) * size % 16 == 0;
    return SGB_OK;
}

static int32_t place_arrays(const SgbAttention *a, bool backward, const SgbAttentionArgs *args,
                            SgbOutline *outline) {
    const int64_t rows = sgb_attention_rows(args),
                  columns = a->page_size ? sgb_ceil_div(a->keys, a->page_size) : 0;
    const SgbRegion inputs[] = {
        sgb_optional_vector("cu_seqlens_q", a->cu_seqlens_q, 4, a->batch + 1),
        sgb_optional_vector("cu_seqlens_k", a->cu_seqlens_k, 4, a->batch + 1),
        sgb_optional_vector("key_lengths", a->key_lengths, 4, a->batch),
        sgb_optional_vector("key_starts", a->key_starts, 4, a->batch),
        sgb_optional_vector("first_positions", a->first_positions, 4, a->batch),
        sgb_optional_vector("sinks", a->sinks, 4, a->heads),
        sgb_optional_vector("dropout_seed", a->dropout_seed, 8, 1),
        sgb_matrix_region("alibi_slopes", a->alibi_slopes, 4,
                          a->alibi_slopes ? (a->alibi_stride ? a->batch : 1) : 0, a->heads, a->alibi_stride),
        sgb_matrix_region("block_table", a->block_table, 4, a->block_table ? a->batch : 0, columns,
                          args->block_table_stride)};
    for (size_t i = 0; i < SGB_COUNT(inputs); i++)
        SGB_TRY(sgb_reads(outline, inputs[i]));
    const SgbRegion statistics =
        sgb_matrix_region("statistics", a->statistics, 4, backward || a->statistics, 2 * rows, 0);
    SGB_TRY((backward ? sgb_reads : sgb_writes)(outline, statistics));
    return sgb_writes(
        outline, sgb_optional_vector(backward ? "dsinks" : "lse", backward ? a->dsinks : a->lse, 4, rows));
}

// An offset that only hides keys means the same from the longest sequence on, so there it may be any number.
static int32_t check_diagonal(SgbAttention *a) {
    const int64_t near = sgb_max(sgb_min(a->causal_offset, SGB_LONGEST_SEQUENCE), -SGB_LONGEST_SEQUENCE);
    if (near != a->causal_offset &&
        (a->window || a->lookahead || a->alibi_slopes || sgb_to_bits(a->dropout) << 1))
        return sgb_fail(SGB_ERR_UNCOVERED,
                        "causal_offset is %" PRId64
                        ", and with a window, ALiBi or dropout attention covers up to %d either way",
                        a->causal_offset, SGB_LONGEST_SEQUENCE);
    a->causal_offset = near;
    return SGB_OK;
}

int32_t sgb_check_attention(SgbAttention given, bool backward, SgbAttentionProblem *problem,
                            SgbOutline *outline) {
    SgbAttention *a = &given;
    SgbAttentionArgs *args = &problem->args;
    SGB_TRY(check_shapes(a));
    SGB_TRY(check_options(a));
    SGB_TRY(check_combination(a, backward));
    SGB_TRY(check_diagonal(a));
    problem->backward = backward;
    outline->guarantee = sgb_fixed_order(a->tier, a->dtype);
    const int64_t unlimited = SGB_NO_ORIGIN / 2;
    const bool moderate = fabsf(a->scale) >= 0x1p-40F && fabsf(a->scale) <= 0x1p40F;
    *args =
        (SgbAttentionArgs){.statistics = a->statistics,
                           .lse = a->lse,
                           .sinks = a->sinks,
                           .dsinks = a->dsinks,
                           .alibi_slopes = a->alibi_slopes,
                           .dropout_seed = a->dropout_seed,
                           .cu_seqlens_q = a->cu_seqlens_q,
                           .cu_seqlens_k = a->cu_seqlens_k,
                           .key_lengths = a->key_lengths,
                           .key_starts = a->key_starts,
                           .first_positions = a->first_positions,
                           .block_table = a->keys ? a->block_table : 0,
                           .alibi_stride = a->alibi_stride,
                           .block_table_stride = a->block_table_stride,
                           .batch = (int32_t)a->batch,
                           .heads = (int32_t)a->heads,
                           .num_kv_heads = (int32_t)a->key_heads,
                           .head_dim = (int32_t)a->depth,
                           .v_head_dim = (int32_t)a->value_depth,
                           .queries = (int32_t)a->queries,
                           .keys = (int32_t)a->keys,
                           .total_queries = (int32_t)a->total_queries,
                           .total_keys = (int32_t)a->total_keys,
                           .new_keys = (int32_t)a->new_keys,
                           .pages = (int32_t)a->pages,
                           .group = sgb_divisor(a->heads ? a->heads / a->key_heads : 1),
                           .page_size = sgb_divisor(sgb_max(a->page_size, 1)),
                           .diagonal = (int32_t)a->causal_offset,
                           .end_aligned = a->end_aligned,
                           .lookahead = (int32_t)(a->causal ? sgb_min(a->lookahead, unlimited) : unlimited),
                           .window = (int32_t)(a->window ? sgb_min(a->window, unlimited) : unlimited),
                           .type = a->dtype,
                           .mask_type = a->mask_kind == SGB_MASK_BOOLEAN ? SGB_BOOLEAN : a->mask_dtype,
                           .on_tensor_cores = a->tier == SGB_TIER_TENSOR,
                           .checked = a->checked && (a->cu_seqlens_q || a->cu_seqlens_k || a->key_lengths ||
                                                     a->key_starts || a->block_table),
                           .scale = a->scale,
                           .softcap = a->softcap,
                           .dropout = a->dropout,
                           .prescale = moderate ? copysignf(1, a->scale) : a->scale,
                           .unit = moderate ? fabsf(a->scale) : 1};
    if (!a->block_table_stride && a->page_size)
        args->block_table_stride = sgb_ceil_div(a->keys, a->page_size);
    SGB_TRY(place_tensors(a, backward, args, outline));
    SGB_TRY(place_arrays(a, backward, args, outline));
    // Packed tensors and pages may have rows although no sequence does.
    outline->has_work = outline->has_work && a->batch && (a->queries || (backward ? a->keys : a->new_keys));
    return SGB_OK;
}

int64_t sgb_lay_out_mask_ranges(const SgbAttentionArgs *args, SgbHeadsView *ranges) {
    const int64_t counts[] = {args->mask.row ? args->queries : 1, args->mask.head ? args->heads : 1,
                              args->mask.batch ? args->batch : 1};
    int64_t *const strides[] = {&ranges->row, &ranges->head, &ranges->batch};
    int64_t rows = args->mask.base != 0;
    for (size_t i = 0; i < SGB_COUNT(counts); i++) {
        *strides[i] = counts[i] > 1 ? rows * (int64_t)sizeof(SgbVisible) : 0;
        rows *= counts[i];
    }
    return rows;
}
