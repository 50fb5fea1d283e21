// cuBLASLt as the benchmark's baseline, opened at run time. The library itself never uses it.
#ifndef SGB_HARNESS_CUBLAS_H
#define SGB_HARNESS_CUBLAS_H

#include <stdbool.h>

#include "harness/gpu.h"

// False if cuBLASLt is not installed.
bool cublas_open(const SgbEngine *engine);
void cublas_close(const SgbEngine *engine);

// 130000 for 13.0.0.
int cublas_version(void);

// Which of cuBLASLt's heuristic choices to take. The last two are the ways in which servers avoid split-K.
typedef enum {
    MATMUL_FIRST,
    MATMUL_FIRST_UNSPLIT,
    MATMUL_STARVED, // the first with 1 KiB of workspace, as in vLLM
    MATMUL_CHOICES
} MatmulChoice;

// For a contiguous GEMM whose C is `out` or absent, with f32 accumulation and no TF32. NULL if there is none.
void *matmul_create(const SgbProduct *product, MatmulChoice choice);
void matmul_enqueue(void *matmul, const void *product, CuHandle stream);
void matmul_destroy(void *matmul);

// Opens cuBLAS itself, for its batched QR. False if it is not installed.
bool cublas_can_factor(void);

// `matrices` and `taus` are arrays of addresses on the GPU.
void cublas_factor(const SgbQrFactor *factor, uint64_t matrices, uint64_t taus, CuHandle stream);

#endif
