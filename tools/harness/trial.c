#include "harness/trial.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"

// All ones is a NaN in every type, and not the one that the library writes.
enum { GUARD_BYTES = 256, POISON = 0xFF };

Trial trial_of_kind(int kind, int64_t m, int64_t n, int64_t k, uint32_t flags) {
    static const int TYPES[KINDS] = {SGB_F32, SGB_BF16, SGB_F16, SGB_BF16, SGB_F16};
    const int type = TYPES[kind % KINDS], tier = kind % KINDS < 3 ? SGB_TIER_SCALAR : SGB_TIER_TENSOR;
    return (Trial){{.m = m, .n = n, .k = k, .dtype = type, .out_dtype = type, .tier = tier, .flags = flags},
                   .seed = 100 * (uint64_t)kind};
}

Trial trial_of_dw(int kind, int64_t layer_m, int64_t layer_k, int64_t layer_n) {
    Trial trial = trial_of_kind(kind, layer_k, layer_n, layer_m, SGB_TRANSPOSE_A);
    trial.product.segment = SGB_GRADIENT_SEGMENT;
    trial.product.out_dtype = SGB_F32;
    trial.addend = ADDEND_IN_PLACE;
    return trial;
}

LayerEntry *layer_entry(int operation, int tier) {
    static LayerEntry *const ENTRIES[][3] = {{sgb_forward, sgb_backward_dw, sgb_backward_dx},
                                             {sgb_forward_tc, sgb_backward_dw_tc, sgb_backward_dx_tc}};
    return ENTRIES[tier][operation];
}

void trial_vary(Trial *trial, uint64_t *random) {
    SgbProduct *p = &trial->product;
    trial->seed = random_bits(random);
    trial->values =
        random_one_in(random, 2) ? VALUES_ORDINARY : (Values)random_between(random, 0, VALUES_KINDS - 1);
    trial->addend = (Addend)random_between(random, ADDEND_NONE, ADDEND_IN_PLACE);
    p->segment = random_one_in(random, 3) ? 64 << random_between(random, 0, 2) : 0;
    p->out_dtype = random_one_in(random, 8) ? (int32_t)random_between(random, SGB_BF16, SGB_F16) : p->dtype;
    if (p->segment || random_one_in(random, 3))
        p->out_dtype = SGB_F32;
    p->c_dtype = random_one_in(random, 2) ? SGB_F32 : p->dtype;
    p->c_shape =
        random_one_in(random, 2) ? SGB_ADDEND_ROW : (int32_t)random_between(random, 0, SGB_ADDEND_COLUMN);
    p->batch = random_one_in(random, 4) ? random_between(random, 2, 3) : 0;
    for (int part = PART_A; part < PARTS; part++)
        trial->repeats[part] = random_one_in(random, 4);
    if (random_one_in(random, 3)) {
        static const float SCALES[] = {1.0F, 1.0F, -0.75F, 1.3F, 0x1p-20F, 3.0F, -1.0F, 0.0F};
        p->flags |= SGB_SCALED;
        p->alpha = SCALES[random_between(random, 0, 6)];
        p->beta = SCALES[random_between(random, 0, 7)];
    }
}

void trial_scatter(Trial *trial, bool aligned, uint64_t *random) {
    trial->aligned_rows = aligned;
    for (int part = 0; part < PARTS; part++) {
        const int step = aligned ? 8 : 1 << random_between(random, 0, 2);
        trial->padding[part] = step * (int)random_between(random, 0, 2);
        trial->offset[part] = step * (int)random_between(random, 0, 3);
    }
}

// A part as it takes part in the product.
typedef struct {
    int type;
    int64_t rows, columns;
    bool transposed, filled;
    int64_t *ld, *stride;
} Shape;

static void lay_out(const Trial *trial, int part, Shape shape, Buffer *buffer) {
    const int size = sgb_type_size(shape.type);
    const int64_t matrices = trial->repeats[part] && part != PART_OUT ? 1 : sgb_max(trial->product.batch, 1);
    const int64_t rows = shape.transposed ? shape.columns : shape.rows,
                  length = shape.transposed ? shape.rows : shape.columns;
    const bool is_column = part == PART_C && trial->product.c_shape == SGB_ADDEND_COLUMN;
    const int64_t ld =
        is_column ? 1 : sgb_round_up(length, trial->aligned_rows ? 8 : 1) + trial->padding[part];
    const int64_t stride = rows * ld + trial->padding[part];
    *shape.ld = ld;
    *shape.stride = matrices > 1 ? stride : 0;
    buffer->start = GUARD_BYTES + (size_t)trial->offset[part] * (size_t)size;
    // An input ends with its last element, where a memory checker sees a read past it.
    buffer->bytes = buffer->start +
                    (size_t)(sgb_max((matrices - 1) * stride + (rows - 1) * ld + length, 0) * size) +
                    (part == PART_OUT ? GUARD_BYTES : 0);
    buffer->host = must_allocate(buffer->bytes, 1);
    memset(buffer->host, POISON, buffer->bytes);

    const bool is_addend = part == PART_OUT || part == PART_C;
    const int64_t first_row =
        part == PART_B || (part == PART_C && trial->product.c_shape == SGB_ADDEND_ROW) ? 0 : trial->first_row;
    for (int64_t matrix = 0; shape.filled && matrix < matrices; matrix++)
        for (int64_t i = 0; i < rows; i++)
            for (int64_t j = 0; j < length; j++) {
                const uint64_t row = (uint64_t)(first_row + (shape.transposed ? j : i)),
                               column = (uint64_t)(shape.transposed ? i : j);
                store_value(shape.type,
                            (uintptr_t)buffer->host + buffer->start +
                                (uint64_t)((matrix * stride + i * ld + j) * size),
                            trial->values, is_addend,
                            trial->seed + (uint64_t)(matrix * PARTS + (is_addend ? PART_C : part)),
                            row << 32 | column);
            }
}

static SgbProduct placed(const Staged *staged, const uint64_t bases[PARTS]) {
    SgbProduct p = staged->product;
    p.out = bases[PART_OUT] + staged->parts[PART_OUT].start;
    p.a = bases[PART_A] + staged->parts[PART_A].start;
    p.b = bases[PART_B] + staged->parts[PART_B].start;
    p.c = staged->trial.addend == ADDEND_APART ? bases[PART_C] + staged->parts[PART_C].start : 0;
    if (staged->trial.addend == ADDEND_IN_PLACE) {
        p.c = p.out;
        p.c_dtype = p.out_dtype;
        p.c_shape = SGB_ADDEND_MATRIX;
        p.ldc = p.ldout;
        p.c_stride = p.out_stride;
    }
    return p;
}

static SgbBiasGradient as_gradient(const SgbProduct *p) {
    return (SgbBiasGradient){
        sizeof(SgbBiasGradient), p->out, p->b, p->k, p->n, p->ldb, p->dtype, 0, p->force};
}

static int32_t run(const SgbEngine *engine, const Trial *trial, const SgbProduct *product,
                   const SgbLaunch *launch) {
    const SgbBiasGradient gradient = as_gradient(product);
    return trial->bias_gradient ? sgb_bias_gradient(engine, &gradient, launch)
                                : sgb_product(engine, product, launch);
}

static void lay_out_all(Staged *staged) {
    Trial *trial = &staged->trial;
    SgbProduct *p = &trial->product;
    if (trial->bias_gradient) {
        *p = (SgbProduct){.m = 1, .n = p->n, .k = p->k, .dtype = p->dtype};
        trial->addend = ADDEND_IN_PLACE;
    }
    p->size = sizeof *p;
    const bool apart = trial->addend == ADDEND_APART;
    const Shape shapes[PARTS] = {
        {p->out_dtype, p->m, p->n, false, trial->addend == ADDEND_IN_PLACE, &p->ldout, &p->out_stride},
        {p->dtype, p->m, p->k, p->flags & SGB_TRANSPOSE_A, true, &p->lda, &p->a_stride},
        {p->dtype, p->k, p->n, p->flags & SGB_TRANSPOSE_B, true, &p->ldb, &p->b_stride},
        {p->c_dtype, !apart || p->c_shape == SGB_ADDEND_ROW ? 1 : p->m,
         p->c_shape == SGB_ADDEND_COLUMN ? 1 : p->n, false, apart, &p->ldc, &p->c_stride}};
    for (int part = 0; part < PARTS; part++)
        lay_out(trial, part, shapes[part], &staged->parts[part]);
    staged->product = *p;
}

Staged trial_stage(const Trial *trial, const SgbEngine *engine, const SgbEngine *reference) {
    Staged staged = {.trial = *trial, .engine = engine, .launch.size = sizeof staged.launch};
    uint64_t hosts[PARTS], devices[PARTS];
    lay_out_all(&staged);
    for (int part = 0; part < PARTS; part++) {
        Buffer *buffer = &staged.parts[part];
        must(sgb_alloc(engine, buffer->bytes, &buffer->device));
        must(sgb_upload(engine, buffer->device, buffer->host, buffer->bytes));
        hosts[part] = (uintptr_t)buffer->host;
        devices[part] = buffer->device;
    }
    const Buffer *out = &staged.parts[PART_OUT];
    staged.got = must_allocate(out->bytes, 1);
    staged.expected = memcpy(must_allocate(out->bytes, 1), out->host, out->bytes);
    hosts[PART_OUT] = (uintptr_t)staged.expected;
    SgbProduct on_host = placed(&staged, hosts);
    on_host.force = NULL;
    if (reference)
        must(run(reference, &staged.trial, &on_host, NULL));
    staged.product = placed(&staged, devices);
    return staged;
}

void trial_free(Staged *staged) {
    for (int part = 0; part < PARTS; part++) {
        must(sgb_free(staged->engine, staged->parts[part].device));
        free(staged->parts[part].host);
    }
    must(sgb_free(staged->engine, staged->launch.workspace));
    free(staged->expected);
    free(staged->got);
}

int32_t trial_plan(Staged *staged, SgbPlanInfo *info) {
    const SgbBiasGradient gradient = as_gradient(&staged->product);
    SgbPlan *plan = NULL;
    const int32_t status = staged->trial.bias_gradient
                               ? sgb_bias_gradient_plan(staged->engine, &gradient, &plan)
                               : sgb_product_plan(staged->engine, &staged->product, &plan);
    if (status != SGB_OK)
        return status;
    info->size = sizeof *info;
    must(sgb_plan_info(plan, info));
    sgb_plan_destroy(plan);

    SgbLaunch *launch = &staged->launch;
    void *poison = memset(must_allocate(info->workspace_bytes, 1), POISON, info->workspace_bytes);
    must(sgb_free(staged->engine, launch->workspace));
    must(sgb_alloc(staged->engine, info->workspace_bytes, &launch->workspace));
    must(sgb_upload(staged->engine, launch->workspace, poison, info->workspace_bytes));
    launch->workspace_bytes = info->workspace_bytes;
    free(poison);
    return SGB_OK;
}

void trial_reset(const Staged *staged) {
    const Buffer *out = &staged->parts[PART_OUT];
    must(sgb_upload(staged->engine, out->device, out->host, out->bytes));
}

int32_t trial_enqueue(const Staged *staged, const SgbLaunch *launch) {
    return run(staged->engine, &staged->trial, &staged->product, launch);
}

static void describe(const Staged *staged, const char *how) {
    const Trial *t = &staged->trial;
    const SgbProduct *p = &staged->product;
    fprintf(stderr,
            "\n%s: %s %s, tier %d, m %" PRId64 " n %" PRId64 " k %" PRId64 " batch %" PRId64
            " segment %" PRId64 " flags %u, ld %" PRId64 " %" PRId64 " %" PRId64
            ", offsets %d %d %d, %s out, addend %d shape %d, values %d, seed %" PRIu64 "\n",
            how, type_name(p->dtype), t->bias_gradient ? "bias gradient" : "product", p->tier, p->m, p->n,
            p->k, p->batch, p->segment, p->flags, p->ldout, p->lda, p->ldb, t->offset[PART_OUT],
            t->offset[PART_A], t->offset[PART_B], type_name(p->out_dtype), t->addend, p->c_shape, t->values,
            t->seed);
}

void trial_fetch(const Staged *staged) {
    const Buffer *out = &staged->parts[PART_OUT];
    const int32_t status = sgb_download(staged->engine, staged->got, out->device, out->bytes);
    if (status != SGB_OK)
        describe(staged, staged->product.force ? staged->product.force : "failed");
    must(status);
}

bool trial_matches(const Staged *staged, const char *how) {
    const Buffer *out = &staged->parts[PART_OUT];
    trial_fetch(staged);
    if (memcmp(staged->got, staged->expected, out->bytes) == 0)
        return true;
    const int type = staged->product.out_dtype;
    const size_t size = (size_t)sgb_type_size(type);
    size_t first = 0, differing = 0;
    for (size_t at = 0; at < out->bytes; at += size)
        if (memcmp(staged->got + at, staged->expected + at, size) != 0 && differing++ == 0)
            first = at;
    const int64_t element = ((int64_t)first - (int64_t)out->start) / (int64_t)size,
                  ld = sgb_max(staged->product.ldout, 1);
    describe(staged, how);
    fprintf(stderr,
            "  %zu elements differ; at row %" PRId64 ", column %" PRId64 " is 0x%" PRIX32
            " and should be 0x%" PRIX32 "\n",
            differing, element / ld, element % ld, element_bits(type, staged->got + first),
            element_bits(type, staged->expected + first));
    return false;
}

bool trial_passes(const Staged *staged, const SgbLaunch *launch, const char *how) {
    trial_reset(staged);
    const int32_t status = trial_enqueue(staged, launch);
    if (status != SGB_OK)
        describe(staged, how);
    must(status);
    return trial_matches(staged, how);
}

const void *trial_row(const Staged *staged, int64_t matrix, int64_t row) {
    const SgbProduct *p = &staged->product;
    return staged->got + staged->parts[PART_OUT].start +
           (matrix * p->out_stride + row * p->ldout) * sgb_type_size(p->out_dtype);
}

void trial_hash(const Staged *staged, SgbHash *hash) {
    const SgbProduct *p = &staged->product;
    for (int64_t matrix = 0; matrix < sgb_max(p->batch, 1); matrix++)
        for (int64_t row = 0; row < p->m; row++)
            sgb_hash_add(hash, trial_row(staged, matrix, row), (size_t)(p->n * sgb_type_size(p->out_dtype)));
}
