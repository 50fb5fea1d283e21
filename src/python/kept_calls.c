#include "kept_calls.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "torch_stack.h"

enum { MOST_TENSORS = 4, MOST_RANK = 6, MOST_WORDS = 96, MOST_ADDRESSES = 8, SLOTS = 512 };
enum { SMALL = 1 << 12 };   // elements, up to which a call on a CPU needs no watch for interrupts
enum { CPU = 0, BYTE = 0 }; // PyTorch's numbers of that device and that type

typedef void **Tensor; // an at::Tensor *

// PyTorch's stable C interface, and a few C++ functions that take and give only numbers and pointers.
#define TORCH_FUNCTIONS(X)                                                                                   \
    X(int32_t, is_defined, "aoti_torch_is_defined", Tensor, bool *)                                          \
    X(int32_t, data, "aoti_torch_get_data_ptr", Tensor, uint64_t *)                                          \
    X(int32_t, rank, "aoti_torch_get_dim", Tensor, int64_t *)                                                \
    X(int32_t, sizes, "aoti_torch_get_sizes", Tensor, int64_t **)                                            \
    X(int32_t, strides, "aoti_torch_get_strides", Tensor, int64_t **)                                        \
    X(int32_t, dtype, "aoti_torch_get_dtype", Tensor, int32_t *)                                             \
    X(int32_t, device, "aoti_torch_get_device_type", Tensor, int32_t *)                                      \
    X(int32_t, index, "aoti_torch_get_device_index", Tensor, int32_t *)                                      \
    X(size_t, element_size, "aoti_torch_dtype_element_size", int32_t)                                        \
    X(int32_t, empty, "aoti_torch_empty_strided", int64_t, const int64_t *, const int64_t *, int32_t,        \
      int32_t, int32_t, Tensor *)                                                                            \
    X(int32_t, undefined, "aoti_torch_new_uninitialized_tensor", Tensor *)                                   \
    X(int32_t, destroy, "aoti_torch_delete_tensor_object", Tensor)                                           \
    X(bool, grad_mode, "aoti_torch_grad_mode_is_enabled", void)                                              \
    X(bool, requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv", void *)                                  \
    X(Tensor, tangent, "_ZNK3c1010TensorImpl8_fw_gradEmRKN2at10TensorBaseE", void *, uint64_t, Tensor)       \
    X(int, threads, "_ZN2at15get_num_threadsEv", void)                                                       \
    X(void *, context, "_ZN2at13globalContextEv", void)                                                      \
    X(bool, flash, "_ZNK2at7Context19userEnabledFlashSDPEv", void *)                                         \
    X(bool, efficient, "_ZNK2at7Context26userEnabledMemEfficientSDPEv", void *)                              \
    X(bool, math, "_ZNK2at7Context18userEnabledMathSDPEv", void *)                                           \
    X(bool, cudnn, "_ZNK2at7Context19userEnabledCuDNNSDPEv", void *)

static struct {
#define DECLARE(Result, name, symbol, ...) Result (*name)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses)
    TORCH_FUNCTIONS(DECLARE)
    int32_t (*stream)(int32_t index, uint64_t *stream); // only in a build with CUDA
    bool (*has_names)(void *tensor);                    // only where there are named tensors
    SgbBoxed *python;
    uint64_t plain_keys;
} torch;

typedef struct {
    uint64_t address;
    int64_t rank, elements, sizes[MOST_RANK], strides[MOST_RANK];
    int32_t dtype, device, index;
} Layout;

// All that a kept call depends on, besides the addresses.
typedef struct {
    int count;
    uint64_t hash, words[MOST_WORDS];
} Key;

typedef struct {
    Key key;
    int count;
    Layout inputs[MOST_TENSORS];
} Call;

typedef struct {
    Key key;
    SgbBoxed *stock; // or else the rest
    SgbPlan *plan;
    SgbPool *pool;
    Layout result;
    int count;
    struct {
        size_t offset; // in the descriptor
        int input;     // or -1 for the result
    } addresses[MOST_ADDRESSES];
} Kept;

typedef struct {
    Kept *slots[SLOTS][2]; // the newer one is first
    uint64_t launches;
    SgbPlan *plan; // of the last of those
    SgbPool *pool;
    int arguments; // these two from sgb_keep_call()
    SgbBoxed *stock;
} Thread;

static atomic_uint_fast64_t generation;
static pthread_key_t ending;
static _Thread_local Thread *own;

static void discard(Kept *kept) {
    if (kept)
        sgb_plan_destroy(kept->plan);
    free(kept);
}

static void end_thread(void *ended) {
    Thread *thread = ended;
    for (int i = 0; i < 2 * SLOTS; i++)
        discard(thread->slots[i / 2][i % 2]);
    sgb_plan_destroy(thread->plan);
    free(thread);
    own = NULL;
}

static bool is_defined(Tensor tensor) {
    bool defined = false;
    return torch.is_defined(tensor, &defined) == 0 && defined;
}

static bool read_layout(Tensor tensor, Layout *l) {
    int64_t *sizes = NULL, *strides = NULL;
    if (torch.rank(tensor, &l->rank) || l->rank > MOST_RANK || torch.sizes(tensor, &sizes) ||
        torch.strides(tensor, &strides) || torch.dtype(tensor, &l->dtype) ||
        torch.device(tensor, &l->device) || torch.index(tensor, &l->index) || torch.data(tensor, &l->address))
        return false;
    l->elements = 1;
    for (int i = 0; i < l->rank; i++) {
        l->elements *= l->sizes[i] = sizes[i];
        l->strides[i] = strides[i];
    }
    return true;
}

static void add_word(Key *key, uint64_t word) {
    key->words[key->count++] = word;
    key->hash = (key->hash ^ word) * UINT64_C(0x9E3779B97F4A7C15);
}

// A kernel may read such a tensor as a number.
static bool is_number(const Layout *l) {
    return l->rank == 0 && l->device == CPU;
}

static int find_input(const Call *call, uint64_t address) {
    for (int i = 0; i < call->count; i++)
        if (call->inputs[i].address == address)
            return i;
    return -1;
}

static bool add_tensor(Call *call, Tensor tensor) {
    Layout *l = &call->inputs[call->count];
    uint64_t number = 0;
    if (call->count == MOST_TENSORS || (torch.has_names && torch.has_names(*tensor)) ||
        !read_layout(tensor, l) || (is_number(l) && !l->address))
        return false;
    const uint64_t autograd =
        (torch.requires_grad(*tensor) ? 1 : 0) | (is_defined(torch.tangent(*tensor, 0, tensor)) ? 2 : 0);
    const uint64_t fields[] = {(uint64_t)l->rank,
                               (uint64_t)l->dtype,
                               (uint64_t)l->device,
                               (uint8_t)l->index,
                               l->address % 16,
                               (uint8_t)find_input(call, l->address),
                               autograd,
                               0xFF};
    uint64_t packed = 0;
    for (size_t i = 0; i < SGB_COUNT(fields); i++)
        packed |= fields[i] << 8 * i;
    add_word(&call->key, packed);
    for (int i = 0; i < l->rank; i++) {
        add_word(&call->key, (uint64_t)l->sizes[i]);
        add_word(&call->key, (uint64_t)l->strides[i]);
    }
    if (is_number(l)) {
        memcpy(&number, sgb_pointer(l->address),
               (size_t)sgb_min((int64_t)torch.element_size(l->dtype), sizeof number));
        add_word(&call->key, number);
    }
    call->count++;
    return true;
}

// The attention back ends that are enabled decide the strides of its result.
static bool describe_call(const void *functor, uint64_t keys, const SgbStack *stack, Call *call) {
    void *context = torch.context();
    const bool switches[] = {torch.grad_mode(), torch.flash(context), torch.efficient(context),
                             torch.math(context), torch.cudnn(context)};
    uint64_t state = (uint64_t)torch.threads();
    for (size_t i = 0; i < SGB_COUNT(switches); i++)
        state = 2 * state + switches[i];
    call->count = call->key.count = 0;
    call->key.hash = 0;
    add_word(&call->key, generation);
    add_word(&call->key, (uintptr_t)functor);
    add_word(&call->key, keys);
    add_word(&call->key, state);
    for (SgbValue *value = stack->first; value < stack->end; value++) {
        if (call->key.count + 2 + 2 * MOST_RANK > MOST_WORDS)
            return false;
        add_word(&call->key, value->tag);
        if (value->tag != SGB_TENSOR_TAG || !is_defined(&value->payload))
            add_word(&call->key, (uintptr_t)value->payload);
        else if (!add_tensor(call, &value->payload))
            return false;
    }
    return true;
}

static Kept **slot_of(const Key *key) {
    return own->slots[(key->hash >> 40) % SLOTS];
}

static const Kept *find(const Key *key) {
    for (int i = 0; i < 2; i++) {
        const Kept *kept = slot_of(key)[i];
        if (kept && kept->key.count == key->count &&
            memcmp(kept->key.words, key->words, sizeof *key->words * (size_t)key->count) == 0)
            return kept;
    }
    return NULL;
}

static bool run_plan(const Kept *kept, const Call *call, Tensor result) {
    const SgbPlan *plan = kept->plan;
    const Layout *l = &kept->result;
    const int64_t bytes = (int64_t)plan->info.workspace_bytes, one = 1;
    max_align_t descriptor[SGB_COUNT(plan->descriptor)];
    SgbLaunch launch = {.size = sizeof launch, .workspace_bytes = (uint64_t)bytes};
    Tensor workspace = NULL;
    uint64_t out = 0;
    if (torch.data(result, &out) || (l->device != CPU && torch.stream(l->index, &launch.stream)) ||
        (bytes && torch.empty(1, &bytes, &one, BYTE, l->device, l->index, &workspace)))
        return false;
    launch.stream = launch.stream ? launch.stream : SGB_STREAM_LEGACY;
    memcpy(descriptor, plan->descriptor, plan->operation->descriptor->size);
    for (int i = 0; i < kept->count; i++) {
        const int input = kept->addresses[i].input;
        memcpy((char *)descriptor + kept->addresses[i].offset,
               input < 0 ? &out : &call->inputs[input].address, sizeof out);
    }
    SgbPool *const outer = sgb_pool;
    sgb_pool = kept->pool;
    const bool ran = (!workspace || torch.data(workspace, &launch.workspace) == 0) &&
                     sgb_plan_run_on(plan, descriptor, &launch) == SGB_OK;
    sgb_pool = outer;
    if (workspace)
        torch.destroy(workspace);
    return ran;
}

// After a failure the stack is as it was, and the Python kernel meets the same fault and names it.
static bool repeat(const Kept *kept, const Call *call, SgbStack *stack) {
    const Layout *l = &kept->result;
    Tensor result = NULL;
    if (torch.empty(l->rank, l->sizes, l->strides, l->dtype, l->device, l->index, &result))
        return false;
    const bool ran = run_plan(kept, call, result);
    own->launches += 2; // so a call that this one is part of is not kept
    for (Tensor holder = NULL; ran && stack->end > stack->first + 1; stack->end--)
        if (stack->end[-1].tag == SGB_TENSOR_TAG && torch.undefined(&holder) == 0) {
            *holder = stack->end[-1].payload;
            torch.destroy(holder);
        }
    if (ran) {
        void *const first = stack->first->payload;
        stack->first->payload = *result;
        *result = first;
    }
    torch.destroy(result);
    return ran;
}

// The launch must write the whole result and nothing else, and read only inputs.
static bool find_addresses(const Call *call, Kept *kept) {
    const SgbOutline *outline = &own->plan->outline;
    const SgbDescriptor *type = own->plan->operation->descriptor;
    for (const SgbRegion *r = outline->regions; r < outline->regions + outline->count; r++)
        if (outline->written[r - outline->regions] &&
            (r->base != kept->result.address || r->matrices * r->rows * r->columns != kept->result.elements))
            return false;
    for (size_t at = 0; at < type->size; at += sizeof(uint64_t)) {
        const uint64_t address =
            sgb_word_at(type->addresses, at) ? sgb_word_at(own->plan->descriptor, at) : 0;
        const int input = find_input(call, address);
        if (!address)
            continue;
        if (kept->count == MOST_ADDRESSES || (input < 0) != (address == kept->result.address))
            return false;
        kept->addresses[kept->count].offset = at;
        kept->addresses[kept->count++].input = input;
    }
    return outline->has_work;
}

// The result's type must be that of an input with dimensions. Otherwise it may depend on the default type, or
// on whether a number was given as a tensor.
static bool suits(const Call *call, const Layout *result) {
    bool typed = false, small = result->elements <= SMALL;
    for (const Layout *l = call->inputs; l < call->inputs + call->count; l++) {
        typed = typed || (l->rank && l->dtype == result->dtype);
        small = small && l->elements <= SMALL;
    }
    return typed && (result->device == CPU ? small : torch.stream != NULL);
}

static void keep(const Call *call, bool launched_once, SgbStack *stack) {
    Kept *kept = calloc(1, sizeof *kept), **slot = slot_of(&call->key);
    if (!kept)
        return;
    kept->key = call->key;
    kept->stock = own->stock;
    if (!kept->stock) {
        if (!(launched_once && own->plan && stack->end == stack->first + 1 &&
              stack->first->tag == SGB_TENSOR_TAG && read_layout(&stack->first->payload, &kept->result) &&
              suits(call, &kept->result) && find_addresses(call, kept))) {
            free(kept);
            return;
        }
        kept->plan = own->plan;
        kept->pool = own->pool;
        own->plan = NULL;
    }
    discard(slot[1]);
    slot[1] = slot[0];
    slot[0] = kept;
}

static void kernel(void *functor, const void *operation, uint64_t keys, SgbStack *stack) {
    Call call;
    if (!own && (own = calloc(1, sizeof *own)))
        pthread_setspecific(ending, own);
    if (!own) {
        torch.python(functor, operation, keys, stack);
        return;
    }
    const int arguments = (int)(stack->end - stack->first);
    const bool plain = !(keys & ~torch.plain_keys) && arguments && stack->first->tag == SGB_TENSOR_TAG &&
                       describe_call(functor, keys, stack, &call);
    const Kept *kept = plain ? find(&call.key) : NULL;
    if (kept && kept->stock) {
        kept->stock(functor, operation, keys, stack);
    } else if (!kept || !repeat(kept, &call, stack)) {
        const uint64_t before = own->launches;
        own->arguments = 0;
        torch.python(functor, operation, keys, stack);
        if (plain && !kept && own->arguments == arguments)
            keep(&call, own->launches == before + 1, stack);
        own->arguments = 0;
    }
}

uint64_t sgb_keeping_kernel(const char *path, uint64_t python, uint64_t plain_keys) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    bool found = library;
#define FIND(Result, name, symbol, ...) found = found && (*(void **)&torch.name = dlsym(library, symbol));
    TORCH_FUNCTIONS(FIND)
    if (!found || pthread_key_create(&ending, end_thread) != 0)
        return 0;
    *(void **)&torch.stream = dlsym(library, "aoti_torch_get_current_cuda_stream");
    *(void **)&torch.has_names = dlsym(library, "_ZN2at4impl9has_namesEPKN3c1010TensorImplE");
    torch.python =
        (SgbBoxed *)python; // NOLINT(performance-no-int-to-ptr): ctypes gives addresses as integers
    torch.plain_keys = plain_keys;
    pthread_atfork(NULL, NULL, sgb_forget_calls); // OpenMP's threads do not survive a fork
    return (uintptr_t)kernel;
}

void sgb_note_launch(SgbPlan *plan, SgbPool *pool) {
    sgb_plan_destroy(own ? own->plan : plan);
    if (own) {
        own->launches++;
        own->plan = plan;
        own->pool = pool;
    }
}

void sgb_keep_call(int arguments, uint64_t stock) {
    if (own) {
        own->arguments = arguments;
        own->stock = (SgbBoxed *)stock; // NOLINT(performance-no-int-to-ptr): likewise
    }
}

void sgb_forget_calls(void) {
    generation++;
}
