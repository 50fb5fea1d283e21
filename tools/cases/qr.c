// The cases of QR.
#include <stdlib.h>

#include "harness/cublas.h"
#include "harness/race.h"

// `skew` elements lie after each column and each matrix.
typedef struct {
    int64_t m, n, batch;
    int dtype, skew;
    Values values;
    uint64_t seed;
} Sample;

// Where a descriptor has a batch's address, leading dimension and stride.
typedef struct {
    const char *name;
    uint64_t *field;
    int64_t *ld, *stride;
} Fields;

enum { READ = 1, WRITTEN = 2, SMALL = 4 };

// SMALL values keep reflectors that no factorisation made from blowing up.
static void add(Case *c, const Sample *s, Fields fields, int64_t rows, int64_t columns, int use) {
    const int size = s->dtype == SGB_F64 ? 8 : 4;
    const int64_t ld = rows + s->skew, stride = ld * columns + s->skew;
    const int64_t bytes = span_bytes(s->batch, span_bytes(columns, rows, ld, 1), stride, size);
    const uint64_t seed = s->seed + (uint64_t)c->count;
    char *first =
        (use & WRITTEN ? case_output : case_input)(c, fields.name, fields.field, bytes, size * s->skew);
    *fields.ld = ld;
    *fields.stride = stride;
    case_describe(c, "%d of %d x %d %s, skew %d, values %d", (int)s->batch, (int)s->m, (int)s->n,
                  type_name(s->dtype), s->skew, s->values);
    for (int64_t i = 0; use & READ && !c->hollow && i < s->batch * columns * rows; i++) {
        void *at = first + (i / rows / columns * stride + i / rows % columns * ld + i % rows) * size;
        const Values values = use & SMALL && s->values < VALUES_SPECIAL ? VALUES_ORDINARY : s->values;
        if (size == 8)
            *(double *)at = random_double(values, seed, (uint64_t)i);
        else
            store_value(SGB_F32, (uintptr_t)at, values, true, seed, (uint64_t)i);
        if (use & SMALL && size == 8)
            *(double *)at /= 16;
        else if (use & SMALL)
            *(float *)at /= 16;
    }
}

// A window's rows are matrices of the batch.
static void narrow_factor(void *descriptor, Window w) {
    SgbQrFactor *f = descriptor;
    const int64_t size = f->dtype == SGB_F64 ? 8 : 4;
    f->a += (uint64_t)(w.row * f->a_stride * size);
    f->tau += (uint64_t)(w.row * f->tau_stride * size);
    f->batch = w.rows;
}

static void factor_case(Case *c, const Sample *s, int use) {
    SgbQrFactor *f = case_start(c, "qr_factor",
                                &(SgbQrFactor){.m = s->m, .n = s->n, .batch = s->batch, .dtype = s->dtype});
    add(c, s, (Fields){"a", &f->a, &f->lda, &f->a_stride}, s->m, s->n, use);
    add(c, s, (Fields){"tau", &f->tau, &(int64_t){0}, &f->tau_stride}, sgb_min(s->m, s->n), 1, WRITTEN);
    c->narrow = narrow_factor;
    c->rows = s->batch;
}

static void apply_case(Case *c, const Sample *s, uint32_t flags) {
    const int64_t order = flags & SGB_QR_RIGHT ? s->n : s->m,
                  reflectors = sgb_min(order, s->seed % 2 ? 70 : (int64_t)(s->seed % 200));
    SgbQrApply *a = case_start(c, "qr_apply",
                               &(SgbQrApply){.m = s->m,
                                             .n = s->n,
                                             .reflectors = reflectors,
                                             .batch = s->batch,
                                             .dtype = s->dtype,
                                             .flags = flags});
    add(c, s, (Fields){"c", &a->c, &a->ldc, &a->c_stride}, s->m, s->n, READ | WRITTEN);
    add(c, s, (Fields){"a", &a->a, &a->lda, &a->a_stride}, order, reflectors, READ | SMALL);
    add(c, s, (Fields){"tau", &a->tau, &(int64_t){0}, &a->tau_stride}, reflectors, 1, READ | SMALL);
}

static void materialize_case(Case *c, const Sample *s, bool full) {
    const int64_t k = sgb_min(s->m, s->n);
    SgbQrMaterialize *m = case_start(
        c, "qr_materialize",
        &(SgbQrMaterialize){.m = s->m, .n = s->n, .batch = s->batch, .dtype = s->dtype, .full = full});
    add(c, s, (Fields){"a", &m->a, &m->lda, &m->a_stride}, s->m, s->n, READ | SMALL);
    add(c, s, (Fields){"tau", &m->tau, &(int64_t){0}, &m->tau_stride}, k, 1, READ | SMALL);
    add(c, s, (Fields){"q", &m->q, &m->ldq, &m->q_stride}, s->m, full ? s->m : k, WRITTEN);
    add(c, s, (Fields){"r", &m->r, &m->ldr, &m->r_stride}, k, s->n, WRITTEN);
}

// Each sample has three indices, one for each call. `variation` picks their options.
enum { CALLS = 3 };

static bool one_of_three(Case *c, const Draw *draw, const Sample *s, int variation) {
    if (draw->index % CALLS == 0)
        factor_case(c, s, READ | WRITTEN);
    else if (draw->index % CALLS == 1)
        apply_case(c, s, (uint32_t)variation % (sgb_max(s->m, s->n) > 5000 ? 2 : 4));
    else
        materialize_case(c, s, variation % 3 == 0 && s->m < 400);
    return true;
}

// Either side of each change of method, every size of team, and panels that leave shared memory or registers.
static const int64_t EDGES[][3] = {{32, 32, 1000}, {33, 31, 5},    {3, 2, 20000}, {9, 9, 2500},
                                   {128, 128, 3},  {129, 129, 2},  {64, 64, 300}, {128, 300, 2},
                                   {161, 400, 2},  {1024, 32, 3},  {1025, 33, 2}, {2100, 130, 1},
                                   {40000, 8, 1},  {20000, 35, 1}, {512, 512, 1}, {513, 40, 3},
                                   {4100, 37, 1},  {8192, 9, 2},   {8193, 9, 1},  {520, 36, 270}};

static bool make_edges(Case *c, Draw *draw) {
    const int i = draw->index / CALLS;
    const int64_t *sizes = EDGES[i / 2];
    const Sample s = {sizes[0],
                      sizes[1],
                      sizes[2],
                      i % 2 ? SGB_F64 : SGB_F32,
                      i / 2 % 3,
                      VALUES_ORDINARY,
                      random_bits(&draw->random)};
    return one_of_three(c, draw, &s, i / 2);
}

static bool make_random(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    const int i = draw->index / CALLS;
    Sample s = {.dtype = i % 2 ? SGB_F64 : SGB_F32, .skew = i / 2 % 3};
    s.m = random_size(random, draw->small ? 8 : 9);
    s.n = random_size(random, draw->small ? 6 : 8);
    s.batch = random_size(random, 3);
    s.values = random_values(random);
    s.seed = random_bits(random);
    return one_of_three(c, draw, &s, i / 2);
}

enum { DIGESTED_SAMPLES = 8 * VALUES_KINDS };

// One more factorisation follows the samples.
static bool make_digested(Case *c, Draw *draw) {
    static const int64_t SIDES[][2] = {{5, 9}, {70, 40}, {140, 45}, {1100, 3}};
    const int i = draw->index / CALLS;
    const Sample s = i == DIGESTED_SAMPLES
                         ? (Sample){1100, 40, 1, SGB_F32}
                         : (Sample){SIDES[i % 4][0], SIDES[i % 4][1],    2, i / 4 % 2 ? SGB_F64 : SGB_F32, 0,
                                    (Values)(i / 8), 2 * (uint64_t)i + 1};
    return one_of_three(c, draw, &s, i + i / 4);
}

// K is the batch.
static const Shape SHAPES[] = {
    {32, 1024, 32}, {64, 256, 64}, {128, 64, 128}, {512, 16, 512}, {1024, 64, 32}, {512, 640, 512}, {0}};

// Both sides work in place, so each call of either first copies the matrices.
static bool make_timed(Case *c, Draw *draw) {
    const Shape s = draw->shape;
    const int dtype = draw->row->dtype;
    const int64_t k = sgb_min(s.m, s.n), count = s.m * s.k * s.n;
    factor_case(c, &(Sample){s.m, s.n, s.k, dtype}, WRITTEN);
    Buffer *a = &c->buffers[0];
    void *first = a->first + a->start;
    fill_quickly(c, first, SGB_F32, count, 1);
    for (int64_t i = count - 1; dtype == SGB_F64 && !c->hollow && i >= 0; i--) {
        const double wide = sgb_load(SGB_F32, (uintptr_t)first + 4 * (uint64_t)i);
        memcpy((char *)first + 8 * i, &wide, sizeof wide);
    }
    a->consumed = true;
    c->label = (Label){"factor",
                       dtype,
                       SGB_TIER_SCALAR,
                       s.m,
                       s.k,
                       s.n,
                       false,
                       2.0 * (double)s.k * (double)(k * k) * ((double)sgb_max(s.m, s.n) - (double)k / 3),
                       2.0 * (double)a->length};
    return true;
}

// The matrices' addresses, and then tau's, on the GPU.
typedef struct {
    const SgbEngine *engine;
    uint64_t addresses;
} Batch;

static void enqueue_cublas(void *own, const void *descriptor, CuHandle stream) {
    const SgbQrFactor *f = descriptor;
    const uint64_t addresses = ((Batch *)own)->addresses;
    cublas_factor(f, addresses, addresses + 8 * (uint64_t)f->batch, stream);
}

static void release_batch(void *own) {
    Batch *batch = own;
    must(sgb_free(batch->engine, batch->addresses));
    free(batch);
}

static void enter_cublas(Race *race, const Case *c, const Draw *draw) {
    const SgbQrFactor *whole = c->descriptor;
    const size_t count = (size_t)whole->batch;
    (void)draw;
    if (!cublas_can_factor())
        return;
    uint64_t *addresses = must_allocate(2 * count, sizeof *addresses);
    Batch *batch = must_allocate(1, sizeof *batch);
    for (size_t i = 0; i < count; i++) {
        SgbQrFactor one = *whole;
        narrow_factor(&one, (Window){(int64_t)i, 1});
        addresses[i] = one.a;
        addresses[count + i] = one.tau;
    }
    batch->engine = c->engine;
    must(sgb_alloc(c->engine, 2 * count * sizeof *addresses, &batch->addresses));
    must(sgb_upload(c->engine, batch->addresses, addresses, 2 * count * sizeof *addresses));
    free(addresses);
    race_enter_baseline(
        race, (Baseline){"cuBLAS", enqueue_cublas, release_batch, batch, {whole->dtype, 1e-2, true}});
}

const Row qr_rows[] = {
    {"each method's edges", EACH_VARIANT, make_edges, CALLS * 2 * SGB_COUNT(EDGES)},
    {"random shapes", EACH_VARIANT, make_random, CALLS * 120, 37},
    {"digest", DIGESTED, make_digested, CALLS *DIGESTED_SAMPLES + 1},
    {"qr", TIMED, make_timed, 1, .dtype = SGB_F32, .shapes = SHAPES, .enter_rivals = enter_cublas},
    {"qr", TIMED, make_timed, 1, .dtype = SGB_F64, .shapes = SHAPES, .enter_rivals = enter_cublas},
    {NULL}};
