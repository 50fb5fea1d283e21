// Gradients to and from fixed point. The host and the device both compile this file.
//
// Sums wrap around, so any order gives the same words. Whether they did is told by a bound that is itself a
// sum of integers: of each gradient's largest magnitude.
#ifndef SGB_KERNELS_ACCUMULATE_ARGS_H
#define SGB_KERNELS_ACCUMULATE_ARGS_H

#include "common/numbers.h"

enum { SGB_MOST_SUMMED = 12, SGB_SUMMED_PIECE = 2048 };

#define SGB_OVERFLOWED 0x80000000U // and any larger bound

typedef struct {
    uint64_t grad, sums;
    int64_t count;
    int32_t type;
    int32_t end; // of its pieces, among those of all tensors
} SgbSummed;

typedef struct {
    uint64_t bound;
    uint32_t peak, unused; // the bits of the largest magnitude, during a call
} SgbBound;

typedef struct {
    SgbSummed tensors[SGB_MOST_SUMMED];
    uint64_t bounds;
    int32_t count, finishes;
    float resolution, scale; // which is its reciprocal
} SgbAccumulateArgs;

// Up to SGB_SUMMED_PIECE elements of one tensor.
typedef struct {
    uint64_t grad; // or 0
    uint64_t *sums;
    SgbBound *bound;
    int count, type;
} SgbSummedPiece;

SGB_INLINE SgbBound *sgb_bound_of(const SgbAccumulateArgs *args, int tensor) {
    return (SgbBound *)sgb_pointer(args->bounds) + tensor;
}

SGB_INLINE SgbSummedPiece sgb_summed_piece(const SgbAccumulateArgs *args, int piece) {
    int i = 0, start = 0;
    while (piece >= args->tensors[i].end)
        start = args->tensors[i++].end;
    const SgbSummed *t = &args->tensors[i];
    const int64_t first = (int64_t)(piece - start) * SGB_SUMMED_PIECE, left = t->count - first;
    const SgbSummedPiece found = {t->grad ? t->grad + (uint64_t)(first * sgb_type_size(t->type)) : 0,
                                  (uint64_t *)sgb_pointer(t->sums) + first, sgb_bound_of(args, i),
                                  left < SGB_SUMMED_PIECE ? (int)left : SGB_SUMMED_PIECE, t->type};
    return found;
}

// A NaN's is above every other.
SGB_INLINE uint32_t sgb_magnitude_bits(float value) {
    return sgb_to_bits(value) & 0x7FFFFFFFU;
}

// To nearest even. What does not fit counts as 0, and shows in the bound.
SGB_INLINE uint64_t sgb_to_fixed(float value, float scale) {
    const float scaled = value * scale;
    return (uint64_t)(int64_t)rintf(fabsf(scaled) < 0x1p63F ? scaled : 0.0F);
}

// Ends a call for one tensor.
SGB_INLINE void sgb_settle_bound(const SgbAccumulateArgs *args, int tensor) {
    SgbBound *b = sgb_bound_of(args, tensor);
    const float peak = sgb_from_bits(b->peak) * args->scale;
    if (args->finishes)
        b->bound = 0;
    else if (args->tensors[tensor].grad)
        b->bound += peak < 0x1p63F ? ((uint64_t)peak >> 32) + 1 : SGB_OVERFLOWED;
    b->peak = 0;
}

// For a 16-bit type it rounds to odd, so that storing it rounds as if once.
SGB_INLINE float sgb_from_fixed(uint64_t sum, int type, float resolution) {
    const uint64_t magnitude = sum >> 63 ? 0 - sum : sum;
    const float nearest = (float)magnitude;
    const uint64_t back = (uint64_t)nearest;
    uint32_t bits = sgb_to_bits(nearest);
    if (type != SGB_TYPE_F32 && back != magnitude)
        bits = (bits - (back > magnitude)) | 1;
    return sgb_from_bits(bits | (uint32_t)(sum >> 63) << 31) * resolution;
}

SGB_INLINE void sgb_finish_one(const SgbSummedPiece *piece, int i, uint64_t sum, int overflowed,
                               float resolution) {
    if (piece->grad)
        sgb_store(piece->type, piece->grad + (uint64_t)(i * sgb_type_size(piece->type)),
                  overflowed ? sgb_from_bits(0x7FFFFFFFU) : sgb_from_fixed(sum, piece->type, resolution));
    piece->sums[i] = 0;
}

#endif
