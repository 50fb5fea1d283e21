#include "harness/values.h"

#include "sgemm_bi/core.h"

uint64_t random_bits(uint64_t *state) {
    uint64_t bits = *state += 0x9E3779B97F4A7C15U;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
    return bits ^ bits >> 31;
}

int64_t random_between(uint64_t *state, int64_t low, int64_t high) {
    return low + (int64_t)(random_bits(state) % (uint64_t)(high - low + 1));
}

bool random_one_in(uint64_t *state, int odds) {
    return random_between(state, 1, odds) == 1;
}

int64_t around(int tile, int which, uint64_t *random) {
    const int64_t sizes[] = {1,        tile - 1,          tile,
                             tile + 1, 2 * (int64_t)tile, random_between(random, 2, 3 * (int64_t)tile)};
    return sizes[which % 6];
}

int64_t random_size(uint64_t *random, int bits) {
    return random_between(random, 0, INT64_C(1) << random_between(random, 2, bits));
}

Values random_values(uint64_t *random) {
    return random_one_in(random, 2) ? VALUES_ORDINARY : (Values)random_between(random, 0, VALUES_KINDS - 1);
}

static float bell(uint64_t bits) {
    const int64_t sum = (int64_t)((bits & 0x1FFFFF) + (bits >> 21 & 0x1FFFFF) + (bits >> 42 & 0x1FFFFF));
    return (float)(sum - 0x300000) * 0x1.000D4Cp-20F;
}

static float special(uint64_t *state) {
    static const float COMMON[] = {0.0F, -0.0F, 1.0F, -1.0F}, RARE[] = {INFINITY, -INFINITY, INFINITY, NAN};
    const float *from = random_one_in(state, 300) ? RARE : COMMON;
    return from[random_between(state, 0, 3)];
}

static float spread(uint64_t *state, int64_t low, int64_t high) {
    const float value = bell(random_bits(state));
    return ldexpf(value, (int)random_between(state, low, high));
}

static float draw(int type, Values kind, bool addend, uint64_t *state) {
    const bool half = type == SGB_TYPE_F16;
    switch (kind) {
    case VALUES_WIDE:
        return random_one_in(state, 4) ? 0.0F : spread(state, -12, 6);
    case VALUES_TINY:
        return half ? spread(state, -25, -10) : addend ? spread(state, -149, -125) : spread(state, -80, -64);
    case VALUES_HUGE:
        return half ? spread(state, 3, 8) : addend ? spread(state, 118, 126) : spread(state, 58, 63);
    case VALUES_SPECIAL:
        return special(state);
    default:
        return bell(random_bits(state));
    }
}

void store_value(int type, uint64_t address, Values kind, bool addend, uint64_t seed, uint64_t index) {
    uint64_t state = random_bits(&seed) ^ index * 0xD1342543DE82EF95U;
    if (kind == VALUES_RAW) {
        const uint64_t bits = random_bits(&state);
        memcpy(sgb_pointer(address), &bits, (size_t)sgb_type_size(type));
    } else {
        sgb_store(type, address, draw(type, kind, addend, &state));
    }
}

double random_double(Values kind, uint64_t seed, uint64_t index) {
    uint64_t state = random_bits(&seed) ^ index * 0xD1342543DE82EF95U;
    const uint64_t bits = random_bits(&state);
    double value;
    memcpy(&value, &bits, sizeof value);
    if (kind == VALUES_RAW)
        return value;
    value = draw(SGB_TYPE_F32, kind, true, &state);
    if (kind != VALUES_SPECIAL)
        value *= 1 + (double)(bits >> 34) * 0x1p-52;
    return ldexp(value, kind == VALUES_TINY ? -896 : kind == VALUES_HUGE ? 892 : 0);
}

const char *type_name(int type) {
    return type == SGB_F64 ? "f64" : type == SGB_TYPE_F32 ? "f32" : type == SGB_TYPE_BF16 ? "bf16" : "f16";
}

int type_of_kind(int kind) {
    return kind % KINDS < SCALAR_KINDS ? kind % KINDS : kind % KINDS - SCALAR_KINDS + SGB_BF16;
}

int tier_of_kind(int kind) {
    return kind % KINDS < SCALAR_KINDS ? SGB_TIER_SCALAR : SGB_TIER_TENSOR;
}
