#include "ops/attention/plan.h"

#include <stdio.h>

typedef enum { FORWARD, QUERY_GRADIENT, KEY_GRADIENTS, PASSES } Pass;
enum { SLOT_ROWS, FIRST_TILED_SLOT };
enum {
    SLICE = 128,                   // columns of the outputs that a block owns
    ROW_WARPS = 4,                 // in a block of kernels_src/attention/rows.cu
    MOST_SEGMENT_BYTES = 64 << 20, // of split-K segments
    MOST_SEGMENTS = 65535
};

// Each fits 99 KiB of shared memory.
typedef struct {
    int tier, head_dim;
    struct {
        int warps, step, stages;
    } forward, backward;
} Variant;

static const Variant VARIANTS[] = {
    {SGB_TIER_SCALAR, 64, {4, 16, 2}, {4, 16, 2}},  {SGB_TIER_SCALAR, 128, {4, 16, 2}, {4, 16, 1}},
    {SGB_TIER_SCALAR, 256, {2, 16, 1}, {2, 16, 1}}, {SGB_TIER_TENSOR, 64, {4, 64, 2}, {4, 32, 2}},
    {SGB_TIER_TENSOR, 128, {4, 64, 2}, {4, 32, 2}}, {SGB_TIER_TENSOR, 256, {4, 32, 1}, {4, 16, 1}}};

typedef struct {
    int slot, warps, step, stages, shared_bytes;
} Kernel;

// The sizes are those of kernels_src/attention/tiles.cuh, and each kernel checks its own.
static Kernel kernel_of(const Variant *v, Pass pass) {
    const bool forward = pass == FORWARD;
    Kernel kernel = {FIRST_TILED_SLOT + (int)(v - VARIANTS) * PASSES + (int)pass,
                     forward ? v->forward.warps : v->backward.warps,
                     forward ? v->forward.step : v->backward.step,
                     forward ? v->forward.stages : v->backward.stages};
    const int pitch = v->head_dim * (v->tier == SGB_TIER_SCALAR ? 4 : 2) + 16;
    kernel.shared_bytes =
        16 * kernel.warps * (pitch + (forward ? (int)sizeof(SgbKeyRange) : pitch)) +
        kernel.stages * kernel.step * (2 * pitch + (pass == KEY_GRADIENTS ? (int)sizeof(SgbRowFacts) : 0));
    return kernel;
}

static int count_slots(void) {
    return FIRST_TILED_SLOT + SGB_COUNT(VARIANTS) * PASSES;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const NAMES[][2] = {
        {"forward", "attention/forward.cu"}, {"dq", "attention/dq.cu"}, {"dkv", "attention/dkv.cu"}};
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_ATTENTION, slot, "attention_rows", "attention/rows.cu");
    spec->info.threads = 32 * ROW_WARPS;
    sgb_define(spec, "PLAIN_POINTERS", 1);
    if (slot == SLOT_ROWS)
        return true;
    const Variant *v = &VARIANTS[(slot - FIRST_TILED_SLOT) / PASSES];
    const Pass pass = (Pass)((slot - FIRST_TILED_SLOT) % PASSES);
    const Kernel kernel = kernel_of(v, pass);
    snprintf(spec->info.name, sizeof spec->info.name, "attention_%s_%s_%d", NAMES[pass][0],
             v->tier == SGB_TIER_SCALAR ? "fma" : "mma", v->head_dim);
    spec->file = NAMES[pass][1];
    spec->info.tier = v->tier;
    spec->info.threads = 32 * kernel.warps;
    spec->info.shared_bytes = kernel.shared_bytes;
    sgb_define(spec, "SCALAR", v->tier == SGB_TIER_SCALAR);
    sgb_define(spec, "HEAD_DIM", v->head_dim);
    sgb_define(spec, "WARPS", kernel.warps);
    sgb_define(spec, "STEP", kernel.step);
    sgb_define(spec, "STAGES", kernel.stages);
    sgb_define(spec, "SHARED_BYTES", kernel.shared_bytes);
    return true;
}

const SgbFamily sgb_attention_family = {"attention", "SGB_FAMILY_ATTENTION", count_slots, describe};

static const Variant *variant_for(const SgbAttentionProblem *p) {
    const Variant *v = VARIANTS;
    while (v->tier != p->tier || v->head_dim < sgb_max(p->args.head_dim, p->args.v_head_dim))
        v++;
    return v;
}

static int64_t all_rows(const SgbAttentionArgs *args) {
    return args->batch * args->num_kv_heads * args->queries * args->group.value;
}

static void emit_rows(SgbSink *sink, SgbAttentionArgs args, int job) {
    SgbStep step;
    args.phase = job;
    sgb_start_step(&step, SLOT_ROWS, &args, sizeof args);
    step.support = true;
    step.block[0] = 32 * ROW_WARPS;
    step.grid[0] = (uint32_t)sgb_ceil_div(all_rows(&args), ROW_WARPS);
    if (step.grid[0])
        sgb_emit(sink, SGB_FAMILY_ATTENTION, &step);
}

static int64_t tiles_of(const SgbAttentionArgs *args, Kernel kernel, Pass pass) {
    return args->batch * args->num_kv_heads *
           sgb_ceil_div(pass == KEY_GRADIENTS ? args->keys : args->queries * (int32_t)args->group.value,
                        16 * kernel.warps);
}

static void emit_tiles(SgbSink *sink, const Variant *v, Pass pass, SgbAttentionArgs args, int phase) {
    const Kernel kernel = kernel_of(v, pass);
    const int64_t columns = pass == FORWARD          ? args.v_head_dim
                            : pass == QUERY_GRADIENT ? args.head_dim
                                                     : sgb_max(args.head_dim, args.v_head_dim);
    SgbStep step;
    args.phase = phase;
    sgb_start_step(&step, kernel.slot, &args, sizeof args);
    step.grid[0] = (uint32_t)tiles_of(&args, kernel, pass);
    step.grid[1] = phase == SGB_ALL_SEGMENTS ? 1 : (uint32_t)args.segments;
    step.grid[2] = phase == SGB_SEGMENT_MAXIMA ? 1 : (uint32_t)sgb_ceil_div(columns, SLICE);
    step.block[0] = 32 * (uint32_t)kernel.warps;
    step.shared_bytes = (uint32_t)kernel.shared_bytes;
    if (step.grid[0])
        sgb_emit(sink, SGB_FAMILY_ATTENTION, &step);
}

// Gives the arguments, with the ranges of a mask's distinct rows.
static SgbAttentionArgs emit_ranges(SgbSink *sink, SgbAttentionArgs args) {
    if (!args.mask.base)
        return args;
    const int64_t counts[] = {args.mask.row || args.causal_offset < args.keys ? args.queries : 1,
                              args.mask.head ? args.num_kv_heads * (int64_t)args.group.value : 1,
                              args.mask.batch ? args.batch : 1};
    int64_t *const strides[] = {&args.ranges.row, &args.ranges.head, &args.ranges.batch};
    int64_t bytes = sizeof(SgbKeyRange);
    for (size_t i = 0; i < SGB_COUNT(counts); i++) {
        *strides[i] = counts[i] > 1 ? bytes : 0;
        bytes *= counts[i];
    }
    args.ranges.base = sgb_reserve(sink, bytes);
    emit_rows(sink, args, SGB_FIND_RANGES);
    return args;
}

void sgb_plan_attention(SgbSink *sink, const void *problem) {
    const SgbAttentionProblem *p = problem;
    const Variant *v = variant_for(p);
    SgbAttentionArgs args = emit_ranges(sink, p->args);
    args.segments = (int32_t)sgb_ceil_div(sgb_causal_end(&args, args.queries - 1), SGB_KEY_SEGMENT);
    const int64_t maxima =
                      all_rows(&args) * sgb_min(args.segments, MOST_SEGMENTS + 1) * (int64_t)sizeof(float),
                  bytes = maxima * (args.v_head_dim + 2);
    const bool leaves_room =
        tiles_of(&args, kernel_of(v, FORWARD), FORWARD) < 2 * sink->device->multiprocessors;
    if (!leaves_room || args.segments < 2 || args.segments > MOST_SEGMENTS ||
        bytes > sgb_min(sgb_spare_bytes(sink), MOST_SEGMENT_BYTES)) {
        emit_tiles(sink, v, FORWARD, args, SGB_ALL_SEGMENTS);
        return;
    }
    args.maxima = sgb_reserve(sink, bytes);
    args.chains = args.maxima + (uint64_t)maxima;
    emit_tiles(sink, v, FORWARD, args, SGB_SEGMENT_MAXIMA);
    emit_tiles(sink, v, FORWARD, args, SGB_SEGMENT_CHAINS);
    emit_rows(sink, args, SGB_ADD_SEGMENTS);
}

void sgb_plan_attention_backward(SgbSink *sink, const void *problem) {
    const SgbAttentionProblem *p = problem;
    SgbAttentionArgs args = emit_ranges(sink, p->args);
    args.facts = sgb_reserve(sink, all_rows(&args) * (int64_t)sizeof(SgbRowFacts));
    emit_rows(sink, args, SGB_GATHER_FACTS);
    emit_tiles(sink, variant_for(p), KEY_GRADIENTS, args, SGB_ALL_SEGMENTS);
    emit_tiles(sink, variant_for(p), QUERY_GRADIENT, args, SGB_ALL_SEGMENTS);
}
