// The variants of the fused quantised GEMMs, and the op's kernels.
#ifndef SGB_OPS_QUANTIZED_KERNELS_H
#define SGB_OPS_QUANTIZED_KERNELS_H

#include "ops/dense/tiled.h"
#include "ops/quantized/quantized.h"

enum {
    SGB_SLOT_QUANTIZE_FP8,
    SGB_SLOT_QUANTIZE_FP4,
    SGB_SLOT_QUANTIZE_BLOCKS,
    SGB_SLOT_DEQUANTIZE_FP8,
    SGB_SLOT_DEQUANTIZE_FP4,
    SGB_SLOT_DEQUANTIZE_SIGN,
    SGB_CODING_SLOTS
};

enum { SGB_BLOCK_QUANTIZING_THREADS = 512 };

// What a fused kernel decodes. The last three are for dX.
typedef enum {
    SGB_FP8,
    SGB_FP4_128,
    SGB_FP4_64,
    SGB_SIGNS,
    SGB_SIGNS_BY_FP8,
    SGB_FP8_DX,
    SGB_FP4_DX,
    SGB_SIGNS_DX,
    SGB_DECODINGS
} SgbDecoding;

typedef struct {
    SgbVariant variant; // with the most stages that it can use
    unsigned decodings; // 1 << SgbDecoding for each kernel that it has
} SgbQuantizedVariant;

extern const SgbQuantizedVariant sgb_quantized_variants[];
// One more variant, after those, dequantises into the workspace for a dense kernel.
extern const int sgb_quantized_variant_count;

typedef struct {
    SgbVariant variant; // with the stages that fit
    int slot, shared_bytes;
} SgbQuantizedKernel;

// Whether its kernels are gemm_few_rows.cu.
static inline bool sgb_is_for_few_rows(const SgbVariant *v) {
    return v->backend == SGB_WGMMA && v->tile_m == 16;
}

// False if the device has no such kernel.
bool sgb_quantized_kernel(const SgbDevice *device, int variant, SgbDecoding decoding,
                          SgbQuantizedKernel *kernel);

#endif
