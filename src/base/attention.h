// Attention that has passed validation: what both the planner and the CPU engine take.
#ifndef SGB_BASE_ATTENTION_H
#define SGB_BASE_ATTENTION_H

#include "base/problem.h"
#include "common/attention.h"

typedef struct {
    SgbAttentionArgs args; // without the workspace
    int32_t tier;
} SgbAttentionProblem;

#endif
