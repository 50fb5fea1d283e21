// Dense cases, which other ops take as baselines and tests build on.
#ifndef SGB_CASES_DENSE_H
#define SGB_CASES_DENSE_H

#include "harness/table.h"

enum { PART_OUT, PART_A, PART_B, PART_C, PARTS };

typedef enum { ADDEND_NONE, ADDEND_APART, ADDEND_IN_PLACE } Addend;

// An element's value depends on its matrix, row and column, and not on the sizes or the layout.
typedef struct {
    SgbProduct product; // without addresses, leading dimensions and strides, which follow from the rest
    bool bias_gradient; // of k rows and n columns
    Addend addend;
    Values values;
    uint64_t seed;
    bool aligned_rows;   // leading dimensions are rounded up to 16 bytes
    int padding[PARTS];  // further elements after each row
    int offset[PARTS];   // elements before the first
    bool repeats[PARTS]; // an input has a batch stride of 0
    bool quick;          // the values come from fill_quickly(), and do depend on the layout
} Gemm;

// A plain one, for one of the KINDS.
Gemm gemm_of_kind(int kind, int64_t m, int64_t n, int64_t k, uint32_t flags);

// A layer's dW, as sgb_backward_dw() runs it.
Gemm gemm_of_dw(int kind, int64_t layer_m, int64_t layer_k, int64_t layer_n);

// Draws the types of the output and the addend, the scaling, the segment, the batch and the values.
// The sizes, type, tier and transposes stay.
void gemm_vary(Gemm *gemm, uint64_t *random);

// Draws offsets and padding, which leave rows on 16 bytes only if `aligned`.
void gemm_scatter(Gemm *gemm, bool aligned, uint64_t *random);

// Its buffers are the PARTS in order, or the output and B for a bias gradient.
void gemm_case(Case *c, const Gemm *gemm);

// One of a linear layer's GEMMs, as the benchmark times them.
typedef struct {
    int operation; // SGB_FORWARD and so on
    int dtype, tier;
    bool nk; // the forward GEMM's weights are stored as [N,K]
} Layer;

// By operation, up to a NULL.
extern const char *const LAYER_OPERATIONS[];

// Up to this M, weights are what a call moves, so they rotate.
enum { ROTATING_ROWS = 128 };

void layer_case(Case *c, Layer layer, Shape shape);

// A row that times just this GEMM, on any shape.
Row layer_row(const char *suite, Layer layer);

// One of the six calls.
typedef int32_t LayerEntry(const SgbEngine *engine, const SgbGemm *gemm);
LayerEntry *layer_entry(int operation, int tier);

#endif
