#include "ops/qr/qr.h"

#include <stdio.h>

// A kernel's slot is twice its row here, and one more for f64. The stages come first.
enum { TALL_FACTOR = SGB_QR_START + 1 };
static const struct {
    const char *name, *file;
    int threads;
} KERNELS[] = {[SGB_QR_FACTOR] = {"qr_factor", "qr/factor.cu", 1024},
               [SGB_QR_REFLECT] = {"qr_reflect", "qr/reflect.cu", 128},
               [SGB_QR_UPDATE] = {"qr_update", "qr/update.cu", 256},
               [SGB_QR_START] = {"qr_start", "qr/start.cu", SGB_SUPPORT_THREADS},
               [TALL_FACTOR] = {"qr_factor_tall", "qr/factor.cu", 1024}};

enum {
    MOST_BLOCKS = 1 << 24,
    BUSY_WARPS = 32, // that keep a multiprocessor busy
    LEAST_WARPS = 8, // of a block of small matrices
    EXCHANGED = 64   // values before the panels in kernels_src/qr/factor.cu
};

// In f64, a block that factors needs more registers for each thread.
static int most_threads(int kernel, int doubles) {
    return KERNELS[kernel].threads >> (doubles && (kernel == SGB_QR_FACTOR || kernel == TALL_FACTOR));
}

static int update_bytes(int size) {
    return (SGB_QR_PANEL + SGB_QR_BLOCK_COLUMNS) * (32 * size + 16);
}

static int count_slots(void) {
    return 2 * SGB_COUNT(KERNELS);
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    (void)device;
    const int kernel = slot / 2, doubles = slot % 2;
    sgb_start_spec(spec, SGB_FAMILY_QR, slot, "", KERNELS[kernel].file);
    snprintf(spec->info.name, sizeof spec->info.name, "%s_%s", KERNELS[kernel].name, doubles ? "f64" : "f32");
    spec->info.dtypes = 1U << (doubles ? SGB_F64 : SGB_F32);
    spec->info.threads = most_threads(kernel, doubles);
    spec->info.shared_bytes = kernel == SGB_QR_UPDATE ? update_bytes(4 << doubles) : 0;
    if (kernel == SGB_QR_FACTOR || kernel == TALL_FACTOR)
        sgb_name_variant(spec, KERNELS[kernel].name, "");
    sgb_define(spec, "DOUBLE", doubles);
    sgb_define(spec, "TALL", kernel == TALL_FACTOR);
    sgb_define(spec, "SHARED_BYTES", spec->info.shared_bytes);
    return true;
}

// The variants are the two ways to factor a panel.
static SgbVariantName name_variant(int index) {
    return (SgbVariantName){index < 2 ? KERNELS[index ? TALL_FACTOR : SGB_QR_FACTOR].name : NULL, "",
                            SGB_ANY_TIER};
}

const SgbKernelTable sgb_qr_kernels = {count_slots, describe, name_variant};

// Unforced, each panel goes by its own shape.
int32_t sgb_choose_qr(SgbPlanner *planner, const void *problem, void *choice) {
    (void)problem;
    *(SgbForce *)choice = planner->force;
    return SGB_OK;
}

typedef struct {
    SgbSink *sink;
    int doubles;
    const SgbForce *force;
} Planner;

static void start_factoring(SgbStep *step, const Planner *planner, SgbQrArgs args) {
    const SgbDevice *device = planner->sink->device;
    const int size = 4 << planner->doubles;
    const int64_t bytes = (int64_t)args.rows * args.reflectors * size,
                  room = device->shared_bytes - EXCHANGED * size;
    const bool tall = planner->force->variants ? sgb_force_allows(planner->force, 1)
                                               : args.rows / SGB_QR_CHUNK > args.reflectors / 2;
    args.in_shared = !tall && bytes <= room;
    // As few warps for each matrix as keep the GPU busy, given how many matrices it holds at once.
    const int64_t held = sgb_min(args.batch, device->multiprocessors * (args.in_shared ? room / bytes : 1));
    const int most = most_threads(SGB_QR_FACTOR, planner->doubles) / 32;
    for (args.warps = tall ? most : 1; args.warps < sgb_min(most, args.reflectors) &&
                                       args.warps * held < device->multiprocessors * BUSY_WARPS;)
        args.warps *= 2;
    const int64_t teams = args.in_shared ? sgb_min(sgb_max(LEAST_WARPS / args.warps, 1), room / bytes) : 1;
    sgb_start_step(step, 2 * (tall ? TALL_FACTOR : SGB_QR_FACTOR) + planner->doubles, &args, sizeof args);
    step->grid[0] = (uint32_t)sgb_min(sgb_ceil_div(args.batch, teams), MOST_BLOCKS);
    step->block[0] = (uint32_t)(teams * args.warps * 32);
    step->shared_bytes = (uint32_t)(EXCHANGED * size + (args.in_shared ? teams * bytes : 0));
}

static bool emit_stage(void *context, SgbQrStage stage, const SgbQrArgs *args) {
    const Planner *planner = context;
    SgbStep step;
    sgb_start_step(&step, 2 * (int)stage + planner->doubles, args, sizeof *args);
    if (stage == SGB_QR_FACTOR) {
        start_factoring(&step, planner, *args);
    } else if (stage == SGB_QR_START) {
        sgb_spread_over_cells(&step, args->batch, args->columns, args->rows);
    } else {
        const bool updates = stage == SGB_QR_UPDATE;
        const int64_t units =
            args->batch * sgb_ceil_div(args->columns, updates ? SGB_QR_BLOCK_COLUMNS : SGB_QR_WARP_COLUMNS);
        step.block[0] = (uint32_t)KERNELS[stage].threads;
        step.grid[0] =
            (uint32_t)sgb_min(updates ? units : sgb_ceil_div(units, step.block[0] / 32), MOST_BLOCKS);
        step.shared_bytes = updates ? (uint32_t)update_bytes(4 << planner->doubles) : 0;
    }
    sgb_emit(planner->sink, SGB_FAMILY_QR, &step);
    return planner->sink->status == SGB_OK;
}

void sgb_emit_qr(SgbSink *sink, const void *problem, const void *choice) {
    sgb_qr_stages(problem, emit_stage, &(Planner){sink, ((const SgbQrProblem *)problem)->doubles, choice});
}
