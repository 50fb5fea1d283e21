#include "support/operations.h"

Call valid_call(Operation operation, uint64_t memory) {
    static const uint16_t HOST[6][128];
    uint64_t at[BUFFERS];
    SgbHeads heads[BUFFERS];
    for (int i = 0; i < BUFFERS; i++) {
        at[i] = memory + (uint64_t)i * BUFFER_BYTES;
        heads[i] = (SgbHeads){at[i], 4096, 1024, 16};
    }
    const SgbQuantized w = {at[0], at[1], 6 * 64, 6 * 4, 6, 128, SGB_FORMAT_FP4};
    const AnyDescriptor quantization = {
        .quantization = {sizeof(SgbQuantization), w, at[2], .dtype = SGB_BF16}};
    const AnyDescriptor signs = {.signs = {sizeof(SgbSigns), at[0], at[1], 3, 70}};
    const AnyDescriptor rows = {.rows = {sizeof(SgbRows), at[0], at[1], at[2], at[3], at[4], at[5], at[6],
                                         at[7], at[8], 3, 70, .operation = SGB_ROW_LAYER_NORM}};
    const AnyDescriptor attention = {.attention = {sizeof(SgbAttention),
                                                   heads[0],
                                                   heads[1],
                                                   heads[2],
                                                   heads[3],
                                                   heads[4],
                                                   at[5],
                                                   heads[6],
                                                   heads[7],
                                                   heads[8],
                                                   heads[9],
                                                   2,
                                                   4,
                                                   2,
                                                   5,
                                                   7,
                                                   16,
                                                   .mask_kind = SGB_MASK_BOOLEAN,
                                                   .dtype = SGB_BF16,
                                                   .tier = SGB_TIER_TENSOR,
                                                   .scale = 1}};
    const Call calls[OPERATIONS] = {
        {sgb_find_operation("quantize"), quantization},
        {sgb_find_operation("dequantize"), quantization},
        {sgb_find_operation("quantize_from_host"),
         {.host = {sizeof(SgbHostQuantization), w, HOST, sizeof HOST, 6, 128, SGB_BF16}}},
        {sgb_find_operation("quantized_product"),
         {.quantized = {sizeof(SgbQuantizedProduct), w, at[2], at[3], at[4], 3, .dtype = SGB_BF16}}},
        {sgb_find_operation("pack_signs"), signs},
        {sgb_find_operation("unpack_signs"), signs},
        {sgb_find_operation("binary_product"),
         {.binary = {sizeof(SgbBinaryProduct), at[0], at[1], at[2], .m = 3, 5, 70, .out_dtype = SGB_I32}}},
        {sgb_find_operation("qr_factor"), {.factor = {sizeof(SgbQrFactor), at[0], at[1], 5, 3, 2, 0, 15, 3}}},
        {sgb_find_operation("qr_apply"),
         {.apply = {sizeof(SgbQrApply), at[0], at[1], at[2], 5, 4, 3, 2, 0, 0, 20, 15, 3}}},
        {sgb_find_operation("qr_materialize"),
         {.materialize = {sizeof(SgbQrMaterialize), at[0], at[1], at[2], at[3], 5, 3, 2, 0, 0, 0, 15, 9, 15,
                          3}}},
        {sgb_find_operation("rows"), rows},
        {sgb_find_operation("rows_backward"), rows},
        {sgb_find_operation("attention"), attention},
        {sgb_find_operation("attention_backward"), attention},
        {sgb_find_operation("grouped_product"),
         {.grouped = {sizeof(SgbGroupedProduct), at[0], at[1], at[2], at[3], 9, 8, 7, 3}}}};
    return calls[operation];
}

int32_t run_call(const SgbEngine *engine, const Call *call, const SgbLaunch *launch) {
    return sgb_operation_run(call->operation, engine, &call->d, launch);
}
