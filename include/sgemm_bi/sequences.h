/* The sequences of a call whose layer keeps a state from token to token. */
#ifndef SGEMM_BI_SEQUENCES_H
#define SGEMM_BI_SEQUENCES_H

#include <stdint.h>

/* They lie end to end, with no padding. The arrays are in the engine's memory, so a graph can be replayed
 * with other values. If those do not fit, a CPU engine refuses the call, and a GPU's kernel asserts. */
typedef struct SgbSequences {
    uint64_t cu_seqlens; /* optional int32 [batch + 1], from 0 to `tokens`; by default equal lengths */
    uint64_t
        states; /* optional: `slot_count` slots, on 16 bytes. A call goes on from them, and updates them. */
    uint64_t
        slots; /* optional int32 [batch], all different; by default 0, 1, 2... A negative one has no state. */
    uint64_t positions; /* with `states`, int32 [batch]: how many tokens each slot has seen. At 0 it may hold
                           anything. */
    int64_t batch, tokens, slot_count;
    int64_t slot_stride; /* in bytes, a multiple of 16; by default a state's size */
} SgbSequences;

#endif
