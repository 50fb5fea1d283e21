// The memory of the two kernels that spread a few short sequences over the GPU. The host and the device both
// compile this file.
//
// A tile of rows has `span` keys, which are counted from the start of its first segment.
#ifndef SGB_KERNELS_ATTENTION_SPREAD_H
#define SGB_KERNELS_ATTENTION_SPREAD_H

#include "attention/order.h"

enum { SGB_SCORED_KEYS = 32, SGB_SUMMED_COLUMNS = 16 }; // by one block
enum { SGB_SUMMING_THREADS = 512, SGB_MOST_SPREAD_SEGMENTS = 4 };

// In shared memory, before the values and then the weights: each row's maximum after every 64 keys, and its
// part of each segment.
enum {
    SGB_MOST_SPREAD_BLOCKS = SGB_MOST_SPREAD_SEGMENTS * SGB_KEY_SEGMENT / 64,
    SGB_SEGMENTS_AT = 16 * SGB_MOST_SPREAD_BLOCKS * 4,
    SGB_VALUES_AT = SGB_SEGMENTS_AT + SGB_MOST_SPREAD_SEGMENTS * 16 * (SGB_SUMMED_COLUMNS + 2) * 4
};

SGB_INLINE int sgb_spread_rows(const SgbAttentionArgs *args) {
    return args->queries > 16 ? 16 : sgb_between(args->queries * (int)args->group.value, 0, 16);
}

// In the workspace a row has its scores, and then the greatest of each block's.
SGB_INLINE int sgb_scored_bytes(int span) {
    return 4 * (span + span / SGB_SCORED_KEYS);
}

SGB_INLINE uint64_t sgb_scored_row(const SgbAttentionArgs *args, int64_t tile, int row) {
    return args->partials + (uint64_t)((tile * sgb_spread_rows(args) + row) * sgb_scored_bytes(args->span));
}

// In shared memory.
SGB_INLINE int sgb_weights_of(int span, int row) {
    return SGB_VALUES_AT + 2 * SGB_SUMMED_COLUMNS * span + row * (2 * span + 16);
}

#endif
