// Runs a table's cases in every way that must give the same bytes, and compares each with a CPU engine.
#ifndef SGB_HARNESS_COMPARE_H
#define SGB_HARNESS_COMPARE_H

#include "harness/table.h"

typedef enum { SKIP_UNCOVERED, SKIP_WORKSPACE, SKIP_CAPTURE, SKIP_NOT_FORCED, SKIP_NO_GPU, SKIPS } Skip;

// Each completes "skipped because".
extern const char *const SKIP_REASONS[SKIPS];

typedef struct {
    int compared, differ, skipped[SKIPS];
} Score;

typedef struct {
    const SgbEngine *engine, *reference;
    const char *force;                                       // the engine's
    void (*progress)(const char *name, int done, int total); // may be NULL
} Comparison;

// The op's table for the engine, whose cases are small on a CPU.
Table comparison_table(const Comparison *comparison, int op, uint64_t seed);

// Differences are described on stderr. A DIGESTED row's results go into `digest`.
Score compare_row(const Comparison *comparison, const Table *table, const Row *row, SgbHash *digest);

// After all of the rows: a kernel that no case reached counts as a difference, unless something is forced.
Score count_unreached(const Comparison *comparison, const Table *table);

void add_score(Score *total, Score score);
int all_skipped(const Score *score);

#endif
