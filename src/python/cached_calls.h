// Repeats a call without Python. The first call with given types, shapes, strides and numbers runs in Python.
// If that made one launch, which wrote its results and read only its inputs, the plan is cached.
#ifndef SGB_PYTHON_CACHED_CALLS_H
#define SGB_PYTHON_CACHED_CALLS_H

#include <stdatomic.h>

#include "base/parallel.h"
#include "runtime/plan.h"
#include "torch_library.h"
#include "torch_stack.h"

enum { SGB_MOST_KEY_WORDS = 192, SGB_MOST_INPUTS = 12, SGB_MOST_RESULTS = 5, SGB_MOST_ADDRESSES = 24 };

// All that a cached call depends on, besides the addresses.
typedef struct {
    int count; // which may pass the room for words. Such a call is not cached.
    uint64_t hash, words[SGB_MOST_KEY_WORDS];
} SgbKey;

typedef struct {
    SgbKey key;
    uint64_t launches; // of its thread, before it
    bool seeded;
    uint64_t seed; // which is no part of the key
    int count;
    SgbTensorLayout inputs[SGB_MOST_INPUTS];
} SgbTensorCall;

// What a call gave.
typedef struct {
    SgbBoxed *stock; // PyTorch's own kernel gave it, and the rest is unused
    void *container; // for the caller: what held the tensors
    int count;
    SgbTensorLayout layouts[SGB_MOST_RESULTS];
} SgbResults;

typedef struct {
    SgbKey key;
    SgbResults results;
    SgbPlan plan;
    SgbPool *pool;
    size_t seed_offset; // in the descriptor, or 0
    int count;
    struct {
        size_t offset; // in the descriptor
        int tensor;    // among the inputs, and then the results
        uint64_t distance;
    } addresses[SGB_MOST_ADDRESSES];
} SgbCachedCall;

// Call it once, after sgb_find_torch() and before the rest. Gives 0 or an errno.
int sgb_start_caching_calls(void);

// These describe a call. After a false it cannot be cached.
bool sgb_begin_call(SgbTensorCall *call, const void *callee);
void sgb_add_word(SgbTensorCall *call, uint64_t word);
bool sgb_add_tensor(SgbTensorCall *call, SgbTensor tensor);

// Among this thread's, or NULL.
SgbCachedCall *sgb_find_call(const SgbTensorCall *call);

// Caches the call that has just run in Python, if it can be repeated.
bool sgb_cache_call(const SgbTensorCall *call, const SgbResults *results);

// Gives new tensors, and notes the launch. After a false, run Python, which meets the same fault and names
// it.
bool sgb_repeat(SgbCachedCall *cached, const SgbTensorCall *call, SgbTensor *results);

// While it is set, Python runs every call. One that is cached is repeated aside first, for Python to compare.
extern atomic_bool sgb_checks_calls;

void sgb_repeat_aside(SgbCachedCall *cached, const SgbTensorCall *call);

// Hands over what this thread repeated aside, and gives the number of tensors. That is 0 for a call that was
// left to PyTorch's own kernel, and -1 if there was no call since the mode was last switched.
int sgb_take_repeated(SgbTensor *results);

// Takes over the plan that this thread has just run. With NULL, no call that is under way will be cached.
void sgb_note_launch(SgbPlan *plan, SgbPool *pool);

// Of every thread.
void sgb_forget_calls(void);

#endif
