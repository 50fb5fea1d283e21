#include "harness/digests.h"

#include "base/sizes.h"

enum { OPERAND_TYPE = -1 };

static const struct {
    int64_t m, n, k, batch, segment;
    uint32_t flags;
    Addend addend;
    int c_shape, out_dtype;
} PROBLEMS[] = {
    {37, 72, 200, 1, 0, 0, ADDEND_APART, SGB_ADDEND_ROW, OPERAND_TYPE},                   // forward
    {1, 130, 1031, 1, 0, SGB_TRANSPOSE_B, ADDEND_NONE, 0, OPERAND_TYPE},                  // one row
    {130, 33, 75, 1, 0, SGB_TRANSPOSE_B, ADDEND_NONE, 0, SGB_F32},                        // dX
    {8, 16, 9001, 1, SGB_GRADIENT_SEGMENT, SGB_TRANSPOSE_A, ADDEND_IN_PLACE, 0, SGB_F32}, // dW
    {19, 21, 333, 3, 64, SGB_TRANSPOSE_A | SGB_TRANSPOSE_B | SGB_SCALED, ADDEND_APART, SGB_ADDEND_MATRIX,
     SGB_F32},
    {64, 64, 3, 2, 0, SGB_SCALED, ADDEND_APART, SGB_ADDEND_COLUMN, OPERAND_TYPE},
    {5, 9, 0, 1, 0, SGB_SCALED, ADDEND_APART, SGB_ADDEND_MATRIX, OPERAND_TYPE}, // no terms
};

typedef struct {
    const SgbEngine *engine, *reference;
    SgbHash hash;
    int failures;
} Digesting;

static void add(Digesting *digesting, const Trial *trial) {
    Staged staged = trial_stage(trial, digesting->engine, digesting->reference);
    must(trial_enqueue(&staged, NULL));
    if (digesting->reference)
        digesting->failures += !trial_matches(&staged, "a digest's problem");
    else
        trial_fetch(&staged);
    trial_hash(&staged, &digesting->hash);
    trial_free(&staged);
}

static void add_problems(Digesting *digesting, int tier, int type, Values values) {
    const uint64_t seed = 1000 * (uint64_t)(10 * type + (int)values);
    for (size_t i = 0; i < SGB_COUNT(PROBLEMS); i++)
        add(digesting,
            &(Trial){{.m = PROBLEMS[i].m,
                      .n = PROBLEMS[i].n,
                      .k = PROBLEMS[i].k,
                      .batch = PROBLEMS[i].batch,
                      .segment = PROBLEMS[i].segment,
                      .dtype = type,
                      .out_dtype = PROBLEMS[i].out_dtype == OPERAND_TYPE ? type : PROBLEMS[i].out_dtype,
                      .c_shape = PROBLEMS[i].c_shape,
                      .tier = tier,
                      .flags = PROBLEMS[i].flags,
                      .alpha = -0.75F,
                      .beta = 1.3F},
                     .addend = PROBLEMS[i].addend,
                     .values = values,
                     .seed = seed + 20 * i});
    if (tier == SGB_TIER_SCALAR)
        add(digesting, &(Trial){{.n = 45, .k = 9001, .dtype = type},
                                .bias_gradient = true,
                                .values = values,
                                .seed = seed + 900});
}

SgbDigest dense_digest(const SgbEngine *engine, const SgbEngine *reference, int tier, int *failures) {
    Digesting digesting = {engine, reference, sgb_hash_start(), 0};
    for (int type = tier == SGB_TIER_TENSOR ? SGB_BF16 : SGB_F32; type <= SGB_F16; type++)
        for (int values = VALUES_ORDINARY; values <= VALUES_RAW; values++)
            add_problems(&digesting, tier, type, (Values)values);
    *failures += digesting.failures;
    return sgb_hash_finish(digesting.hash);
}
