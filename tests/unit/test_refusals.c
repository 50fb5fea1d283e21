// Bad input to the operations besides the dense ones gets its status and its values, and nothing is written.
// It runs on the CPU engine and on the GPU.
#include "support/operations.h"
#include "support/subject.h"

static const float UNTOUCHED = 7;
static Array memory;

static int set_up(void **state) {
    (void)state;
    memory = array_filled(SGB_F32, BUFFERS * BUFFER_BYTES / 4, UNTOUCHED);
    for (int i = 0; i < OPERATIONS; i++)
        assert_ok(sgb_engine_load(subject.engine, valid_call((Operation)i, 0).operation->family));
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    assert_all_equal(&memory, UNTOUCHED);
    array_free(&memory);
    return 0;
}

// `change` is statements that spoil `d`.
#define GIVES(operation, change, status, text)                                                               \
    do {                                                                                                     \
        Call call = valid_call(operation, memory.device);                                                    \
        AnyDescriptor *d = &call.d;                                                                          \
        change;                                                                                              \
        assert_refused(run_call(subject.engine, &call, NULL), status, text);                                 \
    } while (0)
#define INVALID(operation, change, text) GIVES(operation, change, SGB_ERR_INVALID_ARG, text)

TEST(every_operation_checks_its_size_and_its_workspace) {
    for (int i = 0; i < OPERATIONS; i++) {
        const Call valid = valid_call((Operation)i, memory.device);
        const SgbLaunch inside = {sizeof inside, 0, memory.device, (uint64_t)BUFFERS * BUFFER_BYTES};
        INVALID((Operation)i, d->size = 8, "size is 8");
        assert_refused(run_call(subject.engine, &valid, &inside), SGB_ERR_INVALID_ARG, "the workspace");
        assert_refused(sgb_operation_plan(valid.operation, subject.engine, &valid.d, NULL),
                       SGB_ERR_INVALID_ARG, "plan is NULL");
    }
}

TEST(quantised_weights) {
    for (Operation i = QUANTIZE; i <= QUANTIZED_PRODUCT; i++) { // each descriptor starts with its weights
        INVALID(i, d->quantization.weights.version = 2, "version 2, but this release reads up to 1");
        INVALID(i, d->quantization.weights.format = 0, "format is 0");
        INVALID(i, d->quantization.weights.group_size = 32, "32, not 64 or 128");
        INVALID(i, d->quantization.weights.codes_bytes = 768, "768, but this 6 x 128 matrix has 384");
        INVALID(i, d->quantization.weights.group_size = 64,
                "scales_bytes is 24, but this 6 x 128 matrix has 48");
        INVALID(i, d->quantization.weights.scales = 0, "scales is NULL");
    }
    INVALID(QUANTIZE, d->quantization.weights.columns = 192, "192, not a multiple of the group size, 128");
    INVALID(QUANTIZE, d->quantization.weights.format = SGB_FORMAT_SIGN, "sgb_pack_signs");
    INVALID(DEQUANTIZE, d->quantization.values = d->quantization.weights.codes, "overlaps codes");
    INVALID(FROM_HOST, d->host.rows = 5, "5 x 128, but the weights are 6 x 128");
    INVALID(FROM_HOST, d->host.values_bytes = 1535, "1535, but this 6 x 128 matrix has 1536");
    INVALID(QUANTIZED_PRODUCT, d->quantized.operation = SGB_BACKWARD_DW, "operation is 1");
    INVALID(QUANTIZED_PRODUCT, d->quantized.lda = 100, "lda is 100, below the 128");
    INVALID(QUANTIZED_PRODUCT, d->quantized.force = "quick", "quick");
    GIVES(QUANTIZED_PRODUCT, d->quantized.dtype = SGB_F32, SGB_ERR_DTYPE, "dtype is 0");
    GIVES(QUANTIZED_PRODUCT, d->quantized.dtype = SGB_E4M3, SGB_ERR_DTYPE, "dtype is 4");
}

TEST(one_bit_operands) {
    INVALID(PACK_SIGNS, d->signs.ldbits = 2, "2 words, but rows of 70 bits need 3");
    INVALID(UNPACK_SIGNS, d->signs.dtype = SGB_I32, "dtype is 5");
    INVALID(BINARY_PRODUCT, d->binary.ldw = 2, "ldw is 2 words");
    INVALID(BINARY_PRODUCT, d->binary.k = INT64_C(1) << 31, "2147483648, but an int32 sum");
    INVALID(BINARY_PRODUCT, d->binary.x += 2, "not a multiple of its 4-byte element");
    INVALID(BINARY_PRODUCT, d->binary.mode = 2, "mode is 2");
    GIVES(BINARY_PRODUCT, d->binary.bias = d->binary.x, SGB_ERR_DTYPE, "floating-point output");
}

TEST(qr) {
    GIVES(QR_FACTOR, d->factor.dtype = SGB_BF16, SGB_ERR_DTYPE, "dtype is 1");
    INVALID(QR_FACTOR, d->factor.n = -3, "n is -3");
    INVALID(QR_FACTOR, d->factor.lda = 4, "lda is 4, below the 5");
    INVALID(QR_FACTOR, d->factor.a_stride = 14, "stride of 14");
    INVALID(QR_FACTOR, d->factor.tau = d->factor.a + 8, "overlaps a");
    INVALID(QR_APPLY, d->apply.reflectors = 6, "reflectors is 6, but a Q of order 5");
    INVALID(QR_APPLY, d->apply.flags = 4, "flags is 0x4");
    INVALID(QR_MATERIALIZE, d->materialize.r = d->materialize.q, "overlaps q");
    INVALID(QR_MATERIALIZE, d->materialize.q = d->materialize.a, "overlaps a");
    GIVES(QR_FACTOR, (d->factor.batch = 0, d->factor.a = 0), SGB_OK, "");
    GIVES(QR_MATERIALIZE, d->materialize.batch = 0, SGB_OK, "");
}

TEST(rows_attention_and_groups) {
    INVALID(ROWS, d->rows.inner = 2, "inner is 2");
    INVALID(ROWS, d->rows.operation = SGB_ROW_SOFTMAX, "are for the norms");
    INVALID(ROWS_BACKWARD, d->rows.rstd = 0, "rstd is NULL");
    for (Operation i = ATTENTION; i <= ATTENTION_BACKWARD; i++) {
        INVALID(i, d->attention.key_heads = 3, "heads is 4, not a positive multiple of key_heads, 3");
        INVALID(i, d->attention.mask.base = 0, "the mask is NULL");
        INVALID(i, d->attention.mask_kind = SGB_MASK_NONE, "mask_kind");
        INVALID(i, d->attention.k.row_stride = -16, "-16");
        GIVES(i, d->attention.depth = 513, SGB_ERR_UNCOVERED, "513");
        GIVES(i, d->attention.dtype = SGB_F32, SGB_ERR_DTYPE, "tensor cores");
    }
    INVALID(ATTENTION, d->attention.contract = 3, "contract is 3");
    INVALID(ATTENTION, d->attention.contract = 1, "release 0.2");
    INVALID(ATTENTION_BACKWARD, d->attention.contract = 1, "release 0.2");
    INVALID(ROWS, d->rows.contract = 1, "release 0.2");
    INVALID(ROWS_BACKWARD, d->rows.contract = 1, "release 0.2");
    INVALID(ROWS, d->rows.contract = -2, "contract is -2");
    GIVES(ATTENTION, (d->attention.causal_offset = INT64_MAX, d->attention.window = 3), SGB_ERR_UNCOVERED,
          "causal_offset");
    INVALID(ATTENTION, d->attention.window = -3, "window is -3");
    INVALID(ATTENTION, d->attention.dropout = 0.5F, "needs dropout_seed");
    INVALID(ATTENTION, d->attention.softcap = -1, "softcap is -1");
    INVALID(ATTENTION, d->attention.new_keys = 1, "needs key_lengths");
    INVALID(ATTENTION, d->attention.lse = d->attention.q.base, "overlaps q");
    INVALID(ATTENTION, d->attention.out.head_stride = 0, "overlaps itself");
    INVALID(ATTENTION_BACKWARD, d->attention.dv = d->attention.dk, "overlaps dk");
    INVALID(ATTENTION_BACKWARD, d->attention.statistics = 0, "statistics is NULL");
    INVALID(GROUPED_PRODUCT, d->grouped.offsets = 0, "offsets is NULL");
    INVALID(GROUPED_PRODUCT, d->grouped.segment = 64, "segment is 64");
    INVALID(GROUPED_PRODUCT, d->grouped.groups = -1, "groups is -1");
}

// `change` is statements that spoil `d`, which is a copy of `valid`.
#define SPOILT(Type, run, change, status, text)                                                              \
    do {                                                                                                     \
        Type d = valid;                                                                                      \
        change;                                                                                              \
        assert_refused(run(subject.engine, &d, NULL), status, text);                                         \
    } while (0)

static uint64_t buffer(int index) {
    return memory.device + (uint64_t)index * BUFFER_BYTES;
}

TEST(fused_norms) {
    const SgbFusedNorm valid = {sizeof valid,      buffer(0), buffer(1),    .weight = buffer(2),
                                .rstd = buffer(3), .rows = 2, .length = 24, .operation = SGB_ROW_RMS_NORM,
                                .dtype = SGB_BF16};
    assert_ok(sgb_engine_load(subject.engine, SGB_FAMILY_FUSED_ROWS));
    SPOILT(SgbFusedNorm, sgb_fused_norm, d.length = 20, SGB_ERR_INVALID_ARG, "length is 20");
    SPOILT(SgbFusedNorm, sgb_fused_norm, d.dtype = SGB_F32, SGB_ERR_DTYPE, "dtype is 0");
    SPOILT(SgbFusedNorm, sgb_fused_norm, d.x += 8, SGB_ERR_INVALID_ARG, "not on 16 bytes");
    SPOILT(SgbFusedNorm, sgb_fused_norm, d.addend = d.x, SGB_ERR_INVALID_ARG, "sum is NULL");
    SPOILT(SgbFusedNorm, sgb_fused_norm, d.bias = d.weight, SGB_ERR_INVALID_ARG, "for the layer norm");
    SPOILT(SgbFusedNorm, sgb_fused_norm, d.cos = d.sin = d.x, SGB_ERR_INVALID_ARG, "a power of two");
    SPOILT(SgbFusedNorm, sgb_fused_norm_backward, d.grads[2] = d.x, SGB_ERR_INVALID_ARG, "a gap");
    SPOILT(SgbFusedNorm, sgb_fused_norm_backward, d.grads[0] = d.dx = d.x, SGB_ERR_INVALID_ARG, "overlaps x");
}

TEST(mixing) {
    const SgbMix valid = {sizeof valid, buffer(0),  buffer(1),   buffer(2),
                          .tokens = 2,  .top_k = 2, .length = 8, .dtype = SGB_BF16};
    assert_ok(sgb_engine_load(subject.engine, SGB_FAMILY_FUSED_ROWS));
    SPOILT(SgbMix, sgb_mix, d.top_k = 17, SGB_ERR_INVALID_ARG, "top_k is 17");
    SPOILT(SgbMix, sgb_mix, d.weights_dtype = SGB_F16, SGB_ERR_DTYPE, "weights_dtype is 2");
    SPOILT(SgbMix, sgb_mix_backward, d.grad = d.results;
           d.dresults = d.out, SGB_ERR_INVALID_ARG, "weights is NULL");
}

TEST(convolutions_on_tensor_cores) {
    const SgbConvolution valid = {sizeof valid,
                                  buffer(0),
                                  buffer(1),
                                  buffer(2),
                                  .batch = 2,
                                  1,
                                  1,
                                  1,
                                  {1, 1, 8},
                                  {1, 1, 8},
                                  {1, 1, 3},
                                  {1, 1, 1},
                                  {0, 0, 1},
                                  {1, 1, 1},
                                  .dtype = SGB_BF16,
                                  .tier = SGB_TIER_TENSOR};
    assert_ok(sgb_engine_load(subject.engine, SGB_FAMILY_CONVOLUTION));
    SPOILT(SgbConvolution, sgb_convolution, d.dtype = SGB_F32, SGB_ERR_DTYPE, "SGB_F32");
    SPOILT(SgbConvolution, sgb_convolution, d.channels_last = 8, SGB_ERR_INVALID_ARG, "channels_last is 0x8");
    SPOILT(SgbConvolution, sgb_convolution, d.channels_last = 1;
           d.tier = SGB_TIER_SCALAR, SGB_ERR_INVALID_ARG, "for tensor cores");
    SPOILT(SgbConvolution, sgb_convolution, d.piece = 12, SGB_ERR_INVALID_ARG, "piece is 12");
    SPOILT(SgbConvolution, sgb_convolution, d.taps[2] = 31, SGB_ERR_UNCOVERED, "31 taps meet an edge");
    SPOILT(SgbConvolution, sgb_convolution, d.batch = 1 << 28, SGB_ERR_UNCOVERED, "2147483648 elements");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_operation_checks_its_size_and_its_workspace),
                                       cmocka_unit_test(quantised_weights),
                                       cmocka_unit_test(one_bit_operands),
                                       cmocka_unit_test(qr),
                                       cmocka_unit_test(rows_attention_and_groups),
                                       cmocka_unit_test(fused_norms),
                                       cmocka_unit_test(mixing),
                                       cmocka_unit_test(convolutions_on_tensor_cores)};
    subject_open(argc, argv);
    return subject_close(cmocka_run_group_tests(tests, set_up, tear_down));
}
