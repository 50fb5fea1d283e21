// The cases of the grouped GEMM.
#include "cases/dense.h"

typedef struct {
    SgbGroupedProduct sizes; // with its operation and its types
    int skew;                // elements before each buffer and after each row; with 0, rows are on 16 bytes
    Values values;
    uint64_t seed;
    bool timed; // the groups are then equal
} Sample;

// Some groups are empty, rows may be left over, and now and then an offset is nonsense.
static void add_offsets(Case *c, const Sample *s, const SgbGroupedProduct *g) {
    int32_t *offsets = case_input(c, "offsets", &g->offsets, 4 * g->groups, 4);
    uint64_t state = s->seed, *random = &state;
    for (int64_t group = 0, end = 0; group < g->groups && !c->hollow; group++) {
        end = sgb_min(end + (random_one_in(random, 4) ? 0 : random_between(random, 0, 3 * g->m / g->groups)),
                      g->m);
        offsets[group] = s->timed                    ? (int32_t)(g->m * (group + 1) / g->groups)
                         : random_one_in(random, 12) ? (int32_t)random_between(random, -9, 2 * g->m)
                         : random_one_in(random, 60)
                             ? (int32_t)(random_bits(random) >> 33) * (group % 2 ? 1 : -1)
                             : (int32_t)end;
    }
}

static bool is_along_n(const SgbGroupedProduct *g) {
    return g->operation == SGB_FORWARD || (g->operation == SGB_BACKWARD_DW && !g->transposed);
}

// The offsets tie the rows together, so a window's rows are the output's columns.
static void narrow(void *descriptor, Window w) {
    SgbGroupedProduct *g = descriptor;
    const bool dw = g->operation == SGB_BACKWARD_DW, along_n = is_along_n(g);
    const int64_t elements = dw || along_n != g->transposed ? w.row : w.row * g->ldb;
    g->out += (uint64_t)(w.row * sgb_type_size(g->out_dtype));
    *(dw && along_n ? &g->a : &g->b) += (uint64_t)(elements * sgb_type_size(g->dtype));
    *(along_n ? &g->n : &g->k) = w.rows;
}

static void grouped_case(Case *c, const Sample *s) {
    SgbGroupedProduct *g = case_start(c, "grouped_product", &s->sizes);
    const bool dw = g->operation == SGB_BACKWARD_DW, forward = g->operation == SGB_FORWARD;
    const int64_t down = g->transposed ? g->n : g->k, across = g->transposed ? g->k : g->n;
    const struct {
        const char *name;
        const uint64_t *field;
        int64_t *ld, rows, columns;
    } parts[] = {{"a", &g->a, &g->lda, g->m, forward ? g->k : g->n},
                 {"b", &g->b, &g->ldb, dw ? g->m : g->groups * down, dw ? g->k : across},
                 {"out", &g->out, &g->ldout, dw ? g->groups * down : g->m, is_along_n(g) ? g->n : g->k}};
    case_describe(c, "operation %d, m %d k %d n %d, %d groups, %s, skew %d", g->operation, (int)g->m,
                  (int)g->k, (int)g->n, (int)g->groups, type_name(g->dtype), s->skew);
    add_offsets(c, s, g);
    for (size_t i = 0; i < SGB_COUNT(parts); i++) {
        const int size = sgb_type_size(i == 2 ? g->out_dtype : g->dtype);
        const int64_t ld = *parts[i].ld =
            s->skew ? parts[i].columns + s->skew : sgb_round_up(parts[i].columns, 8);
        const int64_t count = span_bytes(parts[i].rows, parts[i].columns, ld, 1);
        void *first = (i == 2 ? case_output : case_input)(c, parts[i].name, parts[i].field, count * size,
                                                          size * s->skew);
        if (i < 2 && s->timed)
            fill_quickly(c, first, g->dtype, count, i);
        else if (i < 2)
            fill_matrix(c, first, g->dtype, parts[i].rows, parts[i].columns, ld, s->values, s->seed + 1 + i);
    }
    g->group_stride = down * (dw ? g->ldout : g->ldb);
    c->narrow = narrow;
    c->rows = parts[2].columns;
}

// The three operations, with weights stored either way.
enum { LAYOUTS = 6 };

static Sample of_sort(int kind, int layout) {
    return (Sample){{.operation = layout % 3,
                     .dtype = type_of_kind(kind),
                     .tier = tier_of_kind(kind),
                     .transposed = layout / 3 % 2}};
}

static bool make_random(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    Sample s = of_sort(draw->index, draw->index / KINDS);
    SgbGroupedProduct *g = &s.sizes;
    g->m = random_size(random, draw->small ? 8 : 10);
    g->k = random_size(random, draw->small ? 6 : 9);
    g->n = random_size(random, draw->small ? 6 : 9);
    g->groups = random_size(random, 3);
    g->out_dtype = random_one_in(random, 2) ? SGB_F32 : g->dtype;
    g->segment =
        g->operation == SGB_BACKWARD_DW && g->out_dtype == SGB_F32 ? 64 * random_between(random, 0, 2) : 0;
    s.skew = random_one_in(random, 3) ? (int)random_between(random, 1, 2) : 0;
    if (!s.skew && !random_one_in(random, 4)) // as TMA needs of an output
        *(is_along_n(g) ? &g->n : &g->k) = sgb_round_up(is_along_n(g) ? g->n : g->k, 8);
    s.values = random_values(random);
    s.seed = random_bits(random);
    grouped_case(c, &s);
    return true;
}

// Groups that span several bands of rows, or more tiles than there are blocks.
static bool make_large(Case *c, Draw *draw) {
    Sample s = of_sort(SCALAR_KINDS + draw->index / LAYOUTS % 2, draw->index);
    SgbGroupedProduct *g = &s.sizes;
    const bool many = draw->index / LAYOUTS % 3 == 0, dw = g->operation == SGB_BACKWARD_DW;
    if (draw->small)
        return false;
    g->m = random_between(&draw->random, 5000, dw ? 6000 : 20000);
    g->k = dw && !many ? 512 : 8 * random_between(&draw->random, 8, 40);
    g->n = dw && !many ? 512 : 8 * random_between(&draw->random, 8, 40);
    g->groups = many ? 150 : 4;
    g->out_dtype = g->dtype;
    s.seed = random_bits(&draw->random);
    grouped_case(c, &s);
    return true;
}

static bool make_digested(Case *c, Draw *draw) {
    const int i = draw->index, first_kind = draw->row->tier == SGB_TIER_TENSOR ? SCALAR_KINDS : 0;
    Sample s = of_sort(first_kind + i / (LAYOUTS * VALUES_KINDS), i);
    SgbGroupedProduct *g = &s.sizes;
    g->m = 200;
    g->k = 40;
    g->n = 24;
    g->groups = 4;
    g->out_dtype = i / LAYOUTS % 2 ? g->dtype : SGB_F32;
    g->segment = g->operation == SGB_BACKWARD_DW && g->out_dtype == SGB_F32 ? 64 : 0;
    s.values = (Values)(i / LAYOUTS % VALUES_KINDS);
    s.seed = 11 * (uint64_t)i;
    grouped_case(c, &s);
    return true;
}

// M rows in all, shared evenly among the row's `option` experts.
static const Shape LARGE_EXPERTS[] = {{4096, 4096, 4096}, {0}}, SMALL_EXPERTS[] = {{16384, 2048, 768}, {0}};

static bool make_timed(Case *c, Draw *draw) {
    const Shape s = draw->shape;
    grouped_case(c, &(Sample){{.m = s.m,
                               .k = s.k,
                               .n = s.n,
                               .groups = draw->row->option,
                               .operation = draw->index,
                               .dtype = SGB_BF16,
                               .out_dtype = SGB_BF16,
                               .tier = SGB_TIER_TENSOR},
                              .timed = true});
    c->label =
        (Label){LAYER_OPERATIONS[draw->index],          SGB_BF16, SGB_TIER_TENSOR, s.m, s.k, s.n, false,
                2.0 * (double)s.m * (double)(s.k * s.n)};
    c->label.bytes = case_bytes(c);
    return true;
}

const Row grouped_rows[] = {
    {"random shapes and offsets", EACH_VARIANT, make_random, 12 * KINDS *LAYOUTS, 61},
    {"large groups, and many", EACH_VARIANT, make_large, 3 * LAYOUTS},
    {"digest", DIGESTED, make_digested, SCALAR_KINDS *LAYOUTS *VALUES_KINDS, .tier = SGB_TIER_SCALAR},
    {"digest", DIGESTED, make_digested, (KINDS - SCALAR_KINDS) * LAYOUTS *VALUES_KINDS,
     .tier = SGB_TIER_TENSOR},
    {"grouped", TIMED, make_timed, 3, .option = 8, .shapes = LARGE_EXPERTS},
    {"grouped", TIMED, make_timed, 3, .option = 64, .shapes = SMALL_EXPERTS},
    {NULL}};
