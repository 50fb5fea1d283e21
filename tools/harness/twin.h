// Any planned operation, run on an engine and on a reference from the same seeded memory, and compared byte
// for byte. Outputs start as NaN, and every buffer is surrounded by it.
#ifndef SGB_HARNESS_TWIN_H
#define SGB_HARNESS_TWIN_H

#include "base/sha256.h"
#include "harness/gpu.h"
#include "harness/values.h"

typedef int32_t Planner(const SgbEngine *engine, const void *descriptor, SgbPlan **plan);

// Defines plan_NAME as the Planner of sgb_NAME.
#define PLANNER(name)                                                                                        \
    static int32_t plan_##name(const SgbEngine *engine, const void *descriptor, SgbPlan **plan) {            \
        return sgb_##name##_plan(engine, descriptor, plan);                                                  \
    }

typedef struct {
    const char *name;
    uint64_t *field;                       // of the descriptor
    unsigned char *first, *expected, *got; // the last two only for an output
    size_t bytes, start, length;           // with the guards, up to the first element, and from there
    uint64_t device;
} TwinBuffer;

typedef struct {
    Planner *plan;
    const void *descriptor; // the caller's, whose address fields are rewritten for each run
    char about[200];        // for the report of a difference
    TwinBuffer buffers[12];
    int count;
    const SgbEngine *engine; // that holds the buffers, once it has run
    SgbPlanInfo info;        // of the last run
} Twin;

// Each gives a buffer's first contents, for the caller to fill in. It starts `offset` bytes past an aligned
// address.
void *twin_input(Twin *twin, const char *name, uint64_t *field, int64_t bytes, int offset);
void *twin_output(Twin *twin, const char *name, uint64_t *field, int64_t bytes, int offset);

// Of `rows` rows that are `pitch` elements apart.
int64_t span_bytes(int64_t rows, int64_t length, int64_t pitch, int size);

// An element's value depends on the seed, its row and its column.
void fill_matrix(void *to, int type, int64_t rows, int64_t length, int64_t pitch, Values kind, uint64_t seed);
void fill_bytes(void *to, int64_t count, uint64_t seed);

// Runs a CPU engine in place.
void twin_expect(Twin *twin, const SgbEngine *reference);

typedef enum {
    TWIN_PLANNED,  // with the workspace that the plan asks for, full of NaN
    TWIN_CRAMPED,  // with a third of that
    TWIN_BARE,     // with none
    TWIN_REPLAYED, // as planned, from a graph
} TwinWay;

// Restores the outputs, runs, and fetches them.
int32_t twin_run(Twin *twin, const SgbEngine *engine, TwinWay way);

// Describes the first difference on stderr if there is one.
bool twin_matches(const Twin *twin);

// The fetched contents of the output in this field.
const void *twin_result(const Twin *twin, const uint64_t *field);

void twin_hash(const Twin *twin, SgbHash *hash);
void twin_free(Twin *twin);

#endif
