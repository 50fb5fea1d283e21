// What only C can ask of attention. It runs on the CPU engine and on the GPU.
#include "support/subject.h"

enum { WIDTH = 16, KEYS = 2100, WINDOW = 1100 };

static Array ordinary(int type, int64_t count, uint64_t seed) {
    const Array array = array_filled(type, count, 0);
    for (int64_t i = 0; i < count; i++)
        store_value(type, (uintptr_t)(array.host + i * sgb_type_size(type)), VALUES_ORDINARY, false, seed,
                    (uint64_t)i);
    array_push(&array);
    return array;
}

TEST(a_cache_may_drop_the_keys_that_have_left_the_window) {
    static const int32_t DROPPED[] = {0, 1, 127, 128, 129, KEYS - WINDOW};
    assert_ok(sgb_engine_load(subject.engine, SGB_FAMILY_ATTENTION));
    for (int kind = 0; kind < KINDS; kind++) {
        const int type = type_of_kind(kind), bytes = WIDTH * sgb_type_size(type);
        const Array q = ordinary(type, WIDTH, 1), k = ordinary(type, KEYS * WIDTH, 2),
                    v = ordinary(type, KEYS * WIDTH, 3);
        const Array out = array_filled(type, WIDTH, NAN), statistics = array_filled(SGB_F32, 2, NAN),
                    position = array_filled(SGB_F32, 1, 0);
        char expected[WIDTH * 4 + 8], got[sizeof expected] = "";
        for (size_t i = 0; i < SGB_COUNT(DROPPED); i++) {
            const uint64_t skipped = (uint64_t)DROPPED[i] * (uint64_t)bytes;
            const SgbAttention a = {sizeof a,
                                    .out = {out.device},
                                    .q = {q.device},
                                    .k = {k.device + skipped, .row_stride = WIDTH},
                                    .v = {v.device + skipped, .row_stride = WIDTH},
                                    .statistics = statistics.device,
                                    .batch = 1,
                                    .heads = 1,
                                    .queries = 1,
                                    .keys = KEYS - DROPPED[i],
                                    .depth = WIDTH,
                                    .causal = 1,
                                    .dtype = type,
                                    .tier = tier_of_kind(kind),
                                    .scale = 0.25F,
                                    .contract = 2,
                                    .end_aligned = 1,
                                    .window = WINDOW,
                                    .first_positions = position.device};
            SgbPlanInfo info = {.size = sizeof info};
            SgbPlan *plan = NULL;
            assert_ok(sgb_upload(subject.engine, position.device, &DROPPED[i], sizeof *DROPPED));
            assert_ok(sgb_attention_plan(subject.engine, &a, &plan));
            assert_ok(sgb_plan_info(plan, &info));
            assert_int_equal(info.contract, 2);
            assert_ok(sgb_plan_run(plan, NULL));
            sgb_plan_destroy(plan);
            assert_ok(sgb_download(subject.engine, got, statistics.device, 8));
            assert_ok(sgb_download(subject.engine, got + 8, out.device, (uint64_t)bytes));
            if (i == 0)
                memcpy(expected, got, sizeof got);
            assert_memory_equal(got, expected, sizeof got);
        }
        array_pull(&out);
        assert_true(isfinite(array_get(&out, 0)) && array_get(&out, 0) != 0);
        const Array *const all[] = {&q, &k, &v, &out, &statistics, &position};
        for (size_t i = 0; i < SGB_COUNT(all); i++)
            array_free(all[i]);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_cache_may_drop_the_keys_that_have_left_the_window)};
    subject_open(argc, argv);
    return subject_close(cmocka_run_group_tests(tests, NULL, NULL));
}
