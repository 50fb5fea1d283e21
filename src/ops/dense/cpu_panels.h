// The vectorised path advances a block of chains by one panel of terms at a time. Vectors run across
// neighbouring chains and never along one, so each chain keeps its order.
#ifndef SGB_OPS_DENSE_CPU_PANELS_H
#define SGB_OPS_DENSE_CPU_PANELS_H

#include "ops/dense/cpu_plain.h"

enum {
    SGB_BLOCK = 128,                 // rows and columns of chains, at most
    SGB_PANEL_TERMS = 128,           // a multiple of every tensor-core block
    SGB_PANEL_PITCH = SGB_BLOCK + 16 // a power of two would crowd a few cache sets
};

typedef float SgbChains[SGB_BLOCK][SGB_PANEL_PITCH];

// By term, and then by row of A or column of B.
typedef struct {
    float values[SGB_PANEL_TERMS][SGB_PANEL_PITCH];
    int32_t exponents[SGB_PANEL_TERMS][SGB_PANEL_PITCH]; // for the tensor-core routine to fill
    int type, indices, terms;
} SgbPanel;

// Where a panel comes from. A base of 0 gives ones.
typedef struct {
    uint64_t base;
    int64_t index_stride, term_stride;
    int type, indices, terms;
} SgbPanelSource;

typedef struct {
    void (*pack)(SgbPanel *panel, const SgbPanelSource *source);
    void (*scalar)(SgbChains chains, const SgbPanel *a, const SgbPanel *b);
    void (*tensor)(SgbChains chains, SgbPanel *a, SgbPanel *b, const SgbTensorModel *model); // spoils both
} SgbPanelRoutines;

extern const SgbPanelRoutines sgb_panels_baseline, sgb_panels_avx2, sgb_panels_avx512;

#endif
