// Attention as dense GEMMs on strips of one KV head's scores, so that its memory grows with the length.
#include "ops/attention/attention.h"

#include <stdlib.h>

#include "ops/dense/cpu.h"
#include "ops/rows/rows.h"

enum { STRIP = 128 }; // rows or keys

// Some rows by some keys.
typedef struct {
    int top, rows, first, keys;
} Patch;

typedef struct {
    const SgbCpu *cpu;
    const SgbAttentionArgs *args;
    int tier, weight_type;
    SgbAttentionUnit unit;
    Patch patch;
    int32_t status;
    SgbRowFacts *facts;    // of the unit's rows
    char *q, *dout;        // likewise, side by side
    float *scores, *along; // of the patch
    char *weights, *gradients, *ones;
    float *totals, *sums; // of a strip
} Work;

static SgbView own_rows(const void *base, int type, int64_t first, int64_t pitch) {
    return sgb_row_major((uintptr_t)base + (uint64_t)(first * pitch * sgb_type_size(type)), type, pitch);
}

static SgbView key_rows(const Work *w, const SgbHeadsView *view) {
    return (SgbView){sgb_key_address(view, &w->unit, w->patch.first), view->row, sgb_type_size(w->args->type),
                     0, w->args->type};
}

// The scalar tier takes operands of different types.
static void multiply(Work *w, float *out, SgbView a, SgbView b, int m, int n, int k, int segment) {
    const SgbGemmProblem gemm = {own_rows(out, SGB_F32, 0, n),
                                 a,
                                 b,
                                 .batch = 1,
                                 .m = m,
                                 .n = n,
                                 .k = k,
                                 .segment = segment ? sgb_min(segment, k) : k,
                                 .alpha = 1,
                                 .tier = w->tier};
    if (w->status == SGB_OK)
        w->status = sgb_cpu_gemm(w->cpu, &gemm);
}

static SgbKeyRange find_range(const SgbAttentionArgs *args, SgbQuery at) {
    const int limit = sgb_causal_end(args, at.query);
    SgbKeyRange range = {0, args->mask.base ? 0 : limit, !args->mask.base};
    for (int key = 0; args->mask.base && key < limit; key++)
        if (sgb_mask_value(args->mask_type, sgb_query_address(&args->mask, at), key) != -INFINITY)
            range = (SgbKeyRange){range.end ? range.first : key, key + 1};
    return range;
}

static void gather_row(const void *work, int64_t row) {
    const Work *w = work;
    const SgbAttentionArgs *args = w->args;
    const SgbQuery at = sgb_query_of(args, &w->unit, (int)row);
    const int64_t size = sgb_type_size(args->type);
    w->facts[row] = (SgbRowFacts){find_range(args, at)};
    memcpy(w->q + row * args->head_dim * size, sgb_pointer(sgb_query_address(&args->q, at)),
           (size_t)(args->head_dim * size));
    if (!args->dout.base)
        return;
    float lanes[SGB_ROW_LANES] = {0};
    const float *normaliser = sgb_pointer(sgb_normaliser_address(args, at));
    const uint64_t dout = sgb_query_address(&args->dout, at), out = sgb_query_address(&args->out, at);
    memcpy(w->dout + row * args->v_head_dim * size, sgb_pointer(dout), (size_t)(args->v_head_dim * size));
    for (int i = 0; i < args->v_head_dim; i++)
        lanes[i] = fmaf(sgb_row_value(args->type, dout, i, 0), sgb_row_value(args->type, out, i, 0), 0.0F);
    w->facts[row] = (SgbRowFacts){w->facts[row].keys, normaliser[0], normaliser[1], sgb_fold_lanes(lanes)};
}

static float added_to(const Work *w, int64_t i, int j) {
    const int row = w->patch.top + (int)i;
    return sgb_added_to(w->args, &w->facts[row].keys,
                        sgb_query_address(&w->args->mask, sgb_query_of(w->args, &w->unit, row)),
                        w->patch.first + j);
}

static void put_weight(const Work *w, const char *matrix, int64_t index, float value) {
    sgb_store(w->weight_type, (uintptr_t)(matrix + index * sgb_type_size(w->weight_type)), value);
}

static void weigh_row(const void *work, int64_t i) {
    const Work *w = work;
    float *scores = w->scores + i * w->patch.keys, maximum = -INFINITY;
    for (int j = 0; j < w->patch.keys; j++) {
        scores[j] = sgb_score(scores[j], w->args->scale, added_to(w, i, j));
        maximum = sgb_fmax(maximum, scores[j]);
    }
    w->facts[w->patch.top + i].maximum = w->patch.keys ? maximum + 0.0F : 0.0F;
    for (int j = 0; j < w->patch.keys; j++)
        put_weight(w, w->weights, i * w->patch.keys + j, sgb_exp(scores[j] - (maximum + 0.0F)));
}

static void differentiate_row(const void *work, int64_t i) {
    const Work *w = work;
    const SgbRowFacts *facts = &w->facts[w->patch.top + i];
    for (int j = 0; j < w->patch.keys; j++) {
        const int64_t at = i * w->patch.keys + j;
        const float added = added_to(w, i, j),
                    probability = sgb_probability(facts, w->scores[at], w->args->scale, added);
        put_weight(w, w->weights, at, probability);
        put_weight(w, w->gradients, at, sgb_score_gradient(facts, probability, w->along[at], added));
    }
}

SGB_FUSED_TASK(weigh_row)
SGB_FUSED_TASK(differentiate_row)

// Makes the patch's weights, and in the backward pass the gradients of its scores.
static void fill_patch(Work *w, Patch patch) {
    const SgbAttentionArgs *args = w->args;
    w->patch = patch;
    multiply(w, w->scores, own_rows(w->q, args->type, patch.top, args->head_dim),
             sgb_transposed(key_rows(w, &args->k)), patch.rows, patch.keys, args->head_dim, 0);
    if (args->dout.base)
        multiply(w, w->along, own_rows(w->dout, args->type, patch.top, args->v_head_dim),
                 sgb_transposed(key_rows(w, &args->v)), patch.rows, patch.keys, args->v_head_dim, 0);
    sgb_cpu_for(w->cpu, patch.rows, 8 * (int64_t)patch.keys,
                args->dout.base ? differentiate_row_for(w->cpu) : weigh_row_for(w->cpu), w);
}

static void store_row(const Work *w, uint64_t to, int i, int width, float factor) {
    for (int j = 0; w->status == SGB_OK && j < width; j++)
        sgb_store(w->args->type, to + (uint64_t)(j * sgb_type_size(w->args->type)),
                  w->totals[i * width + j] * factor);
}

// The next rows from `top` on that have one first key, or have none, with all of their keys.
static Patch next_turn(const Work *w, int top) {
    const SgbKeyRange lead = w->facts[top].keys;
    Patch patch = {top, 0, lead.first, 0};
    for (; top + patch.rows < w->unit.rows && patch.rows < STRIP; patch.rows++) {
        const SgbKeyRange range = w->facts[top + patch.rows].keys;
        if (range.first != lead.first || !range.end != !lead.end)
            break;
        patch.keys = (int)sgb_max(patch.keys, range.end - range.first);
    }
    return patch;
}

static void forward(Work *w) {
    const SgbAttentionArgs *args = w->args;
    for (int top = 0; top < w->unit.rows; top += w->patch.rows) {
        const Patch patch = next_turn(w, top);
        const SgbView weights = own_rows(w->weights, w->weight_type, 0, patch.keys);
        fill_patch(w, patch);
        multiply(w, w->totals, weights, key_rows(w, &args->v), patch.rows, args->v_head_dim, patch.keys,
                 SGB_KEY_SEGMENT);
        multiply(w, w->sums, weights, own_rows(w->ones, w->weight_type, 0, 0), patch.rows, 1, patch.keys,
                 SGB_KEY_SEGMENT);
        for (int i = 0; i < patch.rows && w->status == SGB_OK; i++) {
            const SgbQuery at = sgb_query_of(args, &w->unit, top + i);
            const float reciprocal = patch.keys ? 1.0F / w->sums[i] : 0.0F;
            store_row(w, sgb_query_address(&args->out, at), i, args->v_head_dim, reciprocal);
            sgb_store_normaliser(args, at, w->facts[top + i].maximum, reciprocal);
        }
    }
}

static void backward(Work *w) {
    const SgbAttentionArgs *args = w->args;
    for (int top = 0; top < w->unit.rows; top += STRIP) {
        Patch patch = {top, (int)sgb_min(STRIP, w->unit.rows - top), 0, 0};
        for (int i = 0; i < patch.rows; i++)
            patch.keys = (int)sgb_max(patch.keys, w->facts[top + i].keys.end);
        fill_patch(w, patch);
        multiply(w, w->totals, own_rows(w->gradients, w->weight_type, 0, patch.keys), key_rows(w, &args->k),
                 patch.rows, args->head_dim, patch.keys, 0);
        for (int i = 0; i < patch.rows; i++)
            store_row(w, sgb_query_address(&args->dq, sgb_query_of(args, &w->unit, top + i)), i,
                      args->head_dim, args->scale);
    }
    for (int first = 0; first < args->keys; first += STRIP) {
        const Patch patch = {0, w->unit.rows, first, (int)sgb_min(STRIP, args->keys - first)};
        fill_patch(w, patch);
        for (int values = 0; values < 2; values++) {
            const int width = values ? args->v_head_dim : args->head_dim;
            multiply(
                w, w->totals,
                sgb_transposed(own_rows(values ? w->weights : w->gradients, w->weight_type, 0, patch.keys)),
                own_rows(values ? w->dout : w->q, args->type, 0, width), patch.keys, width, patch.rows, 0);
            for (int i = 0; i < patch.keys; i++)
                store_row(w, sgb_key_address(values ? &args->dv : &args->dk, &w->unit, first + i), i, width,
                          values ? 1.0F : args->scale);
        }
    }
}

static int32_t run(const SgbCpu *cpu, const SgbAttentionProblem *p, void (*pass)(Work *)) {
    const SgbAttentionArgs *args = &p->args;
    const size_t rows = (size_t)args->queries * args->group.value,
                 head_dim = (size_t)sgb_max(args->head_dim, args->v_head_dim);
    const size_t patch = pass == forward ? (size_t)sgb_min(STRIP, (int64_t)rows) * (size_t)args->keys
                                         : STRIP * (size_t)sgb_max((int64_t)rows, args->keys);
    SgbRowFacts *facts = sgb_allocate(rows + 1, sizeof *facts);
    float *room = sgb_allocate(4 * patch + 2 * rows * head_dim + STRIP * (head_dim + 1) + 1, sizeof *room);
    Work w = {cpu,
              args,
              p->tier,
              p->tier == SGB_TIER_TENSOR ? args->type : SGB_F32,
              .status = facts && room ? SGB_OK : SGB_ERR_NO_MEMORY,
              facts};
    if (w.status == SGB_OK) {
        w.scores = room;
        w.along = room + patch;
        w.weights = (char *)(room + 2 * patch);
        w.gradients = (char *)(room + 3 * patch);
        w.q = (char *)(room + 4 * patch);
        w.dout = (char *)(room + 4 * patch + rows * head_dim);
        w.totals = room + 4 * patch + 2 * rows * head_dim;
        w.sums = w.totals + STRIP * head_dim;
        w.ones = (char *)(w.sums + STRIP);
        put_weight(&w, w.ones, 0, 1.0F);
    }
    for (int64_t unit = 0; unit < args->batch * args->num_kv_heads && w.status == SGB_OK; unit++) {
        w.unit = sgb_attention_unit(args, unit);
        sgb_cpu_for(cpu, w.unit.rows, args->keys, gather_row, &w);
        pass(&w);
    }
    free(facts);
    free(room);
    return w.status;
}

int32_t sgb_cpu_attention(const SgbCpu *cpu, const void *problem) {
    return run(cpu, problem, forward);
}

int32_t sgb_cpu_attention_backward(const SgbCpu *cpu, const void *problem) {
    return run(cpu, problem, backward);
}
