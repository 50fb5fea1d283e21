// The entry points of the delta op, and their checks.
#include "sgemm_bi/delta.h"

#include "common/functions.h"
#include "ops/delta/delta.h"

_Static_assert(SGB_DELTA_CHUNK == SGB_SIDE && SGB_DELTA_MAX_DIM == SGB_MOST_ATOMS * SGB_SIDE,
               "kernels agree");

enum { MOST_HEADS = 1 << 16 };

static int32_t check_shape(const SgbDelta *d) {
    SGB_TRY(sgb_check_choice("rule", d->rule, SGB_RULE_DELTA, SGB_RULE_MAMBA2, "an SGB_RULE_"));
    SGB_TRY(sgb_check_dtype("dtype", d->dtype));
    SGB_TRY(sgb_check_range("heads", d->heads, 1, MOST_HEADS));
    SGB_TRY(sgb_check_range("key_dim", d->key_dim, 1, SGB_DELTA_MAX_DIM));
    SGB_TRY(sgb_check_range("value_dim", d->value_dim, 1, SGB_DELTA_MAX_DIM));
    return sgb_check_range("decay_dim", d->decay_dim, 0, 1);
}

static int32_t next_part(int32_t *end, int64_t bytes) {
    const int32_t start = *end;
    *end += (int32_t)sgb_round_up(bytes, 128);
    return start;
}

static SgbStateLayout layout_of(const SgbDelta *d) {
    const int64_t size = sgb_type_size(d->dtype), values = SGB_SIDE * d->value_dim * size;
    const int squares = sgb_atoms_in((int)d->key_dim) * sgb_atoms_in((int)d->value_dim);
    const bool is_delta = d->rule == SGB_RULE_DELTA;
    SgbStateLayout at = {0};
    next_part(&at.bytes, 4 * d->key_dim * d->value_dim);
    at.rounded = next_part(&at.bytes, size == 2 ? 2 * SGB_SQUARE * squares : 0);
    at.k = next_part(&at.bytes, SGB_SIDE * d->key_dim * size);
    at.u = next_part(&at.bytes, values);
    at.r = is_delta ? next_part(&at.bytes, values) : at.u;
    at.t = next_part(&at.bytes, is_delta ? 4 * SGB_SQUARE : 0);
    at.logs = next_part(&at.bytes, 4 * SGB_SIDE);
    at.betas = next_part(&at.bytes, 4 * SGB_SIDE);
    return at;
}

int32_t sgb_delta_state_bytes(const SgbDelta *delta, int64_t *bytes) {
    SgbDelta d;
    SGB_TRY(sgb_read_struct(&d, sizeof d, delta, SGB_SIZE_THROUGH(SgbDelta, force), "SgbDelta"));
    SGB_TRY(check_shape(&d));
    if (!bytes)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", "bytes is NULL");
    *bytes = d.heads * layout_of(&d).bytes;
    return SGB_OK;
}

static bool has_beta(const SgbDelta *d) {
    return d->rule == SGB_RULE_DELTA || !d->a_log;
}

static int32_t check_settings(const SgbDelta *d) {
    SGB_TRY(check_shape(d));
    SGB_TRY(sgb_check_tier(d->tier, d->dtype));
    SGB_TRY(sgb_check_dtype("g_dtype", d->g_dtype));
    SGB_TRY(sgb_check_dtype("beta_dtype", d->beta_dtype));
    SGB_TRY(sgb_check_dtype("parameter_dtype", d->parameter_dtype));
    SGB_TRY(sgb_check_reserved(d->reserved));
    if (d->key_heads < 1 || d->heads % d->key_heads)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "key_heads is %" PRId64 ", which does not divide the %" PRId64 " heads", d->key_heads,
                        d->heads);
    if (!d->a_log != !d->dt_bias)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", "a_log and dt_bias go together");
    if (d->beta && !has_beta(d))
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", "with an a_log, Mamba-2 takes no beta");
    if (!(d->least_dt >= 0.0F && (d->most_dt == 0.0F || d->most_dt >= d->least_dt)))
        return sgb_fail(SGB_ERR_INVALID_ARG, "least_dt is %g and most_dt is %g, which must ascend from 0",
                        (double)d->least_dt, (double)d->most_dt);
    return SGB_OK;
}

// An array of [tokens, heads, width].
typedef struct {
    const char *name, *pitch_name;
    uint64_t base;
    int64_t pitch, heads, width;
    int type;
    bool used, written;
    SgbView *view; // may be NULL
} Array;

static int32_t list_array(Array a, int64_t tokens, SgbOutline *outline) {
    const int size = sgb_type_size(a.type);
    SGB_TRY(sgb_check_pitch(a.pitch_name, &a.pitch, a.heads * a.width));
    if (a.view)
        *a.view = (SgbView){a.base, tokens > 1 ? sgb_times(a.pitch, size) : 0, a.width * size, 0, a.type};
    return (a.written ? sgb_writes : sgb_reads)(
        outline, sgb_matrix_region(a.name, a.base, size, tokens, a.heads * a.width, a.pitch));
}

static int32_t list_arrays(const SgbDelta *d, bool backward, SgbDeltaArgs *args, SgbOutline *outline) {
    const int64_t heads = d->heads, tokens = d->sequences.tokens;
    const Array arrays[] = {
        {"q", "ld_q", d->q, d->ld_q, d->key_heads, d->key_dim, d->dtype, true, false, &args->q},
        {"k", "ld_k", d->k, d->ld_k, d->key_heads, d->key_dim, d->dtype, true, false, &args->k},
        {"v", "ld_v", d->v, d->ld_v, heads, d->value_dim, d->dtype, true, false, &args->v},
        {"g", "ld_g", d->g, d->ld_g, heads, 1, d->g_dtype, true, false, &args->g},
        {"beta", "ld_beta", d->beta, d->ld_beta, heads, 1, d->beta_dtype, has_beta(d), false, &args->beta},
        {"out", "", d->out, 0, heads, d->value_dim, d->dtype, !backward, true, &args->out},
        {"dout", "", d->dout, 0, heads, d->value_dim, d->dtype, backward, false, &args->dout},
        {"dq", "", d->dq, 0, d->key_heads, d->key_dim, d->dtype, backward, true},
        {"dk", "", d->dk, 0, d->key_heads, d->key_dim, d->dtype, backward, true},
        {"dv", "", d->dv, 0, heads, d->value_dim, d->dtype, backward, true, &args->out},
        {"dg", "", d->dg, 0, heads, 1, SGB_F32, backward, true},
        {"dbeta", "", d->dbeta, 0, heads, 1, SGB_F32, backward && has_beta(d), true},
        {"da_log", "", d->da_log, 0, heads, 1, SGB_F32, backward && d->a_log, true}};
    for (size_t i = 0; i < SGB_COUNT(arrays); i++)
        if (arrays[i].used)
            SGB_TRY(list_array(arrays[i], tokens, outline));
    const int size = sgb_type_size(d->parameter_dtype);
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("a_log", d->a_log, size, heads)));
    return sgb_reads(outline, sgb_optional_vector("dt_bias", d->dt_bias, size, heads));
}

static int32_t check(const SgbDelta *d, bool backward, SgbDeltaArgs *args, SgbOutline *outline) {
    SGB_TRY(check_settings(d));
    *args = (SgbDeltaArgs){.a_log = d->a_log,
                           .dt_bias = d->dt_bias,
                           .dq = d->dq,
                           .dk = d->dk,
                           .dg = d->dg,
                           .dbeta = d->dbeta,
                           .da_log = d->da_log,
                           .layout = layout_of(d),
                           .heads = (int32_t)d->heads,
                           .group = (int32_t)(d->heads / d->key_heads),
                           .key_dim = (int32_t)d->key_dim,
                           .value_dim = (int32_t)d->value_dim,
                           .slices = sgb_atoms_in((int)d->value_dim),
                           .type = d->dtype,
                           .parameter_type = d->parameter_dtype,
                           .is_delta = d->rule == SGB_RULE_DELTA,
                           .on_tensor_cores = d->tier == SGB_TIER_TENSOR,
                           .scale = d->scale,
                           .least_dt = d->least_dt,
                           .most_dt = d->most_dt == 0.0F ? SGB_INFINITY : d->most_dt,
                           .atoms = sgb_atoms_in((int)d->key_dim)};
    outline->guarantee = sgb_fixed_order(d->tier, d->dtype);
    SGB_TRY(sgb_check_sequences(d->sequences, d->heads * args->layout.bytes, backward, &args->sequences,
                                outline));
    return list_arrays(d, backward, args, outline);
}

static int32_t check_forward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(descriptor, false, problem, outline);
}

static int32_t check_backward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(descriptor, true, problem, outline);
}

SGB_DESCRIPTOR(SgbDelta, force, offsetof(SgbDelta, force), .out = 1, .q = 1, .k = 1, .v = 1, .g = 1,
               .beta = 1, .a_log = 1, .dt_bias = 1, .dout = 1, .dq = 1, .dk = 1, .dv = 1, .dg = 1, .dbeta = 1,
               .da_log = 1, SGB_SEQUENCES_ADDRESSES);
SGB_OPERATION(delta, SgbDelta, SgbDeltaArgs, SGB_FAMILY_DELTA, check_forward, sgb_cpu_delta, sgb_choose_delta,
              sgb_emit_delta);
SGB_OPERATION(delta_backward, SgbDelta, SgbDeltaArgs, SGB_FAMILY_DELTA, check_backward, sgb_cpu_delta,
              sgb_choose_delta, sgb_emit_delta);

const SgbOp sgb_delta_op = {"delta", SGB_FAMILY_DELTA, &sgb_delta_kernels,
                            (const SgbOperation *const[]){&delta_operation, &delta_backward_operation, NULL}};
