// The cases of the functions and folds in f64.
#include "ops/wide/wide.h"

#include "harness/table.h"
#include "wide/table.h"

// Later functions stay out of the digest, which never changes.
enum { DIGESTED_FUNCTIONS = SGB_W_SQRT + 1 };

static bool make_map(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED, digested = draw->row->use == DIGESTED;
    const int functions = digested ? (int)DIGESTED_FUNCTIONS : (int)SGB_WIDE_COUNT;
    const int function = draw->index % functions, lap = draw->index / functions;
    const bool plain = lap < VALUES_KINDS;
    uint64_t fixed = (uint64_t)draw->index, *random = digested ? &fixed : &draw->random;
    SgbWideMap *m = case_start(c, "wide_map", &(SgbWideMap){.function = function});
    SgbWideOperand *const operands[] = {&m->a, &m->b, &m->c};
    m->count = timed ? draw->shape.m * draw->shape.k : plain ? 1000 + lap : random_size(random, 11);
    m->out_dtype = plain ? SGB_F64 : lap % 4;
    case_describe(c, "%s, %d elements, lap %d", sgb_wide_functions[function].name, (int)m->count, lap);
    for (int i = 0; i < 3 && i < sgb_wide_functions[function].operands; i++) {
        SgbWideOperand *o = operands[i];
        o->value = (double)random_between(random, -8, 8) / 4;
        o->dtype = plain ? SGB_F64 : (int32_t)random_between(random, 0, SGB_F64);
        o->repeats = !plain && random_one_in(random, 5);
        const int64_t count = o->repeats ? 1 : m->count;
        if (plain || !random_one_in(random, 5))
            fill_wide(c, case_input(c, "an operand", &o->base, count * sgb_wide_size(o->dtype), 0), o->dtype,
                      count, (Values)(lap % VALUES_KINDS), random_bits(random));
    }
    case_output(c, "out", &m->out, m->count * sgb_wide_size(m->out_dtype), 0);
    c->label = (Label){sgb_wide_functions[function].name,
                       SGB_F64,
                       SGB_TIER_SCALAR,
                       draw->shape.m,
                       draw->shape.k,
                       1,
                       .bytes = case_bytes(c)};
    return true;
}

// When it is timed, it is on [M, K, N].
static bool make_fold(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbWideFold *f = case_start(
        c, "wide_fold", &(SgbWideFold){.running = draw->index % 2, .multiplies = draw->index / 2 % 2});
    f->dtype = timed || random_one_in(random, 2) ? SGB_F64 : (int32_t)random_between(random, 0, SGB_F16);
    f->out_dtype = timed || random_one_in(random, 2) ? SGB_F64 : f->dtype;
    f->length = timed ? draw->shape.k
                      : around(SGB_FOLD_GROUP << 5 * (draw->index / 4 % 3), (int)random_between(random, 0, 5),
                               random);
    f->length *= timed || !random_one_in(random, 20);
    f->rows = timed ? draw->shape.m : random_size(random, 2);
    f->inner = timed                      ? draw->shape.n
               : random_one_in(random, 2) ? 1
                                          : 1 + random_size(random, f->length > 4000 ? 2 : 5);
    const Values values = timed ? VALUES_ORDINARY : random_values(random);
    const int64_t all = f->rows * f->length * f->inner;
    case_describe(c, "%d x %d x %d, values %d", (int)f->rows, (int)f->length, (int)f->inner, values);
    double *x = case_input(c, "x", &f->x, all * sgb_wide_size(f->dtype), 0);
    fill_wide(c, x, f->dtype, all, values, (uint64_t)draw->index);
    for (int64_t i = 0; f->multiplies && f->dtype == SGB_F64 && !c->hollow && i < all; i++)
        x[i] = 1 + x[i] / 64; // so that long products stay in range
    case_output(c, "out", &f->out, (f->running ? all : f->rows * f->inner) * sgb_wide_size(f->out_dtype), 0);
    c->label = (Label){f->running ? "cumsum" : "sum", SGB_F64, SGB_TIER_SCALAR, f->rows, f->length, f->inner,
                       .bytes = case_bytes(c)};
    return true;
}

static bool make_complex(Case *c, Draw *draw) {
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbComplexProduct *p = case_start(c, "complex_product", &(SgbComplexProduct){.dtype = draw->index % 4});
    const Values values = (Values)(draw->index / 4 % VALUES_KINDS);
    p->count = 20 + random_size(random, 11);
    const int64_t bytes = 2 * p->count * sgb_wide_size(p->dtype);
    case_describe(c, "%d complex numbers, values %d", (int)p->count, values);
    fill_wide(c, case_input(c, "a", &p->a, bytes, 0), p->dtype, 2 * p->count, values, random_bits(random));
    fill_wide(c, case_input(c, "b", &p->b, bytes, 0), p->dtype, 2 * p->count, values, random_bits(random));
    case_output(c, "out", &p->out, bytes, 0);
    return true;
}

const Row wide_rows[] = {
    {"functions", COMPARED, make_map, 14 * SGB_WIDE_COUNT, 4 * SGB_WIDE_COUNT + 1},
    {"folds", COMPARED, make_fold, 144, 23},
    {"complex products", COMPARED, make_complex, 8 * VALUES_KINDS, 4 * VALUES_KINDS + 1},
    {"digest of functions", DIGESTED, make_map, (VALUES_KINDS + 2) * DIGESTED_FUNCTIONS},
    {"digest of folds", DIGESTED, make_fold, 24},
    {"digest of complex products", DIGESTED, make_complex, 4 * VALUES_KINDS},
    {"wide", TIMED, make_map, SGB_WIDE_COUNT, .shapes = (const Shape[]){{1024, 1024, 1}, {0}}},
    {"wide", TIMED, make_fold, 2, .shapes = (const Shape[]){{256, 8192, 1}, {0}}},
    {NULL}};
