// The cases of the FP8 products, and of quantising their activations.
#include "cases/decoding.h"
#include "cases/dense.h"
#include "fp8/args.h"

static const int FORMATS[] = {SGB_FORMAT_FP8_BLOCK, SGB_FORMAT_FP8, SGB_FORMAT_FP8_BLOCK,
                              SGB_FORMAT_FP8_TENSOR, SGB_FORMAT_FP8_BLOCK};

// Five is a period that no other choice of a case shares.
static int format_for(const Draw *draw) {
    return FORMATS[draw->index % 5];
}

// Tiny codes are near the subnormals, and special ones cancel or are zeros. A NaN spoils a whole row, so
// there are few.
static unsigned char draw_code(Values values, uint64_t *random) {
    const uint64_t bits = random_bits(random);
    const unsigned char any = (unsigned char)(bits - ((bits & 0x7F) == 0x7F));
    const int normal = (int)(bits & 0xFF) + (int)(bits >> 8 & 0xFF) + (int)(bits >> 16 & 0xFF) - 382;
    switch (values) {
    case VALUES_ORDINARY:
        return (unsigned char)sgb_encode_e4m3((float)normal);
    case VALUES_TINY:
        return any & 0x8F;
    case VALUES_SPECIAL:
        return bits >> 8 & 1 ? any & 0x80 : bits >> 9 & 7 ? (any & 0x80) | 0x7E : any;
    default:
        return values == VALUES_RAW && bits >> 53 == 0 ? any | 0x7F : any;
    }
}

// Large buffers repeat themselves.
static void fill_codes(const Case *c, unsigned char *codes, int64_t count, Values values) {
    enum { PERIOD = 1000003 };
    uint64_t random = (uint64_t)c->count;
    for (int64_t i = 0; !c->hollow && i < sgb_min(count, PERIOD); i++)
        codes[i] = draw_code(values, &random);
    for (int64_t i = PERIOD; !c->hollow && i < count; i += PERIOD)
        memcpy(codes + i, codes, (size_t)sgb_min(count - i, PERIOD));
}

static void add_scales(Case *c, const uint64_t *field, int64_t count, Values values) {
    float *scales = case_input(c, "scales", field, 4 * count, 0);
    fill_matrix(c, scales, SGB_F32, 1, count, 0,
                values == VALUES_RAW || values == VALUES_SPECIAL ? VALUES_ORDINARY : values,
                (uint64_t)c->count);
    for (int64_t i = 0; !c->hollow && i < count; i++)
        scales[i] *= 0x1p-10F;
}

void add_fp8_weights(Case *c, Fp8Weights w) {
    const SgbFp8Layer layer = {.format = w.format, .n = (int32_t)w.n, .blocks = sgb_blocks_in((int32_t)w.k)};
    fill_codes(c, case_input(c, "weights", w.codes, w.matrices * w.n * w.k, w.skew), w.matrices * w.n * w.k,
               w.values);
    add_scales(c, w.scales, w.matrices * sgb_scales_of_matrix(&layer), w.values);
}

static uint64_t *random_of(Draw *draw) {
    if (draw->row->use == DIGESTED)
        draw->random = (uint64_t)draw->index;
    return &draw->random;
}

// Plain, with a norm, or with a gate.
static bool make_encoding(Case *c, Draw *draw) {
    uint64_t *random = random_of(draw);
    const int kind = draw->index % 3,
              skew = kind != 1 && random_one_in(random, 2) ? (int)random_between(random, 1, 8) : 0;
    const Values values = random_values(random);
    SgbFp8Encoding *e = case_start(c, "fp8_encode",
                                   &(SgbFp8Encoding){.dtype = SGB_BF16 + draw->index / 3 % 2,
                                                     .gated = kind == 2,
                                                     .activation = draw->index / 6 % 4});
    e->rows = random_size(random, 6);
    e->k = (kind == 1) + random_size(random, draw->index % 5 ? 9 : 12 + (kind != 1));
    e->k = sgb_round_up(e->k, kind == 1 || random_one_in(random, 2) ? 8 : 1);
    e->ldx = e->k + skew;
    case_describe(c, "%d x %d %s, kind %d, skew %d, values %d", (int)e->rows, (int)e->k, type_name(e->dtype),
                  kind, skew, values);
    for (int i = 0; i < 1 + (e->gated && !random_one_in(random, 4)); i++)
        fill_matrix(
            c,
            case_input(c, i ? "up" : "x", i ? &e->up : &e->x, span_bytes(e->rows, e->k, e->ldx, 2), 2 * skew),
            e->dtype, e->rows, e->k, e->ldx, values, random_bits(random));
    if (kind == 1)
        add_norm(c, &e->norm, e->k, e->dtype, random);
    if (kind == 1 && random_one_in(random, 2))
        case_output(c, "rstd", &e->rstd, 4 * e->rows, 0);
    if (kind && random_one_in(random, 2))
        case_output(c, "values", &e->values, 2 * e->rows * e->k, 2 * skew);
    case_output(c, "codes", &e->codes, e->rows * sgb_code_pitch((int32_t)e->k), 0);
    case_output(c, "scales", &e->scales, 4 * e->rows * sgb_blocks_in((int32_t)e->k), 0);
    return true;
}

typedef struct {
    SgbFp8Product sizes;
    int skew; // moves buffers and rows off their alignment
    Values values;
    bool has_bias, timed;
} Sample;

static void narrow(void *descriptor, Window w) {
    SgbFp8Product *p = descriptor;
    p->a += (uint64_t)(2 * w.row * p->lda);
    p->out += (uint64_t)(w.row * p->ldout * sgb_type_size(p->out_dtype));
    p->m = w.rows;
}

// Unless they are timed, some groups are empty, some offsets are out of order or range, and rows may be left
// over.
static void add_offsets(Case *c, SgbFp8Product *p, bool timed) {
    int32_t *offsets = case_input(c, "offsets", &p->offsets, 4 * p->groups, 0);
    uint64_t random = (uint64_t)(p->m + p->k);
    for (int64_t i = 0, mean = sgb_ceil_div(p->m, p->groups); !c->hollow && i < p->groups; i++)
        offsets[i] =
            (int32_t)((i + 1) * p->m / p->groups + (timed ? 0 : random_between(&random, -mean, mean)));
}

static void add_activation_codes(Case *c, SgbFp8Product *p, Values values) {
    const int64_t pitch = sgb_code_pitch((int32_t)p->k);
    unsigned char *codes = case_input(c, "a", &p->a, p->m * pitch, 0);
    fill_codes(c, codes, p->m * pitch, values);
    for (int64_t row = 0; !c->hollow && row < p->m; row++)
        memset(codes + row * pitch + p->k, 0, (size_t)(pitch - p->k));
    add_scales(c, &p->a_scales, p->m * sgb_blocks_in((int32_t)p->k), values);
}

static void product_case(Case *c, const Sample *s) {
    SgbFp8Product *p = case_start(c, "fp8_product", &s->sizes);
    const int64_t matrices = sgb_max(p->groups, 1) * p->parts, size = sgb_type_size(p->out_dtype);
    case_describe(c, "%d x %d x %d, %d groups of %d, types %d and %d, format %d, skew %d, values %d",
                  (int)p->m, (int)p->k, (int)p->n, (int)p->groups, (int)p->parts, p->dtype, p->out_dtype,
                  p->format, s->skew, s->values);
    p->ldout = p->parts * p->n + s->skew;
    if (p->dtype == SGB_E4M3) {
        add_activation_codes(c, p, s->values);
    } else {
        p->lda = p->k + s->skew;
        void *a = case_input(c, "a", &p->a, span_bytes(p->m, p->k, p->lda, 2), 2 * s->skew);
        if (s->timed)
            fill_quickly(c, a, p->dtype, p->m * p->k, 1);
        else
            fill_matrix(c, a, p->dtype, p->m, p->k, p->lda, s->values, (uint64_t)p->n);
    }
    add_fp8_weights(
        c, (Fp8Weights){&p->weights, &p->weight_scales, p->format, matrices, p->n, p->k, s->values, s->skew});
    if (p->groups)
        add_offsets(c, p, s->timed);
    if (s->has_bias)
        fill_wide(c, case_input(c, "bias", &p->bias, matrices * p->n * sgb_type_size(p->bias_dtype), 0),
                  p->bias_dtype, matrices * p->n, s->values, 2);
    case_output(c, "out", &p->out, span_bytes(p->m, p->parts * p->n, p->ldout, (int)size),
                (int)size * s->skew);
    c->narrow = p->groups || p->dtype == SGB_E4M3 ? NULL : narrow;
    c->rows = p->m, c->columns = 1;
}

// Two in three suit the projections, apart from their groups and parts.
static Sample draw_sample(Draw *draw, int64_t m, int64_t k, int64_t n) {
    uint64_t *random = &draw->random;
    const bool is_plain = !random_one_in(random, 3);
    const int type = (int)random_between(random, SGB_BF16, SGB_F16);
    Sample s = {{.m = m,
                 sgb_round_up(k, is_plain ? 16 : 1),
                 sgb_round_up(n, is_plain ? 8 : 1),
                 .parts = 1,
                 .format = format_for(draw)}};
    s.sizes.dtype = random_one_in(random, 3) ? SGB_E4M3 : type;
    s.sizes.out_dtype = is_plain ? type : (int)random_between(random, SGB_F32, SGB_F16);
    s.sizes.bias_dtype = (int)random_between(random, SGB_F32, SGB_F16);
    s.skew = is_plain ? 0 : (int)random_between(random, 0, 2);
    s.values = random_values(random);
    s.has_bias = random_one_in(random, 2);
    return s;
}

static bool make_product(Case *c, Draw *draw) {
    uint64_t *random = random_of(draw);
    const bool small = draw->small || draw->row->use == DIGESTED;
    const int64_t m = small             ? random_size(random, 4)
                      : draw->index % 3 ? random_size(random, 9)
                                        : around(64 << draw->index % 2, draw->index / 6, random);
    const int64_t k = draw->index % 31 == 30 ? 0
                      : draw->index % 2      ? around(128, draw->index / 2, random)
                                             : random_size(random, small ? 9 : 12);
    const int64_t n =
        random_one_in(random, 2) ? around(128, draw->index / 4, random) : random_size(random, small ? 6 : 10);
    Sample s = draw_sample(draw, m, k, n);
    s.sizes.groups = draw->index % 4 == 3 ? random_size(random, 3) : 0;
    s.sizes.parts = random_one_in(random, 4) ? random_between(random, 2, 3) : 1;
    product_case(c, &s);
    return true;
}

// Codes of every kind and results in f32, which show each bit of a chain.
static bool make_chains(Case *c, Draw *draw) {
    const Values values = (Values)(draw->index % VALUES_KINDS);
    product_case(c, &(Sample){{.m = 9,
                               draw->index % 5 ? 300 : 128,
                               40,
                               .parts = 1,
                               .dtype = SGB_E4M3,
                               SGB_F32,
                               .format = format_for(draw)},
                              .values = values});
    return true;
}

// More tiles than there are blocks, in several bands of rows, or a row that is too long to be resident.
static bool make_large(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    const bool is_long = draw->index % 4 == 3;
    const int64_t m = is_long ? 1 : random_between(random, 5000, 9000),
                  k = is_long ? random_between(random, 12000, 20000) : random_between(random, 200, 700);
    Sample s = draw_sample(draw, m, k, random_between(random, 500, 1100));
    s.sizes.groups = is_long ? 0 : (int64_t[]){0, 3, 70}[draw->index % 4];
    s.values = VALUES_ORDINARY;
    product_case(c, &s);
    return true;
}

static bool make_projections(Case *c, Draw *draw) {
    return projections_case(c, draw, format_for(draw));
}

static bool make_experts(Case *c, Draw *draw) {
    return experts_case(c, draw, format_for(draw));
}

// With the quantising of the activations. The row's `option` is its groups.
static bool make_timed(Case *c, Draw *draw) {
    const Shape s = draw->shape;
    product_case(c, &(Sample){{.m = s.m,
                               s.k,
                               s.n,
                               draw->row->option,
                               1,
                               .dtype = SGB_BF16,
                               SGB_BF16,
                               .format = SGB_FORMAT_FP8_BLOCK},
                              .timed = true});
    case_buffer(c, &((SgbFp8Product *)c->descriptor)->weights)->rotates = s.m <= ROTATING_ROWS;
    c->label =
        (Label){draw->row->option ? "grouped" : "forward", SGB_BF16,     SGB_TIER_TENSOR, s.m, s.k, s.n, true,
                2.0 * (double)s.m * (double)(s.n * s.k),   case_bytes(c)};
    return true;
}

const Row fp8_rows[] = {
    {"quantising activations", COMPARED, make_encoding, 240, 41},
    {"products", EACH_VARIANT, make_product, 248, 43},
    {"chains", EACH_VARIANT, make_chains, 5 * VALUES_KINDS, 13},
    {"large products", EACH_VARIANT, make_large, 12},
    {"projections", EACH_VARIANT, make_projections, 120, 23},
    {"long and wide projections", EACH_VARIANT, make_projections, 24, .option = 1},
    {"experts", EACH_VARIANT, make_experts, 40, 3},
    {"digest of activations", DIGESTED, make_encoding, 72, .tier = SGB_TIER_SCALAR},
    {"digest of products", DIGESTED, make_product, 93, .tier = SGB_TIER_TENSOR},
    {"digest of chains", DIGESTED, make_chains, 5 * VALUES_KINDS, .tier = SGB_TIER_TENSOR},
    {"digest of projections", DIGESTED, make_projections, 16, .tier = SGB_TIER_TENSOR},
    {"digest of experts", DIGESTED, make_experts, 4, .tier = SGB_TIER_TENSOR},
    {"fp8-products", TIMED, make_timed, 1,
     .shapes = (const Shape[]){{1, 4096, 12288},
                               {64, 4096, 12288},
                               {256, 4096, 12288},
                               {4096, 4096, 12288},
                               {4096, 12288, 4096},
                               {0}}},
    {"fp8-products", TIMED, make_timed, 1, .option = 64, .shapes = (const Shape[]){{16384, 2048, 768}, {0}}},
    {NULL}};
