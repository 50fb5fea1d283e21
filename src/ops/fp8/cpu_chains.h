// The chains of one block of terms, for a tile of results on the CPU.
#ifndef SGB_OPS_FP8_CPU_CHAINS_H
#define SGB_OPS_FP8_CPU_CHAINS_H

#include "cpu/cpu.h"
#include "cpu/runs.h"
#include "fp8/args.h"

enum { SGB_FP8_TILE_ROWS = 128, SGB_FP8_TILE_COLUMNS = 64 };

// Vectors run across the columns, so those lie side by side.
typedef struct {
    float chains[SGB_FP8_TILE_ROWS][SGB_FP8_TILE_COLUMNS];
    float a[SGB_FP8_TILE_ROWS][SGB_FP8_BLOCK], weights[SGB_FP8_BLOCK][SGB_FP8_TILE_COLUMNS];
    unsigned char exponents[SGB_FP8_BLOCK][SGB_FP8_TILE_COLUMNS]; // of the weights
} SgbFp8Panels;

typedef struct {
    const unsigned char *a, *weights; // the first codes
    int64_t a_pitch, weight_pitch;
    int rows, columns, terms;
    const float *values; // of all 256 codes
    SgbFp8Panels *panels;
} SgbFp8Block;

// Fills the panels' chains, on this thread alone.
int32_t sgb_cpu_fp8_chains(const SgbCpu *cpu, const SgbFp8Block *block);

#endif
