// The arguments of attention, and where its sequences, queries and keys lie. The host and the
// device both compile this file.
//
// Queries and keys are counted within their sequence. All that comes from device memory is clamped here, so
// no length, offset or page can lead outside the caller's tensors.
#ifndef SGB_KERNELS_ATTENTION_ARGS_H
#define SGB_KERNELS_ATTENTION_ARGS_H

#include "arch/tensor_map.h"
#include "common/functions.h"
#include "common/views.h"

// No length, window or position is larger, so that sums of a few stay within 32 bits.
enum { SGB_LONGEST_SEQUENCE = 1 << 28, SGB_NO_ORIGIN = 1 << 30 };

// The type of a boolean mask, beside the SGB_TYPE_ of an additive one.
enum { SGB_BOOLEAN = -1 };

// The jobs of the support kernel.
enum { SGB_APPEND_KEYS, SGB_SCAN_MASK, SGB_PREPARE_BACKWARD, SGB_CHECK_LENGTHS };
enum { SGB_PREPARED_QUERIES = 16 }; // by one warp

typedef struct {
    SgbHeadsView out, q, k, v, dout, dq, dk, dv, mask, dmask, new_k, new_v;
    uint64_t statistics, lse, sinks, dsinks, alibi_slopes, dropout_seed;
    uint64_t cu_seqlens_q, cu_seqlens_k, key_lengths, key_starts, first_positions, block_table;
    int64_t alibi_stride, block_table_stride;
    SgbHeadsView mask_ranges; // in the workspace: an SgbVisible for each distinct row of the mask
    uint64_t facts,
        partials; // likewise: an SgbQueryFacts for each query, and its segments under split-K, or totals
    int32_t batch, heads, num_kv_heads, head_dim, v_head_dim;
    int32_t queries, keys, total_queries, total_keys, new_keys,
        pages; // the first two are the most of any sequence
    SgbDivisor group, page_size;
    int32_t diagonal, end_aligned, lookahead, window; // with no limit, the last two are SGB_NO_ORIGIN / 2
    int32_t type, mask_type, on_tensor_cores;
    int32_t aligned; // every row that is read starts on 16 bytes, and is whole chunks of 16
    int32_t job, splits, checked;
    int32_t own_columns, stages; // of a block that decodes
    int32_t span;                // the most keys of a tile that is spread
    float scale, softcap, dropout;
    float prescale, unit; // whose product is `scale`; the second is positive and moderate
} SgbAttentionArgs;

enum { SGB_PAGE_BOX = 16 }; // the rows of a box in pages that do not hold whole tiles

// Boxes are up to 64 rows of 64 columns, at (column, row, head, entry of the batch).
typedef struct {
    SgbTensorMap q, k, v, dout;
    SgbAttentionArgs args;
    int32_t key_blocks;        // of the backward pass, for dk and dv. Any for dq follow.
    int32_t first_unit, units; // of this launch. A unit is one KV head of one sequence.
    int32_t triangular;        // no query sees a key past its own index
    uint32_t head_tiles;       // of stored ds
    uint32_t row_tiles;        // likewise, unless they make a triangle
    uint64_t stored; // in the workspace: ds, for dq's own kernel. Without it, dq's blocks compute ds again.
} SgbTmaAttentionArgs;

// ds is stored in tiles of 128 queries and 128 keys, by heads and then by rows of tiles.
enum { SGB_STORED_TILE_BYTES = 128 * 128 * 2 };

typedef struct {
    int32_t number, first_query, queries, first_key, keys;
    int32_t diagonal; // the key that query 0 lines up with
    int32_t origin;   // the key at position 0, unless a mask says otherwise
} SgbSequence;

SGB_INLINE int32_t sgb_entry(uint64_t array, int64_t index, int32_t least, int32_t most) {
    return sgb_between(((const int32_t *)sgb_pointer(array))[index], least, most);
}

SGB_INLINE SgbSequence sgb_sequence(const SgbAttentionArgs *args, int number) {
    SgbSequence s = {number, 0, args->queries, 0, args->keys, args->diagonal, 0};
    if (args->cu_seqlens_q) {
        s.first_query = sgb_entry(args->cu_seqlens_q, number, 0, args->total_queries);
        s.queries =
            sgb_between(sgb_entry(args->cu_seqlens_q, number + 1, 0, args->total_queries) - s.first_query, 0,
                        args->queries);
    }
    if (args->cu_seqlens_k) {
        const int32_t total = args->block_table ? 0x7FFFFFFF : args->total_keys;
        const int32_t first = sgb_entry(args->cu_seqlens_k, number, 0, total);
        s.keys = sgb_between(sgb_entry(args->cu_seqlens_k, number + 1, 0, total) - first, 0, args->keys);
        s.first_key = args->block_table ? 0 : first;
    }
    if (args->key_lengths)
        s.keys = sgb_between(sgb_entry(args->key_lengths, number, 0, s.keys) + args->new_keys, 0, s.keys);
    if (args->key_starts) {
        const int32_t skipped = sgb_entry(args->key_starts, number, 0, s.keys);
        s.first_key += skipped;
        s.keys -= skipped;
    }
    if (args->first_positions)
        s.origin = -sgb_entry(args->first_positions, number, 0, SGB_LONGEST_SEQUENCE);
    s.diagonal += args->end_aligned ? s.keys - s.queries : 0;
    return s;
}

typedef struct {
    int32_t head, query;
} SgbRow;

// The queries of all heads that share a KV head are its rows: row r is query r / group of head r % group.
SGB_INLINE SgbRow sgb_row_of(const SgbAttentionArgs *args, int kv_head, int row) {
    const int32_t query = (int32_t)sgb_divide((uint32_t)row, &args->group),
                  group = (int32_t)args->group.value;
    const SgbRow found = {kv_head * group + row - query * group, query};
    return found;
}

SGB_INLINE uint64_t sgb_element_of(const SgbHeadsView *view, int64_t entry, int head, int row) {
    return view->base + (uint64_t)(entry * view->batch + head * view->head + row * view->row);
}

// Packed tensors have a batch stride of 0.
SGB_INLINE uint64_t sgb_row_address(const SgbHeadsView *view, const SgbSequence *s, SgbRow row) {
    return sgb_element_of(view, s->number, row.head, s->first_query + row.query);
}

// Its place in `statistics` and the arrays like it.
SGB_INLINE int64_t sgb_row_number(const SgbAttentionArgs *args, const SgbSequence *s, SgbRow row) {
    return args->cu_seqlens_q ? (int64_t)row.head * args->total_queries + s->first_query + row.query
                              : ((int64_t)s->number * args->heads + row.head) * args->queries + row.query;
}

SGB_INLINE int32_t sgb_page_entry(const SgbAttentionArgs *args, int sequence, int *slot) {
    const int32_t index = (int32_t)sgb_divide((uint32_t)*slot, &args->page_size);
    *slot -= index * (int32_t)args->page_size.value;
    return ((const int32_t *)sgb_pointer(args->block_table))[sequence * args->block_table_stride + index];
}

SGB_INLINE int sgb_has_small_pages(const SgbAttentionArgs *args) {
    return args->block_table && args->page_size.value % 128;
}

SGB_INLINE uint64_t sgb_key_row(const SgbAttentionArgs *args, const SgbHeadsView *view, const SgbSequence *s,
                                int kv_head, int key) {
    int slot = s->first_key + key, entry = s->number;
    if (args->block_table)
        entry = sgb_between(sgb_page_entry(args, s->number, &slot), 0, args->pages - 1);
    return sgb_element_of(view, entry, kv_head, slot);
}

SGB_INLINE int sgb_spans(uint64_t offsets, int number, int32_t total, int32_t longest) {
    const int32_t *ends = (const int32_t *)sgb_pointer(offsets) + number;
    return ends[0] >= 0 && ends[0] <= ends[1] && ends[1] <= total && ends[1] - ends[0] <= longest;
}

// What would have to be clamped in a sequence, or 0. It looks at every `step`-th of the pages in use, from
// `first`.
SGB_INLINE const char *sgb_misfit(const SgbAttentionArgs *args, int number, int first, int step) {
    if (args->cu_seqlens_q && !sgb_spans(args->cu_seqlens_q, number, args->total_queries, args->queries))
        return "cu_seqlens_q must ascend within the queries, by at most max_seqlen_q";
    if (args->cu_seqlens_k &&
        !sgb_spans(args->cu_seqlens_k, number, args->block_table ? 0x7FFFFFFF : args->total_keys, args->keys))
        return "cu_seqlens_k must ascend within the keys, by at most max_seqlen_k";
    const int32_t length = args->key_lengths ? ((const int32_t *)sgb_pointer(args->key_lengths))[number] : 0;
    if (length < 0 || length > args->keys - args->new_keys)
        return "a sequence's length, with its new keys, must fit in the cache";
    const SgbSequence s = sgb_sequence(args, number);
    if (args->key_starts && ((const int32_t *)sgb_pointer(args->key_starts))[number] != s.first_key)
        return "a sequence's left padding must lie within its length";
    const int32_t size = (int32_t)args->page_size.value;
    const int32_t oldest = s.first_key + sgb_between(s.diagonal - args->window + 1, 0, s.keys);
    const int32_t end = args->block_table && s.queries ? (s.first_key + s.keys + size - 1) / size : 0;
    const uint32_t *table = (const uint32_t *)sgb_pointer(args->block_table);
    int strays = 0;
    for (int page = oldest / size + first; page < end; page += 8 * step) {
        SGB_UNROLL
        for (int i = 0; i < 8; i++) // with no branch, so that the loads overlap
            strays |= table[number * args->block_table_stride + sgb_between(page + i * step, 0, end - 1)] >=
                      (uint32_t)args->pages;
    }
    return strays ? "the block table must name pages of the cache" : 0;
}

// Copies columns `first`, `first` + `step` and so on of one new key and its value, if the cache has a place
// for it.
SGB_INLINE void sgb_append(const SgbAttentionArgs *args, int sequence, int kv_head, int key, int first,
                           int step) {
    const int32_t length = ((const int32_t *)sgb_pointer(args->key_lengths))[sequence];
    if (length < 0 || length >= args->keys - key)
        return;
    int slot = length + key;
    const int32_t entry = args->block_table ? sgb_page_entry(args, sequence, &slot) : sequence;
    if (args->block_table && (entry < 0 || entry >= args->pages))
        return;
    for (int values = 0; values < 2; values++) {
        uint16_t *to =
            (uint16_t *)sgb_pointer(sgb_element_of(values ? &args->v : &args->k, entry, kv_head, slot));
        const uint16_t *from = (const uint16_t *)sgb_pointer(
            sgb_element_of(values ? &args->new_v : &args->new_k, sequence, kv_head, key));
        const int halves = (values ? args->v_head_dim : args->head_dim) * sgb_type_size(args->type) / 2;
        for (int i = first; i < halves; i += step)
            to[i] = from[i];
    }
}

// A query's unmasked keys lie from `first` to before `end`. It has none unless first < end.
typedef struct {
    SGB_ALIGNED(16) int32_t first;
    int32_t end, origin;
    int32_t plain; // the mask hides none of those, and adds nothing to them
} SgbVisible;

// What the mask's row adds to a key's score: minus infinity if that is masked.
SGB_INLINE float sgb_mask_value(int type, uint64_t row, int key) {
    if (type == SGB_BOOLEAN)
        return *(const unsigned char *)sgb_pointer(row + (uint64_t)key) ? 0.0F : -SGB_INFINITY;
    const float value = sgb_load(type, row + (uint64_t)key * (uint64_t)sgb_type_size(type));
    const float lowest = type == SGB_TYPE_F32    ? -0x1.fffffep127F
                         : type == SGB_TYPE_BF16 ? -0x1.fep127F
                                                 : -65504.0F;
    return value <= lowest ? -SGB_INFINITY : value + 0.0F;
}

// Older models pad with an additive -1e4 or -1e9, which must not move the origin.
#define SGB_PADDING_LIMIT (-8192.0F)

// What one row of the mask says, from some of its keys: `first`, `first` + `step` and so on. `plain` counts
// the zeros. Take the least first and origin, the greatest end and the sum of the counts, and then finish.
SGB_INLINE SgbVisible sgb_scan_mask(const SgbAttentionArgs *args, uint64_t row, int first, int step) {
    SgbVisible seen = {SGB_NO_ORIGIN, 0, SGB_NO_ORIGIN, 0};
    for (int key = first; key < args->keys; key += step) {
        const float value = sgb_mask_value(args->mask_type, row, key);
        if (value != -SGB_INFINITY) {
            seen.first = key < seen.first ? key : seen.first;
            seen.end = key + 1;
        }
        seen.origin = value > SGB_PADDING_LIMIT && key < seen.origin ? key : seen.origin;
        seen.plain += value == 0.0F;
    }
    return seen;
}

SGB_INLINE SgbVisible sgb_finish_scan(SgbVisible seen) {
    seen.origin = seen.origin == SGB_NO_ORIGIN ? seen.first : seen.origin;
    seen.plain = seen.plain == seen.end - seen.first;
    return seen;
}

SGB_INLINE SgbVisible sgb_visible(const SgbAttentionArgs *args, const SgbSequence *s, SgbRow row) {
    const int diagonal = row.query + s->diagonal;
    SgbVisible visible = {0, s->keys, s->origin, 1};
    if (args->mask.base && row.query < s->queries)
        visible = *(const SgbVisible *)sgb_pointer(sgb_row_address(&args->mask_ranges, s, row));
    visible.first = sgb_between(diagonal - args->window + 1, visible.first, SGB_NO_ORIGIN);
    visible.end = row.query < s->queries ? sgb_between(diagonal + args->lookahead + 1, 0, visible.end) : 0;
    return visible;
}

// What the mask adds to a key's score: minus infinity if the query does not see it.
SGB_INLINE float sgb_added(const SgbAttentionArgs *args, const SgbSequence *s, SgbRow row,
                           const SgbVisible *visible, int key) {
    float added = key < visible->first || key >= visible->end ? -SGB_INFINITY : 0.0F;
    if (added == 0.0F && !visible->plain)
        added = sgb_mask_value(args->mask_type, sgb_row_address(&args->mask, s, row), key);
    return added;
}

// The first key of the block, of a power of two, that holds `key`.
SGB_INLINE int sgb_block_start(int key, int origin, int block) {
    return key - ((key - origin) & (block - 1));
}

#endif
