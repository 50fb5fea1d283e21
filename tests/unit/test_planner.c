// Seeded properties of the planner, for GPUs that need not be present.
#include "ops/dense/plan.h"
#include "support/step_rules.h"
#include "support/test.h"

static const int ARCHS[] = {80, 86, 89, 90, 100, 120};
static const uint64_t APART = UINT64_C(1) << 58;

static int64_t any_size(uint64_t *random) {
    return random_between(random, 0,
                          INT64_C(1) << random_between(random, 1, random_one_in(random, 20) ? 24 : 14));
}

// The second if it has a size.
typedef struct {
    SgbProduct product;
    SgbBiasGradient gradient;
} Call;

static Verdict examined(const SgbDevice *device, const Call *p, SgbForce force, int64_t workspace_bytes) {
    return p->gradient.size
               ? examine_plan(device, sgb_find_operation("bias_gradient"), &p->gradient, force,
                              workspace_bytes)
               : examine_plan(device, sgb_find_operation("product"), &p->product, force, workspace_bytes);
}

static Call any_problem(uint64_t *random) {
    const int64_t m = any_size(random), n = any_size(random), k = any_size(random);
    Gemm gemm = gemm_of_kind((int)random_between(random, 0, KINDS - 1), m, n, k,
                             (uint32_t)random_between(random, 0, 3));
    gemm_vary(&gemm, random);
    SgbProduct p = gemm.product;
    const bool ones = p.tier == SGB_TIER_SCALAR && random_one_in(random, 10),
               aligned = random_one_in(random, 2);
    const int64_t unit = aligned ? 8 : 1;
    p.flags &= ones ? SGB_SCALED : ~0U;
    p.out = APART + (aligned ? 0 : 4 * (uint64_t)random_between(random, 0, 3));
    p.a = 2 * APART + (aligned ? 0 : 4 * (uint64_t)random_between(random, 0, 3));
    p.b = 3 * APART;
    p.c = gemm.addend == ADDEND_NONE ? 0 : 4 * APART;
    p.ldout = sgb_round_up(n, unit);
    p.lda = sgb_round_up(p.flags & SGB_TRANSPOSE_A ? m : k, unit);
    p.ldb = sgb_round_up(p.flags & SGB_TRANSPOSE_B ? k : n, unit);
    p.out_stride = p.m * p.ldout;
    p.a_stride = gemm.repeats[PART_A] ? 0 : sgb_max(m, k) * p.lda;
    p.b_stride = gemm.repeats[PART_B] ? 0 : sgb_max(n, k) * p.ldb;
    if (ones)
        return (Call){.gradient = {sizeof(SgbBiasGradient), p.out, p.b, k, n, p.ldb, p.dtype}};
    return (Call){p};
}

static SgbGemmChoice assert_plans(const SgbDevice *device, const Call *p, SgbForce force,
                                  int64_t workspace_bytes) {
    const Verdict verdict = examined(device, p, force, workspace_bytes);
    SgbGemmChoice choice;
    assert_ok(verdict.status);
    assert_true(verdict.choice.workspace_bytes <= workspace_bytes);
    if (verdict.broken)
        fail_msg("sm_%d, m %lld n %lld k %lld: %s", device->arch, (long long)p->product.m,
                 (long long)p->product.n, (long long)p->product.k, verdict.broken);
    memcpy(&choice, verdict.choice.own, sizeof choice);
    return choice;
}

TEST(every_problem_has_a_valid_plan_with_any_workspace) {
    uint64_t random = test_seed();
    for (int i = 0; i < 30000; i++) {
        SgbDevice device = sgb_typical_device(ARCHS[i % SGB_COUNT(ARCHS)]);
        device.multiprocessors =
            random_one_in(&random, 2) ? device.multiprocessors : (int)random_between(&random, 1, 200);
        const Call p = any_problem(&random);
        const SgbGemmChoice best = assert_plans(&device, &p, (SgbForce){0}, APART);
        const SgbGemmChoice exact = assert_plans(&device, &p, (SgbForce){0}, best.workspace_bytes);
        assert_true(exact.variant == best.variant && exact.workspace_bytes == best.workspace_bytes);
        assert_plans(&device, &p, (SgbForce){0}, best.workspace_bytes / 2);
        assert_plans(&device, &p, (SgbForce){0}, 0);
    }
}

TEST(a_forced_variant_is_used_or_refused) {
    uint64_t random = test_seed();
    const SgbDevice device = sgb_typical_device(90);
    for (const SgbVariant *v = sgb_variants; v < sgb_variants + sgb_variant_count; v++) {
        SgbForce force;
        int used = 0;
        assert_ok(sgb_read_call_force(&sgb_dense_op, &device, v->name, &force));
        for (int i = 0; i < 500; i++) {
            const Call p = any_problem(&random);
            const int32_t status = examined(&device, &p, force, APART).status;
            if (status != SGB_OK) {
                assert_refused(status, SGB_ERR_UNCOVERED, v->name);
                continue;
            }
            const SgbGemmChoice choice = assert_plans(&device, &p, force, APART);
            assert_true(!choice.variant || strcmp(choice.variant->name, v->name) == 0 ||
                        p.product.tier != sgb_variant_tier(v));
            used += choice.variant == v;
        }
        assert_true(used > 0);
    }
}

TEST(the_mma_backend_alone_covers_every_problem) {
    uint64_t random = test_seed();
    const SgbDevice hopper = sgb_typical_device(90), ada = sgb_typical_device(89);
    SgbForce force;
    assert_refused(sgb_read_call_force(&sgb_dense_op, &ada, "wgmma", &force), SGB_ERR_UNCOVERED, "sm_89");
    assert_ok(sgb_read_call_force(&sgb_dense_op, &hopper, "mma", &force));
    for (int i = 0; i < 3000; i++) {
        const Call p = any_problem(&random);
        const SgbGemmChoice choice = assert_plans(&hopper, &p, force, 0);
        assert_true(!choice.variant ||
                    choice.variant->backend == (p.product.tier == SGB_TIER_TENSOR ? SGB_MMA : SGB_FMA));
    }
}

TEST(every_gpu_has_at_most_160_kernels_and_they_fit) {
    for (size_t i = 0; i < SGB_COUNT(ARCHS); i++) {
        const SgbDevice device = sgb_typical_device(ARCHS[i]);
        int kernels = 0;
        for (int slot = 0; slot < sgb_dense_kernels.slots(); slot++) {
            SgbKernelSpec spec;
            if (!sgb_dense_kernels.describe(&device, slot, &spec))
                continue;
            kernels++;
            assert_true(spec.info.shared_bytes <= device.shared_bytes && spec.info.threads <= 1024);
            assert_true(strlen(spec.defines) + 1 < sizeof spec.defines);
        }
        assert_in_range(kernels, 20, 160);
        for (const SgbVariant *v = sgb_variants; v < sgb_variants + sgb_variant_count; v++)
            assert_int_equal(sgb_variant_fits(v, &device), v->backend != SGB_WGMMA || device.arch == 90);
    }
}

static SgbGemmChoice choice_for(int arch, Gemm gemm) {
    const SgbDevice device = sgb_typical_device(arch);
    gemm.product.out = APART;
    gemm.product.a = 2 * APART;
    gemm.product.b = 3 * APART;
    gemm.product.out_stride = gemm.product.m * gemm.product.n;
    return assert_plans(&device, &(Call){gemm.product}, (SgbForce){0}, APART);
}

TEST(the_choices_make_sense) {
    assert_true(choice_for(90, gemm_of_kind(3, 8192, 8192, 8192, 0)).variant->tile_m >= 128);
    assert_int_equal(choice_for(90, gemm_of_kind(3, 8192, 8192, 8192, 0)).variant->backend, SGB_WGMMA);
    assert_true(choice_for(86, gemm_of_kind(3, 1, 4096, 4096, 0)).variant->tile_m <= 32);
    assert_true(choice_for(80, gemm_of_kind(0, 1, 4096, 4096, 0)).variant->tile_m <= 16);
    assert_true(choice_for(90, gemm_of_dw(3, 65536, 256, 256)).split_k);
    assert_false(choice_for(90, gemm_of_dw(3, 8192, 4096, 14336)).split_k);
    assert_true(choice_for(90, gemm_of_kind(3, 4096, 50257, 768, 0)).copies_b);
    // One wave of tiles, whose boxes hold whole lines of B.
    assert_string_equal(choice_for(90, gemm_of_kind(3, 152, 3072, 8192, 0)).variant->name,
                        "gemm_wgmma_96x64");
}

TEST(sizes_past_32_bits_are_planned) {
    Gemm many = gemm_of_kind(3, 1, 1, 8, 0);
    many.product.batch = INT64_C(5) << 31;
    assert_null(choice_for(90, many).variant); // they are tiny
    many.product.k = 24;
    assert_non_null(choice_for(90, many).variant);
    assert_int_equal(choice_for(90, gemm_of_kind(3, INT64_C(1) << 32, 8, 8, 0)).variant->backend, SGB_MMA);
    assert_int_equal(choice_for(90, gemm_of_kind(3, 1, 1, INT64_C(1) << 33, 0)).variant->backend, SGB_MMA);
}

// The pages have an address although no sequence has a key, and TMA cannot describe that.
TEST(attention_on_no_keys_is_planned) {
    const SgbDevice device = sgb_typical_device(90);
    const SgbAttention a = {sizeof a,
                            .out = {APART, .row_stride = 64},
                            .q = {2 * APART, .row_stride = 64},
                            .k = {3 * APART, .row_stride = 64},
                            .v = {4 * APART, .row_stride = 64},
                            .batch = 1,
                            .heads = 1,
                            .queries = 200,
                            .depth = 64,
                            .dtype = SGB_BF16,
                            .tier = SGB_TIER_TENSOR,
                            .scale = 0.125F,
                            .key_lengths = 5 * APART,
                            .block_table = 6 * APART,
                            .pages = 1,
                            .page_size = 128};
    const Verdict verdict = examine_plan(&device, sgb_find_operation("attention"), &a, (SgbForce){0}, APART);
    assert_ok(verdict.status);
    assert_null(verdict.broken);
}

static void assert_fits(const char *operation, const void *descriptor, int64_t workspace_bytes) {
    for (int arch = 86; arch <= 90; arch += 4) {
        const SgbDevice device = sgb_typical_device(arch);
        const Verdict verdict =
            examine_plan(&device, sgb_find_operation(operation), descriptor, (SgbForce){0}, workspace_bytes);
        assert_ok(verdict.status);
        assert_null(verdict.broken);
        assert_true(verdict.choice.workspace_bytes <= workspace_bytes);
    }
}

TEST(row_operations_need_no_workspace) {
    static const int64_t SHAPES[][3] = {{1, 1 << 30, 1},         {3, (1 << 19) + 1, 1},    {2, 40000, 1},
                                        {8192, 4096, 1},         {INT64_C(3) << 31, 2, 1}, {1, 1 << 24, 4096},
                                        {1, INT64_C(1) << 36, 1}};
    for (size_t i = 0; i < SGB_COUNT(SHAPES); i++)
        for (int operation = SGB_ROW_SUM; operation <= SGB_ROW_LOG_SOFTMAX; operation++) {
            const bool layer = operation == SGB_ROW_LAYER_NORM, norm = layer || operation == SGB_ROW_RMS_NORM;
            SgbRows r = {sizeof r,
                         .out = APART,
                         .x = 2 * APART,
                         .mean = layer * 3 * APART,
                         .rstd = norm * 4 * APART,
                         .rows = SHAPES[i][0],
                         .length = SHAPES[i][1],
                         .inner = SHAPES[i][2],
                         .operation = operation};
            if (operation > SGB_ROW_MEAN && (r.inner > 1 || r.length > 1 << 30))
                continue;
            assert_fits("rows", &r, 0);
            r.inner = 1, r.grad = 5 * APART, r.dweight = norm * 6 * APART, r.dbias = layer * 7 * APART;
            assert_fits("rows_backward", &r, 0);
        }
}

// The header promises it: 16 bytes for each row of a mask, and 32 for each query in the backward pass.
TEST(attention_needs_workspace_only_for_a_mask_and_for_the_backward_pass) {
    enum { HEADS = 2, KEYS = 5120 };
    for (int i = 0; i < KINDS * 16; i++) {
        const int64_t width = 64 << i / KINDS % 4, queries = i / KINDS / 4 % 2 ? KEYS : 16;
        const bool masked = i / KINDS / 8;
        SgbAttention a = {sizeof a,
                          .statistics = 9 * APART,
                          .batch = 1,
                          .heads = HEADS,
                          .queries = queries,
                          .keys = KEYS,
                          .depth = width,
                          .causal_offset = INT64_MAX,
                          .causal = 1,
                          .dtype = type_of_kind(i),
                          .tier = tier_of_kind(i),
                          .scale = 0.125F};
        SgbHeads *const tensors[] = {&a.out, &a.q, &a.k, &a.v, &a.dout, &a.dq, &a.dk, &a.dv};
        for (size_t t = 0; t < SGB_COUNT(tensors); t++)
            *tensors[t] = (SgbHeads){(t + 1) * APART, 0, width, HEADS * width};
        a.mask = (SgbHeads){masked * 10 * APART, .row_stride = KEYS};
        a.mask_kind = masked ? SGB_MASK_BOOLEAN : SGB_MASK_NONE;
        assert_fits("attention", &a, masked * queries * 16);
        assert_fits("attention_backward", &a, masked * queries * 16 + queries * HEADS * 32);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_problem_has_a_valid_plan_with_any_workspace),
        cmocka_unit_test(a_forced_variant_is_used_or_refused),
        cmocka_unit_test(the_mma_backend_alone_covers_every_problem),
        cmocka_unit_test(every_gpu_has_at_most_160_kernels_and_they_fit),
        cmocka_unit_test(the_choices_make_sense),
        cmocka_unit_test(sizes_past_32_bits_are_planned),
        cmocka_unit_test(attention_on_no_keys_is_planned),
        cmocka_unit_test(row_operations_need_no_workspace),
        cmocka_unit_test(attention_needs_workspace_only_for_a_mask_and_for_the_backward_pass),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
