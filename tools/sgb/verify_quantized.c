// sgb verify's checks of the quantisers and the quantised products.
#include <stdio.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "verify.h"

PLANNER(quantize)
PLANNER(dequantize)
PLANNER(quantize_from_host)
PLANNER(quantized_product)

static const SgbQuantized FORMATS[] = {{.format = SGB_FORMAT_FP8},
                                       {.format = SGB_FORMAT_FP8_TENSOR},
                                       {.format = SGB_FORMAT_FP4, .group_size = 64},
                                       {.format = SGB_FORMAT_FP4, .group_size = 128},
                                       {.format = SGB_FORMAT_SIGN}};
enum { ENCODED_FORMATS = 4, ALL_FORMATS = 5 };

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

static void describe(Twin *twin, const Sample *s, int64_t m) {
    snprintf(twin->about, sizeof twin->about, "format %d, %d x %d, %d rows of type %d, skew %d, values %d",
             s->format, (int)s->rows, (int)s->columns, (int)m, s->type, s->skew, s->values);
}

// Any codes; but E4M3's NaN only among raw values, since one spoils a whole row.
static void add_weights(Twin *twin, SgbQuantized *w, const Sample *s) {
    const bool signs = w->format == SGB_FORMAT_SIGN;
    unsigned char *codes =
        twin_input(twin, "codes", &w->codes, (int64_t)w->codes_bytes, s->skew * (signs ? 4 : 1));
    fill_bytes(codes, (int64_t)w->codes_bytes, s->seed);
    for (uint64_t i = 0; w->format < SGB_FORMAT_FP4 && s->values != VALUES_RAW && i < w->codes_bytes; i++)
        codes[i] -= (codes[i] & 0x7F) == 0x7F;
    if (signs && s->seed % 3 == 0) {
        w->scales_bytes = 0;
        return;
    }
    float *scales = twin_input(twin, "scales", &w->scales, (int64_t)w->scales_bytes, 4 * s->skew);
    fill_matrix(scales, SGB_F32, 1, (int64_t)w->scales_bytes / 4, 0, s->values, s->seed + 1);
    if (s->values == VALUES_WIDE && w->scales_bytes)
        scales[0] = INFINITY;
}

typedef enum { QUANTIZE, FROM_HOST, DEQUANTIZE } Conversion;

static void check_conversion(Verifier *verifier, const Sample *s, Conversion conversion) {
    SgbQuantization q = {sizeof q, weights_of(s), .dtype = s->type};
    SgbHostQuantization h = {sizeof h, q.weights, .rows = s->rows, .columns = q.weights.columns,
                             .dtype = s->type};
    Twin twin = {conversion == QUANTIZE ? plan_quantize : plan_dequantize, &q};
    const int size = sgb_type_size(s->type);
    q.ldvalues = h.columns + (conversion == FROM_HOST ? 0 : s->skew);
    const int64_t bytes = span_bytes(h.rows, h.columns, q.ldvalues, size);
    void *host = conversion == FROM_HOST ? must_allocate((size_t)bytes, 1) : NULL;
    describe(&twin, s, 0);
    if (conversion == DEQUANTIZE) {
        add_weights(&twin, &q.weights, s);
        twin_output(&twin, "values", &q.values, bytes, size * s->skew);
    } else {
        SgbQuantized *w = host ? &h.weights : &q.weights;
        void *values = host ? host : twin_input(&twin, "values", &q.values, bytes, size * s->skew);
        fill_matrix(values, s->type, h.rows, h.columns, q.ldvalues, s->values, s->seed);
        // Scopes whose scales have no reciprocal.
        for (int64_t i = 0; s->values == VALUES_TINY && i < bytes; i += size)
            sgb_store(s->type, (uintptr_t)values + (uint64_t)i,
                      sgb_load(s->type, (uintptr_t)values + (uint64_t)i) *
                          (s->type == SGB_F16 ? 1 : 0x1p-60F));
        twin_output(&twin, "codes", &w->codes, (int64_t)w->codes_bytes, s->skew);
        twin_output(&twin, "scales", &w->scales, (int64_t)w->scales_bytes, 4 * s->skew);
    }
    if (host) {
        h.values = host;
        h.values_bytes = (uint64_t)bytes;
        twin.plan = plan_quantize_from_host;
        twin.descriptor = &h;
    }
    verify_twin(verifier, &twin);
    free(host);
}

// Every 16-bit pattern, in rows whose scale is 1 because each starts with the format's largest value.
static void check_every_value(Verifier *verifier, int format, int type) {
    SgbQuantization q = {sizeof q, weights_of(&(Sample){format, 2048, 64}), .dtype = type};
    Twin twin = {plan_quantize, &q, "every value"};
    uint16_t *values = twin_input(&twin, "values", &q.values, 2048 * 64 * 2, 0);
    const float most = q.weights.format == SGB_FORMAT_FP4 ? 6 : 448;
    for (int i = 0; i < 2048 * 64; i++) {
        values[i] = (uint16_t)(i / 2);
        if (i % 2 || fabsf(sgb_widen(type, values[i])) > most)
            sgb_store(type, (uintptr_t)&values[i], most);
    }
    twin_output(&twin, "codes", &q.weights.codes, (int64_t)q.weights.codes_bytes, 0);
    twin_output(&twin, "scales", &q.weights.scales, (int64_t)q.weights.scales_bytes, 0);
    verify_twin(verifier, &twin);
}

static Sample draw_sample(uint64_t *random, int format, int64_t rows, int64_t columns, int type) {
    Sample s = {format, rows, columns, type};
    s.skew = random_one_in(random, 2) ? 0 : (int)random_between(random, 1, 4);
    s.values = random_values(random);
    s.seed = random_bits(random);
    return s;
}

void verify_quantizers(Verifier *verifier) {
    uint64_t *random = &verifier->random;
    for (int i = 0; i < 360; i++) {
        const Conversion conversion = (Conversion)(i / 3 % 3);
        const int64_t rows = random_size(random, i % 2 ? 10 : 4),
                      columns = random_size(random, i % 2 ? 8 : 14);
        const Sample s = draw_sample(
            random, i / 9 % (conversion == DEQUANTIZE ? ALL_FORMATS : ENCODED_FORMATS), rows, columns, i % 3);
        check_conversion(verifier, &s, conversion);
    }
}

void digest_quantizers(Verifier *verifier) {
    for (int i = 0; i < ALL_FORMATS * 3 * VALUES_KINDS; i++) {
        const Sample s = {i % ALL_FORMATS, 5, 200, i / ALL_FORMATS % 3, 0, (Values)(i / ALL_FORMATS / 3),
                          (uint64_t)i};
        if (s.format < ENCODED_FORMATS)
            check_conversion(verifier, &s, QUANTIZE);
        check_conversion(verifier, &s, DEQUANTIZE);
    }
    for (int i = 0; i < 4; i++)
        check_every_value(verifier, i / 2 * 2, SGB_BF16 + i % 2);
}

// Whether it ran the kernel, which may be NULL.
static bool check_product(Verifier *verifier, const Sample *s, int operation, int64_t m,
                          const SgbKernelInfo *kernel) {
    const bool coded = s->type == SGB_E4M3;
    SgbQuantizedProduct q = {sizeof q,
                             weights_of(s),
                             .m = m,
                             .operation = operation,
                             .dtype = s->type,
                             .out_dtype = s->seed / 4 % 2 ? SGB_F32
                                          : coded         ? SGB_BF16
                                                          : s->type,
                             .force = kernel            ? kernel->variant
                                      : s->seed / 8 % 2 ? "dequantize"
                                                        : NULL};
    const int64_t n = operation == SGB_FORWARD ? q.weights.rows : q.weights.columns,
                  k = q.weights.rows + q.weights.columns - n;
    const int size = coded ? 1 : 2, out_size = sgb_type_size(q.out_dtype);
    Twin twin = {plan_quantized_product, &q};
    describe(&twin, s, m);
    q.lda = k + s->skew;
    q.ldout = n + s->skew;
    add_weights(&twin, &q.weights, s);
    unsigned char *a = twin_input(&twin, "a", &q.a, span_bytes(m, k, q.lda, size), size * s->skew);
    for (int64_t row = 0; coded && row < m; row++) {
        fill_bytes(a + row * q.lda, k, s->seed + (uint64_t)row);
        for (int64_t i = row * q.lda; row != 1 && i < row * q.lda + k; i++)
            a[i] -= (a[i] & 0x7F) == 0x7F;
    }
    if (!coded)
        fill_matrix(a, s->type, m, k, q.lda, s->values == VALUES_WIDE ? VALUES_ORDINARY : s->values,
                    s->seed + 2);
    if (s->seed / 2 % 2)
        fill_matrix(twin_input(&twin, "bias", &q.bias, 4 * n, 4 * s->skew), SGB_F32, 1, n, 0, s->values,
                    s->seed + 3);
    twin_output(&twin, "out", &q.out, span_bytes(m, n, q.ldout, out_size), out_size * s->skew);
    return verify_twin(verifier, &twin) && kernel && strcmp(twin.info.kernel, kernel->name) == 0;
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

static void check_kernel(Verifier *verifier, const SgbKernelInfo *kernel) {
    uint64_t *random = &verifier->random;
    const bool forward = kernel->layouts >> SGB_TRANSPOSE_B & 1;
    bool reached = false;
    for (int i = 0; i < 18; i++) {
        const int64_t m = around(kernel->tile_m, i, random),
                      n = around(kernel->tile_n, i + i / 6 + 2, random);
        // Long reductions go round the stages more than once.
        int64_t k = i % 2 ? around(kernel->tile_k, i / 2, random)
                          : kernel->tile_k * (kernel->stages + 2) + random_between(random, -9, 9);
        k = i % 3 == 1 ? k : sgb_round_up(k, i % 2 ? 16 : 128); // as TMA needs
        const int type =
            kernel->dtypes >> SGB_E4M3 & 1 ? SGB_E4M3 : (int)random_between(random, SGB_BF16, SGB_F16);
        Sample s = draw_sample(random, format_of(kernel, i / 2), forward ? n : k, forward ? k : n, type);
        s.skew *= i % 3 == 0 ? 0 : i % 3 == 2 ? 16 : 1;
        reached |= check_product(verifier, &s, forward ? SGB_FORWARD : SGB_BACKWARD_DX, m, kernel);
    }
    require_reached(verifier, kernel, reached);
}

void verify_quantized_products(Verifier *verifier) {
    uint64_t *random = &verifier->random;
    for (int i = 0; i < verifier->info.kernels; i++) {
        const SgbKernelInfo kernel = kernel_info(verifier->engine, i);
        show_progress("verifying", kernel.name, i, verifier->info.kernels);
        if (kernel.family == SGB_FAMILY_QUANTIZED && kernel.role == SGB_KERNEL_PRODUCT)
            check_kernel(verifier, &kernel);
    }
    for (int i = 0; i < 120; i++) {
        const int64_t m = random_size(random, 9), rows = random_size(random, 9),
                      columns = random_size(random, 9);
        const Sample s = draw_sample(random, i % ALL_FORMATS, rows, columns,
                                     i % 20 == 4 ? SGB_E4M3 : SGB_BF16 + i / 10 % 2);
        check_product(verifier, &s, i % 2 ? SGB_BACKWARD_DX : SGB_FORWARD, m, NULL);
    }
}

void digest_quantized_products(Verifier *verifier) {
    for (int i = 0; i < ALL_FORMATS * 4 * VALUES_KINDS; i++) {
        const int kind = i / ALL_FORMATS % 4;
        Sample s = {i % ALL_FORMATS, 21, 150, SGB_BF16 + kind / 2, 0, (Values)(i / ALL_FORMATS / 4),
                    (uint64_t)i * 7};
        check_product(verifier, &s, kind % 2 ? SGB_BACKWARD_DX : SGB_FORWARD, 3, NULL);
        s.type = SGB_E4M3;
        if (s.format == 4 && kind == 0)
            check_product(verifier, &s, SGB_FORWARD, 3, NULL);
    }
}
