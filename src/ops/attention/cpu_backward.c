// The backward pass of attention on a CPU.
#include <stdlib.h>

#include "base/interrupt.h"
#include "ops/attention/cpu.h"

static SgbQueryFacts *facts_of(const SgbAttentionArgs *args, const SgbSequence *s, SgbRow row) {
    return (SgbQueryFacts *)sgb_pointer(args->facts) + sgb_row_number(args, s, row);
}

static void prepare_row(const void *problem, int64_t index) {
    const SgbAttentionArgs *args = problem;
    const SgbSequence s = sgb_sequence(args, (int)(index / args->queries / args->heads));
    const SgbRow row = {(int)(index / args->queries % args->heads), (int)(index % args->queries)};
    float terms[SGB_ATTENTION_MAX_DEPTH] = {0};
    if (row.query >= s.queries)
        return;
    for (int j = 0; j < args->v_head_dim; j++) {
        const uint64_t byte = (uint64_t)j * (uint64_t)sgb_type_size(args->type);
        terms[j] = sgb_load(args->type, sgb_row_address(&args->out, &s, row) + byte) *
                   sgb_load(args->type, sgb_row_address(&args->dout, &s, row) + byte);
    }
    for (int half = SGB_ATTENTION_MAX_DEPTH / 2; half; half /= 2)
        for (int j = 0; j < half; j++)
            terms[j] += terms[j + half];
    *facts_of(args, &s, row) = sgb_query_facts(args, &s, row, terms[0] + 0.0F);
    if (args->dmask.base)
        memset(sgb_pointer(sgb_row_address(&args->dmask, &s, row)), 0, (size_t)s.keys * sizeof(float));
}

// Fills in p and ds at `index`, from the score and `along` there. Gives the gradient of the bias.
static float differentiate(const SgbStrip *strip, SgbDraws *draws, int index, SgbRow row, int key) {
    const SgbAttentionArgs *args = &strip->job->args;
    const SgbSequence *s = &strip->sequence;
    const SgbQueryFacts *facts = facts_of(args, s, row);
    const SgbScore score =
        sgb_score(args, &strip->job->scoring, s, row, &facts->visible, key, strip->scores[index]);
    const bool dropped =
        args->dropout != 0.0F && sgb_is_dropped(args, draws, s, row, facts->visible.origin, key);
    const SgbTerms terms = sgb_terms(args, sgb_uses_grid(args), facts, score, strip->along[index], dropped,
                                     sgb_dropout_scale(args));
    sgb_put_weight(strip, strip->p, index, terms.p);
    sgb_put_weight(strip, strip->ds, index, terms.ds);
    return terms.dbias;
}

static void gather_query(const SgbStrip *strip, int index, SgbRow row) {
    const SgbAttentionArgs *args = &strip->job->args;
    sgb_gather_row(strip, strip->q, index, sgb_row_address(&args->q, &strip->sequence, row), args->head_dim);
    sgb_gather_row(strip, strip->dout, index, sgb_row_address(&args->dout, &strip->sequence, row),
                   args->v_head_dim);
}

static void run_turn(const SgbStrip *strip) {
    const SgbAttentionArgs *args = &strip->job->args;
    SgbDraws draws = {1};
    for (int i = 0; i < strip->rows; i++)
        gather_query(strip, i, sgb_turn_row(strip, i));
    memset(strip->chains[0], 0, (size_t)(strip->rows * args->head_dim) * sizeof(float));
    for (int first = sgb_block_start(strip->first, strip->origin, 16);
         first < strip->end && !sgb_interrupted(); first += SGB_WIDEST_BLOCK) {
        const int count = (int)sgb_min(SGB_WIDEST_BLOCK, strip->end - first);
        sgb_gather_keys(strip, first, count);
        sgb_multiply_tiles(strip, strip->scores, strip->q, strip->k, strip->rows, count, args->head_dim);
        sgb_multiply_tiles(strip, strip->along, strip->dout, strip->v, strip->rows, count, args->v_head_dim);
        for (int i = 0; i < strip->rows; i++)
            for (int key = first; key < first + count; key++) {
                const SgbRow row = sgb_turn_row(strip, i);
                const float dbias =
                    differentiate(strip, &draws, i * SGB_WIDEST_BLOCK + key - first, row, key);
                if (args->dmask.base && key >= 0)
                    sgb_store(SGB_F32,
                              sgb_row_address(&args->dmask, &strip->sequence, row) + 4 * (uint64_t)key,
                              dbias);
            }
        sgb_add_weighted(strip, strip->chains[0], strip->ds, strip->k, strip->rows, args->head_dim, count);
    }
    for (int i = 0; i < strip->rows; i++)
        sgb_store_row(strip, sgb_row_address(&args->dq, &strip->sequence, sgb_turn_row(strip, i)),
                      strip->chains[0] + i * args->head_dim, args->head_dim, args->scale);
}

static void query_gradients(const void *job, int64_t task) {
    SgbStrip strip;
    if (!sgb_open_strip(&strip, job, task, false))
        return;
    while (sgb_next_turn(&strip))
        run_turn(&strip);
    sgb_close_strip(&strip);
}

// Adds the terms of the next queries of a run, from `first` on, and gives how many those were.
static int add_queries(const SgbStrip *strip, int keys, SgbRow first) {
    const SgbAttentionArgs *args = &strip->job->args;
    const SgbQueryFacts *facts = facts_of(args, &strip->sequence, first);
    const int most = (int)sgb_min(SGB_WIDEST_BLOCK, strip->sequence.queries - first.query);
    int count = 0;
    bool sees = false;
    for (; count < most && !(count && facts[count].starts_run); count++)
        sees =
            sees || (facts[count].visible.first < strip->top + keys && facts[count].visible.end > strip->top);
    if (!sees)
        return count;
    SgbDraws draws = {1};
    for (int j = 0; j < count; j++)
        gather_query(strip, j, (SgbRow){first.head, first.query + j});
    sgb_multiply_tiles(strip, strip->scores, strip->k, strip->q, keys, count, args->head_dim);
    sgb_multiply_tiles(strip, strip->along, strip->v, strip->dout, keys, count, args->v_head_dim);
    for (int j = 0; j < count; j++)
        for (int i = 0; i < keys; i++)
            differentiate(strip, &draws, i * SGB_WIDEST_BLOCK + j, (SgbRow){first.head, first.query + j},
                          strip->top + i);
    sgb_add_weighted(strip, strip->chains[0], strip->ds, strip->q, keys, args->head_dim, count);
    sgb_add_weighted(strip, strip->chains[1], strip->p, strip->dout, keys, args->v_head_dim, count);
    return count;
}

static void key_gradients(const void *job, int64_t task) {
    SgbStrip strip;
    if (!sgb_open_strip(&strip, job, task, true))
        return;
    const SgbAttentionArgs *args = &strip.job->args;
    const SgbSequence *s = &strip.sequence;
    const int keys = (int)sgb_min(SGB_STRIP, s->keys - strip.top), group = (int)args->group.value;
    sgb_gather_keys(&strip, strip.top, keys);
    memset(strip.chains[0], 0, (size_t)(keys * args->head_dim) * sizeof(float));
    memset(strip.chains[1], 0, (size_t)(keys * args->v_head_dim) * sizeof(float));
    for (int head = strip.kv_head * group; head < (strip.kv_head + 1) * group; head++)
        for (int query = 0; query < s->queries && !sgb_interrupted();)
            query += add_queries(&strip, keys, (SgbRow){head, query});
    for (int i = 0; i < keys; i++) {
        const int row = s->first_key + strip.top + i;
        sgb_store_row(&strip, sgb_element_of(&args->dk, s->number, strip.kv_head, row),
                      strip.chains[0] + i * args->head_dim, args->head_dim, args->scale);
        sgb_store_row(&strip, sgb_element_of(&args->dv, s->number, strip.kv_head, row),
                      strip.chains[1] + i * args->v_head_dim, args->v_head_dim, sgb_dropout_scale(args));
    }
    sgb_close_strip(&strip);
}

SGB_FUSED_TASK(query_gradients)
SGB_FUSED_TASK(key_gradients)

static int32_t backward(const SgbCpu *cpu, SgbAttentionJob *job) {
    SgbAttentionArgs *args = &job->args;
    SgbQueryFacts *facts = sgb_allocate((size_t)sgb_attention_rows(args) + 1, sizeof *facts);
    if (!facts)
        return SGB_ERR_NO_MEMORY;
    args->facts = (uintptr_t)facts;
    sgb_cpu_for(cpu, (int64_t)args->batch * args->heads * args->queries, SGB_ATTENTION_MAX_DEPTH, prepare_row,
                args);
    sgb_for_each_strip(cpu, job, true, key_gradients_for(cpu));
    sgb_for_each_strip(cpu, job, false, query_gradients_for(cpu));
    free(facts);
    return SGB_OK;
}

int32_t sgb_cpu_attention_backward(const SgbCpu *cpu, const SgbAttentionArgs *args) {
    return sgb_with_attention_job(cpu, args, backward);
}
