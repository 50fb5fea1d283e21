// Rounding and hashing.
#include "base/sha256.h"
#include "quantized/codes.h"
#include "support/test.h"

// From the format's definition, and nothing else.
static double exact_value(int type, uint32_t bits) {
    const int fraction_bits = type == SGB_F16 ? 10 : 7, bias = type == SGB_F16 ? 15 : 127;
    const int exponent = (int)(bits >> fraction_bits), fraction = (int)(bits & ((1U << fraction_bits) - 1));
    return ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                 (exponent ? exponent : 1) - bias - fraction_bits);
}

static uint32_t rounded(int type, float value) {
    uint16_t bits = 0;
    sgb_store(type, (uintptr_t)&bits, value);
    return bits;
}

TEST(every_16_bit_value_and_every_tie_rounds_to_nearest_even) {
    for (int type = SGB_BF16; type <= SGB_F16; type++) {
        const uint32_t infinity = type == SGB_F16 ? 0x7C00 : 0x7F80;
        for (uint32_t bits = 0; bits < infinity; bits++) {
            const float value = (float)exact_value(type, bits);
            const float tie = (float)((exact_value(type, bits) + exact_value(type, bits + 1)) / 2);
            assert_int_equal(sgb_to_bits(sgb_widen(type, (uint16_t)(bits | 0x8000))), sgb_to_bits(-value));
            assert_int_equal(rounded(type, value), bits);
            assert_int_equal(rounded(type, nextafterf(tie, 0)), bits);
            assert_int_equal(rounded(type, -tie), 0x8000 | (bits + bits % 2));
            assert_int_equal(rounded(type, nextafterf(tie, INFINITY)), bits + 1);
        }
        assert_int_equal(rounded(type, INFINITY), infinity);
        assert_int_equal(rounded(type, 0x1.FFFFFEp127F), infinity);
        assert_true(isinf(sgb_widen(type, (uint16_t)infinity)) &&
                    isnan(sgb_widen(type, (uint16_t)(infinity + 1))));
        assert_int_equal(rounded(type, sgb_from_bits(0xFF800001)), 0x7FFF);
    }
    assert_int_equal(sgb_round_f32(sgb_from_bits(0xFFC00000)), 0x7FFFFFFF);
}

// The sum is exact in a double. Rounding it to odd in f32 keeps the next rounding from being a second one.
static uint16_t fma_in_bf16(float a, float b, float c) {
    const double exact = (double)a * b + c;
    const float nearest = (float)exact;
    const uint32_t cut = sgb_to_bits(nearest) - (fabsf(nearest) > fabs(exact));
    return sgb_round_bf16(sgb_from_bits(cut | (nearest != exact)));
}

static void assert_splits(float scale) {
    const SgbSplitScale split = sgb_split_scale(scale);
    const float low = sgb_rounded_to(SGB_BF16, split.low);
    for (uint32_t bits = 1; bits < 8; bits++) {
        const float code = sgb_decode(SGB_CODE_E2M1, bits);
        if (fma_in_bf16(code, split.high, sgb_rounded_to(SGB_BF16, code * low)) !=
            sgb_round_bf16(code * scale))
            fail_msg("code %u with the scale %a", bits, scale);
    }
}

TEST(a_split_scale_gives_every_e2m1_weight) {
    for (uint32_t fraction = 0; fraction < 1 << 23; fraction++)
        assert_splits(sgb_from_bits(0x3F800000 | fraction));
    int splitting = 0;
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 9973)
        if (sgb_scale_splits(sgb_from_bits((uint32_t)bits))) {
            assert_splits(sgb_from_bits((uint32_t)bits));
            splitting++;
        }
    assert_true(splitting > 300000);
}

static void assert_hashes_to(const char *piece, int repeats, const char *expected) {
    SgbHash hash = sgb_hash_start();
    for (int i = 0; i < repeats; i++)
        sgb_hash_add(&hash, piece, strlen(piece));
    const SgbDigest digest = sgb_hash_finish(hash);
    assert_string_equal(digest.text, expected);
}

TEST(sha256_gives_the_standards_examples) {
    assert_hashes_to("", 1, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
    assert_hashes_to("abc", 1, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    assert_hashes_to("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq", 1,
                     "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
    assert_hashes_to("aaaaaaaaaa", 100000,
                     "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_16_bit_value_and_every_tie_rounds_to_nearest_even),
        cmocka_unit_test(a_split_scale_gives_every_e2m1_weight),
        cmocka_unit_test(sha256_gives_the_standards_examples)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
