// The planner of attention.
#ifndef SGB_PLAN_ATTENTION_H
#define SGB_PLAN_ATTENTION_H

#include "ops/attention/attention.h"
#include "runtime/steps.h"

extern const SgbFamily sgb_attention_family;

// They take an SgbAttentionProblem.
void sgb_plan_attention(SgbSink *sink, const void *problem);
void sgb_plan_attention_backward(SgbSink *sink, const void *problem);

#endif
