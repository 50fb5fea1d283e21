// Very many outputs and very many launches. It runs at full size on the GPU, and smaller on the CPU engine.
#include <stdlib.h>

#include "support/subject.h"

enum { GUARD = 4096, LAST_ROWS = 16 };

static void assert_same_bytes(uint64_t first, uint64_t second, size_t bytes) {
    char *a = must_allocate(bytes, 1), *b = must_allocate(bytes, 1);
    assert_ok(sgb_download(subject.engine, a, first, bytes));
    assert_ok(sgb_download(subject.engine, b, second, bytes));
    assert_memory_equal(a, b, bytes);
    free(a);
    free(b);
}

// Memory with a copy of `guard` on either side.
static uint64_t guarded(int64_t bytes, const Array *guard) {
    uint64_t address = 0;
    assert_ok(sgb_alloc(subject.engine, (uint64_t)bytes + 2 * (uint64_t)GUARD, &address));
    assert_ok(sgb_upload(subject.engine, address, guard->host, GUARD));
    assert_ok(sgb_upload(subject.engine, address + GUARD + (uint64_t)bytes, guard->host, GUARD));
    return address + GUARD;
}

static void assert_guarded_and_free(uint64_t address, int64_t bytes, const Array *guard) {
    assert_same_bytes(address - GUARD, guard->device, GUARD);
    assert_same_bytes(address + (uint64_t)bytes, guard->device, GUARD);
    assert_ok(sgb_free(subject.engine, address - GUARD));
}

// dW's last columns, from the CPU engine and those columns of dY alone.
static void assert_dw_ends_well(const Case *inputs, int tier, uint64_t dy, const Array *dw, int64_t m,
                                int64_t k, int64_t n) {
    enum { COLUMNS = 8 };
    uint16_t *columns = must_allocate((size_t)m * COLUMNS, 2);
    float *expected = must_allocate((size_t)k * COLUMNS, sizeof *expected);
    for (int64_t row = 0; row < m; row++)
        assert_ok(sgb_download(subject.engine, columns + row * COLUMNS,
                               dy + 2 * (uint64_t)((row + 1) * n - COLUMNS), sizeof(uint16_t[COLUMNS])));
    const Buffer *x = &inputs->buffers[PART_A];
    assert_ok(layer_entry(SGB_BACKWARD_DW, tier)(
        subject.reference, &(SgbGemm){(uintptr_t)expected, (uintptr_t)columns, (uintptr_t)x->first + x->start,
                                      0, m, k, COLUMNS, SGB_BF16, 0}));
    array_pull(dw);
    for (int64_t row = 0; row < k; row++)
        assert_memory_equal(dw->host + 4 * ((row + 1) * n - COLUMNS), expected + row * COLUMNS,
                            sizeof(float[COLUMNS]));
    free(columns);
    free(expected);
}

static void check_offsets(int tier, int64_t m, int64_t k, int64_t n) {
    // Two gemms that are never run supply X and W.
    const Gemm for_x = gemm_of_kind(1, m, 1, k, 0), for_w = gemm_of_kind(1, 1, n, k, 0);
    Case with_x = stage_gemm(&for_x, subject.engine, NULL), with_w = stage_gemm(&for_w, subject.engine, NULL);
    const uint64_t x = product_in(&with_x)->a, w = product_in(&with_w)->b,
                   skipped = 2 * (uint64_t)(m - LAST_ROWS);
    const Array guard = array_filled(SGB_F32, GUARD / 4, 7),
                alone = array_filled(SGB_BF16, LAST_ROWS * n, NAN), dw = array_filled(SGB_F32, k * n, 0);
    const uint64_t y = guarded(2 * m * n, &guard), dx = guarded(2 * m * k, &guard);

    assert_ok(run_layer(SGB_FORWARD, tier, (SgbGemm){y, x, w, 0, m, k, n, SGB_BF16, 0}));
    assert_ok(
        run_layer(SGB_FORWARD, tier,
                  (SgbGemm){alone.device, x + skipped * (uint64_t)k, w, 0, LAST_ROWS, k, n, SGB_BF16, 0}));
    assert_same_bytes(y + skipped * (uint64_t)n, alone.device, (size_t)(n * 2 * LAST_ROWS));

    assert_ok(run_layer(SGB_BACKWARD_DX, tier, (SgbGemm){dx, y, w, 0, m, k, n, SGB_BF16, 0}));
    assert_ok(
        run_layer(SGB_BACKWARD_DX, tier,
                  (SgbGemm){alone.device, y + skipped * (uint64_t)n, w, 0, LAST_ROWS, k, n, SGB_BF16, 0}));
    assert_same_bytes(dx + skipped * (uint64_t)k, alone.device, (size_t)(k * 2 * LAST_ROWS));

    assert_ok(run_layer(SGB_BACKWARD_DW, tier, (SgbGemm){dw.device, y, x, 0, m, k, n, SGB_BF16, 0}));
    assert_dw_ends_well(&with_x, tier, y, &dw, m, k, n);

    assert_guarded_and_free(y, 2 * m * n, &guard);
    assert_guarded_and_free(dx, 2 * m * k, &guard);
    array_free(&guard);
    array_free(&alone);
    array_free(&dw);
    case_free(&with_x);
    case_free(&with_w);
}

TEST(offsets_pass_two_to_the_31) {
    for (int tier = SGB_TIER_SCALAR; tier <= SGB_TIER_TENSOR; tier++)
        check_offsets(tier, subject.on_gpu ? 16400 : 164, 64, subject.on_gpu ? 131072 : 1024);
}

// Each launch has an output of its own within a round, so a wrong one cannot be overwritten.
TEST(launches_without_a_wait_all_agree) {
    const bool gpu = subject.on_gpu;
    const int rounds = gpu ? 4 : 2, launches = gpu ? 500 : 3;
    const Gemm gemm = gemm_of_kind(3, gpu ? 908 : 45, gpu ? 3840 : 96, gpu ? 15360 : 384, 0),
               noise = gemm_of_kind(0, gpu ? 700 : 7, 300, 200, 0);
    Case staged = stage_gemm(&gemm, subject.engine, subject.reference),
         busy = stage_gemm(&noise, subject.engine, NULL);
    const size_t bytes = (size_t)(2 * gemm.product.m * gemm.product.n);
    SgbLaunch elsewhere = {.size = sizeof elsewhere};
    uint64_t outputs = 0;
    assert_ok(sgb_alloc(subject.engine, bytes * (size_t)launches, &outputs));
    if (gpu)
        CUDA(cuStreamCreate, &elsewhere.stream, CU_STREAM_NON_BLOCKING);
    for (int round = 0; round < rounds; round++) {
        if (gpu)
            CUDA(cuMemsetD8Async, outputs, 0xFF, bytes * (size_t)launches, sgb_engine_stream(subject.engine));
        for (int i = 0; i < launches; i++) {
            product_in(&staged)->out = outputs + (size_t)i * bytes;
            assert_ok(case_enqueue(&staged, NULL));
            assert_ok(case_enqueue(&busy, &elsewhere));
        }
        for (int i = 0; i < launches; i++) {
            assert_ok(sgb_download(subject.engine, staged.buffers[PART_OUT].got, outputs + (size_t)i * bytes,
                                   bytes));
            assert_int_equal(memcmp(staged.buffers[PART_OUT].got,
                                    staged.buffers[PART_OUT].expected + staged.buffers[PART_OUT].start,
                                    bytes),
                             0);
        }
    }
    if (gpu) {
        CUDA(cuStreamSynchronize, elsewhere.stream);
        CUDA(cuStreamDestroy, elsewhere.stream);
    }
    assert_ok(sgb_free(subject.engine, outputs));
    case_free(&staged);
    case_free(&busy);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(offsets_pass_two_to_the_31),
                                       cmocka_unit_test(launches_without_a_wait_all_agree)};
    subject_open(argc, argv);
    return subject_close(cmocka_run_group_tests(tests, NULL, NULL));
}
