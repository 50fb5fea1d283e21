// Checks the sequences of an operation that keeps a state.
#ifndef SGB_RUNTIME_SEQUENCES_H
#define SGB_RUNTIME_SEQUENCES_H

#include "common/sequences.h"
#include "runtime/outline.h"
#include "sgemm_bi/sequences.h"

// So that pieces of sequences can be counted in 32 bits.
enum { SGB_MOST_TOKENS = 1 << 30, SGB_MOST_SEQUENCES = 1 << 24 };

#define SGB_SEQUENCES_ADDRESSES                                                                              \
    .sequences.cu_seqlens = 1, .sequences.states = 1, .sequences.slots = 1, .sequences.positions = 1

// Lists their regions, unless there is no token.
int32_t sgb_check_sequences(SgbSequences given, int64_t state_bytes, bool backward, SgbSequencesArgs *args,
                            SgbOutline *outline);

// Of the arrays' values, on a CPU.
int32_t sgb_check_spans(const SgbSequencesArgs *args);

// How many numbers sgb_first_piece() shares out.
int64_t sgb_count_pieces(const SgbSequencesArgs *args, int size, int spare);

#endif
