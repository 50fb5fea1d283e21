// The formula and the arguments of the 1-bit GEMM. The host and the device both compile this file.
#ifndef SGB_KERNELS_BINARY_ARGS_H
#define SGB_KERNELS_BINARY_ARGS_H

#include "dense/args.h"

// What turns population counts into results. An int32 output is described as an f32 one with no addend.
typedef struct {
    uint64_t row_scales, column_scales;
    int32_t signs;   // the sum is of +1 and -1 values
    int32_t integer; // it is stored as it is
} SgbBinaryForm;

SGB_INLINE float sgb_optional_scale(uint64_t scales, int64_t index) {
    return scales ? sgb_load(SGB_TYPE_F32, scales + 4 * (uint64_t)index) : 1.0F;
}

// What the bias is added to, as a chain is in a dense GEMM.
SGB_INLINE float sgb_scaled_sum(int32_t sum, float row_scale, float column_scale) {
    return (float)sum * row_scale * column_scale + 0.0F;
}

SGB_INLINE void sgb_store_sum(const SgbEpilogueArgs *to, const SgbBinaryForm *form, int64_t row,
                              int64_t column, int32_t sum) {
    const uint64_t address = sgb_address(&to->out, 0, row, column);
    if (form->integer) {
        *(int32_t *)sgb_pointer(address) = sum;
        return;
    }
    const float scaled = sgb_scaled_sum(sum, sgb_optional_scale(form->row_scales, row),
                                        sgb_optional_scale(form->column_scales, column));
    const float bias = to->c.base ? sgb_load(SGB_TYPE_F32, sgb_address(&to->c, 0, row, column)) : 0.0F;
    sgb_store(to->out.type, address, sgb_add_segment(1.0F, scaled, bias));
}

// The terms are bits.
typedef struct {
    SgbGemmArgs gemm;
    SgbBinaryForm form;
} SgbBinaryArgs;

// The terms are 16 bits each.
typedef struct {
    SgbTmaGemmArgs tma;
    SgbBinaryForm form;
    int32_t bits; // in a row
} SgbTmaBinaryArgs;

typedef struct {
    SgbSumArgs sum;
    SgbBinaryForm form;
} SgbBinarySumArgs;

#endif
