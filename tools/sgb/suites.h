// The benchmark's cases that a command line asks for.
#ifndef SGB_SGB_SUITES_H
#define SGB_SGB_SUITES_H

#include "cli.h"
#include "harness/table.h"

// An index that its row has no case for is passed over.
typedef struct {
    uint32_t family;
    Row row;
    Shape shape;
    int index;
} Job;

typedef struct {
    Job *at;
    int count;
} Jobs;

// Free jobs.at.
Jobs list_jobs(const Arguments *arguments);

// Prints the suites' names, each after a space.
void print_suites(void);

#endif
