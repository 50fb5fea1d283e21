// The dense entry points. Each turns its descriptor into one kind of request.
#include "base/error.h"
#include "ops/dense/run.h"

static int32_t read_product(const SgbProduct *product, SgbDenseRequest *request) {
    *request = (SgbDenseRequest){.out = "out", .a = "a", .b = "b", .c = "c", .ldb = "ldb"};
    return sgb_read_struct(&request->product, sizeof *product, product, SGB_SIZE_THROUGH(SgbProduct, force),
                           "SgbProduct");
}

int32_t sgb_product(const SgbEngine *engine, const SgbProduct *product, const SgbLaunch *launch) {
    SgbDenseRequest request;
    SGB_TRY(read_product(product, &request));
    return sgb_dense_run(engine, &request, launch);
}

int32_t sgb_product_plan(const SgbEngine *engine, const SgbProduct *product, SgbPlan **plan) {
    SgbDenseRequest request;
    SGB_REQUIRE(plan);
    *plan = NULL;
    SGB_TRY(read_product(product, &request));
    return sgb_dense_plan(engine, &request, plan);
}

// The layer's sizes are checked under their own names, before they change places.
static int32_t check_layer(int64_t m, int64_t k, int64_t n, int32_t reserved) {
    if (reserved)
        return sgb_fail(SGB_ERR_INVALID_ARG, "reserved is %" PRId32 ", and must be 0", reserved);
    SGB_TRY(sgb_check_not_negative("m", m));
    SGB_TRY(sgb_check_not_negative("k", k));
    return sgb_check_not_negative("n", n);
}

static int32_t read_layer(int32_t operation, int32_t tier, const SgbGemm *gemm, SgbDenseRequest *request) {
    SGB_REQUIRE(gemm);
    SGB_TRY(check_layer(gemm->m, gemm->k, gemm->n, gemm->reserved));
    const SgbGemm g = *gemm;
    switch (operation) {
    case SGB_FORWARD:
        *request = (SgbDenseRequest){{.a = g.a,
                                      .b = g.b,
                                      .c = g.bias,
                                      .m = g.m,
                                      .n = g.n,
                                      .k = g.k,
                                      .out_dtype = g.dtype,
                                      .c_shape = SGB_ADDEND_ROW},
                                     .out = "out (Y)",
                                     .a = "a (X)",
                                     .b = "b (W)",
                                     .c = "bias"};
        break;
    case SGB_BACKWARD_DW:
        *request = (SgbDenseRequest){{.a = g.b,
                                      .b = g.a,
                                      .c = g.out,
                                      .m = g.k,
                                      .n = g.n,
                                      .k = g.m,
                                      .segment = SGB_GRADIENT_SEGMENT,
                                      .flags = SGB_TRANSPOSE_A},
                                     .out = "out (dW)",
                                     .a = "b (X)",
                                     .b = "a (dY)",
                                     .c = "out (dW)"};
        break;
    case SGB_BACKWARD_DX:
        *request = (SgbDenseRequest){{.a = g.a,
                                      .b = g.b,
                                      .m = g.m,
                                      .n = g.k,
                                      .k = g.n,
                                      .out_dtype = g.dtype,
                                      .flags = SGB_TRANSPOSE_B},
                                     .out = "out (dX)",
                                     .a = "a (dY)",
                                     .b = "b (W)"};
        break;
    default:
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "operation is %" PRId32
                        ", not SGB_FORWARD (0), SGB_BACKWARD_DW (1) or SGB_BACKWARD_DX (2)",
                        operation);
    }
    request->product.out = g.out;
    request->product.dtype = g.dtype;
    request->product.tier = tier;
    return SGB_OK;
}

int32_t sgb_layer_product(int32_t operation, int32_t tier, const SgbGemm *gemm, SgbProduct *product) {
    SgbDenseRequest request;
    SGB_TRY(read_layer(operation, tier, gemm, &request));
    return sgb_write_struct(product, &request.product, sizeof *product, SGB_SIZE_THROUGH(SgbProduct, force),
                            "SgbProduct");
}

static int32_t run_layer(const SgbEngine *engine, int32_t operation, int32_t tier, const SgbGemm *gemm) {
    SgbDenseRequest request;
    SGB_TRY(read_layer(operation, tier, gemm, &request));
    return sgb_dense_run(engine, &request, NULL);
}

int32_t sgb_forward(const SgbEngine *engine, const SgbGemm *gemm) {
    return run_layer(engine, SGB_FORWARD, SGB_TIER_SCALAR, gemm);
}

int32_t sgb_backward_dw(const SgbEngine *engine, const SgbGemm *gemm) {
    return run_layer(engine, SGB_BACKWARD_DW, SGB_TIER_SCALAR, gemm);
}

int32_t sgb_backward_dx(const SgbEngine *engine, const SgbGemm *gemm) {
    return run_layer(engine, SGB_BACKWARD_DX, SGB_TIER_SCALAR, gemm);
}

int32_t sgb_forward_tc(const SgbEngine *engine, const SgbGemm *gemm) {
    return run_layer(engine, SGB_FORWARD, SGB_TIER_TENSOR, gemm);
}

int32_t sgb_backward_dw_tc(const SgbEngine *engine, const SgbGemm *gemm) {
    return run_layer(engine, SGB_BACKWARD_DW, SGB_TIER_TENSOR, gemm);
}

int32_t sgb_backward_dx_tc(const SgbEngine *engine, const SgbGemm *gemm) {
    return run_layer(engine, SGB_BACKWARD_DX, SGB_TIER_TENSOR, gemm);
}

static int32_t read_gradient(const SgbBiasGradient *given, SgbDenseRequest *request) {
    SgbBiasGradient g;
    SGB_TRY(
        sgb_read_struct(&g, sizeof g, given, SGB_SIZE_THROUGH(SgbBiasGradient, force), "SgbBiasGradient"));
    SGB_TRY(check_layer(g.m, 0, g.n, g.reserved));
    *request = (SgbDenseRequest){{.out = g.db,
                                  .b = g.dy,
                                  .c = g.db,
                                  .m = 1,
                                  .n = g.n,
                                  .k = g.m,
                                  .ldb = g.lddy,
                                  .segment = SGB_GRADIENT_SEGMENT,
                                  .dtype = g.dtype,
                                  .force = g.force},
                                 .ones = true,
                                 .out = "db",
                                 .b = "dY",
                                 .c = "db",
                                 .ldb = "lddy"};
    return SGB_OK;
}

int32_t sgb_bias_gradient(const SgbEngine *engine, const SgbBiasGradient *gradient, const SgbLaunch *launch) {
    SgbDenseRequest request;
    SGB_TRY(read_gradient(gradient, &request));
    return sgb_dense_run(engine, &request, launch);
}

int32_t sgb_bias_gradient_plan(const SgbEngine *engine, const SgbBiasGradient *gradient, SgbPlan **plan) {
    SgbDenseRequest request;
    SGB_REQUIRE(plan);
    *plan = NULL;
    SGB_TRY(read_gradient(gradient, &request));
    return sgb_dense_plan(engine, &request, plan);
}

int32_t sgb_backward_db(const SgbEngine *engine, const SgbGemm *gemm) {
    SGB_REQUIRE(gemm);
    const SgbBiasGradient gradient = {.size = sizeof gradient,
                                      .db = gemm->out,
                                      .dy = gemm->a,
                                      .m = gemm->m,
                                      .n = gemm->n,
                                      .dtype = gemm->dtype,
                                      .reserved = gemm->reserved};
    return sgb_bias_gradient(engine, &gradient, NULL);
}

int32_t sgb_presize_upcast_scratch(const SgbEngine *engine, int64_t a_elems, int64_t b_elems,
                                   int64_t c_elems) {
    SGB_REQUIRE(engine);
    SGB_TRY(sgb_check_not_negative("a_elems", a_elems));
    SGB_TRY(sgb_check_not_negative("b_elems", b_elems));
    return sgb_check_not_negative("c_elems", c_elems);
}
