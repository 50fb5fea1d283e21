// What the files of the quantized op share. A problem has passed validation, and both the planner and the CPU
// take it.
#ifndef SGB_OPS_QUANTIZED_QUANTIZED_H
#define SGB_OPS_QUANTIZED_QUANTIZED_H

#include "ops/dense/layout.h"
#include "quantized/codes.h"
#include "runtime/operation.h"

typedef struct {
    SgbCodes matrix;
    SgbView values;
    bool one_scale; // for the whole matrix
} SgbCoding;

typedef struct {
    SgbGemmProblem dense; // the GEMM that it equals, with no address for B, nor for an A of codes
    SgbCodes weights;
    SgbCodes activations; // if they are E4M3
} SgbQuantizedProblem;

// Makes the values of an operand, which lie in `rows`, the dense GEMM's A or B.
static inline void sgb_give_values(SgbGemmProblem *dense, bool weights, SgbView rows) {
    *(weights ? &dense->b : &dense->a) =
        weights && dense->b_layout == SGB_K_MAJOR ? sgb_transposed(rows) : rows;
}

// Of rows that share their scales.
static inline int64_t sgb_bands_of(const SgbCodes *matrix) {
    return sgb_ceil_div(matrix->rows, INT64_C(1) << matrix->band_shift);
}

static inline SgbStored sgb_stored_codes(const SgbCodes *matrix) {
    return sgb_stored_rows((SgbOperandArgs){matrix->codes, matrix->pitch}, 1, matrix->rows,
                           sgb_code_bytes(matrix->code, matrix->columns));
}

extern const SgbKernelTable sgb_quantized_kernels;

// These take an SgbCoding.
int32_t sgb_cpu_quantize(const SgbCpu *cpu, const void *coding);
int32_t sgb_cpu_dequantize(const SgbCpu *cpu, const void *coding);
void sgb_emit_quantize(SgbSink *sink, const void *coding, const void *choice);
void sgb_emit_dequantize(SgbSink *sink, const void *coding, const void *choice);
int32_t sgb_choose_staging(SgbPlanner *planner, const void *coding, void *choice);
void sgb_emit_quantize_from_host(SgbSink *sink, const void *coding, const void *choice);

// For any op that has kernels_src/quantized/dequantize.cu in a slot.
void sgb_emit_decoding(SgbSink *sink, uint32_t family, int slot, const SgbCoding *coding);

// These take an SgbQuantizedProblem.
int32_t sgb_cpu_quantized_gemm(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_quantized_gemm(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_quantized_gemm(SgbSink *sink, const void *problem, const void *choice);

#endif
