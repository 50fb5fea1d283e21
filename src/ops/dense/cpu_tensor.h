// The tensor-core model on vectors of chains, for cpu_panels.c.
//
// Most pairs of panels are narrow: f32 holds every product, and a byte how far its exponent is below the
// highest. Others are split into fractions and exponents, which takes over twice as long.
#ifndef SGB_OPS_DENSE_CPU_TENSOR_H
#define SGB_OPS_DENSE_CPU_TENSOR_H

#include "cpu/lanes.h"
#include "ops/dense/cpu_panels.h"

#define UNROLLED static inline __attribute__((always_inline))

enum {
    STRIP_ROWS = 32,
    ZERO_EXPONENT = -4096, // below that of any product
    NARROW_EXPONENT = 100, // bounds a narrow product's either way, so a block's unit is a normal number too
    ZERO_DISTANCE = 127    // more than any narrow product's, and two of them fit a byte
};

static inline int padded_terms(const SgbPanel *panel) {
    return (int)sgb_round_up(panel->terms, SGB_LONGEST_TENSOR_BLOCK);
}

static inline Ints are_special(Floats values) {
    return exponents_of(values) == 128;
}

// Those that have no exponent in the model.
static inline Ints are_absent(Floats values) {
    return (((Ints)values & 0x7FFFFFFF) == 0) | are_special(values);
}

static inline Ints model_exponents(Floats values, int type) {
    return max_ints(exponents_of(values), all_ints(sgb_least_exponent(type)));
}

// Of a panel's exponents, and whether it has an infinity or NaN.
typedef struct {
    int least, most;
    bool special;
} Range;

static Range range_of(const SgbPanel *panel) {
    Ints most = all_ints(ZERO_EXPONENT), negated_least = most, special = {0};
    for (int term = 0; term < panel->terms; term++)
        for (int i = 0; i < panel->indices; i += LANES) {
            const Floats values = *(const Floats *)&panel->values[term][i];
            const Ints exponents = model_exponents(values, panel->type);
            const Ints lowered = are_absent(values) & 2 * ZERO_EXPONENT;
            most = max_ints(most, exponents + lowered);
            negated_least = max_ints(negated_least, lowered - exponents);
            special |= are_special(values);
        }
    Range range = {-ZERO_EXPONENT, ZERO_EXPONENT};
    for (int i = 0; i < LANES; i++)
        range = (Range){(int)sgb_min(range.least, -negated_least[i]), (int)sgb_max(range.most, most[i]),
                        range.special || special[i]};
    return range.most == ZERO_EXPONENT ? (Range){0, 0, range.special} : range;
}

// Row i of the exponents gets a byte for each of terms 4i to 4i + 3: its exponent's distance below `most`.
static void write_distances(SgbPanel *panel, int most) {
    for (int term = 0; term < padded_terms(panel); term += 4)
        for (int i = 0; i < panel->indices; i += LANES) {
            Words bytes = {0};
            for (int j = 0; j < 4; j++) {
                const Floats values = *(const Floats *)&panel->values[term + j][i];
                bytes = bytes << 8 | (Words)pick(are_absent(values), all_ints(ZERO_DISTANCE),
                                                 most - model_exponents(values, panel->type));
            }
            *(Words *)&panel->exponents[term / 4][i] = bytes;
        }
}

// Leaves the fractions, and gives the exponents. Zeros, infinities and NaN stay.
static inline Ints split_values(Floats *values, int type) {
    const Ints absent = are_absent(*values), exponents = ~absent & model_exponents(*values, type);
    // In two steps, since 2^-127 is not a normal number.
    *values = *values * two_to_the(-(exponents >> 1)) * two_to_the((exponents >> 1) - exponents);
    return pick(absent, all_ints(ZERO_EXPONENT), exponents);
}

static void split(SgbPanel *panel) {
    for (int term = 0; term < padded_terms(panel); term++)
        for (int i = 0; i < panel->indices; i += LANES)
            *(Ints *)&panel->exponents[term][i] =
                split_values((Floats *)&panel->values[term][i], panel->type);
}

// A block's sum needs 33 bits, so it is taken as sign and magnitude.
typedef struct {
    Ints negative;
    Words magnitude;
} Sum;

static inline Sum sum_of(Words first, Words second) {
    const Words wrapped = first + second;
    const Ints negative = (Ints)((first & second) | ((first | second) & wrapped)) >> 31;
    return (Sum){negative, (wrapped ^ (Words)negative) - (Words)negative};
}

// Cuts sum x 2^unit to f32, where 2^unit is a normal number.
static inline Floats cut_narrow_sum(Sum sum, Ints unit) {
    return cut_to_floats(sum.magnitude) * (Floats)((Ints)two_to_the(unit) | (sum.negative & INT32_MIN));
}

// The same for any unit.
static inline Floats cut_sum(Sum sum, Ints unit) {
    const Ints excess = exponents_of(to_floats((Ints)(sum.magnitude >> 24))) + 1;
    const Ints dropped = max_ints(max_ints(excess, -149 - unit), all_ints(0));
    const Ints kept = (Ints)(sum.magnitude >> (Words)dropped);
    const Floats whole = to_floats((kept ^ sum.negative) - sum.negative);
    const Ints power = max_ints(exponents_of(whole) + unit + dropped, all_ints(-126));
    const Floats fraction = whole * two_to_the(max_ints(unit + dropped - power, all_ints(-63)));
    return fraction * two_to_the(-max_ints(-power, all_ints(-128))); // which makes 2^128 infinite
}

// value x 2^shift, cut towards zero. Any shift below -63 leaves nothing either way.
static inline Words cut(Floats value, Ints shift) {
    return (Words)to_ints(value * two_to_the(max_ints(shift, all_ints(-63))));
}

// One block of terms, for one vector of chains in each of some rows. The pointers are at its first term.
typedef struct {
    float *chains;
    const float *a, *b;
    const int32_t *a_exponents, *b_exponents;
    int rows;
    bool narrow;
    int highest; // of the narrow products' exponents
    SgbTensorModel model;
} Strip;

static inline Floats *chain_of(const Strip *s, int64_t row) {
    return (Floats *)&s->chains[row * SGB_PANEL_PITCH];
}

static inline Floats product(const Strip *s, int64_t row, int64_t term) {
    return s->a[term * SGB_PANEL_PITCH + row] * *(const Floats *)&s->b[term * SGB_PANEL_PITCH];
}

static inline Words added_exponents(const Strip *s, int64_t row, int64_t line) {
    return (uint32_t)s->a_exponents[line * SGB_PANEL_PITCH + row] +
           *(const Words *)&s->b_exponents[line * SGB_PANEL_PITCH];
}

// Where the chain or the products' plain sum is not finite, IEEE arithmetic has the hardware's rules. It also
// gives the chains that are `unchanged`.
static inline Floats settled(Floats result, Floats chain, Floats plain, Ints unchanged) {
    return (Floats)pick(unchanged | are_special(chain) | are_special(plain), (Ints)(chain + plain),
                        (Ints)result);
}

// As one loop, this or the next would be too long for a processor to overlap its turns.
UNROLLED void run_narrow(const Strip *s, bool special) {
    _Alignas(64) struct {
        Ints distance, unit;
        Floats scale, plain;
        Words products;
    } rows[STRIP_ROWS];
    for (int64_t row = 0; row < s->rows; row++) {
        Words nearest = added_exponents(s, row, 0);
        for (int i = 1; i < s->model.terms / 4; i++)
            nearest = min_bytes(nearest, added_exponents(s, row, i));
        nearest = min_bytes(nearest, nearest >> 16);
        rows[row].distance = (Ints)min_bytes(nearest, nearest >> 8);
        rows[row].unit = max_ints(s->highest - rows[row].distance, exponents_of(*chain_of(s, row))) -
                         s->model.fraction_bits;
        rows[row].scale = two_to_the(-rows[row].unit);
    }
    for (int64_t row = 0; row < s->rows; row++) {
        Words products = {0};
        Floats plain[4] = {{0}};
        SGB_UNROLL
        for (int i = 0; i < s->model.terms; i++) {
            products += (Words)to_ints(product(s, row, i) * rows[row].scale);
            if (special)
                plain[i % 4] += product(s, row, i);
        }
        rows[row].products = products;
        if (special)
            rows[row].plain = plain[0] + plain[1] + (plain[2] + plain[3]);
    }
    for (int64_t row = 0; row < s->rows; row++) {
        Floats *chain = chain_of(s, row);
        const Sum sum = sum_of(rows[row].products, (Words)to_ints(*chain * rows[row].scale));
        *chain = settled(cut_narrow_sum(sum, rows[row].unit), *chain, special ? rows[row].plain : (Floats){0},
                         rows[row].distance >= ZERO_DISTANCE);
    }
}

UNROLLED void run_split(const Strip *s, bool special) {
    _Alignas(64) struct {
        Ints unit;
        Floats plain;
        Words start, products;
    } rows[STRIP_ROWS];
    for (int64_t row = 0; row < s->rows; row++) {
        Floats fraction = *chain_of(s, row);
        const Ints exponent = split_values(&fraction, SGB_TYPE_F32);
        Ints largest = all_ints(s->model.least_exponent);
        for (int i = 0; i < s->model.terms; i++)
            largest = max_ints(largest, (Ints)added_exponents(s, row, i));
        rows[row].unit = max_ints(largest, exponent) - s->model.fraction_bits;
        rows[row].start = cut(fraction, exponent - rows[row].unit);
    }
    for (int64_t row = 0; row < s->rows; row++) {
        Words products = {0};
        Floats plain = {0};
        SGB_UNROLL
        for (int i = 0; i < s->model.terms; i++) {
            products += cut(product(s, row, i), (Ints)added_exponents(s, row, i) - rows[row].unit);
            if (special)
                plain += product(s, row, i);
        }
        rows[row].products = products;
        rows[row].plain = plain;
    }
    for (int64_t row = 0; row < s->rows; row++)
        *chain_of(s, row) = settled(cut_sum(sum_of(rows[row].products, rows[row].start), rows[row].unit),
                                    *chain_of(s, row), rows[row].plain, all_ints(0));
}

// It is compiled for each constant `terms` and `special`.
UNROLLED void run_strip(Strip strip, int terms, bool special) {
    strip.model.terms = terms;
    if (strip.narrow)
        run_narrow(&strip, special);
    else
        run_split(&strip, special);
}

static void run_any_strip(const Strip *strip, bool special) {
    if (strip->model.terms == 16)
        special ? run_strip(*strip, 16, true) : run_strip(*strip, 16, false);
    else
        special ? run_strip(*strip, 8, true) : run_strip(*strip, 8, false);
}

static void tensor(SgbChains chains, SgbPanel *a, SgbPanel *b, const SgbTensorModel *model) {
    const Range of_a = range_of(a), of_b = range_of(b);
    const int lowest = of_a.least + of_b.least, highest = of_a.most + of_b.most;
    const bool narrow =
        lowest >= -NARROW_EXPONENT && highest <= NARROW_EXPONENT && highest - lowest < ZERO_DISTANCE;
    if (narrow) {
        write_distances(a, of_a.most);
        write_distances(b, of_b.most);
    } else {
        split(a);
        split(b);
    }
    for (int column = 0; column < b->indices; column += LANES)
        for (int row = 0; row < a->indices; row += STRIP_ROWS)
            for (int64_t first = 0; first < a->terms; first += model->terms) {
                const int64_t values = first * SGB_PANEL_PITCH, exponents = narrow ? values / 4 : values;
                run_any_strip(&(Strip){(float *)chains + (ptrdiff_t)row * SGB_PANEL_PITCH + column,
                                       (const float *)a->values + values + row,
                                       (const float *)b->values + values + column,
                                       (const int32_t *)a->exponents + exponents + row,
                                       (const int32_t *)b->exponents + exponents + column,
                                       (int)sgb_min(STRIP_ROWS, a->indices - row), narrow, highest, *model},
                              of_a.special || of_b.special);
            }
}

#endif
