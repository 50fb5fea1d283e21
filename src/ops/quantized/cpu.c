#include "ops/quantized/quantized.h"

#include <stdlib.h>

#include "ops/dense/cpu.h"

static float value_at(const SgbCoding *coding, int64_t row, int64_t column) {
    return sgb_load(coding->values.type, sgb_address(&coding->values, 0, row, column));
}

static float *scale_of(const SgbCoding *coding, int64_t row, int64_t column) {
    return sgb_pointer(sgb_scale_address(&coding->matrix, row, column));
}

// Puts each scope's largest magnitude in the place of its scale.
static void measure_row(const void *problem, int64_t row) {
    const SgbCoding *coding = problem;
    memset(scale_of(coding, row, 0), 0, (size_t)coding->matrix.groups * sizeof(float));
    for (int64_t column = 0; column < coding->matrix.columns; column++) {
        float *largest = scale_of(coding, row, column);
        *largest = sgb_absmax(*largest, value_at(coding, row, column));
    }
}

static void encode_row(const void *problem, int64_t row) {
    const SgbCoding *coding = problem;
    const SgbCodes *matrix = &coding->matrix;
    unsigned char *codes = sgb_pointer(matrix->codes + (uint64_t)(row * matrix->pitch));
    float *scales = scale_of(coding, row, 0);
    for (int64_t group = 0; group < matrix->groups; group++)
        scales[group] = sgb_scale_for(matrix->code, scales[group]);
    for (int64_t column = 0; column < matrix->columns; column++) {
        const float scale = *scale_of(coding, row, column), reciprocal = 1.0F / scale,
                    value = value_at(coding, row, column);
        const float scaled = sgb_must_divide(reciprocal) ? value / scale : value * reciprocal;
        if (matrix->code == SGB_CODE_E4M3)
            codes[column] = (unsigned char)sgb_encode_e4m3(scaled);
        else
            codes[column / 2] = (unsigned char)(column % 2 ? codes[column / 2] | sgb_encode_e2m1(scaled) << 4
                                                           : sgb_encode_e2m1(scaled));
    }
}

int32_t sgb_cpu_quantize(const SgbCpu *cpu, const void *coding) {
    const SgbCoding *c = coding;
    sgb_cpu_for(cpu, c->matrix.rows, c->matrix.columns, measure_row, c);
    if (c->one_scale) {
        float *scales = scale_of(c, 0, 0), largest = 0.0F;
        for (int64_t row = 0; row < c->matrix.rows; row++)
            largest = sgb_absmax(largest, scales[row]);
        for (int64_t row = 0; row < c->matrix.rows; row++)
            scales[row] = largest;
    }
    sgb_cpu_for(cpu, c->matrix.rows, c->matrix.columns, encode_row, c);
    return SGB_OK;
}

static void decode_row(const void *problem, int64_t row) {
    const SgbCoding *coding = problem;
    for (int64_t column = 0; column < coding->matrix.columns; column++)
        sgb_store(coding->values.type, sgb_address(&coding->values, 0, row, column),
                  sgb_weight_at(&coding->matrix, row, column));
}

int32_t sgb_cpu_dequantize(const SgbCpu *cpu, const void *coding) {
    const SgbCoding *c = coding;
    sgb_cpu_for(cpu, c->matrix.rows, c->matrix.columns, decode_row, c);
    return SGB_OK;
}

int32_t sgb_cpu_quantized_gemm(const SgbCpu *cpu, const void *problem) {
    const SgbQuantizedProblem *p = problem;
    const SgbCodes *operands[] = {&p->activations, &p->weights};
    SgbGemmProblem dense = p->dense;
    void *values[] = {NULL, NULL};
    int32_t status = SGB_OK;
    for (int i = 0; i < 2 && status == SGB_OK; i++) {
        if (!operands[i]->code || dense.k == 0)
            continue;
        values[i] = sgb_allocate((size_t)operands[i]->rows, (size_t)operands[i]->columns * 2);
        const SgbCoding coding = {*operands[i],
                                  sgb_row_major((uintptr_t)values[i], dense.b.type, operands[i]->columns)};
        status = values[i] ? sgb_cpu_dequantize(cpu, &coding) : SGB_ERR_NO_MEMORY;
        sgb_give_values(&dense, i, coding.values);
    }
    if (status == SGB_OK)
        status = sgb_cpu_gemm(cpu, &dense);
    free(values[0]);
    free(values[1]);
    return status;
}
