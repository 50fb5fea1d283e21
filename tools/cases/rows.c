// The cases of the row operations.
#include "harness/table.h"

enum { OPERATIONS = SGB_ROW_LOG_SOFTMAX + 1, SORTS = 2 * OPERATIONS * 3 }; // two passes and three types

// The seed also picks the other types and the optional parts.
typedef struct {
    SgbRows sizes; // with its operation and its type
    bool backward;
    Values values;
    uint64_t seed;
    bool timed, aligned; // otherwise every buffer starts one element off its alignment
    bool alike;          // all buffers have one type
} Sample;

static void *add(Case *c, const Sample *s, const char *name, const uint64_t *field, int type, int64_t count,
                 bool written) {
    const int size = sgb_type_size(type);
    void *first =
        (written ? case_output : case_input)(c, name, field, count * size, s->timed || s->aligned ? 0 : size);
    if (!written && s->timed)
        fill_quickly(c, first, type, count, (uint64_t)c->count);
    else if (!written)
        fill_matrix(c, first, type, 1, count, 0, s->values, s->seed + (uint64_t)c->count);
    return first;
}

static void narrow(void *descriptor, Window w) {
    SgbRows *r = descriptor;
    const bool reduces = r->operation <= SGB_ROW_MEAN;
    const int64_t size = sgb_type_size(r->dtype), row = r->length * r->inner;
    r->x += r->x ? (uint64_t)(w.row * row * size) : 0;
    r->out += (uint64_t)(w.row * (reduces && !r->grad ? r->inner : row) * sgb_type_size(r->out_dtype));
    r->grad += r->grad ? (uint64_t)(w.row * (reduces ? 1 : row) * size) : 0;
    r->mean += r->mean ? 4 * (uint64_t)w.row : 0;
    r->rstd += r->rstd ? 4 * (uint64_t)w.row : 0;
    r->rows = w.rows;
}

static void rows_case(Case *c, Sample s) {
    const bool backward = s.backward;
    const uint64_t seed = s.seed;
    SgbRows *r = case_start(c, backward ? "rows_backward" : "rows", &s.sizes);
    const bool reduces = r->operation <= SGB_ROW_MEAN, layer = r->operation == SGB_ROW_LAYER_NORM,
               norm = layer || r->operation == SGB_ROW_RMS_NORM;
    r->inner = reduces && !backward ? r->inner : 1;
    r->out_dtype = s.alike || seed % 2 ? r->dtype : (int32_t)(seed / 2 % 3);
    r->parameter_dtype = s.alike ? r->dtype : (int32_t)(seed / 6 % 3);
    r->epsilon = 1e-5F;
    if (!backward && r->operation == SGB_ROW_RMS_NORM && !s.timed)
        r->normalized_dtype = (int32_t)(seed / 144 % 3);
    case_describe(c, "operation %d, %d x %d x %d %s, values %d", r->operation, (int)r->rows, (int)r->length,
                  (int)r->inner, type_name(r->dtype), s.values);
    const int64_t all = r->rows * r->length * r->inner;
    if (!backward || !reduces) {
        const uint64_t x = (uintptr_t)add(c, &s, "x", &r->x, r->dtype, all, false);
        for (int64_t i = 0; backward && r->operation == SGB_ROW_LOG_SOFTMAX && !c->hollow && i < all; i++) {
            const uint64_t logarithm = x + (uint64_t)(i * sgb_type_size(r->dtype));
            sgb_store(r->dtype, logarithm, -fabsf(sgb_load(r->dtype, logarithm)));
        }
    }
    if (backward)
        add(c, &s, "grad", &r->grad, r->dtype, reduces ? r->rows : all, false);
    add(c, &s, "out", &r->out, r->out_dtype, reduces && !backward ? r->rows * r->inner : all, true);
    if (norm && seed / 18 % 4)
        add(c, &s, "weight", &r->weight, r->parameter_dtype, r->length, false);
    if (layer && seed / 72 % 2)
        add(c, &s, "bias", backward ? &r->dbias : &r->bias, r->parameter_dtype, r->length, backward);
    if (norm && backward)
        add(c, &s, "dweight", &r->dweight, r->parameter_dtype, r->length, true);
    if (layer)
        add(c, &s, "mean", &r->mean, SGB_F32, r->rows, !backward);
    if (norm)
        add(c, &s, "rstd", &r->rstd, SGB_F32, r->rows, !backward);
    c->narrow = norm && backward ? NULL : narrow; // a parameter's gradient takes every row
    c->rows = r->rows;
}

static Sample of_sort(int i) {
    return (Sample){{.operation = i % OPERATIONS, .dtype = i / OPERATIONS % 3}, i / (OPERATIONS * 3) % 2};
}

static bool make_random(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    const int lap = draw->index / SORTS;
    Sample s = of_sort(draw->index);
    s.sizes.length = lap < 6    ? around(256, lap, random)
                     : lap < 10 ? 1025 + random_size(random, 13)
                                : random_size(random, 7);
    s.sizes.rows = random_size(random, lap < 10 ? 4 : 10);
    s.sizes.inner = lap % 2 ? 1 : 1 + random_size(random, draw->small ? 2 : 6);
    s.values = random_values(random);
    s.seed = random_bits(random);
    rows_case(c, s);
    return true;
}

// Lengths lie either side of each power of two, and some take several launches.
static bool make_near_powers(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    const int lap = draw->index / SORTS, bits = lap < 12 ? lap + 2 : draw->small ? 12 : lap + 4;
    Sample s = of_sort(draw->index);
    s.sizes.squared = !s.backward && s.sizes.operation <= SGB_ROW_MEAN && random_one_in(random, 3);
    s.sizes.length = (1 << bits) + (lap % 3 ? 8 * random_between(random, -1, 1) * (bits > 3)
                                            : random_between(random, -3, 3));
    s.sizes.rows = random_size(random, (int)sgb_max((draw->small ? 12 : 16) - bits, 2));
    s.sizes.inner =
        lap % 2 || bits > 13 ? 1 : 1 + random_size(random, s.sizes.rows > 8 || draw->small ? 2 : 9);
    s.values = random_values(random);
    s.seed = random_bits(random);
    s.alike = lap % 3 == 1 || (lap > 2 && lap % 3 == 2 && random_one_in(random, 2)); // with whole runs
    s.aligned = s.alike || random_one_in(random, 2);
    s.sizes.inner *= s.alike && s.sizes.inner > 1 ? 8 : 1;
    rows_case(c, s);
    return true;
}

// Without workspace these take the deepest teams and folds.
static const Sample LONG_SUMS[] = {
    {{.rows = 2, .length = (1 << 20) + 8, .operation = SGB_ROW_MEAN, .dtype = SGB_BF16},
     .alike = true,
     .aligned = true},
    {{.rows = 2, .length = (1 << 19) + 1, .operation = SGB_ROW_LAYER_NORM}},
    {{.rows = 1, .length = (1 << 21) - 3, .operation = SGB_ROW_LOG_SOFTMAX, .dtype = SGB_BF16}},
    {{.rows = 1, .length = 1 << 20, .operation = SGB_ROW_SOFTMAX, .dtype = SGB_F16},
     true,
     .alike = true,
     .aligned = true},
    {{.rows = 1, .length = 1 << 19, .inner = 64, .operation = SGB_ROW_SUM, .dtype = SGB_BF16},
     .alike = true,
     .aligned = true},
    {{.rows = 3, .length = (1 << 19) + 5, .inner = 17, .operation = SGB_ROW_SUM, .dtype = SGB_F16}},
    {{.rows = (1 << 22) + 1, .length = 3, .operation = SGB_ROW_LAYER_NORM, .dtype = SGB_BF16}, true},
    {{.rows = 1, .length = (1 << 20) + 9, .operation = SGB_ROW_RMS_NORM}, true}};

static bool make_long(Case *c, Draw *draw) {
    Sample s = LONG_SUMS[draw->index];
    int64_t *longest = s.sizes.rows > s.sizes.length ? &s.sizes.rows : &s.sizes.length;
    *longest >>= draw->small ? 8 : 0;
    s.sizes.inner = sgb_max(s.sizes.inner, 1);
    s.values = VALUES_ORDINARY;
    s.seed = random_bits(&draw->random);
    rows_case(c, s);
    return true;
}

static bool make_digested(Case *c, Draw *draw) {
    const int i = draw->index;
    Sample s = of_sort(i);
    s.sizes.rows = i % 5 ? 3 : 270;
    s.sizes.length = i % 5 ? 700 : 7;
    s.sizes.inner = 1 + i % 7 / 5;
    s.values = (Values)(i / SORTS);
    s.seed = 37 * (uint64_t)i;
    rows_case(c, s);
    return true;
}

// M rows of length K. N is the inner size of a forward sum.
static const Shape SHAPES[] = {{16384, 1024, 1}, {8192, 4096, 1}, {1024, 32000, 1}, {0}};

static bool make_timed(Case *c, Draw *draw) {
    enum { ALL_BF16 = 1 + 6 + 18 + 72 }; // the seed that picks that, with a weight and a bias
    static const char *const NAMES[OPERATIONS][2] = {
        [SGB_ROW_SUM] = {"sum"},
        [SGB_ROW_RMS_NORM] = {"rms_norm", "rms_norm_bwd"},
        [SGB_ROW_LAYER_NORM] = {"layer_norm", "layer_norm_bwd"},
        [SGB_ROW_SOFTMAX] = {"softmax", "softmax_bwd"},
        [SGB_ROW_LOG_SOFTMAX] = {"log_softmax", "log_softmax_bwd"}};
    const Shape s = draw->shape;
    const int operation = draw->index / 2, backward = draw->index % 2;
    if (!NAMES[operation][backward])
        return false;
    rows_case(c,
              (Sample){{.rows = s.m, .length = s.k, .inner = s.n, .operation = operation, .dtype = SGB_BF16},
                       backward,
                       .seed = ALL_BF16,
                       .timed = true});
    c->label = (Label){NAMES[operation][backward],       SGB_BF16, SGB_TIER_SCALAR, s.m, s.k,
                       ((SgbRows *)c->descriptor)->inner};
    c->label.bytes = case_bytes(c);
    for (Buffer *b = c->buffers; b < c->buffers + c->count; b++)
        b->rotates = b->length >= (size_t)(s.m * s.k);
    return true;
}

const Row rows_rows[] = {{"random shapes", EACH_VARIANT, make_random, 16 * SORTS, 109},
                         {"lengths near powers of two", EACH_VARIANT, make_near_powers, 16 * SORTS, 109},
                         {"very long sums", EACH_VARIANT, make_long, SGB_COUNT(LONG_SUMS), 3},
                         {"digest", DIGESTED, make_digested, SORTS *VALUES_KINDS},
                         {"rows", TIMED, make_timed, 2 * OPERATIONS, .shapes = SHAPES},
                         {NULL}};
