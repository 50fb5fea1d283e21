// The vectorised path advances a block of chains by one panel of terms at a time. Vectors run across
// neighbouring chains and never along one, so each chain keeps its order.
#ifndef SGB_OPS_DENSE_CPU_PANELS_H
#define SGB_OPS_DENSE_CPU_PANELS_H

#include "ops/dense/cpu_plain.h"

enum {
    SGB_BLOCK = 128,                  // rows and columns of chains, at most
    SGB_PANEL_TERMS = 128,            // a multiple of every tensor-core block
    SGB_PANEL_PITCH = SGB_BLOCK + 16, // a power of two would crowd a few cache sets
    SGB_ZERO_EXPONENT = -4096,        // below that of any product
    SGB_OVERFLOW_EXPONENT = 4096,     // above that of any product, so an infinite chain stays so
    SGB_SAW_INFINITY = 1,
    SGB_SAW_NAN = 2
};

// On the scalar tier `values` holds the numbers. On the tensor-core tier a number is its value times
// two to its exponent, which keeps every intermediate result exact and normal.
typedef struct {
    float values[SGB_BLOCK][SGB_PANEL_PITCH];
    int32_t exponents[SGB_BLOCK][SGB_PANEL_PITCH];
} SgbNumbers;

typedef struct {
    SgbNumbers numbers;      // [term][row of A or column of B]
    int32_t seen[SGB_BLOCK]; // SGB_SAW_ bits of the segment so far; such numbers count as zeros
} SgbPanel;

// Where a panel comes from. A base of 0 gives ones.
typedef struct {
    uint64_t base;
    int64_t index_stride, term_stride;
    int type, indices, terms;
} SgbPanelSource;

typedef struct {
    void (*pack)(SgbPanel *panel, const SgbPanelSource *source);
    void (*split)(SgbPanel *panel, const SgbPanelSource *source); // into values and exponents
    void (*scalar)(SgbNumbers *chains, const SgbPanel *a, const SgbPanel *b, int rows, int columns,
                   int terms);
    void (*tensor)(SgbNumbers *chains, const SgbPanel *a, const SgbPanel *b, int rows, int columns, int terms,
                   const SgbTensorModel *model);
} SgbPanelRoutines;

extern const SgbPanelRoutines sgb_panels_baseline, sgb_panels_avx2, sgb_panels_avx512;

#endif
