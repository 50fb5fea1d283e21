#include "runtime/steps.h"

#include "base/sizes.h"

enum { GRID_LIMIT = 65535 };

void sgb_start_step(SgbStep *step, int slot, const void *args, size_t size) {
    memcpy(step->args, args, size);
    step->slot = slot;
    step->grid[0] = step->grid[1] = step->grid[2] = step->block[0] = step->block[1] = step->cluster = 1;
    step->shared_bytes = 0;
    step->support = false;
    step->map_count = 0;
}

void sgb_spread_over_cells(SgbStep *step, int64_t matrices, int64_t rows, int64_t cells) {
    step->support = true;
    while (step->block[0] < SGB_SUPPORT_THREADS && step->block[0] < cells)
        step->block[0] *= 2;
    while (step->block[0] > 32 && cells < 4096 && sgb_round_up(cells, step->block[0]) - cells >= 32)
        step->block[0] /= 2;
    step->block[1] = SGB_SUPPORT_THREADS / step->block[0];
    step->grid[0] = (uint32_t)sgb_min(sgb_ceil_div(cells, step->block[0]), GRID_LIMIT);
    step->grid[1] = (uint32_t)sgb_min(sgb_ceil_div(rows, step->block[1]), GRID_LIMIT);
    step->grid[2] = (uint32_t)sgb_min(matrices, GRID_LIMIT);
}

void sgb_emit(SgbSink *sink, uint32_t family, SgbStep *step) {
    if (sink->status == SGB_OK)
        sink->status = sink->launch(sink, family, step);
}

void sgb_emit_upload(SgbSink *sink, uint64_t to, uint64_t from, int64_t bytes) {
    if (sink->status == SGB_OK && sink->upload)
        sink->status = sink->upload(sink, to, from, (uint64_t)bytes);
}
