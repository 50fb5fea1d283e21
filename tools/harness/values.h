// Seeded numbers that are the same on every machine. The digests of `sgb verify` depend on them.
#ifndef SGB_HARNESS_VALUES_H
#define SGB_HARNESS_VALUES_H

#include <stdbool.h>

#include "common/numbers.h"

// SplitMix64.
uint64_t random_bits(uint64_t *state);

// From low to high, both included.
int64_t random_between(uint64_t *state, int64_t low, int64_t high);

bool random_one_in(uint64_t *state, int odds);

typedef enum {
    VALUES_ORDINARY, // close to a standard normal distribution
    VALUES_WIDE,     // over many binades, with zeros
    VALUES_TINY,     // products and sums are subnormal
    VALUES_HUGE,     // sums overflow
    VALUES_SPECIAL,  // signed zeros and ones, and a few infinities and NaNs
    VALUES_RAW,      // any bit pattern
    VALUES_KINDS
} Values;

// Half of the time ordinary.
Values random_values(uint64_t *random);

// Size `which` of six: 1, a tile and its neighbours, two tiles, or any up to three.
int64_t around(int tile, int which, uint64_t *random);

// Up to 2^bits, spread evenly over the octaves.
int64_t random_size(uint64_t *random, int bits);

// Writes the value that belongs to `seed` and `index`. An addend is scaled like a product.
void store_value(int type, uint64_t address, Values kind, bool addend, uint64_t seed, uint64_t index);

// Likewise in f64, where tiny and huge values are near that type's own limits.
double random_double(Values kind, uint64_t seed, uint64_t index);

const char *type_name(int type);

// The pairs of an operand type and a tier, which `kind` goes through in turn. The scalar tier's come first.
enum { SCALAR_KINDS = 3, KINDS = 5 };
int type_of_kind(int kind);
int tier_of_kind(int kind);

#endif
