// An element's bits depend on its row, its column and its start value alone.
// It runs at full size on the GPU, and smaller on the CPU engine.
#include <stdlib.h>

#include "support/subject.h"

static int64_t sized(int64_t on_gpu, int64_t on_cpu) {
    return subject.on_gpu ? on_gpu : on_cpu;
}

static Case computed(const Gemm *gemm) {
    Case staged = stage_gemm(gemm, subject.engine, NULL);
    assert_ok(case_enqueue(&staged, NULL));
    case_fetch(&staged);
    return staged;
}

static void assert_matches_reference(const Gemm *gemm) {
    Case staged = stage_gemm(gemm, subject.engine, subject.reference);
    assert_true(case_passes(&staged, NULL, "with the engine's scratch"));
    assert_ok(case_plan(&staged));
    assert_true(case_passes(&staged, &staged.launch, "with its own workspace"));
    case_free(&staged);
}

static SgbPlanInfo plan_for(SgbProduct product, int64_t m) {
    SgbPlanInfo info = {.size = sizeof info};
    SgbPlan *plan = NULL;
    product.m = m;
    assert_ok(sgb_product_plan(subject.engine, &product, &plan));
    assert_ok(sgb_plan_info(plan, &info));
    sgb_plan_destroy(plan);
    return info;
}

// Row `pivot` of the whole must come out the same when it is first, in the middle and last of m rows.
static void assert_row_is_kept(const Case *whole, int64_t pivot, int64_t m, uint64_t out) {
    const size_t row_bytes = (size_t)(product_in(whole)->n * sgb_type_size(product_in(whole)->out_dtype));
    const int64_t places[] = {0, m / 2, m - 1};
    char *row = must_allocate(row_bytes, 1);
    for (size_t i = 0; i < SGB_COUNT(places); i++) {
        SgbProduct p = *product_in(whole);
        p.m = m;
        p.a += (uint64_t)((pivot - places[i]) * p.lda * sgb_type_size(p.dtype));
        p.out = out;
        assert_ok(sgb_product(subject.engine, &p, NULL));
        assert_ok(sgb_download(subject.engine, row, out + (uint64_t)places[i] * row_bytes, row_bytes));
        assert_memory_equal(row, result_row(whole, 0, pivot), row_bytes);
    }
    free(row);
}

TEST(a_row_is_the_same_in_every_batch) {
    static const int64_t BATCHES[] = {1, 2, 17, 33, 128, 257, 1024, 4608};
    const int64_t width = sized(2048, 72), most = sized(4608, 257);
    for (int i = 0; i < 2 * KINDS; i++) {
        const Gemm gemm = gemm_of_kind(i, 2 * most, width, width, i / KINDS ? SGB_TRANSPOSE_B : 0);
        Case whole = computed(&gemm);
        const Array out = array_filled(gemm.product.out_dtype, most * width, NAN);
        for (size_t j = 0; j < SGB_COUNT(BATCHES) && BATCHES[j] <= most; j++)
            assert_row_is_kept(&whole, most, BATCHES[j], out.device);
        SgbPlanInfo before = plan_for(*product_in(&whole), 1);
        for (int64_t m = 2; m <= most; m++) {
            const SgbPlanInfo now = plan_for(*product_in(&whole), m);
            if (strcmp(now.kernel, before.kernel) != 0) {
                assert_row_is_kept(&whole, most, m - 1, out.device);
                assert_row_is_kept(&whole, most, m, out.device);
            }
            before = now;
        }
        array_free(&out);
        case_free(&whole);
    }
}

TEST(a_column_is_the_same_beside_any_others) {
    const int64_t m = sized(1700, 70), width = sized(3584, 224),
                  others[] = {width + sized(1024, 64), width / 8};
    for (int kind = 1; kind < KINDS; kind += 2) { // bf16 on both tiers
        Gemm gemm = gemm_of_kind(kind, m, width, width, 0);
        Case first = computed(&gemm);
        for (size_t i = 0; i < SGB_COUNT(others); i++) {
            gemm.product.n = others[i];
            Case second = computed(&gemm);
            for (int64_t row = 0; row < m; row++)
                assert_memory_equal(result_row(&first, 0, row), result_row(&second, 0, row),
                                    2 * (size_t)sgb_min(width, others[i]));
            case_free(&second);
        }
        case_free(&first);
    }
}

static void assert_same_results(const Case *expected, const Gemm *gemm) {
    Case got = computed(gemm);
    for (int64_t row = 0; row < gemm->product.m; row++)
        assert_memory_equal(result_row(&got, 0, row), result_row(expected, 0, row),
                            (size_t)(product_in(&got)->n * sgb_type_size(product_in(&got)->out_dtype)));
    case_free(&got);
}

TEST(alignment_and_layout_change_nothing) {
    static const int OFFSETS[] = {1, 3, 4};
    for (int kind = 0; kind < KINDS; kind++) {
        Gemm plain = gemm_of_kind(kind, 4, sized(512, 128), sized(512, 128), 0);
        plain.addend = ADDEND_APART;
        Case aligned = computed(&plain);
        for (int part = 0; part < PARTS; part++)
            for (size_t i = 0; i <= SGB_COUNT(OFFSETS); i++) {
                Gemm moved = plain;
                moved.offset[part] = i < SGB_COUNT(OFFSETS) ? OFFSETS[i] : 0;
                moved.padding[part] = i == SGB_COUNT(OFFSETS); // a row stride of 513
                assert_same_results(&aligned, &moved);
            }
        for (plain.product.flags = 1; plain.product.flags <= (SGB_TRANSPOSE_A | SGB_TRANSPOSE_B);
             plain.product.flags++)
            assert_same_results(&aligned, &plain);
        case_free(&aligned);
        const Gemm vocabulary = gemm_of_kind(kind, 4, 50257, sized(512, 3), 0);
        assert_matches_reference(&vocabulary);
    }
}

TEST(long_batches_and_tall_outputs_are_right_to_the_end) {
    for (int kind = 0; kind < KINDS; kind += 3) {
        Gemm many = gemm_of_kind(kind, 3, 1, 4, 0);
        many.product.batch = 65536;
        assert_matches_reference(&many);
        const Gemm tall = gemm_of_kind(kind, sized(8388609, 8193), 8, 8, 0);
        assert_matches_reference(&tall);
    }
}

// Micro-batches of whole segments, accumulated in order, give the whole batch's dW.
TEST(dw_accumulates_over_whole_segments) {
    for (int kind = 0; kind < KINDS; kind++) {
        const Gemm gemm = gemm_of_dw(kind, 2 * SGB_GRADIENT_SEGMENT + 809, sized(200, 5), sized(136, 8));
        Case staged = stage_gemm(&gemm, subject.engine, subject.reference);
        const SgbProduct *p = product_in(&staged);
        for (int64_t row = 0; row < p->k; row += SGB_GRADIENT_SEGMENT) {
            const uint64_t skipped = (uint64_t)(row * sgb_type_size(p->dtype));
            const int64_t rows = sgb_min(SGB_GRADIENT_SEGMENT, p->k - row);
            assert_ok(
                run_layer(SGB_BACKWARD_DW, p->tier,
                          (SgbGemm){p->out, p->b + skipped * (uint64_t)p->n, p->a + skipped * (uint64_t)p->m,
                                    0, rows, p->m, p->n, p->dtype, 0}));
        }
        assert_true(case_matches(&staged, "micro-batches"));
        case_free(&staged);
    }
}

TEST(the_workspace_changes_nothing) {
    for (int kind = 0; kind < KINDS; kind++) {
        const Gemm gemm = gemm_of_dw(kind, 9001, sized(131, 3), sized(77, 5));
        Case staged = stage_gemm(&gemm, subject.engine, subject.reference);
        assert_ok(case_plan(&staged));
        assert_true(staged.info.workspace_bytes > 0 || !subject.on_gpu);
        for (uint64_t part = 0; part <= 8; part++) {
            // The legacy stream has no scratch to fall back on, and the odd start wastes some bytes.
            const uint64_t bytes = staged.info.workspace_bytes * part / 8, odd = part < 8 && bytes;
            const SgbLaunch launch = {sizeof launch, SGB_STREAM_LEGACY, staged.launch.workspace + odd, bytes};
            case_reset(&staged);
            assert_ok(case_enqueue(&staged, &launch));
            if (subject.on_gpu)
                CUDA(cuStreamSynchronize, SGB_STREAM_LEGACY);
            assert_true(case_matches(&staged, "a short workspace"));
        }
        case_free(&staged);
    }
}

TEST(a_kept_plan_runs_on_other_addresses) {
    for (int kind = 0; kind < KINDS; kind++) {
        Gemm gemm = gemm_of_kind(kind, 70, 72, 136, 0);
        Case first = stage_gemm(&gemm, subject.engine, subject.reference);
        SgbPlan *plan = NULL;
        assert_ok(sgb_product_plan(subject.engine, product_in(&first), &plan));
        assert_ok(sgb_plan_run(plan, NULL));
        assert_true(case_matches(&first, "a plan"));
        for (int offset = 0; offset < 4; offset++) {
            gemm.seed++;
            gemm.offset[PART_OUT] = offset % 2;
            gemm.offset[PART_A] = offset / 2;
            Case other = stage_gemm(&gemm, subject.engine, subject.reference);
            assert_ok(sgb_dense_plan_run(plan,
                                         &(SgbDenseAddresses){product_in(&other)->out, product_in(&other)->a,
                                                              product_in(&other)->b, 0},
                                         NULL));
            assert_true(case_matches(&other, "a plan on other addresses"));
            case_free(&other);
        }
        sgb_plan_destroy(plan);
        case_free(&first);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_row_is_the_same_in_every_batch),
        cmocka_unit_test(a_column_is_the_same_beside_any_others),
        cmocka_unit_test(alignment_and_layout_change_nothing),
        cmocka_unit_test(long_batches_and_tall_outputs_are_right_to_the_end),
        cmocka_unit_test(dw_accumulates_over_whole_segments),
        cmocka_unit_test(the_workspace_changes_nothing),
        cmocka_unit_test(a_kept_plan_runs_on_other_addresses),
    };
    subject_open(argc, argv);
    return subject_close(cmocka_run_group_tests(tests, NULL, NULL));
}
