#include "ops/fp8/cpu_chains.h"

#include "cpu/tensor_core.h"
#include "ops/dense/cpu.h"

enum { COLUMNS = SGB_FP8_TILE_COLUMNS };

// What a code's exponent is raised by. A zero has 0 in its place, so a product with one is below any other.
enum { RAISED = 56 };

static inline bool is_nan(unsigned char code) {
    return (code & 0x7F) == 0x7F;
}

static inline unsigned char raised_exponent(unsigned char code) {
    const int field = code >> 3 & 15;
    return (unsigned char)(code & 0x7F ? (field ? field : 1) - 7 + RAISED : 0);
}

// With zeros after the last term, and after the last column.
static inline void decode(const SgbFp8Block *b) {
    SgbFp8Panels *p = b->panels;
    const int terms = (int)sgb_round_up(b->terms, SGB_FP8_TERMS);
    for (int row = 0; row < b->rows; row++)
        for (int term = 0; term < terms; term++)
            p->a[row][term] = term < b->terms ? b->values[b->a[row * b->a_pitch + term]] : 0.0F;
    memset(p->exponents, 0, sizeof p->exponents[0] * (size_t)terms);
    for (int column = 0; column < b->columns; column++)
        for (int term = 0; term < b->terms; term++)
            p->exponents[term][column] = b->weights[column * b->weight_pitch + term];
    for (int term = 0; term < terms; term++)
        for (int j = 0; j < COLUMNS; j++) {
            const unsigned char code = p->exponents[term][j];
            const uint32_t size = code & 0x7FU;
            const float value =
                size < 8 ? (float)(int32_t)size * 0x1p-9F : sgb_from_bits((size << 20) + (120U << 23));
            p->weights[term][j] =
                is_nan(code) ? NAN : sgb_from_bits(sgb_to_bits(value) | (code & 0x80U) << 24);
            p->exponents[term][j] = raised_exponent(code);
        }
}

static void run_plain(const SgbFp8Block *b) {
    SgbFp8Panels *p = b->panels;
    for (int j = 0; j < b->columns; j++) {
        float weights[SGB_FP8_BLOCK] = {0};
        for (int term = 0; term < b->terms; term++)
            weights[term] = b->values[b->weights[j * b->weight_pitch + term]];
        for (int row = 0; row < b->rows; row++) {
            p->chains[row][j] = 0.0F;
            for (int term = 0; term < b->terms; term += SGB_FP8_TERMS)
                p->chains[row][j] = sgb_tensor_block(&SGB_FP8_MODEL, SGB_E4M3, p->a[row] + term,
                                                     weights + term, SGB_FP8_TERMS, p->chains[row][j]);
        }
    }
}

// One instruction's terms. f32 holds every product and every sum exactly.
static inline void advance(const SgbFp8Panels *p, int row, int first, const unsigned char *exponents,
                           float *restrict chains) {
    unsigned char largest[COLUMNS] = {0};
    float scales[COLUMNS];
    int32_t sums[COLUMNS];
    for (int term = first; term < first + SGB_FP8_TERMS; term++)
        for (int j = 0; j < COLUMNS; j++) {
            const unsigned char exponent = (unsigned char)(exponents[term] + p->exponents[term][j]);
            largest[j] = exponent > largest[j] ? exponent : largest[j];
        }
    for (int j = 0; j < COLUMNS; j++) {
        const int32_t of_terms = largest[j] - 2 * RAISED,
                      of_chain = (int32_t)(sgb_to_bits(chains[j]) >> 23 & 0xFF) - 127;
        scales[j] =
            sgb_from_bits((uint32_t)(127 + SGB_FP8_BITS - (of_terms > of_chain ? of_terms : of_chain)) << 23);
        sums[j] = (int32_t)(chains[j] * scales[j]);
    }
    for (int term = first; term < first + SGB_FP8_TERMS; term++)
        for (int j = 0; j < COLUMNS; j++)
            sums[j] += (int32_t)(p->a[row][term] * p->weights[term][j] * scales[j]);
    for (int j = 0; j < COLUMNS; j++)
        chains[j] = sgb_from_bits(sgb_to_bits((float)sums[j]) & ~0U << (23 - SGB_FP8_BITS)) *
                    sgb_from_bits((254U << 23) - sgb_to_bits(scales[j]));
}

// A NaN makes all of its row's or its column's chains NaN, so it is set aside.
static void run_vectorised(const void *block, int64_t unused) {
    const SgbFp8Block *b = block;
    SgbFp8Panels *p = b->panels;
    float of_columns[COLUMNS] = {0};
    (void)unused;
    decode(b);
    for (int term = 0; term < b->terms; term++)
        for (int j = 0; j < COLUMNS; j++) {
            of_columns[j] += 0.0F * p->weights[term][j];
            p->weights[term][j] = isnan(p->weights[term][j]) ? 0.0F : p->weights[term][j];
        }
    for (int row = 0; row < b->rows; row++) {
        const unsigned char *codes = b->a + row * b->a_pitch;
        unsigned char exponents[SGB_FP8_BLOCK] = {0}, has_nan = 0;
        float chains[COLUMNS] = {0};
        for (int term = 0; term < b->terms; term++) {
            exponents[term] = raised_exponent(codes[term]);
            has_nan |= is_nan(codes[term]);
        }
        for (int first = 0; first < b->terms && !has_nan; first += SGB_FP8_TERMS)
            advance(p, row, first, exponents, chains);
        for (int j = 0; j < COLUMNS; j++)
            p->chains[row][j] = has_nan ? NAN : chains[j] + of_columns[j];
    }
}

static void decode_alone(const void *block, int64_t unused) {
    (void)unused;
    decode(block);
}

SGB_FUSED_TASK(run_vectorised)
SGB_FUSED_TASK(decode_alone)

static SgbView panel(const void *values, int pitch) {
    return sgb_row_major((uintptr_t)values, SGB_TYPE_F32, pitch);
}

int32_t sgb_cpu_fp8_chains(const SgbCpu *cpu, const SgbFp8Block *block) {
    const SgbFp8Panels *p = block->panels;
    const bool is_widened = cpu->fp8_arithmetic != SGB_ARITHMETIC_HOPPER,
               is_plain = cpu->path->level == SGB_CPU_PLAIN;
    (is_widened || is_plain ? decode_alone_for : run_vectorised_for)(cpu)(block, 0);
    if (is_widened)
        return sgb_cpu_gemm(&(SgbCpu){cpu->arithmetic, cpu->path, 1},
                            &(SgbGemmProblem){panel(p->chains, COLUMNS), panel(p->a, SGB_FP8_BLOCK),
                                              panel(p->weights, COLUMNS), .a_layout = SGB_K_MAJOR,
                                              SGB_MN_MAJOR, 1, block->rows, block->columns, block->terms,
                                              block->terms, .alpha = 1.0F, .tier = SGB_TIER_TENSOR,
                                              .widened_from = SGB_TYPE_F16});
    if (is_plain)
        run_plain(block);
    return SGB_OK;
}
