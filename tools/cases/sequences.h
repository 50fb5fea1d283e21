// The sequences of the cases whose op keeps a state.
#ifndef SGB_CASES_SEQUENCES_H
#define SGB_CASES_SEQUENCES_H

#include "harness/case.h"
#include "sgemm_bi/sequences.h"

enum { MOST_SEQUENCES = 256 };

typedef struct {
    int count;
    bool is_packed; // or else all have one length
    int32_t lengths[MOST_SEQUENCES];
} Lengths;

// Most lie at an edge of pieces of `edge` tokens, and none has more than `pieces` of those and one token.
Lengths random_lengths(uint64_t *random, int most_sequences, int edge, int pieces);

Lengths equal_lengths(int count, int length);

// Sets the counts, and adds cu_seqlens if they are packed.
void add_lengths(Case *c, SgbSequences *sequences, const Lengths *lengths);

// Adds slots for sequences that have seen these lengths. With `shuffled`, they lie in reverse order with room
// between them, and the third has none. Gives the states' first contents, which are NaN.
void *add_states(Case *c, SgbSequences *sequences, int64_t bytes, const Lengths *seen, bool shuffled);

// Runs `earlier`, a case with the same slots, and frees it. Its states become the first contents of `c`'s.
void go_on_from(Case *earlier, const SgbSequences *its_sequences, const Case *c, void *states,
                const SgbEngine *engine);

#endif
