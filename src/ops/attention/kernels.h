// The variants of attention.
#ifndef SGB_OPS_ATTENTION_KERNELS_H
#define SGB_OPS_ATTENTION_KERNELS_H

#include "ops/attention/attention.h"

typedef enum { SGB_PASS_FORWARD, SGB_PASS_DQ, SGB_PASS_DKV, SGB_ATTENTION_PASSES } SgbAttentionPass;
#define SGB_PASS_SUMS SGB_PASS_DQ
#define SGB_PASS_STORED SGB_PASS_DKV
enum { SGB_ATTENTION_ROWS_SLOT, SGB_ATTENTION_MERGE_SLOT };
enum { SGB_ATTENTION_ROW_WARPS = 4 }; // in a block of the support kernel

typedef struct {
    int warps, step, stages; // a warp keeps 16 rows
    bool wide;               // a block owns 256 columns of the outputs instead of 128
} SgbAttentionTiling;

// Decoding has only a forward pass, and wgmma has one kernel for the whole backward pass, in dq's slot.
// Spreading has the second kernel of its forward pass there. wgmma's third kernel gives dq from a stored ds.
typedef enum { SGB_PORTABLE_KIND, SGB_WGMMA_KIND, SGB_DECODING_KIND, SGB_SPREAD_KIND } SgbAttentionKind;

typedef struct {
    const char *name;
    int tier, head_dim;
    SgbAttentionTiling tilings[SGB_ATTENTION_PASSES];
    SgbAttentionKind kind;
    bool options; // wgmma: it is for dropout and soft caps, and follows the row of its name that is not
} SgbAttentionVariant;

// In the planner's order of preference, up to one with no name.
extern const SgbAttentionVariant sgb_attention_variants[];

static inline int sgb_attention_slice(const SgbAttentionVariant *v, SgbAttentionPass pass) {
    return (int)sgb_min(v->head_dim, v->tilings[pass].wide ? 256 : 128);
}

// For narrow heads without options, computing ds again takes no longer than moving it.
static inline bool sgb_may_store_ds(const SgbAttentionVariant *v) {
    return !v->tilings[SGB_PASS_DKV].wide && (v->head_dim > 64 || v->options);
}

int sgb_attention_slot(const SgbAttentionVariant *v, SgbAttentionPass pass, int type);
int sgb_attention_threads(const SgbAttentionVariant *v, SgbAttentionPass pass);
int sgb_attention_shared_bytes(const SgbAttentionVariant *v, SgbAttentionPass pass);
int sgb_attention_box_rows(const SgbAttentionVariant *v, SgbAttentionPass pass); // of TMA

#endif
