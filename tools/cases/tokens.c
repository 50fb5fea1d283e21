// The cases of scoring and sampling.
#include "harness/table.h"

typedef struct {
    uint64_t *random;
    int64_t rows, vocabulary, pitch;
    int dtype, skew;
    Values values;
    bool timed;
} Logits;

// When a case is timed, it has M rows and a vocabulary of K.
static Logits draw_logits(Draw *draw, uint64_t *fixed) {
    uint64_t *random = draw->row->use == DIGESTED ? fixed : &draw->random;
    const int lap = draw->index / 6, most = draw->small || draw->row->use == DIGESTED ? 12 : 20;
    if (draw->row->use == TIMED)
        return (Logits){random, draw->shape.m, draw->shape.k, draw->shape.k, SGB_BF16, .timed = true};
    const int bits = 1 + lap / 2 % most, unit = lap % 2 ? 8 : 1;
    Logits logits = {random, bits > 14 ? 2 : 2 + 2 * random_size(random, 2), .dtype = draw->index / 2 % 3,
                     .skew = unit == 1};
    logits.vocabulary = sgb_round_up(random_between(random, 1 << (bits - 1), 1 << bits), unit);
    logits.pitch = logits.vocabulary + unit * random_between(random, 0, 1);
    logits.values = random_values(random);
    return logits;
}

static void add_logits(Case *c, const Logits *l, const uint64_t *field) {
    const int size = sgb_type_size(l->dtype);
    void *first =
        case_input(c, "logits", field, span_bytes(l->rows, l->vocabulary, l->pitch, size), l->skew * size);
    case_describe(c, "%d x %d %s, values %d", (int)l->rows, (int)l->vocabulary, type_name(l->dtype),
                  l->values);
    if (l->timed)
        fill_quickly(c, first, l->dtype, l->rows * l->vocabulary, 0);
    else
        fill_matrix(c, first, l->dtype, l->rows, l->vocabulary, l->pitch, l->values, (uint64_t)l->vocabulary);
}

static void label(Case *c, const Logits *l, const char *name) {
    c->label = (Label){name, l->dtype, SGB_TIER_SCALAR, l->rows, l->vocabulary, 1, .bytes = case_bytes(c)};
}

// The backward pass takes any statistics that keep its exponentials in range.
static bool make_log_probs(Case *c, Draw *draw) {
    uint64_t fixed = (uint64_t)draw->index;
    const bool backward = draw->index % 2;
    Logits l = draw_logits(draw, &fixed);
    const int64_t batch = !l.timed && random_one_in(l.random, 2) ? 2 : 1;
    SgbLogProbs *p = case_start(c, backward ? "log_probs_backward" : "log_probs",
                                &(SgbLogProbs){.batch = batch,
                                               l.rows / batch,
                                               l.vocabulary,
                                               .row_stride = l.pitch,
                                               l.dtype,
                                               l.timed || random_one_in(l.random, 2) ? 1.0F : 0.7F});
    l.values = backward && l.values != VALUES_TINY ? VALUES_ORDINARY : l.values;
    add_logits(c, &l, &p->logits);
    int64_t *tokens = case_input(c, "tokens", &p->tokens, 8 * l.rows, 0);
    float *statistics = (backward ? case_input : case_output)(c, "statistics", &p->statistics, 8 * l.rows, 0);
    for (int64_t i = 0; i < l.rows && !c->hollow; i++) {
        const bool strays = !l.timed && random_one_in(l.random, 5);
        tokens[i] = strays ? (i % 2 ? -100 : l.vocabulary + (i << 31))
                           : random_between(l.random, 0, l.vocabulary - 1);
        for (int j = 0; backward && j < 2; j++)
            statistics[2 * i + j] = (float)random_between(l.random, 0, 999) / 100;
    }
    if (backward) {
        fill_matrix(c, case_input(c, "grad", &p->grad, 4 * l.rows, 0), SGB_F32, 1, l.rows, 0, VALUES_ORDINARY,
                    1);
        case_output(c, "dlogits", &p->dlogits, l.rows * l.vocabulary * sgb_type_size(l.dtype), 0);
    } else {
        case_output(c, "out", &p->out, 4 * l.rows, 0);
    }
    label(c, &l, backward ? "log_probs_bwd" : "log_probs");
    return true;
}

// The last of each is out of range, and only a row may have it.
static const float TEMPERATURES[] = {1.0F, 0.7F, 0.0F, 30.0F, 0.01F, -1.0F},
                   SHARES[] = {0.0F, 0.9F, 1e-9F, 0.3F, 1.0F, 2.0F};

// Any of the optional arrays.
static void add_arrays(Case *c, SgbSample *s, uint64_t *random) {
    const int64_t wanted = random_between(random, 0, 15);
    float *temperatures = wanted & 1 ? case_input(c, "temperatures", &s->temperatures, 4 * s->rows, 0) : NULL;
    float *shares = wanted & 2 ? case_input(c, "top_ps", &s->top_ps, 4 * s->rows, 0) : NULL;
    int64_t *counts = wanted & 4 ? case_input(c, "top_ks", &s->top_ks, 8 * s->rows, 0) : NULL;
    if (wanted & 8)
        case_output(c, "log_probs", &s->log_probs, 4 * s->rows, 0);
    for (int64_t i = 0; i < s->rows && !c->hollow; i++) {
        if (temperatures)
            temperatures[i] = TEMPERATURES[random_between(random, 0, 5)];
        if (shares)
            shares[i] = SHARES[random_between(random, 0, 5)];
        if (counts)
            counts[i] = random_size(random, 18) - 1;
    }
}

static bool make_sample(Case *c, Draw *draw) {
    uint64_t fixed = (uint64_t)draw->index;
    const Logits l = draw_logits(draw, &fixed);
    SgbSample *s =
        case_start(c, "sample", &(SgbSample){.rows = l.rows, l.vocabulary, l.pitch, .dtype = l.dtype});
    s->top_k = draw->index % 2 == 0 ? 0 : l.timed ? 50 : random_size(l.random, 9);
    s->temperature = TEMPERATURES[l.timed ? 0 : random_between(l.random, 0, 4)];
    s->top_p = SHARES[l.timed ? draw->index : random_between(l.random, 0, 3)];
    add_logits(c, &l, &s->logits);
    fill_bytes(c, case_input(c, "seeds", &s->seeds, 8 * l.rows, 0), 8 * l.rows, 1 + (uint64_t)draw->index);
    fill_bytes(c, case_input(c, "positions", &s->positions, 8 * l.rows, 0), 8 * l.rows, 0);
    case_output(c, "tokens", &s->tokens, 8 * l.rows, 0);
    if (draw->row->option)
        add_arrays(c, s, l.random);
    label(c, &l, s->top_k ? "sample_top" : "sample");
    return true;
}

const Row tokens_rows[] = {
    {"log-probabilities", EACH_VARIANT, make_log_probs, 240, 47},
    {"sampling", COMPARED, make_sample, 240, 47},
    {"each row's own settings", COMPARED, make_sample, 240, 47, .option = 1},
    {"digest", DIGESTED, make_log_probs, 144},
    {"digest", DIGESTED, make_sample, 144},
    {"tokens", TIMED, make_log_probs, 2, .shapes = (const Shape[]){{1024, 151936, 1}, {2048, 50257, 1}, {0}}},
    {"tokens", TIMED, make_sample, 2,
     .shapes = (const Shape[]){{1, 151936, 1}, {16, 151936, 1}, {64, 151936, 1}, {0}}},
    {NULL}};
