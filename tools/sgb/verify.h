// The checks of sgb verify. Each operation family has its own.
#ifndef SGB_TOOL_VERIFY_H
#define SGB_TOOL_VERIFY_H

#include "cli.h"

typedef struct {
    const SgbEngine *engine, *reference;
    SgbEngineInfo info;
    const char *force; // from the command line
    uint64_t random;
    int comparisons, failures;
} Verifier;

static inline void record(Verifier *verifier, bool passed) {
    verifier->comparisons++;
    verifier->failures += !passed;
}

void verify_dense_kernels(Verifier *verifier);
void verify_dense_shapes(Verifier *verifier);
void verify_dense_repeats(Verifier *verifier);
void verify_dense_graphs(Verifier *verifier);
void verify_dense_batches(Verifier *verifier);

#endif
