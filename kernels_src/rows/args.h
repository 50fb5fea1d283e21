// The argument of every kernel of the row operations. The host and the device both compile this file.
#ifndef SGB_KERNELS_ROWS_ARGS_H
#define SGB_KERNELS_ROWS_ARGS_H

#include "rows/formulas.h"

typedef struct {
    SgbRowArgs row;
    int32_t squared, pass;
    int32_t depth;             // a thread folds 4 << depth terms
    int64_t classes;           // that a launch leaves of each sum, in `partials` unless it is 1
    uint64_t partials, states; // f32 [rows, classes, inner], and an SgbRowState for each row
    uint64_t from;             // the partials of the launch before, of which each sum has `from_classes`
    int64_t from_classes;
} SgbRowLaunch;

#endif
