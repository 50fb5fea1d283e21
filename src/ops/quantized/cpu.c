#include "ops/quantized/quantized.h"

#include <stdlib.h>

#include "ops/dense/cpu.h"
#include "ops/quantized/cpu_runs.h"

static float *scale_of(const SgbCoding *coding, int64_t row, int64_t column) {
    return sgb_pointer(sgb_scale_address(&coding->matrix, row, column));
}

// Measuring puts each scope's largest magnitude in the place of its scale, and encoding then replaces that.
static inline void pass_over_band(const SgbCoding *coding, int64_t band, bool encodes) {
    const SgbCodes *matrix = &coding->matrix;
    const int64_t first = band << matrix->band_shift,
                  end = sgb_min((band + 1) << matrix->band_shift, matrix->rows);
    const int64_t run = sgb_min(INT64_C(1) << matrix->group_shift, SGB_CPU_RUN);
    float *scales = scale_of(coding, first, 0);
    SGB_CPU_ALIGNED float values[SGB_CPU_RUN];
    for (int64_t group = 0; group < matrix->groups; group++)
        scales[group] = encodes ? sgb_scale_for(matrix->code, scales[group]) : 0.0F;
    for (int64_t row = first; row < end; row++)
        for (int64_t column = 0; column < matrix->columns; column += run) {
            const int count = (int)sgb_min(matrix->columns - column, run);
            const uint64_t codes =
                matrix->codes + (uint64_t)(row * matrix->pitch + sgb_code_byte(matrix->code, column));
            float *scale = scale_of(coding, row, column);
            sgb_load_run(coding->values.type, sgb_address(&coding->values, 0, row, column),
                         coding->values.column, count, values);
            if (encodes)
                sgb_encode_run(matrix->code, values, count, *scale, sgb_pointer(codes));
            else
                *scale = sgb_largest_of_run(values, count, *scale);
        }
}

static void measure_band(const void *coding, int64_t band) {
    pass_over_band(coding, band, false);
}

static void encode_band(const void *coding, int64_t band) {
    pass_over_band(coding, band, true);
}

SGB_FUSED_TASK(measure_band)
SGB_FUSED_TASK(encode_band)

int32_t sgb_cpu_quantize(const SgbCpu *cpu, const void *coding) {
    const SgbCoding *c = coding;
    const int64_t bands = sgb_bands_of(&c->matrix), terms = c->matrix.columns << c->matrix.band_shift;
    sgb_cpu_for(cpu, bands, terms, measure_band_for(cpu), c);
    if (c->one_scale) {
        float *scales = scale_of(c, 0, 0), largest = 0.0F;
        for (int64_t row = 0; row < c->matrix.rows; row++)
            largest = sgb_absmax(largest, scales[row]);
        for (int64_t row = 0; row < c->matrix.rows; row++)
            scales[row] = largest;
    }
    sgb_cpu_for(cpu, bands, terms, encode_band_for(cpu), c);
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
