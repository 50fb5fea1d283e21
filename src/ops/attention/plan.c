#include "ops/attention/attention.h"

#include <stdio.h>

#include "ops/attention/online.h"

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
    const char *name;
    int tier, head_dim;
    struct {
        int warps, step, stages;
    } forward, backward;
} Variant;

static const Variant VARIANTS[] = {{"attention_fma_64", SGB_TIER_SCALAR, 64, {4, 16, 2}, {4, 16, 2}},
                                   {"attention_fma_128", SGB_TIER_SCALAR, 128, {4, 16, 2}, {4, 16, 1}},
                                   {"attention_fma_256", SGB_TIER_SCALAR, 256, {2, 16, 1}, {2, 16, 1}},
                                   {"attention_mma_64", SGB_TIER_TENSOR, 64, {4, 64, 2}, {4, 32, 2}},
                                   {"attention_mma_128", SGB_TIER_TENSOR, 128, {4, 64, 2}, {4, 32, 2}},
                                   {"attention_mma_256", SGB_TIER_TENSOR, 256, {4, 32, 1}, {4, 16, 1}}};

_Static_assert(SGB_COUNT(VARIANTS) == SGB_FIRST_ONLINE_VARIANT &&
                   FIRST_TILED_SLOT + 2 * SGB_COUNT(VARIANTS) * PASSES == SGB_FIRST_ONLINE_SLOT,
               "contract 2's follow");

typedef struct {
    int warps, step, stages, shared_bytes;
} Kernel;

// The sizes are those of kernels_src/attention/tiles.cuh, and each kernel checks its own.
static Kernel kernel_of(const Variant *v, Pass pass) {
    const bool forward = pass == FORWARD;
    Kernel kernel = {forward ? v->forward.warps : v->backward.warps,
                     forward ? v->forward.step : v->backward.step,
                     forward ? v->forward.stages : v->backward.stages};
    const int pitch = v->head_dim * (v->tier == SGB_TIER_SCALAR ? 4 : 2) + 16;
    kernel.shared_bytes =
        16 * kernel.warps * (pitch + (forward ? (int)sizeof(SgbKeyRange) : pitch)) +
        kernel.stages * kernel.step * (2 * pitch + (pass == KEY_GRADIENTS ? (int)sizeof(SgbRowFacts) : 0));
    return kernel;
}

static const char *backend_of(const Variant *v) {
    return v->tier == SGB_TIER_SCALAR ? "fma" : "mma";
}

// The second slot of each pair is for f16 alone, in a specialised kernel on tensor cores.
static int slot_of(const SgbDevice *device, const Variant *v, Pass pass, int type) {
    return FIRST_TILED_SLOT + 2 * ((int)(v - VARIANTS) * PASSES + (int)pass) +
           (device->specialized && v->tier == SGB_TIER_TENSOR && type == SGB_TYPE_F16);
}

static int count_slots(void) {
    return FIRST_TILED_SLOT + 2 * SGB_COUNT(VARIANTS) * PASSES;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const NAMES[][2] = {
        {"forward", "attention/forward.cu"}, {"dq", "attention/dq.cu"}, {"dkv", "attention/dkv.cu"}};
    sgb_start_spec(spec, SGB_FAMILY_ATTENTION, slot, "attention_rows", "attention/rows.cu");
    spec->info.threads = 32 * ROW_WARPS;
    sgb_define(spec, "PLAIN_POINTERS", 1);
    if (slot == SLOT_ROWS)
        return true;
    const int index = slot - FIRST_TILED_SLOT, type = index % 2 ? SGB_TYPE_F16 : SGB_TYPE_BF16;
    const Variant *v = &VARIANTS[index / 2 / PASSES];
    const Pass pass = (Pass)(index / 2 % PASSES);
    const bool specialized = device->specialized && v->tier == SGB_TIER_TENSOR;
    if (slot_of(device, v, pass, type) != slot)
        return false;
    const Kernel kernel = kernel_of(v, pass);
    snprintf(spec->info.name, sizeof spec->info.name, "attention_%s_%s_%d", NAMES[pass][0], backend_of(v),
             v->head_dim);
    if (specialized)
        sgb_specialize(spec, type == SGB_TYPE_F16 ? "f16" : "bf16");
    sgb_name_variant(spec, v->name, backend_of(v));
    spec->file = NAMES[pass][1];
    spec->info.tier = v->tier;
    spec->info.threads = 32 * kernel.warps;
    spec->info.shared_bytes = kernel.shared_bytes;
    sgb_define(spec, "SCALAR", v->tier == SGB_TIER_SCALAR);
    sgb_define(spec, "TILE_TYPE",
               v->tier == SGB_TIER_SCALAR ? SGB_TYPE_F32
               : specialized              ? type
                                          : SGB_TYPE_16);
    sgb_define(spec, "HEAD_DIM", v->head_dim);
    sgb_define(spec, "WARPS", kernel.warps);
    sgb_define(spec, "STEP", kernel.step);
    sgb_define(spec, "STAGES", kernel.stages);
    sgb_define(spec, "SHARED_BYTES", kernel.shared_bytes);
    return true;
}

static SgbVariantName name_variant(int index) {
    const Variant *v = &VARIANTS[index];
    return index < (int)SGB_COUNT(VARIANTS) ? (SgbVariantName){v->name, backend_of(v), v->tier}
                                            : (SgbVariantName){0};
}

const SgbKernelTable sgb_attention_kernels = {count_slots, describe, name_variant};

// With offsets in the workspace.
typedef struct {
    const Variant *variant;
    SgbHeadsView ranges; // of a mask's distinct rows
    uint64_t facts, maxima, chains;
    bool split_k;
} Choice;
SGB_CHOICE(Choice);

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
    sgb_start_step(&step, slot_of(sink->device, v, pass, args.type), &args, sizeof args);
    step.grid[0] = (uint32_t)tiles_of(&args, kernel, pass);
    step.grid[1] = phase == SGB_ALL_SEGMENTS ? 1 : (uint32_t)args.segments;
    step.grid[2] = phase == SGB_SEGMENT_MAXIMA ? 1 : (uint32_t)sgb_ceil_div(columns, SLICE);
    step.block[0] = 32 * (uint32_t)kernel.warps;
    step.shared_bytes = (uint32_t)kernel.shared_bytes;
    if (step.grid[0])
        sgb_emit(sink, SGB_FAMILY_ATTENTION, &step);
}

static SgbHeadsView reserve_ranges(SgbPlanner *planner, const SgbAttentionArgs *args) {
    SgbHeadsView ranges = {0};
    const int64_t counts[] = {args->mask.row || args->causal_offset < args->keys ? args->queries : 1,
                              args->mask.head ? args->num_kv_heads * (int64_t)args->group.value : 1,
                              args->mask.batch ? args->batch : 1};
    int64_t *const strides[] = {&ranges.row, &ranges.head, &ranges.batch};
    int64_t bytes = args->mask.base ? sizeof(SgbKeyRange) : 0;
    for (size_t i = 0; i < SGB_COUNT(counts); i++) {
        *strides[i] = counts[i] > 1 ? bytes : 0;
        bytes *= counts[i];
    }
    ranges.base = sgb_reserve(planner, bytes);
    return ranges;
}

// Takes the narrowest variant that holds a row.
static int32_t start_choice(SgbPlanner *planner, const SgbAttentionProblem *p, Choice *choice) {
    const int32_t width = (int32_t)sgb_max(p->args.head_dim, p->args.v_head_dim);
    for (int i = 0; i < (int)SGB_COUNT(VARIANTS); i++)
        if (VARIANTS[i].tier == p->tier && VARIANTS[i].head_dim >= width &&
            sgb_force_allows(&planner->force, i)) {
            *choice = (Choice){&VARIANTS[i], reserve_ranges(planner, &p->args)};
            return SGB_OK;
        }
    return sgb_uncovered(&planner->force, "a head_dim of %" PRId32, width);
}

static int32_t segments_of(const SgbAttentionArgs *args) {
    return (int32_t)sgb_ceil_div(sgb_causal_end(args, args->queries - 1), SGB_KEY_SEGMENT);
}

int32_t sgb_choose_attention(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbAttentionArgs *args = &((const SgbAttentionProblem *)problem)->args;
    Choice *chosen = choice;
    SGB_TRY(start_choice(planner, problem, chosen));
    const int32_t segments = segments_of(args);
    const int64_t maxima = all_rows(args) * sgb_min(segments, MOST_SEGMENTS + 1) * (int64_t)sizeof(float),
                  bytes = maxima * (args->v_head_dim + 2);
    const bool leaves_room =
        tiles_of(args, kernel_of(chosen->variant, FORWARD), FORWARD) < 2 * planner->device->multiprocessors;
    chosen->split_k = leaves_room && segments >= 2 && segments <= MOST_SEGMENTS &&
                      bytes <= sgb_min(sgb_spare_bytes(planner), MOST_SEGMENT_BYTES);
    if (chosen->split_k) {
        chosen->maxima = sgb_reserve(planner, bytes);
        chosen->chains = chosen->maxima + (uint64_t)maxima;
    }
    return SGB_OK;
}

int32_t sgb_choose_attention_backward(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbAttentionArgs *args = &((const SgbAttentionProblem *)problem)->args;
    SGB_TRY(start_choice(planner, problem, choice));
    ((Choice *)choice)->facts = sgb_reserve(planner, all_rows(args) * (int64_t)sizeof(SgbRowFacts));
    return SGB_OK;
}

// Gives the arguments, with the ranges.
static SgbAttentionArgs emit_ranges(SgbSink *sink, const SgbAttentionProblem *p, const Choice *choice) {
    SgbAttentionArgs args = p->args;
    if (args.mask.base) {
        args.ranges = choice->ranges;
        args.ranges.base += sink->workspace;
        emit_rows(sink, args, SGB_FIND_RANGES);
    }
    return args;
}

void sgb_emit_attention(SgbSink *sink, const void *problem, const void *choice) {
    const Choice *chosen = choice;
    SgbAttentionArgs args = emit_ranges(sink, problem, chosen);
    args.segments = segments_of(&args);
    if (!chosen->split_k) {
        emit_tiles(sink, chosen->variant, FORWARD, args, SGB_ALL_SEGMENTS);
        return;
    }
    args.maxima = sink->workspace + chosen->maxima;
    args.chains = sink->workspace + chosen->chains;
    emit_tiles(sink, chosen->variant, FORWARD, args, SGB_SEGMENT_MAXIMA);
    emit_tiles(sink, chosen->variant, FORWARD, args, SGB_SEGMENT_CHAINS);
    emit_rows(sink, args, SGB_ADD_SEGMENTS);
}

void sgb_emit_attention_backward(SgbSink *sink, const void *problem, const void *choice) {
    const Choice *chosen = choice;
    SgbAttentionArgs args = emit_ranges(sink, problem, chosen);
    args.facts = sink->workspace + chosen->facts;
    emit_rows(sink, args, SGB_GATHER_FACTS);
    emit_tiles(sink, chosen->variant, KEY_GRADIENTS, args, SGB_ALL_SEGMENTS);
    emit_tiles(sink, chosen->variant, QUERY_GRADIENT, args, SGB_ALL_SEGMENTS);
}
