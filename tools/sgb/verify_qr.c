// sgb verify's checks of QR.
#include <stdio.h>

#include "base/sizes.h"
#include "verify.h"

PLANNER(qr_factor)
PLANNER(qr_apply)
PLANNER(qr_materialize)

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
static void add(Twin *twin, const Sample *s, Fields fields, int64_t rows, int64_t columns, int use) {
    const int size = s->dtype == SGB_F64 ? 8 : 4;
    const int64_t ld = rows + s->skew, stride = ld * columns + s->skew;
    const int64_t bytes = span_bytes(s->batch, span_bytes(columns, rows, ld, 1), stride, size);
    const uint64_t seed = s->seed + (uint64_t)twin->count;
    char *first =
        (use & WRITTEN ? twin_output : twin_input)(twin, fields.name, fields.field, bytes, size * s->skew);
    if (fields.ld)
        *fields.ld = ld;
    *fields.stride = stride;
    snprintf(twin->about, sizeof twin->about, "%d of %d x %d %s, skew %d, values %d", (int)s->batch,
             (int)s->m, (int)s->n, type_name(s->dtype), s->skew, s->values);
    for (int64_t i = 0; use & READ && i < s->batch * columns * rows; i++) {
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

static void check_factor(Verifier *verifier, const Sample *s) {
    SgbQrFactor f = {sizeof f, .m = s->m, .n = s->n, .batch = s->batch, .dtype = s->dtype};
    Twin twin = {plan_qr_factor, &f};
    add(&twin, s, (Fields){"a", &f.a, &f.lda, &f.a_stride}, s->m, s->n, READ | WRITTEN);
    add(&twin, s, (Fields){"tau", &f.tau, NULL, &f.tau_stride}, sgb_min(s->m, s->n), 1, WRITTEN);
    verify_twin(verifier, &twin);
}

static void check_apply(Verifier *verifier, const Sample *s, uint32_t flags) {
    const int64_t order = flags & SGB_QR_RIGHT ? s->n : s->m,
                  reflectors = sgb_min(order, s->seed % 2 ? 70 : (int64_t)(s->seed % 200));
    SgbQrApply a = {sizeof a,          .m = s->m,         .n = s->n,     .reflectors = reflectors,
                    .batch = s->batch, .dtype = s->dtype, .flags = flags};
    Twin twin = {plan_qr_apply, &a};
    add(&twin, s, (Fields){"c", &a.c, &a.ldc, &a.c_stride}, s->m, s->n, READ | WRITTEN);
    add(&twin, s, (Fields){"a", &a.a, &a.lda, &a.a_stride}, order, reflectors, READ | SMALL);
    add(&twin, s, (Fields){"tau", &a.tau, NULL, &a.tau_stride}, reflectors, 1, READ | SMALL);
    verify_twin(verifier, &twin);
}

static void check_materialize(Verifier *verifier, const Sample *s, bool full) {
    const int64_t k = sgb_min(s->m, s->n);
    SgbQrMaterialize m = {sizeof m, .m = s->m, .n = s->n, .batch = s->batch, .dtype = s->dtype, .full = full};
    Twin twin = {plan_qr_materialize, &m};
    add(&twin, s, (Fields){"a", &m.a, &m.lda, &m.a_stride}, s->m, s->n, READ | SMALL);
    add(&twin, s, (Fields){"tau", &m.tau, NULL, &m.tau_stride}, k, 1, READ | SMALL);
    add(&twin, s, (Fields){"q", &m.q, &m.ldq, &m.q_stride}, s->m, full ? s->m : k, WRITTEN);
    add(&twin, s, (Fields){"r", &m.r, &m.ldr, &m.r_stride}, k, s->n, WRITTEN);
    verify_twin(verifier, &twin);
}

static void check_all(Verifier *verifier, const Sample *s, int turn) {
    check_factor(verifier, s);
    check_apply(verifier, s, sgb_max(s->m, s->n) > 5000 ? (uint32_t)turn % 2 : (uint32_t)turn % 4);
    check_materialize(verifier, s, turn % 3 == 0 && s->m < 400);
}

void verify_qr(Verifier *verifier) {
    // Either side of each change of method, every size of team, and panels that leave shared memory.
    static const int64_t SHAPES[][3] = {{32, 32, 1000}, {33, 31, 5},    {3, 2, 20000}, {9, 9, 2500},
                                        {128, 128, 3},  {129, 129, 2},  {64, 64, 300}, {128, 300, 2},
                                        {161, 400, 2},  {1024, 32, 3},  {1025, 33, 2}, {2100, 130, 1},
                                        {40000, 8, 1},  {20000, 35, 1}, {512, 512, 1}};
    uint64_t *random = &verifier->random;
    const int listed = 2 * SGB_COUNT(SHAPES), trials = listed + 120;
    for (int i = 0; i < trials; i++) {
        Sample s = {.dtype = i % 2 ? SGB_F64 : SGB_F32, .skew = i / 2 % 3};
        s.m = i < listed ? SHAPES[i / 2][0] : random_size(random, 9);
        s.n = i < listed ? SHAPES[i / 2][1] : random_size(random, 8);
        s.batch = i < listed ? SHAPES[i / 2][2] : random_size(random, 3);
        s.values = i < listed ? VALUES_ORDINARY : random_values(random);
        s.seed = random_bits(random);
        show_progress("verifying", "QR", i, trials);
        check_all(verifier, &s, i / 2);
    }
}

void digest_qr(Verifier *verifier) {
    static const int64_t SHAPES[][2] = {{5, 9}, {70, 40}, {140, 45}, {1100, 3}};
    for (int i = 0; i < 8 * VALUES_KINDS; i++)
        check_all(verifier,
                  &(Sample){SHAPES[i % 4][0], SHAPES[i % 4][1], 2, i / 4 % 2 ? SGB_F64 : SGB_F32, 0,
                            (Values)(i / 8), 2 * (uint64_t)i + 1},
                  i + i / 4);
    check_factor(verifier, &(Sample){1100, 40, 1, SGB_F32});
}
