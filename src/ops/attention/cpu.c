#include "ops/attention/cpu.h"

#include <stdlib.h>

#include "base/interrupt.h"
#include "ops/dense/cpu.h"

static void scan_row(const void *problem, int64_t index) {
    const SgbAttentionArgs *args = problem;
    const int64_t rows = args->mask_ranges.row ? args->queries : 1,
                  heads = args->mask_ranges.head ? args->heads : 1;
    const uint64_t row =
        sgb_element_of(&args->mask, index / rows / heads, (int)(index / rows % heads), (int)(index % rows));
    ((SgbVisible *)sgb_pointer(args->mask_ranges.base))[index] =
        sgb_finish_scan(sgb_scan_mask(args, row, 0, 1));
}

int32_t sgb_with_attention_job(const SgbCpu *cpu, const SgbAttentionArgs *args,
                               int32_t (*work)(const SgbCpu *cpu, SgbAttentionJob *job)) {
    atomic_bool out_of_memory = false;
    SgbAttentionJob job = {*args,
                           {cpu->arithmetic, cpu->path, 1},
                           sgb_scoring(args),
                           args->on_tensor_cores ? args->type : SGB_F32,
                           &out_of_memory};
    const int64_t mask_rows = sgb_lay_out_mask_ranges(args, &job.args.mask_ranges);
    SgbVisible *ranges = sgb_allocate((size_t)mask_rows + 1, sizeof *ranges);
    if (!ranges)
        return SGB_ERR_NO_MEMORY;
    job.args.mask_ranges.base = (uintptr_t)ranges;
    sgb_cpu_for(cpu, mask_rows, args->keys, scan_row, &job.args);
    const int32_t status = work(cpu, &job);
    free(ranges);
    return out_of_memory ? sgb_fail(SGB_ERR_NO_MEMORY, "out of host memory for attention's tiles") : status;
}

static int64_t strips_in_unit(const SgbAttentionArgs *args, bool of_keys) {
    return sgb_ceil_div(of_keys ? args->keys : (int64_t)args->queries * args->group.value, SGB_STRIP);
}

void sgb_for_each_strip(const SgbCpu *cpu, const SgbAttentionJob *job, bool of_keys, SgbCpuTask *task) {
    const SgbAttentionArgs *args = &job->args;
    const int64_t strips = strips_in_unit(args, of_keys);
    const int64_t scores =
        sgb_times((int64_t)args->queries * args->group.value, args->keys) / sgb_max(strips, 1);
    sgb_cpu_for(cpu, (int64_t)args->batch * args->num_kv_heads * strips, sgb_times(scores, 32), task, job);
}

bool sgb_open_strip(SgbStrip *strip, const SgbAttentionJob *job, int64_t task, bool of_keys) {
    const SgbAttentionArgs *args = &job->args;
    const int64_t strips = strips_in_unit(args, of_keys), unit = task / strips;
    const int top = (int)(task % strips) * SGB_STRIP;
    *strip = (SgbStrip){job, sgb_sequence(args, (int)(unit / args->num_kv_heads)),
                        (int)(unit % args->num_kv_heads), top, .row = top};
    if (top >= (of_keys ? strip->sequence.keys : strip->sequence.queries * (int)args->group.value))
        return false;
    const size_t width = (size_t)sgb_max(args->head_dim, args->v_head_dim), tile = SGB_WIDEST_BLOCK * width,
                 scores = (size_t)SGB_STRIP * SGB_WIDEST_BLOCK;
    float *room = malloc((4 * tile + 4 * scores + 2 * SGB_STRIP * width) * sizeof *room);
    if (!room) {
        *job->out_of_memory = true;
        return false;
    }
    char **const tiles[] = {&strip->q, &strip->k, &strip->v, &strip->dout};
    for (size_t i = 0; i < SGB_COUNT(tiles); i++, room += tile)
        *tiles[i] = (char *)room;
    strip->p = (char *)room;
    strip->ds = (char *)(room + scores);
    strip->scores = room + 2 * scores;
    strip->along = room + 3 * scores;
    strip->chains[0] = room + 4 * scores;
    strip->chains[1] = strip->chains[0] + SGB_STRIP * width;
    return true;
}

void sgb_close_strip(SgbStrip *strip) {
    free(strip->q);
}

bool sgb_next_turn(SgbStrip *strip) {
    const SgbAttentionArgs *args = &strip->job->args;
    const int last =
        (int)sgb_min(strip->top + SGB_STRIP, (int64_t)strip->sequence.queries * args->group.value);
    strip->row += strip->rows;
    strip->origin = strip->first = SGB_NO_ORIGIN;
    strip->end = 0;
    for (strip->rows = 0; strip->row + strip->rows < last; strip->rows++) {
        const SgbVisible visible = strip->visible[strip->rows] =
            sgb_visible(args, &strip->sequence, sgb_turn_row(strip, strip->rows));
        if (visible.first >= visible.end)
            continue;
        if (strip->origin != SGB_NO_ORIGIN && strip->origin != visible.origin)
            break;
        strip->origin = visible.origin;
        strip->first = (int)sgb_min(strip->first, visible.first);
        strip->end = (int)sgb_max(strip->end, visible.end);
    }
    return strip->rows > 0 && !*strip->job->out_of_memory && !sgb_interrupted();
}

void sgb_gather_row(const SgbStrip *strip, char *tile, int index, uint64_t from, int width) {
    const size_t bytes = (size_t)width * (size_t)sgb_type_size(strip->job->args.type);
    if (from)
        memcpy(tile + (size_t)index * bytes, sgb_pointer(from), bytes);
    else
        memset(tile + (size_t)index * bytes, 0, bytes);
}

void sgb_gather_keys(const SgbStrip *strip, int first, int count) {
    const SgbAttentionArgs *args = &strip->job->args;
    const SgbSequence *s = &strip->sequence;
    for (int i = 0, key = first; i < count; i++, key++) {
        const bool exists = key >= 0 && key < s->keys;
        sgb_gather_row(strip, strip->k, i, exists ? sgb_key_row(args, &args->k, s, strip->kv_head, key) : 0,
                       args->head_dim);
        sgb_gather_row(strip, strip->v, i, exists ? sgb_key_row(args, &args->v, s, strip->kv_head, key) : 0,
                       args->v_head_dim);
    }
}

static void multiply(const SgbStrip *strip, SgbGemmProblem gemm) {
    gemm.batch = 1;
    gemm.segment = gemm.k;
    gemm.alpha = 1;
    gemm.tier = strip->job->args.on_tensor_cores ? SGB_TIER_TENSOR : SGB_TIER_SCALAR;
    if (sgb_cpu_gemm(&strip->job->cpu, &gemm) == SGB_ERR_NO_MEMORY)
        *strip->job->out_of_memory = true;
}

void sgb_multiply_tiles(const SgbStrip *strip, float *out, const char *a, const char *b, int m, int n,
                        int width) {
    const int type = strip->job->args.type;
    multiply(strip, (SgbGemmProblem){sgb_row_major((uintptr_t)out, SGB_F32, SGB_WIDEST_BLOCK),
                                     sgb_row_major((uintptr_t)a, type, width),
                                     sgb_transposed(sgb_row_major((uintptr_t)b, type, width)), .m = m, .n = n,
                                     .k = width});
}

void sgb_add_weighted(const SgbStrip *strip, float *chains, const char *weights, const char *tile, int m,
                      int width, int terms) {
    const SgbView own = sgb_row_major((uintptr_t)chains, SGB_F32, width);
    SgbView b = sgb_row_major((uintptr_t)tile, strip->job->args.type, width);
    static const uint32_t WIDE_ONE = 0x3F800000;
    static const uint16_t BF16_ONE = 0x3F80, F16_ONE = 0x3C00;
    if (!tile)
        b = (SgbView){b.type == SGB_F32 ? (uintptr_t)&WIDE_ONE
                                        : (uintptr_t)(b.type == SGB_BF16 ? &BF16_ONE : &F16_ONE),
                      .type = b.type};
    multiply(strip, (SgbGemmProblem){
                        own, sgb_row_major((uintptr_t)weights, strip->job->weight_type, SGB_WIDEST_BLOCK), b,
                        own, .m = m, .n = width, .k = terms, .continues = true});
}

void sgb_store_row(const SgbStrip *strip, uint64_t to, const float *chains, int width, float factor) {
    const int type = strip->job->args.type;
    for (int j = 0; j < width; j++)
        sgb_store(type, to + (uint64_t)(j * sgb_type_size(type)), (chains[j] + 0.0F) * factor);
}
