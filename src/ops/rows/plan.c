#include "ops/rows/plan.h"

#include <stdio.h>

#include "base/sizes.h"

// A row kernel's slot is 4 type + 2 backward + by_block.
enum { SLOT_COLUMNS = 3 * 4 };
enum {
    MOST_BLOCKS = 1 << 24,
    COLUMN_THREADS = 512,
    OWN = SGB_ROW_LANES / 32, // accumulators of a thread that sums down a column
    LONGEST_FOR_A_WARP = 1024
};

static int count_slots(void) {
    return SLOT_COLUMNS + 1;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const TYPES[] = {"f32", "bf16", "f16"};
    (void)device;
    if (slot == SLOT_COLUMNS) {
        sgb_start_spec(spec, SGB_FAMILY_ROWS, slot, "column_sums", "rows/column_sums.cu");
        spec->info.threads = COLUMN_THREADS;
        return true;
    }
    sgb_start_spec(spec, SGB_FAMILY_ROWS, slot, "", "rows/rows.cu");
    snprintf(spec->info.name, sizeof spec->info.name, "rows_%s_%s_%s", slot & 2 ? "backward" : "forward",
             slot & 1 ? "block" : "warp", TYPES[slot / 4]);
    spec->info.dtypes = 1U << slot / 4;
    sgb_define(spec, "TYPE", slot / 4);
    sgb_define(spec, "BACKWARD", slot / 2 % 2);
    sgb_define(spec, "TEAM", slot & 1 ? SGB_ROW_LANES : 32);
    return true;
}

const SgbFamily sgb_rows_family = {"rows", "SGB_FAMILY_ROWS", count_slots, describe};

static void start_columns(SgbStep *step, const SgbRowArgs *args) {
    sgb_start_step(step, SLOT_COLUMNS, args, sizeof *args);
    while (step->block[1] < 32 && step->block[1] * OWN < args->length)
        step->block[1] *= 2;
    step->block[0] = (uint32_t)sgb_max(SGB_SUPPORT_THREADS / step->block[1], COLUMN_THREADS / 32);
    step->grid[0] = (uint32_t)sgb_min(sgb_ceil_div(args->rows * args->inner, step->block[0]), MOST_BLOCKS);
    step->shared_bytes = step->block[0] * step->block[1] * sizeof(float);
}

static void start_rows(SgbStep *step, const SgbRowArgs *args) {
    const bool by_block = args->length > LONGEST_FOR_A_WARP;
    sgb_start_step(step, 4 * args->type + 2 * (args->operation >= SGB_SUM_BACK) + by_block, args,
                   sizeof *args);
    step->block[0] = SGB_ROW_LANES;
    step->grid[0] =
        (uint32_t)sgb_min(sgb_ceil_div(args->rows, by_block ? 1 : SGB_ROW_LANES / 32), MOST_BLOCKS);
    step->shared_bytes = SGB_ROW_LANES * sizeof(float);
}

void sgb_plan_rows(SgbSink *sink, const void *problem) {
    const SgbRowProblem *p = problem;
    for (const SgbRowArgs *args = p->parts; args < p->parts + p->count; args++) {
        const bool down_columns = args->inner > 1 || args->operation == SGB_WEIGHT_GRADIENT ||
                                  (args->operation <= SGB_MEAN && args->length <= OWN);
        SgbStep step;
        (down_columns ? start_columns : start_rows)(&step, args);
        sgb_emit(sink, SGB_FAMILY_ROWS, &step);
    }
}
