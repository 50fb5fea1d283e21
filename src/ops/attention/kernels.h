// The variants of attention.
#ifndef SGB_OPS_ATTENTION_KERNELS_H
#define SGB_OPS_ATTENTION_KERNELS_H

#include "ops/attention/attention.h"

typedef enum { SGB_ONLINE_FORWARD, SGB_ONLINE_DQ, SGB_ONLINE_DKV, SGB_ONLINE_PASSES } SgbOnlinePass;
enum { SGB_ONLINE_ROWS_SLOT, SGB_ONLINE_MERGE_SLOT };
enum { SGB_ONLINE_ROW_WARPS = 4 }; // in a block of the support kernel

typedef struct {
    int warps, step, stages; // a warp keeps 16 rows
    bool wide;               // a block owns 256 columns of the outputs instead of 128
} SgbOnlineTiling;

// Decoding has only a forward pass, and wgmma has one kernel for the whole backward pass, in dq's slot.
typedef enum { SGB_ONLINE_PORTABLE, SGB_ONLINE_WGMMA, SGB_ONLINE_DECODING } SgbOnlineKind;

typedef struct {
    const char *name;
    int tier, head_dim;
    SgbOnlineTiling tilings[SGB_ONLINE_PASSES];
    SgbOnlineKind kind;
} SgbOnlineVariant;

// In the planner's order of preference, up to one with no name.
extern const SgbOnlineVariant sgb_online_variants[];

static inline int sgb_online_slice(const SgbOnlineVariant *v, SgbOnlinePass pass) {
    return (int)sgb_min(v->head_dim, v->tilings[pass].wide ? 256 : 128);
}

int sgb_online_slot(const SgbOnlineVariant *v, SgbOnlinePass pass, int type);
int sgb_online_threads(const SgbOnlineVariant *v, SgbOnlinePass pass);
int sgb_online_shared_bytes(const SgbOnlineVariant *v, SgbOnlinePass pass);
int sgb_online_box_rows(const SgbOnlineVariant *v, SgbOnlinePass pass); // of TMA

#endif
