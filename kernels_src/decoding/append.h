// The arithmetic and the arguments of rotating and caching a token. The host and the device both compile this
// file.
#ifndef SGB_KERNELS_DECODING_APPEND_H
#define SGB_KERNELS_DECODING_APPEND_H

#include "decoding/sums.h"
#include "rope/args.h"

enum { SGB_WIDEST_APPENDED = 256, SGB_APPENDING_WARPS = 4 };
enum { SGB_OF_Q, SGB_OF_K, SGB_OF_V };

// A row is one head of one token: q's heads come first, and then k's and v's.
typedef struct {
    SgbHeadsView x[3], out[3], cos, sin;
    SgbRowArgs norms[2];
    uint64_t slots, key_lengths, block_table;
    int64_t block_table_stride;
    int32_t rows, query_heads, num_kv_heads, head_dim, half, pages, type;
    SgbDivisor heads, positions, page_size; // the first counts those of all three
} SgbAppendArgs;

typedef struct {
    int32_t entry, position, head, tensor;
    uint64_t x, cos, sin;
} SgbAppendRow;

SGB_INLINE SgbAppendRow sgb_append_row(const SgbAppendArgs *args, uint32_t number) {
    const uint32_t token = sgb_divide(number, &args->heads), entry = sgb_divide(token, &args->positions);
    const int32_t any = (int32_t)(number - token * args->heads.value), of_keys = any - args->query_heads;
    SgbAppendRow row = {
        (int32_t)entry, (int32_t)(token - entry * args->positions.value), any, SGB_OF_Q, 0, 0, 0};
    if (of_keys >= 0) {
        row.tensor = of_keys < args->num_kv_heads ? SGB_OF_K : SGB_OF_V;
        row.head = of_keys < args->num_kv_heads ? of_keys : of_keys - args->num_kv_heads;
    }
    row.x = sgb_rope_address(&args->x[row.tensor], row.entry, row.head, row.position);
    row.cos = sgb_rope_address(&args->cos, row.entry, 0, row.position);
    row.sin = sgb_rope_address(&args->sin, row.entry, 0, row.position);
    return row;
}

// Where its results go, or 0.
SGB_INLINE uint64_t sgb_append_target(const SgbAppendArgs *args, const SgbAppendRow *row) {
    if (row->tensor == SGB_OF_Q)
        return sgb_rope_address(&args->out[SGB_OF_Q], row->entry, row->head, row->position);
    const int64_t first = args->slots
                              ? ((const int64_t *)sgb_pointer(
                                    args->slots))[(int64_t)row->entry * args->positions.value + row->position]
                              : ((const int32_t *)sgb_pointer(args->key_lengths))[row->entry];
    const int64_t place = args->slots ? first : first + row->position;
    if (first < 0 || place > 0x7FFFFFFF)
        return 0;
    const uint32_t index = sgb_divide((uint32_t)place, &args->page_size);
    int64_t page = args->slots ? (int64_t)index : index ? -1 : row->entry;
    if (args->block_table)
        page = index < args->block_table_stride
                   ? ((const int32_t *)sgb_pointer(
                         args->block_table))[row->entry * args->block_table_stride + index]
                   : -1;
    return page >= 0 && page < args->pages
               ? sgb_rope_address(&args->out[row->tensor], page, row->head,
                                  (int)(place - (int64_t)index * args->page_size.value))
               : 0;
}

// What one column's result is made of. The second of each is that of its partner in the rotation.
typedef struct {
    float x[2], weights[2], cosine, sine;
} SgbAppendColumn;

SGB_INLINE int sgb_is_normalised(const SgbAppendArgs *args, const SgbAppendRow *row) {
    return row->tensor != SGB_OF_V && args->norms[row->tensor].weight;
}

SGB_INLINE int sgb_is_rotated(const SgbAppendArgs *args, const SgbAppendRow *row, int column) {
    return row->tensor != SGB_OF_V && column < 2 * args->half;
}

SGB_INLINE SgbAppendColumn sgb_append_column(const SgbAppendArgs *args, int type, const SgbAppendRow *row,
                                             int column) {
    const int rotated = sgb_is_rotated(args, row, column);
    const int partner = !rotated ? column : column < args->half ? column + args->half : column - args->half;
    const SgbRowArgs *norm = &args->norms[row->tensor != SGB_OF_Q];
    const uint64_t weight = sgb_is_normalised(args, row) ? norm->weight : 0;
    const SgbAppendColumn found = {
        {sgb_row_value(type, row->x, column, 0.0F), sgb_row_value(type, row->x, partner, 0.0F)},
        {sgb_row_value(norm->parameter_type, weight, column, 1.0F),
         sgb_row_value(norm->parameter_type, weight, partner, 1.0F)},
        sgb_row_value(type, rotated ? row->cos : 0, column, 0.0F),
        sgb_row_value(type, rotated ? row->sin : 0, column, 0.0F)};
    return found;
}

// `squares` is their sum over the head.
SGB_INLINE SgbRowState sgb_append_state(const SgbAppendArgs *args, const SgbAppendRow *row, float squares) {
    SgbRowState state = {0.0F, 1.0F, {0.0F, 0.0F}};
    sgb_row_end_pass(SGB_RMS, 0, &args->norms[row->tensor != SGB_OF_Q], squares, &state);
    return state;
}

SGB_INLINE float sgb_append_normalised(const SgbAppendArgs *args, int type, const SgbAppendRow *row,
                                       const SgbRowState *state, float x, float weight) {
    const SgbRowArgs *norm = &args->norms[row->tensor != SGB_OF_Q];
    const SgbRowElement element = {x, 0.0F, weight};
    return sgb_rounded_to(type, sgb_row_result(SGB_RMS, norm->normalised_type, norm, state, element, 0.0F));
}

SGB_INLINE float sgb_append_copy(float x) {
    return x != x ? sgb_from_bits(0x7FFFFFFFU) : x;
}

SGB_INLINE float sgb_append_result(const SgbAppendArgs *args, int type, const SgbAppendRow *row,
                                   const SgbRowState *state, int column, SgbAppendColumn own) {
    SGB_UNROLL
    for (int i = 0; i < 2; i++)
        if (sgb_is_normalised(args, row))
            own.x[i] = sgb_append_normalised(args, type, row, state, own.x[i], own.weights[i]);
    return sgb_is_rotated(args, row, column)
               ? sgb_rotated(type, column >= args->half, 0, own.x[0], own.x[1], own.cosine, own.sine)
               : sgb_append_copy(own.x[0]);
}

#endif
