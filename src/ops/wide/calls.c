// The entry points of the functions and folds in f64, and their kernels.
#include "sgemm_bi/wide.h"

#include "ops/wide/wide.h"

static int count_slots(void) {
    return SGB_WIDE_SLOTS;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const struct {
        const char *name, *file;
    } KERNELS[] = {[SGB_WIDE_MAP_SLOT] = {"wide_map", "wide/map.cu"},
                   [SGB_WIDE_FOLD_SLOT] = {"wide_fold", "wide/fold.cu"},
                   [SGB_WIDE_COMPLEX_SLOT] = {"wide_complex", "wide/complex.cu"}};
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_WIDE, slot, KERNELS[slot].name, KERNELS[slot].file);
    sgb_define(spec, "PLAIN_POINTERS", 1);
    return true;
}

SGB_DESCRIPTOR(SgbWideMap, out_dtype, 0, .out = 1, .a.base = 1, .b.base = 1, .c.base = 1);
SGB_OPERATION(wide_map, SgbWideMap, SgbMapArgs, SGB_FAMILY_WIDE, sgb_check_map, sgb_cpu_map, NULL,
              sgb_emit_map);

SGB_DESCRIPTOR(SgbWideFold, running, 0, .out = 1, .x = 1);
SGB_OPERATION(wide_fold, SgbWideFold, SgbWideFoldArgs, SGB_FAMILY_WIDE, sgb_check_wide_fold,
              sgb_cpu_wide_fold, sgb_choose_wide_fold, sgb_emit_wide_fold);

SGB_DESCRIPTOR(SgbComplexProduct, reserved, 0, .out = 1, .a = 1, .b = 1);
SGB_OPERATION(complex_product, SgbComplexProduct, SgbComplexArgs, SGB_FAMILY_WIDE, sgb_check_complex,
              sgb_cpu_complex, NULL, sgb_emit_complex);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_wide_op = {"wide", SGB_FAMILY_WIDE, &kernels,
                           (const SgbOperation *const[]){&wide_map_operation, &wide_fold_operation,
                                                         &complex_product_operation, NULL}};
