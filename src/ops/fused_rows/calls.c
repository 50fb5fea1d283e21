// The entry points of the fused row operations, and their checks.
#include "ops/fused_rows/fused_rows.h"

_Static_assert(SGB_NORM_TERMS == SGB_MOST_NORM_GRADS, "kernels and callers have room for as many");

enum { LONGEST_NORM = 8192, LONGEST_MIX = 32768 };

typedef struct {
    const char *name;
    uint64_t base;
    int64_t rows; // 0 if it is not used
    bool written;
} Array;

static int32_t list_arrays(SgbOutline *outline, const Array *arrays, size_t count, int64_t length) {
    for (const Array *each = arrays; each < arrays + count; each++) {
        if (each->rows && each->base % 16)
            return sgb_fail(SGB_ERR_INVALID_ARG, "%s is 0x%" PRIx64 ", which is not on 16 bytes", each->name,
                            each->base);
        SGB_TRY((each->written ? sgb_writes : sgb_reads)(
            outline, sgb_matrix_region(each->name, each->base, 2, each->rows, length, length)));
    }
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    return SGB_OK;
}

static int32_t check_rows(int32_t dtype, int64_t rows, int64_t length, int64_t longest) {
    SGB_TRY(sgb_check_dtype("dtype", dtype));
    if (dtype == SGB_F32)
        return sgb_fail(SGB_ERR_DTYPE, "dtype is %" PRId32 ", not SGB_BF16 or SGB_F16", dtype);
    if (length < 8 || length > longest || length % 8)
        return sgb_fail(SGB_ERR_INVALID_ARG, "length is %" PRId64 ", not a multiple of 8 from 8 to %" PRId64,
                        length, longest);
    return rows > SGB_MAX_UNITS / 2
               ? sgb_fail(SGB_ERR_UNCOVERED, "%" PRId64 " rows are more than one call covers", rows)
               : SGB_OK;
}

static const char *misfit(const SgbFusedNorm *n, bool backward) {
    const bool rms = n->operation == SGB_ROW_RMS_NORM;
    if (rms && (n->bias || n->mean || n->dbias))
        return "bias, mean and dbias are for the layer norm";
    if (n->normalized_dtype != SGB_F32 && (!rms || n->normalized_dtype != n->dtype))
        return "normalized_dtype must be SGB_F32, or for an RMS norm dtype";
    if (backward ? n->grads[2] && !n->grads[1] : n->sum && !n->addend)
        return backward ? "grads has a gap" : "sum needs an addend";
    if (!(n->cos || n->sin))
        return NULL;
    if (!rms || (backward ? n->out || n->grads[1] || n->residual_grad : n->addend != 0))
        return "cos and sin go only with an RMS norm that adds nothing, and in the backward pass with no out";
    if (n->length < 16 || n->length & (n->length - 1))
        return "with cos and sin, length must be a power of two from 16";
    return sgb_min(n->heads, n->positions) < 1 || sgb_max(n->heads, n->positions) > SGB_MAX_UNITS
               ? "with cos and sin, heads and positions must be from 1 to below 2^31"
               : NULL;
}

static int32_t check_norm(const SgbFusedNorm *n, bool backward, SgbFusedNormArgs *args, SgbOutline *outline) {
    SGB_TRY(sgb_check_choice("operation", n->operation, SGB_ROW_RMS_NORM, SGB_ROW_LAYER_NORM, "a norm"));
    SGB_TRY(sgb_check_not_negative("rows", n->rows));
    SGB_TRY(check_rows(n->dtype, n->rows, n->length, LONGEST_NORM));
    if (misfit(n, backward))
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", misfit(n, backward));
    const bool rotates = n->cos || n->sin;
    const int64_t rows = n->rows, positions = rotates ? n->positions : 0, added = n->addend ? rows : 0;
    *args = (SgbFusedNormArgs){{n->out, n->x, 0, n->weight, n->bias, n->mean, n->rstd, rows, n->length, 1,
                                n->operation + backward * SGB_SUM_BACK, n->dtype, n->dtype, n->dtype,
                                n->epsilon, n->normalized_dtype},
                               backward ? 0 : n->addend,
                               n->sum,
                               n->cos,
                               n->sin,
                               {n->grads[0], n->grads[1], n->grads[2]},
                               n->residual_grad,
                               n->dx,
                               {backward ? n->dweight : 0, backward ? n->dbias : 0},
                               sgb_divisor(rotates ? n->heads : 1),
                               sgb_divisor(sgb_max(positions, 1))};
    const Array both[] = {{"x", n->x, rows},
                          {"weight", n->weight, 1},
                          {"bias", n->bias, n->bias != 0},
                          {"cos", n->cos, positions},
                          {"sin", n->sin, positions},
                          {"out", n->out, backward && !n->out ? 0 : rows, true}},
                forward[] = {{"addend", n->addend, added}, {"sum", n->sum, added, true}},
                gradients[] = {{"grads[0]", n->grads[0], rows},
                               {"grads[1]", n->grads[1], n->grads[1] ? rows : 0},
                               {"grads[2]", n->grads[2], n->grads[2] ? rows : 0},
                               {"residual_grad", n->residual_grad, n->residual_grad ? rows : 0},
                               {"dx", n->dx, rows, true},
                               {"dweight", n->dweight, n->dweight != 0, true},
                               {"dbias", n->dbias, n->dbias != 0, true}};
    SGB_TRY(list_arrays(outline, both, SGB_COUNT(both), n->length));
    SGB_TRY(list_arrays(outline, backward ? gradients : forward,
                        backward ? SGB_COUNT(gradients) : SGB_COUNT(forward), n->length));
    int32_t (*const list)(SgbOutline *, SgbRegion) = backward ? sgb_reads : sgb_writes;
    SGB_TRY(
        list(outline, sgb_matrix_region("mean", n->mean, 4, n->operation == SGB_ROW_LAYER_NORM, rows, rows)));
    return list(outline, sgb_matrix_region("rstd", n->rstd, 4, 1, rows, rows));
}

static int32_t check_norm_forward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check_norm(descriptor, false, problem, outline);
}

static int32_t check_norm_backward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check_norm(descriptor, true, problem, outline);
}

static int32_t check_mix(const SgbMix *m, bool backward, SgbMixingArgs *args, SgbOutline *outline) {
    SGB_TRY(sgb_check_not_negative("tokens", m->tokens));
    if (m->top_k < 1 || m->top_k > SGB_MOST_MIXED)
        return sgb_fail(SGB_ERR_INVALID_ARG, "top_k is %" PRId64 ", not 1 to %d", m->top_k, SGB_MOST_MIXED);
    const int64_t rows = sgb_times(m->tokens, m->top_k);
    SGB_TRY(check_rows(m->dtype, rows, m->length, LONGEST_MIX));
    if (m->weights_dtype != SGB_F32 && m->weights_dtype != m->dtype)
        return sgb_fail(SGB_ERR_DTYPE, "weights_dtype is %" PRId32 ", neither SGB_F32 nor dtype",
                        m->weights_dtype);
    const int size = sgb_type_size(m->weights_dtype);
    const Array arrays[] = {{"results", m->results, rows},
                            {"out", m->out, backward ? 0 : m->tokens, true},
                            {"grad", m->grad, backward ? m->tokens : 0},
                            {"dresults", m->dresults, backward ? rows : 0, true}};
    *args = (SgbMixingArgs){backward ? m->dresults : m->out,
                            m->results,
                            m->places,
                            m->weights,
                            backward ? m->grad : 0,
                            m->dweights,
                            (int32_t)m->tokens,
                            (int32_t)m->top_k,
                            (int32_t)m->length,
                            m->dtype,
                            m->weights_dtype};
    SGB_TRY(list_arrays(outline, arrays, SGB_COUNT(arrays), m->length));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("places", m->places, 8, 1, rows, rows)));
    SGB_TRY(sgb_reads(outline,
                      sgb_matrix_region("weights", m->weights, size, backward || m->weights, rows, rows)));
    return sgb_writes(outline, sgb_matrix_region("dweights", m->dweights, size, backward, rows, rows));
}

static int32_t check_mix_forward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check_mix(descriptor, false, problem, outline);
}

static int32_t check_mix_backward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check_mix(descriptor, true, problem, outline);
}

SGB_DESCRIPTOR(SgbFusedNorm, epsilon, 0, .out = 1, .x = 1, .addend = 1, .sum = 1, .weight = 1, .bias = 1,
               .mean = 1, .rstd = 1, .cos = 1, .sin = 1, .grads = {1, 1, 1}, .residual_grad = 1, .dx = 1,
               .dweight = 1, .dbias = 1);
SGB_DESCRIPTOR(SgbMix, weights_dtype, 0, .out = 1, .results = 1, .places = 1, .weights = 1, .grad = 1,
               .dresults = 1, .dweights = 1);
SGB_OPERATION(fused_norm, SgbFusedNorm, SgbFusedNormArgs, SGB_FAMILY_FUSED_ROWS, check_norm_forward,
              sgb_cpu_fused_norm, sgb_choose_fused_norm, sgb_emit_fused_norm);
SGB_OPERATION(fused_norm_backward, SgbFusedNorm, SgbFusedNormArgs, SGB_FAMILY_FUSED_ROWS, check_norm_backward,
              sgb_cpu_fused_norm_backward, sgb_choose_fused_norm, sgb_emit_fused_norm);
SGB_OPERATION(mix, SgbMix, SgbMixingArgs, SGB_FAMILY_FUSED_ROWS, check_mix_forward, sgb_cpu_mix, NULL,
              sgb_emit_mixing);
SGB_OPERATION(mix_backward, SgbMix, SgbMixingArgs, SGB_FAMILY_FUSED_ROWS, check_mix_backward, sgb_cpu_mix,
              NULL, sgb_emit_mixing);

const SgbOp sgb_fused_rows_op = {"fused_rows", SGB_FAMILY_FUSED_ROWS, &sgb_fused_rows_kernels,
                                 (const SgbOperation *const[]){&fused_norm_operation,
                                                               &fused_norm_backward_operation, &mix_operation,
                                                               &mix_backward_operation, NULL}};
