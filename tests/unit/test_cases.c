// Every op's table of cases, against the reference. It runs on the CPU engine and on the GPU.
#include "harness/compare.h"
#include "support/subject.h"

// The digests are left to sgb verify, whose default seed is another.
static void every_case_has_the_references_bytes(void **state) {
    const int op = (int)((const SgbOp *const *)*state - sgb_ops);
    const Comparison comparison = {subject.engine, subject.reference, subject.force};
    assert_ok(sgb_engine_load(subject.engine, sgb_ops[op]->family));
    assert_ok(sgb_engine_load(subject.reference, sgb_ops[op]->family));
    Table table = comparison_table(&comparison, op, test_seed() - 1);
    Score score = {0};
    for (const Row *row = table.rows; row->name; row++)
        if (row->use != TIMED && row->use != DIGESTED)
            add_score(&score, compare_row(&comparison, &table, row, NULL));
    print_message("%d compared, %d skipped\n", score.compared, all_skipped(&score));
    assert_true(score.compared > 20);
    assert_int_equal(score.differ, 0);
    table_close(&table);
}

int main(int argc, char **argv) {
    struct CMUnitTest tests[SGB_OP_COUNT];
    for (int i = 0; i < SGB_OP_COUNT; i++)
        tests[i] = (struct CMUnitTest){sgb_ops[i]->name, every_case_has_the_references_bytes,
                                       .initial_state = (void *)&sgb_ops[i]};
    subject_open(argc, argv);
    return subject_close(cmocka_run_group_tests(tests, NULL, NULL));
}
