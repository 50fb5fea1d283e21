// Checks a tensor of [batch, heads, rows, width], and gives it strides in bytes.
#ifndef SGB_OPS_ATTENTION_TENSORS_H
#define SGB_OPS_ATTENTION_TENSORS_H

#include "common/views.h"
#include "runtime/outline.h"
#include "sgemm_bi/attention.h"

typedef struct {
    int64_t batch, heads, rows;
} SgbHeadsShape;

typedef struct {
    const char *name;
    const SgbHeads *given;
    SgbHeadsView *view;
    SgbHeadsShape shape;
    int64_t width;
    int size;
    bool written;
} SgbHeadsTensor;

// An empty tensor's view is left as it is. An axis of one element gets a stride of 0.
int32_t sgb_place_heads(const SgbHeadsTensor *tensor, SgbOutline *outline);

// Whether every row starts on 16 bytes.
bool sgb_heads_are_aligned(const SgbHeadsView *view);

#endif
