// How contract 2 changes the row operations of formulas.h. The host and the device both compile this file.
//
// A sum pads its terms with +0 to a power of two, and folds them by halves. So the terms whose positions are
// equal modulo any power of two are a subtree, which one thread or block can take alone.
#ifndef SGB_KERNELS_ROWS_TREE_H
#define SGB_KERNELS_ROWS_TREE_H

#include "rows/formulas.h"

typedef struct {
    SgbRowArgs row;
    int32_t squared, pass;
    int32_t depth;             // a thread folds 4 << depth terms
    int64_t classes;           // that a launch leaves of each sum, in `partials` unless it is 1
    uint64_t partials, states; // f32 [rows, classes, inner], and an SgbRowState for each row
    uint64_t from;             // the partials of the launch before, of which each sum has `from_classes`
    int64_t from_classes;
} SgbTreeArgs;

// The layer norm takes its mean twice, the second time about the first. So a constant row is centred exactly.
SGB_INLINE int sgb_tree_passes(int operation) {
    return sgb_row_passes(operation) + (operation == SGB_LAYER);
}

SGB_INLINE float sgb_tree_padding(int maximum) {
    return maximum ? -SGB_INFINITY : 0.0F;
}

SGB_INLINE float sgb_tree_join(int maximum, float a, float b) {
    return maximum ? sgb_fmax(a, b) : a + b;
}

// Adding to -0 changes nothing, so a product is rounded by itself.
SGB_INLINE float sgb_tree_term(int operation, int pass, int squared, const SgbRowState *state,
                               SgbRowElement e) {
    if (operation <= SGB_MEAN)
        return e.x * (squared ? e.x : 1.0F);
    if (operation == SGB_LAYER && pass < 2)
        return e.x - state->centre;
    return sgb_row_take(operation, pass, state, e,
                        sgb_row_finds_maximum(operation, pass) ? -SGB_INFINITY : -0.0F);
}

SGB_INLINE void sgb_tree_end_pass(int operation, int pass, const SgbRowArgs *args, float total,
                                  SgbRowState *state) {
    if (operation == SGB_LAYER && pass < 2)
        state->centre += (total + 0.0F) / (float)args->length;
    else if (pass) // constants, which keep the state in registers
        sgb_row_end_pass(operation, 1, args, total + 0.0F, state);
    else
        sgb_row_end_pass(operation, 0, args, total + 0.0F, state);
}

// `type` is the arguments' normalised_type, for a caller to make a constant of.
SGB_INLINE float sgb_tree_result(int operation, int type, const SgbRowArgs *args, const SgbRowState *state,
                                 SgbRowElement e, float bias) {
    return operation == SGB_RMS ? sgb_rounded_to(type, sgb_normalised(state, e.x)) * e.weight
                                : sgb_row_result(operation, args, state, e, bias);
}

#endif
