#include "cached_operators.h"

#include "cached_calls.h"

static SgbBoxed *python_kernel;
static uint64_t plain;

static _Thread_local struct {
    int arguments;
    SgbBoxed *stock;
} marked;

// The attention back ends that are enabled decide the strides of its result.
static bool describe(SgbTensorCall *call, const void *functor, uint64_t keys, const SgbStack *stack) {
    const SgbTorch *torch = &sgb_torch;
    if (keys & ~plain || stack->end == stack->first || stack->first->tag != SGB_TENSOR_TAG ||
        !sgb_begin_call(call, functor))
        return false;
    void *context = torch->context();
    const bool switches[] = {torch->grad_mode(), torch->flash(context), torch->efficient(context),
                             torch->math(context), torch->cudnn(context)};
    uint64_t state = 0;
    for (size_t i = 0; i < SGB_COUNT(switches); i++)
        state = 2 * state + switches[i];
    sgb_add_word(call, keys);
    sgb_add_word(call, state);
    for (SgbValue *value = stack->first; value < stack->end; value++) {
        SgbTensor tensor = &value->payload;
        if (value->tag != SGB_TENSOR_TAG || !sgb_is_defined(tensor)) {
            sgb_add_word(call, value->tag);
            sgb_add_word(call, (uintptr_t)value->payload);
            continue;
        }
        const bool has_tangent = sgb_is_defined(torch->tangent(*tensor, 0, tensor));
        sgb_add_word(call, UINT64_MAX - (torch->requires_grad(*tensor) ? 1 : 0) - (has_tangent ? 2 : 0));
        if (!sgb_add_tensor(call, tensor))
            return false;
    }
    return true;
}

// Leaves the result alone on the stack.
static bool repeat(SgbCachedCall *cached, const SgbTensorCall *call, SgbStack *stack) {
    SgbTensor result = NULL;
    if (!sgb_repeat(cached, call, &result))
        return false;
    for (SgbTensor holder = NULL; stack->end > stack->first + 1; stack->end--)
        if (stack->end[-1].tag == SGB_TENSOR_TAG && sgb_torch.undefined(&holder) == 0) {
            *holder = stack->end[-1].payload;
            sgb_torch.destroy(holder);
        }
    void *const first = stack->first->payload;
    stack->first->payload = *result;
    *result = first;
    sgb_torch.destroy(result);
    return true;
}

// The result's type must be that of an input with dimensions. Otherwise it may depend on the default type, or
// on whether a number was given as a tensor.
static bool read_result(const SgbTensorCall *call, SgbStack *stack, SgbTensorLayout *result) {
    if (stack->end != stack->first + 1 || stack->first->tag != SGB_TENSOR_TAG ||
        !sgb_read_layout(&stack->first->payload, result))
        return false;
    for (const SgbTensorLayout *l = call->inputs; l < call->inputs + call->count; l++)
        if (l->rank && l->dtype == result->dtype)
            return true;
    return false;
}

static void kernel(void *functor, const void *operation, uint64_t keys, SgbStack *stack) {
    SgbTensorCall call;
    const int arguments = (int)(stack->end - stack->first);
    const bool described = describe(&call, functor, keys, stack);
    SgbCachedCall *cached = described ? sgb_find_call(&call) : NULL;
    if (cached && sgb_checks_calls) {
        sgb_repeat_aside(cached, &call);
        python_kernel(functor, operation, keys, stack);
        return;
    }
    if (cached && cached->results.stock) {
        cached->results.stock(functor, operation, keys, stack);
        return;
    }
    bool has_plan = cached && repeat(cached, &call, stack);
    if (!has_plan) {
        marked.arguments = 0;
        python_kernel(functor, operation, keys, stack);
        if (described && !cached && marked.arguments == arguments) {
            SgbResults results = {.stock = marked.stock, .count = 1};
            has_plan = (results.stock || read_result(&call, stack, results.layouts)) &&
                       sgb_cache_call(&call, &results) && !results.stock;
        }
        marked.arguments = 0;
    }
    if (has_plan) // a call that this one is part of may go on to change the result
        sgb_note_launch(NULL, NULL);
}

uint64_t sgb_caching_kernel(uint64_t python, uint64_t plain_keys) {
    python_kernel =
        (SgbBoxed *)python; // NOLINT(performance-no-int-to-ptr): ctypes gives addresses as integers
    plain = plain_keys;
    return (uintptr_t)kernel;
}

void sgb_mark_for_caching(int arguments, uint64_t stock) {
    marked.arguments = arguments;
    marked.stock = (SgbBoxed *)stock; // NOLINT(performance-no-int-to-ptr): likewise
}
