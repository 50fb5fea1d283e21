// Attention that has passed validation: what both the planner and the CPU engine take.
#ifndef SGB_BASE_ATTENTION_H
#define SGB_BASE_ATTENTION_H

#include "attention/args.h"
#include "ops/dense/problem.h"

typedef struct {
    SgbAttentionArgs args; // without the workspace
    int32_t tier;
} SgbAttentionProblem;

#endif
