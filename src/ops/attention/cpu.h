// What the CPU's two passes of attention share. A task takes a strip of rows or keys of one KV
// head, copies its operands into dense tiles, and multiplies them with the dense op's vectorised chains.
#ifndef SGB_OPS_ATTENTION_CPU_H
#define SGB_OPS_ATTENTION_CPU_H

#include <stdatomic.h>

#include "ops/attention/attention.h"

enum { SGB_STRIP = 64, SGB_WIDEST_BLOCK = 128 };

typedef struct {
    SgbAttentionArgs args; // with host memory as its workspace
    SgbCpu cpu;            // with one thread
    SgbScoring scoring;
    int weight_type; // of p and ds in their GEMMs
    atomic_bool *out_of_memory;
} SgbAttentionJob;

typedef struct {
    const SgbAttentionJob *job;
    SgbSequence sequence;
    int kv_head, top;
    char *q, *k, *v, *dout; // SGB_WIDEST_BLOCK rows each, in the tensors' type
    char *p, *ds;           // [SGB_STRIP][SGB_WIDEST_BLOCK], in the weights' type
    float *scores, *along;  // likewise
    float *chains[2];       // [SGB_STRIP][the wider head_dim]
    // Of a strip of rows: those from `row` on, which share an origin. Rows with no keys join any turn.
    int row, rows, origin, first, end;
    SgbVisible visible[SGB_STRIP];
} SgbStrip;

// Scans the mask, calls `work` on the job, and frees what that took.
int32_t sgb_with_attention_job(const SgbCpu *cpu, const SgbAttentionArgs *args,
                               int32_t (*work)(const SgbCpu *cpu, SgbAttentionJob *job));

// Runs `task` for each strip of each KV head's rows, or keys.
void sgb_for_each_strip(const SgbCpu *cpu, const SgbAttentionJob *job, bool of_keys, SgbCpuTask *task);

// False if the task has nothing to do, or no memory. Otherwise close it.
bool sgb_open_strip(SgbStrip *strip, const SgbAttentionJob *job, int64_t task, bool of_keys);
void sgb_close_strip(SgbStrip *strip);

// Moves on to the next rows of the strip. False after the last.
bool sgb_next_turn(SgbStrip *strip);

static inline SgbRow sgb_turn_row(const SgbStrip *strip, int i) {
    return sgb_row_of(&strip->job->args, strip->kv_head, strip->row + i);
}

// Copies one row of a tensor into a tile.
void sgb_gather_row(const SgbStrip *strip, char *tile, int index, uint64_t from, int width);

// Copies `count` keys and values from `first` on. Those outside the sequence become zeros.
void sgb_gather_keys(const SgbStrip *strip, int first, int count);

// out[m][SGB_WIDEST_BLOCK] = a b^T, for tiles of `width` columns.
void sgb_multiply_tiles(const SgbStrip *strip, float *out, const char *a, const char *b, int m, int n,
                        int width);

// Continues chains[m][width] with weights[m][terms] times tile[terms][width]. A NULL tile is a column of
// ones.
void sgb_add_weighted(const SgbStrip *strip, float *chains, const char *weights, const char *tile, int m,
                      int width, int terms);

static inline void sgb_put_weight(const SgbStrip *strip, char *weights, int index, float value) {
    const int type = strip->job->weight_type;
    sgb_store(type, (uintptr_t)weights + (uint64_t)(index * sgb_type_size(type)), value);
}

// Writes (chain + 0) factor.
void sgb_store_row(const SgbStrip *strip, uint64_t to, const float *chains, int width, float factor);

#endif
