// The low-bit formats, and the arguments of their kernels. The host and the device both compile this file.
#ifndef SGB_KERNELS_QUANTIZED_CODES_H
#define SGB_KERNELS_QUANTIZED_CODES_H

#include "dense/args.h"

// Each is also its number of bits.
enum { SGB_CODE_SIGN = 1, SGB_CODE_E2M1 = 4, SGB_CODE_E4M3 = 8 };

// The `group_shift` of weights with one scale for each row.
enum { SGB_WHOLE_ROW = 62 };

// The side of a block of FP8 codes that share a scale.
enum { SGB_BLOCK_SHIFT = 7, SGB_FP8_BLOCK = 1 << SGB_BLOCK_SHIFT };

// A matrix of codes. Element (i, j) has the scale (i >> band_shift, j >> group_shift), or 1 without scales.
typedef struct {
    uint64_t codes, scales;
    int64_t rows, columns;
    int64_t pitch, groups; // bytes and scales from one row to the next
    int32_t code, group_shift, band_shift;
} SgbCodes;

// Of the codes of a row. Signs come in whole words.
SGB_INLINE int64_t sgb_code_bytes(int code, int64_t columns) {
    return code == SGB_CODE_SIGN   ? (columns / 32 + (columns % 32 != 0)) * 4
           : code == SGB_CODE_E2M1 ? columns / 2
                                   : columns;
}

// The byte of a row that holds a column. A word of signs starts at its most significant bit.
SGB_INLINE int64_t sgb_code_byte(int code, int64_t column) {
    return code == SGB_CODE_SIGN ? (column >> 3) ^ 3 : column * code >> 3;
}

// Moves a column's code to the low bits. `bytes` starts with the byte of a column that is a multiple of 8 or
// with its own, and `column` counts from that byte's first.
SGB_INLINE uint32_t sgb_code_of(int code, uint64_t bytes, int column) {
    return (uint32_t)(bytes >> (code == SGB_CODE_SIGN ? 7 - column : column * code));
}

// The bits of a code, placed as an f32's, give its value over a power of two. Higher bits are ignored.
SGB_INLINE float sgb_decode(int code, uint32_t bits) {
    if (code == SGB_CODE_SIGN)
        return sgb_from_bits(bits << 31 | 0x3F800000U);
    if (code == SGB_CODE_E2M1)
        return sgb_from_bits((bits & 8) << 28 | (bits & 7) << 22) * 0x1p126F;
    return sgb_from_bits((bits & 0x7F) == 0x7F ? 0x7FFFFFFFU : (bits & 0x80) << 24 | (bits & 0x7F) << 20) *
           0x1p120F;
}

SGB_INLINE uint64_t sgb_scale_address(const SgbCodes *matrix, int64_t row, int64_t column) {
    const int64_t band = row >> matrix->band_shift;
    return matrix->scales + 4 * (uint64_t)(band * matrix->groups + (column >> matrix->group_shift));
}

SGB_INLINE float sgb_scale_at(const SgbCodes *matrix, int64_t row, int64_t column) {
    return matrix->scales ? sgb_load(SGB_TYPE_F32, sgb_scale_address(matrix, row, column)) : 1.0F;
}

// In f32, before it is rounded to the activations' type.
SGB_INLINE float sgb_weight_at(const SgbCodes *matrix, int64_t row, int64_t column) {
    const int code = matrix->code;
    const unsigned char byte = *(const unsigned char *)sgb_pointer(
        matrix->codes + (uint64_t)(row * matrix->pitch + sgb_code_byte(code, column)));
    return sgb_decode(code, sgb_code_of(code, byte, (int)(column & (8 / code - 1)))) *
           sgb_scale_at(matrix, row, column);
}

// An E2M1 weight in bf16 is also fma(code, high, code low) in bf16's own arithmetic, if its scale is far from
// the ends of the range. `high` is the rounded scale. `low` is too small to move a power of two times that,
// but brings 1.5 times it to the rounding of 1.5 times the scale.
typedef struct {
    float high, low; // which is still to be rounded
} SgbSplitScale;

SGB_INLINE int sgb_scale_splits(float scale) {
    return fabsf(scale) >= 0x1p-96F && fabsf(scale) <= 0x1p96F;
}

SGB_INLINE SgbSplitScale sgb_split_scale(float scale) {
    const float high = sgb_rounded_to(SGB_TYPE_BF16, scale);
    const float missing = fmaf(-1.5F, high, sgb_rounded_to(SGB_TYPE_BF16, 1.5F * scale)) * (2.0F / 3);
    const float most = sgb_from_bits(sgb_to_bits(high) & 0x7F800000U) * 0x7p-11F; // 7/16 of its last place
    const SgbSplitScale split = {high, fminf(fmaxf(missing, -most), most)};
    return split;
}

// Ties go to even. Adding a power of two whose last place is the code's does the rounding.
SGB_INLINE uint32_t sgb_encode_e4m3(float value) {
    const float size = fabsf(value) > 448.0F ? 448.0F : fabsf(value);
    const uint32_t exponent = size < 0x1p-6F ? 127 - 6 : sgb_to_bits(size) >> 23, carrier = (exponent + 20)
                                                                                            << 23;
    const uint32_t steps = sgb_to_bits(size + sgb_from_bits(carrier)) - carrier;
    const uint32_t code = (sgb_to_bits(value) >> 24 & 0x80) | (((exponent - (127 - 6)) << 3) + steps);
    return value != value ? 0x7F : code;
}

// Ties go away from zero.
SGB_INLINE uint32_t sgb_encode_e2m1(float value) {
    const float size = fabsf(value) < 6.0F ? fabsf(value) : 6.0F;
    const uint32_t magnitude = size < 0.75F  ? (uint32_t)(size >= 0.25F)
                               : size < 1.0F ? 2
                                             : ((sgb_to_bits(size) + 0x200000) >> 22) - 252;
    return value < 0.0F ? magnitude | 8 : magnitude;
}

// NaNs are ignored.
SGB_INLINE float sgb_absmax(float size, float value) {
#ifdef __CUDACC_RTC__
    return fmaxf(size, fabsf(value));
#else
    return fabsf(value) > size ? fabsf(value)
                               : size; // the C library's fmaxf does not ignore a signalling one
#endif
}

SGB_INLINE float sgb_scale_for(int code, float largest) {
    const float scale = largest / (code == SGB_CODE_E4M3 ? 448.0F : 6.0F);
    return scale == 0.0F ? 1.0F : scale;
}

// A weight is multiplied by the scale's rounded reciprocal, unless that overflows.
SGB_INLINE int sgb_must_divide(float reciprocal) {
    return sgb_to_bits(reciprocal) == 0x7F800000U;
}

// What a launch of the quantiser does. One scale for a whole matrix takes the last three in turn.
enum {
    SGB_PASS_ALL,     // finds each scope's scale and encodes it
    SGB_PASS_MEASURE, // puts each row's largest magnitude in the place of its scale
    SGB_PASS_SHARE,   // replaces those by the scale of the largest
    SGB_PASS_ENCODE   // with the scales that are there
};

// For converting either way between codes and values.
typedef struct {
    SgbCodes matrix;
    SgbView values;
    int32_t pass;
} SgbCodingArgs;

// Shared memory of gemm_few_rows.cu, between its barriers and its stages. The table is for E2M1 alone.
enum { SGB_PASSED_CHAINS_BYTES = 4096, SGB_PAIR_TABLE_BYTES = 256 * 256 };

// The problem's B stands for the weights.
typedef struct {
    SgbGemmArgs gemm;
    SgbCodes weights;
} SgbQuantizedArgs;

typedef struct {
    SgbQuantizedArgs quantized;
    SgbTensorMap a_map, codes_map;
} SgbTmaQuantizedArgs;

#endif
