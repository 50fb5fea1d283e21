// A case is one call of any operation, with seeded buffers. It runs on an engine and is compared byte for
// byte with a CPU engine. Outputs start as NaN, and every buffer is surrounded by it.
#ifndef SGB_HARNESS_CASE_H
#define SGB_HARNESS_CASE_H

#include "base/sha256.h"
#include "harness/gpu.h"
#include "harness/values.h"
#include "runtime/operation.h"

typedef struct {
    const char *name;
    size_t field;                          // where the descriptor has its address
    size_t bytes, start, length;           // with the guards, up to the first element, and from there
    unsigned char *first, *expected, *got; // its contents; the last two only for an output
    uint64_t device;
    bool written;
    bool opaque;   // its layout may change, so no digest has it
    bool on_host;  // even for a GPU
    bool rotates;  // when it is timed, calls go through copies of it, so that none is in L2
    bool consumed; // when it is timed, each call first restores it
} Buffer;

// A part of the results that can be computed alone.
typedef struct {
    int64_t row, rows, column, columns;
} Window;

// How the benchmark reports a case.
typedef struct {
    const char *op;
    int dtype, tier;
    int64_t m, k, n;
    bool nk;             // weights are stored as [N,K]
    double flops, bytes; // of the work itself, with each operand moved once
} Label;

typedef struct {
    bool hollow; // set it first if the case will only be planned; its buffers then have no contents
    const SgbOperation *operation;
    void *descriptor;
    Buffer buffers[SGB_MOST_REGIONS];
    int count;
    size_t alias, aliased; // a field that repeats the address in another, or 0
    char about[240];       // for the report of a difference
    Label label;
    // Changes a descriptor to compute only a window of `rows` x `columns`. It may be NULL.
    void (*narrow)(void *descriptor, Window window);
    int64_t rows, columns;

    const SgbEngine *engine; // once it is staged; the descriptor then has that engine's addresses
    SgbPlan *plan;           // these three once it is planned
    SgbPlanInfo info;
    SgbLaunch launch; // with the workspace that the plan asks for, full of NaN
} Case;

// ---- Making a case

// Gives the case's own copy of `descriptor`, with its size set. `operation` is the call's name without
// "sgb_".
void *case_start(Case *c, const char *operation, const void *descriptor);

__attribute__((format(printf, 2, 3))) void case_describe(Case *c, const char *format, ...);

// Each gives a buffer's first contents, for the caller to fill in unless the case is hollow. `field` is its
// address in the descriptor, and it starts `offset` bytes past an aligned address.
void *case_input(Case *c, const char *name, const void *field, int64_t bytes, int offset);
void *case_output(Case *c, const char *name, const void *field, int64_t bytes, int offset);

// The buffer of a field.
Buffer *case_buffer(const Case *c, const void *field);

// Of all buffers, without their guards.
double case_bytes(const Case *c);

// Of `rows` rows that are `pitch` elements apart.
int64_t span_bytes(int64_t rows, int64_t length, int64_t pitch, int size);

// These do nothing in a hollow case. An element's value depends on the seed, its row and its column.
void fill_matrix(const Case *c, void *to, int type, int64_t rows, int64_t length, int64_t pitch, Values kind,
                 uint64_t seed);
// A vector, whose type may also be f64.
void fill_wide(const Case *c, void *to, int type, int64_t count, Values kind, uint64_t seed);
void fill_bytes(const Case *c, void *to, int64_t count, uint64_t seed);
// Quickly, for large buffers: ordinary values that repeat after some millions, from a start that the seed
// picks.
void fill_quickly(const Case *c, void *to, int type, int64_t count, uint64_t seed);

// Sets the descriptor's `force`. False if it has none.
bool case_force(const Case *c, const char *name);

// Runs the case, and makes its results the first contents of its outputs, as a later call needs them.
void case_advance(Case *c, const SgbEngine *engine);

// ---- Running it

// Room for any descriptor.
typedef struct {
    max_align_t words[SGB_MOST_DESCRIPTOR_BYTES / sizeof(max_align_t)];
} Descriptor;

// A copy of the descriptor in which buffer i has its first element at firsts[i].
Descriptor case_at(const Case *c, const uint64_t *firsts);

// Likewise at addresses that are far apart and hold nothing, aligned like the buffers or better.
Descriptor case_elsewhere(const Case *c, bool aligned);

// Copies the buffers to the engine. With a `reference`, it also calls case_expect() for all of the results.
void case_stage(Case *c, const SgbEngine *engine, const SgbEngine *reference);

// Has a CPU engine compute the expected results, or those in a window.
void case_expect(Case *c, const SgbEngine *reference, const Window *window);

int32_t case_plan(Case *c);

// Puts back the outputs' first contents.
void case_reset(const Case *c);

// The direct call, which needs no plan.
int32_t case_enqueue(const Case *c, const SgbLaunch *launch);

// Downloads the outputs, after the work on the engine's stream.
void case_fetch(const Case *c);

// Fetches, and describes the first difference on stderr if there is one.
bool case_matches(const Case *c, const char *how);

// Resets, enqueues and compares.
bool case_passes(const Case *c, const SgbLaunch *launch, const char *how);

// Of the fetched outputs.
void case_hash(const Case *c, SgbHash *hash);

void case_free(Case *c);

#endif
