// How Philox's words become random numbers. The host and the device both compile this file.
#ifndef SGB_KERNELS_RANDOM_ARGS_H
#define SGB_KERNELS_RANDOM_ARGS_H

#include "common/elementary.h"
#include "common/philox.h"

// The public SGB_RANDOM_ values.
enum { SGB_UNIFORM, SGB_NORMAL, SGB_BERNOULLI, SGB_INTEGERS, SGB_EXPONENTIAL, SGB_DISTRIBUTIONS };

typedef struct {
    uint64_t out, seed;
    int64_t count;
    uint64_t least, range; // of integers, where a range of 0 is 2^64. For truth values, p 2^32 is `range`.
    int32_t distribution, type;
    float p, q;
    uint64_t positions, seed_address;
} SgbRandomArgs;

typedef struct {
    SgbRandomArgs mask;
    uint64_t out, x;
    int32_t type;
    float scale;
} SgbDropoutArgs;

SGB_INLINE float sgb_dropped_out(const SgbDropoutArgs *args, float x, uint32_t word) {
    return x * (word < args->mask.range ? 1.0F : 0.0F) * args->scale;
}

SGB_INLINE uint64_t sgb_seed(const SgbRandomArgs *args) {
    return args->seed_address ? *(const uint64_t *)sgb_pointer(args->seed_address) : args->seed;
}

// Elements 4 group to 4 group + 3 have a word each. Integers and exponentials take a second draw too.
SGB_INLINE SgbWords sgb_draw(uint64_t seed, int64_t group, uint32_t draw) {
    const SgbWords counter = {{(uint32_t)group, (uint32_t)((uint64_t)group >> 32), draw, 0}};
    return sgb_philox(seed, counter);
}

SGB_INLINE float sgb_as_stored(int type, float value) {
    return type == SGB_TYPE_F32
               ? value
               : sgb_widen(type, type == SGB_TYPE_BF16 ? sgb_round_bf16(value) : sgb_round_f16(value));
}

// What would round to the upper end becomes the lower one.
SGB_INLINE float sgb_uniform(int type, float low, float high, uint32_t word) {
    const float value = fmaf((float)(int32_t)(word >> 8) * 0x1p-24F, high - low, low);
    return sgb_as_stored(type, value) == sgb_as_stored(type, high) ? low : value;
}

// Box and Muller's transform of two words gives two numbers, for `quarters` of 0 and 1.
SGB_INLINE float sgb_normal(float mean, float deviation, uint32_t radius, uint32_t angle, double quarters) {
    const double share = ((double)(int32_t)radius + (0x1p31 + 0.5)) * 0x1p-32;
    const SgbAngle none = {0.0, 0.0};
    const double sine = sgb_wide_sine(sgb_turned(none, (double)(int32_t)angle * 0x1p-32), quarters);
    return fmaf((float)(sqrt(-2.0 * sgb_wide_log(share)) * sine), deviation, mean);
}

SGB_INLINE uint64_t sgb_integer(const SgbRandomArgs *args, uint32_t low, uint32_t high) {
    const uint64_t bits = (uint64_t)high << 32 | low;
    return args->least + (args->range ? bits % args->range : bits);
}

// It takes 62 bits, so that it is as fine near 0 as f32 is.
SGB_INLINE float sgb_exponential(float rate, uint32_t low, uint32_t high) {
    const float unit = (float)(int64_t)(((uint64_t)(high & 0x3FFFFFFFU) << 32 | low) + 1) * 0x1p-62F;
    return -sgb_log1p(unit < 1.0F ? -unit : 0x1p-24F - 1.0F) / rate;
}

SGB_INLINE uint32_t sgb_word(SgbWords words, uint64_t position) {
    return position & 2   ? (position & 1 ? words.at[3] : words.at[2])
           : position & 1 ? words.at[1]
                          : words.at[0];
}

// Element i, by its entry in `positions`. It uses a quarter of what it draws.
SGB_INLINE void sgb_draw_at_position(const SgbRandomArgs *args, int distribution, uint64_t seed, int64_t i) {
    const uint64_t at = ((const uint64_t *)sgb_pointer(args->positions))[i];
    const SgbWords drawn = sgb_draw(seed, (int64_t)(at / 4), 0);
    const int is_long = distribution == SGB_INTEGERS || distribution == SGB_EXPONENTIAL;
    const uint32_t word = sgb_word(drawn, at),
                   high = is_long ? sgb_word(sgb_draw(seed, (int64_t)(at / 4), 1), at) : 0;
    if (distribution == SGB_INTEGERS)
        ((uint64_t *)sgb_pointer(args->out))[i] = sgb_integer(args, word, high);
    else if (distribution == SGB_BERNOULLI)
        ((unsigned char *)sgb_pointer(args->out))[i] = word < args->range;
    else
        sgb_store(args->type, args->out + (uint64_t)(i * sgb_type_size(args->type)),
                  distribution == SGB_UNIFORM ? sgb_uniform(args->type, args->p, args->q, word)
                  : distribution == SGB_EXPONENTIAL
                      ? sgb_exponential(args->p, word, high)
                      : sgb_normal(args->p, args->q, sgb_word(drawn, at & 2), sgb_word(drawn, at | 1),
                                   at & 1 ? 1.0 : 0.0));
}

#endif
