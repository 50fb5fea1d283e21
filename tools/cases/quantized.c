// The cases of the quantisers and the quantised GEMM.
#include "cases/dense.h"
#include "harness/race.h"

static const SgbQuantized FORMATS[] = {{.format = SGB_FORMAT_FP8},
                                       {.format = SGB_FORMAT_FP8_TENSOR},
                                       {.format = SGB_FORMAT_FP4, .group_size = 64},
                                       {.format = SGB_FORMAT_FP4, .group_size = 128},
                                       {.format = SGB_FORMAT_SIGN},
                                       {.format = SGB_FORMAT_FP8_BLOCK}};
// Blocks have a row of their own.
enum { ENCODED_FORMATS = 4, ALL_FORMATS = 5, BLOCKS = 5 };

// A matrix and its seeded contents. `skew` moves buffers and rows off their alignment by that many elements.
typedef struct {
    int format;
    int64_t rows, columns;
    int type, skew;
    Values values;
    uint64_t seed;
} Sample;

static SgbQuantized weights_of(const Sample *s) {
    SgbQuantized w = FORMATS[s->format];
    w.rows = s->rows;
    w.columns = w.group_size ? sgb_round_up(s->columns, w.group_size) : s->columns;
    must(sgb_quantized_sizes(&w));
    return w;
}

static void describe(Case *c, const Sample *s, int64_t m) {
    case_describe(c, "format %d, %d x %d, %d rows of type %d, skew %d, values %d", s->format, (int)s->rows,
                  (int)s->columns, (int)m, s->type, s->skew, s->values);
}

// Any codes; but E4M3's NaN only among raw values, since one spoils a whole row.
static void add_weights(Case *c, SgbQuantized *w, const Sample *s) {
    const bool signs = w->format == SGB_FORMAT_SIGN;
    unsigned char *codes =
        case_input(c, "codes", &w->codes, (int64_t)w->codes_bytes, s->skew * (signs ? 4 : 1));
    fill_bytes(c, codes, (int64_t)w->codes_bytes, s->seed);
    for (uint64_t i = 0;
         w->format != SGB_FORMAT_FP4 && !signs && s->values != VALUES_RAW && !c->hollow && i < w->codes_bytes;
         i++)
        codes[i] -= (codes[i] & 0x7F) == 0x7F;
    if (signs && s->seed % 3 == 0) {
        w->scales_bytes = 0;
        return;
    }
    float *scales = case_input(c, "scales", &w->scales, (int64_t)w->scales_bytes, 4 * s->skew);
    fill_matrix(c, scales, SGB_F32, 1, (int64_t)w->scales_bytes / 4, 0, s->values, s->seed + 1);
    if (s->values == VALUES_WIDE && w->scales_bytes && !c->hollow)
        scales[0] = INFINITY;
}

typedef enum { QUANTIZE, FROM_HOST, DEQUANTIZE } Conversion;

static void add_encoded(Case *c, const SgbQuantized *w, int skew) {
    case_output(c, "codes", &w->codes, (int64_t)w->codes_bytes, skew);
    case_output(c, "scales", &w->scales, (int64_t)w->scales_bytes, 4 * skew);
}

static void add_values(Case *c, const Sample *s, const void *field, int64_t columns, int64_t pitch) {
    const int size = sgb_type_size(s->type);
    const int64_t bytes = span_bytes(s->rows, columns, pitch, size);
    void *values = case_input(c, "values", field, bytes, size * s->skew);
    fill_matrix(c, values, s->type, s->rows, columns, pitch, s->values, s->seed);
    // Scopes whose scales have no reciprocal.
    for (int64_t i = 0; s->values == VALUES_TINY && !c->hollow && i < bytes; i += size)
        sgb_store(s->type, (uintptr_t)values + (uint64_t)i,
                  sgb_load(s->type, (uintptr_t)values + (uint64_t)i) * (s->type == SGB_F16 ? 1 : 0x1p-60F));
}

static void conversion_case(Case *c, const Sample *s, Conversion conversion) {
    const SgbQuantized w = weights_of(s);
    const int size = sgb_type_size(s->type);
    if (conversion == FROM_HOST) {
        SgbHostQuantization *h =
            case_start(c, "quantize_from_host",
                       &(SgbHostQuantization){0, w, NULL, (uint64_t)(w.rows * w.columns * size), w.rows,
                                              w.columns, s->type});
        add_values(c, s, &h->values, w.columns, w.columns);
        case_buffer(c, &h->values)->on_host = true;
        add_encoded(c, &h->weights, s->skew);
    } else {
        SgbQuantization *q = case_start(c, conversion == QUANTIZE ? "quantize" : "dequantize",
                                        &(SgbQuantization){0, w, 0, w.columns + s->skew, s->type});
        if (conversion == QUANTIZE) {
            add_values(c, s, &q->values, w.columns, q->ldvalues);
            add_encoded(c, &q->weights, s->skew);
        } else {
            add_weights(c, &q->weights, s);
            case_output(c, "values", &q->values, span_bytes(w.rows, w.columns, q->ldvalues, size),
                        size * s->skew);
        }
    }
    describe(c, s, 0);
}

static Sample draw_sample(uint64_t *random, int format, int64_t rows, int64_t columns, int type) {
    Sample s = {format, rows, columns, type};
    s.skew = random_one_in(random, 2) ? 0 : (int)random_between(random, 1, 4);
    s.values = random_values(random);
    s.seed = random_bits(random);
    return s;
}

static bool make_conversion(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    const int i = draw->index;
    const Conversion conversion = (Conversion)(i / 3 % 3);
    const int64_t rows = random_size(random, i % 2 ? 10 : 4), columns = random_size(random, i % 2 ? 8 : 14);
    const Sample s = draw_sample(random, i / 9 % (conversion == DEQUANTIZE ? ALL_FORMATS : ENCODED_FORMATS),
                                 rows, columns, i % 3);
    conversion_case(c, &s, conversion);
    return true;
}

static bool make_digested_conversion(Case *c, Draw *draw) {
    const int i = draw->index / 2;
    const Sample s = {i % ALL_FORMATS, 5, 200, i / ALL_FORMATS % 3, 0, (Values)(i / ALL_FORMATS / 3),
                      (uint64_t)i};
    if (draw->index % 2 == 0 && s.format >= ENCODED_FORMATS)
        return false;
    conversion_case(c, &s, draw->index % 2 ? DEQUANTIZE : QUANTIZE);
    return true;
}

// Every 16-bit pattern, in rows whose scale is 1 because each starts with the format's largest value.
static bool make_every_value(Case *c, Draw *draw) {
    const int type = SGB_BF16 + draw->index % 2;
    SgbQuantization *q = case_start(
        c, "quantize",
        &(SgbQuantization){0, weights_of(&(Sample){draw->index / 2 * 2, 2048, 64}), .dtype = type});
    uint16_t *values = case_input(c, "values", &q->values, 2048 * 64 * 2, 0);
    const float most = q->weights.format == SGB_FORMAT_FP4 ? 6 : 448;
    for (int i = 0; i < 2048 * 64 && !c->hollow; i++) {
        values[i] = (uint16_t)(i / 2);
        if (i % 2 || fabsf(sgb_widen(type, values[i])) > most)
            sgb_store(type, (uintptr_t)&values[i], most);
    }
    add_encoded(c, &q->weights, 0);
    case_describe(c, "every value");
    return true;
}

// Only the forward GEMM's columns are rows of the weights, and can be narrowed.
static void narrow(void *descriptor, Window w) {
    SgbQuantizedProduct *q = descriptor;
    SgbQuantized *weights = &q->weights;
    q->a += (uint64_t)(w.row * q->lda * (q->dtype == SGB_E4M3 ? 1 : 2));
    q->out += (uint64_t)((w.row * q->ldout + w.column) * sgb_type_size(q->out_dtype));
    q->m = w.rows;
    if (q->operation != SGB_FORWARD || weights->rows == 0)
        return;
    const uint64_t codes = weights->codes_bytes / (uint64_t)weights->rows,
                   scales = weights->scales_bytes / (uint64_t)weights->rows;
    weights->codes += (uint64_t)w.column * codes;
    weights->scales += (uint64_t)w.column * scales;
    weights->codes_bytes = (uint64_t)w.columns * codes;
    weights->scales_bytes = (uint64_t)w.columns * scales;
    weights->rows = w.columns;
    q->bias += q->bias ? 4 * (uint64_t)w.column : 0;
}

static SgbQuantizedProduct *start_gemm(Case *c, const SgbQuantizedProduct *q) {
    SgbQuantizedProduct *own = case_start(c, "quantized_product", q);
    c->narrow = narrow;
    c->rows = q->m;
    c->columns = q->operation == SGB_FORWARD ? q->weights.rows : 1;
    return own;
}

static void quantized_case(Case *c, const Sample *s, int operation, int64_t m) {
    const bool coded = s->type == SGB_E4M3;
    SgbQuantizedProduct *q = start_gemm(
        c, &(SgbQuantizedProduct){0, weights_of(s), .m = m, .operation = operation, .dtype = s->type,
                                  .out_dtype = s->seed / 4 % 2 ? SGB_F32
                                               : coded         ? SGB_BF16
                                                               : s->type,
                                  .force = s->seed / 8 % 2 ? "dequantize" : NULL});
    const int64_t n = operation == SGB_FORWARD ? q->weights.rows : q->weights.columns,
                  k = q->weights.rows + q->weights.columns - n;
    const int size = coded ? 1 : 2, out_size = sgb_type_size(q->out_dtype);
    describe(c, s, m);
    q->lda = k + s->skew;
    q->ldout = n + s->skew;
    add_weights(c, &q->weights, s);
    unsigned char *a = case_input(c, "a", &q->a, span_bytes(m, k, q->lda, size), size * s->skew);
    for (int64_t row = 0; coded && !c->hollow && row < m; row++) {
        fill_bytes(c, a + row * q->lda, k, s->seed + (uint64_t)row);
        for (int64_t i = row * q->lda; row != 1 && i < row * q->lda + k; i++)
            a[i] -= (a[i] & 0x7F) == 0x7F;
    }
    if (!coded)
        fill_matrix(c, a, s->type, m, k, q->lda, s->values == VALUES_WIDE ? VALUES_ORDINARY : s->values,
                    s->seed + 2);
    if (s->seed / 2 % 2)
        fill_matrix(c, case_input(c, "bias", &q->bias, 4 * n, 4 * s->skew), SGB_F32, 1, n, 0, s->values,
                    s->seed + 3);
    case_output(c, "out", &q->out, span_bytes(m, n, q->ldout, out_size), out_size * s->skew);
}

// A kernel's name ends with what it decodes.
static int format_of(const SgbKernelInfo *kernel, int turn) {
    const char *decoding = kernel->name + strlen(kernel->variant) + 1;
    if (strncmp(decoding, "sign", 4) == 0)
        return 4;
    return strcmp(decoding, "fp8") == 0   ? 0
           : strcmp(decoding, "fp4") == 0 ? 2 + turn % 2
                                          : 2 + (strcmp(decoding, "fp4_128") == 0);
}

static bool make_edges(Case *c, Draw *draw) {
    const SgbKernelInfo *kernel = draw->kernel;
    uint64_t *random = &draw->random;
    const int i = draw->index;
    const bool forward = kernel->layouts >> SGB_TRANSPOSE_B & 1;
    const int64_t m = around(kernel->tile_m, i, random), n = around(kernel->tile_n, i + i / 6 + 2, random);
    // Long reductions go round the stages more than once.
    int64_t k = i % 2 ? around(kernel->tile_k, i / 2, random)
                      : kernel->tile_k * (kernel->stages + 2 + i % 4 * 3) + random_between(random, -9, 9);
    k = i % 3 == 1 ? k : sgb_round_up(k, i % 2 ? 16 : 128); // as TMA needs
    const int type =
        kernel->dtypes >> SGB_E4M3 & 1 ? SGB_E4M3 : (int)random_between(random, SGB_BF16, SGB_F16);
    Sample s = draw_sample(random, format_of(kernel, i / 2), forward ? n : k, forward ? k : n, type);
    s.skew *= i % 3 == 0 ? 0 : i % 3 == 2 ? 16 : 1;
    quantized_case(c, &s, forward ? SGB_FORWARD : SGB_BACKWARD_DX, m);
    // One scale that does not split changes the decoder for some stages.
    const SgbQuantized *w = &((SgbQuantizedProduct *)c->descriptor)->weights;
    if (forward && i % 4 == 0 && w->group_size && !c->hollow) {
        const Buffer *scales = case_buffer(c, &w->scales);
        ((float *)(scales->first +
                   scales->start))[random_between(random, 0, w->columns / w->group_size - 1)] = 0x1.01p-120F;
    }
    return true;
}

static bool make_random(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    const int i = draw->index, bits = draw->small ? 7 : 9;
    const int64_t m = random_size(random, bits), rows = random_size(random, bits),
                  columns = random_size(random, bits);
    const Sample s =
        draw_sample(random, i % ALL_FORMATS, rows, columns, i % 20 == 4 ? SGB_E4M3 : SGB_BF16 + i / 10 % 2);
    quantized_case(c, &s, i % 2 ? SGB_BACKWARD_DX : SGB_FORWARD, m);
    return true;
}

static bool make_blocks(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    const int i = draw->index, kind = i % 5; // a conversion, or one of the two GEMMs
    const int64_t rows = around(128, i / 5, random), columns = around(128, i / 5 + i / 30 + 2, random);
    const Sample s = draw_sample(random, BLOCKS, rows, columns, kind > DEQUANTIZE ? SGB_BF16 + i % 2 : i % 3);
    if (kind <= DEQUANTIZE) {
        conversion_case(c, &s, (Conversion)kind);
    } else {
        quantized_case(c, &s, kind % 2 ? SGB_FORWARD : SGB_BACKWARD_DX, random_size(random, 4));
        c->narrow = NULL;
    }
    return true;
}

// Every other index is for sign weights with E4M3 activations.
static bool make_digested_gemm(Case *c, Draw *draw) {
    const int i = draw->index / 2, kind = i / ALL_FORMATS % 4;
    const Sample s = {i % ALL_FORMATS,
                      21,
                      150,
                      draw->index % 2 ? SGB_E4M3 : SGB_BF16 + kind / 2,
                      0,
                      (Values)(i / ALL_FORMATS / 4),
                      (uint64_t)i * 7};
    if (s.type == SGB_E4M3 && (s.format != 4 || kind != 0))
        return false;
    quantized_case(c, &s, kind % 2 ? SGB_BACKWARD_DX : SGB_FORWARD, 3);
    return true;
}

static const Shape SHAPES[] = {{0, 4096, 14336}, {0, 14336, 4096}, {0, 8192, 8192}, {0}};

static void timed_quantizer(Case *c, int format, Shape shape) {
    SgbQuantization *q = case_start(
        c, "quantize",
        &(SgbQuantization){0, {.rows = shape.n, .columns = shape.k, .format = format}, .dtype = SGB_BF16});
    must(sgb_quantized_sizes(&q->weights));
    add_encoded(c, &q->weights, 0);
    fill_quickly(c, case_input(c, "values", &q->values, 2 * shape.n * shape.k, 0), SGB_BF16,
                 shape.n * shape.k, PART_B);
    for (int i = 0; i < c->count; i++)
        c->buffers[i].rotates = true;
}

// The weights are those that the baseline multiplies, quantised.
static bool make_timed(Case *c, Draw *draw) {
    static const int64_t BATCHES[] = {1, 16, 64, 2048};
    const Shape s = {draw->shape.m ? draw->shape.m : BATCHES[draw->index], draw->shape.k, draw->shape.n};
    Case source = {c->hollow};
    if (draw->shape.m && draw->index > 0)
        return false;
    timed_quantizer(&source, draw->row->option, s);
    case_advance(&source, draw->producer);
    SgbQuantizedProduct *q = start_gemm(
        c, &(SgbQuantizedProduct){0, ((SgbQuantization *)source.descriptor)->weights, .m = s.m, .ldout = s.n,
                                  .lda = s.k, .dtype = SGB_BF16, .out_dtype = SGB_BF16});
    for (int i = 0; i < 2; i++) {
        const Buffer *made = &source.buffers[i];
        void *to =
            case_input(c, made->name, i ? &q->weights.scales : &q->weights.codes, (int64_t)made->length, 0);
        memcpy(to, made->first + made->start, c->hollow ? 0 : made->length);
        c->buffers[i].rotates = s.m <= ROTATING_ROWS;
    }
    case_free(&source);
    fill_quickly(c, case_input(c, "a", &q->a, 2 * s.m * s.k, 0), SGB_BF16, s.m * s.k, PART_A);
    case_output(c, "out", &q->out, 2 * s.m * s.n, 0);
    c->label = (Label){
        "forward",    SGB_BF16, SGB_TIER_TENSOR, s.m, s.k, s.n, true, 2.0 * (double)s.m * (double)(s.n * s.k),
        case_bytes(c)};
    return true;
}

static void enter_rivals(Race *race, const Case *c, const Draw *draw) {
    const Shape shape = {c->label.m, c->label.k, c->label.n};
    const int format = draw->row->option;
    Case other = {0};
    layer_case(&other, (Layer){SGB_FORWARD, SGB_BF16, SGB_TIER_TENSOR, true}, shape);
    race_enter_cublas(race, &other, false);
    for (int i = 0; shape.m == 1 && i < (format == SGB_FORMAT_FP8 ? 3 : 1); i++) {
        timed_quantizer(&other, (int[]){format, SGB_FORMAT_FP8_TENSOR, SGB_FORMAT_FP8_BLOCK}[i], shape);
        race_enter_extra(race, (const char *[]){"quantize", "quantize_tensor", "quantize_blocks"}[i], &other,
                         false);
    }
}

const Row quantized_rows[] = {
    {"quantisers", COMPARED, make_conversion, 360, 46},
    {"each kernel's edges", EACH_KERNEL, make_edges, 18},
    {"random GEMMs", COMPARED, make_random, 120, 43},
    {"blocks of 128 x 128", COMPARED, make_blocks, 120, 17},
    {"digest", DIGESTED, make_digested_conversion, 2 * ALL_FORMATS * 3 * VALUES_KINDS},
    {"digest", DIGESTED, make_every_value, 4},
    {"digest", DIGESTED, make_digested_gemm, 2 * ALL_FORMATS * 4 * VALUES_KINDS, .tier = SGB_TIER_TENSOR},
    {"fp8", TIMED, make_timed, 4, .option = SGB_FORMAT_FP8, .shapes = SHAPES, .enter_rivals = enter_rivals},
    {"fp4", TIMED, make_timed, 4, .option = SGB_FORMAT_FP4, .shapes = SHAPES, .enter_rivals = enter_rivals},
    {NULL}};
