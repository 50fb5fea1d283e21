#include "ops/rows/rows.h"

#include <stdio.h>

#include "base/sizes.h"

// A row kernel's slot is 2 (3 operation + type) + by_block. Unless it is specialised, it takes all forward or
// all backward operations, and has the slot of the first.
enum { SLOT_COLUMNS = SGB_FIRST_TREE_SLOT - 1 };
enum {
    MOST_BLOCKS = 1 << 24,
    COLUMN_THREADS = 512,
    OWN = SGB_ROW_LANES / 32, // accumulators of a thread that sums down a column
    LONGEST_FOR_A_WARP = 1024
};

const char *const sgb_row_variants[] = {"rows_warp",  "rows_block", "column_sums",
                                        "tree_teams", "tree_folds", NULL};

static int count_slots(void) {
    return SGB_ROW_SLOTS;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const TYPES[] = {"f32", "bf16", "f16"};
    static const char *const OPERATIONS[] = {"sum",        "mean",    "rms_norm",
                                             "layer_norm", "softmax", "log_softmax"};
    const int type = slot / 2 % 3, operation = slot / 6;
    const bool backward = operation >= SGB_SUM_BACK;
    if (slot >= SGB_FIRST_TREE_SLOT)
        return sgb_describe_tree(slot, spec);
    if (slot == SLOT_COLUMNS) {
        sgb_start_spec(spec, SGB_FAMILY_ROWS, slot, "column_sums", "rows/column_sums.cu");
        sgb_name_variant(spec, sgb_row_variants[SGB_BY_COLUMN], "");
        spec->info.threads = COLUMN_THREADS;
        return true;
    }
    if (!device->specialized && operation % SGB_SUM_BACK)
        return false;
    sgb_start_spec(spec, SGB_FAMILY_ROWS, slot, "", "rows/rows.cu");
    snprintf(spec->info.name, sizeof spec->info.name, "rows_%s_%s_%s", backward ? "backward" : "forward",
             slot & 1 ? "block" : "warp", TYPES[type]);
    if (device->specialized)
        sgb_specialize(spec, OPERATIONS[operation % SGB_SUM_BACK]);
    sgb_name_variant(spec, sgb_row_variants[slot & 1], "");
    spec->info.dtypes = 1U << type;
    sgb_define(spec, "TYPE", type);
    sgb_define(spec, "FIRST_OPERATION", operation);
    sgb_define(spec, "LAST_OPERATION", device->specialized ? operation : operation + SGB_LOG_SOFTMAX);
    sgb_define(spec, "TEAM", slot & 1 ? SGB_ROW_LANES : 32);
    return true;
}

static SgbVariantName name_variant(int index) {
    return (SgbVariantName){sgb_row_variants[index], "", SGB_ANY_TIER};
}

const SgbKernelTable sgb_rows_kernels = {count_slots, describe, name_variant};

static void start_columns(SgbStep *step, const SgbRowArgs *args) {
    sgb_start_step(step, SLOT_COLUMNS, args, sizeof *args);
    while (step->block[1] < 32 && step->block[1] * OWN < args->length)
        step->block[1] *= 2;
    step->block[0] = (uint32_t)sgb_max(SGB_SUPPORT_THREADS / step->block[1], COLUMN_THREADS / 32);
    step->grid[0] = (uint32_t)sgb_min(sgb_ceil_div(args->rows * args->inner, step->block[0]), MOST_BLOCKS);
    step->shared_bytes = step->block[0] * step->block[1] * sizeof(float);
}

static void start_rows(SgbStep *step, const SgbDevice *device, const SgbRowArgs *args, bool by_block) {
    const int first = args->operation - (device->specialized ? 0 : args->operation % SGB_SUM_BACK);
    sgb_start_step(step, 2 * (3 * first + args->type) + by_block, args, sizeof *args);
    step->block[0] = SGB_ROW_LANES;
    step->grid[0] =
        (uint32_t)sgb_min(sgb_ceil_div(args->rows, by_block ? 1 : SGB_ROW_LANES / 32), MOST_BLOCKS);
    step->shared_bytes = SGB_ROW_LANES * sizeof(float);
}

static bool needs_columns(const SgbRowArgs *args) {
    return args->inner > 1 || args->operation == SGB_WEIGHT_GRADIENT;
}

static SgbRowVariant fastest(const SgbRowArgs *args) {
    if (needs_columns(args) || (args->operation <= SGB_MEAN && args->length <= OWN))
        return SGB_BY_COLUMN;
    return args->length > LONGEST_FOR_A_WARP ? SGB_BY_BLOCK : SGB_BY_WARP;
}

// The choice is the first part's SgbRowVariant. A norm's parameter gradients after it are never forced.
int32_t sgb_choose_rows(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbRowArgs *args = ((const SgbRowProblem *)problem)->parts;
    if (((const SgbRowProblem *)problem)->on_tree)
        return sgb_choose_tree(planner, problem, choice);
    const uint64_t forced = planner->force.variants;
    const SgbRowVariant variant = forced ? (SgbRowVariant)__builtin_ctzll(forced) : fastest(args);
    if (variant > SGB_BY_COLUMN)
        return sgb_uncovered(&planner->force, "this operation, which has no sum on contract 2's tree");
    if (variant == SGB_BY_COLUMN ? !needs_columns(args) && args->operation > SGB_MEAN : needs_columns(args))
        return sgb_uncovered(&planner->force, "this operation with an inner size of %" PRId64, args->inner);
    *(SgbRowVariant *)choice = variant;
    return SGB_OK;
}

void sgb_emit_rows(SgbSink *sink, const void *problem, const void *choice) {
    const SgbRowProblem *p = problem;
    if (p->on_tree) {
        sgb_emit_tree(sink, p, choice);
        return;
    }
    for (int i = 0; i < p->count; i++) {
        const SgbRowVariant variant = i == 0 ? *(const SgbRowVariant *)choice : fastest(&p->parts[i]);
        SgbStep step;
        if (variant == SGB_BY_COLUMN)
            start_columns(&step, &p->parts[i]);
        else
            start_rows(&step, sink->device, &p->parts[i], variant == SGB_BY_BLOCK);
        sgb_emit(sink, SGB_FAMILY_ROWS, &step);
    }
}
