// Running sums: the entry point, the CPU's loop and the launches.
#include "sgemm_bi/scan.h"

#include "runtime/operation.h"
#include "scan/args.h"

enum { MOST_LEVELS = 16 }; // for any length

static int32_t check(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbScan *s = descriptor;
    SGB_TRY(sgb_check_dtype("dtype", s->dtype));
    SGB_TRY(sgb_check_dtype("out_dtype", s->out_dtype));
    SGB_TRY(sgb_check_not_negative("rows", s->rows));
    SGB_TRY(sgb_check_not_negative("length", s->length));
    SGB_TRY(sgb_check_not_negative("inner", s->inner));
    const int64_t inner = sgb_max(s->inner, 1), row = sgb_times(s->length, inner);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    *(SgbScanArgs *)problem = (SgbScanArgs){s->out, s->x, s->rows, s->length, inner, s->dtype, s->out_dtype};
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("x", s->x, sgb_type_size(s->dtype), s->rows, row, row)));
    return sgb_writes(outline,
                      sgb_matrix_region("out", s->out, sgb_type_size(s->out_dtype), s->rows, row, row));
}

static void scan_one(const void *problem, int64_t task) {
    const SgbScanArgs *args = problem;
    int64_t index = task / args->inner * args->length * args->inner + task % args->inner;
    float before[MOST_LEVELS] = {0}, sums[MOST_LEVELS] = {0};
    for (int64_t done = 1; done <= args->length; done++, index += args->inner) {
        sums[0] += sgb_load(args->type, args->x + (uint64_t)(index * sgb_type_size(args->type)));
        sgb_store(args->out_type, args->out + (uint64_t)(index * sgb_type_size(args->out_type)),
                  before[0] + sums[0]);
        for (int64_t level = 0, rest = done; rest % SGB_SCAN_GROUP == 0; level++, rest /= SGB_SCAN_GROUP) {
            sums[level + 1] += sums[level];
            sums[level] = 0.0F;
            before[level] = before[level + 1] + sums[level + 1];
        }
    }
}

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    const SgbScanArgs *args = problem;
    sgb_cpu_for(cpu, args->rows * args->inner, 4 * args->length, scan_one, args);
    return SGB_OK;
}

// Each level's totals, as offsets in the workspace.
typedef struct {
    uint64_t totals[MOST_LEVELS];
    int top;
} Choice;
SGB_CHOICE(Choice);

static int32_t choose(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbScanArgs *args = problem;
    Choice *chosen = choice;
    *chosen = (Choice){0};
    for (int64_t length = args->length; length > SGB_SCAN_GROUP;) {
        length = sgb_ceil_div(length, SGB_SCAN_GROUP);
        chosen->totals[chosen->top++] = sgb_reserve(planner, 4 * args->rows * length * args->inner);
    }
    return SGB_OK;
}

static void emit_level(SgbSink *sink, SgbScanArgs args, bool down) {
    SgbStep step;
    args.out = down ? args.out : 0;
    sgb_start_step(&step, 0, &args, sizeof args);
    sgb_spread_over_cells(&step, 1, args.rows, sgb_ceil_div(args.length, SGB_SCAN_GROUP) * args.inner);
    sgb_emit(sink, SGB_FAMILY_SCAN, &step);
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const Choice *chosen = choice;
    SgbScanArgs levels[MOST_LEVELS] = {*(const SgbScanArgs *)problem};
    for (int i = 0; i < chosen->top; i++) {
        const uint64_t totals = levels[i].totals = sink->workspace + chosen->totals[i];
        levels[i + 1] = (SgbScanArgs){totals, totals, levels[i].rows,
                                      sgb_ceil_div(levels[i].length, SGB_SCAN_GROUP), levels[i].inner};
        emit_level(sink, levels[i], false);
    }
    for (int i = chosen->top; i >= 0; i--)
        emit_level(sink, levels[i], true);
}

static int count_slots(void) {
    return 1;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_SCAN, slot, "cumsum", "scan/cumsum.cu");
    return true;
}

SGB_DESCRIPTOR(SgbScan, out_dtype, 0, .out = 1, .x = 1);
SGB_OPERATION(cumsum, SgbScan, SgbScanArgs, SGB_FAMILY_SCAN, check, on_cpu, choose, emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_scan_op = {"scan", SGB_FAMILY_SCAN, &kernels,
                           (const SgbOperation *const[]){&cumsum_operation, NULL}};
