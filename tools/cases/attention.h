// The cases of contract 2's attention, for the op's table.
#ifndef SGB_CASES_ATTENTION_H
#define SGB_CASES_ATTENTION_H

#include "harness/table.h"

enum {
    ONLINE_LAYOUTS = 7,
    ONLINE_HEAD_DIMS = 8,
    ONLINE_CASES = 2 * KINDS * ONLINE_LAYOUTS * ONLINE_HEAD_DIMS
};

// A row's `option`: plain cases suit wgmma, and those with a long cache the kernels that decode.
enum { ONLINE_PLAIN = 1, ONLINE_LONG_CACHE };

bool make_online(Case *c, Draw *draw);

// A fixed choice among those, for the row's tier.
bool make_online_digested(Case *c, Draw *draw);

// Every weight that the grid can give, in the forward pass and in the backward.
bool make_every_weight(Case *c, Draw *draw);

#endif
