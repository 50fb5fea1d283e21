// The plain loops against real hardware and f64, and the vectorised paths against the plain loops.
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "cpu/cpu.h"
#include "cpu/tensor_core.h"
#include "support/test.h"

static const int32_t DEVICES[] = {SGB_DEVICE_CPU, SGB_DEVICE_CPU_AMPERE};

// See tests/data/README.md.
typedef struct {
    uint16_t a[16], b[16];
    uint32_t c, d;
} Step;

static uint32_t replay(const Step *step, int type, int arithmetic) {
    const SgbTensorModel model = sgb_tensor_model(arithmetic);
    float a[16], b[16], chain = sgb_from_bits(step->c);
    for (int i = 0; i < 16; i++) {
        a[i] = sgb_widen(type, step->a[i]);
        b[i] = sgb_widen(type, step->b[i]);
    }
    for (int first = 0; first < 16; first += model.terms)
        chain = sgb_tensor_block(&model, type, a + first, b + first, model.terms, chain);
    return sgb_round_f32(chain);
}

// The other arithmetic must fail on some step, or the file would prove nothing.
static void assert_reproduces(const char *folder, const char *gpu, int arithmetic) {
    for (int type = SGB_BF16; type <= SGB_F16; type++) {
        char path[1024];
        snprintf(path, sizeof path, "%s/%s-%s.bin", folder, gpu, type_name(type));
        FILE *file = fopen(path, "rb");
        assert_non_null(file);
        int steps = 0, telling = 0;
        for (Step step; fread(&step, sizeof step, 1, file) == 1; steps++) {
            assert_int_equal(replay(&step, type, arithmetic), step.d);
            telling +=
                replay(&step, type, SGB_ARITHMETIC_AMPERE + SGB_ARITHMETIC_HOPPER - arithmetic) != step.d;
        }
        fclose(file);
        print_message("%s-%s: %d steps\n", gpu, type_name(type), steps);
        assert_true(steps >= 1000 && telling > 0);
    }
}

TEST(the_model_reproduces_an_h200) {
    assert_non_null(getenv("SGB_TEST_DATA"));
    assert_reproduces(getenv("SGB_TEST_DATA"), "h200", SGB_ARITHMETIC_HOPPER);
}

typedef struct {
    unsigned char a[64], b[64];
    uint32_t d;
} Fp8Steps;

static uint32_t replay_fp8(const SgbEngine *engine, const Fp8Steps *steps) {
    _Alignas(16) const Fp8Steps own = *steps;
    const float one = 1.0F;
    uint32_t d = 0;
    const SgbFp8Product product = {sizeof product,
                                   (uintptr_t)&d,
                                   (uintptr_t)own.a,
                                   (uintptr_t)&one,
                                   (uintptr_t)own.b,
                                   (uintptr_t)&one,
                                   .m = 1,
                                   .k = 64,
                                   .n = 1,
                                   .dtype = SGB_E4M3,
                                   .out_dtype = SGB_F32,
                                   .format = SGB_FORMAT_FP8_BLOCK};
    assert_ok(sgb_fp8_product(engine, &product, NULL));
    return d;
}

// The plain loops and the widest vectors do, and widened codes do not.
TEST(fp8_products_reproduce_an_h200) {
    SgbEngine *engines[] = {make_engine(SGB_DEVICE_CPU, "plain", 0), make_engine(SGB_DEVICE_CPU, NULL, 0),
                            make_engine(SGB_DEVICE_CPU_BLACKWELL, NULL, 0)};
    char path[1024];
    snprintf(path, sizeof path, "%s/h200-e4m3.bin", getenv("SGB_TEST_DATA"));
    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    for (size_t i = 0; i < SGB_COUNT(engines); i++)
        assert_ok(sgb_engine_load(engines[i], SGB_FAMILY_FP8));
    int count = 0, telling = 0;
    for (Fp8Steps steps; fread(&steps, sizeof steps, 1, file) == 1; count++) {
        assert_int_equal(replay_fp8(engines[0], &steps), steps.d);
        assert_int_equal(replay_fp8(engines[1], &steps), steps.d);
        telling += replay_fp8(engines[2], &steps) != steps.d;
    }
    fclose(file);
    assert_true(count >= 1000 && telling > 0);
    for (size_t i = 0; i < SGB_COUNT(engines); i++)
        sgb_engine_destroy(engines[i]);
}

TEST(the_model_reproduces_the_published_gpus) {
    const char *folder = getenv("SGB_PUBLIC_VECTORS");
    if (!folder)
        skip();
    assert_reproduces(folder, "a100", SGB_ARITHMETIC_AMPERE);
    assert_reproduces(folder, "a2", SGB_ARITHMETIC_AMPERE);
    assert_reproduces(folder, "ada", SGB_ARITHMETIC_AMPERE);
    assert_reproduces(folder, "h100", SGB_ARITHMETIC_HOPPER);
    assert_reproduces(folder, "b200", SGB_ARITHMETIC_HOPPER);
}

static double element(const Case *staged, int part, int type, int64_t index) {
    const Buffer *buffer = &staged->buffers[part];
    return sgb_load(type, (uintptr_t)buffer->first + buffer->start + (uint64_t)(index * sgb_type_size(type)));
}

// The usual bound: k steps, each off by at most one unit in the last place of the sum of magnitudes.
static void assert_close_to_f64(const Case *staged) {
    const SgbProduct *p = product_in(staged);
    double error = 0, norm = 0;
    for (int64_t i = 0; i < p->m; i++)
        for (int64_t j = 0; j < p->n; j++) {
            double exact = p->beta * element(staged, PART_C, SGB_F32, i * p->ldc + j),
                   magnitude = fabs(exact);
            for (int64_t t = 0; t < p->k; t++) {
                const double term = p->alpha * element(staged, PART_A, p->dtype, i * p->lda + t) *
                                    element(staged, PART_B, p->dtype, t * p->ldb + j);
                exact += term;
                magnitude += fabs(term);
            }
            const double off = ((const float *)result_row(staged, 0, i))[j] - exact;
            assert_true(fabs(off) <= (double)(p->k + 3) * 0x1p-23 * magnitude);
            error += off * off;
            norm += exact * exact;
        }
    assert_true(sqrt(error / norm) < 1e-5);
}

TEST(the_plain_loops_are_close_to_f64) {
    uint64_t random = test_seed();
    for (int i = 0; i < 4 * KINDS; i++) {
        SgbEngine *plain = make_engine(DEVICES[i / KINDS % 2], "plain", 0);
        Gemm gemm = gemm_of_kind(i, 7, 9, random_between(&random, 1, 2000), SGB_SCALED);
        gemm.seed = random_bits(&random);
        gemm.addend = ADDEND_APART;
        gemm.product.out_dtype = SGB_F32;
        gemm.product.segment = i < 2 * KINDS ? 0 : 128;
        gemm.product.alpha = -1.7F;
        gemm.product.beta = 0.3F;
        Case staged = stage_gemm(&gemm, plain, NULL);
        assert_ok(case_enqueue(&staged, NULL));
        case_fetch(&staged);
        assert_close_to_f64(&staged);
        case_free(&staged);
        sgb_engine_destroy(plain);
    }
}

// Around a vector, a tile, a block and a panel.
static int64_t edgy_size(uint64_t *random, int64_t most) {
    static const int64_t EDGES[] = {2, 4, 8, 16, 32, 128, 256};
    return sgb_min(EDGES[random_between(random, 0, SGB_COUNT(EDGES) - 1)] + random_between(random, -1, 1),
                   most);
}

TEST(every_vectorised_path_equals_the_plain_loops) {
    uint64_t random = test_seed();
    for (size_t device = 0; device < SGB_COUNT(DEVICES); device++) {
        SgbEngine *plain = make_engine(DEVICES[device], "plain", 0),
                  *engine = make_engine(DEVICES[device], NULL, 3);
        for (int i = 0; i < 150; i++) {
            const int64_t m = edgy_size(&random, 129), n = edgy_size(&random, m > 40 ? 33 : 257),
                          k = edgy_size(&random, 300000 / (m * n));
            Gemm gemm =
                gemm_of_kind(i % 2 ? i / 2 : 3 + i / 2 % 2, m, n, k, (uint32_t)random_between(&random, 0, 3));
            gemm_vary(&gemm, &random);
            gemm_scatter(&gemm, false, &random);
            gemm.values = (Values)random_between(&random, 0, VALUES_KINDS - 1);
            gemm.bias_gradient = random_one_in(&random, 20);
            Case staged = stage_gemm(&gemm, engine, plain);
            for (int path = 0; sgb_cpu_path(path)->level != SGB_CPU_PLAIN; path++) {
                case_force(&staged, sgb_cpu_path(path)->name);
                assert_true(case_passes(&staged, NULL, sgb_cpu_path(path)->name));
            }
            case_free(&staged);
        }
        sgb_engine_destroy(plain);
        sgb_engine_destroy(engine);
    }
}

// Each panel of 128 terms has a range of exponents of its own, and some are mostly or wholly zeros.
static void fill_by_panels(uint16_t *values, int lines, int terms, int centre, uint64_t *random) {
    for (int first = 0; first < terms; first += 128) {
        const int64_t middle = centre + random_between(random, -8, 8) * (random_one_in(random, 4) ? 12 : 1);
        const int reach = random_one_in(random, 2) ? 1 : (int)random_between(random, 28, 35);
        const int rarity = (int[]){1, 1, 8, 1 << 20}[random_between(random, 0, 3)];
        for (int line = 0; line < lines; line++)
            for (int term = first; term < sgb_min(first + 128, terms); term++) {
                const int64_t exponent =
                    127 + middle +
                    sgb_between((int)random_between(random, -2L * reach, 2L * reach), -reach, reach);
                const uint64_t field =
                    random_one_in(random, 2000)
                        ? 0x7F80
                        : (uint64_t)sgb_between((int)exponent, 0, 254) << 7 | random_bits(random) % 128;
                values[line * terms + term] =
                    (uint16_t)((random_bits(random) & 0x8000) | (random_one_in(random, rarity) ? field : 0));
            }
    }
}

// The vectorised routine goes by those ranges, and its chains pass from one way to the other.
TEST(every_range_of_exponents_equals_the_plain_loops) {
    enum { M = 3, N = 17, K = 3 * 128 + 20 };
    static uint16_t a[M * K], b[N * K];
    uint64_t random = test_seed();
    for (size_t device = 0; device < SGB_COUNT(DEVICES); device++) {
        SgbEngine *engine = make_engine(DEVICES[device], NULL, 1);
        for (int i = 0; i < 900; i++) {
            const int products = (int[]){-140, -100, -40, 0, 40, 100, 124}[i % 7];
            const int of_a = products / 2 + (int)random_between(&random, -60, 60);
            uint32_t expected[M * N], out[M * N];
            fill_by_panels(a, M, K, of_a, &random);
            fill_by_panels(b, N, K, products - of_a, &random);
            SgbProduct p = {sizeof p,
                            (uintptr_t)expected,
                            (uintptr_t)a,
                            (uintptr_t)b,
                            .m = M,
                            .n = N,
                            .k = i % 3 ? K : 1 + i / 3 % 16, // so that the smallest products show
                            .lda = K,
                            .ldb = K,
                            .dtype = SGB_BF16,
                            .tier = SGB_TIER_TENSOR,
                            .flags = SGB_TRANSPOSE_B,
                            .force = "plain"};
            assert_ok(sgb_product(engine, &p, NULL));
            p.out = (uintptr_t)out;
            for (int path = 0; sgb_cpu_path(path)->level != SGB_CPU_PLAIN; path++) {
                p.force = sgb_cpu_path(path)->name;
                assert_ok(sgb_product(engine, &p, NULL));
                assert_memory_equal(out, expected, sizeof out);
            }
        }
        sgb_engine_destroy(engine);
    }
}

// Sixteen of the largest products and a large c need 33 bits.
TEST(the_widest_sum_of_a_block_does_not_wrap) {
    SgbEngine *engine = make_engine(SGB_DEVICE_CPU, NULL, 1);
    uint16_t a[32], b[32];
    for (int sign = 0; sign < 2; sign++) {
        for (int i = 0; i < 32; i++) {
            a[i] = i == 0 || i >= 16 ? (uint16_t)(0x3FFF | sign << 15) : 0;
            b[i] = i == 0 ? 0x3C00 : 0x3FFF;
        }
        const double largest = 2 - 0x1p-10, exact = largest + 16 * largest * largest;
        for (int path = 0; sgb_cpu_path(path); path++) {
            float out = 0;
            const SgbProduct p = {sizeof p,
                                  (uintptr_t)&out,
                                  (uintptr_t)a,
                                  (uintptr_t)b,
                                  .m = 1,
                                  .n = 1,
                                  .k = 32,
                                  .dtype = SGB_F16,
                                  .tier = SGB_TIER_TENSOR,
                                  .force = sgb_cpu_path(path)->name};
            assert_ok(sgb_product(engine, &p, NULL));
            assert_true(out == (sign ? -exact : exact));
        }
    }
    sgb_engine_destroy(engine);
}

TEST(the_number_of_threads_changes_nothing) {
    SgbEngine *one = make_engine(SGB_DEVICE_CPU, NULL, 1), *many = make_engine(SGB_DEVICE_CPU, NULL, 7);
    for (int kind = 0; kind < KINDS; kind++) {
        const Gemm gemm = gemm_of_dw(kind, 4200, 70, 75);
        Case staged = stage_gemm(&gemm, many, one);
        assert_true(case_passes(&staged, NULL, "seven threads"));
        case_free(&staged);
    }
    sgb_engine_destroy(one);
    sgb_engine_destroy(many);
}

TEST(the_callers_floating_point_mode_is_ignored_and_kept) {
    SgbEngine *engine = make_engine(SGB_DEVICE_CPU, NULL, 2);
    for (int i = 0; i < 2 * KINDS; i++) {
        Gemm gemm = gemm_of_kind(i, 150, 150, 200, SGB_SCALED);
        gemm.values = i < KINDS ? VALUES_TINY : VALUES_ORDINARY;
        gemm.product.out_dtype = SGB_F32;
        gemm.product.alpha = i < KINDS ? 1 : 0x1p-130F;
        Case staged = stage_gemm(&gemm, engine, engine);
        fesetround(FE_UPWARD);
#ifdef __x86_64__
        _mm_setcsr(_mm_getcsr() | 0x8040); // flush to zero, and denormals are zero
#endif
        const bool passes = case_passes(&staged, NULL, "another mode");
        const int mode = fegetround();
        fesetenv(FE_DFL_ENV);
        assert_true(passes);
        assert_int_equal(mode, FE_UPWARD);
        case_free(&staged);
    }
    sgb_engine_destroy(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_model_reproduces_an_h200),
        cmocka_unit_test(fp8_products_reproduce_an_h200),
        cmocka_unit_test(the_model_reproduces_the_published_gpus),
        cmocka_unit_test(the_plain_loops_are_close_to_f64),
        cmocka_unit_test(every_vectorised_path_equals_the_plain_loops),
        cmocka_unit_test(every_range_of_exponents_equals_the_plain_loops),
        cmocka_unit_test(the_widest_sum_of_a_block_does_not_wrap),
        cmocka_unit_test(the_number_of_threads_changes_nothing),
        cmocka_unit_test(the_callers_floating_point_mode_is_ignored_and_kept),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
