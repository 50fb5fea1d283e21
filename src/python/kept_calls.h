// Repeats an operator's call without Python. The first call with given types, shapes, strides and numbers
// runs the Python kernel. If that says so, its one launch is kept as a plan, or PyTorch's kernel is noted in
// its place.
#ifndef SGB_PYTHON_KEPT_CALLS_H
#define SGB_PYTHON_KEPT_CALLS_H

#include "base/parallel.h"
#include "runtime/plan.h"

// Gives the address of a boxed kernel that goes before `python`, or 0 if the PyTorch at `path` lacks a
// function. Calls with dispatch keys other than `plain_keys` are never kept.
uint64_t sgb_keeping_kernel(const char *path, uint64_t python, uint64_t plain_keys);

// Takes over the plan that this thread has just run.
void sgb_note_launch(SgbPlan *plan, SgbPool *pool);

// Marks the call that is returning on this thread, which has that many arguments, as one to keep. Its
// arguments must be tensors or own no memory. Unless `stock` is 0, that boxed kernel gives its result.
void sgb_keep_call(int arguments, uint64_t stock);

// Of every thread.
void sgb_forget_calls(void);

#endif
