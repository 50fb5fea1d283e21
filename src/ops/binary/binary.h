// What the files of the binary op share. A problem has passed validation, and both the planner and the CPU
// take it.
#ifndef SGB_OPS_BINARY_BINARY_H
#define SGB_OPS_BINARY_BINARY_H

#include "binary/args.h"
#include "ops/quantized/quantized.h"
#include "runtime/operation.h"

typedef struct {
    SgbGemmProblem outputs; // its sizes, with k in bits, its output and its bias
    SgbCodes x, w;
    SgbBinaryForm form;
} SgbBinaryProblem;

extern const SgbKernelTable sgb_binary_kernels;

// These take an SgbCoding.
int32_t sgb_cpu_pack_signs(const SgbCpu *cpu, const void *coding);
void sgb_emit_pack_signs(SgbSink *sink, const void *coding, const void *choice);
void sgb_emit_unpack_signs(SgbSink *sink, const void *coding, const void *choice);

// These take an SgbBinaryProblem.
int32_t sgb_cpu_binary_gemm(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_binary_gemm(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_binary_gemm(SgbSink *sink, const void *problem, const void *choice);

#endif
