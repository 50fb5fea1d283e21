#include "runtime/sequences.h"

#include "base/error.h"
#include "base/sizes.h"
#include "runtime/checks.h"

static int32_t check_counts(const SgbSequences *s) {
    SGB_TRY(sgb_check_range("sequences.batch", s->batch, 0, SGB_MOST_SEQUENCES));
    SGB_TRY(sgb_check_range("sequences.tokens", s->tokens, 0, SGB_MOST_TOKENS));
    SGB_TRY(sgb_check_range("sequences.slot_count", s->slot_count, 0, INT32_MAX));
    if (s->tokens && (!s->batch || (!s->cu_seqlens && s->tokens % s->batch)))
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "%" PRId64 " tokens do not make %" PRId64 " sequences of one length", s->tokens,
                        s->batch);
    return SGB_OK;
}

static int32_t check_states(SgbSequences *s, int64_t bytes, SgbOutline *outline) {
    SGB_TRY(sgb_check_pitch("sequences.slot_stride", &s->slot_stride, bytes));
    if (s->slot_stride % 16 || s->states % 16)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s",
                        "sequences.states and slot_stride must be multiples of 16");
    if (!s->slots && s->slot_count < s->batch)
        return sgb_fail(SGB_ERR_INVALID_ARG, "there are %" PRId64 " slots for %" PRId64 " sequences",
                        s->slot_count, s->batch);
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("sequences.slots", s->slots, 4, s->batch)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("sequences.positions", s->positions, 4, 1, s->batch, 0)));
    return sgb_writes(
        outline, sgb_matrix_region("sequences.states", s->states, 1, s->slot_count, bytes, s->slot_stride));
}

int32_t sgb_check_sequences(SgbSequences given, int64_t state_bytes, bool backward, SgbSequencesArgs *args,
                            SgbOutline *outline) {
    SGB_TRY(check_counts(&given));
    if (backward && given.states)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", "a backward pass takes no states");
    if (!given.states && (given.slots || given.positions))
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", "sequences.slots and positions need states");
    if (!given.tokens)
        return SGB_OK;
    SGB_TRY(sgb_reads(outline,
                      sgb_optional_vector("sequences.cu_seqlens", given.cu_seqlens, 4, given.batch + 1)));
    if (given.states)
        SGB_TRY(check_states(&given, state_bytes, outline));
    *args = (SgbSequencesArgs){given.cu_seqlens,
                               given.states,
                               given.slots,
                               given.positions,
                               given.slot_stride,
                               (int32_t)given.batch,
                               (int32_t)given.tokens,
                               (int32_t)given.slot_count,
                               (int32_t)(given.tokens / given.batch)};
    return SGB_OK;
}

int32_t sgb_check_spans(const SgbSequencesArgs *args) {
    for (int i = 0; i < args->count; i++) {
        const char *rule = sgb_span_misfit(args, i);
        if (rule)
            return sgb_fail(SGB_ERR_INVALID_ARG, "in sequence %d, %s", i, rule);
    }
    return SGB_OK;
}

int64_t sgb_count_pieces(const SgbSequencesArgs *args, int size, int spare) {
    return args->cu_seqlens ? args->tokens / size + spare * args->count
                            : sgb_first_piece(args, args->count, size, spare);
}
