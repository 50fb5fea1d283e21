// The step of a kernel that works through a GEMM's tiles, whatever its operands hold.
#ifndef SGB_OPS_DENSE_TILED_H
#define SGB_OPS_DENSE_TILED_H

#include "ops/dense/layout.h"
#include "runtime/steps.h"

// The problem writes partial results if the tiling has splits.
typedef struct {
    const SgbDevice *device;
    const SgbVariant *variant;
    SgbGemmProblem problem;
    SgbStored a, b;
    SgbTiling tiling;
    int slot, shared_bytes;
} SgbTiled;

SgbEpilogueArgs sgb_epilogue_args(const SgbGemmProblem *problem);

// The kernel's argument is SgbGemmArgs, or SgbTmaGemmArgs for wgmma, and then the bytes of `extra`.
void sgb_tiled_step(SgbStep *step, const SgbTiled *gemm, const void *extra, size_t extra_bytes);

// Only the SgbGemmArgs, with a block for each tile.
void sgb_start_blocks(SgbStep *step, const SgbTiled *gemm);

// Only the SgbTmaGemmArgs, without their maps.
void sgb_start_persistent(SgbStep *step, const SgbTiled *gemm, int a_rows);
void sgb_add_output_map(SgbStep *step, const SgbTiled *gemm);

// Asks for a tensor map at `offset` in the arguments. The box's width counts elements.
void sgb_add_map(SgbStep *step, size_t offset, const SgbStored *rows, int element_bytes, int box_width,
                 int box_rows);

// Describes a GEMM kernel, with the macros of its tile. Its `stages` and `shared_bytes` go together.
void sgb_describe_tile(SgbKernelSpec *spec, const SgbVariant *variant, int shared_bytes);

#endif
