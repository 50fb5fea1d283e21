#include "ops/attention/tensors.h"

#include "base/error.h"
#include "base/sizes.h"

typedef struct {
    int64_t count, stride;
} Axis;

// A region has two strided axes, so the axis with the least stride counts as part of a row.
int32_t sgb_place_heads(const SgbHeadsTensor *t, SgbOutline *outline) {
    Axis axes[] = {{t->shape.batch, t->given->batch_stride},
                   {t->shape.heads, t->given->head_stride},
                   {t->shape.rows, t->given->row_stride}};
    if (t->shape.batch == 0 || t->shape.heads == 0 || t->shape.rows == 0 || t->width == 0)
        return SGB_OK;
    for (int i = 0; i < 3; i++) {
        if (axes[i].stride < 0)
            return sgb_fail(SGB_ERR_INVALID_ARG, "%s has a stride of %" PRId64 ", below 0", t->name,
                            axes[i].stride);
        axes[i].stride *= axes[i].count > 1;
    }
    *t->view = (SgbHeadsView){t->given->base, sgb_times(axes[0].stride, t->size),
                              sgb_times(axes[1].stride, t->size), sgb_times(axes[2].stride, t->size)};
    for (int i = 0; i < 3; i++) {
        const Axis left = axes[i % 2], right = axes[i % 2 + 1];
        axes[i % 2 + (left.stride > right.stride)] = left;
        axes[i % 2 + (left.stride <= right.stride)] = right;
    }
    int64_t span = t->width;
    for (int i = 0; i < 3; i++) {
        if (t->written && axes[i].count > 1 && axes[i].stride < span)
            return sgb_fail(SGB_ERR_INVALID_ARG,
                            "%s has a stride of %" PRId64 " over %" PRId64 " elements, so it overlaps itself",
                            t->name, axes[i].stride, span);
        span = sgb_plus(span, sgb_times(axes[i].count - 1, axes[i].stride));
    }
    const int64_t run = sgb_plus(t->width, sgb_times(axes[0].count - 1, axes[0].stride));
    const SgbRegion region = {
        t->name, t->given->base, t->size,        axes[2].count, axes[1].stride ? axes[1].count : 1,
        run,     axes[2].stride, axes[1].stride, t->width,      axes[0].stride};
    return (t->written ? sgb_writes : sgb_reads)(outline, region);
}

bool sgb_heads_are_aligned(const SgbHeadsView *view) {
    return (view->base | (uint64_t)(view->batch | view->head | view->row)) % 16 == 0;
}
