// The entry points of the gathers, and their kernels.
#include "gather/args.h"
#include "gather/bags.h"
#include "gather/grids.h"
#include "ops/gather/gather.h"

static int count_slots(void) {
    return SGB_GATHER_SLOTS;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const struct {
        const char *name, *file;
    } KERNELS[] = {[SGB_GATHER_SUM_SLOT] = {"gather_sum", "gather/gather.cu"},
                   [SGB_LONG_SUMS_SLOT] = {"gather_long_sums", "gather/long_sums.cu"},
                   [SGB_BAGS_SLOT] = {"gather_bags", "gather/bags.cu"},
                   [SGB_GRID_SLOT] = {"gather_grid", "gather/grids.cu"},
                   [SGB_GRID_BACKWARD_SLOT] = {"gather_grid_backward", "gather/grids.cu"}};
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_GATHER, slot, KERNELS[slot].name, KERNELS[slot].file);
    spec->info.threads = slot == SGB_LONG_SUMS_SLOT ? 32 : spec->info.threads;
    sgb_define(spec, "BACKWARD", slot == SGB_GRID_BACKWARD_SLOT);
    sgb_define(spec, "PLAIN_POINTERS", 1);
    return true;
}

SGB_DESCRIPTOR(SgbGather, out_dtype, 0, .out = 1, .x = 1, .starts = 1, .sources = 1, .weights = 1);
SGB_OPERATION(gather_sum, SgbGather, SgbGatherArgs, SGB_FAMILY_GATHER, sgb_check_gather, sgb_cpu_gather, NULL,
              sgb_emit_gather);

SGB_DESCRIPTOR(SgbBags, dtype, 0, .out = 1, .winners = 1, .table = 1, .index = 1, .offsets = 1, .weights = 1);
SGB_OPERATION(embedding_bag, SgbBags, SgbBagsArgs, SGB_FAMILY_GATHER, sgb_check_bags, sgb_cpu_bags, NULL,
              sgb_emit_bags);

SGB_DESCRIPTOR(SgbGridSample, dtype, 0, .out = 1, .x = 1, .grid = 1, .grad = 1, .dgrid = 1, .targets = 1,
               .weights = 1);
SGB_OPERATION(grid_sample, SgbGridSample, SgbGridArgs, SGB_FAMILY_GATHER, sgb_check_grid, sgb_cpu_grid, NULL,
              sgb_emit_grid);
SGB_OPERATION(grid_sample_backward, SgbGridSample, SgbGridArgs, SGB_FAMILY_GATHER, sgb_check_grid_backward,
              sgb_cpu_grid, NULL, sgb_emit_grid);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_gather_op = {"gather", SGB_FAMILY_GATHER, &kernels,
                             (const SgbOperation *const[]){&gather_sum_operation, &embedding_bag_operation,
                                                           &grid_sample_operation,
                                                           &grid_sample_backward_operation, NULL}};
