// Bad input gets its status and a message with the offending value, and nothing is written.
// It runs on the CPU engine and on the GPU.
#include "support/subject.h"

enum { ELEMENTS = 4096 };
static const float UNTOUCHED = 7;

static Array out, inputs;

static int set_up(void **state) {
    (void)state;
    out = array_filled(SGB_F32, ELEMENTS, UNTOUCHED);
    inputs = array_filled(SGB_F32, ELEMENTS, 1);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    assert_all_equal(&out, UNTOUCHED);
    assert_all_equal(&inputs, 1);
    array_free(&out);
    array_free(&inputs);
    return 0;
}

static SgbGemm good_gemm(void) {
    return (SgbGemm){out.device, inputs.device, inputs.device, 0, 4, 5, 6, SGB_BF16, 0};
}

static SgbProduct good_product(void) {
    return (SgbProduct){
        sizeof(SgbProduct), out.device, inputs.device, inputs.device, .m = 4, .n = 6, .k = 130};
}

static void assert_gemm_refused(SgbGemm gemm, int32_t status, const char *text) {
    for (int i = 0; i < 6; i++)
        assert_refused(run_layer(i % 3, i / 3, gemm), status, text);
}

static void assert_product_refused(SgbProduct product, int32_t status, const char *text) {
    SgbPlan *plan = (SgbPlan *)&product;
    assert_refused(sgb_product(subject.engine, &product, NULL), status, text);
    assert_refused(sgb_product_plan(subject.engine, &product, &plan), status, text);
    assert_null(plan);
}

// `change` is statements that spoil `g` or `p`.
#define GEMM_REFUSED(change, status, text)                                                                   \
    do {                                                                                                     \
        SgbGemm g = good_gemm();                                                                             \
        change;                                                                                              \
        assert_gemm_refused(g, status, text);                                                                \
    } while (0)
#define PRODUCT_REFUSED(change, status, text)                                                                \
    do {                                                                                                     \
        SgbProduct p = good_product();                                                                       \
        change;                                                                                              \
        assert_product_refused(p, status, text);                                                             \
    } while (0)

TEST(the_six_calls_check_every_field) {
    GEMM_REFUSED(g.out = 0, SGB_ERR_INVALID_ARG, ") is NULL");
    GEMM_REFUSED(g.a = 0, SGB_ERR_INVALID_ARG, "a (");
    GEMM_REFUSED(g.b = 0, SGB_ERR_INVALID_ARG, "b (");
    GEMM_REFUSED(g.m = -1, SGB_ERR_INVALID_ARG, "m is -1");
    GEMM_REFUSED(g.k = -2, SGB_ERR_INVALID_ARG, "k is -2");
    GEMM_REFUSED(g.n = INT64_MIN, SGB_ERR_INVALID_ARG, "n is -9223372036854775808");
    GEMM_REFUSED(g.m = g.k = g.n = INT64_C(1) << 32, SGB_ERR_INVALID_ARG, "4294967296 x 4294967296");
    GEMM_REFUSED(g.m = INT64_MAX, SGB_ERR_INVALID_ARG, "overflows");
    GEMM_REFUSED(g.a = UINT64_MAX - 15, SGB_ERR_INVALID_ARG, "0xfffffffffffffff0");
    GEMM_REFUSED(g.dtype = 99, SGB_ERR_INVALID_ARG, "dtype is 99");
    GEMM_REFUSED(g.reserved = 3, SGB_ERR_INVALID_ARG, "reserved is 3");
    GEMM_REFUSED(g.b += 1, SGB_ERR_INVALID_ARG, "not a multiple of its 2-byte element");
    GEMM_REFUSED(g.a = g.out + 4, SGB_ERR_INVALID_ARG, "overlaps a (");
    GEMM_REFUSED(g.b = g.out, SGB_ERR_INVALID_ARG, "overlaps b (");
    SgbGemm g = good_gemm();
    g.bias = inputs.device + 2;
    assert_refused(sgb_forward(subject.engine, &g), SGB_ERR_INVALID_ARG, "bias is 0x");
    g.bias = out.device;
    assert_refused(sgb_forward(subject.engine, &g), SGB_ERR_INVALID_ARG, "overlaps bias");
    g = good_gemm();
    g.dtype = SGB_F32;
    for (int operation = 0; operation < 3; operation++)
        assert_refused(run_layer(operation, SGB_TIER_TENSOR, g), SGB_ERR_DTYPE, "SGB_F32");
}

TEST(the_general_product_checks_every_field) {
    PRODUCT_REFUSED(p.size = 0, SGB_ERR_INVALID_ARG, "SgbProduct.size is 0");
    PRODUCT_REFUSED(p.lda = 129, SGB_ERR_INVALID_ARG, "lda is 129, below the 130");
    PRODUCT_REFUSED(p.ldb = -6, SGB_ERR_INVALID_ARG, "ldb is -6");
    PRODUCT_REFUSED(p.ldout = 5, SGB_ERR_INVALID_ARG, "ldout is 5");
    PRODUCT_REFUSED(p.c = p.a; p.ldc = 5, SGB_ERR_INVALID_ARG, "ldc is 5");
    PRODUCT_REFUSED(p.flags = SGB_TRANSPOSE_B; p.ldb = 6, SGB_ERR_INVALID_ARG, "ldb is 6, below the 130");
    PRODUCT_REFUSED(p.lda = INT64_MAX, SGB_ERR_INVALID_ARG, "overflows");
    PRODUCT_REFUSED(p.batch = p.k = INT64_C(1) << 32; p.out_stride = 24;
                    p.a_stride = 1, SGB_ERR_INVALID_ARG, "a overflows");
    PRODUCT_REFUSED(p.batch = -1, SGB_ERR_INVALID_ARG, "batch is -1");
    PRODUCT_REFUSED(p.a_stride = -8, SGB_ERR_INVALID_ARG, "a_stride is -8");
    PRODUCT_REFUSED(p.batch = 2, SGB_ERR_INVALID_ARG, "stride of 0");
    PRODUCT_REFUSED(p.batch = 2; p.out_stride = 23, SGB_ERR_INVALID_ARG, "stride of 23");
    PRODUCT_REFUSED(p.segment = 100, SGB_ERR_INVALID_ARG, "segment is 100");
    PRODUCT_REFUSED(p.segment = 64; p.out_dtype = SGB_F16, SGB_ERR_DTYPE, "3 segments of 64");
    PRODUCT_REFUSED(p.out_dtype = 3, SGB_ERR_INVALID_ARG, "out_dtype is 3");
    PRODUCT_REFUSED(p.c = p.a; p.c_dtype = SGB_F16, SGB_ERR_DTYPE, "c_dtype is 2");
    PRODUCT_REFUSED(p.c_shape = 3, SGB_ERR_INVALID_ARG, "c_shape is 3");
    PRODUCT_REFUSED(p.tier = 2, SGB_ERR_INVALID_ARG, "tier is 2");
    PRODUCT_REFUSED(p.flags = 0x80, SGB_ERR_INVALID_ARG, "flags is 0x80");
    PRODUCT_REFUSED(p.flags = SGB_CONTINUED | SGB_TRANSPOSE_A, SGB_ERR_INVALID_ARG, "an f32 matrix C");
    PRODUCT_REFUSED(p.flags = SGB_CONTINUED; p.c = p.out, SGB_ERR_INVALID_ARG, "needs SGB_TRANSPOSE_A");
    PRODUCT_REFUSED(p.flags = SGB_CONTINUED | SGB_TRANSPOSE_A; p.c = p.out;
                    p.segment = 64, SGB_ERR_INVALID_ARG, "one segment");
    PRODUCT_REFUSED(p.c = p.out + 4, SGB_ERR_INVALID_ARG, "overlaps c");
    PRODUCT_REFUSED(p.c = p.out; p.c_shape = SGB_ADDEND_ROW, SGB_ERR_INVALID_ARG, "overlaps c");
    PRODUCT_REFUSED(p.c = p.out; p.ldc = 8, SGB_ERR_INVALID_ARG, "overlaps c");
    PRODUCT_REFUSED(p.force = "fastest", SGB_ERR_INVALID_ARG, "\"fastest\"");
}

TEST(the_launch_and_the_bias_gradient_are_checked) {
    const SgbProduct p = good_product();
    const uint64_t size = sizeof(SgbLaunch);
    assert_refused(sgb_product(subject.engine, &p, &(SgbLaunch){8, 0, 0, 0}), SGB_ERR_INVALID_ARG,
                   "SgbLaunch.size is 8");
    assert_refused(sgb_product(subject.engine, &p, &(SgbLaunch){size, 0, 0, 64}), SGB_ERR_INVALID_ARG,
                   "workspace_bytes is 64");
    assert_refused(sgb_product(subject.engine, &p, &(SgbLaunch){size, 0, p.out, 64}), SGB_ERR_INVALID_ARG,
                   "overlaps out");
    assert_refused(sgb_product(subject.engine, &p, &(SgbLaunch){size, 0, p.a + 64, 64}), SGB_ERR_INVALID_ARG,
                   "overlaps a");
    assert_refused(sgb_product(subject.engine, &p, &(SgbLaunch){size, 0, 256, UINT64_MAX}),
                   SGB_ERR_INVALID_ARG, "overflows");

    SgbBiasGradient g = {sizeof g, out.device, inputs.device, 4, 6, .lddy = 5};
    assert_refused(sgb_bias_gradient(subject.engine, &g, NULL), SGB_ERR_INVALID_ARG, "lddy is 5");
    assert_refused(sgb_backward_db(subject.engine, &(SgbGemm){out.device, 0, 0, 0, 4, 0, 6, 0, 0}),
                   SGB_ERR_INVALID_ARG, "dY is NULL");
    assert_refused(sgb_backward_db(subject.engine, &(SgbGemm){out.device, out.device, 0, 0, 4, 0, 6, 0, 0}),
                   SGB_ERR_INVALID_ARG, "overlaps dY");
    assert_refused(sgb_backward_db(subject.engine, &(SgbGemm){.reserved = 1}), SGB_ERR_INVALID_ARG,
                   "reserved is 1");
}

TEST(null_and_senseless_arguments_are_errors) {
    SgbEngine *engine = subject.engine;
    const SgbGemm gemm = good_gemm();
    uint64_t address = 1;
    assert_refused(sgb_forward(NULL, &gemm), SGB_ERR_INVALID_ARG, "engine is NULL");
    assert_refused(sgb_forward(engine, NULL), SGB_ERR_INVALID_ARG, "gemm is NULL");
    assert_refused(sgb_product(engine, NULL, NULL), SGB_ERR_INVALID_ARG, "SgbProduct is NULL");
    assert_refused(sgb_plan_run(NULL, NULL), SGB_ERR_INVALID_ARG, "plan is NULL");
    assert_refused(sgb_engine_synchronize(NULL), SGB_ERR_INVALID_ARG, "engine is NULL");
    assert_refused(sgb_context_synchronize(NULL), SGB_ERR_INVALID_ARG, "engine is NULL");
    assert_refused(sgb_engine_info(engine, &(SgbEngineInfo){0}), SGB_ERR_INVALID_ARG, "size is 0");
    assert_refused(sgb_engine_kernel(engine, -1, &(SgbKernelInfo){0}), SGB_ERR_INVALID_ARG, "index is -1");
    assert_refused(sgb_engine_load(engine, 1U << 30), SGB_ERR_INVALID_ARG, "families is 0x40000000");
    assert_refused(sgb_upload(engine, out.device, NULL, 4), SGB_ERR_INVALID_ARG, "from is NULL");
    assert_refused(sgb_alloc(engine, UINT64_C(1) << 63, &address), SGB_ERR_NO_MEMORY,
                   "9223372036854775808 bytes");
    assert_int_equal(address, 0);
    assert_refused(sgb_presize_upcast_scratch(engine, 1, -5, 1), SGB_ERR_INVALID_ARG, "b_elems is -5");
    assert_ok(sgb_presize_upcast_scratch(engine, 1 << 30, 0, 1));
    assert_int_equal(sgb_engine_stream(NULL), 0);
    sgb_engine_destroy(NULL);
    sgb_plan_destroy(NULL);
    assert_refused(sgb_engine_create(0, NULL), SGB_ERR_INVALID_ARG, "out is NULL");
    assert_refused(sgb_engine_create(-1, &engine), SGB_ERR_INVALID_ARG, "device is -1");
    assert_null(engine);
}

// A program built against a later header passes a longer struct.
TEST(a_longer_struct_is_taken_only_if_its_tail_is_zero) {
    struct {
        SgbProduct product;
        uint64_t future;
    } longer = {{.size = sizeof longer}, 0};
    assert_ok(sgb_product(subject.engine, &longer.product, NULL));
    longer.future = 1;
    assert_refused(sgb_product(subject.engine, &longer.product, NULL), SGB_ERR_INVALID_ARG, "knows only");
}

// Neither of these overlaps, although the address ranges do.
TEST(columns_of_one_matrix_and_interleaved_heads_are_apart) {
    const Array wide = array_filled(SGB_F32, 40, 1); // 4 x 10
    SgbProduct p = {sizeof p, wide.device + 16, wide.device, inputs.device, .m = 4,         .n = 2,
                    .k = 4,   .ldout = 10,      .lda = 10,   .batch = 3,    .out_stride = 2};
    assert_refused(sgb_product(subject.engine,
                               &(SgbProduct){sizeof p, p.out - 4, p.a, p.b, .m = 4, .n = 6, .k = 4,
                                             .ldout = 10, .lda = 10},
                               NULL),
                   SGB_ERR_INVALID_ARG, "overlaps a");
    assert_ok(sgb_product(subject.engine, &p, NULL));
    array_pull(&wide);
    for (int i = 0; i < 40; i++)
        assert_true(array_get(&wide, i) == (i % 10 < 4 ? 1 : 4));
    array_free(&wide);
}

// A decoding step's queries and keys lie side by side in each row of one buffer.
TEST(heads_of_one_position_are_apart_from_the_rest_of_their_rows) {
    const Array wide = array_filled(SGB_F32, 24, 0); // 3 x 2 x 2 x 2
    const SgbHeads ones = {inputs.device}, queries = {wide.device, 8, 2, 8};
    SgbRope r = {sizeof r, queries, ones, {wide.device + 12, 8, 2, 8}, ones, ones, ones, 3, 2, 2, 1, 2};
    assert_ok(sgb_engine_load(subject.engine, SGB_FAMILY_ROPE));
    assert_refused(sgb_rope(subject.engine, &r, NULL), SGB_ERR_INVALID_ARG, "overlaps q_out");
    r.k_out.base += 4;
    assert_ok(sgb_rope(subject.engine, &r, NULL));
    array_pull(&wide);
    for (int i = 0; i < 24; i++)
        assert_true(array_get(&wide, i) == (i % 2 ? 2 : 0));
    array_free(&wide);
}

#define GUARDED(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        GUARDED(the_six_calls_check_every_field),
        GUARDED(the_general_product_checks_every_field),
        GUARDED(the_launch_and_the_bias_gradient_are_checked),
        GUARDED(null_and_senseless_arguments_are_errors),
        GUARDED(a_longer_struct_is_taken_only_if_its_tail_is_zero),
        GUARDED(columns_of_one_matrix_and_interleaved_heads_are_apart),
        GUARDED(heads_of_one_position_are_apart_from_the_rest_of_their_rows),
    };
    subject_open(argc, argv);
    return subject_close(cmocka_run_group_tests(tests, NULL, NULL));
}
