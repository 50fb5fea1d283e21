// The checks of sgb verify. Each operation family has its own.
#ifndef SGB_TOOL_VERIFY_H
#define SGB_TOOL_VERIFY_H

#include "cli.h"
#include "harness/twin.h"

typedef struct {
    const SgbEngine *engine, *reference;
    SgbEngineInfo info;
    const char *force; // from the command line
    uint64_t random;
    int comparisons, failures;
    SgbHash *digest; // while one is being made
} Verifier;

static inline void record(Verifier *verifier, bool passed) {
    verifier->comparisons++;
    verifier->failures += !passed;
}

// Compares a twin's results, with all of its workspace, with less, and now and then from a graph, and frees
// it. False if what is forced does not cover it.
bool verify_twin(Verifier *verifier, Twin *twin);

// Records a failure unless some problem reached the kernel.
void require_reached(Verifier *verifier, const SgbKernelInfo *kernel, bool reached);

// Size `which` of six: 1, a tile and its neighbours, two tiles, or any up to three.
int64_t around(int tile, int which, uint64_t *random);

// Up to 2^bits, spread evenly over the octaves.
int64_t random_size(uint64_t *random, int bits);

// Half of the time ordinary.
Values random_values(uint64_t *random);

void verify_dense_kernels(Verifier *verifier);
void verify_dense_shapes(Verifier *verifier);
void verify_dense_repeats(Verifier *verifier);
void verify_dense_graphs(Verifier *verifier);
void verify_dense_batches(Verifier *verifier);

// What a digest_ function runs must never change.
void verify_quantizers(Verifier *verifier);
void verify_quantized_products(Verifier *verifier);
void digest_quantizers(Verifier *verifier);
void digest_quantized_products(Verifier *verifier);

void verify_binary(Verifier *verifier);
void digest_binary(Verifier *verifier);

void verify_qr(Verifier *verifier);
void digest_qr(Verifier *verifier);

void verify_rows(Verifier *verifier);
void digest_rows(Verifier *verifier);

void verify_attention(Verifier *verifier);
void digest_scalar_attention(Verifier *verifier);
void digest_tensor_attention(Verifier *verifier);

void verify_grouped(Verifier *verifier);

#endif
