// The kernels of the fused row operations, and their launches.
#include <stdio.h>

#include "ops/fused_rows/fused_rows.h"

// A job has a slot for each pass, for bf16 and then for f16.
enum { RMS, ROTATED_RMS, LAYER, MIX, JOBS, SLOT_FINISH = 4 * JOBS, FIRST_COMMON };
enum { RUN = 8, THREADS = 256, LARGEST_TEAM = 512, MIXING_THREADS = 128 };
enum { FINISHED_RUNS = 2, FINISHING_THREADS = 64 }; // in a block, and for each of those
enum { MOST_LEVEL_BYTES = 104 << 10 };              // which lets two blocks share a multiprocessor

// The commonest norms in bf16 have kernels of their own, whose slots come last.
static const struct {
    int job, length;
    int runs; // of a thread. With more than 2 a team is one warp.
} COMMON[] = {{ROTATED_RMS, 128, 2}, {RMS, 1024, 2},  {RMS, 2048, 2},
              {RMS, 4096, 2},        {LAYER, 768, 3}, {LAYER, 1024, 4}};

typedef struct {
    int depth;
    int64_t blocks;
    uint64_t partials[2];
} Choice;
SGB_CHOICE(Choice);

static int slot_of(int job, bool backward, int type) {
    return 4 * job + 2 * backward + (type == SGB_TYPE_F16);
}

static int count_slots(void) {
    return FIRST_COMMON + 2 * (int)SGB_COUNT(COMMON);
}

static int count_runs(int slot) {
    return slot < FIRST_COMMON ? 2 : COMMON[(slot - FIRST_COMMON) / 2].runs;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const NAMES[JOBS] = {"fused_rms_norm", "fused_rms_norm_rope", "fused_layer_norm",
                                            "mix"};
    const int common = slot - FIRST_COMMON, length = common < 0 ? 0 : COMMON[common / 2].length;
    const int job = length ? COMMON[common / 2].job : slot / 4, backward = (length ? common : slot / 2) % 2;
    const bool f16 = !length && slot % 2;
    (void)device;
    if (slot == SLOT_FINISH) {
        sgb_start_spec(spec, SGB_FAMILY_FUSED_ROWS, slot, "fused_norm_finish", "fused_rows/finish.cu");
        sgb_define(spec, "THREADS", spec->info.threads = FINISHED_RUNS * FINISHING_THREADS);
        sgb_define(spec, "LAYOUT", 1); // as in common/eights.cuh
        sgb_define(spec, "TYPE", SGB_TYPE_F32);
        return true;
    }
    sgb_start_spec(spec, SGB_FAMILY_FUSED_ROWS, slot, "",
                   job == MIX ? "fused_rows/mix.cu" : "fused_rows/norm.cu");
    snprintf(spec->info.name, sizeof spec->info.name, "%s%s%.*s%.0d_%s", NAMES[job],
             backward ? "_backward" : "", length > 0, "_", length, f16 ? "f16" : "bf16");
    sgb_define(spec, "THREADS", spec->info.threads = job == MIX || length ? THREADS : LARGEST_TEAM);
    sgb_define(spec, "LENGTH", length);
    sgb_define(spec, "RUNS", count_runs(slot));
    sgb_define(spec, "LAYOUT", 1);
    sgb_define(spec, "TYPE", f16 ? SGB_TYPE_F16 : SGB_TYPE_BF16);
    sgb_define(spec, "BACKWARD", backward);
    sgb_define(spec, "ROTATES", job == ROTATED_RMS);
    sgb_define(spec, "OPERATION", (job == LAYER ? SGB_LAYER : SGB_RMS) + backward * SGB_SUM_BACK);
    return true;
}

const SgbKernelTable sgb_fused_rows_kernels = {count_slots, describe, sgb_no_variant};

static bool is_layer_norm(const SgbFusedNormArgs *args) {
    return args->row.operation % SGB_SUM_BACK == SGB_LAYER;
}

static int slot_of_norm(const SgbFusedNormArgs *args) {
    const int job = args->cos ? ROTATED_RMS : is_layer_norm(args) ? LAYER : RMS;
    const bool backward = args->row.operation >= SGB_SUM_BACK;
    for (int i = 0; i < (int)SGB_COUNT(COMMON) && args->row.type == SGB_TYPE_BF16; i++)
        if (COMMON[i].job == job && COMMON[i].length == args->row.length)
            return FIRST_COMMON + 2 * i + backward;
    return slot_of(job, backward, args->row.type);
}

static int64_t count_team(const SgbFusedNormArgs *args) {
    return sgb_power_of_two_from(
        sgb_ceil_div(args->row.length, (int64_t)count_runs(slot_of_norm(args)) * RUN));
}

static int64_t count_teams(const SgbFusedNormArgs *args) {
    return sgb_ceil_div(THREADS, count_team(args));
}

static bool sums_rows(const SgbFusedNormArgs *args) {
    return args->dparameters[0] || args->dparameters[1];
}

static int64_t shared_bytes(const SgbFusedNormArgs *args, int depth) {
    return (2 + sums_rows(args) * count_runs(slot_of_norm(args)) * depth * (1 + is_layer_norm(args))) *
           count_team(args) * count_teams(args) * RUN * 4;
}

static int64_t count_partials(const SgbFusedNormArgs *args, const Choice *choice) {
    return choice->blocks * sgb_ceil_div(32, count_team(args));
}

// Where rows are summed, blocks are a power of two, and few enough to run at once.
int32_t sgb_choose_fused_norm(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbFusedNormArgs *args = problem;
    // Such a block has a multiprocessor to itself in the backward pass.
    const bool by_warps = count_runs(slot_of_norm(args)) > 2;
    const int64_t room =
        sgb_min(planner->device->shared_bytes, MOST_LEVEL_BYTES << (by_warps || count_team(args) > THREADS));
    const int64_t all = sgb_ceil_div(args->row.rows, count_teams(args)), padded = sgb_power_of_two_from(all);
    const int64_t enough =
        planner->device->multiprocessors * (!sums_rows(args) ? 16LL : (all == padded ? 2 : 4) >> by_warps);
    Choice *chosen = choice;
    *chosen = (Choice){.blocks = sums_rows(args) ? padded : all};
    for (; chosen->blocks > enough && shared_bytes(args, chosen->depth + 1) <= room; chosen->depth++)
        chosen->blocks = sgb_ceil_div(chosen->blocks, 2);
    for (int i = 0; i < 2; i++)
        chosen->partials[i] = sgb_reserve(
            planner, args->dparameters[i] ? 4 * count_partials(args, chosen) * args->row.length : 0);
    return SGB_OK;
}

static void emit_finish(SgbSink *sink, const SgbFusedNormArgs *args, const Choice *choice) {
    const int64_t count = count_partials(args, choice);
    const SgbFinishArgs finish = {
        {args->dparameters[0], args->dparameters[1]},
        {sink->workspace + choice->partials[0], sink->workspace + choice->partials[1]},
        (int32_t)count,
        (int32_t)args->row.length,
        args->row.type,
        __builtin_ctzll((uint64_t)sgb_max(count / 4 / FINISHING_THREADS, 1))};
    SgbStep step;
    sgb_start_step(&step, SLOT_FINISH, &finish, sizeof finish);
    step.support = true;
    step.grid[0] = (uint32_t)sgb_ceil_div(args->row.length, (int64_t)RUN * FINISHED_RUNS);
    step.grid[1] = 1 + (args->dparameters[1] != 0);
    step.block[0] = FINISHED_RUNS;
    step.block[1] = FINISHING_THREADS;
    step.shared_bytes = (uint32_t)sgb_max(finish.depth, 1) * FINISHED_RUNS * FINISHING_THREADS * RUN * 4;
    sgb_emit(sink, SGB_FAMILY_FUSED_ROWS, &step);
}

void sgb_emit_fused_norm(SgbSink *sink, const void *problem, const void *choice) {
    SgbFusedNormArgs args = *(const SgbFusedNormArgs *)problem;
    const Choice *chosen = choice;
    SgbStep step;
    args.depth = chosen->depth;
    for (int i = 0; i < 2; i++)
        args.dparameters[i] = args.dparameters[i] ? sink->workspace + chosen->partials[i] : 0;
    sgb_start_step(&step, slot_of_norm(&args), &args, sizeof args);
    step.grid[0] = (uint32_t)chosen->blocks;
    step.block[0] = (uint32_t)count_team(&args);
    step.block[1] = (uint32_t)count_teams(&args);
    step.shared_bytes = (uint32_t)shared_bytes(&args, args.depth);
    sgb_emit(sink, SGB_FAMILY_FUSED_ROWS, &step);
    if (sums_rows(&args))
        emit_finish(sink, problem, chosen);
}

void sgb_emit_mixing(SgbSink *sink, const void *problem, const void *choice) {
    SgbMixingArgs args = *(const SgbMixingArgs *)problem;
    const int64_t fours = sgb_max(sgb_power_of_two_from(sgb_ceil_div(args.length, 4L * RUN)), 32);
    const int64_t threads = args.grad ? sgb_min(fours, THREADS) : MIXING_THREADS;
    SgbStep step;
    (void)choice;
    args.depth = args.grad ? __builtin_ctzll((uint64_t)(fours / threads)) : 0;
    sgb_start_step(&step, slot_of(MIX, args.grad, args.type), &args, sizeof args);
    step.block[0] = (uint32_t)threads;
    step.grid[0] = (uint32_t)(args.tokens * (args.grad ? args.top_k : 1));
    if (args.grad)
        step.shared_bytes = (uint32_t)(4 * (sgb_max(args.depth, 1) * threads * RUN + 1));
    else
        step.grid[1] = (uint32_t)sgb_ceil_div(args.length, threads * RUN);
    sgb_emit(sink, SGB_FAMILY_FUSED_ROWS, &step);
}
