#include "harness/case.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

// All ones is a NaN in every type, and not the one that the library writes.
enum { GUARD_BYTES = 256, POISON = 0xFF };

// A prime, so that no two rows of a matrix are alike.
enum { POOL = 4194301 };

static void set_word(void *descriptor, size_t offset, uint64_t word) {
    memcpy((char *)descriptor + offset, &word, sizeof word);
}

void *case_start(Case *c, const char *operation, const void *descriptor) {
    *c = (Case){c->hollow,    sgb_find_operation(operation), must_allocate(1, sizeof(Descriptor)), .rows = 1,
                .columns = 1, .info.size = sizeof c->info,   .launch.size = sizeof c->launch};
    if (!c->operation)
        die("there is no operation %s", operation);
    memcpy(c->descriptor, descriptor, c->operation->descriptor->size);
    set_word(c->descriptor, 0, c->operation->descriptor->size);
    return c->descriptor;
}

void case_describe(Case *c, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(c->about, sizeof c->about, format, arguments);
    va_end(arguments);
}

static size_t offset_of(const Case *c, const void *field) {
    return (size_t)((const char *)field - (const char *)c->descriptor);
}

// An input ends with its last element, where a memory checker sees a read past it.
static void *add(Case *c, const char *name, const void *field, int64_t length, int offset, bool written) {
    const size_t start = GUARD_BYTES + (size_t)offset,
                 bytes = start + (size_t)length + (written ? GUARD_BYTES : 0);
    if (c->count == SGB_MOST_REGIONS ||
        !sgb_word_at(c->operation->descriptor->addresses, offset_of(c, field)))
        die("%s is one buffer too many, or is not among the addresses of %s", name,
            c->operation->descriptor->name);
    Buffer *buffer = &c->buffers[c->count++];
    *buffer = (Buffer){name,
                       offset_of(c, field),
                       bytes,
                       start,
                       (size_t)length,
                       must_allocate(c->hollow ? start : bytes, 1),
                       .written = written};
    if (!c->hollow)
        memset(buffer->first, POISON, bytes);
    return buffer->first + start;
}

void *case_input(Case *c, const char *name, const void *field, int64_t bytes, int offset) {
    return add(c, name, field, bytes, offset, false);
}

void *case_output(Case *c, const char *name, const void *field, int64_t bytes, int offset) {
    return add(c, name, field, bytes, offset, true);
}

Buffer *case_buffer(const Case *c, const void *field) {
    for (const Buffer *b = c->buffers; b < c->buffers + c->count; b++) {
        if (b->field == offset_of(c, field))
            return (Buffer *)b;
    }
    die("sgb_%s has no buffer at byte %zu of its descriptor", c->operation->name, offset_of(c, field));
}

double case_bytes(const Case *c) {
    double bytes = 0;
    for (const Buffer *b = c->buffers; b < c->buffers + c->count; b++)
        bytes += (double)b->length;
    return bytes;
}

int64_t span_bytes(int64_t rows, int64_t length, int64_t pitch, int size) {
    return rows && length ? ((rows - 1) * pitch + length) * size : 0;
}

void fill_matrix(const Case *c, void *to, int type, int64_t rows, int64_t length, int64_t pitch, Values kind,
                 uint64_t seed) {
    for (int64_t i = 0; i < rows && !c->hollow; i++)
        for (int64_t j = 0; j < length; j++)
            store_value(type, (uintptr_t)to + (uint64_t)((i * pitch + j) * sgb_type_size(type)), kind, false,
                        seed, (uint64_t)(i << 32 | j));
}

void fill_wide(const Case *c, void *to, int type, int64_t count, Values kind, uint64_t seed) {
    fill_matrix(c, to, type, type != SGB_F64, count, 0, kind, seed);
    for (int64_t i = 0; type == SGB_F64 && i < count && !c->hollow; i++)
        ((double *)to)[i] = random_double(kind, seed, (uint64_t)i);
}

void fill_bytes(const Case *c, void *to, int64_t count, uint64_t seed) {
    for (int64_t i = 0; i < count && !c->hollow; i += 8) {
        const uint64_t bits = random_bits(&seed);
        memcpy((char *)to + i, &bits, (size_t)sgb_min(8, count - i));
    }
}

void fill_quickly(const Case *c, void *to, int type, int64_t count, uint64_t seed) {
    static char *pools[SGB_F16 + 1];
    const int size = sgb_type_size(type);
    if (c->hollow)
        return;
    if (!pools[type]) {
        pools[type] = must_allocate(POOL, (size_t)size);
        fill_matrix(c, pools[type], type, 1, POOL, 0, VALUES_ORDINARY, 1);
    }
    for (int64_t done = 0, start = random_between(&seed, 0, POOL - 1), length; done < count;
         done += length, start = 0) {
        length = sgb_min(count - done, POOL - start);
        memcpy((char *)to + done * size, pools[type] + start * size, (size_t)(length * size));
    }
}

bool case_force(const Case *c, const char *name) {
    const size_t at = c->operation->descriptor->force_at;
    if (at)
        set_word(c->descriptor, at, (uintptr_t)name);
    return at != 0;
}

Descriptor case_at(const Case *c, const uint64_t *firsts) {
    Descriptor placed;
    memcpy(&placed, c->descriptor, sizeof placed);
    for (int i = 0; i < c->count; i++)
        set_word(&placed, c->buffers[i].field, firsts[i]);
    if (c->alias)
        set_word(&placed, c->alias, sgb_word_at(&placed, c->aliased));
    return placed;
}

Descriptor case_elsewhere(const Case *c, bool aligned) {
    uint64_t firsts[SGB_MOST_REGIONS];
    for (int i = 0; i < c->count; i++)
        firsts[i] = (((uint64_t)i + 1) << 44) + (aligned ? 0 : c->buffers[i].start);
    return case_at(c, firsts);
}

void case_expect(Case *c, const SgbEngine *reference, const Window *window) {
    uint64_t firsts[SGB_MOST_REGIONS];
    for (int i = 0; i < c->count; i++) {
        Buffer *b = &c->buffers[i];
        if (b->written && !b->expected)
            b->expected = memcpy(must_allocate(b->bytes, 1), b->first, b->bytes);
        firsts[i] = (uintptr_t)(b->written ? b->expected : b->first) + b->start;
    }
    Descriptor placed = case_at(c, firsts);
    if (c->operation->descriptor->force_at)
        set_word(&placed, c->operation->descriptor->force_at, 0);
    if (window)
        c->narrow(&placed, *window);
    if (sgb_operation_run(c->operation, reference, &placed, NULL) != SGB_OK)
        die("sgb_%s, %s: %s", c->operation->name, c->about, sgb_last_error());
}

void case_stage(Case *c, const SgbEngine *engine, const SgbEngine *reference) {
    uint64_t firsts[SGB_MOST_REGIONS];
    c->engine = engine;
    for (int i = 0; i < c->count; i++) {
        Buffer *b = &c->buffers[i];
        b->got = b->written ? must_allocate(b->bytes, 1) : NULL;
        if (!b->on_host) {
            must(sgb_alloc(engine, b->bytes, &b->device));
            must(sgb_upload(engine, b->device, b->first, b->bytes));
        }
        firsts[i] = (b->on_host ? (uintptr_t)b->first : b->device) + b->start;
    }
    const Descriptor placed = case_at(c, firsts);
    memcpy(c->descriptor, &placed, sizeof placed);
    if (reference)
        case_expect(c, reference, NULL);
}

static void drop_plan(Case *c) {
    sgb_plan_destroy(c->plan);
    if (c->launch.workspace)
        must(sgb_free(c->engine, c->launch.workspace));
    c->plan = NULL;
    c->launch = (SgbLaunch){.size = sizeof c->launch};
}

static void unstage(Case *c) {
    drop_plan(c);
    for (Buffer *b = c->buffers; b < c->buffers + c->count; b++) {
        if (b->device)
            must(sgb_free(c->engine, b->device));
        free(b->expected);
        free(b->got);
        b->expected = b->got = NULL;
        b->device = 0;
    }
    c->engine = NULL;
}

void case_advance(Case *c, const SgbEngine *engine) {
    if (c->hollow)
        return;
    case_stage(c, engine, NULL);
    must(case_enqueue(c, NULL));
    case_fetch(c);
    for (const Buffer *b = c->buffers; b < c->buffers + c->count; b++) {
        if (b->written)
            memcpy(b->first, b->got, b->bytes);
    }
    unstage(c);
}

int32_t case_plan(Case *c) {
    drop_plan(c);
    SGB_TRY(sgb_operation_plan(c->operation, c->engine, c->descriptor, &c->plan));
    must(sgb_plan_info(c->plan, &c->info));
    const uint64_t bytes = c->launch.workspace_bytes = c->info.workspace_bytes;
    void *poison = memset(must_allocate(bytes, 1), POISON, bytes);
    must(sgb_alloc(c->engine, bytes, &c->launch.workspace));
    must(sgb_upload(c->engine, c->launch.workspace, poison, bytes));
    free(poison);
    return SGB_OK;
}

void case_reset(const Case *c) {
    for (const Buffer *b = c->buffers; b < c->buffers + c->count; b++)
        must(sgb_upload(c->engine, b->device, b->first, b->written ? b->bytes : 0));
}

int32_t case_enqueue(const Case *c, const SgbLaunch *launch) {
    return sgb_operation_run(c->operation, c->engine, c->descriptor, launch);
}

void case_fetch(const Case *c) {
    for (const Buffer *b = c->buffers; b < c->buffers + c->count; b++) {
        if (b->written && sgb_download(c->engine, b->got, b->device, b->bytes) != SGB_OK)
            die("%s, %s: %s", c->info.kernel, c->about, sgb_last_error());
    }
}

bool case_matches(const Case *c, const char *how) {
    case_fetch(c);
    for (const Buffer *b = c->buffers; b < c->buffers + c->count; b++) {
        if (!b->written || memcmp(b->got, b->expected, b->bytes) == 0)
            continue;
        size_t first = 0, differing = 0;
        for (size_t at = 0; at < b->bytes; at++)
            if (b->got[at] != b->expected[at] && differing++ == 0)
                first = at;
        fprintf(stderr,
                "\nsgb_%s, %s, %s: %s\n  %zu of the %zu bytes of %s differ; byte %td is 0x%02X and should be "
                "0x%02X\n",
                c->operation->name, *c->info.kernel ? c->info.kernel : "unplanned", how, c->about, differing,
                b->length, b->name, (ptrdiff_t)(first - b->start), b->got[first], b->expected[first]);
        return false;
    }
    return true;
}

bool case_passes(const Case *c, const SgbLaunch *launch, const char *how) {
    case_reset(c);
    if (case_enqueue(c, launch) != SGB_OK)
        die("sgb_%s, %s: %s: %s", c->operation->name, how, c->about, sgb_last_error());
    return case_matches(c, how);
}

void case_hash(const Case *c, SgbHash *hash) {
    for (const Buffer *b = c->buffers; b < c->buffers + c->count; b++) {
        if (b->written && !b->opaque)
            sgb_hash_add(hash, b->got + b->start, b->length);
    }
}

void case_free(Case *c) {
    unstage(c);
    for (const Buffer *b = c->buffers; b < c->buffers + c->count; b++)
        free(b->first);
    free(c->descriptor);
    *c = (Case){c->hollow};
}
