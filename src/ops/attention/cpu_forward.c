// The forward pass of attention on a CPU.
#include "base/interrupt.h"
#include "ops/attention/cpu.h"

// Of a turn's rows.
typedef struct {
    SgbTotal totals[SGB_STRIP];
    float maxima[SGB_STRIP], sums[SGB_STRIP]; // of the segment in hand
} Rows;

// Rescales the row's chains to cover the block. Its weights go to p, and to ds after dropout.
static void weigh_row(const SgbStrip *strip, Rows *rows, int i, int first, int count) {
    const SgbAttentionArgs *args = &strip->job->args;
    const SgbRow row = sgb_turn_row(strip, i);
    const float c = sgb_exponent_scale(args);
    float *scores = strip->scores + i * SGB_WIDEST_BLOCK, top = -SGB_INFINITY;
    for (int j = 0; j < count; j++) {
        scores[j] = sgb_score(args, &strip->job->scoring, &strip->sequence, row, &strip->visible[i],
                              first + j, scores[j])
                        .value;
        top = sgb_fmax(top, scores[j]);
    }
    const float raised = sgb_raised_maximum(rows->maxima[i], top, c);
    const float by = raised == -SGB_INFINITY ? 1.0F : sgb_rescaling(rows->maxima[i], raised);
    const bool far = sgb_is_far(raised);
    rows->maxima[i] = raised;
    rows->sums[i] *= by;
    for (int j = 0; j < args->v_head_dim; j++)
        strip->chains[0][i * args->v_head_dim + j] *= by;
    SgbDraws draws = {1};
    for (int j = 0; j < count; j++) {
        const float weight =
            sgb_weight(sgb_uses_grid(args), far ? sgb_far_score(scores[j], c, raised) : scores[j],
                       far ? 1.0F : c, sgb_near_maximum(raised));
        sgb_put_weight(strip, strip->p, i * SGB_WIDEST_BLOCK + j, weight);
        if (args->dropout != 0.0F)
            sgb_put_weight(strip, strip->ds, i * SGB_WIDEST_BLOCK + j,
                           sgb_is_dropped(args, &draws, &strip->sequence, row, strip->origin, first + j)
                               ? 0.0F
                               : weight);
    }
}

static void merge_segment(const SgbStrip *strip, Rows *rows) {
    const int width = strip->job->args.v_head_dim;
    for (int i = 0; i < strip->rows; i++) {
        const SgbMerge by = sgb_merge(&rows->totals[i], (SgbTotal){rows->maxima[i], rows->sums[i]});
        for (int j = i * width; j < (i + 1) * width; j++) {
            strip->chains[1][j] = sgb_merged(by, strip->chains[1][j], strip->chains[0][j]);
            strip->chains[0][j] = 0.0F;
        }
        rows->maxima[i] = -SGB_INFINITY;
        rows->sums[i] = 0.0F;
    }
}

static void run_turn(const SgbStrip *strip) {
    const SgbAttentionArgs *args = &strip->job->args;
    const SgbSequence *s = &strip->sequence;
    const int width = args->v_head_dim, block = sgb_key_block((int)sgb_max(args->head_dim, width));
    Rows rows = {0};
    for (int i = 0; i < strip->rows; i++) {
        sgb_gather_row(strip, strip->q, i, sgb_row_address(&args->q, s, sgb_turn_row(strip, i)),
                       args->head_dim);
        rows.totals[i] = sgb_first_total(args, sgb_turn_row(strip, i).head);
        rows.maxima[i] = -SGB_INFINITY;
    }
    for (int i = 0; i < 2; i++)
        memset(strip->chains[i], 0, (size_t)(strip->rows * width) * sizeof(float));
    for (int first = sgb_block_start(strip->first, strip->origin, block);
         first < strip->end && !sgb_interrupted(); first += block) {
        const int count = (int)sgb_min(block, strip->end - first);
        sgb_gather_keys(strip, first, count);
        sgb_multiply_tiles(strip, strip->scores, strip->q, strip->k, strip->rows, count, args->head_dim);
        for (int i = 0; i < strip->rows; i++)
            weigh_row(strip, &rows, i, first, count);
        sgb_add_weighted(strip, rows.sums, strip->p, NULL, strip->rows, 1, count);
        sgb_add_weighted(strip, strip->chains[0], args->dropout != 0.0F ? strip->ds : strip->p, strip->v,
                         strip->rows, width, count);
        if ((first + block - strip->origin) % SGB_KEY_SEGMENT == 0)
            merge_segment(strip, &rows);
    }
    merge_segment(strip, &rows);
    for (int i = 0; i < strip->rows; i++) {
        const SgbRow row = sgb_turn_row(strip, i);
        sgb_store_row(strip, sgb_row_address(&args->out, s, row), strip->chains[1] + i * width, width,
                      sgb_output_factor(args, rows.totals[i]));
        sgb_store_total(args, sgb_row_number(args, s, row), rows.totals[i]);
    }
}

static void run_strip(const void *job, int64_t task) {
    SgbStrip strip;
    if (!sgb_open_strip(&strip, job, task, false))
        return;
    while (sgb_next_turn(&strip))
        run_turn(&strip);
    sgb_close_strip(&strip);
}

SGB_FUSED_TASK(run_strip)

static int32_t forward(const SgbCpu *cpu, SgbAttentionJob *job) {
    const SgbAttentionArgs *args = &job->args;
    for (int sequence = 0; sequence < args->batch && args->new_keys; sequence++)
        for (int head = 0; head < args->num_kv_heads; head++)
            for (int key = 0; key < args->new_keys; key++)
                sgb_append(args, sequence, head, key, 0, 1);
    sgb_for_each_strip(cpu, job, false, run_strip_for(cpu));
    return SGB_OK;
}

int32_t sgb_cpu_attention(const SgbCpu *cpu, const SgbAttentionArgs *args) {
    return sgb_with_attention_job(cpu, args, forward);
}
