#include "ops/qr/qr.h"

#include <stdio.h>

// A kernel's slot is twice its row here, and one more for f64. The stages come first.
enum { TALL_FACTOR = SGB_QR_START + 1, HELD_512, HELD_8192 };
enum { SHARED, TALL, HELD, WAYS }; // to factor a panel, which are the variants
static const char *const VARIANTS[] = {"qr_factor", "qr_factor_tall", "qr_factor_held", NULL};
static const struct {
    const char *name, *file;
    int threads, way;
} KERNELS[] = {[SGB_QR_FACTOR] = {"qr_factor", "qr/factor.cu", 1024, SHARED},
               [SGB_QR_REFLECT] = {"qr_reflect", "qr/reflect.cu", 128, WAYS},
               [SGB_QR_UPDATE] = {"qr_update", "qr/update.cu", SGB_QR_UPDATE_THREADS, WAYS},
               [SGB_QR_START] = {"qr_start", "qr/start.cu", SGB_SUPPORT_THREADS, WAYS},
               [TALL_FACTOR] = {"qr_factor_tall", "qr/factor.cu", 1024, TALL},
               [HELD_512] = {"qr_factor_held_512", "qr/factor_held.cu", 32 * SGB_QR_HOLDING_WARPS, HELD},
               [HELD_8192] = {"qr_factor_held_8192", "qr/factor_held.cu", 32 * SGB_QR_HOLDING_WARPS, HELD}};

enum {
    MOST_BLOCKS = 1 << 24,
    BUSY_WARPS = 32,        // that keep a multiprocessor busy
    LEAST_WARPS = 8,        // of a block of small matrices
    UPDATING_BLOCKS = 4,    // that a multiprocessor holds
    LEAST_SPLIT_ROWS = 512, // that repay an update's second launch
    LEAST_PART_ROWS = 64,
    EXCHANGED = 64 // values before the panels in kernels_src/qr/factor.cu
};

// In f64, a block that factors needs more registers for each thread.
static int most_threads(int kernel, int doubles) {
    return KERNELS[kernel].threads >> (doubles && (kernel == SGB_QR_FACTOR || kernel == TALL_FACTOR));
}

static int update_bytes(int size) {
    return (SGB_QR_PANEL + SGB_QR_BLOCK_COLUMNS) * (2 * (128 + 16) + SGB_QR_PANEL * size + 16);
}

// Of the two structs that kernels_src/qr/factor_held.cu keeps in shared memory, the larger.
static int holding_bytes(int size) {
    return 2 * (512 + 1) * size;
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
    spec->info.shared_bytes = kernel == SGB_QR_UPDATE       ? update_bytes(4 << doubles)
                              : KERNELS[kernel].way == HELD ? holding_bytes(4 << doubles)
                                                            : 0;
    if (KERNELS[kernel].way != WAYS)
        sgb_name_variant(spec, VARIANTS[KERNELS[kernel].way], "");
    sgb_define(spec, "HELD", kernel == HELD_512 ? 16 : 32);
    sgb_define(spec, "DOUBLE", doubles);
    sgb_define(spec, "TALL", kernel == TALL_FACTOR);
    sgb_define(spec, "SHARED_BYTES", spec->info.shared_bytes);
    return true;
}

static SgbVariantName name_variant(int index) {
    return (SgbVariantName){VARIANTS[sgb_min(index, WAYS)], "", SGB_ANY_TIER};
}

const SgbKernelTable sgb_qr_kernels = {count_slots, describe, name_variant};

typedef struct {
    SgbForce force; // without one, each panel goes by its own shape
    bool splits;    // updates may use the workspace
} Choice;
SGB_CHOICE(Choice);

static bool can_hold(const SgbQrArgs *args) {
    return args->rows <= SGB_QR_HOLDING_WARPS * SGB_QR_CHUNK;
}

// The most units of an update whose rows are worth sharing out.
static int64_t most_split_units(const SgbDevice *device, const SgbQrArgs *args) {
    return args->rows > LEAST_SPLIT_ROWS ? 2 * device->multiprocessors : 0;
}

int32_t sgb_choose_qr(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbQrProblem *p = problem;
    const SgbQrArgs *whole = &p->whole;
    const bool factors = !whole->c.base && !p->r.base;
    if (factors && planner->force.variants == 1U << HELD && (!can_hold(whole) || whole->rows <= SGB_QR_SHORT))
        return sgb_uncovered(&planner->force, "matrices of %" PRId32 " rows", whole->rows);
    const int64_t columns = factors ? p->width - sgb_min(whole->reflectors, SGB_QR_PANEL) : whole->columns;
    const int64_t most = most_split_units(planner->device, whole);
    const int64_t units =
        whole->batch > most ? 0 : sgb_min(whole->batch * sgb_ceil_div(columns, SGB_QR_BLOCK_COLUMNS), most);
    const int64_t bytes =
        units * sgb_ceil_div(whole->rows, SGB_QR_CHUNK) * SGB_QR_PRODUCTS * (4 << p->doubles);
    const Choice chosen = {planner->force, bytes > 0 && bytes <= sgb_spare_bytes(planner)};
    sgb_reserve(planner, chosen.splits ? bytes : 0);
    *(Choice *)choice = chosen;
    return SGB_OK;
}

typedef struct {
    SgbSink *sink;
    int doubles;
    const Choice *choice;
} Planner;

static int way_to_factor(const SgbForce *force, const SgbQrArgs *args) {
    if (force->variants)
        return __builtin_ctzll(force->variants);
    if (args->rows > SGB_QR_SHORT && can_hold(args))
        return HELD;
    return args->rows / SGB_QR_CHUNK > args->reflectors / 2 ? TALL : SHARED;
}

static void start_holding(SgbStep *step, int doubles, const SgbQrArgs *args) {
    const int64_t chunks = sgb_ceil_div(args->rows, SGB_QR_CHUNK);
    const int64_t groups =
        sgb_min(sgb_ceil_div(args->reflectors, 4 >> doubles), SGB_QR_HOLDING_WARPS / chunks);
    sgb_start_step(step, 2 * (args->rows <= 512 ? HELD_512 : HELD_8192) + doubles, args, sizeof *args);
    step->grid[0] = (uint32_t)sgb_min(args->batch, MOST_BLOCKS);
    step->block[0] = (uint32_t)(32 * chunks * groups);
    step->shared_bytes = (uint32_t)holding_bytes(4 << doubles);
}

static void start_factoring(SgbStep *step, const Planner *planner, SgbQrArgs args, bool tall) {
    const SgbDevice *device = planner->sink->device;
    const int size = 4 << planner->doubles;
    const int64_t bytes = (int64_t)args.rows * args.reflectors * size,
                  room = device->shared_bytes - EXCHANGED * size;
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

static void emit_update_phase(const Planner *planner, SgbQrArgs args, int64_t units, int phase,
                              int64_t part_rows) {
    SgbStep step;
    args.phase = phase;
    args.part_rows = (int32_t)part_rows;
    args.partials = planner->sink->workspace;
    sgb_start_step(&step, 2 * SGB_QR_UPDATE + planner->doubles, &args, sizeof args);
    step.grid[0] = (uint32_t)sgb_min(units, MOST_BLOCKS);
    step.grid[1] = (uint32_t)sgb_ceil_div(args.rows, part_rows);
    step.block[0] = SGB_QR_UPDATE_THREADS;
    step.shared_bytes = (uint32_t)update_bytes(4 << planner->doubles);
    sgb_emit(planner->sink, SGB_FAMILY_QR, &step);
}

static void emit_update(const Planner *planner, const SgbQrArgs *args) {
    const SgbDevice *device = planner->sink->device;
    const int64_t units = args->batch * sgb_ceil_div(args->columns, SGB_QR_BLOCK_COLUMNS);
    if (!planner->choice->splits || units > most_split_units(device, args)) {
        emit_update_phase(planner, *args, units, SGB_QR_WHOLE, args->rows);
        return;
    }
    const int64_t rows = sgb_ceil_div(args->rows, UPDATING_BLOCKS * device->multiprocessors / units);
    emit_update_phase(planner, *args, units, SGB_QR_MULTIPLY, sgb_round_up(rows, SGB_QR_CHUNK));
    emit_update_phase(planner, *args, units, SGB_QR_SUBTRACT,
                      sgb_round_up(sgb_max(rows, LEAST_PART_ROWS), 32));
}

static void emit_launch(const Planner *planner, SgbQrStage stage, const SgbQrArgs *args) {
    const int way = way_to_factor(&planner->choice->force, args);
    SgbStep step;
    sgb_start_step(&step, 2 * (int)stage + planner->doubles, args, sizeof *args);
    if (stage == SGB_QR_FACTOR && way == HELD) {
        start_holding(&step, planner->doubles, args);
    } else if (stage == SGB_QR_FACTOR) {
        start_factoring(&step, planner, *args, way == TALL);
    } else if (stage == SGB_QR_START) {
        sgb_spread_over_cells(&step, args->batch, args->columns, args->rows);
    } else {
        const int64_t warps = args->batch * sgb_ceil_div(args->columns, SGB_QR_WARP_COLUMNS);
        step.block[0] = (uint32_t)KERNELS[stage].threads;
        step.grid[0] = (uint32_t)sgb_min(sgb_ceil_div(warps, step.block[0] / 32), MOST_BLOCKS);
    }
    sgb_emit(planner->sink, SGB_FAMILY_QR, &step);
}

static bool emit_stage(void *context, SgbQrStage stage, const SgbQrArgs *args) {
    const Planner *planner = context;
    if (stage == SGB_QR_UPDATE)
        emit_update(planner, args);
    else
        emit_launch(planner, stage, args);
    return planner->sink->status == SGB_OK;
}

void sgb_emit_qr(SgbSink *sink, const void *problem, const void *choice) {
    sgb_qr_stages(problem, emit_stage, &(Planner){sink, ((const SgbQrProblem *)problem)->doubles, choice});
}
