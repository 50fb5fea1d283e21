// The kernels of scoring and sampling, and their launches.
#include <stdio.h>

#include "ops/tokens/tokens.h"

// Each pass has a slot for any 16-bit type, for any f32, and then for whole runs of each type.
enum { ANY_16, ANY_F32, WHOLE, FORMS = WHOLE + 3, SLOT_SAMPLE = 2 * FORMS };

// Either team's levels fill 88 KiB of shared memory at most.
enum { RUN = 8, TEAM = 512, TEAM_DEPTH = 5, SMALL_TEAM = 256 };
enum { SAMPLE_THREADS = 1024, SAMPLE_BYTES = 35 << 10 };
enum { MOST_PARTS = 32, SHORTEST_PART = 4096, SHORTEST_SHARED = 16384 }; // of a row of logits

static int count_slots(void) {
    return SLOT_SAMPLE + 1;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const FORM_NAMES[FORMS] = {"16", "f32", "whole_f32", "whole_bf16", "whole_f16"};
    const int form = slot % FORMS, backward = slot / FORMS;
    (void)device;
    if (slot == SLOT_SAMPLE) {
        sgb_start_spec(spec, SGB_FAMILY_TOKENS, slot, "sample", "tokens/sample.cu");
        spec->info.threads = SAMPLE_THREADS;
        sgb_define(spec, "SHARED_BYTES", spec->info.shared_bytes = SAMPLE_BYTES);
        return true;
    }
    sgb_start_spec(spec, SGB_FAMILY_TOKENS, slot, "", "tokens/log_probs.cu");
    snprintf(spec->info.name, sizeof spec->info.name, "log_probs_%s%s", backward ? "backward_" : "",
             FORM_NAMES[form]);
    sgb_define(spec, "THREADS", spec->info.threads = backward ? SMALL_TEAM : TEAM);
    sgb_define(spec, "BACKWARD", backward);
    sgb_define(spec, "LAYOUT", form >= WHOLE ? 1 : 2); // as in common/eights.cuh
    sgb_define(spec, "TYPE", form >= WHOLE ? form - WHOLE : form == ANY_F32 ? SGB_F32 : SGB_TYPE_16);
    return true;
}

const SgbKernelTable sgb_tokens_kernels = {count_slots, describe, sgb_no_variant};

void sgb_emit_log_probs(SgbSink *sink, const void *problem, const void *choice) {
    SgbLogProbArgs args = *(const SgbLogProbArgs *)problem;
    const SgbView *logits = &args.logits;
    const bool backward = args.grad;
    const uint64_t addresses =
        logits->base | (uint64_t)(logits->row | logits->batch) | (backward ? args.out : 0);
    const int form =
        addresses % 16 == 0 && args.vocabulary % RUN == 0 ? WHOLE + logits->type : logits->type == SGB_F32;
    const int64_t fours = sgb_max(sgb_power_of_two_from(sgb_ceil_div(args.vocabulary, 4L * RUN)), 32);
    const int64_t threads = sgb_min(fours, backward || fours > TEAM << TEAM_DEPTH ? SMALL_TEAM : TEAM);
    SgbStep step;
    (void)choice;
    args.depth = __builtin_ctzll((uint64_t)(fours / threads));
    sgb_start_step(&step, backward * FORMS + form, &args, sizeof args);
    step.block[0] = (uint32_t)threads;
    step.grid[0] = (uint32_t)args.all_rows;
    if (backward)
        step.grid[1] = (uint32_t)sgb_ceil_div(args.vocabulary, 4L * RUN * threads);
    else
        step.shared_bytes = (uint32_t)(4 * (sgb_max(args.depth, 1) * threads * RUN + 1));
    sgb_emit(sink, SGB_FAMILY_TOKENS, &step);
}

// Launches leave their results at these offsets of the workspace, in turn.
typedef struct {
    int parts;
    uint64_t left[2];
} Choice;
SGB_CHOICE(Choice);

int32_t sgb_choose_sample(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbSampleArgs *args = &((const SgbSampleProblem *)problem)->draws;
    const int64_t room = sgb_min(planner->device->multiprocessors / args->rows, MOST_PARTS);
    const int parts = (int)sgb_min(room, args->vocabulary / SHORTEST_PART);
    const int64_t bytes = sgb_round_up(args->rows * sgb_left_bytes(parts), SGB_WORKSPACE_ALIGNMENT);
    Choice *chosen = choice;
    *chosen = (Choice){1};
    if (parts > 1 && args->vocabulary >= SHORTEST_SHARED && 2 * bytes <= sgb_spare_bytes(planner)) {
        chosen->parts = parts;
        for (int i = 0; i < 2; i++)
            chosen->left[i] = sgb_reserve(planner, bytes);
    }
    return SGB_OK;
}

void sgb_emit_sample(SgbSink *sink, const void *problem, const void *choice) {
    const SgbSampleProblem *p = problem;
    const Choice *chosen = choice;
    SgbSampleArgs args = p->draws;
    const bool by_count = args.top_ks || args.sampling.top_k,
               by_weight = args.top_ps || args.sampling.top_p != 0;
    args.parts = chosen->parts;
    args.left = sink->workspace + chosen->left[0];
    args.leaves = sink->workspace + chosen->left[1];
    for (; args.phase <= (args.parts > 1 ? SGB_DRAW : SGB_FIND_LARGEST); args.phase++) {
        SgbStep step;
        if (!sgb_has_phase(args.phase, args.logits.type, by_count, by_weight))
            continue;
        sgb_start_step(&step, SLOT_SAMPLE, &args, sizeof args);
        step.block[0] = SAMPLE_THREADS;
        step.grid[0] = (uint32_t)args.rows;
        step.grid[1] = args.phase == SGB_DRAW ? 1 : (uint32_t)args.parts;
        step.shared_bytes = SAMPLE_BYTES;
        sgb_emit(sink, SGB_FAMILY_TOKENS, &step);
        const uint64_t written = args.leaves;
        args.leaves = args.left;
        args.left = written;
        args.last_phase = args.phase;
    }
    if (p->scores.out)
        sgb_emit_log_probs(sink, &p->scores, NULL);
}
