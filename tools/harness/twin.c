#include "harness/twin.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"

enum { GUARD_BYTES = 256, POISON = 0xFF };

static unsigned char *poisoned(size_t bytes) {
    return memset(must_allocate(bytes, 1), POISON, bytes);
}

// An input ends with its last element, where a memory checker sees a read past it.
static void *add(Twin *twin, const char *name, uint64_t *field, int64_t length, int offset, bool written) {
    const size_t start = GUARD_BYTES + (size_t)offset,
                 bytes = start + (size_t)length + (written ? GUARD_BYTES : 0);
    TwinBuffer *buffer = &twin->buffers[twin->count++];
    *buffer = (TwinBuffer){
        name,  NULL,  poisoned(bytes), written ? poisoned(bytes) : NULL, written ? poisoned(bytes) : NULL,
        bytes, start, (size_t)length};
    buffer->field = field;
    return buffer->first + start;
}

void *twin_input(Twin *twin, const char *name, uint64_t *field, int64_t bytes, int offset) {
    return add(twin, name, field, bytes, offset, false);
}

void *twin_output(Twin *twin, const char *name, uint64_t *field, int64_t bytes, int offset) {
    return add(twin, name, field, bytes, offset, true);
}

int64_t span_bytes(int64_t rows, int64_t length, int64_t pitch, int size) {
    return rows && length ? ((rows - 1) * pitch + length) * size : 0;
}

void fill_matrix(void *to, int type, int64_t rows, int64_t length, int64_t pitch, Values kind,
                 uint64_t seed) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < length; j++)
            store_value(type, (uintptr_t)to + (uint64_t)((i * pitch + j) * sgb_type_size(type)), kind, false,
                        seed, (uint64_t)(i << 32 | j));
}

void fill_bytes(void *to, int64_t count, uint64_t seed) {
    for (int64_t i = 0; i < count; i += 8) {
        const uint64_t bits = random_bits(&seed);
        memcpy((char *)to + i, &bits, (size_t)sgb_min(8, count - i));
    }
}

void twin_expect(Twin *twin, const SgbEngine *reference) {
    SgbPlan *plan = NULL;
    for (TwinBuffer *b = twin->buffers; b < twin->buffers + twin->count; b++)
        *b->field = (uintptr_t)(b->expected ? memcpy(b->expected, b->first, b->bytes) : b->first) + b->start;
    must(twin->plan(reference, twin->descriptor, &plan));
    must(sgb_plan_run(plan, NULL));
    sgb_plan_destroy(plan);
}

static void place(Twin *twin, const SgbEngine *engine) {
    for (TwinBuffer *b = twin->buffers; b < twin->buffers + twin->count; b++) {
        if (!twin->engine)
            must(sgb_alloc(engine, b->bytes, &b->device));
        if (!twin->engine || b->got)
            must(sgb_upload(engine, b->device, b->first, b->bytes));
        *b->field = b->device + b->start;
    }
    twin->engine = engine;
}

static int32_t launch_plan(const Twin *twin, const SgbPlan *plan, TwinWay way, SgbLaunch *launch) {
    const CuHandle stream = sgb_engine_stream(twin->engine);
    if (way == TWIN_REPLAYED && stream) {
        graph_begin(stream);
        const int32_t status = sgb_plan_run(plan, launch);
        const CuHandle graph = graph_end(stream);
        CUDA(cuGraphLaunch, graph, stream);
        must(sgb_engine_synchronize(twin->engine));
        CUDA(cuGraphExecDestroy, graph);
        return status;
    }
    launch->stream = way == TWIN_PLANNED ? 0 : SGB_STREAM_LEGACY; // where there is no scratch
    return sgb_plan_run(plan, launch);
}

int32_t twin_run(Twin *twin, const SgbEngine *engine, TwinWay way) {
    SgbPlan *plan = NULL;
    place(twin, engine);
    int32_t status = twin->plan(engine, twin->descriptor, &plan);
    if (status != SGB_OK)
        return status;
    twin->info.size = sizeof twin->info;
    must(sgb_plan_info(plan, &twin->info));
    SgbLaunch launch = {
        sizeof launch,
        .workspace_bytes = way == TWIN_BARE ? 0 : twin->info.workspace_bytes / (way == TWIN_CRAMPED ? 3 : 1)};
    void *poison = poisoned(launch.workspace_bytes);
    must(sgb_alloc(engine, launch.workspace_bytes, &launch.workspace));
    must(sgb_upload(engine, launch.workspace, poison, launch.workspace_bytes));
    free(poison);
    status = launch_plan(twin, plan, way, &launch);
    if (sgb_context_synchronize(engine) != SGB_OK)
        die("%s, %s: %s", twin->info.kernel, twin->about, sgb_last_error());
    for (TwinBuffer *b = twin->buffers; b < twin->buffers + twin->count; b++)
        must(sgb_download(engine, b->got, b->device, b->got ? b->bytes : 0));
    must(sgb_free(engine, launch.workspace));
    sgb_plan_destroy(plan);
    return status;
}

bool twin_matches(const Twin *twin) {
    for (const TwinBuffer *b = twin->buffers; b < twin->buffers + twin->count; b++) {
        if (!b->got || memcmp(b->got, b->expected, b->bytes) == 0)
            continue;
        size_t first = 0, differing = 0;
        for (size_t at = 0; at < b->bytes; at++)
            if (b->got[at] != b->expected[at] && differing++ == 0)
                first = at;
        fprintf(stderr,
                "\n%s, %s:\n  %zu of the %zu bytes of %s differ; byte %td is 0x%02X and should be 0x%02X\n",
                twin->info.kernel, twin->about, differing, b->length, b->name, (ptrdiff_t)(first - b->start),
                b->got[first], b->expected[first]);
        return false;
    }
    return true;
}

const void *twin_result(const Twin *twin, const uint64_t *field) {
    for (const TwinBuffer *b = twin->buffers; b < twin->buffers + twin->count; b++)
        if (b->field == field && b->got)
            return b->got + b->start;
    die("%s has no such output", twin->about);
}

void twin_hash(const Twin *twin, SgbHash *hash) {
    for (const TwinBuffer *b = twin->buffers; b < twin->buffers + twin->count; b++)
        if (b->got)
            sgb_hash_add(hash, b->got + b->start, b->length);
}

void twin_free(Twin *twin) {
    for (TwinBuffer *b = twin->buffers; b < twin->buffers + twin->count; b++) {
        if (twin->engine)
            must(sgb_free(twin->engine, b->device));
        free(b->first);
        free(b->expected);
        free(b->got);
    }
    twin->count = 0;
    twin->engine = NULL;
}
