// Each op has one table of cases, in tools/cases/. sgb verify, sgb bench, the tests on every engine and on
// the recording driver, and the fuzzer all walk it.
#ifndef SGB_HARNESS_TABLE_H
#define SGB_HARNESS_TABLE_H

#include "harness/case.h"

typedef enum {
    COMPARED,     // with the CPU engine
    EACH_VARIANT, // likewise, and again with each of the op's variants forced
    EACH_KERNEL,  // likewise, with cases that are made for each GEMM kernel in turn and forced on it
    DIGESTED, // likewise, and hashed into the op's digest for the row's tier. Such a row must never change.
    TIMED     // by sgb bench, on each of the row's shapes
} Use;

typedef struct {
    int64_t m, k, n;
} Shape;

typedef struct Row Row;
typedef struct Race Race;

// What one case is made from.
typedef struct {
    const Row *row;
    int index;
    uint64_t random;             // a state of its own
    bool small;                  // the CPU's plain loops will run it
    const SgbEngine *producer;   // for inputs that another call makes
    const SgbKernelInfo *kernel; // with EACH_KERNEL
    Shape shape;                 // with TIMED
} Draw;

struct Row {
    const char *name; // of a check, or of the suite that it is timed in
    Use use;
    bool (*make)(Case *c, Draw *draw); // false if there is no case with this index
    int count;                         // of indices, for each kernel or shape
    int cpu_count;                     // how many of them a CPU engine runs, evenly spread; a digest has all
    int repeats;                       // further runs of each case
    int tier, dtype, option;           // for `make`

    const Shape *shapes; // up to one of zeros
    const char *force;
    void (*enter_rivals)(Race *race, const Case *c, const Draw *draw); // may be NULL
    void (*host_call)(const Case *c); // if it is set, its time on the host is what is measured
};

// Each ends with a row that has no name.
#define DECLARE_ROWS(op) extern const Row op##_rows[];
SGB_OPS(DECLARE_ROWS)

const Row *op_rows(int op);

typedef struct {
    const SgbOp *op;
    const Row *rows;
    SgbKernelSpec *kernels; // that the op has on the device; on a specialised one, only those that are
    bool *reached;          // for each of those
    int kernel_count;
    uint64_t seed;
    bool small, hollow; // as in Draw and Case
    const SgbEngine *producer;
} Table;

Table table_open(int op, const SgbDevice *device, uint64_t seed);
void table_close(Table *table);

int table_size(const Table *table, const Row *row);

// The kernel that case i is made for; NULL unless the row is EACH_KERNEL.
const SgbKernelInfo *table_kernel(const Table *table, const Row *row, int i);

// Makes case i of a row, if there is one. The same seed gives the same case, whichever others are made.
bool table_case(const Table *table, const Row *row, int i, Case *c);

// Marks the kernels that the plan launches.
void table_reach(const Table *table, const SgbPlan *plan);

#endif
