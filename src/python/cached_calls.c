#include "cached_calls.h"

#include <pthread.h>
#include <stdlib.h>

enum { SLOTS = 512 };
enum { SMALL = 1 << 12 }; // elements, up to which a call on a CPU needs no watch for interrupts

typedef struct {
    SgbCachedCall *slots[SLOTS][2]; // the newer one is first
    uint64_t launches;
    SgbPlan *plan; // of the last of those
    SgbPool *pool;
} Thread;

atomic_bool sgb_checks_calls;

static _Thread_local struct {
    bool waits;
    int count;
    SgbTensor results[SGB_MOST_RESULTS];
    uint_fast64_t generation; // a switch of the mode may change what the call gives
} aside;

static atomic_uint_fast64_t generation;
static pthread_key_t ending;
static _Thread_local Thread *own;

static void end_thread(void *ended) {
    Thread *thread = ended;
    for (int i = 0; i < 2 * SLOTS; i++)
        free(thread->slots[i / 2][i % 2]);
    sgb_plan_destroy(thread->plan);
    free(thread);
    own = NULL;
}

int sgb_start_caching_calls(void) {
    const int error = pthread_key_create(&ending, end_thread);
    // OpenMP's threads do not survive a fork.
    return error ? error : pthread_atfork(NULL, NULL, sgb_forget_calls);
}

void sgb_add_word(SgbTensorCall *call, uint64_t word) {
    SgbKey *key = &call->key;
    if (key->count < SGB_MOST_KEY_WORDS)
        key->words[key->count] = word;
    key->count++;
    key->hash = (key->hash ^ word) * UINT64_C(0x9E3779B97F4A7C15);
}

bool sgb_begin_call(SgbTensorCall *call, const void *callee) {
    if (!own && (own = calloc(1, sizeof *own)))
        pthread_setspecific(ending, own);
    if (!own)
        return false;
    call->count = call->key.count = 0;
    call->key.hash = 0;
    call->seeded = false;
    call->launches = own->launches;
    sgb_add_word(call, generation);
    sgb_add_word(call, (uintptr_t)callee);
    sgb_add_word(call, (uint64_t)sgb_torch.threads());
    return true;
}

static bool overlap(const SgbTensorLayout *a, const SgbTensorLayout *b) {
    return a->span && b->span && a->address < b->address + b->span && b->address < a->address + a->span;
}

bool sgb_add_tensor(SgbTensorCall *call, SgbTensor tensor) {
    SgbTensorLayout *l = &call->inputs[call->count];
    if (call->count == SGB_MOST_INPUTS || !sgb_read_layout(tensor, l))
        return false;
    uint64_t overlapped = 0, packed = 0, number = 0;
    for (int i = 0; i < call->count; i++)
        overlapped |= (uint64_t)overlap(l, &call->inputs[i]) << i;
    const uint64_t fields[] = {(uint64_t)l->rank, (uint64_t)l->dtype, (uint64_t)l->device,
                               (uint8_t)l->index, l->address % 16,    overlapped};
    for (size_t i = 0; i < SGB_COUNT(fields); i++)
        packed |= fields[i] << 8 * i;
    sgb_add_word(call, packed);
    for (int i = 0; i < l->rank; i++) {
        sgb_add_word(call, (uint64_t)l->sizes[i]);
        sgb_add_word(call, (uint64_t)l->strides[i]);
    }
    // An address inside two inputs may then be counted from either.
    for (int i = 0; i < call->count; i++)
        if (overlapped >> i & 1)
            sgb_add_word(call, l->address - call->inputs[i].address);
    if (l->rank == 0 && l->device == SGB_TORCH_CPU) { // Python may read it as a number
        if (l->span > sizeof number)
            return false;
        memcpy(&number, sgb_pointer(l->address), l->span);
        sgb_add_word(call, number);
        sgb_add_word(call, sgb_is_number(tensor, l->dtype));
    }
    call->count++;
    return true;
}

static SgbCachedCall **slot_of(const SgbKey *key) {
    return own->slots[(key->hash >> 40) % SLOTS];
}

SgbCachedCall *sgb_find_call(const SgbTensorCall *call) {
    const SgbKey *key = &call->key;
    for (int i = 0; i < 2; i++) {
        SgbCachedCall *cached = slot_of(key)[i];
        if (cached && cached->key.count == key->count &&
            memcmp(cached->key.words, key->words, sizeof *key->words * (size_t)key->count) == 0)
            return cached;
    }
    return NULL;
}

static const SgbTensorLayout *layout_of(const SgbTensorCall *call, const SgbResults *results, int tensor) {
    return tensor < call->count ? &call->inputs[tensor] : &results->layouts[tensor - call->count];
}

// Among the inputs and then the results, or -1.
static int find_tensor(const SgbTensorCall *call, const SgbResults *results, uint64_t address) {
    for (int i = 0; i < call->count + results->count; i++)
        if (address - layout_of(call, results, i)->address < layout_of(call, results, i)->span)
            return i;
    return -1;
}

// Whether the results are new tensors, and the launch wrote all of them and nothing else.
static bool wrote_results(const SgbTensorCall *call, const SgbResults *results) {
    const SgbOutline *outline = &own->plan->outline;
    int64_t unwritten = 0;
    for (int i = 0; i < results->count; i++) {
        const SgbTensorLayout *l = &results->layouts[i];
        unwritten += l->elements * (int64_t)sgb_torch.element_size(l->dtype);
        for (int other = 0; other < call->count + i; other++)
            if (overlap(l, layout_of(call, results, other)))
                return false;
    }
    for (int i = 0; i < outline->count; i++) {
        const SgbRegion *r = &outline->regions[i];
        if (outline->written[i] && find_tensor(call, results, r->base) < call->count)
            return false;
        unwritten -= outline->written[i] ? r->matrices * r->rows * r->columns * r->element_bytes : 0;
    }
    return outline->has_work && unwritten == 0;
}

static bool suits_device(const SgbTensorCall *call, const SgbResults *results) {
    if (results->layouts[0].device != SGB_TORCH_CPU)
        return sgb_torch.stream != NULL;
    for (int i = 0; i < call->count + results->count; i++)
        if (layout_of(call, results, i)->elements > SMALL)
            return false;
    return true;
}

// False if one lies in a temporary.
static bool find_addresses(const SgbTensorCall *call, SgbCachedCall *cached) {
    const SgbDescriptor *type = cached->plan.operation->descriptor;
    for (size_t at = 0; at < type->size; at += sizeof(uint64_t)) {
        const uint64_t address =
            sgb_word_at(type->addresses, at) ? sgb_word_at(cached->plan.descriptor, at) : 0;
        if (!address)
            continue;
        const int tensor = find_tensor(call, &cached->results, address);
        if (tensor < 0 || cached->count == SGB_MOST_ADDRESSES)
            return false;
        cached->addresses[cached->count].offset = at;
        cached->addresses[cached->count].tensor = tensor;
        cached->addresses[cached->count++].distance =
            address - layout_of(call, &cached->results, tensor)->address;
    }
    return true;
}

// False unless just one of the descriptor's words is the seed.
static bool find_seed(uint64_t seed, SgbCachedCall *cached) {
    int matches = 0;
    for (size_t at = 0; at < cached->plan.operation->descriptor->size; at += sizeof seed)
        if (sgb_word_at(cached->plan.descriptor, at) == seed) {
            cached->seed_offset = at;
            matches++;
        }
    return matches == 1;
}

bool sgb_cache_call(const SgbTensorCall *call, const SgbResults *results) {
    const bool repeats = results->stock || (own->launches == call->launches + 1 && own->plan &&
                                            wrote_results(call, results) && suits_device(call, results));
    SgbCachedCall *cached =
        repeats && call->key.count <= SGB_MOST_KEY_WORDS ? calloc(1, sizeof *cached) : NULL;
    if (!cached)
        return false;
    cached->key = call->key;
    cached->results = *results;
    if (!results->stock) {
        cached->plan = *own->plan;
        cached->pool = own->pool;
        if (!find_addresses(call, cached) || (call->seeded && !find_seed(call->seed, cached))) {
            free(cached);
            return false;
        }
    }
    SgbCachedCall **slot = slot_of(&call->key);
    free(slot[1]);
    slot[1] = slot[0];
    slot[0] = cached;
    return true;
}

// `bases` has the addresses of the inputs and then of the results.
static bool run_plan(const SgbCachedCall *cached, const uint64_t *bases) {
    const SgbTensorLayout *l = &cached->results.layouts[0];
    const int64_t bytes = (int64_t)cached->plan.info.workspace_bytes, one = 1;
    max_align_t descriptor[SGB_COUNT(cached->plan.descriptor)];
    SgbLaunch launch = {.size = sizeof launch, .workspace_bytes = (uint64_t)bytes};
    SgbTensor workspace = NULL;
    if ((l->device != SGB_TORCH_CPU && sgb_torch.stream(l->index, &launch.stream)) ||
        (bytes && sgb_torch.empty(1, &bytes, &one, SGB_TORCH_BYTE, l->device, l->index, &workspace)))
        return false;
    launch.stream = launch.stream ? launch.stream : SGB_STREAM_LEGACY;
    memcpy(descriptor, cached->plan.descriptor, cached->plan.operation->descriptor->size);
    for (int i = 0; i < cached->count; i++) {
        const uint64_t address = bases[cached->addresses[i].tensor] + cached->addresses[i].distance;
        memcpy((char *)descriptor + cached->addresses[i].offset, &address, sizeof address);
    }
    SgbPlan *plan = malloc(sizeof *plan);
    SgbPool *const outer = sgb_pool;
    sgb_pool = cached->pool;
    const bool ran = plan && (!workspace || sgb_torch.data(workspace, &launch.workspace) == 0) &&
                     sgb_plan_prepare_like(plan, &cached->plan, descriptor) == SGB_OK &&
                     sgb_plan_run(plan, &launch) == SGB_OK;
    sgb_pool = outer;
    if (ran) {
        plan->info = cached->plan.info;
        sgb_note_launch(plan, cached->pool);
    } else {
        free(plan);
    }
    if (workspace)
        sgb_torch.destroy(workspace);
    return ran;
}

bool sgb_repeat(SgbCachedCall *cached, const SgbTensorCall *call, SgbTensor *results) {
    uint64_t bases[SGB_MOST_INPUTS + SGB_MOST_RESULTS];
    int made = 0;
    bool ready = true;
    for (int i = 0; i < call->count; i++)
        bases[i] = call->inputs[i].address;
    while (ready && made < cached->results.count) {
        const SgbTensorLayout *l = &cached->results.layouts[made];
        ready = sgb_torch.empty(l->rank, l->sizes, l->strides, l->dtype, l->device, l->index,
                                &results[made]) == 0;
        if (ready) {
            ready = sgb_torch.data(results[made], &bases[call->count + made]) == 0;
            made++;
        }
    }
    if (cached->seed_offset)
        memcpy((char *)cached->plan.descriptor + cached->seed_offset, &call->seed, sizeof call->seed);
    if (ready && run_plan(cached, bases))
        return true;
    while (made > 0)
        sgb_torch.destroy(results[--made]);
    return false;
}

void sgb_repeat_aside(SgbCachedCall *cached, const SgbTensorCall *call) {
    aside.generation = generation;
    aside.count = cached->results.stock ? 0 : cached->results.count;
    aside.waits = cached->results.stock || sgb_repeat(cached, call, aside.results);
}

int sgb_take_repeated(SgbTensor *results) {
    if (!aside.waits)
        return -1;
    aside.waits = false;
    if (aside.generation != generation) {
        for (int i = 0; i < aside.count; i++)
            sgb_torch.destroy(aside.results[i]);
        return -1;
    }
    memcpy(results, aside.results, sizeof aside.results);
    return aside.count;
}

void sgb_note_launch(SgbPlan *plan, SgbPool *pool) {
    sgb_plan_destroy(own ? own->plan : plan);
    if (own) {
        own->launches++;
        own->plan = plan;
        own->pool = pool;
    }
}

void sgb_forget_calls(void) {
    generation++;
}
