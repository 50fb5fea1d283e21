// The entry points of scoring and sampling, and their checks.
#include "ops/tokens/tokens.h"

typedef struct {
    uint64_t base;
    int64_t batch, rows, vocabulary, batch_stride, row_stride;
    int32_t dtype;
} Logits;

static int32_t place_logits(Logits given, SgbOutline *outline, SgbView *view) {
    SGB_TRY(sgb_check_dtype("dtype", given.dtype));
    SGB_TRY(sgb_check_not_negative("batch", given.batch));
    SGB_TRY(sgb_check_not_negative("rows", given.rows));
    SGB_TRY(sgb_check_not_negative("batch_stride", given.batch_stride));
    if (given.vocabulary < 1 || given.vocabulary > SGB_MAX_VOCABULARY)
        return sgb_fail(SGB_ERR_INVALID_ARG, "vocabulary is %" PRId64 ", not 1 to %d", given.vocabulary,
                        SGB_MAX_VOCABULARY);
    SGB_TRY(sgb_check_pitch("row_stride", &given.row_stride, given.vocabulary));
    if (sgb_times(given.batch, given.rows) > SGB_MAX_UNITS)
        return sgb_fail(SGB_ERR_UNCOVERED, "%" PRId64 " x %" PRId64 " rows are more than one call covers",
                        given.batch, given.rows);
    const int size = sgb_type_size(given.dtype);
    const int64_t pitch = given.rows > 1 ? given.row_stride : given.vocabulary;
    const int64_t stride = given.batch == 1     ? 0
                           : given.batch_stride ? given.batch_stride
                                                : sgb_times(given.rows, given.row_stride);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    *view = (SgbView){given.base, sgb_times(pitch, size), size, sgb_times(stride, size), given.dtype};
    return sgb_reads(outline, (SgbRegion){"logits", given.base, size, given.batch, given.rows,
                                          given.vocabulary, stride, pitch});
}

static SgbRegion vector(const char *name, uint64_t base, int size, int64_t length) {
    return sgb_matrix_region(name, base, size, 1, length, length);
}

static int32_t check_log_probs(const SgbLogProbs *call, bool backward, SgbLogProbArgs *args,
                               SgbOutline *outline) {
    const int64_t batch = call->batch ? call->batch : 1;
    SgbView logits;
    if (!(call->temperature > 0 && call->temperature < SGB_INFINITY))
        return sgb_fail(SGB_ERR_INVALID_ARG, "temperature is %g, not a finite number above 0",
                        call->temperature);
    SGB_TRY(place_logits((Logits){call->logits, batch, call->rows, call->vocabulary, call->batch_stride,
                                  call->row_stride, call->dtype},
                         outline, &logits));
    const int64_t rows = batch * call->rows;
    *args = (SgbLogProbArgs){logits,
                             backward ? call->dlogits : call->out,
                             call->tokens,
                             call->statistics,
                             backward ? call->grad : 0,
                             (int32_t)rows,
                             (int32_t)call->vocabulary,
                             sgb_divisor(sgb_max(call->rows, 1)),
                             call->temperature};
    SGB_TRY(sgb_reads(outline, vector("tokens", call->tokens, 8, rows)));
    if (!backward) {
        SGB_TRY(sgb_writes(outline, sgb_optional_vector("statistics", call->statistics, 4, 2 * rows)));
        return sgb_writes(outline, vector("out", call->out, 4, rows));
    }
    SGB_TRY(sgb_reads(outline, vector("statistics", call->statistics, 4, 2 * rows)));
    SGB_TRY(sgb_reads(outline, vector("grad", call->grad, 4, rows)));
    const bool dense = logits.row == call->vocabulary * logits.column &&
                       (batch == 1 || logits.batch == call->rows * logits.row);
    if (dense && call->dlogits == call->logits && rows) { // whose region is the first
        outline->written[0] = outline->has_work = true;
        for (int i = 1; i < outline->count; i++)
            SGB_TRY(sgb_check_apart(&outline->regions[0], &outline->regions[i]));
        return SGB_OK;
    }
    return sgb_writes(outline, vector("dlogits", call->dlogits, (int)logits.column, rows * call->vocabulary));
}

static int32_t check_forward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check_log_probs(descriptor, false, problem, outline);
}

static int32_t check_backward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check_log_probs(descriptor, true, problem, outline);
}

static int32_t check_sample(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbSample *s = descriptor;
    SgbView logits;
    SGB_TRY(sgb_check_reserved(s->reserved));
    SGB_TRY(sgb_check_not_negative("top_k", s->top_k));
    if (!(s->temperature >= 0 && s->temperature < SGB_INFINITY))
        return sgb_fail(SGB_ERR_INVALID_ARG, "temperature is %g, not a finite number from 0 up",
                        s->temperature);
    if (!(s->top_p >= 0 && s->top_p <= 1))
        return sgb_fail(SGB_ERR_INVALID_ARG, "top_p is %g, outside 0 to 1", s->top_p);
    SGB_TRY(place_logits((Logits){s->logits, 1, s->rows, s->vocabulary, 0, s->row_stride, s->dtype}, outline,
                         &logits));
    const SgbSampling sampling = {s->temperature, s->top_p < 1 ? s->top_p : 0,
                                  s->top_k < s->vocabulary ? (int32_t)s->top_k : 0};
    const int32_t rows = (int32_t)s->rows, vocabulary = (int32_t)s->vocabulary;
    *(SgbSampleProblem *)problem =
        (SgbSampleProblem){{logits, s->tokens, s->seeds, s->positions, s->temperatures, s->top_ps, s->top_ks,
                            rows, vocabulary, sampling},
                           {logits, s->log_probs, s->tokens, 0, 0, rows, vocabulary,
                            sgb_divisor(sgb_max(rows, 1)), s->temperature, .temperatures = s->temperatures}};
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("temperatures", s->temperatures, 4, rows)));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("top_ps", s->top_ps, 4, rows)));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("top_ks", s->top_ks, 8, rows)));
    SGB_TRY(sgb_writes(outline, sgb_optional_vector("log_probs", s->log_probs, 4, rows)));
    SGB_TRY(sgb_reads(outline, vector("seeds", s->seeds, 8, s->rows)));
    SGB_TRY(sgb_reads(outline, vector("positions", s->positions, 8, s->rows)));
    return sgb_writes(outline, vector("tokens", s->tokens, 8, s->rows));
}

SGB_DESCRIPTOR(SgbLogProbs, force, offsetof(SgbLogProbs, force), .out = 1, .logits = 1, .tokens = 1,
               .statistics = 1, .grad = 1, .dlogits = 1);
SGB_DESCRIPTOR(SgbSample, reserved, 0, .tokens = 1, .logits = 1, .seeds = 1, .positions = 1,
               .temperatures = 1, .top_ps = 1, .top_ks = 1, .log_probs = 1);
SGB_OPERATION(log_probs, SgbLogProbs, SgbLogProbArgs, SGB_FAMILY_TOKENS, check_forward, sgb_cpu_log_probs,
              NULL, sgb_emit_log_probs);
SGB_OPERATION(log_probs_backward, SgbLogProbs, SgbLogProbArgs, SGB_FAMILY_TOKENS, check_backward,
              sgb_cpu_log_probs, NULL, sgb_emit_log_probs);
SGB_OPERATION(sample, SgbSample, SgbSampleProblem, SGB_FAMILY_TOKENS, check_sample, sgb_cpu_sample,
              sgb_choose_sample, sgb_emit_sample);

const SgbOp sgb_tokens_op = {"tokens", SGB_FAMILY_TOKENS, &sgb_tokens_kernels,
                             (const SgbOperation *const[]){&log_probs_operation,
                                                           &log_probs_backward_operation, &sample_operation,
                                                           NULL}};
