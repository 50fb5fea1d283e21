// Our own elementary functions, against f64, and the random generator.
#include "attention/order.h"
#include "elementwise/table.h"
#include "support/test.h"

// In units of the last place, over every 61st float from `first` to `last`.
static double worst_error(float (*ours)(float), double (*exact)(double), float first, float last) {
    double worst = 0;
    for (uint32_t bits = sgb_to_bits(first); bits <= sgb_to_bits(last); bits += 61) {
        const double expected = exact(sgb_from_bits(bits));
        worst = fmax(worst, fabs(ours(sgb_from_bits(bits)) - expected) / ldexp(1, ilogb(expected) - 23));
    }
    print_message("from %g to %g: %.3f\n", first, last, worst);
    return worst;
}

TEST(exp_is_close_and_its_ends_are_exact) {
    assert_true(worst_error(sgb_exp, exp, -0x1p-30F, -87.3F) < 1.3);
    assert_true(worst_error(sgb_exp, exp, 0x1p-30F, 88.0F) < 1.3);
    assert_true(sgb_exp(0.0F) == 1 && sgb_exp(-0.0F) == 1 && isnan(sgb_exp(NAN)));
    assert_int_equal(
        sgb_to_bits(sgb_exp(-87.7F)) | sgb_to_bits(sgb_exp(-1e30F)) | sgb_to_bits(sgb_exp(-INFINITY)), 0);
}

TEST(log_is_close_and_is_zero_at_one) {
    assert_true(worst_error(sgb_log, log, 0x1.000002p0F, 0x1.fffffep127F) < 1.3);
    assert_true(sgb_to_bits(sgb_log(1.0F)) == 0 && isnan(sgb_log(NAN)));
}

TEST(exp2_and_tanh_are_close_and_their_ends_are_exact) {
    assert_true(worst_error(sgb_exp2, exp2, -0x1p-30F, -126.0F) < 1.3);
    assert_true(worst_error(sgb_exp2, exp2, 0x1p-30F, 127.0F) < 1.3);
    assert_true(sgb_exp2(-126.0F) == 0x1p-126F && sgb_exp2(-126.001F) == 0 && sgb_exp2(-INFINITY) == 0);
    assert_true(sgb_exp2(0.0F) == 1 && isinf(sgb_exp2(128.0F)) && isnan(sgb_exp2(NAN)));
    assert_true(worst_error(sgb_tanh, tanh, 0x1p-30F, 100.0F) < 5);
    assert_true(sgb_tanh(-INFINITY) == -1 && sgb_tanh(-0.5F) == -sgb_tanh(0.5F) && isnan(sgb_tanh(NAN)));
}

static double exact_rsqrt(double x) {
    return 1 / sqrt(x);
}

// Over every 4099th float, subnormal ones and infinities included.
#define ASSERT_WITHIN(ulp, NAME, exact) assert_within(ulp, #NAME, sgb_function_##NAME, exact)

static void assert_near(const char *name, float x, float ours, double exact, double ulp) {
    const double unit = ldexp(1, (int)fmax(ilogb(exact), -126) - 23);
    if (!(ours == (float)exact || (isnan(ours) && isnan(exact)) || fabs(ours - exact) <= ulp * unit))
        fail_msg("%s(%a) is %a, not %a", name, x, ours, exact);
}

static void assert_within(double ulp, const char *name,
                          float (*ours)(float, float, float, float, float, float), double (*exact)(double)) {
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 4099) {
        const float x = sgb_from_bits((uint32_t)bits);
        assert_near(name, x, ours(x, 0, 0, 0, 0, 0), exact(x), ulp);
    }
}

TEST(the_element_wise_functions_are_within_two_ulp) {
    ASSERT_WITHIN(1.5, RSQRT, exact_rsqrt);
    ASSERT_WITHIN(2, EXP, exp);
    ASSERT_WITHIN(2, EXPM1, expm1);
    ASSERT_WITHIN(1, LOG, log);
    ASSERT_WITHIN(1, LOG2, log2);
    ASSERT_WITHIN(1, LOG10, log10);
    ASSERT_WITHIN(1, LOG1P, log1p);
    ASSERT_WITHIN(1, SIN, sin);
    ASSERT_WITHIN(1, COS, cos);
    ASSERT_WITHIN(1, TAN, tan);
    ASSERT_WITHIN(2, ERF, erf);
    ASSERT_WITHIN(2, TANH, tanh);
}

static double exact_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

TEST(the_activations_gates_are_close_and_their_ends_are_exact) {
    assert_true(worst_error(sgb_sigmoid, exact_sigmoid, -0x1p-30F, -87.3F) < 3);
    assert_true(worst_error(sgb_sigmoid, exact_sigmoid, 0x1p-30F, 100.0F) < 2);
    for (int i = -20 * 4096; i <= 20 * 4096; i++)
        assert_true(fabs(sgb_normal_cdf((float)i / 4096) - erfc(-i / 4096.0 * M_SQRT1_2) / 2) < 0x1p-23);
    for (int i = 0; i < 2; i++) {
        float (*gate)(float) = i ? sgb_sigmoid : sgb_normal_cdf;
        assert_true(gate(0.0F) == 0.5F && gate(INFINITY) == 1 && gate(-INFINITY) == 0 && isnan(gate(NAN)));
        assert_true(gate(100.0F) == 1 && gate(-100.0F) == 0);
    }
}

TEST(pow_and_erfinv_are_close_and_keep_the_special_values) {
    static const float SPECIAL[] = {0.0F, -0.0F, 1,      -1,    2,      -2,       3,         -3,
                                    0.5F, -0.5F, 1e-40F, 1e30F, -1e30F, INFINITY, -INFINITY, NAN};
    for (size_t i = 0; i < sizeof SPECIAL / sizeof *SPECIAL; i++)
        for (uint64_t j = 0; j < 5000; j++) {
            const float x = SPECIAL[i], y = j < 16 ? SPECIAL[j] : sgb_from_bits((uint32_t)j * 858993U);
            assert_near("POW", x, sgb_pow(x, y), pow((double)x, (double)y), 1);
            assert_near("POW", y, sgb_pow(y, x), pow((double)y, (double)x), 1);
        }
    for (uint32_t bits = sgb_to_bits(1e-30F); bits < sgb_to_bits(1.0F); bits += 4099) {
        const float x = sgb_from_bits(bits), ours = sgb_erfinv(x);
        const double y = ours,
                     exact = y - (erf(y) - x) * exp(y * y) * sqrt(M_PI) / 2; // by a step of Newton's
        assert_near("ERFINV", x, ours, exact, 2);
    }
    assert_true(sgb_erfinv(-1.0F) == -INFINITY && isnan(sgb_erfinv(1.5F)) && sgb_erfinv(0.0F) == 0);
}

// So any power within two units of the last place, as ex2.approx promises, is rounded alike.
TEST(no_power_on_the_grid_is_near_a_tie) {
    for (int i = 0; i < 1024; i++) {
        const double exact = exp2(i / 1024.0);
        const float ours = sgb_exp2_on_grid((float)i / 1024);
        for (int side = -1; side <= 1; side += 2) {
            const double edge = exact + side * 2 * 0x1p-23;
            assert_true(sgb_widen(SGB_TYPE_BF16, sgb_round_bf16(ours)) == round(edge * 0x1p7) * 0x1p-7);
            assert_true(sgb_round_to_11_bits(ours) == round(edge * 0x1p10) * 0x1p-10);
        }
    }
}

// Two of the known answers that its authors publish with Random123.
TEST(philox_gives_the_published_words) {
    const SgbWords zeros = sgb_philox(0, (SgbWords){{0}});
    const SgbWords ones =
        sgb_philox(UINT64_MAX, (SgbWords){{UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX}});
    static const uint32_t EXPECTED[2][4] = {{0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8},
                                            {0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD}};
    assert_memory_equal(zeros.at, EXPECTED[0], sizeof zeros.at);
    assert_memory_equal(ones.at, EXPECTED[1], sizeof ones.at);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(exp_is_close_and_its_ends_are_exact),
        cmocka_unit_test(log_is_close_and_is_zero_at_one),
        cmocka_unit_test(exp2_and_tanh_are_close_and_their_ends_are_exact),
        cmocka_unit_test(the_element_wise_functions_are_within_two_ulp),
        cmocka_unit_test(the_activations_gates_are_close_and_their_ends_are_exact),
        cmocka_unit_test(pow_and_erfinv_are_close_and_keep_the_special_values),
        cmocka_unit_test(no_power_on_the_grid_is_near_a_tie),
        cmocka_unit_test(philox_gives_the_published_words)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
