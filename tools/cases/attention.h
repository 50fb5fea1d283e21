// The cases of attention, for the op's table.
#ifndef SGB_CASES_ATTENTION_H
#define SGB_CASES_ATTENTION_H

#include "harness/table.h"

enum {
    ATTENTION_LAYOUTS = 7,
    ATTENTION_HEAD_DIMS = 8,
    ATTENTION_CASES = 2 * KINDS * ATTENTION_LAYOUTS * ATTENTION_HEAD_DIMS
};

// A row's `option`: plain cases suit wgmma, even with dropout or a soft cap, and those with a long cache the
// kernels that decode.
enum { ONLY_PLAIN = 1, ONLY_LONG_CACHE, ONLY_DROPPED_OR_CAPPED };

bool make_any_layout(Case *c, Draw *draw);

// A fixed choice among those, for the row's tier.
bool make_attention_digested(Case *c, Draw *draw);

// Every weight that the grid can give, in the forward pass and in the backward.
bool make_every_weight(Case *c, Draw *draw);

#endif
