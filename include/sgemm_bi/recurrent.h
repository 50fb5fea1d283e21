/* The gates of one step of an LSTM or a GRU (SGB_FAMILY_RECURRENT), as PyTorch defines them. They round to
 * `dtype` wherever the separate element-wise functions would. */
#ifndef SGEMM_BI_RECURRENT_H
#define SGEMM_BI_RECURRENT_H

#include "plan.h"

#define SGB_FAMILY_RECURRENT 0x200000U

#define SGB_CELL_LSTM 0 /* with the gates input, forget, cell and output */
#define SGB_CELL_GRU 1  /* reset, update and new */

/* Tensors are contiguous, and [rows, width] unless noted. Only an LSTM has `memory` and `dmemory`. */
typedef struct SgbCell {
    uint64_t size;
    uint64_t out, memory;   /* the next hidden state, and the next cell state */
    uint64_t input, hidden; /* [rows, gates, width]: the projections of the input and of the hidden state */
    uint64_t state;         /* an LSTM's cell state, or a GRU's hidden state */
    /* For the backward pass alone. `dmemory` is optional. An LSTM has no `dhidden`, which would equal
     * `dinput`. */
    uint64_t dout, dmemory, dinput, dhidden, dstate;
    int64_t rows, width;
    int32_t cell, dtype;
} SgbCell;

SGB_API int32_t sgb_cell(const SgbEngine *engine, const SgbCell *call, const SgbLaunch *launch);
SGB_API int32_t sgb_cell_plan(const SgbEngine *engine, const SgbCell *call, SgbPlan **plan);

/* Overwrites dinput, dhidden and dstate, and does not use `out` or `memory`. */
SGB_API int32_t sgb_cell_backward(const SgbEngine *engine, const SgbCell *call, const SgbLaunch *launch);
SGB_API int32_t sgb_cell_backward_plan(const SgbEngine *engine, const SgbCell *call, SgbPlan **plan);

#endif
