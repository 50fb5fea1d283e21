// Our own exp and log, against f64.
#include "common/functions.h"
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

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(exp_is_close_and_its_ends_are_exact),
                                       cmocka_unit_test(log_is_close_and_is_zero_at_one)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
