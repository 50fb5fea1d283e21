// A small valid call of several operations, with known sizes, for tests to spoil and then read the message.
#ifndef SGB_TESTS_OPERATIONS_H
#define SGB_TESTS_OPERATIONS_H

#include "harness/case.h"

// Each buffer has this many bytes of the memory that a call is given.
enum { BUFFER_BYTES = 1 << 16, BUFFERS = 10 };

typedef union {
    uint64_t size;
    SgbQuantization quantization;
    SgbHostQuantization host;
    SgbQuantizedProduct quantized;
    SgbSigns signs;
    SgbBinaryProduct binary;
    SgbQrFactor factor;
    SgbQrApply apply;
    SgbQrMaterialize materialize;
    SgbRows rows;
    SgbAttention attention;
    SgbGroupedProduct grouped;
} AnyDescriptor;

typedef enum {
    QUANTIZE,
    DEQUANTIZE,
    FROM_HOST,
    QUANTIZED_PRODUCT,
    PACK_SIGNS,
    UNPACK_SIGNS,
    BINARY_PRODUCT,
    QR_FACTOR,
    QR_APPLY,
    QR_MATERIALIZE,
    ROWS,
    ROWS_BACKWARD,
    ATTENTION,
    ATTENTION_BACKWARD,
    GROUPED_PRODUCT,
    OPERATIONS
} Operation;

typedef struct {
    const SgbOperation *operation;
    AnyDescriptor d;
} Call;

Call valid_call(Operation operation, uint64_t memory);

int32_t run_call(const SgbEngine *engine, const Call *call, const SgbLaunch *launch);

#endif
