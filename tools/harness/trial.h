// One product with seeded inputs, surrounded by NaN, and compared byte for byte with a reference engine.
#ifndef SGB_HARNESS_TRIAL_H
#define SGB_HARNESS_TRIAL_H

#include "base/sha256.h"
#include "harness/must.h"
#include "harness/values.h"
#include "sgemm_bi.h"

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
    int64_t first_row;   // the product takes the rows of A and C from here on
} Trial;

// A plain product for one of the pairs of operand type and tier, which `kind` goes through in turn.
enum { KINDS = 5 };
Trial trial_of_kind(int kind, int64_t m, int64_t n, int64_t k, uint32_t flags);

// A layer's dW, as sgb_backward_dw() runs it.
Trial trial_of_dw(int kind, int64_t layer_m, int64_t layer_k, int64_t layer_n);

// Draws the types of the output and the addend, the scaling, the segment, the batch and the values.
// The trial's sizes, type, tier and transposes stay.
void trial_vary(Trial *trial, uint64_t *random);

// Draws offsets and padding, which leave rows on 16 bytes only if `aligned`.
void trial_scatter(Trial *trial, bool aligned, uint64_t *random);

typedef struct {
    unsigned char *host;
    uint64_t device;
    size_t bytes, start; // with the guards, and up to the first element
} Buffer;

typedef struct {
    Trial trial;
    const SgbEngine *engine;
    SgbProduct product; // complete, with the engine's addresses
    Buffer parts[PARTS];
    unsigned char *expected, *got; // the whole of the output's buffer
    SgbLaunch launch;              // after trial_plan(), with the workspace that the plan asked for
} Staged;

// `reference` is a CPU engine, or NULL if nothing will be compared with it.
Staged trial_stage(const Trial *trial, const SgbEngine *engine, const SgbEngine *reference);
void trial_free(Staged *staged);

// Plans with product.force, and gives the launch a workspace that is full of NaN.
int32_t trial_plan(Staged *staged, SgbPlanInfo *info);

// Puts back the output's first contents.
void trial_reset(const Staged *staged);
int32_t trial_enqueue(const Staged *staged, const SgbLaunch *launch);
void trial_fetch(const Staged *staged);

// Fetches the output, and describes the first difference on stderr if there is one.
bool trial_matches(const Staged *staged, const char *how);

// Resets, runs and compares.
bool trial_passes(const Staged *staged, const SgbLaunch *launch, const char *how);

// A row of the fetched output, and a hash of all of its rows.
const void *trial_row(const Staged *staged, int64_t matrix, int64_t row);
void trial_hash(const Staged *staged, SgbHash *hash);

// One of the six calls.
typedef int32_t LayerEntry(const SgbEngine *engine, const SgbGemm *gemm);
LayerEntry *layer_entry(int operation, int tier);

#endif
