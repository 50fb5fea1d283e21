#include "workload.h"

#include <stdlib.h>

#include "base/sizes.h"
#include "harness/values.h"

enum {
    POOL = 4194301, // a prime, so that no two rows of a matrix are alike
    SAMPLES = 24,
    A_START = 0,
    B_START = 1500007,
    C_START = 3000017,
    ROTATING_ROWS = 128,
    ROTATING_BYTES = 400000000,
    WHOLLY_CHECKED_TERMS = 100000000
};

// Element i of a buffer is element (start + i) mod POOL of its type's pool.
typedef struct {
    char *host;
    uint64_t device;
} Pool;

static Pool pools[3];

static const Pool *pool_of(const SgbEngine *engine, int type) {
    Pool *pool = &pools[type];
    const uint64_t size = (uint64_t)sgb_type_size(type);
    if (pool->host)
        return pool;
    pool->host = must_allocate(POOL, size);
    for (uint64_t i = 0; i < POOL; i++)
        store_value(type, (uintptr_t)pool->host + i * size, VALUES_ORDINARY, false, 1, i);
    must(sgb_alloc(engine, POOL * size, &pool->device));
    must(sgb_upload(engine, pool->device, pool->host, POOL * size));
    return pool;
}

void workload_release_pools(const SgbEngine *engine) {
    for (size_t i = 0; i < SGB_COUNT(pools); i++) {
        must(sgb_free(engine, pools[i].device));
        free(pools[i].host);
        pools[i] = (Pool){0};
    }
}

void workload_fill(const SgbEngine *engine, uint64_t to, int type, int64_t count, int64_t start) {
    const int size = sgb_type_size(type);
    for (int64_t done = 0, length; done < count; done += length, start = 0) {
        length = sgb_min(count - done, POOL - start);
        CUDA(cuMemcpyDtoDAsync, to + (uint64_t)(done * size),
             pool_of(engine, type)->device + (uint64_t)(start * size), (size_t)(length * size),
             sgb_engine_stream(engine));
    }
}

static uint64_t allocate(const SgbEngine *engine, int type, int64_t count) {
    uint64_t address = 0;
    must(sgb_alloc(engine, (uint64_t)(count * sgb_type_size(type)), &address));
    return address;
}

// All of them, or the two ends and a seeded sample.
static int64_t *sample(int64_t size, bool all, int64_t *count) {
    uint64_t random = (uint64_t)size;
    *count = all ? size : sgb_min(size, SAMPLES);
    int64_t *indices = must_allocate((size_t)*count, sizeof *indices);
    for (int64_t i = 0; i < *count; i++)
        indices[i] = *count == size || i == 0 ? i : i == 1 ? size - 1 : random_between(&random, 0, size - 1);
    return indices;
}

// An operand's sampled rows of A or columns of B, each contiguous.
static char *gather(const Workload *w, const int64_t *indices, int64_t count, int64_t index_stride,
                    int64_t term_stride, int64_t start) {
    const int size = sgb_type_size(w->product.dtype);
    const char *pool = pool_of(w->engine, w->product.dtype)->host;
    char *gathered = must_allocate((size_t)(count * w->product.k), (size_t)size), *to = gathered;
    for (int64_t i = 0; i < count; i++)
        for (int64_t term = 0; term < w->product.k; term++, to += size)
            memcpy(to, pool + (start + indices[i] * index_stride + term * term_stride) % POOL * size,
                   (size_t)size);
    return gathered;
}

static void compute_expected(Workload *w, const SgbEngine *reference) {
    const SgbProduct *p = &w->product;
    const bool all = sgb_times(p->m * p->n, p->k) <= WHOLLY_CHECKED_TERMS;
    const bool transposes_a = p->flags & SGB_TRANSPOSE_A, transposes_b = p->flags & SGB_TRANSPOSE_B;
    w->rows = sample(p->m, all, &w->row_count);
    w->columns = sample(p->n, all, &w->column_count);
    char *a = gather(w, w->rows, w->row_count, transposes_a ? 1 : p->k, transposes_a ? p->m : 1, A_START);
    char *b =
        gather(w, w->columns, w->column_count, transposes_b ? p->k : 1, transposes_b ? 1 : p->n, B_START);
    float *out = w->expected = must_allocate((size_t)(w->row_count * w->column_count), sizeof *out);
    for (int64_t i = 0; p->c && i < w->row_count; i++)
        for (int64_t j = 0; j < w->column_count; j++)
            out[i * w->column_count + j] = ((const float *)pool_of(w->engine, SGB_F32)
                                                ->host)[(C_START + w->rows[i] * p->n + w->columns[j]) % POOL];
    const SgbProduct small = {.size = sizeof small,
                              .out = (uintptr_t)out,
                              .a = (uintptr_t)a,
                              .b = (uintptr_t)b,
                              .c = p->c ? (uintptr_t)out : 0,
                              .m = w->row_count,
                              .n = w->column_count,
                              .k = p->k,
                              .segment = p->segment,
                              .dtype = p->dtype,
                              .out_dtype = p->out_dtype,
                              .tier = p->tier,
                              .flags = SGB_TRANSPOSE_B};
    must(sgb_product(reference, &small, NULL));
    free(a);
    free(b);
}

int64_t workload_copies(const Case *of, int64_t bytes) {
    const bool rotates = of->m <= ROTATING_ROWS && of->op != SGB_BACKWARD_DW && !of->host_time;
    return rotates ? sgb_min(sgb_ceil_div(ROTATING_BYTES, bytes), 2000) : 1;
}

void *workload_sample(const Workload *w, bool columns, uint64_t matrix, int64_t row_bytes) {
    const int64_t count = columns ? w->column_count : w->row_count, *indices = columns ? w->columns : w->rows;
    char *rows = must_allocate((size_t)count, (size_t)row_bytes);
    for (int64_t i = 0, run; i < count; i += run) {
        for (run = 1; i + run < count && indices[i + run] == indices[i] + run;)
            run++;
        must(sgb_download(w->engine, rows + i * row_bytes, matrix + (uint64_t)(indices[i] * row_bytes),
                          (uint64_t)(run * row_bytes)));
    }
    return rows;
}

Workload workload_create(const SgbEngine *engine, const SgbEngine *reference, const Case *of, int dtype) {
    Workload w = {engine, of, {.size = sizeof w.product}};
    SgbProduct *p = &w.product;
    must(sgb_layer_product(of->op, of->tier, &(SgbGemm){.m = of->m, .k = of->k, .n = of->n, .dtype = dtype},
                           p));
    p->flags |= of->nk ? SGB_TRANSPOSE_B : 0;
    p->force = of->force;
    const int64_t weights = sgb_round_up(p->k * p->n, 128);
    w.weight_stride = weights * sgb_type_size(dtype);
    w.weight_copies = workload_copies(of, w.weight_stride);
    p->a = allocate(engine, dtype, p->m * p->k);
    p->b = allocate(engine, dtype, weights * w.weight_copies);
    p->out = allocate(engine, p->out_dtype, p->m * p->n);
    p->c = of->op == SGB_BACKWARD_DW ? p->out : 0;
    workload_fill(engine, p->a, dtype, p->m * p->k, A_START);
    workload_fill(engine, p->b, dtype, weights * w.weight_copies, B_START);
    compute_expected(&w, reference);
    return w;
}

void workload_free(Workload *w) {
    must(sgb_free(w->engine, w->product.a));
    must(sgb_free(w->engine, w->product.b));
    must(sgb_free(w->engine, w->product.out));
    free(w->rows);
    free(w->columns);
    free(w->expected);
}

SgbProduct workload_call(const Workload *w, int64_t i) {
    SgbProduct product = w->product;
    product.b += (uint64_t)(i % w->weight_copies * w->weight_stride);
    return product;
}

void workload_reset(const Workload *w) {
    const SgbProduct *p = &w->product;
    if (p->c)
        workload_fill(w->engine, p->out, SGB_F32, p->m * p->n, C_START);
    else
        CUDA(cuMemsetD8Async, p->out, 0xFF, (size_t)(p->m * p->n * sgb_type_size(p->out_dtype)),
             sgb_engine_stream(w->engine));
}

bool workload_is_right(const Workload *w, bool exactly) {
    const SgbProduct *p = &w->product;
    const int size = sgb_type_size(p->out_dtype);
    char *row = must_allocate((size_t)p->n, (size_t)size);
    const char *expected = w->expected;
    double error = 0, norm = 0;
    bool equal = true;
    for (int64_t i = 0; i < w->row_count; i++) {
        must(sgb_download(w->engine, row, p->out + (uint64_t)(w->rows[i] * p->n * size),
                          (uint64_t)(p->n * size)));
        for (int64_t j = 0; j < w->column_count; j++, expected += size) {
            const char *got = row + w->columns[j] * size;
            const double right = sgb_load(p->out_dtype, (uintptr_t)expected),
                         off = sgb_load(p->out_dtype, (uintptr_t)got) - right;
            equal = equal && memcmp(got, expected, (size_t)size) == 0;
            error += off * off;
            norm += right * right;
        }
    }
    free(row);
    // TF32 would be off by about 3e-4.
    const double tolerance = p->dtype == SGB_F32 ? 5e-5 : 1e-2;
    return exactly ? equal : error <= tolerance * tolerance * norm;
}
