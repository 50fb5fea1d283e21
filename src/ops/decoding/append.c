// Rotating and caching tokens: the checks, the CPU's loop and the launch.
#include "ops/attention/tensors.h"
#include "ops/decoding/decoding.h"

static int32_t check_numbers(SgbRopeAppend *r) {
    const struct {
        const char *name;
        int64_t value, least, most;
    } sizes[] = {{"batch", r->batch, 0, SGB_MAX_UNITS},
                 {"heads", r->heads, 0, 1 << 20},
                 {"num_kv_heads", r->num_kv_heads, 0, 1 << 20},
                 {"positions", r->positions, 0, SGB_MAX_UNITS},
                 {"head_dim", r->head_dim, 1, SGB_WIDEST_APPENDED},
                 {"rotary_dim", r->rotary_dim, 0, r->head_dim},
                 {"pages", r->pages, 0, SGB_MAX_UNITS},
                 {"page_size", r->page_size, 1, SGB_MAX_UNITS},
                 {"block_table_stride", r->block_table_stride, 0, SGB_MAX_UNITS}};
    for (size_t i = 0; i < SGB_COUNT(sizes); i++)
        if (sizes[i].value < sizes[i].least || sizes[i].value > sizes[i].most)
            return sgb_fail(SGB_ERR_INVALID_ARG, "%s is %" PRId64 ", not %" PRId64 " to %" PRId64,
                            sizes[i].name, sizes[i].value, sizes[i].least, sizes[i].most);
    SGB_TRY(sgb_check_dtype("dtype", r->dtype));
    SGB_TRY(sgb_check_reserved(r->reserved));
    r->rotary_dim = r->rotary_dim ? r->rotary_dim : r->head_dim;
    if (r->rotary_dim % 2)
        return sgb_fail(SGB_ERR_INVALID_ARG, "rotary_dim is %" PRId64 ", which is odd", r->rotary_dim);
    if (r->slots && (r->key_lengths || r->block_table))
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", "slots cannot go with key_lengths or block_table");
    if (sgb_times(r->batch * r->positions, r->heads + 2 * r->num_kv_heads) > SGB_MAX_UNITS ||
        r->pages * r->page_size > SGB_MAX_UNITS)
        return sgb_fail(SGB_ERR_UNCOVERED, "%s",
                        "the heads or the cache's slots are more than one call covers");
    return SGB_OK;
}

int32_t sgb_check_append(const void *descriptor, void *problem, SgbOutline *outline) {
    SgbRopeAppend r = *(const SgbRopeAppend *)descriptor;
    SgbAppendArgs *args = problem;
    SGB_TRY(check_numbers(&r));
    const int size = sgb_type_size(r.dtype);
    const int64_t tokens = r.batch * r.positions, heads = r.heads + 2 * r.num_kv_heads;
    const SgbHeadsShape queries = {r.batch, r.heads, r.positions},
                        keys = {r.batch, r.num_kv_heads, r.positions}, tables = {r.batch, 1, r.positions},
                        cache = {tokens ? r.pages : 0, r.num_kv_heads, r.page_size};
    const SgbHeadsTensor tensors[] = {
        {"q", &r.q, &args->x[SGB_OF_Q], queries, r.head_dim, size},
        {"k", &r.k, &args->x[SGB_OF_K], keys, r.head_dim, size},
        {"v", &r.v, &args->x[SGB_OF_V], keys, r.head_dim, size},
        {"cos", &r.cos, &args->cos, tables, r.rotary_dim, size},
        {"sin", &r.sin, &args->sin, tables, r.rotary_dim, size},
        {"q_out", &r.q_out, &args->out[SGB_OF_Q], queries, r.head_dim, size, true},
        {"k_cache", &r.k_cache, &args->out[SGB_OF_K], cache, r.head_dim, size, true},
        {"v_cache", &r.v_cache, &args->out[SGB_OF_V], cache, r.head_dim, size, true}};
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    *args = (SgbAppendArgs){.slots = r.slots,
                            r.key_lengths,
                            r.block_table,
                            r.block_table_stride,
                            (int32_t)(tokens * heads),
                            (int32_t)r.heads,
                            (int32_t)r.num_kv_heads,
                            (int32_t)r.head_dim,
                            (int32_t)(r.rotary_dim / 2),
                            (int32_t)r.pages,
                            r.dtype,
                            sgb_divisor(sgb_max(heads, 1)),
                            sgb_divisor(sgb_max(r.positions, 1)),
                            sgb_divisor(r.page_size)};
    SGB_TRY(sgb_check_norm("q_norm.weight", &r.q_norm, r.head_dim, r.dtype, &args->norms[SGB_OF_Q], outline));
    SGB_TRY(sgb_check_norm("k_norm.weight", &r.k_norm, r.head_dim, r.dtype, &args->norms[SGB_OF_K], outline));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("slots", r.slots, 8, tokens)));
    SGB_TRY(sgb_reads(outline,
                      sgb_matrix_region("key_lengths", r.key_lengths, 4, !r.slots && tokens, r.batch, 0)));
    SGB_TRY(sgb_reads(outline,
                      sgb_optional_vector("block_table", r.block_table, 4, r.batch * r.block_table_stride)));
    for (size_t i = 0; i < SGB_COUNT(tensors); i++)
        SGB_TRY(sgb_place_heads(&tensors[i], outline));
    return SGB_OK;
}

static void append_row(const void *problem, int64_t number) {
    const SgbAppendArgs *args = problem;
    const SgbAppendRow row = sgb_append_row(args, (uint32_t)number);
    const uint64_t to = sgb_append_target(args, &row);
    float squares[SGB_WIDEST_APPENDED] = {0};
    for (int i = 0; i < args->head_dim; i++) {
        const float x = sgb_row_value(args->type, row.x, i, 0.0F);
        squares[i] = x * x;
    }
    for (int half = SGB_WIDEST_APPENDED / 2; half; half /= 2)
        for (int i = 0; i < half; i++)
            squares[i] += squares[i + half];
    const SgbRowState state = sgb_append_state(args, &row, squares[0]);
    for (int i = 0; to && i < args->head_dim; i++)
        sgb_store(args->type, to + (uint64_t)(i * sgb_type_size(args->type)),
                  sgb_append_result(args, args->type, &row, &state, i,
                                    sgb_append_column(args, args->type, &row, i)));
}

int32_t sgb_cpu_append(const SgbCpu *cpu, const void *problem) {
    const SgbAppendArgs *args = problem;
    sgb_cpu_for(cpu, args->rows, 256 + 16L * args->head_dim, append_row, args);
    return SGB_OK;
}

void sgb_emit_append(SgbSink *sink, const void *problem, const void *choice) {
    const SgbAppendArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, SGB_APPEND_SLOTS + args->type, args, sizeof *args);
    step.block[0] = 32 * SGB_APPENDING_WARPS;
    step.grid[0] = (uint32_t)sgb_ceil_div(args->rows, SGB_APPENDING_WARPS);
    sgb_emit(sink, SGB_FAMILY_DECODING, &step);
}
