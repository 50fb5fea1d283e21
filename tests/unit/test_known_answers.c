// Inputs that broke other GEMM libraries, with results that can be worked out by hand.
// It runs on the CPU engine and on the GPU.
#include "support/subject.h"

static SgbProduct product_of(int kind, int64_t m, int64_t n, int64_t k, const Array *out, const Array *a,
                             const Array *b) {
    SgbProduct p = gemm_of_kind(kind, m, n, k, 0).product;
    p.size = sizeof p;
    p.out = out->device;
    p.a = a->device;
    p.b = b->device;
    p.out_dtype = out->type;
    return p;
}

static SgbProduct like(int kind) {
    return gemm_of_kind(kind, 0, 0, 0, 0).product;
}

static void free_three(const Array *a, const Array *b, const Array *c) {
    array_free(a);
    array_free(b);
    array_free(c);
}

TEST(f32_is_never_tf32) {
    const Array x = array_filled(SGB_F32, 1, 1), w = array_filled(SGB_F32, 8192, 0),
                y = array_filled(SGB_F32, 8192, NAN);
    for (int i = 0; i < 8192; i++)
        array_set(&w, i, (float)i);
    array_push(&w);
    assert_ok(run_layer(SGB_FORWARD, SGB_TIER_SCALAR,
                        (SgbGemm){y.device, x.device, w.device, 0, 1, 1, 8192, SGB_F32, 0}));
    array_pull(&y);
    assert_memory_equal(y.host, w.host, 8192 * sizeof(float));
    free_three(&x, &w, &y);
}

TEST(an_f32_output_is_not_rounded_to_16_bits) {
    for (int kind = 0; kind < KINDS; kind++) {
        const Array x = array_filled(like(kind).dtype, 2, 1), w = array_filled(x.type, 2, 1),
                    y = array_filled(SGB_F32, 1, NAN);
        const SgbProduct p = product_of(kind, 1, 1, 2, &y, &x, &w);
        array_set(&x, 1, 0x1p-10F);
        array_push(&x);
        assert_ok(sgb_product(subject.engine, &p, NULL));
        assert_all_equal(&y, 1.0009765625F);
        free_three(&x, &w, &y);
    }
}

TEST(every_term_is_counted_once) {
    for (int kind = 0; kind < KINDS; kind++) {
        const Array ones = array_filled(like(kind).dtype, 8 * INT64_C(100003), 1),
                    y = array_filled(SGB_F32, 64, NAN), db = array_filled(SGB_F32, 8, 0);
        for (int i = 1; i <= 302; i++) {
            const int count = i <= 300 ? i : i == 301 ? 4097 : 100003;
            const SgbProduct p = product_of(kind, 8, 8, count, &y, &ones, &ones);
            assert_ok(sgb_product(subject.engine, &p, NULL));
            assert_all_equal(&y, (float)count);
            assert_ok(sgb_upload(subject.engine, y.device, (float[64]){0}, sizeof(float[64])));
            assert_ok(run_layer(SGB_BACKWARD_DW, p.tier,
                                (SgbGemm){y.device, ones.device, ones.device, 0, count, 8, 8, ones.type, 0}));
            assert_all_equal(&y, (float)count);
            assert_ok(sgb_upload(subject.engine, db.device, (float[8]){0}, sizeof(float[8])));
            assert_ok(sgb_backward_db(subject.engine,
                                      &(SgbGemm){db.device, ones.device, 0, 0, count, 0, 8, ones.type, 0}));
            assert_all_equal(&db, (float)count);
        }
        free_three(&ones, &y, &db);
    }
}

TEST(nan_beside_a_row_does_not_reach_it) {
    for (int kind = 0; kind < KINDS; kind++) {
        const int type = like(kind).dtype, margin = 64;
        const Array x = array_filled(type, 32 * 33 + 2 * margin, NAN),
                    w = array_filled(type, 33 * INT64_C(64), 1), y = array_filled(type, 32 * INT64_C(64), 0);
        for (int i = 0; i < 33; i++)
            array_set(&x, margin + i, 1);
        array_push(&x);
        const uint64_t first = x.device + (uint64_t)margin * (uint64_t)sgb_type_size(type);
        assert_ok(run_layer(SGB_FORWARD, like(kind).tier,
                            (SgbGemm){y.device, first, w.device, 0, 32, 33, 64, type, 0}));
        array_pull(&y);
        for (int64_t i = 0; i < 64; i++) {
            assert_true(array_get(&y, i) == 33);
            const uint32_t nan = type == SGB_F32 ? 0x7FFFFFFF : 0x7FFF;
            assert_memory_equal(y.host + (64 + i) * sgb_type_size(type), &nan, (size_t)sgb_type_size(type));
        }
        free_three(&x, &w, &y);
    }
}

TEST(empty_sizes_succeed) {
    for (int kind = 0; kind < KINDS; kind++) {
        const int type = like(kind).dtype, tier = like(kind).tier;
        const Array bias = array_filled(SGB_F32, 5, 2.5F), y = array_filled(type, 15, NAN),
                    dw = array_filled(SGB_F32, 15, 0);
        char payloads[15 * sizeof(float)];
        memset(payloads, 0xFF, sizeof payloads);
        assert_ok(sgb_upload(subject.engine, dw.device, payloads, sizeof payloads));
        assert_ok(run_layer(SGB_BACKWARD_DW, tier, (SgbGemm){dw.device, 0, 0, 0, 0, 3, 5, type, 0}));
        assert_ok(sgb_backward_db(subject.engine, &(SgbGemm){dw.device, 0, 0, 0, 0, 3, 5, type, 0}));
        array_pull(&dw);
        assert_memory_equal(dw.host, payloads, sizeof payloads);

        assert_ok(run_layer(SGB_FORWARD, tier, (SgbGemm){y.device, 0, 0, bias.device, 0, 3, 5, type, 0}));
        assert_ok(run_layer(SGB_FORWARD, tier, (SgbGemm){0, 0, 0, 0, 5, 3, 0, type, 0}));
        assert_all_equal(&y, NAN);
        assert_ok(run_layer(SGB_FORWARD, tier, (SgbGemm){y.device, 0, 0, bias.device, 3, 0, 5, type, 0}));
        assert_all_equal(&y, 2.5F);
        assert_ok(run_layer(SGB_BACKWARD_DX, tier, (SgbGemm){y.device, 0, 0, 0, 3, 5, 0, type, 0}));
        assert_all_equal(&y, 0.0F);
        free_three(&bias, &y, &dw);
    }
}

TEST(a_zero_scale_hides_its_operands) {
    for (int kind = 0; kind < KINDS; kind++) {
        const Array nans = array_filled(like(kind).dtype, 64, NAN), twos = array_filled(nans.type, 64, 2),
                    y = array_filled(SGB_F32, 64, NAN);
        SgbProduct p = product_of(kind, 8, 8, 8, &y, &twos, &twos);
        p.flags = SGB_SCALED;
        p.alpha = 0.5F;
        p.c = nans.device;
        p.c_dtype = nans.type;
        assert_ok(sgb_product(subject.engine, &p, NULL));
        assert_all_equal(&y, 16);
        p.a = p.b = nans.device;
        p.c = twos.device;
        p.alpha = 0;
        p.beta = -3;
        assert_ok(sgb_product(subject.engine, &p, NULL));
        assert_all_equal(&y, -6);
        free_three(&nans, &twos, &y);
    }
}

// The products underflow to -0, and only the contract's "+ 0" makes the result +0 on every path.
TEST(a_chain_of_negative_zero_counts_as_positive) {
    const Array a = array_filled(SGB_F32, 64, -0x1p-100F), b = array_filled(SGB_F32, 64, 0x1p-100F);
    for (int k = 63; k <= 64; k++) {
        const Array y = array_filled(SGB_F32, 1, -0.0F);
        SgbProduct p = product_of(0, 1, 1, k, &y, &a, &b);
        p.c = y.device;
        assert_ok(sgb_product(subject.engine, &p, NULL));
        assert_all_equal(&y, 0.0F);
        array_free(&y);
    }
    array_free(&a);
    array_free(&b);
}

// X = [1 2 3; 4 5 6], W = [1 2; 3 4; 5 6], bias = [10 20], dY = [1 -1; 2 0].
TEST(the_six_calls_give_their_operands_the_right_roles) {
    static const float DY[] = {1, -1, 2, 0}, Y[] = {32, 48, 59, 84}, DX[] = {-1, -1, -1, 2, 6, 10},
                       DW[] = {10, 0, 13, -1, 16, -2};
    for (int kind = 0; kind < KINDS; kind++) {
        const int type = like(kind).dtype, tier = like(kind).tier;
        const Array counting = array_filled(type, 6, 0), dy = array_filled(type, 4, 0),
                    bias = array_filled(SGB_F32, 2, 10);
        const Array y = array_filled(type, 4, NAN), dx = array_filled(type, 6, NAN),
                    dw = array_filled(SGB_F32, 6, 1);
        for (int i = 0; i < 6; i++) {
            array_set(&counting, i, (float)(i + 1));
            array_set(&dy, i % 4, DY[i % 4]);
        }
        array_set(&bias, 1, 20);
        array_push(&counting);
        array_push(&dy);
        array_push(&bias);
        assert_ok(
            run_layer(SGB_FORWARD, tier,
                      (SgbGemm){y.device, counting.device, counting.device, bias.device, 2, 3, 2, type, 0}));
        assert_ok(run_layer(SGB_BACKWARD_DX, tier,
                            (SgbGemm){dx.device, dy.device, counting.device, bias.device, 2, 3, 2, type, 0}));
        assert_ok(run_layer(SGB_BACKWARD_DW, tier,
                            (SgbGemm){dw.device, dy.device, counting.device, bias.device, 2, 3, 2, type, 0}));
        assert_ok(
            sgb_backward_db(subject.engine, &(SgbGemm){bias.device, dy.device, 0, 0, 2, 3, 2, type, 0}));
        array_pull(&y);
        array_pull(&dx);
        array_pull(&dw);
        array_pull(&bias);
        for (int i = 0; i < 6; i++)
            assert_true(array_get(&y, i % 4) == Y[i % 4] && array_get(&dx, i) == DX[i] &&
                        array_get(&dw, i) == DW[i]);
        assert_true(array_get(&bias, 0) == 13 && array_get(&bias, 1) == 19);
        free_three(&counting, &dy, &bias);
        free_three(&y, &dx, &dw);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(f32_is_never_tf32),
        cmocka_unit_test(an_f32_output_is_not_rounded_to_16_bits),
        cmocka_unit_test(every_term_is_counted_once),
        cmocka_unit_test(nan_beside_a_row_does_not_reach_it),
        cmocka_unit_test(empty_sizes_succeed),
        cmocka_unit_test(a_zero_scale_hides_its_operands),
        cmocka_unit_test(a_chain_of_negative_zero_counts_as_positive),
        cmocka_unit_test(the_six_calls_give_their_operands_the_right_roles),
    };
    subject_open(argc, argv);
    return subject_close(cmocka_run_group_tests(tests, NULL, NULL));
}
