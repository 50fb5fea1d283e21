// The kernels of the fused row operations, and their launches.
#include <stdio.h>

#include "ops/fused_rows/fused_rows.h"

// A job has a slot for each pass, for bf16 and then for f16.
enum { RMS, ROTATED_RMS, LAYER, MIX, JOBS };
enum { RUN = 8, THREADS = 256, LARGEST_TEAM = 512, MIXING_THREADS = 128 };
enum { ENOUGH_BLOCKS = 512 };          // whose partial sums one more launch folds
enum { MOST_LEVEL_BYTES = 104 << 10 }; // which lets two blocks share a multiprocessor

typedef struct {
    int depth;
    int64_t blocks;
    uint64_t partials[2];
    SgbRowChoice folds;
} Choice;
SGB_CHOICE(Choice);

static int slot_of(int job, bool backward, int type) {
    return 4 * job + 2 * backward + (type == SGB_TYPE_F16);
}

static int count_slots(void) {
    return 4 * JOBS;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const NAMES[JOBS] = {"fused_rms_norm", "fused_rms_norm_rope", "fused_layer_norm",
                                            "mix"};
    const int job = slot / 4, backward = slot / 2 % 2;
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_FUSED_ROWS, slot, "",
                   job == MIX ? "fused_rows/mix.cu" : "fused_rows/norm.cu");
    snprintf(spec->info.name, sizeof spec->info.name, "%s%s_%s", NAMES[job], backward ? "_backward" : "",
             slot % 2 ? "f16" : "bf16");
    sgb_define(spec, "THREADS", spec->info.threads = job == MIX ? THREADS : LARGEST_TEAM);
    sgb_define(spec, "LAYOUT", 1); // as in common/eights.cuh
    sgb_define(spec, "TYPE", slot % 2 ? SGB_TYPE_F16 : SGB_TYPE_BF16);
    sgb_define(spec, "BACKWARD", backward);
    sgb_define(spec, "ROTATES", job == ROTATED_RMS);
    sgb_define(spec, "OPERATION", (job == LAYER ? SGB_LAYER : SGB_RMS) + backward * SGB_SUM_BACK);
    return true;
}

const SgbKernelTable sgb_fused_rows_kernels = {count_slots, describe, sgb_no_variant};

static bool is_layer_norm(const SgbFusedNormArgs *args) {
    return args->row.operation % SGB_SUM_BACK == SGB_LAYER;
}

static int64_t count_team(const SgbFusedNormArgs *args) {
    return sgb_power_of_two_from(sgb_ceil_div(args->row.length, 2L * RUN));
}

static int64_t count_teams(const SgbFusedNormArgs *args) {
    return sgb_ceil_div(THREADS, count_team(args));
}

static int64_t shared_bytes(const SgbFusedNormArgs *args, int depth) {
    return (2 + 2 * depth * (1 + is_layer_norm(args))) * count_team(args) * count_teams(args) * RUN * 4;
}

// The sums of the blocks' partial ones.
static SgbRowProblem folds_of(const SgbFusedNormArgs *args, const Choice *choice, uint64_t workspace) {
    SgbRowProblem folds = {0};
    for (int i = 0; i < 2; i++)
        if (args->dparameters[i])
            folds.parts[folds.count++] = (SgbRowArgs){args->dparameters[i],
                                                      workspace + choice->partials[i],
                                                      .rows = 1,
                                                      choice->blocks,
                                                      args->row.length,
                                                      SGB_SUM,
                                                      SGB_F32,
                                                      args->row.type};
    return folds;
}

int32_t sgb_choose_fused_norm(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbFusedNormArgs *args = problem;
    const int64_t room =
        sgb_min(planner->device->shared_bytes, MOST_LEVEL_BYTES << (count_team(args) > THREADS));
    Choice *chosen = choice;
    *chosen = (Choice){.blocks = sgb_ceil_div(args->row.rows, count_teams(args))};
    if (!args->dparameters[0] && !args->dparameters[1])
        return SGB_OK;
    chosen->blocks = sgb_power_of_two_from(chosen->blocks);
    for (; chosen->blocks > ENOUGH_BLOCKS && shared_bytes(args, chosen->depth + 1) <= room;
         chosen->blocks /= 2)
        chosen->depth++;
    for (int i = 0; i < 2; i++)
        chosen->partials[i] =
            sgb_reserve(planner, args->dparameters[i] ? 4 * chosen->blocks * args->row.length : 0);
    const SgbRowProblem folds = folds_of(args, chosen, 0);
    return sgb_choose_rows(planner, &folds, &chosen->folds);
}

void sgb_emit_fused_norm(SgbSink *sink, const void *problem, const void *choice) {
    SgbFusedNormArgs args = *(const SgbFusedNormArgs *)problem;
    const Choice *chosen = choice;
    const SgbRowProblem folds = folds_of(&args, chosen, sink->workspace);
    const int job = args.cos ? ROTATED_RMS : is_layer_norm(&args) ? LAYER : RMS;
    SgbStep step;
    args.depth = chosen->depth;
    for (int i = 0; i < 2; i++)
        args.dparameters[i] = args.dparameters[i] ? sink->workspace + chosen->partials[i] : 0;
    sgb_start_step(&step, slot_of(job, args.row.operation >= SGB_SUM_BACK, args.row.type), &args,
                   sizeof args);
    step.grid[0] = (uint32_t)chosen->blocks;
    step.block[0] = (uint32_t)count_team(&args);
    step.block[1] = (uint32_t)count_teams(&args);
    step.shared_bytes = (uint32_t)shared_bytes(&args, args.depth);
    sgb_emit(sink, SGB_FAMILY_FUSED_ROWS, &step);
    sgb_emit_rows(sink, &folds, &chosen->folds);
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
