// A row operation that has passed validation: what both the planner and the CPU engine take.
#ifndef SGB_BASE_ROWS_H
#define SGB_BASE_ROWS_H

#include <stdbool.h>

#include "rows/formulas.h"

// The operation itself, and the sums that give a norm's parameter gradients. None of them is empty.
typedef struct {
    SgbRowArgs parts[3];
    int count;
} SgbRowProblem;

#endif
