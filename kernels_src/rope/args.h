// The arithmetic and the arguments of a rotary embedding. The host and the device both compile this file.
#ifndef SGB_KERNELS_ROPE_ARGS_H
#define SGB_KERNELS_ROPE_ARGS_H

#include "common/views.h"

typedef struct {
    SgbHeadsView x[2], out[2], cos, sin; // the first two have q's and k's
    int32_t batch, query_heads, head_dim, half;
    int32_t type, out_type, table_type, backward;
    int32_t interleaved, pair_tables, product_type;
    SgbDivisor heads, positions; // the first counts those of q and k
    SgbDivisor across;           // on a GPU: the runs of eight pairs, and then in what is copied
} SgbRopeArgs;

// Where a head and its tables start.
typedef struct {
    uint64_t x, out, cos, sin;
} SgbRopeRow;

SGB_INLINE uint64_t sgb_rope_address(const SgbHeadsView *view, int64_t entry, int64_t head,
                                     int64_t position) {
    return view->base + (uint64_t)(entry * view->batch + head * view->head + position * view->row);
}

SGB_INLINE SgbRopeRow sgb_rope_row(const SgbRopeArgs *args, uint32_t number) {
    const uint32_t token = sgb_divide(number, &args->heads), entry = sgb_divide(token, &args->positions);
    const uint32_t position = token - entry * args->positions.value, any = number - token * args->heads.value;
    const int key = any >= (uint32_t)args->query_heads;
    const uint32_t head = key ? any - (uint32_t)args->query_heads : any;
    const SgbRopeRow row = {sgb_rope_address(&args->x[key], entry, head, position),
                            sgb_rope_address(&args->out[key], entry, head, position),
                            sgb_rope_address(&args->cos, entry, 0, position),
                            sgb_rope_address(&args->sin, entry, 0, position)};
    return row;
}

// Of an element in half `side`, whose partner is `other`. Its sine is that of half `side ^ backward`.
SGB_INLINE float sgb_rotated(int type, int side, int backward, float x, float other, float cosine,
                             float sine) {
    return sgb_rounded_to(type, x * cosine) +
           sgb_rounded_to(type, (side == backward ? -other : other) * sine);
}

#endif
