// The cases of the 1-bit operations.
#include "cases/dense.h"
#include "harness/race.h"

// `skew` moves buffers and rows off their alignment by that many elements.
static void signs_case(Case *c, bool packs, int64_t rows, int64_t columns, int type, int skew,
                       uint64_t seed) {
    const int64_t words = sgb_ceil_div(columns, 32);
    const int size = sgb_type_size(type);
    SgbSigns *s = case_start(c, packs ? "pack_signs" : "unpack_signs",
                             &(SgbSigns){0, 0, 0, rows, columns, words + skew, columns + skew, type});
    const int64_t bits = span_bytes(rows, words, s->ldbits, 4),
                  values = span_bytes(rows, columns, s->ldvalues, size);
    case_describe(c, "%d x %d %s, skew %d", (int)rows, (int)columns, type_name(type), skew);
    fill_bytes(c, (packs ? case_output : case_input)(c, "bits", &s->bits, bits, 4 * skew), bits, seed);
    fill_bytes(c, (packs ? case_input : case_output)(c, "values", &s->values, values, size * skew), values,
               seed + 1);
}

static void narrow(void *descriptor, Window w) {
    SgbBinaryProduct *b = descriptor;
    b->out += (uint64_t)((w.row * b->ldout + w.column) *
                         (b->out_dtype == SGB_I32 ? 4 : sgb_type_size(b->out_dtype)));
    b->x += (uint64_t)(4 * w.row * b->ldx);
    b->w += (uint64_t)(4 * w.column * b->ldw);
    b->row_scales += b->row_scales ? 4 * (uint64_t)w.row : 0;
    b->column_scales += b->column_scales ? 4 * (uint64_t)w.column : 0;
    b->bias += b->bias ? 4 * (uint64_t)w.column : 0;
    b->m = w.rows;
    b->n = w.columns;
}

// The seed also picks the mode, the output type and the vectors. Padding bits are random.
// With a `skew` of 0, rows are on 16 bytes.
static void binary_case(Case *c, int64_t m, int64_t n, int64_t k, int skew, uint64_t seed) {
    static const int TYPES[] = {SGB_I32, SGB_F32, SGB_BF16, SGB_F16};
    const int64_t words = sgb_ceil_div(k, 32), pitch = skew ? words + skew - 1 : sgb_round_up(words, 4);
    SgbBinaryProduct *b = case_start(c, "binary_product",
                                     &(SgbBinaryProduct){.m = m,
                                                         .n = n,
                                                         .k = k,
                                                         .ldout = n + skew,
                                                         .ldx = pitch,
                                                         .ldw = pitch,
                                                         .mode = seed / 4 % 3 == 0,
                                                         .out_dtype = TYPES[seed % 4]});
    const int size = seed % 4 < 2 ? 4 : 2;
    case_describe(c, "m %d n %d k %d, mode %d, type %d, skew %d", (int)m, (int)n, (int)k, b->mode,
                  b->out_dtype, skew);
    fill_bytes(c, case_input(c, "x", &b->x, span_bytes(m, words, pitch, 4), 4 * skew),
               span_bytes(m, words, pitch, 4), seed);
    fill_bytes(c, case_input(c, "w", &b->w, span_bytes(n, words, pitch, 4), 4 * skew),
               span_bytes(n, words, pitch, 4), seed + 1);
    uint64_t *const vectors[] = {&b->row_scales, &b->column_scales, &b->bias};
    for (int i = 0; i < 3 && b->out_dtype != SGB_I32; i++)
        if (seed / 12 >> i & 1)
            fill_matrix(c, case_input(c, "a vector", vectors[i], 4 * (i ? n : m), 4 * skew), SGB_F32, 1,
                        i ? n : m, 0, (Values)(seed / 96 % VALUES_KINDS), seed + 2 + (uint64_t)i);
    case_output(c, "out", &b->out, span_bytes(m, n, b->ldout, size), size * skew);
    c->narrow = narrow;
    c->rows = m;
    c->columns = n;
}

static bool make_edges(Case *c, Draw *draw) {
    const SgbKernelInfo *kernel = draw->kernel;
    uint64_t *random = &draw->random;
    const int i = draw->index;
    const bool tidy = i % 5 < 3; // as wgmma needs
    const int64_t m = around(kernel->tile_m, i, random), n = around(kernel->tile_n, i + i / 6 + 2, random);
    const int64_t k = i % 7 == 0 ? 65536 + random_between(random, 1, 5000)
                      : i % 2    ? around(kernel->tile_k, i / 2, random)
                                 : 1 + random_size(random, 15);
    const int skew = tidy ? 0 : (int)random_between(random, 0, 3);
    binary_case(c, m, sgb_round_up(n, tidy ? 8 : 1), sgb_round_up(k, tidy ? 32 : 1), skew,
                random_bits(random));
    return true;
}

// More tiles than the GPU has blocks.
static bool make_many_tiles(Case *c, Draw *draw) {
    binary_case(c, 2248, 2952, 2080, 0, random_bits(&draw->random) / 12 * 12 + 4 + (uint64_t)draw->index);
    return true;
}

static bool make_signs(Case *c, Draw *draw) {
    const int i = draw->index;
    const int64_t rows = random_size(&draw->random, 8), columns = random_size(&draw->random, 10);
    signs_case(c, i % 2, rows, columns, i / 2 % 3, i / 6 % 3, random_bits(&draw->random));
    return true;
}

static bool make_random(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    const int i = draw->index;
    const int64_t m = random_size(random, 8), n = random_size(random, 10),
                  k = i < 34 ? i : random_size(random, draw->small ? 12 : 17);
    binary_case(c, m, n, k, i % 3, random_bits(random));
    return true;
}

static bool make_digested_signs(Case *c, Draw *draw) {
    signs_case(c, draw->index % 2, 7, 101, draw->index / 2, 0, (uint64_t)draw->index / 2);
    return true;
}

static bool make_digested_gemm(Case *c, Draw *draw) {
    const uint64_t seed = 5 * (uint64_t)draw->index;
    binary_case(c, 5, 24, seed % 2 ? 1120 : 77, 0, seed);
    return true;
}

static const Shape SHAPES[] = {{32, 1024, 1024},   {32, 2048, 2048},   {128, 5120, 13824}, {128, 13824, 5120},
                               {128, 8192, 22016}, {128, 22016, 8192}, {8192, 8192, 8192}, {0}};

static bool make_timed(Case *c, Draw *draw) {
    enum { SIGNS_TO_F16 = 7 }; // the seed that picks that, with no vectors
    const Shape s = draw->shape;
    binary_case(c, s.m, s.n, s.k, 0, SIGNS_TO_F16);
    case_buffer(c, &((SgbBinaryProduct *)c->descriptor)->w)->rotates = s.m <= ROTATING_ROWS;
    c->label = (Label){
        "forward",    SGB_F16, SGB_TIER_TENSOR, s.m, s.k, s.n, true, 2.0 * (double)s.m * (double)(s.n * s.k),
        case_bytes(c)};
    return true;
}

static void enter_rivals(Race *race, const Case *c, const Draw *draw) {
    const Shape shape = draw->shape;
    Case other = {0};
    (void)c;
    layer_case(&other, (Layer){SGB_FORWARD, SGB_F16, SGB_TIER_TENSOR, true}, shape);
    race_enter_cublas(race, &other, false);
    for (int alone = 0; alone <= (shape.m > ROTATING_ROWS); alone++) {
        signs_case(&other, true, shape.m, shape.k, SGB_F16, 0, 1);
        race_enter_extra(race, alone ? "packing" : "with_packing", &other, !alone);
    }
}

const Row binary_rows[] = {{"packing", COMPARED, make_signs, 180, 37},
                           {"each kernel's edges", EACH_KERNEL, make_edges, 60},
                           {"many tiles", EACH_VARIANT, make_many_tiles, 4},
                           {"random GEMMs", COMPARED, make_random, 90, 31},
                           {"digest", DIGESTED, make_digested_signs, 6},
                           {"digest", DIGESTED, make_digested_gemm, (96 * VALUES_KINDS + 4) / 5},
                           {"binary", TIMED, make_timed, 1, .shapes = SHAPES, .enter_rivals = enter_rivals},
                           {NULL}};
