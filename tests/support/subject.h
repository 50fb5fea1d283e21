// The engine that a test program examines, named by its argument: "cpu", "gpu" or "gpu-mma".
#ifndef SGB_TESTS_SUBJECT_H
#define SGB_TESTS_SUBJECT_H

#include "support/test.h"

typedef struct {
    SgbEngine *engine;
    SgbEngine *reference; // the plain loops for a CPU, and the CPU engine of its arithmetic for a GPU
    const char *force;
    bool on_gpu;
} Subject;

extern Subject subject;

// Exits as skipped if a GPU is wanted and the machine has none. A GPU that is there must work.
void subject_open(int argc, char **argv);
int subject_close(int failures);

// A contiguous matrix in the subject's memory, with a copy here.
typedef struct {
    int type;
    int64_t count;
    uint64_t device;
    char *host;
} Array;

Array array_filled(int type, int64_t count, float value);
void array_set(const Array *array, int64_t index, float value);
void array_push(const Array *array);
void array_pull(const Array *array);
float array_get(const Array *array, int64_t index);
// Pulls the array and checks every element's bits.
void assert_all_equal(const Array *array, float value);
void array_free(const Array *array);

// One of the six calls.
int32_t run_layer(int operation, int tier, SgbGemm gemm);

#endif
