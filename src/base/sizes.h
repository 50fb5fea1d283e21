// Arithmetic on sizes, and structs that carry their own.
#ifndef SGB_BASE_SIZES_H
#define SGB_BASE_SIZES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SGB_COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline int64_t sgb_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t sgb_max(int64_t a, int64_t b) {
    return a < b ? b : a;
}

static inline int64_t sgb_ceil_div(int64_t number, int64_t by) {
    return number / by + (number % by != 0);
}

// Stops at INT64_MAX, which no valid size reaches, so one check at the end finds any overflow.
static inline int64_t sgb_times(int64_t a, int64_t b) {
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

static inline int64_t sgb_plus(int64_t a, int64_t b) {
    int64_t sum;
    return __builtin_add_overflow(a, b, &sum) ? INT64_MAX : sum;
}

static inline int64_t sgb_round_up(int64_t number, int64_t to) {
    return sgb_times(sgb_ceil_div(number, to), to);
}

// The largest power of two that divides `number`, up to `limit`, itself a power of two.
static inline int sgb_power_of_two_in(uint64_t number, int limit) {
    return 1 << __builtin_ctzll(number | (uint64_t)limit);
}

// The least power of two that is at least `number`.
static inline int64_t sgb_power_of_two_from(int64_t number) {
    return number > 1 ? INT64_C(2) << (63 - __builtin_clzll((uint64_t)number - 1)) : 1;
}

// The size of a struct whose last field is `field`: what a caller built against the first release passes.
#define SGB_SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

// Copies a caller's struct that starts with its size. Fields that an older caller lacks become zero,
// and fields that only a newer caller has must be zero.
int32_t sgb_read_struct(void *to, size_t size, const void *from, size_t least, const char *name);

// Fills in as much of a caller's struct as its size says that it has.
int32_t sgb_write_struct(void *to, const void *from, size_t size, size_t least, const char *name);

#endif
