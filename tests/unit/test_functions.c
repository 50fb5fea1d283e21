// Our own elementary functions, against f64, and the random generator.
#include "attention/online/order.h"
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
    const struct CMUnitTest tests[] = {cmocka_unit_test(exp_is_close_and_its_ends_are_exact),
                                       cmocka_unit_test(log_is_close_and_is_zero_at_one),
                                       cmocka_unit_test(exp2_and_tanh_are_close_and_their_ends_are_exact),
                                       cmocka_unit_test(no_power_on_the_grid_is_near_a_tie),
                                       cmocka_unit_test(philox_gives_the_published_words)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
