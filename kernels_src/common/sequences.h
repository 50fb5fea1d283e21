// Sequences that lie end to end, and the slots of their states. The host and the device both compile this
// file.
#ifndef SGB_KERNELS_COMMON_SEQUENCES_H
#define SGB_KERNELS_COMMON_SEQUENCES_H

#include "common/numbers.h"

// As in SgbSequences.
typedef struct {
    uint64_t cu_seqlens, states, slots, positions;
    int64_t slot_stride;
    int32_t count, tokens, slot_count;
    int32_t length; // of each, without cu_seqlens
} SgbSequencesArgs;

// One sequence, clamped to what exists.
typedef struct {
    uint64_t state; // or 0
    int32_t start, length;
    int32_t position; // of its first token
} SgbSpan;

SGB_INLINE int32_t sgb_int_at(uint64_t array, int index) {
    return ((const int32_t *)sgb_pointer(array))[index];
}

SGB_INLINE int32_t sgb_span_start(const SgbSequencesArgs *s, int number) {
    return s->cu_seqlens ? sgb_between(sgb_int_at(s->cu_seqlens, number), 0, s->tokens) : number * s->length;
}

SGB_INLINE SgbSpan sgb_span(const SgbSequencesArgs *s, int number) {
    const int32_t start = sgb_span_start(s, number), end = sgb_span_start(s, number + 1);
    const int32_t slot = s->slots ? sgb_int_at(s->slots, number) : number;
    const int32_t position = s->states ? sgb_int_at(s->positions, number) : 0;
    const int has_state = s->states && slot >= 0 && slot < s->slot_count && position >= 0;
    const SgbSpan span = {has_state ? s->states + (uint64_t)(slot * s->slot_stride) : 0, start,
                          end > start ? end - start : 0, has_state ? position : 0};
    return span;
}

// What would have to be clamped in a sequence, or 0.
SGB_INLINE const char *sgb_span_misfit(const SgbSequencesArgs *s, int number) {
    if (s->cu_seqlens) {
        const int32_t start = sgb_int_at(s->cu_seqlens, number), end = sgb_int_at(s->cu_seqlens, number + 1);
        if (start > end || (number == 0 && start != 0) || (number == s->count - 1 && end != s->tokens))
            return "cu_seqlens must ascend from 0 to the number of tokens";
    }
    const int32_t slot = s->slots ? sgb_int_at(s->slots, number) : number;
    if (s->states && slot >= s->slot_count)
        return "a slot must be less than slot_count";
    return s->states && slot >= 0 && sgb_int_at(s->positions, number) < 0 ? "a position cannot be negative"
                                                                          : 0;
}

// Where sequences are cut into pieces of `size` tokens, and each may need `spare` more: the number of its
// first.
SGB_INLINE int32_t sgb_first_piece(const SgbSequencesArgs *s, int number, int size, int spare) {
    return s->cu_seqlens ? sgb_span_start(s, number) / size + spare * number
                         : ((s->length + size - 1) / size + spare - 1) * number;
}

// The sequence that has a piece, if any has it.
SGB_INLINE int32_t sgb_owner_of_piece(const SgbSequencesArgs *s, int piece, int size, int spare) {
    if (!s->cu_seqlens)
        return piece / sgb_first_piece(s, 1, size, spare);
    int low = 0, high = s->count - 1;
    while (low < high) {
        const int middle = low + (high - low + 1) / 2;
        if (sgb_first_piece(s, middle, size, spare) <= piece)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

#ifdef __CUDACC_RTC__
// Stops the call unless every `step`-th sequence from `first` fits.
SGB_INLINE void sgb_assert_spans(const SgbSequencesArgs *s, int first, int step, const char *op) {
#pragma unroll 1
    for (int number = first; number < s->count; number += step)
        if (const char *rule = sgb_span_misfit(s, number)) {
            __assertfail(rule, "sgemm-bi", 0, op, 1);
            __builtin_unreachable();
        }
}
#endif

#endif
